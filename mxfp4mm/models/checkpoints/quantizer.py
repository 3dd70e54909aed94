"""Our method, as transformers' loader wants it. Importing this registers it under its name."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ... import state
from ...experts import Experts
from ...linear import Linear
from ..conversion import marker
from ..conversion.replace import errors_named
from ..conversion.routers import take_routers
from . import files
from .declared import Scheme
from .plan import Plan


@register_quantization_config(marker.METHOD)
class Mxfp4mmConfig(QuantizationConfigMixin):
    """It holds `from_pretrained`'s plan, or, where transformers met a folder of ours by itself, the marker."""

    def __init__(self, plan: Plan | None = None, **saved: Any) -> None:
        self.quant_method, self.plan, self.saved = marker.METHOD, plan, saved

    def to_dict(self) -> dict[str, Any]:
        return self.saved | {"quant_method": marker.METHOD}


class _Assemble(ConversionOps):
    """Runs on each tensor of a layer that becomes ours, as it is read."""

    def __init__(self, quantizer: "Mxfp4mmQuantizer") -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict, model: Any = None, missing_keys: Any = None, **_: Any) -> dict:
        ours = [key for key in input_dict if self.quantizer.param_needs_quantization(model, key)]
        for key in ours:
            tensor = input_dict.pop(key)
            missing_keys.discard(key)
            self.quantizer.receive(model, key, tensor[0] if isinstance(tensor, list) else tensor)
        return input_dict


@register_quantizer(marker.METHOD)
class Mxfp4mmQuantizer(HfQuantizer):
    is_trainable = False
    plan: Plan
    _fault: Exception | None = None

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("device_map offloads layers to the CPU or the disk, which packed layers do not support")

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype in (torch.bfloat16, torch.float16) else torch.bfloat16

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        owner, _dot, name = param_name.rpartition(".")
        recipe = None if self.plan.is_ours else self.plan.recipes.get(owner)
        return recipe is not None and (name in recipe.weights or name in recipe.biases)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return 4.25 / 8 if self.param_needs_quantization(model, param_name) else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _Assemble(self)

    def receive(self, model: Any, key: str, tensor: Tensor) -> None:
        owner, _dot, name = key.rpartition(".")
        try:
            with errors_named(owner, TypeError, ValueError):
                if not self._fault and (layer := self.plan.recipes[owner].add(name, tensor)):
                    self._place(model, owner, layer)
        except (TypeError, ValueError, torch.OutOfMemoryError) as error:  # transformers would only log the cause.
            self._fault = error

    def _place(self, model: Any, name: str, layer: Any) -> None:
        layer._is_hf_initialized = True
        for tensor in layer.parameters():
            tensor._is_hf_initialized = True
        if isinstance(layer, Experts):
            vars(layer).update(self.plan.recipes[name].weights)  # A parent may touch them while it sets itself up.
        else:
            layer._name = name
        model.set_submodule(name, layer.eval())

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        config = self.quantization_config
        self.plan = config.plan or Plan(files.mapped_tensors(checkpoint_files), Scheme(config.to_dict()))
        self.plan.draw_up(model)
        for name, recipe in self.plan.recipes.items() if self.plan.is_ours else ():
            self._place(model, name, recipe.blank())
        for key, source in list(model.all_tied_weights_keys.items()):  # A quantised head has weights of its own.
            if {key.rpartition(".")[0], source.rpartition(".")[0]} & self.plan.recipes.keys():
                del model.all_tied_weights_keys[key]
        self._hiding = model.register_state_dict_post_hook(partial(self._hide_settings))
        self._shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}

    def _hide_settings(self, _: Any, tensors: dict[str, Tensor], *__: Any) -> None:
        """The plan has read them, and transformers would look for parameters of their names."""
        for key in [key for key, x in tensors.items() if key.endswith(state.SETTINGS) or state.is_placeholder(x)]:
            if key.rpartition(".")[0] in self.plan.recipes:
                del tensors[key]

    def _finish(self, name: str, layer: nn.Module) -> None:
        for weight in self.plan.recipes[name].weights:
            vars(layer).pop(weight, None)
        layer.requires_grad_(False)
        if self.plan.is_ours:
            with errors_named(name, TypeError, ValueError):
                layer.load_state_dict(layer.state_dict(), assign=True)  # which checks the types and the padding

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        """The model is then as `convert` would have left it."""
        if self._fault:
            raise self._fault
        for key, tensor in model.state_dict().items():  # Not every transformers checks this, beside a quantiser.
            if tensor.shape != self._shapes.get(key, tensor.shape):
                raise ValueError(f"{key} is {list(tensor.shape)}, not {list(self._shapes[key])}")
        self._hiding.remove()
        for name in self.plan.recipes:
            if isinstance(layer := model.get_submodule(name), Linear | Experts):
                self._finish(name, layer)
        conversions = model._weight_conversions  # `save_pretrained` undoes them, for the layers that stayed dense.
        for conversion in conversions or ():
            conversion.quantization_operation = None
        self.remove_quantization_config(model)
        model._weight_conversions = conversions
        take_routers(model)
        marker.record_modes(model)
        return model
