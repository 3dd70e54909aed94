"""The launch that writes A for the staged kernel. One compiled kernel serves all layers of a mode.

The MMA reads A as *slabs*: BLOCK_M rows of 64 bytes with the 64-byte swizzle. A chunk is four
slabs in 16 bits, and two in 8. In memory they are [tile of BLOCK_M rows][slab][row][64 bytes],
with zeros past M and K.
"""

from typing import NamedTuple

import triton.language as tl

from ...base import axis_index, gl, gluon_jit, row_major_layout
from ...rounding import magnitude_bits, token_scale, widen
from ..common.overlap import await_earlier_launches, let_next_launch_start
from ..common.rounding import activations, before_rounding


class _Sizes(NamedTuple):
    k: tl.tensor
    chunks: tl.tensor  # in a row, padding included
    block_m: tl.tensor


@gluon_jit
def to_slabs(pairs: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """A's chunks `pairs` [C, R, 64] as 16-bit slabs [4 C, R, 32]."""
    values = activations(before_rounding(pairs, P), P).reshape(2 * pairs.shape[0], pairs.shape[1], 2, 32)
    return values.permute(0, 2, 1, 3).reshape(4 * pairs.shape[0], pairs.shape[1], 32)


@gluon_jit
def _through_shared_memory(values: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    """`values` in `layout`, whose stores fill whole sectors.

    Spare room invites the driver to set up much shared memory, which the multiply needs to start beside us.
    """
    shape: tl.constexpr = [3, values.shape[0], values.shape[1], values.shape[2]]
    room = gl.allocate_shared_memory(values.dtype, shape, gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))
    room.index(0).store(values)
    return room.index(0).load(layout)


@gluon_jit
def _write_wide_rows(a: tl.tensor, slabs: tl.tensor, rows: tl.tensor, sizes: _Sizes, P: tl.constexpr) -> None:
    """A block holds eight rows by two chunks of A."""
    layout: tl.constexpr = row_major_layout([2, 8, 64], 4, gl.num_warps())
    row, row_pairs = axis_index(8, 1, 3, layout), sizes.k // 64 * 32
    pair = gl.program_id(1) * 128 + axis_index(2, 0, 3, layout) * 64 + axis_index(64, 2, 3, layout)
    pairs = gl.load(a + (row * row_pairs + pair), (row < rows) & (pair < row_pairs), 0)

    out_layout: tl.constexpr = row_major_layout([8, 32, 8], 8, gl.num_warps())
    values = _through_shared_memory(to_slabs(pairs, P).reshape(8, 32, 8), out_layout)
    slab = gl.program_id(1) * 8 + axis_index(8, 0, 3, out_layout)
    piece = axis_index(32, 1, 3, out_layout)
    offsets = slab * sizes.block_m * 32 + (piece ^ piece // 8) * 8 + axis_index(8, 2, 3, out_layout)
    gl.store(slabs + offsets, values, slab < 4 * sizes.chunks)


@gluon_jit
def _write_e4m3_row(a: tl.tensor, slabs: tl.tensor, row: tl.tensor, exists: tl.tensor, sizes: _Sizes) -> tl.tensor:
    """A block holds a row of A, and returns its scale. A thread holds word w of a chunk's four groups."""
    CHUNKS: tl.constexpr = 8 * gl.num_warps()
    layout: tl.constexpr = gl.BlockedLayout([1, 4, 1, 8], [8, 1, 4, 1], [gl.num_warps(), 1, 1, 1], [3, 1, 2, 0])
    k = axis_index(CHUNKS, 0, 4, layout) * 128 + axis_index(4, 1, 4, layout) * 32
    k += axis_index(4, 2, 4, layout) * 8 + axis_index(8, 3, 4, layout)
    held = gl.load(a + k, exists & (k < sizes.k), 0)
    largest = magnitude_bits(held)
    for first in range(128 * CHUNKS, sizes.k, 128 * CHUNKS):
        largest = gl.maximum(largest, magnitude_bits(gl.load(a + first + k, exists & (k < sizes.k - first), 0)))
    scale, inverse = token_scale(gl.max(largest))

    out_layout: tl.constexpr = row_major_layout([2 * CHUNKS, 4, 16], 16, gl.num_warps())
    slab, piece = axis_index(2 * CHUNKS, 0, 3, out_layout), axis_index(4, 1, 3, out_layout) ^ (row >> 1 & 3)
    offsets = (slab * sizes.block_m + row) * 64 + piece * 16 + axis_index(16, 2, 3, out_layout)
    for first in range(0, sizes.chunks, CHUNKS):
        values = (widen(held) * inverse).to(gl.float8e4nv).reshape(CHUNKS, 4, 4, 2, 4).permute(0, 2, 3, 1, 4)
        values = _through_shared_memory(values.reshape(2 * CHUNKS, 4, 16), out_layout)
        gl.store(slabs + first * 128 * sizes.block_m + offsets, values, slab < 2 * (sizes.chunks - first))
        held = gl.load(a + (first + CHUNKS) * 128 + k, exists & (k < sizes.k - (first + CHUNKS) * 128), 0)
    return scale


@gluon_jit
def _clear(arrivals: tl.tensor, counters: tl.tensor) -> None:
    THREADS: tl.constexpr = 32 * gl.num_warps()
    grid_rows = gl.num_programs(0).to(gl.int64)
    block = gl.program_id(1) * grid_rows + gl.program_id(0)
    for first in range(THREADS * block, counters, THREADS * grid_rows * gl.num_programs(1)):
        counter = first + gl.arange(0, THREADS, row_major_layout([THREADS], 1, gl.num_warps()))
        gl.store(arrivals + counter, 0, counter < counters)


@gluon_jit(do_not_specialize=["m", "chunks", "block_m", "counters"])
def slab_kernel(
    a: tl.tensor,
    slabs: tl.tensor,
    token_scales: tl.tensor,
    arrivals: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    chunks: tl.tensor,
    block_m: tl.tensor,
    counters: tl.tensor,
    P: tl.constexpr,
) -> None:
    """Of `P`, only the mode counts. Where K is split, the blocks also clear the `counters` words of `arrivals`."""
    await_earlier_launches()
    let_next_launch_start()
    first_row, sizes = gl.program_id(0) * (1 if P.bits == 8 else 8), _Sizes(k, chunks, block_m)
    row_in_tile = first_row & (block_m - 1)
    rows = m - (first_row - row_in_tile)
    slabs += (first_row - row_in_tile).to(gl.int64) * chunks * 128
    if P.bits == 8:
        scale = _write_e4m3_row(a + first_row.to(gl.int64) * k, slabs, row_in_tile, row_in_tile < rows, sizes)
        gl.store(token_scales + first_row, scale)
    else:
        a += first_row.to(gl.int64) * (k // 64 * 32)
        _write_wide_rows(a, slabs + row_in_tile * 32, rows - row_in_tile, sizes, P)
    if arrivals is not None:
        _clear(arrivals, counters)
