"""From a tile's fp32 sums to its rows: the bias, then the gate or the routing weight, and only then the narrowing."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.base import narrow
from ..common.rounding import widen
from .gate import activate, apply_gate
from .tiles import RowTile, row_of_b


class Ending(NamedTuple):
    """All that the sums need, so that it can be loaded before them."""

    biases: tl.tensor
    weights: tl.tensor
    offsets: tl.tensor  # in the output; -1 for a sum that has no place there
    is_real: tl.tensor  # or else padding, which becomes zero


@triton.jit
def load_expert_bias(
    bias: tl.tensor, expert: tl.tensor, b_row: tl.tensor, wanted: tl.tensor, width: tl.tensor
) -> tl.tensor:
    return 0.0 if bias is None else widen(tl.load(bias + expert * width + b_row, wanted, 0))


@triton.jit
def load_ending(
    bias: tl.tensor,
    weights: tl.tensor,
    choice: tl.tensor,
    tile: RowTile,
    row: tl.tensor,
    column: tl.tensor,
    P: tl.constexpr,
) -> Ending:
    is_real = column < P.width
    biases = load_expert_bias(bias, tile.expert, row_of_b(column, P), is_real, P.width)
    if P.gate is None:
        out_row, out_column = choice.to(tl.int64) if P.is_batched else choice, column
        factors = 1.0 if weights is None else widen(tl.load(weights + choice))
    else:
        out_row, out_column, factors = tile.first_slot + row, column >> 1 if P.is_gated else column, 1.0
    present = (row < tile.rows) & (out_column < P.out_width)
    return Ending(biases, factors, tl.where(present, out_row * P.out_width + out_column, -1), is_real)


@triton.jit
def _pairs(x: tl.tensor) -> tl.tuple:
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def finish(out: tl.tensor, total: tl.tensor, ending: Ending, P: tl.constexpr) -> None:
    """`total` is [row, column]."""
    total, offsets = tl.where(ending.is_real, total + ending.biases, 0.0), ending.offsets
    if P.gate is None:
        total *= ending.weights
    elif P.is_gated:
        gate, up = _pairs(total)
        total, offsets = apply_gate(gate, up, P.gate), _pairs(offsets)[0]
    else:
        total = activate(total, P.gate)
    tl.store(out + offsets, narrow(total, out.dtype.element_ty), offsets >= 0)
