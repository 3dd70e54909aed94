"""The staged kernel."""

import triton.language as tl

from ...common.base import code_offset, gl, gluon_jit, scale_offset
from ...common.epilogue import load_bias
from ...common.scales import block_of, row_bytes, row_scale_at
from ...common.tiles import Tile, first_weight_row
from ..common.barriers import any_of
from ..common.cluster import in_cluster
from ..common.exchange import add_slices, add_splits
from ..common.partials import write_partials
from ..common.pdl import await_earlier_launches, let_next_launch_start, prefetch
from ..common.ptx import (
    give_up_registers,
    ptx,
    shared_start,
    take_registers,
    thread_number,
    warp_number,
)
from ..common.scheduler import UNSPECIALISED, Work, work_tile_at
from ..common.store import store_sums
from ..common.tma import fetch_map
from ..common.wgmma import biased
from .mainloop import fast_mainloop, general_mainloop
from .rings import Place, Source, copy_token_scales, fill_rings, init_atom_barriers, meet_warps, read_token_scales


@gluon_jit
def _strips(T: tl.constexpr) -> tl.tensor:
    """The tile's first row of this thread's two strips."""
    return (thread_number() & (32 * gl.num_warps() // T.slices - 64)) // 2


@gluon_jit
def _top_column(T: tl.constexpr) -> tl.tensor:
    """The tile's column of this lane's top accumulators. The low ones lie sixteen on."""
    return _strips(T) + (thread_number() >> 2 & 15)


@gluon_jit
def _prefetch_strip(
    codes: tl.tensor,
    scales: tl.tensor,
    tile: Tile,
    strip: tl.tensor,
    first: tl.tensor,
    chunks: tl.tensor,
    work: Work,
    FORMAT: tl.constexpr,
) -> None:
    row, size = first_weight_row(tile) + 16 * strip, gl.minimum(1024 * chunks, 8 * work.k - 1024 * first)
    wanted = (row < work.n) & (chunks > 0)
    prefetch(codes + row * (work.k >> 1) + 1024 * first, size, wanted)
    blocks = (1024 * (first & 1) + size + 2047) >> 11 if FORMAT == "mxfp4" else (size + 1023) >> 10
    scales += row * row_bytes(work.k, FORMAT)
    prefetch(scales + block_of(first, FORMAT) * 256, 256 * blocks, wanted & (strip & 1 == 0))


@gluon_jit
def _dismiss_fourth_warpgroup(T: tl.constexpr) -> None:
    """Triton starts a power of two of warps. Gluon's own barriers count all of them, so those must come first."""
    init_atom_barriers(Place(shared_start(), thread_number(), gl.to_tensor(0)), T)
    if warp_number() >= T.warps:
        give_up_registers(24)
        ptx("exit;", ())
    take_registers(160)


@gluon_jit(do_not_specialize=[*UNSPECIALISED, "early_chunks"])
def staged_kernel(
    a: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    token_scales: tl.tensor,
    partials: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    width: tl.tensor,
    block_m: tl.tensor,
    row_tiles: tl.tensor,
    column_tiles: tl.tensor,
    whole_tiles: tl.tensor,
    split_tiles: tl.tensor,
    work_tiles: tl.tensor,
    steps: tl.tensor,
    split_steps: tl.tensor,
    early_chunks: tl.tensor,
    T: tl.constexpr,
) -> None:
    """A CTA holds a work tile. Its warps form `slices` that split its K again.

    A warp holds 16 rows of B: eight from each of two strips, whose scales lie side by side.
    It copies them through a ring of its own. Lane 4 r + c decodes group c of two of the rows, or repacked word c.
    A's ring serves all warps of a slice. `a` is its atoms, or with repacked codes A's descriptor.
    While the launch before still runs, L2 fetches `early_chunks` of B.
    """
    let_next_launch_start()
    if gl.num_warps() > T.warps:  # Any later, and the kernel would spill.
        _dismiss_fourth_warpgroup(T)
    work = Work(
        m, n, k, width, block_m, row_tiles, column_tiles, whole_tiles, split_tiles, work_tiles, steps, split_steps
    )
    number = gl.program_id(0)
    tile, first_step, own_steps = work_tile_at(number, work, in_cluster(), T.block_n)
    thread, warp = thread_number(), warp_number()
    k_slice = (warp.to(gl.uint32) // (T.block_n // 16)).to(gl.int32) if T.slices > 1 else gl.to_tensor(0)
    place = Place(shared_start(), thread, k_slice)
    if warp < T.block_n // 16:
        _prefetch_strip(
            codes,
            scales,
            tile,
            warp,
            first_step * T.slices,
            gl.minimum(early_chunks, own_steps * T.slices),
            work,
            T.format,
        )

    strips = _strips(T)
    weight_row = first_weight_row(tile) + strips
    column, group, first_chunk = (thread >> 2 & 8) + (thread & 7), thread >> 3 & 3, first_step * T.slices + k_slice
    codes += weight_row * (k >> 1) + code_offset(column, 4 * first_chunk + group, 0)
    own_scales = scales + (weight_row * row_bytes(k, T.format) + scale_offset(column, group, 0))
    groups_left = gl.where(tile.first_column + strips < n, (k >> 5) - 4 * first_chunk - group, 0)
    if T.repacked:
        ptx(fetch_map("staged_kernel"), ())
        half, box = warp % (2 * T.slices), warp // (2 * T.slices)
        row = gl.minimum(box * T.box_rows, gl.maximum((tile.rows + 7 & -8) - T.box_rows, 0))
        place_in_stage = 128 * (half * T.block_m + row)
        own_a = 128 * T.slices * first_step + 64 * half, tile.first_row + row, place_in_stage  # type: tuple
    else:
        own_a = (a + ((tile.first_row.to(gl.uint32) // T.block_m).to(gl.int64) * steps + first_step) * T.a_stage_bytes,)
    is_copier = warp < T.copiers if T.repacked else warp == (number >> 2 & 3)
    filled_steps, atom_steps = gl.cdiv(groups_left, 4 * T.slices), gl.where(is_copier, own_steps, 0)
    source = Source(own_a, codes, codes + 8 * k, own_scales, first_chunk, filled_steps, own_steps, atom_steps)
    if gl.num_warps() == T.warps:
        init_atom_barriers(place, T)
    await_earlier_launches()
    token_scales += tile.first_row
    if T.bits == 8:
        copy_token_scales(token_scales, place, T)
    fill_rings(source, place, T)
    if bias is not None:  # There are no registers to hold it until the end.
        ptx("prefetch.global.L2 [$1];", (bias + gl.minimum(tile.first_column + strips + (thread & 31), width - 1),))
    if T.format == "nvfp4":
        ptx("prefetch.global.L2 [$1];", (row_scale_at(scales, gl.minimum(tile.first_column + strips, n - 1), k),))

    unscaled, units, misfit = fast_mainloop(source, place, T)
    if T.format == "nvfp4":
        at = row_scale_at(scales, gl.minimum(tile.first_column + _top_column(T), n - 17), k)
        units = units[0] * gl.load(at), units[1] * gl.load(at + 16)
    acc = ()  # type: tuple
    for row in gl.static_range(0, T.block_m, 8):
        tokens = read_token_scales(row, place, T) if T.bits == 8 else (1.0, 1.0)
        for i in gl.static_range(4):
            acc += (unscaled[row // 2 + i] * units[i // 2] * tokens[i % 2],)
    if T.format == "nvfp4":
        meet_warps(T)  # The accumulators will overwrite the rings.
    elif any_of(0, 32 * T.warps, misfit):
        acc = general_mainloop(token_scales, source, place, T)
    top = _top_column(T)
    if bias is not None:
        acc = biased(acc, (load_bias(bias, tile, top, k_slice == 0), load_bias(bias, tile, top + 16, k_slice == 0)))
    rows, free, columns = tile, place.shared, (top, top + 16)
    if T.slices > 1:
        acc, rows, free = add_slices(acc, tile, k_slice, free, 32 * T.warps)
    if number < whole_tiles:
        store_sums(out, acc, columns, rows, free, 0, 32 * T.warps)
    elif in_cluster():
        totals, own_rows, still_free = add_splits(acc, rows, free, 32 * T.warps)
        store_sums(out, totals, columns, own_rows, still_free, 0, 32 * T.warps)
    else:
        partials += (rows.first_row - tile.first_row) * T.block_n
        write_partials(partials, acc, columns, number, rows, work, T.block_n)
