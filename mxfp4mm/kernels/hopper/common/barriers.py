"""Barriers that not all of a CTA's threads wait at.

One in shared memory ends a *phase* when its threads, and the bytes that they announced, have come.
A CTA also has sixteen named ones, which count threads alone.
"""

import triton.language as tl

from ...common.base import gl, gluon_jit
from .ptx import ptx

_INIT = tl.constexpr("""{
    .reg .pred owner;
    setp.ne.b32 owner, $1, 0;
    @owner mbarrier.init.shared.b64 [$2], $3;
    fence.mbarrier_init.release.cluster;
}""")
_ANY = tl.constexpr("""{
    .reg .pred set;
    setp.ne.b32 set, $3, 0;
    bar.red.or.pred set, $1, $2, set;
    vote.sync.any.pred set, set, -1; // This shows ptxas that a warp's lanes agree.
    selp.b32 $0, 1, 0, set;
}""")
_AWAIT = tl.constexpr("""{
    .reg .pred done;
    again: mbarrier.try_wait.parity.shared.b64 done, [$1], $2;
    @!done bra.uni again;
}""")


@gluon_jit
def init_barrier(barrier: tl.tensor, THREADS: tl.constexpr, is_owner: tl.tensor) -> None:
    ptx(_INIT, (is_owner.to(gl.int32), barrier, gl.to_tensor(THREADS)))


@gluon_jit
def arrive(barrier: tl.tensor) -> None:
    ptx("mbarrier.arrive.shared.b64 _, [$1];", (barrier,))


@gluon_jit
def await_phase(barrier: tl.tensor, phase: tl.tensor) -> None:
    """Phases count from 0, and only their last bit matters."""
    ptx(_AWAIT, (barrier, gl.cast(phase & 1, gl.int32)))


@gluon_jit
def signal(name: tl.tensor, THREADS: tl.constexpr) -> None:
    """Arrive at a named barrier, where THREADS meet, and go on."""
    ptx("bar.arrive $1, $2;", (gl.to_tensor(name), gl.to_tensor(THREADS)))


@gluon_jit
def await_signals(name: tl.tensor, THREADS: tl.constexpr) -> None:
    ptx("bar.sync $1, $2;", (gl.to_tensor(name), gl.to_tensor(THREADS)))


@gluon_jit
def any_of(name: tl.tensor, THREADS: tl.constexpr, flag: tl.tensor) -> tl.tensor:
    """As `await_signals`, and tell whether any of them set its `flag`."""
    return ptx(_ANY, (gl.to_tensor(name), gl.to_tensor(THREADS), flag.to(gl.int32))) != 0
