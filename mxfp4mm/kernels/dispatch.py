"""From a problem to the plan that serves it on a device."""

import functools
import math
import threading

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import hopper
from .common.base import Plan, aligned, architecture_of, gfx950_plan, hopper_fault
from .common.in_torch import multiply_in_torch
from .common.problem import Problem, describe
from .common.repacking import Layout
from .common.rounding import odd_bfloat16
from .portable.linear import choose_general

_MOST_PLANS = 4096
_problems: dict[tuple, tuple[torch.device, Problem]] = {}  # by the arguments' shapes, types and devices
_plans: dict[tuple[torch.device, Problem], Plan] = {}
_planning = threading.Lock()
_distrust = ""


def _cut_to_width(plan: Plan, problem: Problem) -> Plan:
    """`plan`, which is the submission's, with its result cut to the problem's width and cast to its type."""

    def run(a: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
        padded = bias if bias is None or problem.width == problem.n else pad(bias, (0, problem.n - problem.width))
        return plan.run(a, codes, scales, padded)[:, : problem.width].to(problem.dtype).contiguous()

    return plan if (problem.width, problem.dtype) == (problem.n, torch.bfloat16) else plan._replace(run=run)


def _gfx950_four_bits(device: torch.device, problem: Problem) -> tuple[Plan, bool]:
    plan, keep = gfx950_plan(device, problem.shape, problem.bias_type)
    plan = _cut_to_width(plan, problem)
    if problem.dtype == torch.bfloat16:
        return plan, keep
    return plan._replace(run=lambda a, *rest: plan.run(odd_bfloat16(a), *rest)), keep


def has_hopper_kernels(architecture: str) -> bool:
    return architecture == "cuda:90" and not (_distrust or hopper_fault())


def distrust_hopper(reason: str) -> None:
    """From now on, plans use the portable kernels."""
    global _distrust
    with _planning:
        _distrust = reason
        _plans.clear()


def _build_plan(device: torch.device, problem: Problem) -> tuple[Plan, bool]:
    """A plan, and whether it is the one to keep."""
    if problem.m == 0:
        return Plan("empty", lambda a, *_: a.new_empty((0, problem.width))), True
    architecture = architecture_of(device)
    if architecture == "cpu":
        in_torch = Plan(
            "torch", functools.partial(multiply_in_torch, bits=problem.activation_bits, layout=problem.layout)
        )
        return _cut_to_width(in_torch, problem), True
    if has_hopper_kernels(architecture):
        return hopper.choose(problem).plan(problem), True
    if architecture == "hip:gfx950" and problem.activation_bits == 4:
        return _gfx950_four_bits(device, problem)
    fault = (_distrust or hopper_fault()) if architecture == "cuda:90" else ""
    return choose_general(problem, architecture == "hip:gfx950").plan(problem)._replace(fallback=fault), True


def _remember(cache: dict, key: object, value: object) -> None:
    if len(cache) >= _MOST_PLANS:
        del cache[next(iter(cache))]
    cache[key] = value


def plan_for(device: torch.device, problem: Problem) -> Plan:
    if plan := _plans.get((device, problem)):
        return plan
    with _planning, torch.accelerator.device_index(device.index):
        plan, keep = _build_plan(device, problem)
        if keep:
            _remember(_plans, (device, problem), plan)
    return plan


def warming_rows(most: int) -> list[int]:
    """Sizes of M that compile all that those up to `most` need."""
    tops = [1 << power for power in range((most - 1).bit_length() + 1)]
    return sorted({rows for top in tops for rows in hopper.samples_of_octave(top)})


def multiply(
    a: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    bits: int,
    width: int | None,
    layout: Layout = "nibbles",
) -> Tensor:
    """A new C [M, width], from A [M, K]."""
    key: tuple = (
        a.shape, codes.shape, scales.shape, a.dtype, codes.dtype, scales.dtype, a.device, codes.device, scales.device,
        None if bias is None else (bias.shape, bias.dtype, bias.device), bits, width, layout,
    )  # fmt: skip
    if not (task := _problems.get(key)):
        task = a.device, describe(a, codes, scales, bias, bits, width, layout)
        with _planning:
            _remember(_problems, key, task)
    run = plan_for(*task).run
    bias = None if bias is None else aligned(bias)
    if a.is_cuda and task[0].index == torch.cuda.current_device():  # The usual call spares the host a context.
        return run(aligned(a), aligned(codes), aligned(scales), bias)
    with torch.accelerator.device_index(task[0].index):
        return run(aligned(a), aligned(codes), aligned(scales), bias)


def linear(
    a: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, bits: int, width: int | None, layout: Layout
) -> Tensor:
    """`multiply`, for A [..., K]."""
    if a.dim() == 2:  # Even a reshape that changes nothing takes a microsecond.
        return multiply(a, codes, scales, bias, bits, width, layout)
    out = multiply(a.reshape(math.prod(a.shape[:-1]), a.shape[-1]), codes, scales, bias, bits, width, layout)
    return out.view(*a.shape[:-1], out.shape[1])
