"""Bias, narrowing and store, for every kernel of the package.

Where K is split, each split stores fp32 partials in C's layout, and the first has the bias in them.
"""

import triton
import triton.language as tl

from .base import narrow
from .tiles import Tile


@triton.jit
def load_bias(bias: tl.tensor, tile: Tile, column: tl.tensor, wanted: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The fp32 bias of the tile's `column`s, in the first split and where `wanted`. Elsewhere zeros."""
    wanted &= (column < P.width - tile.first_column) & (tile.split == 0)
    bias += tile.first_column.to(tl.int64)
    return tl.load(bias + column, wanted, 0).to(tl.float32)


@triton.jit
def place_in_c(tile: Tile, row: tl.tensor, column: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """For rows of the tile, and all its columns: the tile's corner in C, the offsets from there, and which exist."""
    whole = (P.width == P.n) & (P.n % int(column.numel) == 0)
    present = (row < tile.rows) & ((column < P.width - tile.first_column) | whole)
    return tile.first_row.to(tl.int64) * P.width + tile.first_column, row * P.width + column, present


@triton.jit
def store(out: tl.tensor, total: tl.tensor, tile: Tile, row: tl.tensor, column: tl.tensor, P: tl.constexpr) -> None:
    corner, offsets, present = place_in_c(tile, row, column, P)
    tl.store(out + corner + offsets, narrow(total, out.dtype.element_ty), present)
