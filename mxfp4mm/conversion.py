"""Replace a model's linear layers."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from .linear import Linear

Model = TypeVar("Model", bound=nn.Module)


def _matches(name: str, pattern: str) -> bool:
    """A pattern names whole parts of a dotted name: "mlp" matches "layers.0.mlp.up"."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _is_replaceable(module: nn.Module, parent: nn.Module) -> bool:
    # A subclass may do more than multiply, and torch's encoder layer reads `.weight` itself.
    return type(module) is nn.Linear and not isinstance(parent, nn.TransformerEncoderLayer)


def convert(model: Model, skip: str | Iterable[str] = ()) -> Model:
    """Replace each `nn.Linear` inside `model` with a `Linear`, in place, and return `model`.

    `skip` names modules to leave, with all that they hold; shell wildcards work. On an error the
    model is unchanged.
    """
    if not isinstance(model, nn.Module) or isinstance(model, nn.Linear):
        raise TypeError(f"model must be a module that holds layers, got {type(model).__name__}; see Linear.from_linear")
    patterns = [skip] if isinstance(skip, str) else list(skip)
    modules = dict(model.named_modules(remove_duplicate=False))
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in modules):
            raise ValueError(f"skip: {pattern!r} matches no module of the model")

    places = {
        name: module for name, module in modules.items() if _is_replaceable(module, modules[name.rpartition(".")[0]])
    }
    if not places and not any(isinstance(module, Linear) for module in modules.values()):
        raise ValueError("model holds no torch.nn.Linear that can be replaced")
    skipped = {module for name, module in places.items() if any(_matches(name, pattern) for pattern in patterns)}

    replacements: dict[nn.Module, Linear] = {}  # A layer that is used twice stays one layer.
    for name, module in places.items():
        if isinstance(module, nn.Linear) and module not in skipped and module not in replacements:
            try:
                replacements[module] = Linear.from_linear(module)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{name}: {error}") from None
    for name, module in places.items():
        if module in replacements:
            model.set_submodule(name, replacements[module])
    return model
