"""Bias, narrowing and store, for every kernel of the package.

Where K is split, each split stores fp32 partials, and the first has the bias in them.
"""

import triton
import triton.language as tl

from .base import narrow
from .tiles import Tile


@triton.jit
def load_bias(bias: tl.tensor, tile: Tile, column: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The fp32 bias of the tile's `column`s, in the first split and where `wanted`. Elsewhere zeros."""
    wanted &= (column + tile.first_column < tile.width) & (tile.split == 0)
    bias += tile.first_column.to(tl.int64)
    return tl.load(bias + column, wanted, 0).to(tl.float32)


@triton.jit
def store(out: tl.tensor, total: tl.tensor, tile: Tile, row: tl.tensor, column: tl.tensor) -> None:
    corner = tile.first_row.to(tl.int64) * tile.width + tile.first_column
    present = (row < tile.rows) & (column + tile.first_column < tile.width)
    tl.store(out + corner + (row * tile.width + column), narrow(total, out.dtype.element_ty), present)
