"""The skinny kernel for experts."""

import dataclasses
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ...common.base import axis_index, compile_time, gl, gluon_jit, require_config, row_major_layout
from ...common.problem import as_constants
from ...common.rows import Form
from ...common.scales import row_scale_at
from ...moe.epilogue import finish, load_ending
from ...moe.launch import Start, precompiled, read_ahead
from ...moe.problem import Mixture, Projection
from ...moe.tiles import RUN, RowTile, row_of_a, row_of_b, row_tile
from ..common.decoder import NVFP4_GAIN
from ..common.handover import await_tile, report_columns
from ..common.launch import register_limit, sm_count
from ..common.pdl import await_earlier_launches, let_next_launch_start
from ..common.ptx import block_barrier, claim_shared_memory, in_any_lane, shared_start, thread_number, warp_number
from ..common.wgmma import joined
from .mainloop import fill_ring, skinny_mainloop
from .ring import Ring, Source, blocks_at, own_lane, row_at, scale_places, strips_from

BLOCK_N = tl.constexpr(64)


@dataclasses.dataclass(frozen=True)
class _Sizes(Projection, Ring):
    in_halves: bool  # A gate's rows all come first, so a tile has two strips from each half.
    shared_bytes: int
    height: int  # of the sums
    tall: "_Sizes | None" = None  # for a tile of more rows than that


@compile_time
def _slices_layout(warps: int, height: int) -> Any:
    return row_major_layout([warps, height, BLOCK_N.value], 4, warps, 32, 1)


class _Tensors(NamedTuple):
    a: tl.tensor
    codes: tl.tensor
    scales: tl.tensor
    bias: tl.tensor
    weights: tl.tensor
    out: tl.tensor


class _Routes(NamedTuple):
    ids: tl.tensor  # or else the next two
    table: tl.tensor
    order: tl.tensor
    handed: tl.tensor


@gluon_jit
def _result_indices(D: tl.constexpr) -> tl.tuple:
    """The rows and the columns of a tile that a thread finishes."""
    summed: tl.constexpr = gl.SliceLayout(0, _slices_layout(gl.num_warps(), D.height))
    return axis_index(D.height, 0, 2, summed), axis_index(BLOCK_N, 1, 2, summed)


@gluon_jit
def _copied_row(turn: tl.tensor) -> tl.tensor:
    return (own_lane() >> 3).to(gl.int32) + 4 * turn


