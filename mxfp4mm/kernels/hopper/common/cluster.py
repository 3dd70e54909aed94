"""Where K is split in two, a tile's CTAs form a cluster, and add their accumulators through each other's shared memory.

Larger clusters are slower than partials: how many of them fit on a card depends on which SMs it lacks.
"""

import triton.language as tl

from ...common.base import axis_index, gl, gluon_jit, row_major_layout
from ...common.epilogue import store
from ...common.tiles import Tile
from .ptx import ptx, thread_number, write_word

# This fence orders shared memory alone, and so does not wait for global stores. Threads that have exited do not count.
_MEET = tl.constexpr("""fence.release.sync_restrict::shared::cta.cluster;
    barrier.cluster.arrive.relaxed.aligned;
    barrier.cluster.wait.aligned;""")
_READ_FOUR = tl.constexpr("ld.shared::cluster.v4.b32 {$0, $1, $2, $3}, [$4];")


@gluon_jit
def in_cluster() -> tl.tensor:
    return ptx("mov.u32 $0, %cluster_nctarank;", ()) > 1


@gluon_jit
def meet_cluster() -> None:
    ptx(_MEET, ())


@gluon_jit
def in_memory_of(split: tl.tensor, at: tl.tensor) -> tl.tensor:
    return ptx("mapa.shared::cluster.u32 $0, $1, $2;", (at, gl.to_tensor(split)))


@gluon_jit
def read_from(split: tl.tensor, at: tl.tensor, further: tl.tensor) -> tl.tuple:
    """Four words of the shared memory of that CTA."""
    theirs = in_memory_of(split, at) + further
    return gl.inline_asm_elementwise(_READ_FOUR, "=r,=r,=r,=r,r", [theirs], (gl.int32,) * 4, False, 1)


@gluon_jit
def _read_four(addresses: tl.tensor) -> tl.tensor:
    """From a thread's first address."""
    return gl.inline_asm_elementwise(_READ_FOUR, "=f,=f,=f,=f,r,r,r,r", [addresses], gl.float32, False, 4)


@gluon_jit
def _leave_accumulators(acc: tl.tuple, columns: tl.tuple, shared: tl.tensor, BLOCK_N: tl.constexpr) -> None:
    """As [row][column], swizzled so that a warp's lanes miss each other."""
    c = thread_number() & 3
    for low in gl.static_range(2):
        at = shared + 4 * (2 * c * BLOCK_N + (columns[low] ^ 8 * c))
        for i in gl.static_range(len(acc) // 2):
            write_word(at + 4 * BLOCK_N * (i // 2 * 8 + i % 2), acc[i // 2 * 4 + 2 * low + i % 2])


@gluon_jit
def store_cluster(
    out: tl.tensor,
    acc: tl.tuple,
    columns: tl.tuple,
    k_slice: tl.tensor,
    shared: tl.tensor,
    tile: Tile,
    BLOCK_N: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    """Each CTA leaves its slices' `acc` at `shared`, and adds every other band of both CTAs' rows into C.

    The threads with accumulators come first in the CTA. `columns` are those of a lane's top and low accumulators.
    """
    ROWS: tl.constexpr = 2 * len(acc)
    BAND: tl.constexpr = 8 * SLICES  # rows that the threads read at once, four columns each
    AT_ONCE: tl.constexpr = max(min(ROWS // (2 * BAND), 4), 1)
    SHAPE: tl.constexpr = [128 * gl.num_warps() // BLOCK_N, BLOCK_N]
    _leave_accumulators(acc, columns, shared + k_slice * (4 * ROWS * BLOCK_N), BLOCK_N)
    meet_cluster()

    layout: tl.constexpr = row_major_layout(SHAPE, 4, gl.num_warps())
    thread, own = thread_number(), gl.zeros(SHAPE, gl.int32, layout)
    row = (thread.to(gl.uint32) // (BLOCK_N // 4)).to(gl.int32)
    at = shared + 4 * ((4 * thread & BLOCK_N - 1) ^ 4 * (row & 6))
    for first in range(tile.split * BAND, tile.rows, 2 * BAND * AT_ONCE):
        totals = ()  # type: tuple
        for band in gl.static_range(AT_ONCE):
            total, existing = own.to(gl.float32), gl.minimum(first + 2 * BAND * band + row, ROWS - 1)
            for split in gl.static_range(2):
                theirs = in_memory_of(split, at)
                for each in gl.static_range(SLICES):
                    total += _read_four(own + (theirs + 4 * BLOCK_N * (each * ROWS + existing)))
            totals += (total,)
        for band in gl.static_range(AT_ONCE):
            store(out, totals[band], tile, own + (first + 2 * BAND * band + row), axis_index(BLOCK_N, 1, 2, layout))
    meet_cluster()  # A CTA's shared memory must outlast the other's reads.
