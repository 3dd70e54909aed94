"""The launch that rounds A to e4m3, and writes it as the atoms of `atoms.py`.

It stands between two multiplies, with few warps on an SM, so each of its instructions delays the second.
"""

from collections.abc import Callable

import torch
import triton.language as tl

from ...common.base import cdiv, gl, gluon_jit, power_of_two
from ...common.compiling import compile_launcher
from ...common.problem import Problem
from ...common.rounding import magnitude_bits, token_scale, widen
from ..common.pdl import await_with_address, let_next_launch_start
from ..common.ptx import block_barrier, claim_shared_memory, largest_of, ptx, read_word, thread_number, write_word
from .atoms import INVITING_BYTES

_MOST_HELD = tl.constexpr(5)
_LOAD_PIECE = tl.constexpr("""{
    .reg .pred first, second;
    setp.gt.s32 first, $9, 0;
    setp.gt.s32 second, $9, 64;
    mov.b64 {$0, $1}, 0; mov.b64 {$2, $3}, 0; mov.b64 {$4, $5}, 0; mov.b64 {$6, $7}, 0;
    @first ld.global.v2.b32 {$0, $1}, [$8];
    @first ld.global.v2.b32 {$2, $3}, [$8 + 64];
    @second ld.global.v2.b32 {$4, $5}, [$8 + 128];
    @second ld.global.v2.b32 {$6, $7}, [$8 + 192];
}""")
_TO_E4M3 = tl.constexpr("""{
    .reg .b16 low, high;
    cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
    cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
    mov.b32 $0, {low, high};
}""")
_STORE_PIECE = tl.constexpr("""{
    .reg .pred wanted;
    setp.gt.s32 wanted, $2, 0;
    @wanted st.global.v4.b32 [$1], {$3, $4, $5, $6};
}""")
_LARGEST_IN_WARP = tl.constexpr("redux.sync.max.u32 $0, $1, -1;")


@gluon_jit
def _load_piece(a: tl.tensor, values_left: tl.tensor, chunk: tl.tensor) -> tl.tuple:
    """Its eight pairs, from so many chunks on. Past the row's end they are zeros."""
    operands = a + 128 * chunk, values_left - 128 * chunk
    return gl.inline_asm_elementwise(_LOAD_PIECE, "=&r," * 8 + "l,r", operands, (gl.int32,) * 8, False, 1)


@gluon_jit
def _low_of(pair: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return pair.to(gl.int16).to(dtype, bitcast=True)


@gluon_jit
def _store_piece(
    at: tl.tensor, chunks_left: tl.tensor, pairs: tl.tuple, inverse: tl.tensor, dtype: tl.constexpr
) -> None:
    words = ()  # type: tuple
    for first in gl.static_range(0, 8, 2):
        values = ()  # type: tuple
        for i in gl.static_range(4):
            values += (widen(_low_of(pairs[first + i // 2] >> 16 * (i % 2), dtype)) * inverse,)
        words += (gl.inline_asm_elementwise(_TO_E4M3, "=r,f,f,f,f", values, gl.int32, True, 1),)
    ptx(_STORE_PIECE, (at, chunks_left) + words)


@gluon_jit(do_not_specialize=["m", "k", "chunks", "block_m"])
def e4m3_atom_kernel(
    a: tl.tensor,
    atoms: tl.tensor,
    token_scales: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    chunks: tl.tensor,
    block_m: tl.tensor,
    HELD: tl.constexpr,
) -> None:
    """A CTA holds a row of A. A thread holds *pieces*: four values of each group in a chunk, or 16 bytes of an atom.

    It keeps HELD of them. Only with _MOST_HELD may there be more, which it reads twice.
    """
    dtype: tl.constexpr = a.dtype.element_ty
    AT_ONCE: tl.constexpr = 4 * gl.num_warps()  # chunks
    shared, thread, row = claim_shared_memory(INVITING_BYTES * gl.num_warps()), thread_number(), gl.program_id(0)
    row_in_tile, own_chunk = (row.to(gl.uint32) % block_m.to(gl.uint32)).to(gl.int32), thread >> 3
    a += row.to(gl.int64) * k + 128 * own_chunk + 4 * (thread & 7)
    atoms += (row - row_in_tile).to(gl.int64) * chunks * 128
    atoms += ((thread >> 2) * block_m + row_in_tile) * 64 + ((thread ^ row_in_tile >> 1) & 3) * 16
    values_left, chunks_left, pitch = gl.where(row < m, k, 0) - 128 * own_chunk, chunks - own_chunk, 128 * block_m
    await_with_address(a.to(gl.int64) | atoms.to(gl.int64))
    let_next_launch_start()
    held = ()  # type: tuple
    for i in gl.static_range(HELD):
        held += _load_piece(a, values_left, AT_ONCE * i)
    largest = largest_of(held, dtype, True)
    for chunk in range(AT_ONCE * HELD, chunks if HELD == _MOST_HELD else 0, AT_ONCE):
        largest = largest_of(_load_piece(a, values_left, chunk) + (largest,), dtype, True)
    warps_place = shared + 4 * (thread >> 5)
    write_word(warps_place, ptx(_LARGEST_IN_WARP, (gl.maximum(largest & 0x7FFF, largest >> 16 & 0x7FFF),)))
    block_barrier()
    largest = ptx(_LARGEST_IN_WARP, (read_word(shared + 4 * (thread & gl.num_warps() - 1)),))
    scale, inverse = token_scale(magnitude_bits(_low_of(largest, dtype)))
    for i in gl.static_range(HELD):
        _store_piece(atoms + AT_ONCE * i * pitch, chunks_left - AT_ONCE * i, held[8 * i : 8 * i + 8], inverse, dtype)
    for chunk in range(AT_ONCE * HELD, chunks if HELD == _MOST_HELD else 0, AT_ONCE):
        _store_piece(atoms + chunk * pitch, chunks_left - chunk, _load_piece(a, values_left, chunk), inverse, dtype)
    gl.store(token_scales + row, scale)


def compile_e4m3_atoms(problem: Problem, rows: int, chunks: int, block_m: int) -> Callable[[int, int], None]:
    """As `compile_atoms`. The tokens' scales follow the atoms."""
    needed, most = cdiv(chunks, 4), _MOST_HELD.value  # warps, if each thread held one piece
    warps = power_of_two(needed, 4, 8 if needed <= 8 * most else 16)
    sizes, atom_bytes = (problem.m, problem.k, chunks, block_m, min(cdiv(needed, warps), most)), 128 * rows * chunks
    types = problem.dtype, torch.uint8, torch.float32
    start = compile_launcher(e4m3_atom_kernel, (rows, 1, 1), types, sizes, num_warps=warps, launch_pdl=True)
    return lambda a, atoms: start(a, atoms, atoms + atom_bytes, *sizes)
