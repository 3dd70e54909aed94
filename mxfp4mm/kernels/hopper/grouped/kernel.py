"""The kernel's entry, which gives each warp its job, and the twelve multiplying warps."""

import triton.language as tl

from ...common.base import gl, gluon_jit
from ...common.scales import row_scale_at
from ...moe.epilogue import load_expert_bias
from ..common.barriers import init_barrier, signal
from ..common.chunks import own_scale, row_place
from ..common.decoder import NVFP4_GAIN
from ..common.pdl import await_earlier_launches, let_next_launch_start
from ..common.ptx import (
    block_barrier,
    first_lanes,
    give_up_registers,
    hopper,
    ptx,
    shared_start,
    take_registers,
    thread_number,
    warp_number,
)
from ..common.wgmma import zero_accumulators
from .e4m3 import e4m3_round
from .layout import (
    FREE_AT,
    ITEMS,
    LOADED_AT,
    LOADERS,
    MULTIPLIERS,
    READY_AT,
    RING_AT,
    SCALES_AT,
    SLAB_BYTES,
    USED,
    USED_THREADS,
    WARPGROUPS,
    Item,
    Ring,
    Sizes,
    advance,
    await_item,
    await_stage,
    b_row,
    first_stage,
    first_step,
    free_item,
    free_stage,
    item_at,
    scale_blocks,
    shared_bytes,
    slab_of,
    steps_of,
)
from .load import load_items
from .mainloop import Own, own_codes, own_short_rows, wide_round
from .schedule import schedule_items
from .write import Sums, write_results


@gluon_jit
def _scale_at(own_row: tl.tensor, is_low: tl.tensor, warpgroup: tl.tensor, sizes: Sizes, M: tl.constexpr) -> tl.tensor:
    """Where in a stage this lane's scale lies, in an even step. That is the same for every slab."""
    row = b_row(0, own_row, is_low, sizes, M)
    first, second = scale_blocks(0, sizes, M)
    block = gl.where(row >> 5 == first, 0, (row >> 5) - second + 1)
    return warpgroup * SLAB_BYTES + SCALES_AT + block * 256 + own_scale(M) + row_place(row & 31)


@gluon_jit
def _row_scale(scales: tl.tensor, item: Item, row: tl.tensor, sizes: Sizes) -> tl.tensor:
    at = row_scale_at(scales, (item.expert * sizes.n + row).to(gl.uint32).to(gl.int64), sizes.k)
    return gl.load(at, row < sizes.width, 0)


@gluon_jit
def _join_stream(M: tl.constexpr) -> None:
    """In the down multiply the scheduler waits for each item's rows, and the other warps wait for it."""
    if M.gate is not None:
        await_earlier_launches()
    let_next_launch_start()


@gluon_jit
def _idle_round(ring: Ring, own: Own, shared: tl.tensor, M: tl.constexpr) -> Ring:
    for _ in range(steps_of(own.depth)):
        await_stage(ring)
        free_stage(ring)
        ring = advance(ring, shared, M)
    return ring


