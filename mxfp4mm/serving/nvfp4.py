"""The parameters that NVFP4 has beside its codes, as an engine's loaders fill them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..schemes import Naming


def add_scales(layer: nn.Module, stem: str, naming: Naming, shape: tuple, parameter: Callable[[Tensor], Any]) -> None:
    """One tensor scale and one input scale for each fused part. NaN shows that the checkpoint had none."""
    for name in (naming.tensor_scale, naming.input_scale):
        layer.register_parameter(stem + name, parameter(torch.full(shape, torch.nan, dtype=torch.float32)))
    for name in (naming.tensor_scale, "weight_scale"):
        getattr(layer, stem + name).dummy_weight_value = 2**-4  # vLLM's random scales could be negative.


def row_scales(layer: Any, prefix: str, stem: str, naming: Naming, widths: list[int]) -> Tensor:
    """[matrices, rows]. Each fused part keeps its own scale."""
    scales = getattr(layer, stem + naming.tensor_scale).data
    if scales.isnan().any():
        raise ValueError(f"{prefix}: the checkpoint lacks some {stem}{naming.tensor_scale}, or it is NaN")
    parts = (1 / scales if naming.is_reciprocal else scales).view(-1, len(widths))
    return parts.repeat_interleave(torch.tensor(widths, device=parts.device), 1)
