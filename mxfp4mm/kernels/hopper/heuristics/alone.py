"""Which kernel and tiles serve a call that comes alone, with cold caches and 4 bits, as on the leaderboard.

`mxfp4mm tune` prints rows for the table; these are from an H100.
"""

import functools
import itertools
from collections.abc import Iterator

from ...base import Shape, cdiv, power_of_two
from ..common.launch import SHARED_BYTES, multiprocessors
from ..direct import HopperDirect
from ..staged import HopperStaged

HopperConfig = HopperDirect | HopperStaged

HOPPER_TABLE: dict[Shape, HopperConfig] = {
    (4, 2880, 512): HopperDirect(block_m=8, block_n=16, warps=8),
    (16, 2112, 7168): HopperDirect(block_m=16, block_n=16, warps=16),
    (32, 4096, 512): HopperDirect(block_m=16, block_n=32, warps=8),
    (32, 2880, 512): HopperDirect(block_m=16, block_n=32, warps=8),
    (64, 7168, 2048): HopperStaged(block_m=64, block_n=64, parts=2, splits=1, stages=3, fused=False),
    (256, 3072, 1536): HopperStaged(block_m=128, block_n=64, parts=1, splits=1, stages=3, fused=False),
    (8, 2112, 7168): HopperDirect(block_m=8, block_n=16, warps=16),
    (16, 3072, 1536): HopperDirect(block_m=16, block_n=32, warps=8),
    (64, 3072, 1536): HopperStaged(block_m=32, block_n=64, parts=2, splits=1, stages=3, fused=False),
    (256, 2880, 512): HopperStaged(block_m=128, block_n=64, parts=1, splits=1, stages=4, fused=False),
}


def hopper_candidates(m: int, n: int, k: int) -> Iterator[HopperConfig]:
    """The configs worth timing for a shape."""
    tallest = power_of_two(m, 8, 256)
    for block_m, block_n, warps in itertools.product((8, 16, 32), (16, 32, 64), (8, 16)):
        if tallest // 4 <= block_m <= tallest and 64 * warps <= max(k, 512) and block_m * block_n * warps <= 8192:
            yield HopperDirect(block_m, block_n, warps)
    for block_m, (block_n, parts), splits, stages, fused in itertools.product(
        sorted({max(tallest // 4, 8), max(tallest // 2, 8), tallest}),
        ((64, 1), (64, 2), (64, 4), (128, 1), (128, 2), (256, 1)),
        range(1, 9),
        (3, 4, 6),
        (False, True),
    ):
        config = HopperStaged(block_m, block_n, parts, splits, stages, fused)
        tiling = config.tiling(n, k)
        blocks = cdiv(m, block_m) * cdiv(n, block_n) * splits
        if (
            tiling.shared_bytes <= SHARED_BYTES
            and (block_m <= 64 or config.warps <= 8)  # The sums must fit in registers.
            and stages <= max(tiling.steps, 3)
            and (splits == 1 or blocks <= 3 * multiprocessors())
            and (splits - 1) * tiling.steps * parts * 128 < k
            and not (fused and (block_m > 32 or tiling.steps * max(32 * block_m // block_n, 4) > 64))
        ):
            yield config


def _direct_cost(config: HopperDirect, m: int, n: int, k: int) -> tuple[float, float]:
    """The time that more work would not change, and the time of the arithmetic."""
    warps_in_turn = config.warps * cdiv(cdiv(m, config.block_m) * n // config.block_n, multiprocessors())
    step = max(warps_in_turn * (config.block_n + 1.8 * config.block_m) / 880, 0.77)
    final_sum = warps_in_turn * config.block_m * config.block_n / 14e3
    return 4.1, cdiv(k, 64 * config.warps) * step + final_sum


def _staged_cost(config: HopperStaged, m: int, n: int, k: int) -> tuple[float, float]:
    """As `_direct_cost`."""
    tiling, tile = config.tiling(n, k), config.block_m * config.block_n
    fixed = (2.0 if config.fused else 3.7) + 0.63 * config.stages
    if config.splits > 1:
        fixed += config.splits * m * n / 730e3 + (2.9 if config.fused else 1.3 + config.splits * tile / 14e3)
    blocks = cdiv(m, config.block_m) * cdiv(n, config.block_n) * config.splits
    waves = cdiv(blocks, multiprocessors())
    # Blocks that share a multiprocessor hide each other's latencies.
    by_registers = 2048 // (config.warps * (72 + config.block_m // 2))
    together = max(min(SHARED_BYTES // tiling.shared_bytes, by_registers, waves), 1)
    instructions = (0.12 + config.block_m / 1200) * config.warps / 4
    step_bytes = (tiling.a_stage_bytes + tiling.b_stage_bytes) * min(blocks, multiprocessors())
    from_l2 = step_bytes / (48e6 if m <= 512 else 24e6)
    latency = 0.23 / (config.stages - 1) / together
    rounding = config.parts * config.block_m / 220 if config.fused else 0
    start_and_end = (0.72 + 0.075 * config.warps + config.parts * tile / 13e3) / together
    return fixed, waves * (start_and_end + tiling.steps * (instructions + from_l2 + latency + rounding))


def hopper_estimate(config: HopperConfig, m: int, n: int, k: int) -> float:
    """A rough time in microseconds. The constants are fitted to rank configs as an H100 does."""
    if isinstance(config, HopperDirect):
        fixed, computing = _direct_cost(config, m, n, k)
    else:
        fixed, computing = _staged_cost(config, m, n, k)
    loading = n * k / 5e6
    return fixed + max(computing, loading) + 0.21 * min(computing, loading)


@functools.lru_cache(maxsize=1024)
def _hopper_heuristic(m: int, n: int, k: int, card_size: int) -> HopperConfig:
    """`card_size` only keeps apart what is remembered for different GPUs."""
    return min(hopper_candidates(m, n, k), key=lambda config: hopper_estimate(config, m, n, k))


def choose_hopper(m: int, n: int, k: int) -> HopperConfig:
    """M counts by its power of two, so that a server compiles few kernels."""
    return HOPPER_TABLE.get((m, n, k)) or _hopper_heuristic(power_of_two(m, 8, 4096), n, k, multiprocessors())
