"""The small launches around the multiplies: one rounds their rows, and one adds a token's results."""

import triton
import triton.language as tl

from ..common.base import narrow
from ..common.rounding import widen
from ..common.rows import write_rows
from .launch import take_turn
from .tiles import expert_of


@triton.jit(do_not_specialize=["m"])
def rows_kernel(
    a: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    row_scales: tl.tensor,
    m: tl.tensor,
    EXPERTS: tl.constexpr,
    FORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program holds a few rows of `a`. Where those are slots, the `table` or the `ids` say which are in use."""
    take_turn(PDL)
    row = tl.program_id(0) * FORM.rows + tl.arange(0, FORM.rows)
    present = row < (m if table is None else tl.load(table))
    if ids is not None:
        present = expert_of(ids, row, present, EXPERTS) >= 0
    write_rows(a, rows, row_scales, row, present, FORM)


@triton.jit(do_not_specialize=["tokens"])
def combine_kernel(
    rows: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    P: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program holds some columns of a few tokens, and adds their choices' `rows` in one order."""
    take_turn(PDL)
    PIECES: tl.constexpr = (P.width + COLUMNS - 1) // COLUMNS
    token = tl.program_id(0) // PIECES * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(0) % PIECES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for place in tl.static_range(P.top_k):
        choice = token * P.top_k + place
        present = (expert_of(ids, choice, token < tokens, P.experts) >= 0) & (column < P.out_width)
        total += widen(tl.load(rows + choice * P.out_width + column, present, 0))
    tl.store(out + token * P.width + column, narrow(total, out.dtype.element_ty), (token < tokens) & (column < P.width))
