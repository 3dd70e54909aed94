"""From the warps' sums to C."""

import triton
import triton.language as tl

from ...base import axis_index, gl, gluon_jit, sum_parts
from ...epilogue import place_in_c, store
from ...tiles import Tile
from .ptx import ptx

# Publishes what a warp has written, counts it in at $1, and returns whether the $2 others came before it.
_ARRIVES_LAST = tl.constexpr("""{
    .reg .pred leader, last;
    .reg .b32 earlier;
    mov.b32 earlier, -1;
    bar.warp.sync -1;
    elect.sync _|leader, -1;
    @leader atom.acq_rel.gpu.global.add.u32 earlier, [$1], 1;
    bar.warp.sync -1;
    setp.eq.b32 last, earlier, $2;
    vote.sync.any.pred last, last, -1;
    selp.b32 $0, 1, 0, last;
}""")


@gluon_jit
def store_parts(out: tl.tensor, parts: tl.tensor, tile: Tile, P: tl.constexpr) -> tl.tensor:
    """Write the sum of `parts` [part, BLOCK_M, BLOCK_N] to the block's tile of `out`, and return it."""
    total, row, column = sum_parts(parts, out.dtype.element_ty, 32)
    store(out, total, tile, row, column, P)
    return total


@gluon_jit
def add_splits(
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    share: tl.tensor,
    tile: Tile,
    m: tl.tensor,
    warp: tl.tensor,
    T: tl.constexpr,
) -> None:
    """Help to add a tile of `partials` [splits, M, width] into C. This block has just written its `share`.

    Warp w holds the same piece of the tile in every split. The last of those to arrive adds that
    piece, always in one order. Nobody waits, so the blocks need not run at the same time.
    """
    if ptx(_ARRIVES_LAST, (arrivals + (tile.number * gl.num_warps() + warp), gl.to_tensor(T.splits - 1))) != 0:
        # A band has some rows for every warp, and few enough that its loads do not spill.
        ROWS: tl.constexpr = min(T.block_m, max(16384 // (T.block_n * triton.next_power_of_2(T.splits)), 8 * T.parts))
        layout: tl.constexpr = share.type.layout
        column = axis_index(T.block_n, 2, 3, layout)
        for band in range(T.block_m // ROWS):
            row = band * ROWS + axis_index(ROWS, 1, 3, layout)
            corner, offsets, present = place_in_c(tile, row, column, T)
            total = gl.load(partials + corner + offsets, present, cache_modifier=".cg")
            for split in gl.static_range(1, T.splits):
                other = partials + (m.to(gl.int64) * T.width * split + corner)
                total += gl.load(other + offsets, present, cache_modifier=".cg")
            store(out, total, tile, row, column, T)
