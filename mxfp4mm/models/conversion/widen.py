"""From our linear layers back to dense ones."""

from torch import nn

from ... import hooks
from ...linear import Linear
from .marker import record_modes
from .replace import Model


def _dense(layer: Linear) -> nn.Linear:
    dense = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta").train(layer.training)
    dense.weight = nn.Parameter(layer.to_dense(layer._dense_type), requires_grad=False)
    dense.register_parameter("bias", layer.bias)
    hooks.carry_hooks(layer, dense, keep_handles=True)
    return dense


def widen(model: Model) -> Model:
    """Replace each `Linear` inside `model` with an `nn.Linear` of its values, in place, and return `model`.

    An adapter can then be merged. Experts stay packed, and no activation of a widened layer is rounded.
    """
    if not isinstance(model, nn.Module) or isinstance(model, Linear):
        raise TypeError(f"model must be a module that holds layers, got {type(model).__name__}; see Linear.to_dense")
    places = {name: at for name, at in model.named_modules(remove_duplicate=False) if isinstance(at, Linear)}
    dense = {layer: _dense(layer) for layer in set(places.values())}
    for name, layer in places.items():
        model.set_submodule(name, dense[layer])
    record_modes(model)
    return model
