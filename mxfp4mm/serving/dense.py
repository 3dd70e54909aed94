"""A linear layer whose weights stay in 16 bits: on the direct kernel at small batches, and else on torch's own."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..kernels import hopper
from ..kernels.common.base import Plan, aligned, architecture_of
from ..kernels.common.problem import ACTIVATION_TYPES, Problem
from ..kernels.dispatch import has_hopper_kernels


def problem_of(m: int, weight: Tensor, bias: Tensor | None) -> Problem:
    n, k = weight.shape
    return Problem(m, n, k, n, weight.dtype, 16, None if bias is None else bias.dtype)


def gains(weight: Tensor) -> bool:
    """Whether some batch is faster on our kernel."""
    if weight.dim() != 2 or weight.dtype not in ACTIVATION_TYPES or not weight.is_contiguous():
        return False
    return has_hopper_kernels(architecture_of(weight.device)) and bool(hopper.choose_dense(problem_of(1, weight, None)))


@functools.lru_cache(maxsize=4096)
def _plan_for(device: torch.device, problem: Problem) -> Plan | None:
    config = hopper.choose_dense(problem)
    return config.plan(problem, is_packed=False) if config else None


# One operator, so that torch.compile leaves the choice to each call.
@torch.library.custom_op("mxfp4mm::dense_linear", mutates_args=())
def dense_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    m = x.shape[:-1].numel()
    is_ours = m <= hopper.MOST_DENSE_ROWS and (x.dtype, x.shape[-1]) == (weight.dtype, weight.shape[1])
    if is_ours and has_hopper_kernels(architecture_of(x.device)):
        with torch.accelerator.device_index(x.device.index):
            if plan := _plan_for(x.device, problem_of(m, weight, bias)):
                out = plan.run(aligned(x), aligned(weight), None, bias if bias is None else aligned(bias))
                return out.view(*x.shape[:-1], len(weight))
    return linear(x, weight, bias)


@dense_linear.register_fake
def _fake_dense_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))
