"""Barriers that not all of a block's threads wait at.

One in shared memory ends a *phase* when its threads, and the bytes that they announced, have come.
A block also has sixteen named ones, which count threads alone.
"""

import triton.language as tl

from ...base import gl, gluon_jit
from .ptx import ptx

_AWAIT = tl.constexpr("""{
    .reg .pred done;
    again: mbarrier.try_wait.parity.shared.b64 done, [$1], $2;
    @!done bra.uni again;
}""")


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
