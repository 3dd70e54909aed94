"""What a transformers config says of a converted model."""

import copy
from typing import Any

from torch import nn

from ...experts import Experts
from ...linear import Linear

METHOD = "mxfp4mm"
FORMAT = 2  # In format 1, the layers' states hold no settings.


def modes_in(model: nn.Module) -> dict[str, int | None]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module.activation_bits for name, module in modules if isinstance(module, Linear | Experts)}


def _own_config(model: Any) -> Any:
    """Give `model` a copy of its config, which other models may share."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        for name, value in vars(module).items():
            if hasattr(value, "get_text_config") and id(value) in copies:
                vars(module)[name] = copies[id(value)]
    return model.config


def usual_conversions(model: Any) -> list[Any]:
    """How transformers renames and joins the family's tensors, whatever this model was loaded from."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    steps = get_model_conversion_mapping(model, add_legacy=False)
    return [step for step in steps if not isinstance(step, PrefixChange)]


def _save_layers_apart(model: Any) -> None:
    """`save_pretrained` joins some families' q, k and v into one tensor, which packed layers do not survive."""
    from transformers.core_model_loading import WeightConverter

    steps = getattr(model, "_weight_conversions", None)
    if steps is None:
        steps = usual_conversions(model)
    keys = [f"{name}.weight" for name, module in model.named_modules() if isinstance(module, Linear)]
    joins = [(step, step.reverse_transform()) for step in steps if isinstance(step, WeightConverter)]
    harmful = {id(step) for step, join in joins if any(join.rename_source_key(key)[1] for key in keys)}
    if harmful:
        model._weight_conversions = [step for step in steps if id(step) not in harmful]


def record_modes(model: Any) -> None:
    """Mark a whole model, so that other readers can say what it is. A part's config is also that of its whole."""
    # peft wraps a model, and each adapted layer. Neither wrapper is in the base model's checkpoint.
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not hasattr(model, "save_pretrained") or getattr(model, "base_model", model) is model:
        return
    earlier = getattr(model.config, "quantization_config", None) or {}
    if (earlier if isinstance(earlier, dict) else earlier.to_dict()).get("quant_method", METHOD) != METHOD:
        return  # Its other layers need that scheme.
    if modes := {name.removesuffix(".base_layer"): bits for name, bits in modes_in(model).items()}:
        _own_config(model).quantization_config = {"quant_method": METHOD, "format": FORMAT, "activation_bits": modes}
        _save_layers_apart(model)
    elif earlier:
        del _own_config(model).quantization_config


def recorded_bits(modes: dict[str, int | None], name: str) -> int | None:
    """The bits of the layer `name`, which a marker's `modes` may know from a deeper or a higher root."""
    if name in modes:
        return modes[name]
    found = {bits for known, bits in modes.items() if name.endswith(f".{known}") or known.endswith(f".{name}")}
    return found.pop() if len(found) == 1 else None
