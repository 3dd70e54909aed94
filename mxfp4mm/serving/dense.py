"""A linear layer whose weights stay in 16 bits: on the direct kernel at small batches, and else on torch's own."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..kernels import hopper
from ..kernels.common.base import Plan, aligned, architecture_of
from ..kernels.common.problem import ACTIVATION_TYPES, Problem
from ..kernels.dispatch import has_hopper_kernels
from .linear import bias_types
from .operators import opaque_operator
from .report import Report
from .trials import dense_trials


def _problem_of(m: int, weight: Tensor, bias_type: torch.dtype | None) -> Problem:
    n, k = weight.shape
    return Problem(m, n, k, n, weight.dtype, 16, bias_type)


def _gains(weight: Tensor) -> bool:
    """Whether some batch is faster on our kernel. A tower that the engine has dropped is on the meta device."""
    if weight.is_meta or weight.dim() != 2 or weight.dtype not in ACTIVATION_TYPES or not weight.is_contiguous():
        return False
    return has_hopper_kernels(architecture_of(weight.device)) and bool(
        hopper.choose_dense(_problem_of(1, weight, None))
    )


def take_dense(report: Report, name: str, layer: Any, method: Any) -> None:
    """Give an engine's `layer` the `method` that calls `dense_linear`, if it gains by that."""
    if _gains(layer.weight):
        layer.quant_method = method
        report.taken["with their 16-bit weights, at small batches"][name] += 1
        for bias_type in bias_types(layer):
            longest = _problem_of(hopper.MOST_DENSE_ROWS, layer.weight, bias_type)
            report.warm_up(name, layer.weight.device, dense_trials, longest)


@functools.lru_cache(maxsize=4096)
def _plan_for(device: torch.device, problem: Problem) -> Plan | None:
    config = hopper.choose_dense(problem)
    return config.plan(problem, is_packed=False) if config else None


def _dense_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    m = x.shape[:-1].numel()
    is_ours = m <= hopper.MOST_DENSE_ROWS and (x.dtype, x.shape[-1]) == (weight.dtype, weight.shape[1])
    if is_ours and has_hopper_kernels(architecture_of(x.device)):
        with torch.accelerator.device_index(x.device.index):
            if plan := _plan_for(x.device, _problem_of(m, weight, bias if bias is None else bias.dtype)):
                out = plan.run(aligned(x), aligned(weight), None, bias if bias is None else aligned(bias))
                return out.view(*x.shape[:-1], len(weight))
    return linear(x, weight, bias)


def _fake_dense_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


dense_linear = opaque_operator("dense_linear", _dense_linear, _fake_dense_linear)
