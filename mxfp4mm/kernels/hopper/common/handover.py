"""How the down multiply starts on its first row tiles while the up multiply still works on its last.

The first tiles are *handed over*. Their *progress* in the table starts at 1, or at 0 for a tile without rows, and
the up multiply adds the gated columns that it has written. If a launch that rounds them comes next, its programs add
as much again between them. Neither later launch reads a tile until it has either acquired the count that it needs
or waited for the whole launch before, as it does for every later tile.

Neither can meet a progress older than the sort's, nor keep a CTA that it waits for off the card: a launch starts only
once all CTAs of the one before have let it, and those of the up multiply first wait for the sort.
"""

import triton.language as tl

from ...common.base import gl, gluon_jit
from ...moe.tiles import progress_of
from .pdl import await_earlier_launches
from .ptx import ptx

_REPORT = tl.constexpr("""{
    .reg .pred leader;
    setp.eq.b32 leader, $3, 0;
    @leader red.release.gpu.global.add.s32 [$1], $2;
}""")
# Spins while the progress is from 1 to $2, and returns whether it is 0. The votes show ptxas that lanes agree.
_AWAIT_PROGRESS = tl.constexpr("""{
    .reg .pred is;
    .reg .b32 written;
    again:
    ld.acquire.gpu.global.b32 written, [$1];
    sub.u32 written, written, 1;
    setp.lt.u32 is, written, $2;
    vote.sync.any.pred is, is, -1;
    @is bra.uni again;
    setp.lt.s32 is, written, 0;
    vote.sync.any.pred is, is, -1;
    selp.b32 $0, 1, 0, is;
}""")


@gluon_jit
def report_columns(table: tl.tensor, tile: tl.tensor, columns: tl.tensor, thread: tl.tensor) -> None:
    """The threads that wrote them, numbered from 0, have met at a barrier since."""
    ptx(_REPORT, (progress_of(table, tile), gl.cast(columns, gl.int32), thread))


@gluon_jit
def await_tile(table: tl.tensor, tile: tl.tensor, handed: tl.tensor, columns: tl.tensor) -> None:
    """Afterwards a warp may read the `tile`'s gated rows, and all that was written before the up multiply."""
    must_wait = tile >= handed
    if tile < handed:
        must_wait = ptx(_AWAIT_PROGRESS, (progress_of(table, tile), gl.cast(columns, gl.int32))) != 0
    if must_wait:
        await_earlier_launches()
