"""Which kernel and tiles serve a layer of a model, whose launches follow each other closely.

`choice.py` is for a call that comes alone. The rules and constants here are from timings of the
server's view on an H100, of layers of Llama 3 and DeepSeek-V3.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from ...submission import cdiv, power_of_two
from ..problem import Problem
from ..tiles import grid_for
from .choice import HopperConfig, choose_hopper
from .direct import HopperDirect
from .launch import SHARED_BYTES, multiprocessors
from .staged_config import HopperStaged

_LONG_K = 8192


def _direct(block_m: int, block_n: int, warps: int, blocks: int, prefetch: bool) -> HopperDirect:
    return HopperDirect(block_m, block_n, warps, 32 if prefetch else 0, blocks, overlap=True)


def _choose_direct(m: int, n: int, k: int) -> HopperDirect | None:
    """The aim is 16 to 24 warps on every multiprocessor, all at once, in tiles as wide as that allows."""
    strips = cdiv(n // 16, multiprocessors())  # on the busiest
    for block_m in (8, 16):
        if m <= 4 * block_m and cdiv(m, block_m) * n // 16 <= multiprocessors():
            return _direct(block_m, 16, 16, 1, True)
    if m > 16:
        return _direct(32, 32, 8, 1, True) if m <= 32 and strips <= 2 and k <= 4096 else None
    if k <= 512:
        return _direct(m, 32, 2, 8, True)
    if strips <= 2 and k >= _LONG_K:
        return _direct(m, 32, 16, 1, True)
    if strips <= 2 and (m == 8 or k >= 4096):
        return _direct(m, 16, 8, 2, k < 4096)
    if m == 8:
        if strips <= 3:
            return _direct(8, 16, 8, 3, False)
        if strips <= 4:
            return _direct(8, 64, 16, 1, False) if k >= _LONG_K else _direct(8, 32, 8, 2, True)
        return _direct(8, 32, 8, 3, False) if strips <= 6 else _direct(8, 64, 4, 3, False)
    if strips <= 6:
        return _direct(16, 32, 8, 2, strips != 3)
    return _direct(16, 64, 4, 3, False) if k <= 2048 else _direct(16, 32, 4, 4, True)


def staged_candidates(problem: Problem) -> Iterator[HopperStaged]:
    tallest = power_of_two(problem.m, 8, 256)
    heights = sorted({max(tallest // 4, 8), max(tallest // 2, 8), tallest})
    for block_m, (block_n, parts), splits in itertools.product(heights, ((64, 1), (64, 2), (128, 1)), range(1, 9)):
        config = HopperStaged(block_m, block_n, parts, splits, 4 if problem.activation_bits == 8 else 3, False)
        tiling = config.tiling_for(problem)
        if (
            tiling.shared_bytes <= SHARED_BYTES
            and (block_m < 256 or block_n == 128)
            and (splits == 1 or math.prod(grid_for(problem, block_m, block_n, splits)) <= 3 * multiprocessors())
            and (splits - 1) * tiling.steps * parts * 128 < problem.k
        ):
            yield config


def _slowest(*times: float) -> float:
    """Stages overlap, but not perfectly."""
    return math.fsum(time**3 for time in times) ** (1 / 3)


def staged_estimate(config: HopperStaged, problem: Problem) -> float:
    """A rough time in microseconds, fitted to rank configs."""
    (m, n, k), tiling, tile = problem.shape, config.tiling_for(problem), config.block_m * config.block_n
    blocks = math.prod(grid_for(problem, config.block_m, config.block_n, config.splits))
    in_turn = cdiv(blocks, multiprocessors())
    together = min(config.together(tiling), in_turn)
    turns = in_turn + 0.57 * (-in_turn % together)  # The last few blocks of a multiprocessor hide less.
    multiplying = config.block_m * config.warps / (3090 if problem.activation_bits == 8 else 1810)
    from_l2 = (tiling.a_stage_bytes + tiling.b_stage_bytes) / 152e3 * min(blocks / multiprocessors(), 1)
    step = _slowest(multiplying, config.warps / 29.7, 0.19 / together, from_l2)
    computing = turns * (tiling.steps * step + (0.92 + config.parts * tile / 10.1e3) / together)
    adding = 0.79 + turns * config.splits * tile / 15.3e3 if config.splits > 1 else 0
    return 2.1 + m * k / 1.38e6 + _slowest(computing, n * k / 4.37e6) + adding


@functools.lru_cache(maxsize=1024)
def _choose_dense(problem: Problem, card_size: int) -> HopperConfig:
    """`card_size` only keeps apart what is remembered for different GPUs."""
    if problem.activation_bits == 16 and (direct := _choose_direct(*problem.shape)):
        return direct
    return min(staged_candidates(problem), key=lambda config: staged_estimate(config, problem))


def _rounded_up(m: int) -> int:
    """M counts by its power of two, so that a server compiles few kernels."""
    return power_of_two(m, 8, 4096)


def choose(problem: Problem) -> HopperConfig:
    rows, bits = problem.tile_rows, problem.activation_bits
    if rows:
        if rows <= 16 and bits != 8:
            return _direct(rows, 64 if bits == 16 or rows == 8 else 32, 4, 3, rows == 16)
        return HopperStaged(rows, 128, 1, 1, 4 if bits == 8 else 3, False)
    if bits == 4:  # Rounding inside the kernel changes which is best, and `choose_hopper` knows its cost.
        config = choose_hopper(*problem.shape)
        return dataclasses.replace(config, overlap=True) if isinstance(config, HopperDirect) else config
    return _choose_dense(
        Problem(_rounded_up(problem.m), problem.n, problem.k, problem.n, activation_bits=bits), multiprocessors()
    )
