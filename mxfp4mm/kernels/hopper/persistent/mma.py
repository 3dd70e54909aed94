"""The warpgroup MMAs of one group of K."""

import triton.language as tl

from ...common.base import compile_time, gluon_jit
from ..common.wgmma import describe_rows, mma_text, one_in_flight, update


@compile_time
def _group_text(height: int, group: int, fp16: bool) -> str:
    """After the accumulators come eight pairs of weights, and A's address over 16."""
    # ptxas wants one instruction to fit the 128 registers that a thread starts with, so over 192 rows take two.
    kind, rows = "f16" if fp16 else "bf16", height if height <= 192 else height // 2
    places = {(half, row): 8 * row + 4 * group + 2 * half for half in range(2) for row in range(0, height, rows)}
    mmas = (mma_text(kind, rows, row // 2, height + 4 * half, place) for (half, row), place in places.items())
    return one_in_flight(describe_rows(f"${height + 8}", places.values()), mmas)


@gluon_jit
def start_group(
    acc: tl.tuple, weights: tl.tuple, rows_at: tl.tensor, GROUP: tl.constexpr, FP16: tl.constexpr
) -> tl.tuple:
    """Start adding a step's first or second group, and wait for the group before."""
    weights += (rows_at >> 4,)
    return update(_group_text(2 * len(acc), GROUP, FP16), acc, weights)
