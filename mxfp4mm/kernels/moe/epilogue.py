"""From a tile's fp32 sums to its rows: the bias, then the gate or the routing weight, and only then the narrowing."""

import triton
import triton.language as tl

from ..common.base import narrow
from ..common.rounding import widen
from .gate import activate, apply_gate
from .tiles import RowTile, row_of_b


@triton.jit
def load_expert_bias(
    bias: tl.tensor, expert: tl.tensor, b_row: tl.tensor, wanted: tl.tensor, width: tl.tensor
) -> tl.tensor:
    return 0.0 if bias is None else widen(tl.load(bias + expert * width + b_row, wanted, 0))


@triton.jit
def load_routing_weight(weights: tl.tensor, choice: tl.tensor) -> tl.tensor:
    return 1.0 if weights is None else widen(tl.load(weights + choice))


@triton.jit
def _pairs(x: tl.tensor) -> tl.tuple:
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def finish(
    out: tl.tensor,
    total: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    choice: tl.tensor,
    tile: RowTile,
    row: tl.tensor,
    column: tl.tensor,
    P: tl.constexpr,
) -> None:
    """`total` is [row, column]. Columns of padding become zeros."""
    is_real = column < P.width
    total = tl.where(is_real, total + load_expert_bias(bias, tile.expert, row_of_b(column, P), is_real, P.width), 0.0)
    out_row = tile.first_slot + row
    if P.gate is None:
        out_row = choice.to(tl.int64) if P.is_batched else choice
        if weights is not None:
            total *= widen(tl.load(weights + choice))
    elif P.is_gated:
        gate, up = _pairs(total)
        total, column = apply_gate(gate, up, P.gate), _pairs(column)[0] >> 1
    else:
        total = activate(total, P.gate)
    present = (row < tile.rows) & (column < P.out_width)
    tl.store(out + out_row * P.out_width + column, narrow(total, out.dtype.element_ty), present)
