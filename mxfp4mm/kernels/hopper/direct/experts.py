"""The direct kernel for experts with few choices each."""

import dataclasses
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ...common.base import axis_index, cdiv, compile_time, gl, gluon_jit, require_config, row_major_layout
from ...common.problem import as_constants
from ...common.rows import Form
from ...common.scales import row_scale_at, scale_at
from ...moe.epilogue import finish, load_ending
from ...moe.launch import Start, precompiled
from ...moe.problem import Mixture, Projection
from ...moe.tiles import RowTile, row_of_a, row_of_b, row_tile
from ..common.handover import await_tile, report_columns
from ..common.pdl import await_earlier_launches, let_next_launch_start
from ..common.ptx import block_barrier, thread_number
from .mainloop import (
    Operands,
    direct_mainloop,
    needs_general_decoder,
    own_indices,
    own_place,
    own_scale,
    own_steps,
    register_limit,
)

BLOCK_N = 32


@dataclasses.dataclass(frozen=True)
class _Sizes(Projection):
    registers: int
    unrolled: int  # the most steps that go without a loop
    loops: bool  # whether there may be more row tiles than the grid has
    block_n: int
    block_m: int = 8
    ahead: int = 0


@compile_time
def _slices_layout(sizes: Any, warps: int) -> Any:
    block_m, block_n = sizes.block_m.value, sizes.block_n.value
    return row_major_layout([warps, block_m, block_n], min(max(block_m * block_n // (32 * warps), 2), 4), warps, 32, 1)


class _Tensors(NamedTuple):
    a: tl.tensor
    codes: tl.tensor
    scales: tl.tensor
    out: tl.tensor


@gluon_jit
def _b_rows(first_column: tl.tensor, r: tl.tensor, eighth: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """A lane's rows of the expert's B. Where a gate's rows all come first, the eights take turns between the halves."""
    if not D.is_gated or D.interleaved:
        rows = first_column + 8 * eighth + r
    else:
        rows = (first_column >> 1) + (8 * (eighth >> 1) + (eighth & 1) * (D.width // 2)) + r
    return rows


@gluon_jit
def _add_warps(slices: tl.tensor, layout: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    """The sum of `slices` [warp, row, column], with its columns interleaved."""
    if D.is_gated and not D.interleaved:
        slices = slices.reshape(gl.num_warps(), D.block_m, D.block_n // 16, 2, 8).permute(0, 1, 2, 4, 3)
        slices = slices.reshape(gl.num_warps(), D.block_m, D.block_n)
    swizzle: tl.constexpr = gl.SwizzledSharedLayout(8, 2, min(4, D.block_n // 8), [2, 1, 0])
    return gl.sum(gl.allocate_shared_memory(gl.float32, slices.shape, swizzle, slices).load(layout), 0)


@gluon_jit
def _result_indices(D: tl.constexpr) -> tl.tuple:
    """The rows and the columns of a tile that a thread finishes."""
    summed: tl.constexpr = gl.SliceLayout(0, _slices_layout(D, gl.num_warps()))
    return axis_index(D.block_m, 0, 2, summed), axis_index(D.block_n, 1, 2, summed)


@gluon_jit
def _multiply_tile(
    tensors: _Tensors,
    bias: tl.tensor,
    weights: tl.tensor,
    tile: RowTile,
    choice: tl.tensor,
    first_column: tl.tensor,
    D: tl.constexpr,
) -> None:
    a, codes, scales, out = tensors
    first_of_b = gl.minimum(first_column, D.n - D.block_n).to(gl.uint32)
    first_b_row = tile.expert.to(gl.uint32).to(gl.int64) * D.n
    codes, scales = codes + first_b_row * (D.k // 8), scales + scale_at(first_b_row, 0, D.k, D.format)
    r, quarter = own_place()
    eighth, word = own_indices(D.block_n // 8, 2)
    rows = _b_rows(first_of_b, r, eighth, D)
    words = codes + (quarter // 2 * 64 + quarter % 2 * 2)
    words += (rows >> 4).to(gl.int64) * (2 * D.k) + ((rows & 15) * 4 + word)
    rows = _b_rows(first_of_b, r, own_indices(D.block_n // 8, 1)[0], D)
    scale_bytes = scales + own_scale(0, quarter, D) + scale_at(rows.to(gl.int64), 0, D.k, D.format)
    pairs = a + 8 * quarter + row_of_a(choice, tile, r.to(gl.int32), D) * (D.k // 2) + own_indices(1, 8)[1]
    source, steps = Operands(pairs, (words,), (scale_bytes,)), own_steps(D.k)
    row, column = _result_indices(D)
    ending = load_ending(bias, weights, choice, tile, row, first_column + column, D)
    if D.format == "nvfp4":
        row_scales = gl.load(row_scale_at(scales, row_of_b(first_column + column, D), D.k), ending.is_real, 0)

    slices, large = direct_mainloop(source, (), None, (tile,), steps, D, True)
    if D.format == "mxfp4" and needs_general_decoder(large, D):
        slices = direct_mainloop(source, (), None, (tile,), steps, D, False)[0]
    total = _add_warps(slices[0], _slices_layout(D, gl.num_warps()), D)
    finish(out, total * row_scales if D.format == "nvfp4" else total, ending, D)


@gluon_jit
def _work_on(
    number: tl.tensor,
    first_column: tl.tensor,
    tensors: _Tensors,
    bias: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    handed: tl.tensor,
    D: tl.constexpr,
) -> tl.tensor:
    """Whether row tile `number` had rows."""
    # The choice is loaded beside the tile, and not after it: a CTA is too brief for two trips to memory.
    own_row = _result_indices(D)[0] if D.gate is None else own_place()[0].to(gl.int32)
    choice = number + 0 * own_row if order is None else gl.load(order + 8 * number + own_row, volatile=True)
    tile = row_tile(ids, table, number, D.experts)
    if tile.rows > 0:
        _multiply_tile(tensors, bias, weights, tile, choice, first_column, D)
        if D.gate is not None and table is not None and number < handed:
            block_barrier()
            report_columns(table, number, D.block_n // (2 if D.is_gated else 1), thread_number())
    return tile.rows > 0


@gluon_jit(do_not_specialize=["most_tiles", "handed"])
def direct_experts_kernel(
    a: tl.tensor,
    a_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    most_tiles: tl.tensor,
    handed: tl.tensor,
    D: tl.constexpr,
) -> None:
    """A CTA holds some columns of a row tile, and shares them among its threads as `direct_kernel` does."""
    COLUMN_TILES: tl.constexpr = D.out_width * (2 if D.is_gated else 1) // D.block_n
    HANDED_TO: tl.constexpr = D.gate is None and table is not None
    number, first_column = gl.program_id(0) // COLUMN_TILES, gl.program_id(0) % COLUMN_TILES * D.block_n
    tensors = _Tensors(a, codes, scales, out)
    if HANDED_TO:
        await_tile(table, number, handed, D.k)
    else:
        await_earlier_launches()
    let_next_launch_start()
    if D.loops:
        while number < most_tiles:
            had_rows = _work_on(number, first_column, tensors, bias, weights, ids, table, order, handed, D)
            number = gl.where(had_rows, number + gl.num_programs(0) // COLUMN_TILES, most_tiles)
            if HANDED_TO:
                await_tile(table, number, handed, D.k)
    else:
        _work_on(number, first_column, tensors, bias, weights, ids, table, order, handed, D)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HopperDirectExperts:
    """Small CTAs with the shortest start. Rounded activations are multiplied in bf16."""

    warps: int  # that share K
    ctas: int  # that the registers must let share an SM
    block_n: int = BLOCK_N
    unrolled: int = 24  # the most steps that go without a loop
    loops: bool = False  # Its grid then holds the likely row tiles, and not the most.

    def form(self, projection: Projection) -> Form | None:
        return Form.of(projection.k, projection.bits)

    def launcher(self, mixture: Mixture, projection: Projection, block_m: int, handed: int) -> Start:
        require_config(
            self,
            block_m=(block_m in (1, 8), "1 or 8"),
            loops=(block_m > 1 or not self.loops, "False without a sort"),
        )
        p = dataclasses.replace(projection, bits=16, fp16=projection.fp16 and projection.bits == 16)
        registers, most_tiles = register_limit(self.warps, self.ctas), mixture.most_tiles(block_m)
        sizes = _Sizes(**vars(p), registers=registers, unrolled=self.unrolled, loops=self.loops, block_n=self.block_n)
        tiles = mixture.most_tiles(block_m, mixture.likely_choices) if self.loops else most_tiles
        return precompiled(
            direct_experts_kernel,
            tiles * cdiv(p.columns, self.block_n),
            (torch.int32, None, torch.int32, torch.uint8, *mixture.pointer_types(p, block_m)),
            (most_tiles, handed),
            (as_constants(sizes),),
            num_warps=self.warps,
            maxnreg=registers,
        )
