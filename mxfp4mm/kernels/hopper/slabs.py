"""The launches that write A for the staged kernel.

The MMA reads A as *slabs*: BLOCK_M rows of 64 bytes with the 64-byte swizzle. A chunk is four
slabs in 16 bits, and two in 8. In memory they are [tile of BLOCK_M rows][slab][row][64 bytes],
with zeros past M and K.
"""

import dataclasses

import triton.language as tl

from ...submission import axis_index, gl, gluon_jit, row_major_layout
from ..problem import Layer
from ..rounding import magnitude_bits, token_scale, widen
from ..tiles import rows_in_use
from .overlap import await_earlier_launches, let_next_launch_start
from .rounding import activations, before_rounding


@dataclasses.dataclass(frozen=True)
class SlabSizes(Layer):
    block_m: int
    chunks: int  # in a row, padding included


@gluon_jit
def to_slabs(pairs: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """A's chunks `pairs` [C, R, 64] as 16-bit slabs [4 C, R, 32]."""
    values = activations(before_rounding(pairs, P), P).reshape(2 * pairs.shape[0], pairs.shape[1], 2, 32)
    return values.permute(0, 2, 1, 3).reshape(4 * pairs.shape[0], pairs.shape[1], 32)


@gluon_jit
def _clear(arrivals: tl.tensor, counters: tl.tensor) -> None:
    THREADS: tl.constexpr = 32 * gl.num_warps()
    grid_rows = gl.num_programs(0).to(gl.int64)
    block = gl.program_id(1) * grid_rows + gl.program_id(0)
    for first in range(THREADS * block, counters, THREADS * grid_rows * gl.num_programs(1)):
        counter = first + gl.arange(0, THREADS, row_major_layout([THREADS], 1, gl.num_warps()))
        gl.store(arrivals + counter, 0, counter < counters)


@gluon_jit(do_not_specialize=["m", "counters"])
def slab_kernel(
    a: tl.tensor,
    table: tl.tensor,
    slabs: tl.tensor,
    token_scales: tl.tensor,
    arrivals: tl.tensor,
    m: tl.tensor,
    counters: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Where K is split, the blocks also clear the `counters` words of `arrivals`; else that is None."""
    # In this order, because the multiply reads B at once, and the launch before ours may be writing it.
    await_earlier_launches()
    let_next_launch_start()
    ROWS: tl.constexpr = 1 if S.bits == 8 else 8
    first_row = gl.program_id(0) * ROWS
    row_in_tile = first_row & (S.block_m - 1)
    rows = rows_in_use(table, m, first_row // S.block_m, S.block_m)
    if table is not None and rows == 0:
        return
    slabs += (first_row - row_in_tile).to(gl.int64) * (S.chunks * 128)
    if S.bits == 8:
        a += first_row.to(gl.int64) * S.k
        gl.store(token_scales + first_row, _write_e4m3_row(a, slabs, row_in_tile, row_in_tile < rows, S))
    else:
        _write_wide_rows(a + first_row.to(gl.int64) * (S.k // 2), slabs + row_in_tile * 32, rows - row_in_tile, S)
    if arrivals is not None:
        _clear(arrivals, counters)


@gluon_jit
def _write_wide_rows(a: tl.tensor, slabs: tl.tensor, rows: tl.tensor, S: tl.constexpr) -> None:
    """A block holds eight rows by two chunks of A."""
    layout: tl.constexpr = row_major_layout([2, 8, 64], 4, gl.num_warps())
    row = axis_index(8, 1, 3, layout)
    pair = gl.program_id(1) * 128 + axis_index(2, 0, 3, layout) * 64 + axis_index(64, 2, 3, layout)
    values = to_slabs(gl.load(a + (row * (S.k // 2) + pair), (row < rows) & (pair < S.k // 2), 0), S)

    out_layout: tl.constexpr = row_major_layout([8, 32, 8], 8, gl.num_warps())
    # Spare room invites the driver to set up much shared memory, which the multiply needs to start beside us.
    room = gl.allocate_shared_memory(values.dtype, [3, 8, 32, 8], gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))
    room.index(0).store(values.reshape(8, 32, 8))
    slab = gl.program_id(1) * 8 + axis_index(8, 0, 3, out_layout)
    piece = axis_index(32, 1, 3, out_layout)
    offsets = slab * (S.block_m * 32) + (piece ^ piece // 8) * 8 + axis_index(8, 2, 3, out_layout)
    gl.store(slabs + offsets, room.index(0).load(out_layout), slab < 4 * S.chunks)


@gluon_jit
def _write_e4m3_row(a: tl.tensor, slabs: tl.tensor, row: tl.tensor, exists: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A block holds a row of A, and returns its scale. A thread holds word w of a chunk's four groups."""
    CHUNKS: tl.constexpr = 8 * gl.num_warps()
    layout: tl.constexpr = gl.BlockedLayout([1, 4, 1, 8], [8, 1, 4, 1], [gl.num_warps(), 1, 1, 1], [3, 1, 2, 0])
    k = axis_index(CHUNKS, 0, 4, layout) * 128 + axis_index(4, 1, 4, layout) * 32
    k += axis_index(4, 2, 4, layout) * 8 + axis_index(8, 3, 4, layout)
    held = gl.load(a + k, exists & (k < S.k), 0)
    largest = magnitude_bits(held)
    for first in range(128 * CHUNKS, S.k, 128 * CHUNKS):
        largest = gl.maximum(largest, magnitude_bits(gl.load(a + first + k, exists & (k < S.k - first), 0)))
    scale, inverse = token_scale(gl.max(largest))

    out_layout: tl.constexpr = row_major_layout([2 * CHUNKS, 4, 16], 16, gl.num_warps())
    slab, piece = axis_index(2 * CHUNKS, 0, 3, out_layout), axis_index(4, 1, 3, out_layout) ^ (row >> 1 & 3)
    offsets = (slab * S.block_m + row) * 64 + piece * 16 + axis_index(16, 2, 3, out_layout)
    # Shared memory lets a store fill whole sectors. The spare room is as in `_write_wide_rows`.
    room = gl.allocate_shared_memory(gl.float8e4nv, [6, 2 * CHUNKS, 4, 16], gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))
    for first in range(0, S.chunks, CHUNKS):
        values = (widen(held) * inverse).to(gl.float8e4nv).reshape(CHUNKS, 4, 4, 2, 4).permute(0, 2, 3, 1, 4)
        room.index(0).store(values.reshape(2 * CHUNKS, 4, 16))
        values = room.index(0).load(out_layout)
        gl.store(slabs + first * (128 * S.block_m) + offsets, values, slab < 2 * (S.chunks - first))
        held = gl.load(a + (first + CHUNKS) * 128 + k, exists & (k < S.k - (first + CHUNKS) * 128), 0)
    return scale
