"""Our method, as transformers' loader wants it. Importing this registers it under its name."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightRenaming, apply_renamings
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..conversion import marker
from ..conversion.replace import errors_named, kinds_in, matches, skip_patterns
from .incoming import DENSE, PACKED, Incoming, row_major_names
from .schemes import CODES_NAMES, UnsupportedScheme

# The key of a quantised layer's scales, by layout. Its first group is the layer's name.
_ROW_MAJOR_SCALES = r"(.*experts(?=\.\d+\.\w+\.weight_scale$)|.*(?=\.weight_scale$)).*"
_SCALES = {
    PACKED: r"(.*)\.(?:gate_up_|down_)?scales",
    "mxfp4": r"(.*)\.(?:gate_up|down)_proj_scales",
    "compressed-tensors": _ROW_MAJOR_SCALES,
    "quark": _ROW_MAJOR_SCALES,
}


@register_quantization_config(marker.METHOD)
class Mxfp4mmConfig(QuantizationConfigMixin):
    """A saved marker has the first two arguments. The others say how to read a checkpoint, and are not saved."""

    def __init__(
        self,
        format: int = marker.FORMAT,
        activation_bits: dict[str, int | None] | None = None,
        layout: str = PACKED,
        all_bits: int | None = None,
        skip: list[str] | None = None,
        quant_method: str = marker.METHOD,
    ) -> None:
        if format > marker.FORMAT:
            raise UnsupportedScheme(f"the checkpoint has format {format}, which needs a newer mxfp4mm")
        self.quant_method, self.format, self.activation_bits = quant_method, format, activation_bits
        self.layout, self.all_bits, self.skip = layout, all_bits, skip or []


class _Quantize(ConversionOps):
    """Runs on each dense weight as it is read."""

    def convert(self, input_dict: dict, model: Any = None, missing_keys: Any = None, **_: Any) -> dict:
        quantized: dict[str, torch.Tensor] = {}
        for key, tensor in input_dict.items():
            owner, _dot, name = key.rpartition(".")
            weight = tensor[0] if isinstance(tensor, list) else tensor
            layer = model.get_submodule(owner)
            try:
                quantized |= {f"{owner}.{part}": x for part, x in layer.quantize(name, weight).items()}
                missing_keys.discard(key)
            except (TypeError, ValueError) as error:  # transformers would only log the cause.
                layer.fault = error
        return quantized


def _checkpoint_keys(model: Any, files: list[str] | None) -> Iterator[str]:
    renamings = [step for step in get_model_conversion_mapping(model) if isinstance(step, WeightRenaming)]
    for file in files or ():
        if file.endswith(".safetensors"):
            with safe_open(file, "pt") as tensors:
                yield from (apply_renamings(key, renamings) for key in tensors.keys())  # noqa: SIM118


def _layers_stored_as(layout: str, model: Any, keys: list[str]) -> dict[str, str]:
    """The kinds of the layers whose scales are among `keys`, with or without the base model's prefix."""
    stored = {found[1] for key in keys if (found := re.fullmatch(_SCALES[layout], key))}
    prefix = f"{model.base_model_prefix}."
    return {
        name: kind
        for name, kind in kinds_in(model).items()
        if stored & {name, name.removeprefix(prefix), prefix + name}
    }


def _layers_worth_converting(model: Any, skip: list[str]) -> dict[str, str]:
    """All but the head, the routers, what the model wants in fp32, and `skip`."""
    patterns = [*skip_patterns(model, skip), *(model._keep_in_fp32_modules or ())]
    for name, module in model.named_modules():
        if isinstance(getattr(module, "experts", None), nn.Module):
            patterns += [
                f"{name}.{child}" for child, _ in module.named_children() if re.search("(gate|router)$", child)
            ]
    body = set(model.base_model.modules()) - {model.get_output_embeddings()}
    return {
        name: kind
        for name, kind in kinds_in(model).items()
        if model.get_submodule(name) in body and not matches(name, patterns)
    }


@register_quantizer(marker.METHOD)
class Mxfp4mmQuantizer(HfQuantizer):
    is_trainable = False

    @property
    def serialized_names(self) -> dict[str, list[str]]:
        """With these, transformers merges each expert's codes and scales as it would merge their weights."""
        layout = self.quantization_config.layout
        return {"weight": list(row_major_names(layout, "weight"))} if layout in CODES_NAMES else {}

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("device_map offloads layers to the CPU or the disk, which MXFP4 layers do not support")

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype in (torch.bfloat16, torch.float16) else torch.bfloat16

    def get_new_dtype(self, converter: Any, param: Any, dtype: torch.dtype | None) -> torch.dtype | None:
        """Bytes keep their type, since a cast would change them."""
        return None if dtype == torch.uint8 else super().get_new_dtype(converter, param, dtype)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        owner, _dot, name = param_name.rpartition(".")
        module = model.get_submodule(owner)
        return isinstance(module, Incoming) and module.layout == DENSE and name in module.shapes

    @property
    def quantized_element_size(self) -> float:
        return 4.25 / 8

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize()

    def _bits_of(self, name: str, layout: str) -> int:
        config = self.quantization_config
        if config.all_bits or config.activation_bits is None:
            return config.all_bits or (4 if layout == PACKED else 16)  # The first release left no marker.
        if bits := marker.recorded_bits(config.activation_bits, name):
            return bits
        raise UnsupportedScheme("the config does not record this layer's mode; give activation_bits")

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        layout, skip = self.quantization_config.layout, self.quantization_config.skip
        keys = list(_checkpoint_keys(model, checkpoint_files))
        layers = _layers_stored_as(PACKED if layout == DENSE else layout, model, keys)
        if layout == DENSE:
            layout, layers = (PACKED, layers) if layers else (DENSE, _layers_worth_converting(model, skip))
        if skip and layout != DENSE:
            raise ValueError("skip is for a dense checkpoint, and this one is quantised already")
        for name, kind in layers.items():
            with errors_named(name, ValueError):
                model.set_submodule(
                    name, Incoming(model.get_submodule(name), kind, layout, self._bits_of(name, layout))
                )

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        """One layer at a time is held twice. The model is then as `convert` would have left it."""
        for name in [name for name, module in model.named_modules() if isinstance(module, Incoming)]:
            with errors_named(name, TypeError, ValueError):
                model.set_submodule(name, model.get_submodule(name).finished().eval())
        conversions = model._weight_conversions  # `save_pretrained` undoes them, for the layers that stayed dense.
        self.remove_quantization_config(model)
        model._weight_conversions = conversions
        marker.record_modes(model)
        return model
