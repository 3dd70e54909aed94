"""How a launch overlaps the one before it.

A kernel may start early, but must not read or write anything until it has waited. It may ask L2
to fetch its weights, though: all writes go through L2, so that can never show it stale data.
The exceptions are inside a layer of experts: `handover.py`, and `read_ahead` in `moe/launch.py`.
"""

import triton.language as tl

from ...common.base import gl, gluon_jit
from .ptx import ptx

_PREFETCH = tl.constexpr("""{
    .reg .pred leader;
    elect.sync _|leader, -1;
    setp.ne.and.b32 leader, $1, 0, leader;
    @leader cp.async.bulk.prefetch.L2.global [$2], $3;
}""")


@gluon_jit
def let_next_launch_start() -> None:
    ptx("griddepcontrol.launch_dependents;", ())


@gluon_jit
def await_earlier_launches() -> None:
    ptx("griddepcontrol.wait;", ())


@gluon_jit
def await_with_address(address: tl.tensor) -> None:
    """As `await_earlier_launches`. An exit that never happens has ptxas work out the `address` beforehand."""
    ptx("{ .reg .pred never; setp.eq.b64 never, $1, 0; @never exit; griddepcontrol.wait; }", (address,))


@gluon_jit
def prefetch(address: tl.tensor, size: tl.tensor, wanted: tl.tensor) -> None:
    """Start `size` bytes, a multiple of 16, on their way to L2. A warp's lanes must agree."""
    ptx(_PREFETCH, (gl.cast(wanted, gl.int32), address, gl.cast(size, gl.int32)))
