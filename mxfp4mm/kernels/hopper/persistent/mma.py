"""Warpgroup MMAs whose height is chosen as the kernel runs. Gluon's have a fixed power of two.

A thread's sums are a tuple of scalars. Lane 4 r + c holds, for each eight rows of A, rows 2 c and
2 c + 1: first with row r of its warp's strip of B, then with row r + 8. Rows past the height stay zero.
"""

import triton.language as tl

from ...base import compile_time, gl, gluon_jit
from .layout import TALLEST, USED_THREADS

_SUMS = tl.constexpr(TALLEST // 2)


@compile_time
def _step_text(sums: int, fp16: bool, used_threads: int) -> str:
    """The operands are the sums twice, sixteen pairs of weights, A's address over 16, the case, and a barrier."""
    kind, weights = "f16" if fp16 else "bf16", 2 * sums
    rows, case, used = (f"${weights + 16 + i}" for i in range(3))

    def operands(first: int, count: int) -> str:
        return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"

    def batch(height: int, quarters: tuple[int, int]) -> str:
        # ptxas wants one instruction to fit the 128 registers that a thread starts with, so over 192 rows take two.
        mmas = (
            f"""add.s32 low, {rows}, {8 * row + 2 * quarter};
            mov.b64 descriptor, {{low, 0x40000040}}; // rows of 128 bytes, with that swizzle
            wgmma.mma_async.sync.aligned.m64n{count}k16.f32.{kind}.{kind}
                {operands(row // 2, count // 2)}, {operands(weights + 4 * quarter, 4)}, descriptor, 1, 1, 1, 0;"""
            for quarter in quarters
            for row, count in ((0, min(height, 192)), (192, height - 192))
            if count > 0
        )
        return "".join(mmas) + "wgmma.commit_group.sync.aligned;"

    heights = range(16, 2 * sums + 1, 16)
    cases = (
        f"""height{height}: wgmma.fence.sync.aligned;
        {batch(height, (0, 1))}
        wgmma.wait_group.sync.aligned 1;
        bar.arrive {used}, {used_threads};
        {batch(height, (2, 3))}
        bra.uni done;"""
        for height in heights
    )
    return f"""{{
        .reg .b64 descriptor;
        .reg .b32 low;
        heights: .branchtargets {", ".join(f"height{height}" for height in heights)};
        brx.idx.uni {case}, heights;
        {"".join(cases)}
        done:
    }}"""


@compile_time
def _in_place(sums: int, others: int) -> str:
    return ",".join(["=f"] * sums + [str(i) for i in range(sums)] + ["r"] * others)


@gluon_jit
def _update(text: tl.constexpr, sums: tl.tuple, others: tl.tuple) -> tl.tuple:
    constraints: tl.constexpr = _in_place(_SUMS, len(others))
    return gl.inline_asm_elementwise(text, constraints, sums + others, (gl.float32,) * _SUMS, False, 1)


@gluon_jit
def zero_sums() -> tl.tuple:
    return (gl.to_tensor(0.0),) * _SUMS


@gluon_jit
def start_step(
    sums: tl.tuple, weights: tl.tuple, rows_at: tl.tensor, rows: tl.tensor, used: tl.tensor, FP16: tl.constexpr
) -> tl.tuple:
    """Start adding a step of `rows` rows of A. Once the step before has ended, signal the barrier `used`."""
    weights += (rows_at >> 4, (rows - 1) >> 4, used)
    return _update(_step_text(_SUMS, FP16, USED_THREADS), sums, weights)


@gluon_jit
def finish_steps(sums: tl.tuple) -> tl.tuple:
    return _update("wgmma.wait_group.sync.aligned 0;", sums, ())
