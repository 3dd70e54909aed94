"""The direct kernel for experts with few choices each."""

import dataclasses

import torch
import triton.language as tl

from ...common.base import axis_index, cdiv, gl, gluon_jit, require_config, row_major_layout, scale_offset
from ...common.problem import as_constants
from ...common.rows import Form
from ...moe.epilogue import finish, load_ending
from ...moe.launch import Start, precompiled
from ...moe.problem import Mixture, Projection
from ...moe.tiles import row_of_a, row_tile
from ..common.handover import await_tile, report_columns
from ..common.pdl import await_earlier_launches, let_next_launch_start, prefetch
from ..common.ptx import block_barrier, thread_number, warp_number
from .mainloop import (
    Operands,
    direct_mainloop,
    needs_general_decoder,
    own_indices,
    own_place,
    own_steps,
    register_limit,
)


@dataclasses.dataclass(frozen=True)
class _Sizes(Projection):
    block_n: int
    registers: int
    unrolled: int  # the most steps that go without a loop
    prefetching: int  # the first CTAs, which ask for their weights before they wait
    block_m: int = 8
    ahead: int = 0


@gluon_jit
def _b_rows(first_column: tl.tensor, r: tl.tensor, eighth: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """A lane's rows of the expert's B. Where a gate's rows all come first, the eights take turns between the halves."""
    if D.gate is None or D.interleaved:
        rows = first_column + 8 * eighth + r
    else:
        rows = (first_column >> 1) + (8 * (eighth >> 1) + (eighth & 1) * (D.width // 2)) + r
    return rows


@gluon_jit
def _add_warps(slices: tl.tensor, layout: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    """The sum of `slices` [warp, row, column], with its columns interleaved."""
    if D.gate is not None and not D.interleaved:
        slices = slices.reshape(gl.num_warps(), D.block_m, D.block_n // 16, 2, 8).permute(0, 1, 2, 4, 3)
        slices = slices.reshape(gl.num_warps(), D.block_m, D.block_n)
    swizzle: tl.constexpr = gl.SwizzledSharedLayout(8, 2, min(4, D.block_n // 8), [2, 1, 0])
    return gl.sum(gl.allocate_shared_memory(gl.float32, slices.shape, swizzle, slices).load(layout), 0)


@gluon_jit
def _prefetch_weights(
    codes: tl.tensor, scales: tl.tensor, chosen: tl.tensor, first_row: tl.tensor, D: tl.constexpr
) -> None:
    """Each of the first warps asks for a strip. The id is only a hint here, since it is read before the wait."""
    expert, warp = gl.load(chosen, volatile=True).to(gl.int64), warp_number()
    row, wanted = expert * D.n + first_row + 16 * warp, (expert >= 0) & (expert < D.experts) & (warp < D.block_n // 16)
    prefetch(codes + row * (D.k // 8), 8 * D.k, wanted)
    prefetch(scales + scale_offset(row & -32, 0, D.k), (D.k + 255) // 256 * 256, wanted)


@gluon_jit(do_not_specialize=["handed"])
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
    handed: tl.tensor,
    D: tl.constexpr,
) -> None:
    """A CTA holds some columns of a row tile, and shares them among its threads as `direct_kernel` does."""
    COLUMNS: tl.constexpr = D.out_width * (1 if D.gate is None else 2)
    number, first_column = (
        gl.program_id(0) // (COLUMNS // D.block_n),
        gl.program_id(0) % (COLUMNS // D.block_n) * D.block_n,
    )
    first_of_b = gl.minimum(first_column, D.n - D.block_n) if D.n < COLUMNS else first_column
    WIDTH: tl.constexpr = min(max(D.block_m * D.block_n // (32 * gl.num_warps()), 2), 4)
    layout: tl.constexpr = row_major_layout([gl.num_warps(), D.block_m, D.block_n], WIDTH, gl.num_warps(), 32, 1)
    summed: tl.constexpr = gl.SliceLayout(0, layout)
    row, column = axis_index(D.block_m, 0, 2, summed), first_column + axis_index(D.block_n, 1, 2, summed)
    r, quarter = own_place()
    if D.prefetching > 0 and gl.program_id(0) < D.prefetching:
        _prefetch_weights(codes, scales, ids + number, first_of_b, D)
    if D.gate is None and table is not None:
        await_tile(table, number, handed, D.k)
    else:
        await_earlier_launches()
    let_next_launch_start()
    # The choice is loaded beside the tile, and not after it: a CTA is too brief for two trips to memory.
    own_row = row if D.gate is None else r.to(gl.int32)
    choice = number + 0 * own_row if order is None else gl.load(order + 8 * number + own_row, volatile=True)
    tile = row_tile(ids, table, number, D.experts)
    if tile.rows == 0:
        return

    first_b_row = tile.expert.to(gl.uint32).to(gl.int64) * D.n
    eighth, word = own_indices(D.block_n // 8, 2)
    rows = _b_rows(first_of_b.to(gl.uint32), r, eighth, D)
    words = codes + first_b_row * (D.k // 8) + (quarter // 2 * 64 + quarter % 2 * 2)
    words += (rows >> 4).to(gl.int64) * (2 * D.k) + ((rows & 15) * 4 + word)
    rows = _b_rows(first_of_b.to(gl.uint32), r, own_indices(D.block_n // 8, 1)[0], D)
    scales += scale_offset(first_b_row, 0, D.k) + scale_offset(0, quarter // 2, D.k)
    pairs = a + 8 * quarter + row_of_a(choice, tile, r.to(gl.int32), D) * (D.k // 2) + own_indices(1, 8)[1]
    source = Operands(pairs, (words,), (scales + scale_offset(rows.to(gl.int64), 0, D.k),))

    ending = load_ending(bias, weights, choice, tile, row, column, D)

    steps = own_steps(D.k)
    slices, large = direct_mainloop(source, (codes,), None, (tile,), steps, D, True)
    if needs_general_decoder(large, D):
        slices = direct_mainloop(source, (codes,), None, (tile,), steps, D, False)[0]
    finish(out, _add_warps(slices[0], layout, D), ending, D)
    if D.gate is not None and table is not None and number < handed:
        block_barrier()
        report_columns(table, number, D.block_n // 2, thread_number())


@dataclasses.dataclass(frozen=True)
class HopperDirectExperts:
    """Small CTAs with the shortest start. Rounded activations are multiplied in bf16."""

    block_n: int  # 16, 32 or 64
    warps: int  # that share K
    ctas: int  # that the registers must let share an SM
    unrolled: int = 8  # the most steps that go without a loop
    prefetch_kib: int = 0  # of its weights that an unsorted down multiply asks for while the up multiply ends

    def form(self, projection: Projection) -> Form | None:
        return Form.of(projection.k, projection.bits)

    def launcher(self, mixture: Mixture, projection: Projection, block_m: int, handed: int) -> Start:
        require_config(self, block_m=(block_m in (1, 8), "1 or 8"))
        in_wide_type = dataclasses.replace(projection, bits=16, fp16=projection.fp16 and projection.bits == 16)
        registers = register_limit(self.warps, self.ctas)
        follows_up = block_m == 1 and projection.gate is None and projection.bits == 16
        prefetching = 2048 * self.prefetch_kib // (self.block_n * projection.k) if follows_up else 0
        sizes = _Sizes(
            **vars(in_wide_type),
            block_n=self.block_n,
            registers=registers,
            unrolled=self.unrolled,
            prefetching=prefetching,
        )
        return precompiled(
            direct_experts_kernel,
            mixture.most_tiles(block_m) * cdiv(projection.columns, self.block_n),
            (torch.int32, None, torch.int32, torch.uint8, *mixture.pointer_types(projection, block_m > 1)),
            (handed,),
            (as_constants(sizes),),
            num_warps=self.warps,
            maxnreg=registers,
        )
