"""A residual's sum and its RMS norm, in a launch that overlaps those before and after it."""

import functools

import torch
from torch import Tensor

from ..kernels import hopper
from ..kernels.common.base import aligned, architecture_of
from ..kernels.dispatch import has_hopper_kernels
from ..kernels.moe.launch import Start
from .operators import opaque_operator


@functools.lru_cache(maxsize=4096)
def _start_for(device: torch.device, rows: int, width: int, dtype: torch.dtype, epsilon: float) -> Start:
    return hopper.norm_launcher(rows, width, dtype, epsilon)


def _outputs(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


def _add_norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The norm of the sum, and the sum. Each is rounded once. All tensors have one type, and both terms one shape."""
    normed, summed = _outputs(x)
    if x.numel() and has_hopper_kernels(architecture_of(x.device)):
        with torch.accelerator.device_index(x.device.index):
            start = _start_for(x.device, x.shape[:-1].numel(), x.shape[-1], x.dtype, epsilon)
            start(aligned(x), aligned(residual), aligned(weight), normed, summed)
    else:
        total = x.float() + residual
        normed.copy_(torch.nn.functional.rms_norm(total, weight.shape, weight.float(), epsilon))
        summed.copy_(total)
    return normed, summed


add_norm = opaque_operator("add_norm", _add_norm, _outputs)
