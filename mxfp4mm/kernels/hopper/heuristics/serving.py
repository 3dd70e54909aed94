"""Which kernel and tiles serve a layer of a model, whose launches follow each other closely.

`alone.py` is for a call that comes alone. The rules and constants here are from timings of the
server's view on an H100, of layers of Llama 3 and DeepSeek-V3. The persistent kernel's saw one of gpt-oss too.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from ...base import cdiv, power_of_two
from ...problem import Problem
from ...tiles import grid_for
from ..common.launch import SHARED_BYTES, multiprocessors
from ..direct import HopperDirect
from ..persistent import TALLEST, HopperPersistent
from ..staged import HopperStaged
from .alone import HopperConfig, choose_hopper

ServingConfig = HopperConfig | HopperPersistent

_LONG_K = 7168


def _direct(block_m: int, block_n: int, warps: int, blocks: int, prefetch: bool) -> HopperDirect:
    return HopperDirect(block_m, block_n, warps, 32 if prefetch else 0, blocks, overlap=True)


def _choose_direct(m: int, n: int, k: int, fp16: bool) -> HopperDirect | None:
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
        if strips <= 6:
            return _direct(8, 32, 8, 3, False)
        return _direct(8, 64, 4, 4 if fp16 and k >= 4096 else 3, False)  # bf16 leaves room for a fourth block unasked.
    if n * k > 200e6:  # The staged kernel's extra launch is small beside this, and it reads less of A.
        return None
    if strips <= 6:
        return _direct(16, 32, 8, 2, strips != 3)
    return _direct(16, 64, 4, 3, False) if k <= 2048 else _direct(16, 32, 4, 4, True)


def _staged_candidates(problem: Problem) -> Iterator[HopperStaged]:
    tallest = power_of_two(problem.m, 8, 256)
    heights = {128, 256} if problem.m > 512 else {max(tallest // 4, 8), max(tallest // 2, 8), tallest}
    shapes = [(64, 1), (64, 2), (128, 1)] + [(64, 4), (128, 2)] * (problem.k > 2 * _LONG_K and tallest <= 64)
    for block_m, (block_n, parts), splits in itertools.product(sorted(heights), shapes, range(1, 9)):
        steps = cdiv(problem.k, 128 * parts * splits)
        # A long run meets more stalls.
        wanted = (4, 3) if problem.activation_bits == 8 or steps * parts >= 64 else (3,)
        configs = (HopperStaged(block_m, block_n, parts, splits, stages, False) for stages in wanted)
        config = next((config for config in configs if config.tiling_for(problem).shared_bytes <= SHARED_BYTES), None)
        if (
            config
            and (block_m < 256 or block_n == 128)
            and (splits == 1 or math.prod(grid_for(problem, block_m, block_n, splits)) <= 3 * multiprocessors())
            and (splits - 1) * steps * parts * 128 < problem.k
        ):
            yield config


def _slowest(*times: float) -> float:
    """Stages overlap, but not perfectly."""
    return math.fsum(time**3 for time in times) ** (1 / 3)


def _staged_estimate(config: HopperStaged, problem: Problem) -> float:
    """A rough time in microseconds, fitted to rank configs."""
    (m, n, k), tiling, tile = problem.shape, config.tiling_for(problem), config.block_m * config.block_n
    blocks = math.prod(grid_for(problem, config.block_m, config.block_n, config.splits))
    in_turn = cdiv(blocks, multiprocessors())
    together = min(config.together(tiling), in_turn)
    turns = in_turn + 0.49 * (-in_turn % together)  # The last few blocks of a multiprocessor hide less.
    multiplying = config.block_m * config.warps / (3070 if problem.activation_bits == 8 else 1770)
    from_l2 = (tiling.a_stage_bytes + tiling.b_stage_bytes) / 170e3 * min(blocks / multiprocessors(), 1)
    step = _slowest(multiplying, config.warps / 29.5, 0.195 / together, from_l2)
    computing = turns * (tiling.steps * step + (1.04 + config.parts * tile / 10.9e3) / together)
    uneven = 1 + 0.058 * math.sqrt(multiprocessors() / blocks) if together > 1 else 1  # Early blocks pile up.
    adding = 0.78 + turns * config.splits * tile / 15.8e3 if config.splits > 1 else 0
    return (2.1 + m * k / 1.27e6 + _slowest(computing, n * k / 4.81e6)) * uneven + adding


def _persistent_estimate(config: HopperPersistent, problem: Problem) -> float:
    """As `_staged_estimate`. In short tiles the decoder is the limit, and in tall ones the tensor cores."""
    step = max(0.26 + config.block_m / 750, config.block_m / 420)
    return 3.0 + cdiv(math.prod(config.tiles(problem)), multiprocessors()) * (problem.k // 64 * step + 0.5)


@functools.lru_cache(maxsize=1024)
def _choose_dense(problem: Problem, card_size: int) -> HopperConfig:
    """`card_size` only keeps apart what is remembered for different GPUs."""
    if problem.activation_bits == 16 and (direct := _choose_direct(*problem.shape, problem.layer.fp16)):
        return direct
    return min(_staged_candidates(problem), key=lambda config: _staged_estimate(config, problem))


def _rounded_up(m: int) -> int:
    """M counts by its power of two, so that a server compiles few kernels."""
    return power_of_two(m, 8, 4096)


def choose(problem: Problem) -> ServingConfig:
    bits = problem.activation_bits
    if bits == 4:  # Rounding inside the kernel changes which is best, and `choose_hopper` knows its cost.
        config = choose_hopper(*problem.shape)
        return dataclasses.replace(config, overlap=True) if isinstance(config, HopperDirect) else config
    like = Problem(_rounded_up(problem.m), problem.n, problem.k, problem.n, problem.dtype, bits)
    config = _choose_dense(like, multiprocessors())
    if bits == 16 and problem.m > 128 and isinstance(config, HopperStaged):
        # One compiled kernel has all heights, so here the exact M counts.
        heights = range(128, TALLEST.value + 1, 16)
        tall = min(map(HopperPersistent, heights), key=lambda tall: _persistent_estimate(tall, problem))
        if _persistent_estimate(tall, problem) < _staged_estimate(config, problem):
            return tall
    return config
