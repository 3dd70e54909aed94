"""From the warps' sums to C."""

import triton.language as tl

from ...submission import gl, gluon_jit, sum_parts


@gluon_jit
def place_in_c(first_row: tl.tensor, row: tl.tensor, column: tl.tensor, m: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """For rows of this block's columns: their corner in C, the offsets from there, and which exist."""
    first_column = gl.program_id(1) * column.numel
    present = row < m - first_row
    if N % column.numel != 0:
        present = present & (column < N - first_column)
    return first_row.to(gl.int64) * N + first_column, row * N + column, present


@gluon_jit
def store_parts(out: tl.tensor, parts: tl.tensor, m: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Write the sum of `parts` [P, BLOCK_M, BLOCK_N] to this block's tile of `out` [M, N], and return it."""
    first_row = gl.program_id(0) * parts.shape[1]
    total, row, column = sum_parts(parts, out.dtype.element_ty, 32)
    corner, offsets, present = place_in_c(first_row, row, column, m, N)
    gl.store(out + corner + offsets, total, present)
    return total
