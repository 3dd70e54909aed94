"""The launch that writes A for the staged kernel, in a 16-bit type. One compiled kernel serves all layers of a mode.

The MMA reads A as *atoms*: BLOCK_M rows of 64 bytes with the 64-byte swizzle. A chunk is four
atoms in 16 bits, and two in 8. In memory they are [tile of BLOCK_M rows][atom][row][64 bytes],
with zeros past M and K.
"""

import dataclasses
from collections.abc import Callable

import torch
import triton.language as tl

from ...common.base import axis_index, cdiv, gl, gluon_jit, row_major_layout
from ...common.compiling import compile_launcher
from ...common.problem import Problem, as_constants
from ..common.pdl import await_earlier_launches, let_next_launch_start
from ..common.ptx import claim_shared_memory
from ..common.rounding import activations, before_rounding

# For each warp. Spare room invites the driver to set up much shared memory, which the multiply needs beside us.
INVITING_BYTES = tl.constexpr(3072)


@gluon_jit
def _to_atoms(pairs: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """A's chunks `pairs` [C, R, 64] as 16-bit atoms [4 C, R, 32]."""
    values = activations(before_rounding(pairs, P), P).reshape(2 * pairs.shape[0], pairs.shape[1], 2, 32)
    return values.permute(0, 2, 1, 3).reshape(4 * pairs.shape[0], pairs.shape[1], 32)


@gluon_jit(do_not_specialize=["m", "chunks", "block_m"])
def atom_kernel(
    a: tl.tensor, atoms: tl.tensor, m: tl.tensor, k: tl.tensor, chunks: tl.tensor, block_m: tl.tensor, P: tl.constexpr
) -> None:
    """A CTA holds eight rows by two chunks of A. `chunks` counts a row's padding too. Of `P`, only the mode counts."""
    first_row, row_pairs = 8 * gl.program_id(0), k // 64 * 32
    row_in_tile = first_row % block_m
    atoms += (first_row - row_in_tile).to(gl.int64) * chunks * 128 + row_in_tile * 32
    a += first_row.to(gl.int64) * row_pairs
    await_earlier_launches()
    let_next_launch_start()
    layout: tl.constexpr = row_major_layout([2, 8, 64], 4, gl.num_warps())
    row = axis_index(8, 1, 3, layout)
    pair = gl.program_id(1) * 128 + axis_index(2, 0, 3, layout) * 64 + axis_index(64, 2, 3, layout)
    pairs = gl.load(a + (row * row_pairs + pair), (row < m - first_row) & (pair < row_pairs), 0)

    out_layout: tl.constexpr = row_major_layout([8, 32, 8], 8, gl.num_warps())
    values = _to_atoms(pairs, P).reshape(8, 32, 8)
    values = gl.allocate_shared_memory(
        values.dtype, values.shape, gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]), values
    ).load(out_layout)
    atom = gl.program_id(1) * 8 + axis_index(8, 0, 3, out_layout)
    piece = axis_index(32, 1, 3, out_layout)
    offsets = atom * block_m * 32 + (piece ^ piece // 8) * 8 + axis_index(8, 2, 3, out_layout)
    gl.store(atoms + offsets, values, atom < 4 * chunks)
    claim_shared_memory(INVITING_BYTES * gl.num_warps())


def compile_atoms(problem: Problem, rows: int, chunks: int, block_m: int) -> Callable[[int, int], None]:
    """A way to write the A at one address as atoms at another. Its `rows` and `chunks` count the padding."""
    mode = dataclasses.replace(problem.layer, n=0, k=0, width=0, format="mxfp4")
    sizes = problem.m, problem.k, chunks, block_m, as_constants(mode)
    types = torch.int32, problem.dtype if mode.bits == 16 else torch.bfloat16
    start = compile_launcher(atom_kernel, (rows // 8, cdiv(chunks, 2), 1), types, sizes, num_warps=4, launch_pdl=True)
    return lambda a, atoms: start(a, atoms, *sizes)
