"""From a warp's sums to C. A lane has two neighbours in each of its rows, so they leave straight from the registers."""

import triton.language as tl

from ...common.base import gl, gluon_jit
from ...common.tiles import Tile
from ..common.barriers import init_barrier
from ..common.exchange import expect_sums, trade_sums
from ..common.ptx import further, ptx, store_pair, to_pair
from .layout import Place


@gluon_jit
def open_inbox(place: Place, F: tl.constexpr) -> None:
    """And wait until the other split has opened its own."""
    barrier = place.shared + F.barriers_at + 8 * place.warp
    init_barrier(barrier, 1, place.lane == 0)
    ptx("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;", ())
    if place.warp < F.strips:
        expect_sums(barrier, F.block_m // 4)


@gluon_jit
def _add_splits(acc: tl.tuple, split: tl.tensor, place: Place, F: tl.constexpr) -> tl.tuple:
    """Each CTA sends the second half of its sums to the other, and adds what it gets to the first."""
    HALF: tl.constexpr = len(acc) // 2
    inbox = place.shared + F.inbox_at + 512 * place.warp + 16 * place.lane
    barrier = place.shared + F.barriers_at + 8 * place.warp
    return trade_sums(acc[:HALF], acc[HALF:], split, inbox, barrier, 32 * F.strips)


@gluon_jit
def write_strip(out: tl.tensor, acc: tl.tuple, tile: Tile, place: Place, F: tl.constexpr) -> None:
    column = tile.first_column + 16 * place.warp + 2 * (place.lane >> 2)
    first_row = tile.split * (F.block_m // 2) + 2 * (place.lane & 3)
    out = further(out + column, tile.first_row + first_row, 2 * tile.width)
    left = gl.where(column < tile.width, tile.rows - first_row, 0)
    sums = _add_splits(acc, tile.split, place, F) if F.splits > 1 else acc
    for i in gl.static_range(len(sums) // 2):
        row = i // 2 * 8 + i % 2
        pair = to_pair(sums[i // 2 * 4 + i % 2], sums[i // 2 * 4 + i % 2 + 2], out.dtype.element_ty)
        at = further(out, row, 2 * tile.width)
        store_pair(at, pair, row < left, "both" if F.is_even else "low")
        if not F.is_even:
            store_pair(at + 1, pair, (row < left) & (column + 1 < tile.width), "high")
