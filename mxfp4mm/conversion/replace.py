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


def _adapter_modules(model: nn.Module) -> set[nn.Module]:
    """What peft has added to `model`, and trains."""
    parts = (
        part
        for module in model.modules()
        for name, part in module.named_children()
        if name in (*getattr(module, "adapter_layer_names", ()), "prompt_encoder")
    )
    return {module for part in parts for module in part.modules()}


def kinds_in(model: nn.Module) -> dict[str, str]:
    """`kind_of` each module that has one, by every name that it has. An adapter's own layers have none."""
    modules, adapters = dict(model.named_modules(remove_duplicate=False)), _adapter_modules(model)
    kinds = {name: kind_of(module, modules[name.rpartition(".")[0]]) for name, module in modules.items() if name}
    return {name: kind for name, kind in kinds.items() if kind and modules[name] not in adapters}


def skip_patterns(model: nn.Module, skip: str | Iterable[str]) -> list[str]:
    patterns = [skip] if isinstance(skip, str) else list(skip)
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name, _ in model.named_modules(remove_duplicate=False)):
            raise ValueError(f"skip: {pattern!r} matches no module of the model")
    return patterns


def _converted(name: str, module: nn.Module, kind: str, activation_bits: int) -> Linear | Experts:
    """A quantised copy of `module`. An error starts with `name`."""
    with errors_named(name, TypeError, ValueError):
        if kind != "linear" and name.endswith(".base_layer"):
            raise ValueError("an adapter depends on this layer's dense form; merge it first, or use skip")
        if kind == "experts":
            return dense_experts.quantize(module, activation_bits).train(module.training)
        if kind == "conv1d":
            weight = module.get_parameter("weight").T
            layer = Linear._from_dense(weight, module.get_parameter("bias"), activation_bits).train(module.training)
        else:
            assert isinstance(module, nn.Linear)
            layer = Linear.from_linear(module, activation_bits=activation_bits)
    layer._name = name
    return layer


def _options_for(kinds: Iterable[str]) -> str:
    return "".join(f"; {kind}=True converts its {kind} layers" for kind in sorted(set(kinds) - {"linear"}))


def warn_if_mostly_dense(caller: str, model: nn.Module, patterns: list[str]) -> None:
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
            f"mxfp4mm.{caller} left {share:.0%} of the weights dense, most in {holder}{_options_for(left)}",
            stacklevel=3,
        )


def convert(
    model: Model,
    skip: str | Iterable[str] = (),
    *,
    activation_bits: int | None = None,
    conv1d: bool = False,
    experts: bool = False,
    experts_only: bool = False,
) -> Model:
    """Replace each `nn.Linear` inside `model` with a `Linear`, in place, and return `model`.

    `skip` names modules to leave, with all that they hold; shell wildcards work. `conv1d` and `experts` take
    transformers' layers of those kinds too, and `experts_only` takes nothing but its experts. `activation_bits` is 4
    unless given, or 16 with `experts_only`. On an error the model is unchanged.
    """
    if not isinstance(model, nn.Module) or (isinstance(model, nn.Linear) and not isinstance(model, Linear)):
        raise TypeError(f"model must be a module that holds layers, got {type(model).__name__}; see Linear.from_linear")
    bits = (16 if experts_only else 4) if activation_bits is None else activation_bits
    require_activation_bits(bits)
    patterns, kinds = skip_patterns(model, skip), kinds_in(model)
    wanted = {"linear": not experts_only, "conv1d": conv1d and not experts_only, "experts": experts or experts_only}
    places = {name: model.get_submodule(name) for name, kind in kinds.items() if wanted[kind]}
    if not places and not any(
        isinstance(module, Experts if experts_only else Linear | Experts) for module in model.modules()
    ):
        if experts_only:
            raise ValueError("experts_only: model holds none of transformers' modules of experts")
        raise ValueError(f"model holds no torch.nn.Linear that can be replaced{_options_for(kinds.values())}")
    skipped = {module for name, module in places.items() if matches(name, patterns)}

    replacements: dict[nn.Module, Linear | Experts] = {}  # A layer that is used twice stays one layer.
    for name, module in places.items():
        if module not in skipped and module not in replacements:
            replacements[module] = _converted(name, module, kinds[name], bits)
    for name, module in places.items():
        if module in replacements:
            model.set_submodule(name, replacements[module])
    record_modes(model)
    if not experts_only:
        warn_if_mostly_dense("convert", model, patterns)
    if activation_bits is None and bits == 4 and replacements and hasattr(model, "save_pretrained"):
        warnings.warn(
            "mxfp4mm.convert rounds activations to 4 bits unless told otherwise, which can ruin a model that was "
            "not calibrated for it; pass activation_bits=16, or activation_bits=4 to confirm",
            stacklevel=2,
        )
    return model
