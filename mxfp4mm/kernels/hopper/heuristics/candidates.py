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
_Tile = tuple[int, int, int, int]  # a staged one's rows, columns, slices and stages

# Rows, columns and warps.
_DIRECT = [(8, 16, 16), (8, 32, 8), (8, 32, 16), (16, 16, 16), (16, 32, 8), (16, 48, 8), (32, 32, 8)]
_MOST_FUSED_CHUNKS = 12  # With more, it gains little alone, and can lose where launches overlap.
_ONLY_SKINNY_ROWS, _MOST_SKINNY_ROWS, _WIDEST_SKINNY = 16, 128, 96
# By rows: columns, slices and stages.
_STAGED = {
    8: [(64, 1, 4), (64, 2, 4)],
    16: [(64, 1, 3), (64, 1, 4), (64, 2, 4)],
    32: [(64, 1, 3), (64, 2, 3), (64, 2, 4), (128, 1, 4)],
    64: [(64, 1, 3), (64, 1, 4), (64, 2, 4), (128, 1, 4)],
    128: [(64, 1, 3), (64, 1, 4), (64, 2, 3), (64, 2, 4), (128, 1, 4)],
    256: [(128, 1, 3), (128, 1, 4)],
}
# Likewise, by bits. These fit an M that is no power of two, or fill the card where the others would leave it idle.
_BETWEEN = {
    16: {
        48: [(64, 1, 4), (128, 1, 4)],
        80: [(128, 1, 4), (192, 1, 4)],
        88: [(128, 1, 4)],
        96: [(64, 1, 4), (128, 1, 4), (192, 1, 4)],
        112: [(128, 1, 4), (192, 1, 4)],
        128: [(192, 1, 4)],
        160: [(128, 1, 4), (192, 1, 4)],
        176: [(128, 1, 3)],
    },
    8: {
        80: [(64, 2, 4)],
        96: [(64, 1, 4), (64, 2, 4), (192, 1, 4)],
        160: [(64, 1, 3), (64, 2, 3)],
        192: [(128, 1, 4)],
        224: [(128, 1, 4)],
    },
}
_PAIRED = 128, 64, 1, 3  # Two share an SM.
_LONGEST_PAIRED_K = 8192  # With 16 bits and more, they took up to a quarter longer than one tile of twice the width.
_SPLITS = (1, 2, 3, 4, 6, 8)
# With 16 bits and more outputs, the persistent kernel has enough tall tiles to be faster.
_MOST_STAGED_OUTPUTS, _MOST_OUTPUTS_BETWEEN = 3e6, 1.3e7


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


def _is_left_to_persistent(problem: Problem, most_outputs: float) -> bool:
    return problem.activation_bits == 16 and problem.m > 128 and problem.m * problem.n > most_outputs


def _power_of_two_tiles(problem: Problem) -> Iterator[_Tile]:
    is_wide, tallest = problem.activation_bits == 16, power_of_two(problem.m, 8, 512)
    # Only large layers gain by reading so few rows of A half as often.
    is_large = problem.repacked and problem.n > 128 * sm_count() and problem.k > 3072 and tallest == 32
    left_out = {(32, 64, 1, 3) if is_large else (32, 128, 1, 4)}
    if is_wide and problem.k > _LONGEST_PAIRED_K:
        left_out.add(_PAIRED)
    for block_m, variants in _STAGED.items():
        if is_wide and (not 32 <= block_m <= 128 or _is_left_to_persistent(problem, _MOST_STAGED_OUTPUTS)):
            continue  # With such tiles the skinny or the persistent kernel is faster.
        if tallest // 4 <= block_m <= tallest:
            yield from (tile for variant in variants if (tile := (block_m, *variant)) not in left_out)


def _tiles_between(problem: Problem) -> Iterator[_Tile]:
    tallest = power_of_two(problem.m, 8, 2048)
    most_outputs = _MOST_OUTPUTS_BETWEEN if problem.repacked and tallest < 2048 else _MOST_STAGED_OUTPUTS
    # For more rows, 192 x 128 was up to 9% faster with 8 bits, which the estimate misses.
    left_out = {(96, 192, 1, 4)} if problem.activation_bits == 8 and tallest > 128 else set()
    for block_m, variants in _BETWEEN.get(problem.activation_bits, {}).items():
        if tallest // 16 <= block_m <= tallest and not _is_left_to_persistent(problem, most_outputs):
            yield from (tile for variant in variants if (tile := (block_m, *variant)) not in left_out)


def _staged(problem: Problem) -> Iterator[HopperStaged]:
    if problem.activation_bits == 16 and problem.m <= _ONLY_SKINNY_ROWS:
        return
    tiles = *_power_of_two_tiles(problem), *_tiles_between(problem)
    for tile, splits, last_wave in itertools.product(tiles, _SPLITS, (False, True)):
        config = HopperStaged(*tile[:3], splits, tile[3], last_wave)
        work = config.work(problem)
        if (
            cdiv(work.steps, work.split_steps) != splits
            or work.work_tiles - work.whole_tiles > 5 * sm_count()
            or (last_wave and not (work.whole_tiles and work.split_tiles))
        ):
            continue
        # Where an SM has room for two, whole tiles could crowd on some while short splits end on others.
        tiling, ends_unevenly = config.tiling(problem), work.whole_tiles == sm_count() and splits > 2
        crowds = ends_unevenly and (tile == _PAIRED or (problem.repacked and config.together(tiling) == 2))
        if not crowds and tiling.shared_bytes <= SHARED_BYTES:
            yield config


def _persistent(problem: Problem) -> Iterator[HopperPersistent]:
    # One row of staged tiles was never slower, and up to a fifth faster, which the estimate misses.
    is_left_to_staged = (
        problem.repacked and problem.m <= 160 and not _is_left_to_persistent(problem, _MOST_OUTPUTS_BETWEEN)
    )
    if problem.activation_bits == 16 and problem.m > 128 and not is_left_to_staged:
        for block_m, splits in itertools.product(range(128, TALLEST.value + 1, 32), _SPLITS):
            work = HopperPersistent(block_m, splits).work(problem)
            if splits == 1 or (work.split_tiles and cdiv(work.steps, work.split_steps) == splits):
                yield HopperPersistent(block_m, splits)


def candidates(problem: Problem) -> list[HopperConfig]:
    kinds = _direct, _fused, _skinny, _staged, _persistent
    return [config for kind in kinds for config in kind(problem)]
