"""Replace a model's linear layers and experts."""

import collections
import contextlib
import warnings
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from ..experts import Experts
from ..kernels.problem import require_activation_bits
from ..linear import Linear
from . import dense_experts
from .marker import record_modes

Model = TypeVar("Model", bound=nn.Module)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern names whole parts of a dotted name: "mlp" matches "layers.0.mlp.up"."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


@contextlib.contextmanager
def errors_named(name: str, *kinds: type[Exception]) -> Iterator[None]:
    """Start the message of such an error with the layer's `name`."""
    try:
        yield
    except kinds as error:
        raise type(error)(f"{name}: {error}") from None


def kind_of(module: nn.Module, parent: nn.Module) -> str:
    """ "linear", the name of the option that converts `module`, or "" if none does."""
    # A subclass may do more than multiply, and torch's encoder layer reads `.weight` itself.
    if type(module) is nn.Linear:
        return "" if isinstance(parent, nn.TransformerEncoderLayer) else "linear"
    if (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return "conv1d"
    return "experts" if dense_experts.holds_experts(module) else ""


def kinds_in(model: nn.Module) -> dict[str, str]:
    """`kind_of` each module that has one, by every name that it has."""
    modules = dict(model.named_modules(remove_duplicate=False))
    kinds = {name: kind_of(module, modules[name.rpartition(".")[0]]) for name, module in modules.items() if name}
    return {name: kind for name, kind in kinds.items() if kind}


def skip_patterns(model: nn.Module, skip: str | Iterable[str]) -> list[str]:
    patterns = [skip] if isinstance(skip, str) else list(skip)
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name, _ in model.named_modules(remove_duplicate=False)):
            raise ValueError(f"skip: {pattern!r} matches no module of the model")
    return patterns


def _converted(name: str, module: nn.Module, kind: str, activation_bits: int) -> Linear | Experts:
    """A quantised copy of `module`. An error starts with `name`."""
    with errors_named(name, TypeError, ValueError):
        if kind == "experts":
            return dense_experts.quantize(module, activation_bits).train(module.training)
        if kind == "conv1d":
            return Linear._from_dense(
                module.get_parameter("weight").T, module.get_parameter("bias"), activation_bits
            ).train(module.training)
        assert isinstance(module, nn.Linear)
        return Linear.from_linear(module, activation_bits=activation_bits)


def _options_for(kinds: Iterable[str]) -> str:
    return "".join(f"; {kind}=True converts its {kind} layers" for kind in sorted(set(kinds) - {"linear"}))


def _warn_if_mostly_dense(model: nn.Module, patterns: list[str]) -> None:
    """Embeddings, and what was skipped on purpose, do not count."""
    dense: collections.Counter[str] = collections.Counter()
    packed = 0
    for name, module in model.named_modules():
        if isinstance(module, Linear | Experts):
            packed += sum(2 * buffer.numel() for key, buffer in module.named_buffers() if key.endswith("codes"))
        elif not isinstance(module, nn.Embedding) and not matches(name, patterns):
            dense[type(module).__name__] += sum(p.numel() for p in module.parameters(recurse=False) if p.dim() > 1)
    if dense.total() > packed:
        left = (kind for name, kind in kinds_in(model).items() if not matches(name, patterns))
        share, holder = dense.total() / (dense.total() + packed), dense.most_common(1)[0][0]
        warnings.warn(
            f"mxfp4mm.convert left {share:.0%} of the weights dense, most in {holder}{_options_for(left)}", stacklevel=3
        )


def convert(
    model: Model,
    skip: str | Iterable[str] = (),
    *,
    activation_bits: int = 4,
    conv1d: bool = False,
    experts: bool = False,
) -> Model:
    """Replace each `nn.Linear` inside `model` with a `Linear`, in place, and return `model`.

    `skip` names modules to leave, with all that they hold; shell wildcards work. `conv1d` and `experts`
    take transformers' layers of those kinds too. On an error the model is unchanged.
    """
    if not isinstance(model, nn.Module) or isinstance(model, nn.Linear):
        raise TypeError(f"model must be a module that holds layers, got {type(model).__name__}; see Linear.from_linear")
    require_activation_bits(activation_bits)
    patterns, kinds = skip_patterns(model, skip), kinds_in(model)
    wanted = {"linear": True, "conv1d": conv1d, "experts": experts}
    places = {name: model.get_submodule(name) for name, kind in kinds.items() if wanted[kind]}
    if not places and not any(isinstance(module, Linear | Experts) for module in model.modules()):
        raise ValueError(f"model holds no torch.nn.Linear that can be replaced{_options_for(kinds.values())}")
    skipped = {module for name, module in places.items() if matches(name, patterns)}

    replacements: dict[nn.Module, Linear | Experts] = {}  # A layer that is used twice stays one layer.
    for name, module in places.items():
        if module not in skipped and module not in replacements:
            replacements[module] = _converted(name, module, kinds[name], activation_bits)
    for name, module in places.items():
        if module in replacements:
            model.set_submodule(name, replacements[module])
    record_modes(model)
    _warn_if_mostly_dense(model, patterns)
    return model
