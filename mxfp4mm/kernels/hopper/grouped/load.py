"""The three loading warps. Each brings one warpgroup's slab, and a third of the rows of A.

All that lies together comes by TMA. A thread's own copies slow the MMAs down, so they only gather tokens.
"""

from typing import NamedTuple

import triton.language as tl

from ...common.base import compile_time, gl, gluon_jit
from ...common.scales import block_of, scale_at
from ..common.barriers import await_signals, signal
from ..common.copies import copy
from ..common.ptx import first_lanes, ptx, read_four_words, thread_number
from ..common.tma import copy_box, fetch_map, with_map
from .layout import (
    BLOCK_BYTES,
    INDICES_AT,
    LOADED_AT,
    ROWS_AT,
    SLAB_SCALES_BYTES,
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
    first_stage,
    free_item,
    slab_at,
    slab_of,
    steps_of,
)

_LEAD = tl.constexpr(3)  # steps before an item's end at which the next is asked for
_A_MAP = tl.constexpr(7)  # its place among the kernel's parameters
_POLICY = tl.constexpr(f"""{{
    .reg .pred is_short;
    .reg .b64 first, normal;
    setp.le.s32 is_short, $1, {TALLEST.value // 2};
    createpolicy.fractional.L2::evict_first.b64 first, 1.0;
    createpolicy.fractional.L2::evict_normal.b64 normal, 1.0;
    selp.b64 $0, first, normal, is_short;
}}""")


@compile_time
def _in_one_lane(text: str) -> str:
    return f"{{ .reg .pred wanted; elect.sync _|wanted, -1; @!wanted bra done; {text} done: }}"


@compile_time
def _slab_text(blocks: int) -> str:
    """Codes go to $1 from line $4, and if $5, scales to $2. The barrier is $3, and L2's policy $6.

    Each block's strip and scales follow.
    """
    kind = "shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
    codes = (
        f"cp.async.bulk.tensor.3d.{kind} [$1 + {BLOCK_BYTES.value * i}], [map, {{0, $4, ${7 + 2 * i}}}], [$3], $6;"
        for i in range(blocks)
    )
    scales = (f"cp.async.bulk.{kind} [$2 + {256 * i}], [${8 + 2 * i}], 256, [$3], $6;" for i in range(blocks))
    return _in_one_lane(f"""
        .reg .b32 size;
        setp.ne.b32 wanted, $5, 0;
        selp.b32 size, {blocks * (BLOCK_BYTES.value + 256)}, {blocks * BLOCK_BYTES.value}, wanted;
        mbarrier.expect_tx.shared.b64 [$3], size;
        {"".join(codes)}
        @!wanted bra done;
        {"".join(scales)}""")


@compile_time
def _boxes_text(halves: int, box_rows: int, tallest: int) -> str:
    """Every third box of A goes to $1, from column $3 and row $4, while $5 rows are left. The barrier is $2."""
    turns = (
        f"""setp.gt.s32 wanted, $5, {top};
        @!wanted bra done;
        add.s32 row, $4, {top};
        mbarrier.expect_tx.shared.b64 [$2], {halves * box_rows * 128};"""
        + "".join(copy_box(f"$1 + {128 * (top + i * tallest)}", ("$3", "next")[i], "row", "$2") for i in range(halves))
        for top in range(0, tallest, WARPGROUPS.value * box_rows)
    )
    return _in_one_lane(f".reg .b32 row, next; add.s32 next, $3, 64; {''.join(turns)}")


@gluon_jit
def _find_blocks(scales: tl.tensor, item: Item, slab: tl.tensor, sizes: Sizes, M: tl.constexpr) -> tl.tuple:
    """For each of a slab's blocks, its first *strip* of sixteen rows, and the address of its first scales."""
    first_row, blocks = (item.expert * sizes.n).to(gl.uint32), ()  # type: tl.tensor, tuple
    for i in gl.static_range(M.blocks):
        row = first_row + (b_row(slab, 31 if i == M.blocks - 1 else 0, i > 0, sizes, M) & -32).to(gl.uint32)
        blocks += ((row >> 4, scales + scale_at(row.to(gl.int64), 0, sizes.k, M.format)),)
    return blocks


@gluon_jit
def _policy(item: Item) -> tl.tensor:
    """Weights leave L2 first unless other tiles are likely to share them. L2 then keeps the rest of the model's step."""
    return gl.inline_asm_elementwise(_POLICY, "=l,r", [item.rows], gl.int64, True, 1)


@gluon_jit
def _load_slab(
    stage: tl.tensor, ours: tl.tensor, blocks: tl.tuple, policy: tl.tensor, step: tl.tensor, M: tl.constexpr
) -> None:
    text: tl.constexpr = with_map("grouped_kernel", _slab_text(M.blocks))
    has_scales = gl.cast(not M.e4m3 or step & 1 == 0, gl.int32)  # With e4m3, they serve a pair of steps.
    operands = (stage + slab_at(ours, M), stage + ours * SLAB_SCALES_BYTES, stage + LOADED_AT)  # type: tuple
    operands += (8 * step, has_scales, policy)
    for i in gl.static_range(M.blocks):
        operands += (blocks[i][0], blocks[i][1] + 256 * block_of(step, M.format))
    ptx(text, operands)


