"""The configs that the chooser considers. Each compiles without spills, whatever the sizes and types."""

import itertools
from collections.abc import Iterator

from ...base import cdiv, power_of_two
from ...problem import Problem
from ..common.launch import SHARED_BYTES, multiprocessors
from ..direct import HopperDirect
from ..persistent import TALLEST, HopperPersistent
from ..staged import HopperStaged

HopperConfig = HopperDirect | HopperStaged
ServingConfig = HopperConfig | HopperPersistent

# Rows and columns of a tile, and the warps and blocks of each variant.
_DIRECT_TILES = {
    16: {
        (8, 16): ((8, 2), (8, 3), (16, 1), (16, 2)),
        (8, 32): ((2, 8), (4, 4), (4, 5), (8, 2), (16, 1)),
        (8, 64): ((4, 3), (16, 1)),
        (16, 16): ((8, 2), (16, 1)),
        (16, 32): ((2, 8), (4, 4), (8, 2), (16, 1)),
        (16, 64): ((4, 3),),
        (32, 32): ((4, 2), (8, 1)),
    },
    8: {},
    4: {
        (8, 16): ((8, 1), (16, 1)),
        (8, 32): ((8, 1), (16, 1)),
        (8, 64): ((8, 1),),
        (16, 16): ((8, 1), (16, 1)),
        (16, 32): ((8, 1),),
        (16, 64): ((8, 1),),
        (32, 32): ((8, 1),),
    },
}
_PREFETCH_KIB = 64  # for each multiprocessor
_STAGED_SHAPES = ((64, 1), (64, 2), (128, 1))  # columns and parts
_SPLITS = range(1, 9)


def _direct(problem: Problem) -> Iterator[HopperDirect]:
    tallest, served = power_of_two(problem.m, 8, 256), problem.activation_bits == 16
    for (block_m, block_n), variants in _DIRECT_TILES[problem.activation_bits].items():
        for warps, blocks in variants:
            if tallest // 4 <= block_m <= tallest and 64 * warps <= max(problem.k, 512):
                for prefetch_kib in (0, _PREFETCH_KIB // blocks)[: 1 + served]:
                    yield HopperDirect(block_m, block_n, warps, prefetch_kib, blocks, served)


def _staged(problem: Problem) -> Iterator[HopperStaged]:
    tallest = power_of_two(problem.m, 8, 1024)
    heights = sorted({min(max(tallest // share, 8), 256) for share in (1, 2, 4)} | {min(tallest, 128)})
    for block_m, (block_n, parts), stages in itertools.product(heights, _STAGED_SHAPES, (3, 4)):
        if block_m == 256 and (block_n == 64 or problem.activation_bits == 16):  # The persistent kernel is faster.
            continue
        for splits, last_wave in itertools.product(_SPLITS, (False, True)):
            config = HopperStaged(block_m, block_n, parts, splits, stages, last_wave=last_wave)
            work = config.work(problem)
            if (
                cdiv(work.steps, work.split_steps) == splits
                and work.shares - work.whole_tiles <= 4 * multiprocessors()
                and (not last_wave or (work.whole_tiles and work.split_tiles))
                and config.tiling_for(problem).shared_bytes <= SHARED_BYTES
            ):
                yield config


def _persistent(problem: Problem) -> Iterator[HopperPersistent]:
    if problem.activation_bits == 16 and problem.m > 128:
        for block_m, splits in itertools.product(range(128, TALLEST.value + 1, 16), _SPLITS):
            work = HopperPersistent(block_m, splits).work(problem)
            if splits == 1 or (work.split_tiles and cdiv(work.steps, work.split_steps) == splits):
                yield HopperPersistent(block_m, splits)


def candidates(problem: Problem) -> list[ServingConfig]:
    return [*_direct(problem), *_staged(problem), *_persistent(problem)]
