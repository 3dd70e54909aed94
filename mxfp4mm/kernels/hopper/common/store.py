"""From warpgroups' accumulators to C, through shared memory, so that they leave in whole lines.

A warpgroup holds a *slab*: 64 columns of the tile. `columns` are those of a lane's top and low accumulators.
"""

import triton.language as tl

from ...common.base import axis_index, gl, gluon_jit, row_major_layout
from ...common.epilogue import store
from ...common.tiles import Tile
from .cluster import READ_FOUR_REMOTE, in_memory_of, meet_cluster
from .ptx import READ_FOUR_WORDS, block_barrier, ptx, thread_number, to_pair, write_word

_LEAVE_EIGHT_ROWS = tl.constexpr("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [$1], {$2, $3};")
_LEAVE_SIXTEEN_ROWS = tl.constexpr("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$1], {$2, $3, $4, $5};")


@gluon_jit
def _along_row(COUNT: tl.constexpr) -> tl.tensor:
    """0 to COUNT - 1, all in each thread."""
    SHAPE: tl.constexpr = [32 * gl.num_warps(), COUNT]
    layout: tl.constexpr = row_major_layout(SHAPE, COUNT, gl.num_warps())
    return gl.zeros(SHAPE, gl.int32, layout) + axis_index(COUNT, 1, 2, layout)


@gluon_jit
def _read_row(text: tl.constexpr, at: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A thread's sixteen bytes."""
    COUNT: tl.constexpr = 128 // dtype.primitive_bitwidth
    constraints: tl.constexpr = ("=f," if dtype == gl.float32 else "=r,") * 4 + "r," * (COUNT - 1) + "r"
    own = gl.zeros_like(_along_row(COUNT))
    return gl.inline_asm_elementwise(text, constraints, [own + at], own.to(dtype).dtype, False, COUNT)


@gluon_jit
def leave_narrowed(acc: tl.tuple, columns: tl.tuple, buffer: tl.tensor, dtype: tl.constexpr) -> None:
    """As rows of 128 bytes, swizzled in pieces of 16."""
    lane = thread_number() & 31
    piece = gl.where(lane & 8 == 0, columns[0], columns[1]) >> 3 & 7
    at = buffer + (lane >> 4) * 1024 + (lane & 7) * 128 + (piece ^ lane & 7) * 16
    for first in gl.static_range(0, len(acc), 8):
        operands = (at + 256 * first,)  # type: tuple
        for i in gl.static_range(first, min(first + 8, len(acc)), 2):
            operands += (to_pair(acc[i], acc[i + 1], dtype),)
        ptx(_LEAVE_SIXTEEN_ROWS if len(operands) == 5 else _LEAVE_EIGHT_ROWS, operands)


@gluon_jit
def store_narrowed(
    out: tl.tensor, buffer: tl.tensor, tile: Tile, slab: tl.tensor, first: tl.tensor, ROWS: tl.constexpr
) -> None:
    """A warpgroup stores so many of those, from the `first`. Eight threads share a row."""
    row, piece, values = thread_number() >> 3 & 15, thread_number() & 7, ()  # type: tl.tensor, tl.tensor, tuple
    at = buffer + first * 128 + (piece ^ row & 7) * 16
    for top in gl.static_range(0, ROWS, 16):
        existing = top + (row if top + 16 <= ROWS else row & 7)
        values += (_read_row(READ_FOUR_WORDS, at + 128 * existing, out.dtype.element_ty),)
    for top in gl.static_range(0, ROWS, 16):
        store(out, values[top // 16], tile, first + top + row, 64 * slab + 8 * piece + _along_row(8))


@gluon_jit
def _leave_accumulators(acc: tl.tuple, columns: tl.tuple, buffer: tl.tensor) -> None:
    """As [row][column], swizzled so that a warp's lanes miss each other."""
    c = thread_number() & 3
    for low in gl.static_range(2):
        at = buffer + 512 * c + 4 * (columns[low] & 63 ^ 8 * c)
        for i in gl.static_range(len(acc) // 2):
            write_word(at + 256 * (i // 2 * 8 + i % 2), acc[i // 2 * 4 + 2 * low + i % 2])


@gluon_jit
def store_added(
    out: tl.tensor,
    acc: tl.tuple,
    columns: tl.tuple,
    k_slice: tl.tensor,
    shared: tl.tensor,
    tile: Tile,
    SLABS: tl.constexpr,
    SLICES: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Store the sum over a CTA's slices, and over a cluster's splits. Their warpgroups take turns at eight rows."""
    ROWS: tl.constexpr = 2 * len(acc)
    BAND: tl.constexpr = 8 * SLICES * SPLITS
    AT_ONCE: tl.constexpr = max(min(ROWS // BAND, 4), 1)
    READ: tl.constexpr = READ_FOUR_REMOTE if SPLITS > 1 else READ_FOUR_WORDS
    thread, slab = thread_number(), columns[0] >> 6
    _leave_accumulators(acc, columns, shared + (thread >> 7) * (256 * ROWS))
    if SPLITS > 1:
        meet_cluster()
    else:
        block_barrier()
    row, column = (thread >> 4 & 7) + 8 * k_slice, 4 * (thread & 15)
    at = shared + slab * (256 * ROWS) + 4 * (column ^ 4 * (row & 6))
    for first in range(tile.split * 8 * SLICES, tile.rows, BAND * AT_ONCE):
        totals = ()  # type: tuple
        for band in gl.static_range(AT_ONCE):
            total, existing = 0.0, gl.minimum(first + BAND * band + row, ROWS - 1)
            for split in gl.static_range(SPLITS):
                theirs = in_memory_of(split, at) if SPLITS > 1 else at
                for each in gl.static_range(SLICES):
                    total += _read_row(READ, theirs + 256 * (each * SLABS * ROWS + existing), gl.float32)
            totals += (total,)
        for band in gl.static_range(AT_ONCE):
            store(out, totals[band], tile, first + BAND * band + row, 64 * slab + column + _along_row(4))
    if SPLITS > 1:
        meet_cluster()  # A CTA's shared memory must outlast the other's reads.
