"""From a call to the plans that serve it on a device."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from .. import hopper
from ..common.base import aligned
from ..common.compiling import compile_together
from ..dispatch import architecture_of, has_hopper_kernels
from ..portable.experts import choose_general_experts
from . import sort
from .in_torch import run_in_torch
from .plan import Config, Run, build
from .problem import Mixture, Weights

SCRATCH_BYTES = 2**31  # for the rows of one piece of a batch, whose offsets then fit 32 bits


def choose(mixture: Mixture, architecture: str) -> Config:
    if has_hopper_kernels(architecture):
        return hopper.choose_experts(mixture)
    return choose_general_experts(mixture, architecture == "hip:gfx950")


def warming_tokens(device: torch.device, longest: Mixture) -> list[int]:
    """Batches that compile all that those up to the `longest` need."""
    architecture, shortest = architecture_of(device), {}
    for tokens in range(longest.tokens, 0, -1):
        mixture = longest._replace(tokens=tokens)
        config = choose(mixture, architecture)
        shortest[config._replace(handed=0), sort.programs_for(mixture.choices, config.pdl) > 1] = tokens
    return sorted(shortest.values())


def compile_ahead(device: torch.device, mixtures: Iterable[Mixture]) -> None:
    """Spare the first calls their compiling, where that can be done side by side. `device` must be current."""
    if has_hopper_kernels(architecture := architecture_of(device)):
        compile_together(functools.partial(build, mixture, choose(mixture, architecture)) for mixture in mixtures)


@functools.lru_cache(maxsize=4096)
def plan_for(device: torch.device, mixture: Mixture) -> Run:
    """`device` must be current."""
    if (architecture := architecture_of(device)) == "cpu":
        return functools.partial(run_in_torch, mixture)
    return build(mixture, choose(mixture, architecture))


def piece_tokens(mixture: Mixture) -> int:
    """A long batch goes in even pieces. Multiples of 16 tokens keep each aligned."""
    most = max(SCRATCH_BYTES // (2 * mixture.top_k * (mixture.hidden + mixture.inner + 128)) // 16, 1) * 16
    pieces = -(-mixture.tokens // most)
    return -(-mixture.tokens // (16 * pieces)) * 16


def run(mixture: Mixture, x: Tensor, ids: Tensor, weights: Tensor, up: Weights, down: Weights, out: Tensor) -> None:
    """Write `out` [tokens, hidden], from the padded `x` and its `ids` and `weights` [tokens, top_k]."""
    if mixture.choices == 0:
        out.zero_()
        return
    x, ids, weights = aligned(x), aligned(ids), aligned(weights)
    up, down = (
        Weights(aligned(codes), aligned(scales), bias if bias is None else aligned(bias))
        for codes, scales, bias in (up, down)
    )
    with torch.accelerator.device_index(x.device.index):
        if (tokens := piece_tokens(mixture)) >= mixture.tokens:
            return plan_for(x.device, mixture)(x, ids, weights, up, down, out)
        for first in range(0, mixture.tokens, tokens):
            piece = slice(first, first + tokens)
            plan = plan_for(x.device, mixture._replace(tokens=len(x[piece])))
            plan(x[piece], ids[piece], weights[piece], up, down, out[piece])
