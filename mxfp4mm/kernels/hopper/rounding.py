"""A's MXFP4 values as bf16, and the kernel that writes them for the staged multiply.

The MMA reads A as *slabs*: [BLOCK_M, 32] bf16 with the 64-byte swizzle, four to a chunk.
"""

import triton.language as tl

from ...submission import axis_index, gl, gluon_jit, row_major_layout, scale_byte
from .decoder import in_decoder_order
from .ptx import pair_larger_magnitude, pair_mul, ptx, scale_pair

# Rounds the pair $1 to FP4, in units of its scale: $2 is the scale's inverse. A magic number of
# 96 times the value's binade (at least 1) has a last bit worth one FP4 step, so adding it
# rounds to even. $3 turns the value's exponent into that number.
_ROUND_PAIR = tl.constexpr("""{
    .reg .b32 magic, least;
    mov.b32 least, 0x42C042C0;
    and.b32 magic, $1, 0x7F807F80;
    add.s16x2 magic, magic, $3;
    max.s16x2 magic, magic, least;
    fma.rn.bf16x2 $0, $1, $2, magic;
    sub.rn.bf16x2 $0, $0, magic;
}""")


@gluon_jit
def round_to_mxfp4(pairs: tl.tensor) -> tl.tensor:
    """A's `pairs` as MXFP4 values, `in_decoder_order`. NaN and Inf stay, and so spoil their row of C."""
    groups = pairs.reshape(pairs.numel // 16, 16)
    largest = gl.reduce(groups, 1, pair_larger_magnitude)
    byte = scale_byte(gl.maximum(largest & 0x7FFF, (largest >> 16) & 0x7FFF))[:, None]
    inverse = (254 - byte) * 0x00800080
    to_magic = ((0x42C0 - byte * 0x80) & 0xFFFF) * 0x00010001
    rounded = gl.inline_asm_elementwise(_ROUND_PAIR, "=r,r,r,r", [groups, inverse, to_magic], gl.int32, True, 1)
    return in_decoder_order(pair_mul(rounded, scale_pair(byte)).reshape(pairs.shape))


@gluon_jit
def round_to_slabs(pairs: tl.tensor) -> tl.tensor:
    """A's chunks `pairs` [P, R, 64] as slabs [4 P, R, 32]."""
    values = round_to_mxfp4(pairs).reshape(2 * pairs.shape[0], pairs.shape[1], 2, 32)
    return values.permute(0, 2, 1, 3).reshape(4 * pairs.shape[0], pairs.shape[1], 32)


@gluon_jit(do_not_specialize=["m", "chunks", "block_m", "counters"])
def round_kernel(
    a: tl.tensor,
    slabs: tl.tensor,
    arrivals: tl.tensor,
    m: tl.tensor,
    row_pairs: tl.tensor,
    chunks: tl.tensor,
    block_m: tl.tensor,
    counters: tl.tensor,
) -> None:
    """A block rounds eight rows by two chunks of A, and writes slabs as shared memory wants them.

    `slabs` is [tile of block_m rows][slab][row][32], with zeros past M and K. Where K is split,
    the blocks also clear the `counters` words of `arrivals`; else that is None.
    """
    # In this order, because the multiply reads B at once, and the launch before ours may be writing it.
    ptx("griddepcontrol.wait; griddepcontrol.launch_dependents;", ())
    first_row = gl.program_id(0) * 8
    layout: tl.constexpr = row_major_layout([2, 8, 64], 4, gl.num_warps())
    row = first_row + axis_index(8, 1, 3, layout)
    pair = gl.program_id(1) * 128 + axis_index(2, 0, 3, layout) * 64 + axis_index(64, 2, 3, layout)
    pairs = gl.load(a + row.to(gl.int64) * row_pairs + pair, (row < m) & (pair < row_pairs), 0)

    if arrivals is not None:
        grid_rows = gl.num_programs(0).to(gl.int64)
        block = gl.program_id(1) * grid_rows + gl.program_id(0)
        for first in range(128 * block, counters, 128 * grid_rows * gl.num_programs(1)):
            counter = first + gl.arange(0, 128, row_major_layout([128], 1, gl.num_warps()))
            gl.store(arrivals + counter, 0, counter < counters)

    out_layout: tl.constexpr = row_major_layout([8, 32, 8], 8, gl.num_warps())
    # Spare room invites the driver to set up much shared memory, which the multiply needs to start beside us.
    room = gl.allocate_shared_memory(gl.bfloat16, [3, 8, 32, 8], gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))
    room.index(0).store(round_to_slabs(pairs).reshape(8, 32, 8))
    values = room.index(0).load(out_layout)
    slabs += (first_row & -block_m).to(gl.int64) * chunks * 128 + (first_row & (block_m - 1)) * 32
    slab = gl.program_id(1) * 8 + axis_index(8, 0, 3, out_layout)
    piece = axis_index(32, 1, 3, out_layout)
    offsets = slab * block_m * 32 + (piece ^ piece // 8) * 8 + axis_index(8, 2, 3, out_layout)
    gl.store(slabs + offsets, values, slab < 4 * chunks)
