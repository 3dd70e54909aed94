"""A rank's shard of a linear layer with 4-bit weights. The engines' classes for those have the same form."""

from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..kernels import dispatch
from ..kernels.common.problem import Problem
from ..kernels.common.repacking import served_layout
from ..kernels.common.scales import VALUES_PER_SCALE
from ..linear import as_activations
from ..schemes import Naming
from . import nvfp4
from .operators import opaque_operator
from .report import Report, short_name
from .rounding import bits_for
from .trials import linear_trials


def bias_types(layer: Any) -> set[torch.dtype | None]:
    """Of what `layer` may hand to its method. Among the ranks that split K, only one adds the bias."""
    if layer.skip_bias_add or getattr(layer, "bias", None) is None:
        return {None}
    splits_k = getattr(layer, "input_size_per_partition", layer.input_size) < layer.input_size
    return {layer.bias.dtype, None} if splits_k else {layer.bias.dtype}


def _linear(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, bits: int, width: int, layout: str
) -> Tensor:
    return dispatch.linear(x, codes, scales, bias, bits_for(x.numel() // x.shape[-1], bits), width, layout)  # type: ignore[arg-type]


packed_linear = opaque_operator("packed_linear", _linear, lambda x, *rest: x.new_empty((*x.shape[:-1], rest[4])))


class PackedLinearMethod:
    """The engine loads the shard row-major, under the checkpoint's names. A subclass then packs it."""

    parameters: ClassVar[ModuleType]  # the engine's, whose classes know how to load a shard

    def __init__(self, prefix: str, naming: Naming, activation_bits: int, report: Report, most_tokens: int) -> None:
        self.prefix, self.naming, self.activation_bits = prefix, naming, activation_bits
        self.report, self.most_tokens = report, most_tokens

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **rest: Any,
    ) -> None:
        n, k = sum(output_partition_sizes), input_size_per_partition
        size, load, kinds = VALUES_PER_SCALE[self.naming.weight_format], rest["weight_loader"], self.parameters
        if k % size:
            raise ValueError(
                f"{self.prefix}: each rank would hold {k} of K={input_size}, which cuts "
                f"a group of {size} weights that share a scale; choose a tensor-parallel size that divides K / {size}"
            )
        self.in_features, self.out_features, self.widths = k, n, list(output_partition_sizes)
        self.layout = served_layout(self.activation_bits, params_dtype)
        shard = {"input_dim": 1, "output_dim": 0, "weight_loader": load}
        codes = torch.zeros((n, k // 2), dtype=torch.uint8)
        scales = torch.zeros((n, k // size), dtype=torch.float8_e4m3fn if self.naming.tensor_scale else torch.uint8)
        layer.register_parameter(
            self.naming.codes, kinds.PackedvLLMParameter(data=codes, packed_dim=1, packed_factor=2, **shard)
        )
        layer.register_parameter("weight_scale", kinds.GroupQuantScaleParameter(data=scales, **shard))
        if self.naming.tensor_scale:
            parts = (len(self.widths),)
            nvfp4.add_scales(
                layer, "", self.naming, parts, lambda x: kinds.PerTensorScaleParameter(data=x, weight_loader=load)
            )

    def codes(self, layer: Any) -> Tensor:
        return getattr(layer, self.naming.codes)

    def warm_up(self, layer: Any) -> None:
        codes = self.codes(layer)
        sizes = self.most_tokens, len(codes), 2 * codes.shape[1], self.out_features
        weights = self.naming.weight_format, self.layout
        for bias_type in bias_types(layer):
            longest = Problem(*sizes, layer.params_dtype, self.activation_bits, bias_type, *weights)
            self.report.warm_up(short_name(self.prefix), codes.device, linear_trials, longest)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        x, _ = as_activations(x, self.in_features)
        settings = self.activation_bits, self.out_features, self.layout
        return packed_linear(x, self.codes(layer), layer.weight_scale, bias, *settings)
