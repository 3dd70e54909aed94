"""The small kernels around the multiplies: they find a rank's experts, round rows, and add a token's results."""

import triton
import triton.language as tl

from ..common.base import narrow
from ..common.rounding import widen
from ..common.rows import write_rows
from .launch import read_ahead, take_turn
from .tiles import BLOCK, expert_of, progress_of, row_tile

_LINE = tl.constexpr(64)  # 16-bit values, in a line of L2
_DISCARD = tl.constexpr("""{
    .reg .pred wanted;
    setp.ne.b32 wanted, $2, 0;
    @wanted discard.global.L2 [$1], 128;
}""")


@triton.jit(do_not_specialize=["expert_stride", "row_stride", "block_stride", "capacity", "turns"])
def token_rows_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    row_scales: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    block_stride: tl.tensor,
    capacity: tl.tensor,
    turns: tl.tensor,
    FORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`turns` programs share all rows of `x`, or in the batched layout each expert's, and hold a few at a time."""
    take_turn(PDL)
    expert, first = tl.program_id(0) // turns, tl.program_id(0) % turns * FORM.rows
    end = capacity if counts is None else tl.load(counts + expert)
    while first < end:
        own = first + tl.arange(0, FORM.rows)
        row, at = expert * capacity + own, expert * expert_stride + own * row_stride
        if x_scales is None:
            write_rows(x, rows, row_scales, row, own < end, FORM)
        else:
            write_rows(x, rows, row_scales, row, own < end, FORM, None, (x_scales + at, block_stride))
        first += turns * FORM.rows


@triton.jit(do_not_specialize=["turns", "most_tiles", "handed"])
def gated_rows_kernel(
    gated: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    row_scales: tl.tensor,
    turns: tl.tensor,
    most_tiles: tl.tensor,
    handed: tl.tensor,
    EXPERTS: tl.constexpr,
    FORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`turns` programs share a row tile, and hold a few rows at a time. They then go on to any that has no programs.

    `hopper/common/handover.py` says how a `handed` tile is rounded while the up multiply still runs.
    """
    HANDS_OVER: tl.constexpr = PDL and table is not None
    number, turn = tl.program_id(0) // turns, tl.program_id(0) % turns
    read_ahead(PDL)
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
    while number < most_tiles:
        tile, first = row_tile(ids, table, number, EXPERTS), turn * FORM.rows
        if first < tile.rows:
            if HANDS_OVER and number < handed:
                while tl.atomic_add(progress_of(table, number), 0, sem="acquire") <= FORM.k:
                    pass
            elif PDL:
                tl.extra.cuda.gdc_wait()
            while first < tile.rows:
                row = first + tl.arange(0, FORM.rows)
                write_rows(gated, rows, row_scales, tile.first_slot + row, row < tile.rows, FORM)
                first += turns * FORM.rows
            if HANDS_OVER and number < handed:
                tl.debug_barrier()
                others = tl.minimum((tile.rows - 1) // FORM.rows, turns - 1)  # that have rows
                tl.atomic_add(progress_of(table, number), tl.where(turn == 0, FORM.k - others, 1), sem="release")
        number += tl.num_programs(0) // turns
        if table is not None and tile.rows == 0:
            number = most_tiles
    if PDL and tl.program_id(0) == tl.num_programs(0) - 1:
        tl.extra.cuda.gdc_wait()  # This launch must not end before the up multiply.


@triton.jit(do_not_specialize=["choices", "all_experts"])
def localize_kernel(
    ids: tl.tensor,
    expert_map: tl.tensor,
    local_ids: tl.tensor,
    choices: tl.tensor,
    all_experts: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    take_turn(PDL)
    choice = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = expert_of(ids, choice, choice < choices, all_experts)
    tl.store(local_ids + choice, tl.load(expert_map + expert, expert >= 0, -1), choice < choices)


@triton.jit
def _discard(
    rows: tl.tensor,
    ids: tl.tensor,
    token: tl.tensor,
    first: tl.tensor,
    P: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Tell L2 not to write back what a program has read. Its `rows` hold whole lines, and are undefined afterwards."""
    tl.debug_barrier()
    LINES: tl.constexpr = COLUMNS // _LINE
    ROWS: tl.constexpr = P.top_k * SPLITS
    for turn in tl.static_range(0, ROWS * LINES, 128):
        line = turn + tl.arange(0, 128)[None, :]
        row, column = token * ROWS + line // LINES, first + line % LINES * _LINE
        wanted = expert_of(ids, row // SPLITS, (line < ROWS * LINES) & (column < P.out_width), P.experts) >= 0
        at = (rows + row * P.out_width + column).to(tl.int64)
        tl.inline_asm_elementwise(_DISCARD, "=r,l,r", [at, wanted.to(tl.int32)], tl.int32, False, 1)


@triton.jit(do_not_specialize=["tokens", "discards"])
def combine_kernel(
    rows: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    discards: tl.tensor,
    P: tl.constexpr,
    SCALE: tl.constexpr,
    SPLITS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program holds some columns of a few tokens, and adds the `rows` of their choices' SPLITS in one order."""
    PIECES: tl.constexpr = (P.width + COLUMNS - 1) // COLUMNS
    token = tl.program_id(0) // PIECES * TOKENS + tl.arange(0, TOKENS)[:, None]
    first = tl.program_id(0) % PIECES * COLUMNS
    column = first + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    read_ahead(PDL)
    is_here = ()  # type: tuple
    for place in tl.static_range(P.top_k):
        is_here += (expert_of(ids, token * P.top_k + place, token < tokens, P.experts) >= 0,)
    take_turn(PDL)
    for place in tl.static_range(P.top_k * SPLITS):
        at = (token * (P.top_k * SPLITS) + place) * P.out_width + column
        total += widen(tl.load(rows + at, is_here[place // SPLITS] & (column < P.out_width), 0))
    total *= SCALE
    tl.store(out + token * P.width + column, narrow(total, out.dtype.element_ty), (token < tokens) & (column < P.width))
    if PDL and discards:
        _discard(rows, ids, token, first, P, SPLITS, COLUMNS)