@gluon_jit
def _first_row(item: Item, M: tl.constexpr) -> tl.tensor:
    """Of A, where the tile's rows lie together: by their slots, or in the batched layout."""
    ptx("fence.proxy.async.global;", ())  # They may just have been handed over.
    return item.first_slot if M.gate is None else first_lanes(ptx("ld.shared.b32 $0, [$1];", (item.at + INDICES_AT,)))


@gluon_jit
def _load_boxes(
    stage: tl.tensor, ours: tl.tensor, first_row: tl.tensor, rows: tl.tensor, step: tl.tensor, M: tl.constexpr
) -> None:
    """The last box may bring other tiles' rows, which give sums that nobody reads."""
    text: tl.constexpr = with_map("grouped_kernel", _boxes_text(1 if M.e4m3 else 2, M.box_rows, M.tallest), _A_MAP)
    top = ours * M.box_rows
    ptx(text, (stage + ROWS_AT + 128 * top, stage + LOADED_AT, 128 * step, first_row + top, rows - top))


class _Tokens(NamedTuple):
    """Where a lane finds its rows of A. The warps take turns, sixteen rows each."""

    a: tl.tensor  # the address of its first piece of token 0
    offsets: tl.tensor  # the address of its rows' offsets from there
    to: tl.tensor  # where in a stage its first piece goes
    left: tl.tensor  # of the tile, from the warp's first
    own_left: tl.tensor  # and from the lane's


@gluon_jit
def _find_tokens(a: tl.tensor, item: Item, ours: tl.tensor) -> _Tokens:
    """Lanes 8 q to 8 q + 7 copy rows q, q + 4, ... from the bytes `a`."""
    piece, q, left = thread_number() & 7, thread_number() >> 3 & 3, item.rows - 16 * ours
    to = ROWS_AT + 128 * (16 * ours + q) + 16 * (piece ^ q)
    return _Tokens(a + 16 * piece, item.at + INDICES_AT + 64 * ours + 16 * q, to, left, left - q)


@gluon_jit
def _gather(
    TOP: tl.constexpr, stage: tl.tensor, tokens: _Tokens, step: tl.tensor, sizes: Sizes, M: tl.constexpr
) -> None:
    """From this warp's row TOP on. A tall tile repeats its last row up to sixteen, which is cheaper than testing."""
    if tokens.left > TOP:
        a = tokens.a + (step * (128 if M.e4m3 else 256)).to(gl.uint32).to(gl.int64)
        offsets = read_four_words(tokens.offsets + 4 * TOP)
        for i in gl.static_range(4):
            source, wanted = a + offsets[i].to(gl.uint32).to(gl.int64), M.tallest == TALLEST or tokens.own_left > 4 * i
            place = stage + (tokens.to ^ i % 2 * 64) + 128 * (TOP + 4 * i)
            copy(place, source, wanted)
            if not M.e4m3:
                copy(place + 128 * M.tallest, source + 128, wanted and step < sizes.k >> 7)
        if M.tallest > TOP + 16 * WARPGROUPS:
            _gather(TOP + 16 * WARPGROUPS, stage, tokens, step, sizes, M)


@gluon_jit
def fetch_maps(M: tl.constexpr) -> None:
    ptx(fetch_map("grouped_kernel"), ())
    if M.box_rows > 0:
        ptx(fetch_map("grouped_kernel", _A_MAP), ())


@gluon_jit
def load_items(
    a: tl.tensor, scales: tl.tensor, shared: tl.tensor, ours: tl.tensor, sizes: Sizes, M: tl.constexpr
) -> None:
    ring, turn, steps = first_stage(shared), 0, steps_of(sizes)
    item = await_item(turn, sizes)
    while item.rows > 0:
        until_asking = gl.maximum(gl.cdiv(item.end_slab - item.first_slab, WARPGROUPS) * steps - _LEAD, 0)
        rows = _first_row(item, M) if M.box_rows > 0 else _find_tokens(a, item, ours)
        for first in range(item.first_slab, item.end_slab, WARPGROUPS):
            slab = slab_of(item, first, ours, sizes)
            blocks, policy = _find_blocks(scales, item, slab, sizes, M), _policy(item)
            for step in range(steps):
                await_signals(ring.used, USED_THREADS)
                if until_asking == 0:
                    signal(WANTED, WANTED_THREADS)
                if 64 * slab < sizes.n:
                    _load_slab(ring.at, ours, blocks, policy, step, M)
                if M.box_rows > 0:
                    _load_boxes(ring.at, ours, rows, item.rows, step, M)
                else:
                    _gather(0, ring.at, rows, step, sizes, M)
                ptx("cp.async.mbarrier.arrive.noinc.shared.b64 [$1];", (ring.at + LOADED_AT,))
                ring, until_asking = advance(ring, shared, M), until_asking - 1
        free_item(item)
        turn += 1
        item = await_item(turn, sizes)
    for stage in gl.static_range(M.stages):  # No barrier is left half met.
        await_signals(USED + stage, USED_THREADS)
