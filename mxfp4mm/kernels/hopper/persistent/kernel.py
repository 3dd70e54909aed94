"""The kernel's entry, which gives each warp its job, and the four writing warps."""

import triton.language as tl

from ...common.base import gl, gluon_jit
from ..common.barriers import await_signals, signal
from ..common.pdl import await_earlier_launches, let_next_launch_start
from ..common.ptx import block_barrier, give_up_registers, hopper, shared_start, take_registers, warp_number
from ..common.scheduler import UNSPECIALISED, Work
from ..common.store import store_narrowed
from .layout import (
    ALL_BYTES,
    C_AT,
    LOADED_AT,
    SLAB_BYTES,
    STAGE_BYTES,
    STAGES,
    SUMMED,
    SUMMED_THREADS,
    WRITTEN,
    WRITTEN_THREADS,
    own_work_tile,
)
from .load import LOADS_ARRIVALS, load_tiles
from .multiply import multiply_tiles


@gluon_jit
def _write_tiles(out: tl.tensor, shared: tl.tensor, work: Work) -> None:
    await_earlier_launches()
    for number in range(gl.program_id(0), work.whole_tiles, gl.num_programs(0)):
        tile = own_work_tile(number, work).tile
        for warpgroup in gl.static_range(2):
            signal(WRITTEN + warpgroup, WRITTEN_THREADS)
        await_signals(SUMMED, SUMMED_THREADS)
        for first in range(0, tile.rows, 16):
            for slab in gl.static_range(2):
                store_narrowed(out, shared + C_AT + slab * SLAB_BYTES, tile, slab, first, 16)


@gluon_jit(do_not_specialize=UNSPECIALISED)
def persistent_kernel(
    a: "hopper.tma.tensor_descriptor",
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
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
    P: tl.constexpr,
) -> None:
    """A CTA holds a work tile at a time, and its warps meet only at barriers.

    Warps 0 to 7 multiply, 8 to 11 write the tile before to C meanwhile, and 12 to 15 load ahead.
    Of `P`, only the mode counts. The sizes are arguments, so one compiled kernel serves all layers and all M.
    """
    let_next_launch_start()
    work = Work(
        m, n, k, width, block_m, row_tiles, column_tiles, whole_tiles, split_tiles, work_tiles, steps, split_steps
    )
    memory = gl.allocate_shared_memory(gl.int64, [ALL_BYTES // 8, 1], hopper.mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        hopper.mbarrier.init(memory.index((stage * STAGE_BYTES + LOADED_AT) // 8), LOADS_ARRIVALS)
    hopper.fence_async_shared()
    block_barrier()
    shared, warp = shared_start(), warp_number()
    if warp < 8:
        take_registers(216)
        multiply_tiles(scales, bias, out, partials, shared, work, P)
    else:
        give_up_registers(40)
        if warp < 12:
            _write_tiles(out, shared, work)
        else:
            load_tiles(codes, scales, shared, work, P.format)
