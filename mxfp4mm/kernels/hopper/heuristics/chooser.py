"""Which kernel and tiles serve a multiply: the candidate with the least price.

The costs for 8 and 16 bits are those of a model's layers, whose launches follow each other closely.
Those for 4 bits are of a call that comes alone, with cold caches, as on the leaderboard.
"""

import dataclasses
import functools
from collections.abc import Hashable

from ...common.base import Shape
from ...common.problem import Problem
from ..common.launch import sm_count
from ..common.octaves import samples_for
from ..direct import HopperDirect
from ..fused import HopperFused
from .candidates import HopperConfig, candidates
from .estimate import price

# `mxfp4mm tune` prints rows for this; the direct ones are from an H100.
HOPPER_TABLE: dict[Shape, HopperConfig] = {
    (4, 2880, 512): HopperDirect(block_m=8, block_n=16, warps=8),
    (16, 2112, 7168): HopperDirect(block_m=16, block_n=16, warps=16),
    (32, 4096, 512): HopperDirect(block_m=16, block_n=32, warps=8),
    (32, 2880, 512): HopperDirect(block_m=16, block_n=48, warps=8),
    (64, 7168, 2048): HopperFused(block_m=64, block_n=128, splits=2),
    (256, 3072, 1536): HopperFused(block_m=64, block_n=192, splits=2),
    (8, 2112, 7168): HopperDirect(block_m=8, block_n=16, warps=16),
    (16, 3072, 1536): HopperDirect(block_m=16, block_n=32, warps=8),
    (64, 3072, 1536): HopperFused(block_m=64, block_n=64, splits=2),
    (256, 2880, 512): HopperFused(block_m=32, block_n=192, splits=1),
}


def ranked(problem: Problem) -> list[HopperConfig]:
    """The candidates, the likeliest first."""
    return sorted(candidates(problem), key=lambda config: price(config, problem))


@functools.lru_cache(maxsize=4096)
def _best(problem: Problem, card_size: int, kernels: frozenset[Hashable] | None = None) -> HopperConfig:
    """`card_size` only keeps apart what is remembered for different GPUs."""
    allowed = (config for config in candidates(problem) if kernels is None or config.kernel(problem) in kernels)
    return min(allowed, key=lambda config: price(config, problem))


def _choose(problem: Problem) -> HopperConfig:
    """Each M gets one of the kernels that serve the samples of its octave."""
    samples, card_size = samples_for(problem._replace(width=problem.n)), sm_count()
    if len(samples) == 1:
        return _best(samples[0], card_size)
    kernels = frozenset(_best(sample, card_size).kernel(sample) for sample in samples)
    return _best(samples[0]._replace(m=problem.m + -problem.m % 16), card_size, kernels)


def choose(problem: Problem, alone: bool = False) -> HopperConfig:
    """A call that comes `alone`, as the leaderboard's does, would only be delayed by overlapping its neighbours."""
    if problem.activation_bits == 4:  # Its costs are of such calls, which have no bias or fp16.
        config = HOPPER_TABLE.get(problem.shape) or _choose(Problem(*problem.shape, problem.n))
    else:
        config = _choose(problem)
    if isinstance(config, HopperDirect | HopperFused) and not alone:
        return dataclasses.replace(config, pdl=True)
    return config
