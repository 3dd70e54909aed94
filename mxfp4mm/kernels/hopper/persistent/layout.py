"""What a block's warps agree on: the order of its tiles, its shared memory, and its barriers.

Shared memory holds a ring of stages, then one tile of C. A stage holds a *step*, 64 values of K:
the codes as [strip][group][row][16 bytes], the scales as they lie in memory, the barrier that
counts its loads, and the rows of A with the 128-byte swizzle. A block's *turn* counts its steps.
"""

from typing import NamedTuple

import triton.language as tl

from ...base import gl, gluon_jit
from ...tiles import Tile, tile_at
from ..common.ptx import first_lanes

TALLEST, BLOCK_N, BOX_ROWS = tl.constexpr(256), tl.constexpr(128), tl.constexpr(64)
STAGES = tl.constexpr(4)
SCALES_AT, LOADED_AT, ROWS_AT = tl.constexpr(4096), tl.constexpr(4608), tl.constexpr(5120)
STAGE_BYTES = tl.constexpr(ROWS_AT + 128 * TALLEST)
SUMS_AT = tl.constexpr(STAGES * STAGE_BYTES)  # rows of 256 bytes, swizzled in pieces of 16
ALL_BYTES = tl.constexpr(SUMS_AT + 2 * BLOCK_N * TALLEST)

# Named barriers, and the threads that meet at each.
SUMMED, SUMMED_THREADS = tl.constexpr(1), tl.constexpr(384)  # the multipliers and the writers
WRITTEN, WRITTEN_THREADS = tl.constexpr(2), tl.constexpr(256)  # one for each warpgroup of multipliers, with the writers
USED, USED_THREADS = tl.constexpr(4), tl.constexpr(288)  # one for each stage: the multipliers and its loader

_BAND = tl.constexpr(4)


class Sizes(NamedTuple):
    m: tl.tensor
    n: tl.tensor
    k: tl.tensor
    width: tl.tensor
    block_m: tl.tensor
    row_tiles: tl.tensor
    column_tiles: tl.tensor


@gluon_jit
def numbered_tile(number: tl.tensor, sizes: Sizes) -> Tile:
    """Tiles go along bands of a few row tiles, so that those which run together share much in L2."""
    first = number // (_BAND * sizes.column_tiles) * _BAND
    within, band = number - first * sizes.column_tiles, gl.minimum(sizes.row_tiles - first, _BAND)
    tile = tile_at(sizes.m, first + within % band, within // band, sizes.block_m, BLOCK_N)
    rows = first_lanes(gl.minimum(tile.rows, sizes.block_m))
    return Tile(tile.first_row, rows, tile.first_column, tile.split, number)
