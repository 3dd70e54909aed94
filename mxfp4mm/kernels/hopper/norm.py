"""A residual's sum and its RMS norm. It stands between two multiplies, and lets the second start beside the first."""

import torch
import triton
import triton.language as tl

from ..common.base import power_of_two
from ..moe.launch import Start, precompiled

WIDEST_NORM = 8192


@triton.jit
def add_norm_kernel(
    residual: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    summed: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program holds a token's row. It lets the next launch start even before its own wait."""
    tl.extra.cuda.gdc_launch_dependents()
    if tl.program_id(0) == 0:  # Many would queue for the same lines.
        sector = tl.minimum(16 * tl.arange(0, BLOCK // 16), WIDTH - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [weight + sector], tl.int32, False, 1)
    tl.extra.cuda.gdc_wait()
    column = tl.arange(0, BLOCK)
    at, exists = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    total = tl.load(residual + at, exists, 0).to(tl.float32) + tl.load(first + at, exists, 0).to(tl.float32)
    if second is not None:
        total += tl.load(second + at, exists, 0).to(tl.float32)
    gain = tl.load(weight + column, exists, 0).to(tl.float32)
    if summed is not None:
        tl.store(summed + at, total, exists)
    tl.store(normed + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + epsilon) * gain, exists)


def norm_launcher(
    rows: int, width: int, dtype: torch.dtype, epsilon: float, has_second: bool, keeps_sum: bool
) -> Start:
    types = dtype, dtype, dtype if has_second else None, dtype, dtype, dtype if keeps_sum else None
    block = power_of_two(width, 512, WIDEST_NORM)
    return precompiled(add_norm_kernel, rows, types, (epsilon,), (width, block), num_warps=block // 512)
