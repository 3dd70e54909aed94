"""The configs that the chooser considers. Each was the fastest on some shape, and none spills."""

import itertools
import math
from collections.abc import Iterator

from ...common.base import cdiv, is_power_of_two, power_of_two
from ...common.problem import Problem
from ..common.launch import SHARED_BYTES, sm_count
from ..direct import HopperDirect
from ..fused import HopperFused
from ..persistent import TALLEST, HopperPersistent
from ..skinny import HopperSkinny
from ..staged import HopperStaged

HopperConfig = HopperDirect | HopperFused | HopperSkinny | HopperStaged | HopperPersistent

# Rows, columns and warps.
_DIRECT = [(8, 16, 16), (8, 32, 8), (8, 32, 16), (16, 16, 16), (16, 32, 8), (16, 48, 8), (32, 32, 8)]
_MOST_FUSED_CHUNKS = 12  # With more, it gains little alone, and can lose where launches overlap.
_ONLY_SKINNY_ROWS, _MOST_SKINNY_ROWS, _WIDEST_SKINNY = 16, 128, 96
# By rows: columns, slices and stages.
_STAGED = {
    8: [(64, 1, 4), (64, 2, 4)],
    16: [(64, 1, 3), (64, 1, 4), (64, 2, 4)],
    32: [(64, 1, 3), (64, 2, 3), (64, 2, 4), (128, 1, 4)],
    64: [(64, 1, 3), (64, 1, 4), (64, 2, 3), (64, 2, 4), (128, 1, 3), (128, 1, 4)],
    96: [(128, 1, 4)],
    128: [(64, 1, 3), (64, 1, 4), (64, 2, 3), (64, 2, 4), (128, 1, 4)],
    256: [(128, 1, 3), (128, 1, 4)],
}
# Rows, splits and stages.
_ONE_WAVE = [(88, 1, 4), (112, 1, 4), (112, 2, 4), (160, 1, 4), (160, 2, 4), (176, 1, 3), (176, 2, 3)]
_SPLITS = (1, 2, 3, 4, 6, 8)
_MOST_STAGED_OUTPUTS = 3e6  # With more, the persistent kernel has enough tall tiles to be faster.


def _direct(problem: Problem) -> Iterator[HopperDirect]:
    tallest = power_of_two(problem.m, 8, 256)
    for block_m, block_n, warps in _DIRECT if problem.activation_bits == 4 else ():
        tiles = cdiv(problem.m, block_m) * cdiv(problem.n, block_n)
        if (
            tallest // 4 <= block_m <= tallest
            and 64 * warps <= max(problem.k, 512)
            and (is_power_of_two(block_n, 16) or tiles <= sm_count())  # The others fill one wave.
        ):
            yield HopperDirect(block_m, block_n, warps)


def _fused(problem: Problem) -> Iterator[HopperFused]:
    """Those that take one wave."""
    for tile in itertools.product((16, 32, 64), (64, 128, 192), (1, 2)) if problem.activation_bits == 4 else ():
        config = HopperFused(*tile)
        if (
            config.block_m <= power_of_two(problem.m, 16, 64)
            and math.prod(config.grid(problem)) <= sm_count()
            and config.chunks(problem) <= _MOST_FUSED_CHUNKS
            and config.holds(problem)
        ):
            yield config


