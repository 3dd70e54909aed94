"""The skinny kernel for experts."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import torch
import triton.language as tl

from ...common.base import gl, gluon_jit, require_config
from ...common.problem import as_constants
from ...common.rows import Form
from ...moe.launch import Start, precompiled, read_ahead
from ...moe.problem import Mixture, Projection
from ...moe.tiles import RUN, RowTile, row_of_a, row_tile
from ..common.handover import await_tile, report_columns
from ..common.launch import register_limit, sm_count
from ..common.pdl import await_earlier_launches, let_next_launch_start
from ..common.ptx import block_barrier, claim_shared_memory, in_any_lane, shared_start, thread_number, warp_number
from .mainloop import fill_ring, skinny_mainloop
from .ring import Ring, Source, blocks_at, own_lane, row_at, scale_places, strips_from
from .write import leave_sums, load_ending, write_results


@dataclasses.dataclass(frozen=True)
class _Sizes(Projection, Ring):
    shared_bytes: int
    tall: "_Sizes | None" = None  # for a tile of more `rows`

    @property
    def block_n(self) -> int:
        return 16 * self.strips


class Tensors(NamedTuple):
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
def _copied_row(turn: tl.tensor) -> tl.tensor:
    return (own_lane() >> 3).to(gl.int32) + 4 * turn


@gluon_jit
def tile_source(
    tensors: Tensors,
    tile: RowTile,
    choices: tl.tuple,
    first_column: tl.tensor,
    chunk: tl.tensor,
    warps: tl.tensor,
    D: tl.constexpr,
) -> Source:
    """A tile that holds only padding reads the one before."""
    a, codes, scales = tensors[:3]
    column = gl.minimum(first_column, D.n - D.block_n)
    if D.in_halves:
        HALF: tl.constexpr = D.width // 2
        EACH: tl.constexpr = D.strips // 2  # from each half
        first = (tile.expert.to(gl.uint32) * (D.n // (16 * EACH)) + column.to(gl.uint32) // (32 * EACH)) * (16 * EACH)
        strips = strips_from(codes, first, chunk, D.k, EACH) + strips_from(codes, first + HALF, chunk, D.k, EACH)
        blocks = (blocks_at(scales, first, HALF, chunk, D.k, D.format),)  # type: tuple
        if D.blocks > 2:
            blocks += (blocks_at(scales, first + HALF + 32, 0, chunk, D.k, D.format),)
        place = column >> 1 & 16 if EACH == 1 else 0
        places = scale_places(place, EACH) + scale_places(place + 32 + HALF % 32, EACH)
    else:
        first = (tile.expert * (D.n // 32) + (column >> 5)).to(gl.uint32) * 32
        strips, places = strips_from(codes, first, chunk, D.k, D.strips), scale_places(0, D.strips)
        blocks = (blocks_at(scales, first, 32, chunk, D.k, D.format),)
    rows, has_rows = (), ()  # type: tuple, tuple
    for turn in gl.static_range(D.rows // 4):
        row = _copied_row(turn)
        rows += (row_at(a, row_of_a(None if D.gate is None else choices[turn], tile, row, D), chunk, D.k, turn),)
        has_rows += (row < tile.rows,)
    return Source(strips, blocks, rows, has_rows, places, chunk, D.k - 128 * chunk, gl.to_tensor(warps))


@gluon_jit
def _choice(order: tl.tensor, number: tl.tensor, row: tl.tensor) -> tl.tensor:
    return number if order is None else gl.load(order + RUN * number + row, volatile=True)


@gluon_jit
def _copied_choices(order: tl.tensor, number: tl.tensor, D: tl.constexpr) -> tl.tuple:
    """The up multiply needs them to find its rows."""
    choices = ()  # type: tuple
    for turn in gl.static_range(0 if D.gate is None else D.rows // 4):
        choices += (_choice(order, number, _copied_row(turn)),)
    return choices


@gluon_jit
def _multiply(
    tensors: Tensors,
    routes: _Routes,
    tile: RowTile,
    number: tl.tensor,
    choices: tl.tuple,
    first_column: tl.tensor,
    D: tl.constexpr,
) -> None:
    """The down multiply's weights are on their way while it waits for its rows. After a sort, the up's go first too."""
    WEIGHTS_FIRST: tl.constexpr = D.gate is None or routes.table is not None
    warp = warp_number()
    ring = shared_start() + warp * D.ring_bytes
    source = tile_source(tensors, tile, choices, first_column, warp, gl.num_warps(), D)
    if WEIGHTS_FIRST:
        fill_ring(source, ring, True, False, D)
    if D.gate is None:
        if routes.table is None:
            await_earlier_launches()
        else:
            await_tile(routes.table, number, routes.handed, D.k)
        let_next_launch_start()
    fill_ring(source, ring, not WEIGHTS_FIRST, True, D)
    leave_sums(skinny_mainloop(source, ring, D), ring, D)


@gluon_jit
def _work_on(item: tl.tensor, tensors: Tensors, routes: _Routes, D: tl.constexpr) -> tl.tensor:
    """Whether the `item` had rows. What is worked out here holds no registers between items."""
    COLUMN_TILES: tl.constexpr = D.columns // D.block_n
    number = (item.to(gl.uint32) // COLUMN_TILES).to(gl.int32)
    first_column = (item - number * COLUMN_TILES) * D.block_n
    ids, table, order, handed = routes
    # These go beside the tile, since a CTA is too brief for two trips to memory.
    choices = _copied_choices(order, number, D)
    own_choice = _choice(order, number, thread_number() & RUN - 1) if D.gate is None else number
    tile = row_tile(ids, table, number, D.experts)
    if in_any_lane(tile.rows > 0):
        ending = load_ending(tensors, tile, own_choice, first_column, D)
        if table is not None and in_any_lane(tile.rows > D.rows):
            _multiply(tensors, routes, tile, number, _copied_choices(order, number, D.tall), first_column, D.tall)
        else:
            _multiply(tensors, routes, tile, number, choices, first_column, D)
        write_results(tensors.out, tile, ending, first_column, D)
        if table is not None:
            block_barrier()  # All results are written, and the next item may overwrite the sums.
            if D.gate is not None and number < handed:
                report_columns(table, number, D.block_n >> D.is_gated, thread_number())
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
    """A CTA holds an *item*: some columns of a row tile. Each warp holds them all, for its own chunks.

    A tile of over eight rows has a loop of its own, so that a busy expert's weights are decoded half as often.
    After a sort, one wave of CTAs takes turns at all items past the `likely_items`, since most of those have no rows.
    """
    item = gl.program_id(0)
    tensors, routes = Tensors(a, codes, scales, bias, weights, out), _Routes(ids, table, order, handed)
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
        must_wait = gl.program_id(0) == gl.num_programs(0) - 1
    else:
        must_wait = not _work_on(item, tensors, routes, D)
    if must_wait:
        await_earlier_launches()  # Without rows too, the down multiply must not end before the up.


def widths_for(projection: Projection) -> tuple[int, ...]:
    """Those of a tile. A narrow one's strips must each lie in one block of scales."""
    return (64,) if projection.in_halves and projection.width % 64 else (64, 32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HopperSkinnyExperts:
    """Small CTAs with a short start. Rounded activations are multiplied in bf16."""

    warps: int  # that share K
    ctas: int  # the most that share an SM
    block_n: int = 64
    splits: ClassVar[int] = 1
    combines: ClassVar[bool] = False

    def form(self, projection: Projection) -> Form | None:
        return Form.of(projection.k, projection.bits)

    def sizes(self, projection: Projection, block_m: int) -> _Sizes:
        require_config(self, block_n=(self.block_n in widths_for(projection), f"one of {widths_for(projection)}"))
        p = dataclasses.replace(projection, bits=16, fp16=projection.fp16 and projection.bits == 16)
        strips, blocks = self.block_n // 16, 2 + (p.width % 64 > 0) if p.in_halves else self.block_n // 32
        ring = Ring.of(strips, blocks, 4 if block_m == 1 else 8, p.k)
        lean = Ring.of(strips, blocks, RUN.value, p.k, is_lean=True)
        shared_bytes = ring.bytes_for(self.warps, self.ctas)
        tall = as_constants(_Sizes(**vars(p), **vars(lean), shared_bytes=shared_bytes))
        return _Sizes(**vars(p), **vars(ring), shared_bytes=shared_bytes, tall=tall)

    def compiled(
        self, kernel: Any, programs: int, mixture: Mixture, sizes: _Sizes, block_m: int, counts: tuple, constants: tuple
    ) -> Start:
        types = (torch.uint8, None, torch.uint8, torch.uint8, *mixture.pointer_types(sizes, block_m))
        options: dict = {"num_warps": self.warps, "maxnreg": register_limit(self.warps, self.ctas)}
        return precompiled(kernel, programs, types, counts, constants, shared_bytes=sizes.shared_bytes, **options)

    def launcher(self, mixture: Mixture, projection: Projection, block_m: int, handed: int) -> Start:
        require_config(
            self,
            block_m=(block_m in (1, RUN.value), f"1 or {RUN.value}"),
            handed=(projection.bits == 16 or not handed, "0, with rounded activations"),
        )
        sizes, column_tiles = self.sizes(projection, block_m), projection.columns // self.block_n
        most_items = mixture.most_tiles(block_m) * column_tiles
        likely_items = most_items if block_m == 1 else int(mixture.experts * mixture.chosen_fraction) * column_tiles
        programs = min(likely_items + self.ctas * sm_count(), most_items)
        counts, constants = (likely_items, most_items, handed), (as_constants(sizes),)
        return self.compiled(skinny_experts_kernel, programs, mixture, sizes, block_m, counts, constants)
