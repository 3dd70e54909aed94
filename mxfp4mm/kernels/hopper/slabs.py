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
    _take_room(48 if S.bits == 8 else 14)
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
def _take_room(KIB: tl.constexpr) -> None:
    """Invite the driver to set up much shared memory, which the multiply needs to start beside us."""
    room = gl.allocate_shared_memory(gl.int32, [KIB, 256], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    room.index(0).store(gl.zeros([256], gl.int32, row_major_layout([256], 1, gl.num_warps())))


@gluon_jit
def _write_wide_rows(a: tl.tensor, slabs: tl.tensor, rows: tl.tensor, S: tl.constexpr) -> None:
    """Each of four warps holds eight rows of a chunk. Lane 4 r + w holds word w of row r's four groups."""
    WARPS: tl.constexpr = gl.num_warps()
    layout: tl.constexpr = gl.BlockedLayout([1, 1, 4, 1, 4], [1, 8, 1, 4, 1], [WARPS, 1, 1, 1, 1], [4, 2, 3, 1, 0])
    row, chunk = axis_index(8, 1, 5, layout), gl.program_id(1) * WARPS + axis_index(WARPS, 0, 5, layout)
    pair = chunk * 64 + axis_index(4, 2, 5, layout) * 16 + axis_index(4, 3, 5, layout) * 4 + axis_index(4, 4, 5, layout)
    pairs = gl.load(a + (row * (S.k // 2) + pair), (row < rows) & (pair < S.k // 2), 0)
    values = to_slabs(pairs.reshape(WARPS, 8, 64), S).reshape(2 * WARPS, 2, 8, 4, 8)

    out: tl.constexpr = gl.DistributedLinearLayout(
        [[0, 0, 0, 0, 1], [0, 0, 0, 0, 2], [0, 0, 0, 0, 4], [0, 0, 0, 1, 0], [1, 0, 0, 0, 0]],
        [[0, 0, 0, 2, 0], [0, 1, 0, 0, 0], [0, 0, 1, 0, 0], [0, 0, 2, 0, 0], [0, 0, 4, 0, 0]],
        [[2, 0, 0, 0, 0], [4, 0, 0, 0, 0]],
        [],
        [8, 2, 8, 4, 8],
    )
    slab = gl.program_id(1) * (4 * WARPS) + axis_index(2 * WARPS, 0, 5, out) * 2 + axis_index(2, 1, 5, out)
    piece = axis_index(8, 2, 5, out) * 4 + axis_index(4, 3, 5, out)
    offsets = slab * (S.block_m * 32) + (piece ^ piece // 8) * 8 + axis_index(8, 4, 5, out)
    gl.store(slabs + offsets, gl.convert_layout(values, out, assert_trivial=True), slab < 4 * S.chunks)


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

    out_layout: tl.constexpr = gl.BlockedLayout([1, 2, 16], [32, 1, 1], [gl.num_warps(), 1, 1], [2, 1, 0])
    word = axis_index(4 * CHUNKS, 0, 3, out_layout)
    piece = (word % 2 * 2 + axis_index(2, 1, 3, out_layout)) ^ (row >> 1 & 3)
    offsets = (word // 2 * S.block_m + row) * 64 + piece * 16 + axis_index(16, 2, 3, out_layout)
    for first in range(0, S.chunks, CHUNKS):
        values = (widen(held) * inverse).to(gl.float8e4nv).reshape(CHUNKS, 4, 4, 2, 4).permute(0, 2, 3, 1, 4)
        values = gl.convert_layout(values.reshape(4 * CHUNKS, 2, 16), out_layout, assert_trivial=True)
        gl.store(slabs + first * (128 * S.block_m) + offsets, values, word < 4 * (S.chunks - first))
        held = gl.load(a + (first + CHUNKS) * 128 + k, exists & (k < S.k - (first + CHUNKS) * 128), 0)
    return scale