@gluon_jit
def _round_by_height(ROWS: tl.constexpr, ring: Ring, own: Own, shared: tl.tensor, M: tl.constexpr) -> tl.tuple:
    """Each height from ROWS up has its own loop, which saves a tenth of a step's instructions."""
    if M.tallest == ROWS or own.rows <= ROWS:
        acc, ring = wide_round(zero_accumulators(ROWS), ring, own, shared, M)
        # Constant zeros would be written inside the loop.
        acc += (ptx("mov.b32 $0, 0;", ()).to(gl.float32, bitcast=True),) * ((M.tallest - ROWS) // 2)
    else:
        acc, ring = _round_by_height(ROWS + 8, ring, own, shared, M)
    return acc, ring


@gluon_jit
def _multiply_items(
    out: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    shared: tl.tensor,
    sizes: Sizes,
    M: tl.constexpr,
) -> None:
    warpgroup, own_row = first_lanes(thread_number() >> 7), (thread_number() & 127) >> 2
    codes_at, short_rows = warpgroup * SLAB_BYTES + own_codes(M), own_short_rows()
    scales_at = _scale_at(own_row, 0, warpgroup, sizes, M), _scale_at(own_row, 1, warpgroup, sizes, M)
    ring, turn, acc = first_stage(shared), 0, zero_accumulators(M.tallest)
    for stage in range(M.stages):
        signal(USED + stage, USED_THREADS)
    item = await_item(turn, sizes, M)
    while item.rows > 0:
        for first in range(item.first_slab, item.end_slab, WARPGROUPS):
            slab = slab_of(item, first, warpgroup, sizes)
            biases, row_scales = (), ()  # type: tuple, tuple
            for is_low in gl.static_range(2):
                row = b_row(slab, own_row, is_low, sizes, M)
                if bias is not None:
                    is_wanted = (row < sizes.width) & (first_step(item, M) == 0)
                    biases += (load_expert_bias(bias, item.expert, row, is_wanted, sizes.width),)
                if M.format == "nvfp4":
                    row_scales += (_row_scale(scales, item, row, sizes),)
            own = Own(scales_at, codes_at, short_rows, item.rows, item.depth, warpgroup)
            units = (gl.to_tensor(0.0),) * 2 if M.e4m3 else ()  # type: tuple
            if 64 * slab >= sizes.n:
                ring = _idle_round(ring, own, shared, M)
                if M.by_height:  # Old sums would hold registers.
                    acc = zero_accumulators(M.tallest)
            elif M.e4m3:
                acc, units, ring = e4m3_round(acc, ring, own, shared, M)
            elif M.by_height:
                acc, ring = _round_by_height(8, ring, own, shared, M)
            else:
                acc, ring = wide_round(acc, ring, own, shared, M)
            if M.format == "nvfp4":
                units = row_scales[0] * 2.0**NVFP4_GAIN, row_scales[1] * 2.0**NVFP4_GAIN
            if slab < sizes.slabs:
                write_results(out, Sums(acc, biases, units), item, slab, shared, warpgroup, sizes, M)
        free_item(item)
        turn += 1
        item = await_item(turn, sizes, M)


@gluon_jit(do_not_specialize=Sizes._fields)
def grouped_kernel(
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
    n: tl.tensor,
    k: tl.tensor,
    width: tl.tensor,
    out_width: tl.tensor,
    top_k: tl.tensor,
    most_tiles: tl.tensor,
    slabs: tl.tensor,
    span: tl.tensor,
    splits: tl.tensor,
    handed: tl.tensor,
    M: tl.constexpr,
) -> None:
    """A CTA holds a row tile against three slabs at a time, and its warps meet only at barriers.

    Warps 0 to 11 multiply and write, 12 to 14 load ahead, and 15 finds the next work.
    The sizes are arguments, so one compiled kernel serves all layers and batches of a mode.
    """
    ALL_BYTES: tl.constexpr = shared_bytes(M.ring_bytes, M.buffers)
    sizes = Sizes(n, k, width, out_width, top_k, most_tiles, slabs, span, splits, handed)
    memory = gl.allocate_shared_memory(gl.int64, [ALL_BYTES // 8, 1], hopper.mbarrier.MBarrierLayout())
    shared, warp = shared_start() + RING_AT, warp_number()
    hopper.mbarrier.init(memory.index((RING_AT + LOADED_AT) // 8), LOADERS)  # Gluon drops memory that only PTX uses.
    thread = thread_number()
    init_barrier(shared + thread * M.stage_bytes + LOADED_AT, LOADERS, (thread > 0) & (thread < M.stages))
    init_barrier(item_at(thread) + READY_AT, 32, thread < ITEMS)
    init_barrier(item_at(thread) + FREE_AT, MULTIPLIERS + LOADERS, thread < ITEMS)
    block_barrier()
    if warp < 4 * WARPGROUPS:
        take_registers(M.registers)
        _join_stream(M)
        _multiply_items(out, scales, bias, shared, sizes, M)
    else:
        give_up_registers(M.other_registers)
        _join_stream(M)
        if warp < 5 * WARPGROUPS:
            load_items(a, codes, scales, shared, warp & 3, sizes, M)
        else:
            schedule_items(a_scales, weights, table, order, sizes, M)
