"""The three loading warps. Each copies one warpgroup's slab, and a third of the rows of A, which it gathers."""

from typing import NamedTuple

import triton.language as tl

from ...common.base import code_offset, gl, gluon_jit
from ...common.scales import block_of, scale_at
from ...moe.tiles import slot_of
from ..common.barriers import await_signals, signal
from ..common.copies import FLIP, copy
from ..common.ptx import ptx, read_four_words, thread_number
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
    advance,
    await_item,
    b_row,
    codes_at,
    first_stage,
    free_item,
    group_swizzle,
    rounds_of,
    scale_blocks,
)

_LEAD = tl.constexpr(3)  # steps before an item's end at which the next is asked for


class _Places(NamedTuple):
    """Where in a stage a lane's first pieces go."""

    codes: tl.tensor
    scales: tl.tensor
    rows: tl.tensor
    q: tl.tensor


class _Slab(NamedTuple):
    """Where a lane's first pieces of a slab lie."""

    codes: tl.tensor
    scales: tl.tensor
    has_third_block: tl.tensor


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
    return _Slab(codes, scales + (lane & 15) * 16, (lane >= 16) & (b_row(slab, 31, 1, sizes, M) >> 5 > second))


@gluon_jit
def _load_slab(
    stage: tl.tensor, own: _Places, slab: _Slab, step: tl.tensor, is_whole: tl.tensor, sizes: Sizes, M: tl.constexpr
) -> None:
    codes = slab.codes + (1024 * step).to(gl.uint32)
    scales = slab.scales + (block_of(step, M.format) * 256).to(gl.uint32)
    for half in gl.static_range(2):
        for group in gl.static_range(4):
            to = (stage + (own.codes ^ FLIP)) ^ (group_swizzle(group, M) + FLIP)
            copy(
                to + (group * GROUP_BYTES + (512 if M.interleaved else 256) * half),
                codes + 256 * group,
                is_whole | (group < 2),
                M.tallest < TALLEST,  # An expert has mostly one short tile. L2 then keeps the rest of the model's step.
            )
        codes += (16 if M.interleaved else 8) * sizes.k
    copy(stage + own.scales, scales, True)
    if M.is_gated and not M.interleaved:
        copy(stage + own.scales + 256, scales + scale_at(32, 0, sizes.k, M.format), slab.has_third_block)


@gluon_jit
def _load_rows(
    stage: tl.tensor,
    own: _Places,
    a: tl.tensor,
    item: Item,
    ours: tl.tensor,
    is_whole: tl.tensor,
    sizes: Sizes,
    M: tl.constexpr,
) -> None:
    """The warps take turns, sixteen rows each. Lanes 8 q to 8 q + 7 copy rows q, q + 4, ... from the bytes `a`."""
    EIGHT_ROWS: tl.constexpr = 1024 if M.e4m3 else 2048
    row_bytes = ((sizes.k + 127 & -128) if M.e4m3 else 2 * sizes.k).to(gl.uint32)
    first = 16 * ours
    while first < item.rows:
        even = stage + first * (EIGHT_ROWS // 8) + own.rows
        odd = (even ^ 64) + 512
        if M.gate is not None:
            tokens = read_four_words(item.at + INDICES_AT + 4 * first + 16 * own.q)
        for i in gl.static_range(4):
            index = slot_of(item, first + own.q + 4 * i) if M.gate is None else tokens[i]
            source, wanted = a + index.to(gl.uint32).to(gl.int64) * row_bytes, (first + 8 < item.rows) | (i < 2)
            to = (odd if i % 2 else even) + i // 2 * EIGHT_ROWS
            copy(to, source, wanted)
            if not M.e4m3:
                copy(to + 1024, source + 128, wanted & is_whole)
        first += 16 * WARPGROUPS


@gluon_jit
def load_items(
    a: tl.tensor, codes: tl.tensor, scales: tl.tensor, shared: tl.tensor, ours: tl.tensor, sizes: Sizes, M: tl.constexpr
) -> None:
    ring, turn, steps = first_stage(shared), 0, (sizes.k + 127) >> 7
    lane = thread_number() & 31
    row, is_low = _own_row(M)
    own = _Places(
        ours * SLAB_BYTES + codes_at(row, is_low, M),
        ours * SLAB_BYTES + SCALES_AT + lane * 16,
        ROWS_AT + (lane >> 3) * 128 + (lane & 7 ^ lane >> 3) * 16,
        lane >> 3,
    )
    a += (lane & 7) * 16
    item = await_item(shared, turn)
    while item.rows > 0:
        rounds = rounds_of(item, sizes)
        until_asking = gl.maximum(rounds * steps - _LEAD, 0)
        for passed in range(rounds):
            slab = item.first_slab + passed * WARPGROUPS + ours
            source = _find_slab(codes, scales, item, slab, sizes, M)
            step = 0
            while step < steps:
                stage, is_whole = ring.at, step < sizes.k >> 7
                await_signals(ring.used, USED_THREADS)
                if until_asking == 0:
                    signal(WANTED, WANTED_THREADS)
                if 64 * slab < sizes.n:
                    _load_slab(stage, own, source, step, is_whole, sizes, M)
                chunk = a + gl.cast(step * (128 if M.e4m3 else 256), gl.uint32)
                _load_rows(stage, own, chunk, item, ours, is_whole, sizes, M)
                ptx("cp.async.mbarrier.arrive.noinc.shared.b64 [$1];", (stage + LOADED_AT,))
                ring, until_asking, step = advance(ring, shared, sizes), until_asking - 1, step + 1
        free_item(item)
        turn += 1
        item = await_item(shared, turn)
    for stage in range(sizes.stages):  # No barrier is left half met.
        await_signals(USED + stage, USED_THREADS)
