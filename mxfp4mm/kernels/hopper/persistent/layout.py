"""What a CTA's warps agree on: its work tiles, its shared memory, and its barriers.

Shared memory holds a ring of stages, then one tile of C. A stage holds a *step*, 64 values of K:
the codes as [strip][group][row][16 bytes], the scales as they lie in memory, the barrier that
counts its loads, and the rows of A with the 128-byte swizzle. A CTA's *turn* counts its steps.
"""

import triton.language as tl

from ...common.base import gl, gluon_jit
from ...common.tiles import Tile
from ..common.cluster import in_cluster
from ..common.ptx import first_lanes
from ..common.scheduler import Work, WorkTile, work_tile_at

TALLEST, BLOCK_N, BOX_ROWS = tl.constexpr(256), tl.constexpr(128), tl.constexpr(64)
SHORTEST, HEIGHT_STEP = tl.constexpr(128), tl.constexpr(32)  # of the MMAs
STAGES = tl.constexpr(4)
SCALES_AT, LOADED_AT, ROWS_AT = tl.constexpr(4096), tl.constexpr(4608), tl.constexpr(5120)
STAGE_BYTES = tl.constexpr(ROWS_AT + 128 * TALLEST)
C_AT, SLAB_BYTES = tl.constexpr(STAGES * STAGE_BYTES), tl.constexpr(128 * TALLEST)
ALL_BYTES = tl.constexpr(C_AT + 2 * SLAB_BYTES)

# Named barriers, and the threads that meet at each.
SUMMED, SUMMED_THREADS = tl.constexpr(1), tl.constexpr(384)  # the multipliers and the writers
WRITTEN, WRITTEN_THREADS = tl.constexpr(2), tl.constexpr(256)  # one for each warpgroup of multipliers, with the writers
USED, USED_THREADS = tl.constexpr(4), tl.constexpr(288)  # one for each stage: the multipliers and its loader
MULTIPLIED, MULTIPLIED_THREADS = tl.constexpr(8), tl.constexpr(256)  # the multipliers, before a cluster reuses the ring


@gluon_jit
def own_work_tile(number: tl.tensor, work: Work) -> WorkTile:
    """`work` counts steps in twos, so that a split starts where a word of scales does."""
    tile, first_two, twos = work_tile_at(number, work, in_cluster(), BLOCK_N)
    tile = Tile(tile.first_row, first_lanes(tile.rows), tile.first_column, tile.width, tile.split)
    return WorkTile(tile, 2 * first_two, gl.minimum(2 * twos, (work.k >> 6) - 2 * first_two))
