"""The three loading warps. Each copies one warpgroup's slab, and a third of the rows of A, which it gathers.

Inside a round they only add to addresses: each multiply of 64 bits would hold up the MMAs.
"""

from typing import NamedTuple

import triton.language as tl

from ...common.base import code_offset, gl, gluon_jit
from ...common.scales import block_of, scale_at
from ..common.barriers import await_signals, signal
from ..common.copies import copy, l2_policy, place_for_policy
from ..common.ptx import further, ptx, read_four_words, read_word, thread_number
from .layout import (
    GROUP_BYTES,
    INDICES_AT,
    LOADED_AT,
    ROWS_AT,
    SCALES_AT,
    SLAB_BYTES,
    TALLEST,
    USED,
    USED_THREADS,
    WANTED,
    WANTED_THREADS,
    WARPGROUPS,
    Item,
    Sizes,
    a_pitch,
    advance,
    await_item,
    b_row,
    codes_at,
    first_stage,
    first_step,
    free_item,
    group_swizzle,
    scale_blocks,
    slab_of,
    steps_of,
)

_LEAD = tl.constexpr(3)  # steps before an item's end at which the next is asked for


class _Places(NamedTuple):
    """Where in a stage a lane's first pieces go."""

    codes: tl.tensor
    scales: tl.tensor
    rows: tl.tensor


class _Rows(NamedTuple):
    """Where a lane finds its rows of A."""

    a: tl.tensor  # the address of its first piece of token 0, or of its own first row if it does not gather
    pitch: tl.tensor
    offsets: tl.tensor  # the address of those of its tokens
    left: tl.tensor  # of the tile, from the warp's first
    own_left: tl.tensor  # and from the lane's


class _Slab(NamedTuple):
    """Where a lane's first pieces of a slab lie."""

    codes: tl.tensor
    scales: tl.tensor
    has_third_block: tl.tensor
    policy: tl.tensor


