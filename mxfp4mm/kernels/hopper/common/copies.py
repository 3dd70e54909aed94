"""A thread's copies of 16 bytes to shared memory, which it does not wait for."""

import triton.language as tl

from ...common.base import compile_time, gl, gluon_jit
from .ptx import ptx

_COPY = tl.constexpr("""{
    .reg .pred wanted;
    setp.ne.b32 wanted, $3, 0;
    @wanted cp.async.cg.shared.global [$1], [$2], 16;
}""")
_COPY_ONCE = tl.constexpr("""{
    .reg .pred wanted;
    .reg .b64 policy;
    setp.ne.b32 wanted, $3, 0;
    createpolicy.fractional.L2::evict_first.b64 policy, 1.0;
    @wanted cp.async.cg.shared.global.L2::cache_hint [$1], [$2], 16, policy;
}""")
# ptxas misencodes that copy if it can split a uniform term off the address. An XOR before the sum and after hides it.
FLIP = tl.constexpr(128)


@gluon_jit
def copy(to: tl.tensor, source: tl.tensor, wanted: tl.tensor, IS_READ_ONCE: tl.constexpr = False) -> None:
    """What IS_READ_ONCE leaves L2 first. Scales must go with their codes, or they fill it and slow those down."""
    ptx(_COPY_ONCE if IS_READ_ONCE else _COPY, (to, source, gl.cast(wanted, gl.int32)))


@gluon_jit
def end_copies() -> None:
    """Those since the last end form a group, which `await_copies` counts."""
    ptx("cp.async.commit_group;", ())


@compile_time
def _await_text(pending: int) -> str:
    return f"cp.async.wait_group {pending}; bar.warp.sync -1;"


@gluon_jit
def await_copies(PENDING: tl.constexpr) -> None:
    """Those of the whole warp, but for the last few groups."""
    ptx(_await_text(PENDING), ())