def _skinny_tiles(problem: Problem, block_m: int) -> Iterator[HopperSkinny]:
    """The narrowest that give each SM one CTA, or two; and for a wide layer, small CTAs in waves."""
    row_tiles = cdiv(problem.m, block_m)

    def narrowest(ctas: int) -> int:
        return 16 * cdiv(problem.n // 16, max(ctas // row_tiles, 1))

    block_n = narrowest(sm_count())
    yield from (HopperSkinny(block_m, block_n, warps, 1) for warps in (8, 16))
    if problem.k >= 4096:
        yield HopperSkinny(block_m, narrowest(sm_count() // 2), 8, 1, 2)
    if block_n > 32:
        yield from (HopperSkinny(block_m, narrowest(2 * sm_count()), warps, 2) for warps in (4, 8))
    for width, warps in itertools.product((48, 64, 80, 96), (2, 4) if problem.k <= 1024 else (4,)):
        if block_n > _WIDEST_SKINNY and block_m <= (16 if problem.k > 1024 else 32):
            wanted = min(cdiv(row_tiles * cdiv(problem.n, width), sm_count()), 16 // warps)
            configs = (HopperSkinny(block_m, width, warps, ctas) for ctas in range(wanted, 1, -1))
            yield from itertools.islice((config for config in configs if config.fits), 1)


def _skinny(problem: Problem) -> Iterator[HopperSkinny]:
    if problem.activation_bits == 16 and problem.m <= _MOST_SKINNY_ROWS:
        tallest = power_of_two(problem.m, 4, 32)
        for block_m in (tallest, tallest // 2) if tallest > 8 else (tallest,):
            for config in dict.fromkeys(_skinny_tiles(problem, block_m)):
                if config.fits and config.block_n <= min(_WIDEST_SKINNY, problem.n):
                    yield config


def _staged(problem: Problem) -> Iterator[HopperStaged]:
    if problem.activation_bits == 16 and problem.m > 128 and problem.m * problem.n > _MOST_STAGED_OUTPUTS:
        return
    if problem.activation_bits == 16 and problem.m <= _ONLY_SKINNY_ROWS:
        return
    tallest = power_of_two(problem.m, 8, 512)
    is_large = problem.repacked and problem.n > 128 * sm_count() and problem.k > 3072
    for block_m, variants in _STAGED.items():
        if not tallest // 4 <= block_m <= tallest or (problem.activation_bits == 16 and not 32 <= block_m <= 128):
            continue  # With such tiles the skinny or the persistent kernel is faster.
        if block_m == 96 and not problem.repacked:
            continue
        for (block_n, slices, stages), splits, last_wave in itertools.product(variants, _SPLITS, (False, True)):
            if (block_m, block_n) == (32, 128) and not (is_large and tallest == 32):
                continue  # Only such layers gain by reading so few rows of A half as often.
            config = HopperStaged(block_m, block_n, slices, splits, stages, last_wave=last_wave)
            work = config.work(problem)
            # An SM has room for two of these, so whole tiles could crowd on some while short splits end on others.
            crowds = (block_m, block_n, slices, stages) == (128, 64, 1, 3) and work.whole_tiles == sm_count()
            if (
                cdiv(work.steps, work.split_steps) == splits
                and work.work_tiles - work.whole_tiles <= 5 * sm_count()
                and (not last_wave or (work.whole_tiles and work.split_tiles))
                and not (crowds and splits > 2)
                and config.tiling(problem).shared_bytes <= SHARED_BYTES
            ):
                yield config


def _staged_one_wave(problem: Problem) -> Iterator[HopperStaged]:
    """Heights that are no power of two fill the card where those would leave it idle, or need a second wave."""
    if problem.activation_bits == 16 and problem.m > 128:
        for block_m, splits, stages in _ONE_WAVE:
            config = HopperStaged(block_m, 128, 1, splits, stages)
            if config.work(problem).work_tiles <= sm_count():
                yield config


def _staged_triples(problem: Problem) -> Iterator[HopperStaged]:
    """Where three narrow tiles for each SM fill the card, as at N = 6,144, two stages let them run together."""
    if not problem.repacked or problem.m <= 64:
        return
    top = problem._replace(m=power_of_two(problem.m, 128, 1 << 31))  # so that all M of an octave agree
    for config in (HopperStaged(128, 64, 1, splits, 2) for splits in (1, 2)):
        fills = 2.5 < config.work(top).work_tiles / sm_count() <= 3
        if fills and config.together(config.tiling(top)) == 3:
            yield config


def _persistent(problem: Problem) -> Iterator[HopperPersistent]:
    if problem.activation_bits == 16 and problem.m > 128:
        for block_m, splits in itertools.product(range(128, TALLEST.value + 1, 32), _SPLITS):
            work = HopperPersistent(block_m, splits).work(problem)
            if splits == 1 or (work.split_tiles and cdiv(work.steps, work.split_steps) == splits):
                yield HopperPersistent(block_m, splits)


def candidates(problem: Problem) -> list[HopperConfig]:
    kinds = _direct, _fused, _skinny, _staged, _staged_one_wave, _staged_triples, _persistent
    return [config for kind in kinds for config in kind(problem)]
