"""A step's warpgroup MMAs. The sums of rows past their height stay zero."""

import triton.language as tl

from ...base import compile_time, gluon_jit
from ..common.sums import by_height, mma_text, update
from .layout import USED_THREADS


@compile_time
def _step_text(sums: int, fp16: bool, used_threads: int) -> str:
    """After the sums come sixteen pairs of weights, A's address over 16, the case, and a barrier."""
    kind, weights = "f16" if fp16 else "bf16", 2 * sums
    rows, case, used = (f"${weights + 16 + i}" for i in range(3))

    def batch(height: int, quarters: tuple[int, int]) -> str:
        # ptxas wants one instruction to fit the 128 registers that a thread starts with, so over 192 rows take two.
        mmas = (
            mma_text(kind, count, row // 2, weights + 4 * quarter, rows, 8 * row + 2 * quarter)
            for quarter in quarters
            for row, count in ((0, min(height, 192)), (192, height - 192))
            if count > 0
        )
        return "".join(mmas) + "wgmma.commit_group.sync.aligned;"

    between = f"wgmma.wait_group.sync.aligned 1; bar.arrive {used}, {used_threads};"
    heights = range(16, 2 * sums + 1, 16)
    return by_height(case, {height: batch(height, (0, 1)) + between + batch(height, (2, 3)) for height in heights})


@gluon_jit
def start_step(
    sums: tl.tuple, weights: tl.tuple, rows_at: tl.tensor, rows: tl.tensor, used: tl.tensor, FP16: tl.constexpr
) -> tl.tuple:
    """Start adding a step of `rows` rows of A. Once the step before has ended, signal the barrier `used`."""
    weights += (rows_at >> 4, (rows - 1) >> 4, used)
    return update(_step_text(len(sums), FP16, USED_THREADS), sums, weights)
