"""From the warps' sums to C."""

import triton.language as tl

from ...base import axis_index, gl, gluon_jit, sum_parts
from ...epilogue import store
from ...tiles import Tile
from .ptx import ptx
from .shares import Work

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
def store_parts(out: tl.tensor, parts: tl.tensor, tile: Tile) -> None:
    """Write the sum of `parts` [part, BLOCK_M, BLOCK_N] to the block's tile of `out`."""
    total, row, column = sum_parts(parts, out.dtype.element_ty, 32)
    store(out, total, tile, row, column)


@gluon_jit
def store_split(
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    parts: tl.tensor,
    tile: Tile,
    number: tl.tensor,
    warp: tl.tensor,
    work: Work,
) -> None:
    """Write the sum of `parts` as the partials of share `number`, and help to add its tile's into C.

    Warp w holds the same piece of the tile in every split. The last of those to arrive adds that
    piece, always in one order. Nobody waits, so the blocks need not run at the same time.
    """
    BLOCK_M: tl.constexpr = parts.shape[1]
    BLOCK_N: tl.constexpr = parts.shape[2]
    own, row, column = sum_parts(parts, gl.float32, 32)
    ours, split_tile = number - work.whole_tiles, number - work.whole_tiles - tile.split * work.split_tiles
    gl.store(partials + ours.to(gl.int64) * (BLOCK_M * BLOCK_N) + (row * BLOCK_N + column), own, row < tile.rows)
    splits = (work.shares - work.whole_tiles) // work.split_tiles
    if ptx(_ARRIVES_LAST, (arrivals + (split_tile * gl.num_warps() + warp), splits - 1)) != 0:
        # A band has some rows for every warp, and few enough that the loads of four splits do not spill.
        ROWS: tl.constexpr = min(BLOCK_M, max(512 * gl.num_warps() // BLOCK_N, 8 * parts.shape[0], BLOCK_M // 4))
        layout: tl.constexpr = own.type.layout
        for band in range(0, tile.rows, ROWS):
            rows = band + axis_index(ROWS, 1, 3, layout)
            total = gl.zeros([1, ROWS, BLOCK_N], gl.float32, layout)
            for first in range(0, splits, 4):
                for i in gl.static_range(4):
                    theirs = (split_tile + (first + i) * work.split_tiles).to(gl.int64) * (BLOCK_M * BLOCK_N)
                    present = (rows < tile.rows) & (first + i < splits)
                    total += gl.load(partials + theirs + (rows * BLOCK_N + column), present, 0, cache_modifier=".cg")
            store(out, total, tile, rows, column)
