"""vLLM's quantisation configs, with our kernels for the MXFP4 linear layers. All else stays vLLM's."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig, QuarkLinearMethod
from vllm.model_executor.parameter import GroupQuantScaleParameter, PackedvLLMParameter

from .. import ops
from ..checkpoints import schemes
from ..kernels.problem import ACTIVATION_TYPES
from ..linear import Linear, as_activations


@register_weight_loader_v2_supported_method
class Mxfp4mmLinearMethod(LinearMethodBase):
    """vLLM loads a rank's shard row-major, under the checkpoint's names. We shuffle it, and free the original."""

    def __init__(self, codes_name: str, activation_bits: int) -> None:
        self.codes_name, self.activation_bits = codes_name, activation_bits

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        n, k = sum(output_partition_sizes), input_size_per_partition
        if k % 32:
            raise ValueError(
                f"{getattr(layer, 'prefix', 'a layer')}: each rank would hold {k} of K={input_size}, which cuts "
                "a group of 32 weights that share a scale; choose a tensor-parallel size that divides K / 32"
            )
        if params_dtype not in ACTIVATION_TYPES:
            raise TypeError(f"mxfp4mm multiplies bfloat16 or float16, but the model's dtype is {params_dtype}")
        shard = {"input_dim": 1, "output_dim": 0, "weight_loader": attributes["weight_loader"]}
        codes, scales = (torch.empty((n, k // size), dtype=torch.uint8) for size in (2, 32))
        layer.register_parameter(
            self.codes_name, PackedvLLMParameter(data=codes, packed_dim=1, packed_factor=2, **shard)
        )
        layer.register_parameter("weight_scale", GroupQuantScaleParameter(data=scales, **shard))

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.codes_name not in layer._parameters:
            return
        packed = Linear.from_quantized(getattr(layer, self.codes_name).data, layer.weight_scale.data)
        layer.mxfp4mm_sizes = packed.in_features, packed.out_features
        delattr(layer, self.codes_name)
        del layer.weight_scale
        layer.shuffled_codes = nn.Parameter(packed.codes, requires_grad=False)
        layer.shuffled_scales = nn.Parameter(packed.scales, requires_grad=False)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        k, n = layer.mxfp4mm_sizes
        return ops.linear(
            as_activations(x, k), layer.shuffled_codes, layer.shuffled_scales, bias, self.activation_bits, n
        )


class CompressedTensors(CompressedTensorsConfig):
    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        scheme = self.get_scheme_dict(layer, prefix) if isinstance(layer, LinearBase) else None
        if scheme and scheme["format"] == schemes.COMPRESSED_FORMAT:
            group = {
                key: scheme[key].model_dump(mode="json")
                for key in ("weights", "input_activations", "output_activations")
                if scheme.get(key)
            }
            with contextlib.suppress(schemes.UnsupportedScheme):
                schemes.require_no_rotation(self.config or {})
                bits = schemes.compressed_tensors_bits(group)
                return Mxfp4mmLinearMethod(schemes.CODES_NAMES["compressed-tensors"], bits)
        return super().get_quant_method(layer, prefix)


class Quark(QuarkConfig):
    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, LinearBase) and self.get_quant_method_target(prefix, type(layer))[2] is QuarkLinearMethod:
            with contextlib.suppress(schemes.UnsupportedScheme):
                schemes.require_no_rotation(self.quant_config)
                bits = schemes.quark_bits(self._find_matched_config(prefix, type(layer)))
                return Mxfp4mmLinearMethod(schemes.CODES_NAMES["quark"], bits)
        return super().get_quant_method(layer, prefix)
