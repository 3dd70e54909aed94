"""vLLM's method for a rank's shard of a linear layer."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    RowParallelLinear,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import GroupQuantScaleParameter, PackedvLLMParameter
from vllm.model_executor.utils import move_parameter, replace_parameter

from ... import ops
from ...kernels.common.problem import Problem
from ...linear import Linear, as_activations
from ..trials import linear_trials
from .report import Warmer, name_of


def added_bias(layer: Any) -> Tensor | None:
    """The one that `layer` hands to its method."""
    is_left_out = layer.skip_bias_add or (isinstance(layer, RowParallelLinear) and layer.tp_rank > 0)
    return None if is_left_out else layer.bias


@register_weight_loader_v2_supported_method
class Mxfp4mmLinearMethod(LinearMethodBase):
    """vLLM loads a rank's shard row-major, under the checkpoint's names. We shuffle it in its place."""

    def __init__(self, codes_name: str, activation_bits: int) -> None:
        self.codes_name, self.activation_bits, self.warm = codes_name, activation_bits, Warmer()
        self.most_tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens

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
        self.in_features, self.out_features = k, n
        shard = {"input_dim": 1, "output_dim": 0, "weight_loader": attributes["weight_loader"]}
        codes, scales = (torch.empty((n, k // size), dtype=torch.uint8) for size in (2, 32))
        layer.register_parameter(
            self.codes_name, PackedvLLMParameter(data=codes, packed_dim=1, packed_factor=2, **shard)
        )
        layer.register_parameter("weight_scale", GroupQuantScaleParameter(data=scales, **shard))

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.codes_name != "weight":  # LoRA and MLA look for that name.
            move_parameter(layer, self.codes_name, "weight")
        packed = Linear.from_quantized(layer.weight.data, layer.weight_scale.data)
        replace_parameter(layer, "weight", packed.codes)
        replace_parameter(layer, "weight_scale", packed.scales)
        bias_type = None if (bias := added_bias(layer)) is None else bias.dtype
        sizes = self.most_tokens, len(layer.weight), 2 * layer.weight.shape[1], self.out_features
        longest = Problem(*sizes, layer.params_dtype, self.activation_bits, bias_type)
        self.warm(name_of(layer), layer.weight.device, linear_trials, longest)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        x, _ = as_activations(x, self.in_features)
        return ops.linear(x, layer.weight, layer.weight_scale, bias, self.activation_bits, self.out_features)
