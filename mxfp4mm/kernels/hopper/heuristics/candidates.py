"""The configs that the chooser considers. Each was the fastest on some shape, and none spills."""

import itertools
from collections.abc import Iterator

import torch

from ...common.base import cdiv, is_power_of_two, power_of_two
from ...common.problem import Problem
from ..common.launch import SHARED_BYTES, sm_count
from ..direct import HopperDirect
from ..direct.kernel import Sizes
from ..persistent import TALLEST, HopperPersistent
from ..staged import HopperStaged

HopperConfig = HopperDirect | HopperStaged | HopperPersistent

# By rows and columns: warps, KiB to prefetch, and CTAs.
_DIRECT: dict[int, dict[tuple[int, int], list[tuple[int, int, int]]]] = {
    16: {
        (8, 16): [(8, 0, 3), (8, 32, 2), (16, 0, 1), (16, 32, 2)],
        (8, 32): [(2, 8, 8), (4, 0, 4), (8, 32, 2)],
        (8, 40): [(16, 0, 1)],
        (8, 48): [(4, 0, 4), (8, 32, 2), (16, 0, 1)],
        (8, 64): [(4, 0, 3), (16, 0, 1)],
        (16, 16): [(8, 0, 2), (8, 32, 2), (16, 0, 1)],
        (16, 32): [(4, 16, 4), (8, 32, 2), (16, 0, 1)],
        (16, 40): [(8, 32, 1), (16, 0, 1)],
        (16, 48): [(2, 10, 6), (8, 64, 1)],
        (32, 32): [(4, 32, 2), (8, 0, 1)],
        (32, 40): [(8, 64, 1)],
    },
    8: {},
    4: {
        (8, 16): [(16, 0, 1)],
        (8, 32): [(8, 0, 1), (16, 0, 1)],
        (16, 16): [(16, 0, 1)],
        (16, 32): [(8, 0, 1)],
        (16, 48): [(8, 0, 1)],
        (32, 32): [(8, 0, 1)],
    },
}
# The rows, columns and warps of those that leave no register to spare.
_FULL = {(8, 64, 16), (16, 40, 16), (16, 48, 2)}
_FULL_IF_LONG_UNROLLED = {(8, 40, 16), (8, 48, 4), (8, 48, 8), (8, 48, 16), (8, 64, 4), (16, 32, 4)}
_FULL_WITH_BOTH = (8, 16, 8, 3)  # and its CTAs; only with a bias in fp16, and all steps unrolled
# By rows: columns, slices and stages.
_STAGED = {
    8: [(64, 1, 4), (64, 2, 4)],
    16: [(64, 1, 3), (64, 1, 4), (64, 2, 4)],
    32: [(64, 1, 3), (64, 2, 3), (64, 2, 4)],
    64: [(64, 1, 3), (64, 1, 4), (64, 2, 3), (64, 2, 4), (128, 1, 3), (128, 1, 4)],
    128: [(64, 1, 3), (64, 1, 4), (64, 2, 3), (64, 2, 4), (128, 1, 4)],
    256: [(128, 1, 3), (128, 1, 4)],
}
_SPLITS = (1, 2, 3, 4, 6, 8)
_MOST_STAGED_OUTPUTS = 3e6  # With more, the persistent kernel has enough tall tiles to be faster.


def fits_registers(config: HopperConfig, problem: Problem) -> bool:
    """A bias, fp16's decoder and NVFP4's row scales take a few more."""
    if not isinstance(config, HopperDirect):
        return True
    tile, steps = (config.block_m, config.block_n, config.warps), cdiv(problem.k, 64 * config.warps)
    extras = (problem.dtype == torch.float16) + (problem.bias_type is not None)
    if tile in _FULL:
        return not extras and (problem.format == "mxfp4" or steps > Sizes.unrolled)
    if (*tile, config.ctas) == _FULL_WITH_BOTH:
        return extras < 2 or steps != Sizes.unrolled
    return not (extras and tile in _FULL_IF_LONG_UNROLLED and 4 < steps <= Sizes.unrolled)


def _direct(problem: Problem) -> Iterator[HopperDirect]:
    tallest = power_of_two(problem.m, 8, 256)
    for (block_m, block_n), variants in _DIRECT[problem.activation_bits].items():
        tiles = cdiv(problem.m, block_m) * cdiv(problem.n, block_n)
        for warps, prefetch_kib, ctas in variants:
            config = HopperDirect(block_m, block_n, warps, prefetch_kib, ctas, problem.activation_bits == 16)
            if (
                tallest // 4 <= block_m <= tallest
                and 64 * warps <= max(problem.k, 512)
                and (is_power_of_two(block_n, 16) or tiles <= ctas * sm_count())  # The others fill one wave.
                and fits_registers(config, problem)
            ):
                yield config


def _staged(problem: Problem) -> Iterator[HopperStaged]:
    if problem.activation_bits == 16 and problem.m > 128 and problem.m * problem.n > _MOST_STAGED_OUTPUTS:
        return
    tallest = power_of_two(problem.m, 8, 512)
    for block_m, variants in _STAGED.items():
        if not tallest // 4 <= block_m <= tallest or (block_m, problem.activation_bits) == (256, 16):
            continue  # With such tiles the persistent kernel is faster.
        for (block_n, slices, stages), splits, last_wave in itertools.product(variants, _SPLITS, (False, True)):
            config = HopperStaged(block_m, block_n, slices, splits, stages, last_wave=last_wave)
            work = config.work(problem)
            if (
                cdiv(work.steps, work.split_steps) == splits
                and work.work_tiles - work.whole_tiles <= 5 * sm_count()
                and (not last_wave or (work.whole_tiles and work.split_tiles))
                and config.tiling(problem).shared_bytes <= SHARED_BYTES
            ):
                yield config


def _persistent(problem: Problem) -> Iterator[HopperPersistent]:
    if problem.activation_bits == 16 and problem.m > 128:
        for block_m, splits in itertools.product(range(128, TALLEST.value + 1, 32), _SPLITS):
            work = HopperPersistent(block_m, splits).work(problem)
            if splits == 1 or (work.split_tiles and cdiv(work.steps, work.split_steps) == splits):
                yield HopperPersistent(block_m, splits)


def candidates(problem: Problem) -> list[HopperConfig]:
    return [*_direct(problem), *_staged(problem), *_persistent(problem)]
