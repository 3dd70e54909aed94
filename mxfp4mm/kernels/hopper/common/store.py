"""From warpgroups' accumulators to C, through shared memory, so that they leave in whole lines.

A warpgroup holds a *slab*: 64 columns of the tile. `columns` are those of a lane's top and low accumulators.
"""

import triton.language as tl

from ...common.base import axis_index, gl, gluon_jit, row_major_layout
from ...common.epilogue import store
from ...common.tiles import Tile
from .barriers import await_signals
from .ptx import READ_FOUR_WORDS, ptx, thread_number, to_pair

_LEAVE_EIGHT_ROWS = tl.constexpr("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [$1], {$2, $3};")
_LEAVE_SIXTEEN_ROWS = tl.constexpr("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$1], {$2, $3, $4, $5};")


@gluon_jit
def _along_row() -> tl.tensor:
    """0 to 7, all in each thread."""
    SHAPE: tl.constexpr = [32 * gl.num_warps(), 8]
    layout: tl.constexpr = row_major_layout(SHAPE, 8, gl.num_warps())
    return gl.zeros(SHAPE, gl.int32, layout) + axis_index(8, 1, 2, layout)


@gluon_jit
def _read_row(at: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A thread's eight values."""
    own = gl.zeros_like(_along_row())
    return gl.inline_asm_elementwise(
        READ_FOUR_WORDS, "=r," * 4 + "r," * 7 + "r", [own + at], own.to(dtype).dtype, False, 8
    )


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
        values += (_read_row(at + 128 * existing, out.dtype.element_ty),)
    for top in gl.static_range(0, ROWS, 16):
        store(out, values[top // 16], tile, first + top + row, 64 * slab + 8 * piece + _along_row())


@gluon_jit
def store_sums(
    out: tl.tensor,
    acc: tl.tuple,
    columns: tl.tuple,
    tile: Tile,
    free: tl.tensor,
    BARRIER: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Each warpgroup stores its own, through `free` shared memory. The CTA's first THREADS meet at a BARRIER."""
    buffer = free + (thread_number() >> 7) * (256 * len(acc))
    leave_narrowed(acc, columns, buffer, out.dtype.element_ty)
    await_signals(BARRIER, THREADS)
    store_narrowed(out, buffer, tile, columns[0] >> 6, 0, 2 * len(acc))
