"""What a transformers config says of a converted model. A state dict does not hold the activations' bits."""

from typing import Any

from torch import nn

from ..experts import Experts
from ..linear import Linear

METHOD = "mxfp4mm"
FORMAT = 1


def modes_in(model: nn.Module) -> dict[str, int | None]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module.activation_bits for name, module in modules if isinstance(module, Linear | Experts)}


def record_modes(model: nn.Module) -> None:
    """Note each layer's bits in the config, if there is one. `model` may be only a part of what is saved later."""
    configs: list[Any] = [getattr(module, "config", None) for module in model.modules()]
    config = next((config for config in configs if hasattr(config, "save_pretrained")), None)
    if config is None:
        return
    earlier = getattr(config, "quantization_config", None) or {}
    earlier = earlier if isinstance(earlier, dict) else earlier.to_dict()
    if earlier.get("quant_method", METHOD) != METHOD:
        return  # Its other layers need that scheme.
    # peft wraps a model, and each adapted layer. Neither wrapper is in the base model's checkpoint.
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    modes = {name.removesuffix(".base_layer"): bits for name, bits in modes_in(model).items()}
    if not hasattr(model, "save_pretrained"):  # Names inside a part repeat. None says that their bits differ.
        known = earlier.get("activation_bits", {})
        modes = known | {name: bits if known.get(name, bits) == bits else None for name, bits in modes.items()}
    if modes:
        config.quantization_config = {"quant_method": METHOD, "format": FORMAT, "activation_bits": modes}
    else:
        vars(config).pop("quantization_config", None)


def recorded_bits(modes: dict[str, int | None], name: str) -> int | None:
    """The bits of the layer `name`, which a marker's `modes` may know from a deeper or a higher root."""
    if name in modes:
        return modes[name]
    found = {bits for known, bits in modes.items() if name.endswith(f".{known}") or known.endswith(f".{name}")}
    return found.pop() if len(found) == 1 else None