@gluon_jit
def _plus(at: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return at + offset.to(gl.uint32).to(gl.int64)


@gluon_jit
def _own_row(M: tl.constexpr) -> tl.tuple:
    """A lane copies this row and the one sixteen on, and whether they are low. Lanes follow the order of memory."""
    lane = thread_number() & 31
    return (lane >> 1, lane & 1) if M.interleaved else (lane & 15, lane >> 4)


@gluon_jit
def _find_slab(
    codes: tl.tensor, scales: tl.tensor, item: Item, slab: tl.tensor, sizes: Sizes, M: tl.constexpr
) -> _Slab:
    lane, first_row = thread_number() & 31, (item.expert * sizes.n).to(gl.uint32).to(gl.int64)
    row, is_low = _own_row(M)
    first, second = scale_blocks(slab, sizes, M)
    codes += code_offset(first_row + b_row(slab, row, is_low, sizes, M).to(gl.uint32), 0, sizes.k)
    scales += scale_at(first_row + 32 * gl.where(lane < 16, first, second).to(gl.uint32), 0, sizes.k, M.format)
    skipped = first_step(item, M)
    codes, scales = _plus(codes, 1024 * skipped), _plus(scales, 256 * block_of(skipped, M.format))
    has_third_block = (lane >= 16) & (b_row(slab, 31, 1, sizes, M) >> 5 > second)
    # So short a tile is mostly its expert's only one. L2 then keeps the rest of the model's step.
    policy = l2_policy(M.tallest < TALLEST or item.rows <= TALLEST // 2)
    return _Slab(codes, scales + (lane & 15) * 16, has_third_block, policy)


@gluon_jit
def _load_slab(
    stage: tl.tensor, own: _Places, slab: _Slab, step: tl.tensor, is_whole: tl.tensor, sizes: Sizes, M: tl.constexpr
) -> None:
    for half in gl.static_range(2):
        codes = _plus(slab.codes, 1024 * step + half * sizes.k * (16 if M.interleaved else 8))
        for group in gl.static_range(4):
            to = place_for_policy(stage, own.codes, group_swizzle(group, M))
            to += group * GROUP_BYTES + (512 if M.interleaved else 256) * half
            copy(to, codes + 256 * group, is_whole | (group < 2), slab.policy)
    scales = _plus(slab.scales, 256 * block_of(step, M.format))
    wanted = not M.e4m3 or step & 1 == 0  # With e4m3, a block serves a pair of steps.
    to = place_for_policy(stage, own.scales)
    copy(to, scales, wanted, slab.policy)
    if not M.interleaved:
        copy(to + 256, scales + scale_at(32, 0, sizes.k, M.format), slab.has_third_block & wanted, slab.policy)


@gluon_jit
def _find_rows(a: tl.tensor, item: Item, ours: tl.tensor, sizes: Sizes, M: tl.constexpr) -> _Rows:
    """The warps take turns, sixteen rows each. Lanes 8 q to 8 q + 7 copy rows q, q + 4, ... from the bytes `a`."""
    pitch, q = a_pitch(sizes, M), thread_number() >> 3 & 3
    if not M.gathers:
        first = item.first_slot if M.gate is None else read_word(item.at + INDICES_AT)
        a = further(a + first_step(item, M) * (128 if M.e4m3 else 256), first + 16 * ours + q, pitch)
    return _Rows(a, pitch, item.at + INDICES_AT + 64 * ours + 16 * q, item.rows - 16 * ours, item.rows - 16 * ours - q)


@gluon_jit
def _load_rows(TOP: tl.constexpr, to: tl.tuple, rows: _Rows, is_whole: tl.tensor, M: tl.constexpr) -> None:
    """From this warp's row TOP on. Those past the tile's last give sums that nobody reads."""
    if rows.left > TOP:
        a, offsets = rows.a, read_four_words(rows.offsets + 4 * TOP) if M.gathers else ()
        for i in gl.static_range(4):
            source = _plus(a, offsets[i]) if M.gathers else a
            # The offsets repeat the last. For a tall tile, copying that again is cheaper than testing.
            wanted = (M.gathers and M.tallest == TALLEST) or rows.own_left > TOP + 4 * i
            place = to[i % 2] + (i % 2 * 512 + (TOP + i // 2 * 8) * (128 if M.e4m3 else 256))
            copy(place, source, wanted)
            if not M.e4m3:
                copy(place + 1024, source + 128, is_whole & wanted)
            if not M.gathers:
                a = _plus(a, rows.pitch * (4 if i < 3 else 16 * WARPGROUPS - 12))
        if M.tallest > TOP + 16 * WARPGROUPS:
            further_down = _Rows(a, rows.pitch, rows.offsets, rows.left, rows.own_left)
            _load_rows(TOP + 16 * WARPGROUPS, to, further_down, is_whole, M)


@gluon_jit
def _of_step(rows: _Rows, step: tl.tensor, M: tl.constexpr) -> _Rows:
    """The moves keep LLVM from working out every turn's numbers before the loop, for which registers are too few."""
    a = _plus(rows.a, step * (128 if M.e4m3 else 256))
    a = gl.inline_asm_elementwise("mov.b64 $0, $1;", "=l,l", [a], gl.int64, False, 1).to(a.dtype, bitcast=True)
    offsets, own_left = ptx("mov.b32 $0, $1;", (rows.offsets,)), ptx("mov.b32 $0, $1;", (rows.own_left,))
    return _Rows(a, rows.pitch, offsets, rows.left, own_left)


@gluon_jit
def load_items(
    a: tl.tensor, codes: tl.tensor, scales: tl.tensor, shared: tl.tensor, ours: tl.tensor, sizes: Sizes, M: tl.constexpr
) -> None:
    ring, turn = first_stage(shared), 0
    lane = thread_number() & 31
    row, is_low = _own_row(M)
    own = _Places(
        ours * SLAB_BYTES + codes_at(row, is_low, M),
        ours * SLAB_BYTES + SCALES_AT + lane * 16,
        ROWS_AT + ours * (2048 if M.e4m3 else 4096) + (lane >> 3) * 128 + (lane & 7 ^ lane >> 3) * 16,
    )
    a += (lane & 7) * 16
    item = await_item(turn, sizes, M)
    while item.rows > 0:
        rounds, rows = gl.cdiv(item.end_slab - item.first_slab, WARPGROUPS), _find_rows(a, item, ours, sizes, M)
        steps = steps_of(item.depth)
        until_asking = gl.maximum(rounds * steps - _LEAD, 0)
        for first in range(item.first_slab, item.end_slab, WARPGROUPS):
            slab = slab_of(item, first, ours, sizes)
            source = _find_slab(codes, scales, item, slab, sizes, M)
            step = 0
            while step < steps:
                stage, is_whole = ring.at, step < item.depth >> 7
                await_signals(ring.used, USED_THREADS)
                if until_asking == 0:
                    signal(WANTED, WANTED_THREADS)
                if 64 * slab < sizes.n:
                    _load_slab(stage, own, source, step, is_whole, sizes, M)
                _load_rows(0, (stage + own.rows, stage + (own.rows ^ 64)), _of_step(rows, step, M), is_whole, M)
                ptx("cp.async.mbarrier.arrive.noinc.shared.b64 [$1];", (stage + LOADED_AT,))
                ring, until_asking, step = advance(ring, shared, M), until_asking - 1, step + 1
        free_item(item)
        turn += 1
        item = await_item(turn, sizes, M)
    for stage in range(M.stages):  # No barrier is left half met.
        await_signals(USED + stage, USED_THREADS)
