"""From a warp's sums to C. A lane has two neighbours in each of its rows, so they leave straight from the registers."""

import triton.language as tl

from ...common.base import gl, gluon_jit
from ...common.tiles import Tile
from ..common.barriers import await_phase, init_barrier
from ..common.cluster import in_memory_of
from ..common.ptx import further, ptx, read_four_words, store_pair, to_pair
from .layout import Place

_EXPECT = tl.constexpr("""{
    .reg .pred leader;
    elect.sync _|leader, -1;
    @leader mbarrier.arrive.expect_tx.shared.b64 _, [$1], $2;
}""")
_SEND_FOUR = tl.constexpr(
    "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [$1], {$3, $4, $5, $6}, [$2];"
)


@gluon_jit
def open_inbox(place: Place, F: tl.constexpr) -> None:
    """And wait until the other split has opened its own."""
    barrier = place.shared + F.barriers_at + 8 * place.warp
    init_barrier(barrier, 1, place.lane == 0)
    ptx("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;", ())
    if place.warp < F.strips:
        ptx(_EXPECT, (barrier, gl.to_tensor(32 * F.block_m)))


@gluon_jit
def _add_splits(acc: tl.tuple, split: tl.tensor, place: Place, F: tl.constexpr) -> tl.tuple:
    """Each CTA sends the second half of its sums to the other, and adds what it gets to the first."""
    HALF: tl.constexpr = len(acc) // 2
    inbox = place.shared + F.inbox_at + 512 * place.warp + 16 * place.lane
    barrier = place.shared + F.barriers_at + 8 * place.warp
    theirs, their_barrier = in_memory_of(split ^ 1, inbox), in_memory_of(split ^ 1, barrier)
    for first in gl.static_range(0, HALF, 4):
        ptx(_SEND_FOUR, (theirs + 128 * F.strips * first, their_barrier) + acc[HALF + first : HALF + first + 4])
    await_phase(barrier, 0)
    totals = ()  # type: tuple
    for first in gl.static_range(0, HALF, 4):
        words = read_four_words(inbox + 128 * F.strips * first)
        for i in gl.static_range(4):
            totals += (acc[first + i] + words[i].to(gl.float32, bitcast=True),)
    return totals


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
