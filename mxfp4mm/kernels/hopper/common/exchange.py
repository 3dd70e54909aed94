"""Two *twins*, warps with the same tile and different parts of K, add their sums.

Each leaves half of its rows in the other's *inbox*, as they lie in its registers, and finishes the other half.
An inbox is [four sums][thread], and `at` is where a thread's first four lie.
"""

import triton.language as tl

from ...common.base import compile_time, gl, gluon_jit
from ...common.tiles import Tile
from .barriers import await_phase, await_signals, init_barrier
from .cluster import in_memory_of, meet_cluster
from .ptx import ptx, read_four_words, thread_number, write_four_words

_EXPECT = tl.constexpr("""{
    .reg .pred leader;
    elect.sync _|leader, -1;
    @leader mbarrier.arrive.expect_tx.shared.b64 _, [$1], $2;
}""")
_SEND_FOUR = tl.constexpr(
    "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [$1], {$3, $4, $5, $6}, [$2];"
)


@compile_time
def _half_of(sums: int) -> int:
    """Those that a twin keeps, of whole eights of rows."""
    return (sums + 7) // 8 * 4


@gluon_jit
def _halves(acc: tl.tuple, tile: Tile, is_second: tl.tensor) -> tl.tuple:
    """The sums to keep, those to give, and the rows of the first. A short second half is padded with any values."""
    HALF: tl.constexpr = _half_of(len(acc))
    kept, given = (), ()  # type: tuple, tuple
    for i in gl.static_range(HALF):
        second = acc[HALF + i if HALF + i < len(acc) else i]
        kept += (gl.where(is_second, second, acc[i]),)
        given += (gl.where(is_second, acc[i], second),)
    skipped = gl.where(is_second, 2 * HALF, 0)
    rows = gl.minimum(tile.rows - skipped, 2 * HALF)
    return kept, given, Tile(tile.first_row + skipped, rows, tile.first_column, tile.width, tile.split)


@gluon_jit
def _plus_inbox(kept: tl.tuple, at: tl.tensor, THREADS: tl.constexpr) -> tl.tuple:
    totals = ()  # type: tuple
    for first in gl.static_range(0, len(kept), 4):
        words = read_four_words(at + 4 * THREADS * first)
        for i in gl.static_range(4):
            totals += (kept[first + i] + words[i].to(gl.float32, bitcast=True),)
    return totals


@gluon_jit
def expect_sums(barrier: tl.tensor, COUNT: tl.constexpr) -> None:
    """A warp's own `barrier` waits for so many in each lane."""
    ptx(_EXPECT, (barrier, gl.to_tensor(128 * COUNT)))


@gluon_jit
def trade_sums(
    kept: tl.tuple, given: tl.tuple, split: tl.tensor, at: tl.tensor, barrier: tl.tensor, THREADS: tl.constexpr
) -> tl.tuple:
    """With the twin in the cluster's other CTA, whose `barrier` is known to be set up."""
    theirs, their_barrier = in_memory_of(split ^ 1, at), in_memory_of(split ^ 1, barrier)
    for first in gl.static_range(0, len(given), 4):
        places = theirs + 4 * THREADS * first, their_barrier
        ptx(_SEND_FOUR, places + given[first : first + 4])
    await_phase(barrier, 0)
    return _plus_inbox(kept, at, THREADS)


@gluon_jit
def add_slices(acc: tl.tuple, tile: Tile, k_slice: tl.tensor, free: tl.tensor, THREADS: tl.constexpr) -> tl.tuple:
    """The twins are half a CTA apart. This gives a warp's sums, its rows, and what shared memory is still `free`."""
    kept, given, tile = _halves(acc, tile, k_slice != 0)
    thread = thread_number()
    for first in gl.static_range(0, len(given), 4):
        write_four_words(free + 16 * (thread ^ THREADS // 2) + 4 * THREADS * first, given[first : first + 4])
    await_signals(0, THREADS)
    return _plus_inbox(kept, free + 16 * thread, THREADS), tile, free + 4 * THREADS * len(kept)


@gluon_jit
def add_splits(acc: tl.tuple, tile: Tile, free: tl.tensor, THREADS: tl.constexpr) -> tl.tuple:
    """Likewise, for twins in the two CTAs of a cluster."""
    thread = thread_number()
    barrier, inbox = free + 8 * (thread >> 5), free + 256
    init_barrier(barrier, 1, thread & 31 == 0)
    meet_cluster()  # Until then, the other CTA's inbox is part of its ring.
    kept, given, tile = _halves(acc, tile, tile.split != 0)
    expect_sums(barrier, len(kept))
    totals = trade_sums(kept, given, tile.split, inbox + 16 * thread, barrier, THREADS)
    return totals, tile, inbox + 4 * THREADS * len(kept)
