"""A multiplying warp's round in 16 bits, and what it shares with one in 8.

A step waits for its MMAs: the other warpgroups' fill the gap.
A *short* tile, of up to eight rows, has only four accumulators. With 16 bits each warp then multiplies by itself.

Warp w of a warpgroup holds top and low rows 8 w to 8 w + 7 of the slab.
"""

from typing import NamedTuple

import triton.language as tl

from ...common.base import compile_time, gl, gluon_jit
from ..common.chunks import add_group, decode_half, has_large, read_scales
from ..common.ptx import read_matrices, thread_number
from ..common.wgmma import by_height, describe_rows, finish_mmas, mma_text, update
from .layout import (
    GROUP_BYTES,
    ROWS_AT,
    Ring,
    advance,
    await_stage,
    codes_at,
    free_stage,
    group_swizzle,
    steps_of,
)


class Own(NamedTuple):
    """What stays the same for a lane all through a round. Places are those in a stage."""

    scales: tl.tuple  # the places of its top and low row's
    codes: tl.tensor
    short_rows: tl.tensor  # where in a short tile's A it reads
    rows: tl.tensor  # of the tile
    depth: tl.tensor
    warpgroup: tl.tensor


class _Step(NamedTuple):
    number: tl.tensor
    stage: tl.tensor  # its address
    scales: tl.tuple  # the bytes of this lane's top and low row, for each group that it reads
    own: Own


@gluon_jit
def own_codes(M: tl.constexpr) -> tl.tensor:
    """Where in a slab this lane reads: a whole group with e4m3, and else a row of the warp's four matrices."""
    thread = thread_number()
    lane, first = thread & 31, (thread >> 5 & 3) * 8
    if M.e4m3:
        own = (lane & 3) * GROUP_BYTES + (codes_at(first + (lane >> 2), 0, M) ^ group_swizzle(lane & 3, M))
    else:
        own = (lane >> 4) * GROUP_BYTES + codes_at(first + (lane & 7), lane >> 3 & 1, M)
    return own


@gluon_jit
def own_short_rows() -> tl.tensor:
    lane = thread_number() & 31
    return (lane & 7) * 128 + (lane >> 3 ^ lane & 7) * 16


@compile_time
def _batch_text(acc: int, kind: str, is_exact: bool) -> str:
    """After the accumulators come sixteen words of weights, A's address over 16, the case, and whether to add."""
    weights, pitch = 2 * acc, 1024 if kind == "e4m3" else 2048
    rows, case, keep = (f"${weights + 16 + i}" for i in range(3))
    descriptors = describe_rows(rows, range(0, 8, 2), pitch)

    def batch(height: int) -> str:
        mmas = (mma_text(kind, height, 0, weights + 4 * i, 2 * i, "1" if i else "keep") for i in range(4))
        return "".join(mmas) + "wgmma.commit_group.sync.aligned;"

    bodies = {height: batch(height) for height in range(2 * acc if is_exact else 8, 2 * acc + 1, 8)}
    return by_height(case, bodies, f"{descriptors} .reg .pred keep; setp.ne.b32 keep, {keep}, 0;")


@gluon_jit
def start_batch(
    acc: tl.tuple,
    weights: tl.tuple,
    AT: tl.constexpr,
    stage: tl.tensor,
    rows: tl.tensor,
    keep: tl.tensor,
    KIND: tl.constexpr,
    M: tl.constexpr,
) -> tl.tuple:
    """Start adding 128 bytes of each row of A, from AT bytes into the stage."""
    others = (stage >> 4) + AT // 16, (rows - 1) >> 3, gl.cast(keep, gl.int32)
    return update(_batch_text(len(acc), KIND, M.by_height), acc, weights + others)


@gluon_jit
def _start_half(acc: tl.tuple, step: _Step, is_large: tl.tensor, FIRST: tl.constexpr, M: tl.constexpr) -> tl.tuple:
    """Two groups. From sixteen rows on, a warp by itself would spend too much on reading A."""
    AT: tl.constexpr = ROWS_AT + 512 * FIRST
    weights = decode_half(
        read_matrices(step.stage + step.own.codes + FIRST * GROUP_BYTES), step.scales, is_large, FIRST, M
    )
    if len(acc) == 4:
        for group in gl.static_range(2):
            pairs = read_matrices(step.stage + AT + (step.own.short_rows ^ 64 * group))
            acc = add_group(acc, weights[8 * group : 8 * group + 8], pairs, M)
    else:  # A height's own loop begins with zeros.
        keep = M.by_height or step.number + FIRST > 0
        acc = start_batch(acc, weights, AT, step.stage, step.own.rows, keep, "f16" if M.fp16 else "bf16", M)
    return acc


@gluon_jit
def _add_halves(acc: tl.tuple, step: _Step, is_large: tl.tensor, is_whole: tl.tensor, M: tl.constexpr) -> tl.tuple:
    acc = _start_half(acc, step, is_large, 0, M)
    if len(acc) == 4:
        if is_whole:
            acc = _start_half(acc, step, is_large, 2, M)
    elif M.registers < 128:  # The second half's weights then take the registers of the first's.
        acc = finish_mmas(acc)
        if is_whole:
            acc = finish_mmas(_start_half(acc, step, is_large, 2, M))
    else:
        if is_whole:
            acc = _start_half(acc, step, is_large, 2, M)
        acc = finish_mmas(acc)
    return acc


@gluon_jit
def _wide_step(acc: tl.tuple, step: _Step, M: tl.constexpr) -> tl.tuple:
    is_large, is_whole = has_large(step.scales, M), step.number < step.own.depth >> 7
    if len(acc) == 4 and is_whole and not is_large:  # One block lets ptxas hide the MMAs' latency.
        acc = _add_halves(acc, step, False, True, M)
    else:
        acc = _add_halves(acc, step, is_large, is_whole, M)
    return acc


@gluon_jit
def wide_round(acc: tl.tuple, ring: Ring, own: Own, shared: tl.tensor, M: tl.constexpr) -> tl.tuple:
    for number in range(steps_of(own.depth)):
        await_stage(ring)
        acc = _wide_step(acc, _Step(number, ring.at, read_scales(ring.at, number, own.scales, M), own), M)
        free_stage(ring)
        ring = advance(ring, shared, M)
    return acc, ring
