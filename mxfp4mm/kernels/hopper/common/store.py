"""From the warps' accumulators to C."""

import triton.language as tl

from ...common.base import gluon_jit, sum_slices
from ...common.epilogue import store
from ...common.tiles import Tile


@gluon_jit
def store_slices(out: tl.tensor, slices: tl.tensor, tile: Tile) -> None:
    """Write the sum of `slices` [slice, BLOCK_M, BLOCK_N] to the CTA's tile of `out`."""
    total, row, column = sum_slices(slices, out.dtype.element_ty, 32)
    store(out, total, tile, row, column)
