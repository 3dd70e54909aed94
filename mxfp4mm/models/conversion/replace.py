"""Replace a model's linear layers and experts."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch import Tensor, nn

from ... import hooks
from ...experts import Experts
from ...kernels.common.problem import require_activation_bits
from ...kernels.common.scales import require_format
from ...linear import Linear
from . import dense_experts
from .marker import record_modes
from .routers import take_routers
from .selection import select, shared_largest, warn_if_mostly_dense

Model = TypeVar("Model", bound=nn.Module)


@contextlib.contextmanager
def errors_named(name: str, *kinds: type[Exception]) -> Iterator[None]:
    """Start the message of such an error with the layer's `name`."""
    try:
        yield
    except kinds as error:
        error.args = (f"{name}: {error}",)  # Not every kind of error can be made from a message.
        raise


def _converted(
    name: str, module: Any, kind: str, activation_bits: int, weight_format: str, largest: float
) -> Linear | Experts:
    """A quantised copy of `module`, with its hooks."""
    layer: Linear | Experts
    if kind == "linear":
        layer = Linear._from_linear(module, activation_bits, weight_format, largest)
    elif name.endswith(".base_layer"):
        raise ValueError("an adapter depends on this layer's dense form; merge it first, or use skip")
    else:
        hooks.require_plain_forward(module)
        if kind == "experts":
            layer = dense_experts.quantize(module, activation_bits, weight_format)
        else:
            layer = Linear._from_dense(module.weight.T, module.bias, activation_bits, weight_format)
    hooks.carry_hooks(module, layer, keep_handles=True)
    if isinstance(layer, Linear):
        layer._name = name
    return layer.train(module.training)


def convert(
    model: Model,
    skip: str | Iterable[str] = (),
    *,
    activation_bits: int = 16,
    weight_format: str = "mxfp4",
    conv1d: bool = True,
    experts: bool | None = None,
    experts_only: bool | None = None,
) -> Model:
    """Replace the layers inside `model` with ours, in place, and return `model`. On an error it is unchanged.

    Of a mixture it takes the experts alone, unless `experts_only` is False or `experts` is given. `skip` names modules
    to leave, with all that they hold; shell wildcards work. `conv1d=False` and `experts=False` leave those kinds.
    """
    if not isinstance(model, nn.Module) or (isinstance(model, nn.Linear) and not isinstance(model, Linear)):
        raise TypeError(f"model must be a module that holds layers, got {type(model).__name__}; see Linear.from_linear")
    require_activation_bits(activation_bits)
    require_format(weight_format, activation_bits)
    if experts_only is None and experts is not None:
        experts_only = False
    kinds_left = ["conv1d"] * (not conv1d) + ["experts"] * (experts is False and not experts_only)
    kinds = select(model, skip, experts_only, kinds_left)
    places = {name: model.get_submodule(name) for name in kinds}

    def weights_of(name: str) -> list[Tensor]:
        return [weight for key, weight in places[name].named_parameters() if key == "weight"]

    largest = shared_largest(kinds, weights_of) if weight_format == "nvfp4" else {}
    replacements: dict[nn.Module, Linear | Experts] = {}  # A layer that is used twice stays one layer.
    for name, module in places.items():
        if module not in replacements:
            with errors_named(name, TypeError, ValueError):
                replacements[module] = _converted(
                    name, module, kinds[name], activation_bits, weight_format, largest.get(name, 0)
                )
    for name, module in places.items():
        model.set_submodule(name, replacements[module])
    take_routers(model)
    record_modes(model)
    warn_if_mostly_dense("convert", model)
    return model
