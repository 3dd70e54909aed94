"""The layer in separate stages, so that an adapter can add to each multiply's results.

Both multiplies work as the down multiply does: they read a row for each slot, and write one for each choice.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from ..common.base import cdiv, narrow
from ..common.problem import as_constants
from ..common.rounding import widen
from ..common.rows import Form, write_rows
from .gate import activate, apply_gate
from .launch import launcher, take_turn
from .launches import Routes, combining, programs_per_tile, sorting
from .plan import Config, MultiplyConfig, Run
from .problem import Batch, Mixture, Projection, Weights
from .scratch import Scratch
from .tiles import BLOCK, DOWN_COUNTER, choice_of, row_of_b, row_tile


@triton.jit(do_not_specialize=["choices_per_row", "turns"])
def gather_kernel(
    a: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    row_scales: tl.tensor,
    choices_per_row: tl.tensor,
    turns: tl.tensor,
    EXPERTS: tl.constexpr,
    FORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`turns` programs share a row tile, and copy its choices' rows of `a` to their slots."""
    take_turn(PDL)
    if table is not None and tl.program_id(0) == 0:
        tl.store(table + DOWN_COUNTER, 0)
    tile, first = row_tile(ids, table, tl.program_id(0) // turns, EXPERTS), tl.program_id(0) % turns * FORM.rows
    while first < tile.rows:
        row = first + tl.arange(0, FORM.rows)
        source = choice_of(order, tile, row) // choices_per_row
        write_rows(a, rows, row_scales, tile.first_slot + row, row < tile.rows, FORM, source)
        first += turns * FORM.rows


@triton.jit
def gate_kernel(sums: tl.tensor, gated: tl.tensor, P: tl.constexpr, PDL: tl.constexpr) -> None:
    """A program holds some columns of a choice."""
    take_turn(PDL)
    PIECES: tl.constexpr = (P.out_width + BLOCK - 1) // BLOCK
    choice, column = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES * BLOCK + tl.arange(0, BLOCK)
    sums, is_real = sums + choice.to(tl.int64) * P.n, column < (P.width // 2 if P.is_gated else P.width)
    if P.is_gated:
        gate = widen(tl.load(sums + row_of_b(2 * column, P), is_real, 0))
        values = apply_gate(gate, widen(tl.load(sums + row_of_b(2 * column + 1, P), is_real, 0)), P.gate)
    else:
        values = activate(widen(tl.load(sums + column, is_real, 0)), P.gate)
    values = narrow(tl.where(is_real, values, 0.0), gated.dtype.element_ty)
    tl.store(gated + choice.to(tl.int64) * P.out_width + column, values, column < P.out_width)


def _multiplying(mixture: Mixture, config: Config, multiply: MultiplyConfig, p: Projection) -> Callable[..., Tensor]:
    form = multiply.form(p) or Form.copy(p.k)
    turns = programs_per_tile(mixture, config.block_m, form.rows)
    programs, constants = mixture.most_tiles(config.block_m) * turns, (mixture.experts, as_constants(form))
    types = (mixture.dtype, *mixture.route_types(config.block_m), *form.types(mixture.dtype), 0)
    gather = launcher(gather_kernel, programs, types, (turns,), constants, config.pdl, 8)
    start = multiply.launcher(mixture, p, config.block_m, 0)

    def run(scratch: Scratch, a: Tensor, of: Weights, weights: Tensor | None, routes: Routes) -> Tensor:
        rows = scratch.rows(mixture.choices, form, mixture.dtype)
        gather(a, *routes, *rows, mixture.choices // len(a))
        results = scratch.new(mixture.dtype, mixture.tokens, mixture.top_k, p.out_width)
        start(*rows, *of, weights, *routes, results)
        return results

    return run


def build_stages(mixture: Mixture, config: Config) -> Run:
    sort_choices, combine = sorting(mixture, None, config.block_m, config.pdl), combining(mixture, config.pdl)
    multiply_up = _multiplying(mixture, config, config.up, mixture.up)
    multiply_down = _multiplying(mixture, config, config.down, mixture.down)
    gating = mixture._replace(is_adapted=False).up
    programs = mixture.choices * cdiv(gating.out_width, BLOCK.value)
    gate = launcher(gate_kernel, programs, (mixture.dtype,) * 2, (), (as_constants(gating),), config.pdl, 4)

    def run(batch: Batch, up: Weights, down: Weights, out: Tensor, scratch: Scratch) -> None:
        routes = sort_choices(scratch, batch)[1]
        sums = multiply_up(scratch, batch.x, up, None, routes)
        if batch.adapter:
            batch.adapter.after_up(sums[..., : gating.width])
        gated = scratch.new(mixture.dtype, mixture.choices, gating.out_width)
        gate(sums, gated)
        results = multiply_down(scratch, gated, down, batch.weights, routes)
        if batch.adapter:
            batch.adapter.after_down(results[..., : mixture.hidden], gated[:, : mixture.inner])
        combine(results, batch.ids, out)

    return run
