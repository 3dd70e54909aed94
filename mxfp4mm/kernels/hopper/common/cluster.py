"""Where K is split in two, a tile's CTAs form a cluster, and add their accumulators through each other's shared memory.

Larger clusters are slower than partials: how many of them fit on a card depends on which SMs it lacks.
"""

import triton.language as tl

from ...common.base import gl, gluon_jit
from .ptx import ptx

# This fence orders shared memory alone, and so does not wait for global stores. Threads that have exited do not count.
_MEET = tl.constexpr("""fence.release.sync_restrict::shared::cta.cluster;
    barrier.cluster.arrive.relaxed.aligned;
    barrier.cluster.wait.aligned;""")
_READ_FOUR_REMOTE = tl.constexpr("ld.shared::cluster.v4.b32 {$0, $1, $2, $3}, [$4];")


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
    return gl.inline_asm_elementwise(_READ_FOUR_REMOTE, "=r,=r,=r,=r,r", [theirs], (gl.int32,) * 4, False, 1)
