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
from vllm.model_executor.parameter import GroupQuantScaleParameter, PackedvLLMParameter, PerTensorScaleParameter
from vllm.model_executor.utils import move_parameter, replace_parameter

from ... import ops
from ...kernels.common.problem import Problem
from ...kernels.common.scales import VALUES_PER_SCALE
from ...linear import Linear, as_activations
from ...schemes import Naming
from ..trials import linear_trials
from . import nvfp4
from .report import Warmer, name_of


def added_bias(layer: Any) -> Tensor | None:
    """The one that `layer` hands to its method."""
    is_left_out = layer.skip_bias_add or (isinstance(layer, RowParallelLinear) and layer.tp_rank > 0)
    return None if is_left_out else layer.bias


@register_weight_loader_v2_supported_method
class Mxfp4mmLinearMethod(LinearMethodBase):
    """vLLM loads a rank's shard row-major, under the checkpoint's names. We shuffle it in its place."""

    def __init__(self, naming: Naming, activation_bits: int) -> None:
        self.naming, self.activation_bits, self.warm = naming, activation_bits, Warmer()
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
        size, load = VALUES_PER_SCALE[self.naming.weight_format], attributes["weight_loader"]
        if k % size:
            raise ValueError(
                f"{getattr(layer, 'prefix', 'a layer')}: each rank would hold {k} of K={input_size}, which cuts "
                f"a group of {size} weights that share a scale; choose a tensor-parallel size that divides K / {size}"
            )
        self.in_features, self.out_features, self.widths = k, n, list(output_partition_sizes)
        shard = {"input_dim": 1, "output_dim": 0, "weight_loader": load}
        codes = torch.empty((n, k // 2), dtype=torch.uint8)
        scales = torch.empty((n, k // size), dtype=torch.float8_e4m3fn if self.naming.tensor_scale else torch.uint8)
        layer.register_parameter(
            self.naming.codes, PackedvLLMParameter(data=codes, packed_dim=1, packed_factor=2, **shard)
        )
        layer.register_parameter("weight_scale", GroupQuantScaleParameter(data=scales, **shard))
        if self.naming.tensor_scale:
            parts = (len(self.widths),)
            nvfp4.add_scales(
                layer, "", self.naming, parts, lambda x: PerTensorScaleParameter(data=x, weight_loader=load)
            )

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.naming.codes != "weight":  # LoRA and MLA look for that name.
            move_parameter(layer, self.naming.codes, "weight")
        row_scales = nvfp4.take_row_scales(layer, "", self.naming, self.widths)[0] if self.naming.tensor_scale else None
        packed = Linear.from_quantized(layer.weight.data, layer.weight_scale.data, tensor_scale=row_scales)
        replace_parameter(layer, "weight", packed.codes)
        replace_parameter(layer, "weight_scale", packed.scales)
        bias_type = None if (bias := added_bias(layer)) is None else bias.dtype
        sizes = self.most_tokens, len(layer.weight), 2 * layer.weight.shape[1], self.out_features
        longest = Problem(*sizes, layer.params_dtype, self.activation_bits, bias_type, self.naming.weight_format)
        self.warm(name_of(layer), layer.weight.device, linear_trials, longest)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        x, _ = as_activations(x, self.in_features)
        return ops.linear(x, layer.weight, layer.weight_scale, bias, self.activation_bits, self.out_features)
