"""A residual's sum and its RMS norm, in a launch that overlaps those before and after it."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..kernels import hopper
from ..kernels.common.base import aligned, architecture_of
from ..kernels.dispatch import has_hopper_kernels
from ..kernels.moe.launch import Start
from .operators import opaque_operator


@functools.lru_cache(maxsize=4096)
def _start_for(device: torch.device, *form: Any) -> Start:
    return hopper.norm_launcher(*form)


def _outputs(
    residual: Tensor, first: Tensor, second: Tensor | None, weight: Tensor, epsilon: float, keeps_sum: bool
) -> tuple[Tensor, Tensor]:
    return first.new_empty(first.shape), first.new_empty(first.shape if keeps_sum else 0)


def _add_norm(
    residual: Tensor, first: Tensor, second: Tensor | None, weight: Tensor, epsilon: float, keeps_sum: bool
) -> tuple[Tensor, Tensor]:
    """The norm of the terms' sum, and that sum or an empty tensor. Each is rounded once.

    All tensors have one type, and the terms one shape.
    """
    normed, summed = _outputs(residual, first, second, weight, epsilon, keeps_sum)
    if first.numel() and has_hopper_kernels(architecture_of(first.device)):
        form = first.shape[:-1].numel(), len(weight), first.dtype, epsilon, second is not None, keeps_sum
        inputs = (tensor if tensor is None else aligned(tensor) for tensor in (residual, first, second, weight))
        with torch.accelerator.device_index(first.device.index):
            _start_for(first.device, *form)(*inputs, normed, summed if keeps_sum else None)
    else:
        total = residual.float() + first + (0 if second is None else second)
        normed.copy_(torch.nn.functional.rms_norm(total, weight.shape, weight.float(), epsilon))
        if keeps_sum:
            summed.copy_(total)
    return normed, summed


add_norm = opaque_operator("add_norm", _add_norm, _outputs)
