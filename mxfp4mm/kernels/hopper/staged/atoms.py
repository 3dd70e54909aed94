"""The launch that writes A for the staged kernel. One compiled kernel serves all layers of a mode.

The MMA reads A as *atoms*: BLOCK_M rows of 64 bytes with the 64-byte swizzle. A chunk is four
atoms in 16 bits, and two in 8. In memory they are [tile of BLOCK_M rows][atom][row][64 bytes],
with zeros past M and K.
"""

from typing import NamedTuple

import triton.language as tl

from ...common.base import axis_index, gl, gluon_jit, row_major_layout
from ...common.rounding import magnitude_bits, token_scale, widen
from ..common.decoder import wide_type
from ..common.pdl import await_earlier_launches, let_next_launch_start
from ..common.ptx import hopper, unpair
from ..common.rounding import activations, before_rounding

HELD_PIECES = tl.constexpr(5)


class _Sizes(NamedTuple):
    k: tl.tensor
    chunks: tl.tensor  # in a row, padding included
    block_m: tl.tensor


@gluon_jit
def _to_atoms(pairs: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """A's chunks `pairs` [C, R, 64] as 16-bit atoms [4 C, R, 32]."""
    values = activations(before_rounding(pairs, P), P).reshape(2 * pairs.shape[0], pairs.shape[1], 2, 32)
    return values.permute(0, 2, 1, 3).reshape(4 * pairs.shape[0], pairs.shape[1], 32)


@gluon_jit
def _invite_shared_memory() -> None:
    """Spare room invites the driver to set up much shared memory, which the multiply needs to start beside us."""
    room = gl.allocate_shared_memory(gl.int64, [384 * gl.num_warps(), 1], hopper.mbarrier.MBarrierLayout())
    hopper.mbarrier.init(room.index(0), 1)  # or Gluon drops it


@gluon_jit
def _write_wide_rows(a: tl.tensor, atoms: tl.tensor, rows: tl.tensor, sizes: _Sizes, P: tl.constexpr) -> None:
    """A CTA holds eight rows by two chunks of A."""
    layout: tl.constexpr = row_major_layout([2, 8, 64], 4, gl.num_warps())
    row, row_pairs = axis_index(8, 1, 3, layout), sizes.k // 64 * 32
    pair = gl.program_id(1) * 128 + axis_index(2, 0, 3, layout) * 64 + axis_index(64, 2, 3, layout)
    pairs = gl.load(a + (row * row_pairs + pair), (row < rows) & (pair < row_pairs), 0)

    out_layout: tl.constexpr = row_major_layout([8, 32, 8], 8, gl.num_warps())
    values = _to_atoms(pairs, P).reshape(8, 32, 8)
    values = gl.allocate_shared_memory(
        values.dtype, values.shape, gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]), values
    ).load(out_layout)
    atom = gl.program_id(1) * 8 + axis_index(8, 0, 3, out_layout)
    piece = axis_index(32, 1, 3, out_layout)
    offsets = atom * sizes.block_m * 32 + (piece ^ piece // 8) * 8 + axis_index(8, 2, 3, out_layout)
    gl.store(atoms + offsets, values, atom < 4 * sizes.chunks)


@gluon_jit
def _load_piece(a: tl.tensor, first: tl.tensor, k: tl.tensor) -> tl.tensor:
    """The pairs of each thread's piece of a row, from piece `first` on, as [thread, group, pair]."""
    THREADS: tl.constexpr = 32 * gl.num_warps()
    layout: tl.constexpr = gl.BlockedLayout([1, 4, 2], [32, 1, 1], [gl.num_warps(), 1, 1], [2, 1, 0])
    piece = first + axis_index(THREADS, 0, 3, layout)
    group = (piece >> 3) * 4 + axis_index(4, 1, 3, layout)
    return gl.load(a + (group * 16 + (piece & 7) * 2 + axis_index(2, 2, 3, layout)), group < k >> 5, 0)


@gluon_jit
def _store_piece(
    atoms: tl.tensor,
    pairs: tl.tensor,
    inverse: tl.tensor,
    first: tl.tensor,
    row: tl.tensor,
    sizes: _Sizes,
    dtype: tl.constexpr,
) -> None:
    values = (widen(unpair(pairs, dtype)) * inverse).to(gl.float8e4nv).reshape(pairs.shape[0], 16)
    layout: tl.constexpr = values.type.layout
    piece = first + axis_index(pairs.shape[0], 0, 2, layout)
    at = ((piece >> 2) * sizes.block_m + row) * 64 + ((piece ^ row >> 1) & 3) * 16
    gl.store(atoms + at + axis_index(16, 1, 2, layout), values, piece < 8 * sizes.chunks)


@gluon_jit
def _larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Of pairs of magnitudes, in either type. NaN is on top."""
    return gl.inline_asm_elementwise("max.u16x2 $0, $1, $2;", "=r,r,r", [x, y], gl.int32, True, 1)


@gluon_jit
def _write_e4m3_row(
    a: tl.tensor, atoms: tl.tensor, row: tl.tensor, exists: tl.tensor, sizes: _Sizes, dtype: tl.constexpr
) -> tl.tensor:
    """A CTA holds a row of A, and returns its scale. A thread holds *pieces*: what makes 16 bytes of an atom.

    Those beyond HELD_PIECES are read twice.
    """
    THREADS: tl.constexpr = 32 * gl.num_warps()
    k, held = gl.where(exists, sizes.k, 0), ()  # type: tl.tensor, tuple
    for i in gl.static_range(HELD_PIECES):
        held += (_load_piece(a, THREADS * i, k),)
    largest = gl.zeros_like(held[0])
    for i in gl.static_range(HELD_PIECES):
        largest = _larger(largest, held[i] & 0x7FFF7FFF)
    for first in range(THREADS * HELD_PIECES, 8 * sizes.chunks, THREADS):
        largest = _larger(largest, _load_piece(a, first, k) & 0x7FFF7FFF)
    largest = gl.reduce(largest.reshape(THREADS, 8), 1, _larger)
    scale, inverse = token_scale(gl.max(gl.max(magnitude_bits(unpair(largest, dtype)), 1), 0))
    for i in gl.static_range(HELD_PIECES):
        if THREADS * i < 8 * sizes.chunks:
            _store_piece(atoms, held[i], inverse, THREADS * i, row, sizes, dtype)
    for first in range(THREADS * HELD_PIECES, 8 * sizes.chunks, THREADS):
        _store_piece(atoms, _load_piece(a, first, k), inverse, first, row, sizes, dtype)
    return scale


@gluon_jit(do_not_specialize=["m", "chunks", "block_m"])
def atom_kernel(
    a: tl.tensor,
    atoms: tl.tensor,
    token_scales: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    chunks: tl.tensor,
    block_m: tl.tensor,
    P: tl.constexpr,
) -> None:
    """Of `P`, only the mode counts."""
    first_row, sizes = gl.program_id(0) * (1 if P.bits == 8 else 8), _Sizes(k, chunks, block_m)
    row_in_tile = first_row % block_m
    rows = m - (first_row - row_in_tile)
    atoms += (first_row - row_in_tile).to(gl.int64) * chunks * 128
    a += first_row.to(gl.int64) * (k // 64 * 32)
    await_earlier_launches()
    let_next_launch_start()
    if P.bits == 8:
        scale = _write_e4m3_row(a, atoms, row_in_tile, row_in_tile < rows, sizes, wide_type(16, P.fp16))
        gl.store(token_scales + first_row, scale)
    else:
        _write_wide_rows(a, atoms + row_in_tile * 32, rows - row_in_tile, sizes, P)
    _invite_shared_memory()
