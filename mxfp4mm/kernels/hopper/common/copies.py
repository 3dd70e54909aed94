"""A thread's copies of 16 bytes to shared memory, which it does not wait for."""

import triton.language as tl

from ...common.base import compile_time, gl, gluon_jit
from .ptx import ptx

_COPY = tl.constexpr("""{
    .reg .pred wanted;
    setp.ne.b32 wanted, $3, 0;
    @wanted cp.async.cg.shared.global [$1], [$2], 16;
}""")
_POLICY = tl.constexpr("""{
    .reg .pred is_read_once;
    .reg .b64 first, normal;
    setp.ne.b32 is_read_once, $1, 0;
    createpolicy.fractional.L2::evict_first.b64 first, 1.0;
    createpolicy.fractional.L2::evict_normal.b64 normal, 1.0;
    selp.b64 $0, first, normal, is_read_once;
}""")
_COPY_BY_POLICY = tl.constexpr("""{
    .reg .pred wanted;
    setp.ne.b32 wanted, $3, 0;
    @wanted cp.async.cg.shared.global.L2::cache_hint [$1], [$2], 16, $4;
}""")
_FLIP = tl.constexpr(128)


@gluon_jit
def l2_policy(is_read_once: tl.tensor) -> tl.tensor:
    """What `is_read_once` leaves L2 first. Scales must go with their codes, or they fill it and slow those down."""
    return gl.inline_asm_elementwise(_POLICY, "=l,r", [gl.cast(is_read_once, gl.int32)], gl.int64, True, 1)


@gluon_jit
def place_for_policy(stage: tl.tensor, own: tl.tensor, swizzle: tl.tensor = 0) -> tl.tensor:
    """`(stage + own) ^ swizzle`, as a copy with a policy needs it. The stage is a multiple of 256.

    ptxas misencodes that copy if it can split a uniform term off the address. An XOR before the sum and after hides it.
    """
    return (stage + (own ^ _FLIP)) ^ (swizzle + _FLIP)


@gluon_jit
def copy(to: tl.tensor, source: tl.tensor, wanted: tl.tensor, policy: tl.tensor = None) -> None:
    if policy is None:
        ptx(_COPY, (to, source, gl.cast(wanted, gl.int32)))
    else:
        ptx(_COPY_BY_POLICY, (to, source, gl.cast(wanted, gl.int32), policy))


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