@gluon_jit
def _source(tensors: _Tensors, tile: RowTile, choices: tl.tuple, first_column: tl.tensor, D: tl.constexpr) -> Source:
    """A tile that holds only padding reads the one before."""
    a, codes, scales = tensors[:3]
    chunk, column = warp_number(), gl.minimum(first_column, D.n - BLOCK_N)
    first = (tile.expert * (D.n // 32) + (column >> (6 if D.in_halves else 5))).to(gl.uint32) * 32
    if D.in_halves:
        HALF: tl.constexpr = D.width // 2
        strips = strips_from(codes, first, chunk, D.k, 2) + strips_from(codes, first + HALF, chunk, D.k, 2)
        blocks = (blocks_at(scales, first, HALF, chunk, D.k, D.format),)  # type: tuple
        if D.blocks > 2:
            blocks += (blocks_at(scales, first + HALF + 32, 0, chunk, D.k, D.format),)
        places = scale_places(0, 2) + scale_places(32 + HALF % 32, 2)
    else:
        strips, places = strips_from(codes, first, chunk, D.k, 4), scale_places(0, 4)
        blocks = (blocks_at(scales, first, 32, chunk, D.k, D.format),)
    rows, has_rows = (), ()  # type: tuple, tuple
    for turn in gl.static_range(D.rows // 4):
        row = _copied_row(turn)
        rows += (row_at(a, row_of_a(None if D.gate is None else choices[turn], tile, row, D), chunk, D.k, turn),)
        has_rows += (row < tile.rows,)
    return Source(strips, blocks, rows, has_rows, places, chunk, D.k - 128 * chunk)


@gluon_jit
def _add_warps(acc: tl.tuple, D: tl.constexpr) -> tl.tensor:
    """The CTA's total as [row, column], with its columns interleaved."""
    sums = ()  # type: tuple
    for eight in gl.static_range(D.height // 8):
        sums += acc[0][eight] + acc[1][eight] + acc[2][eight] + acc[3][eight]
    slices = joined(sums).reshape(gl.num_warps(), 8, 4, D.height // 8, 2, 4, 2)
    slices = slices.permute(0, 3, 2, 6, 5, 1, 4) if D.in_halves else slices.permute(0, 3, 2, 6, 4, 5, 1)
    slices = slices.reshape(gl.num_warps(), D.height, BLOCK_N)
    block_barrier()  # The sums will overwrite the rings.
    memory = gl.allocate_shared_memory(gl.float32, slices.shape, gl.SwizzledSharedLayout(8, 2, 4, [2, 1, 0]), slices)
    return gl.sum(memory.load(_slices_layout(gl.num_warps(), D.height)), 0)


@gluon_jit
def _choice(order: tl.tensor, number: tl.tensor, row: tl.tensor) -> tl.tensor:
    return number + 0 * row if order is None else gl.load(order + RUN * number + row, volatile=True)


@gluon_jit
def _choices(order: tl.tensor, number: tl.tensor, D: tl.constexpr) -> tl.tuple:
    if D.gate is None:  # The down multiply needs them to write, and the up multiply to read.
        choices = _choice(order, number, _result_indices(D)[0])
    else:
        choices = ()
        for turn in gl.static_range(D.rows // 4):
            choices += (_choice(order, number, _copied_row(turn)),)
    return choices


@gluon_jit
def _ending(tile: RowTile, choices: tl.tuple, first_column: tl.tensor, tensors: _Tensors, D: tl.constexpr) -> tl.tuple:
    """With the sums' unit."""
    row, column = _result_indices(D)
    column += first_column
    ending, unit = load_ending(tensors.bias, tensors.weights, choices, tile, row, column, D), 1.0
    if D.format == "nvfp4":
        at = row_scale_at(tensors.scales, tile.expert.to(gl.int64) * D.n + row_of_b(column, D), D.k)
        unit = gl.load(at, ending.is_real, 0)
    return ending, unit


@gluon_jit
def _multiply(source: Source, number: tl.tensor, routes: _Routes, ring: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """The down multiply's weights are on their way while it waits for its rows. After a sort, the up's go first too."""
    WEIGHTS_FIRST: tl.constexpr = D.gate is None or routes.table is not None
    if WEIGHTS_FIRST:
        fill_ring(source, ring, True, False, D)
    if D.gate is None:
        if routes.table is None:
            await_earlier_launches()
        else:
            await_tile(routes.table, number, routes.handed, D.k)
        let_next_launch_start()
    fill_ring(source, ring, not WEIGHTS_FIRST, True, D)
    return _add_warps(skinny_mainloop(source, ring, D), D)


@gluon_jit
def _finish(out: tl.tensor, total: tl.tensor, ending: tl.tuple, D: tl.constexpr) -> None:
    finish(out, total * (ending[1] * 2.0**NVFP4_GAIN) if D.format == "nvfp4" else total, ending[0], D)


@gluon_jit
def _work_on(item: tl.tensor, tensors: _Tensors, routes: _Routes, D: tl.constexpr) -> tl.tensor:
    """Whether the `item` had rows. What is worked out here holds no registers between items."""
    COLUMN_TILES: tl.constexpr = D.out_width * (2 if D.is_gated else 1) // BLOCK_N
    number, first_column = item // COLUMN_TILES, item % COLUMN_TILES * BLOCK_N
    ring = shared_start() + warp_number() * D.ring_bytes
    ids, table, order, handed = routes
    choices = _choices(order, number, D)  # beside the tile, since a CTA is too brief for two trips to memory
    tile = row_tile(ids, table, number, D.experts)
    if in_any_lane(tile.rows > 0):
        if table is not None and in_any_lane(tile.rows > D.height):
            # This loop leaves no registers for the ending, so that is loaded after it.
            to_read = () if D.gate is None else _choices(order, number, D.tall)
            tall = _multiply(_source(tensors, tile, to_read, first_column, D.tall), number, routes, ring, D.tall)
            to_write = _choices(order, number, D.tall) if D.gate is None else to_read
            _finish(tensors.out, tall, _ending(tile, to_write, first_column, tensors, D.tall), D.tall)
        else:
            ending = _ending(tile, choices, first_column, tensors, D)
            total = _multiply(_source(tensors, tile, choices, first_column, D), number, routes, ring, D)
            _finish(tensors.out, total, ending, D)
        if D.gate is not None and table is not None and number < handed:
            block_barrier()
            report_columns(table, number, BLOCK_N // (2 if D.is_gated else 1), thread_number())
    return tile.rows > 0


@gluon_jit(do_not_specialize=["likely_items", "most_items", "handed"])
def skinny_experts_kernel(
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
    likely_items: tl.tensor,
    most_items: tl.tensor,
    handed: tl.tensor,
    D: tl.constexpr,
) -> None:
    """A CTA holds an *item*: 64 columns of a row tile. Each warp holds them all, for its own chunks.

    A tile of over eight rows has a loop of its own, so that a busy expert's weights are decoded half as often.
    After a sort, one wave of CTAs takes turns at all items past the `likely_items`, since most of those have no rows.
    """
    item = gl.program_id(0)
    tensors, routes = _Tensors(a, codes, scales, bias, weights, out), _Routes(ids, table, order, handed)
    claim_shared_memory(D.shared_bytes)
    if D.gate is None:
        read_ahead(True)
    else:
        await_earlier_launches()
        let_next_launch_start()
    if table is not None:
        while item < most_items:
            goes_on = _work_on(item, tensors, routes, D) & (item >= likely_items)
            item = gl.where(goes_on, item + gl.num_programs(0) - likely_items, most_items)
            block_barrier()  # The rings will overwrite the sums.
        must_wait = gl.program_id(0) == gl.num_programs(0) - 1
    else:
        must_wait = not _work_on(item, tensors, routes, D)
    if must_wait:
        await_earlier_launches()  # Without rows too, the down multiply must not end before the up.


@dataclasses.dataclass(frozen=True, kw_only=True)
class HopperSkinnyExperts:
    """Small CTAs with a short start. Rounded activations are multiplied in bf16."""

    warps: int  # that share K
    ctas: int  # the most that share an SM

    def form(self, projection: Projection) -> Form | None:
        return Form.of(projection.k, projection.bits)

    def launcher(self, mixture: Mixture, projection: Projection, block_m: int, handed: int) -> Start:
        require_config(self, block_m=(block_m in (1, RUN.value), f"1 or {RUN.value}"))
        p = dataclasses.replace(projection, bits=16, fp16=projection.fp16 and projection.bits == 16)
        in_halves, column_tiles = p.is_gated and not p.interleaved, p.columns // BLOCK_N.value
        blocks = 2 + (in_halves and p.width % 64 > 0)
        ring, lean = Ring.of(4, blocks, 4 if block_m == 1 else 8, p.k), Ring.of(4, blocks, RUN.value, p.k, True)
        most_items = mixture.most_tiles(block_m) * column_tiles
        likely_items = most_items if block_m == 1 else int(mixture.experts * mixture.chosen_fraction) * column_tiles
        shared_bytes = ring.bytes_for(self.warps, self.ctas)
        both: dict = vars(p) | {"in_halves": in_halves, "shared_bytes": shared_bytes}
        tall = as_constants(_Sizes(**both, **vars(lean), height=RUN.value))
        sizes = _Sizes(**both, **vars(ring), height=8, tall=tall)
        return precompiled(
            skinny_experts_kernel,
            min(likely_items + self.ctas * sm_count(), most_items),
            (torch.uint8, None, torch.uint8, torch.uint8, *mixture.pointer_types(p, block_m)),
            (likely_items, most_items, handed),
            (as_constants(sizes),),
            shared_bytes=shared_bytes,
            num_warps=self.warps,
            maxnreg=register_limit(self.warps, self.ctas),
        )
