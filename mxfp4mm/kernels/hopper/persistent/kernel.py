"""The kernel's entry, which gives each warp its job, and the four writing warps."""

import triton.language as tl

from ...common.base import axis_index, gl, gluon_jit, row_major_layout
from ...common.epilogue import store
from ..common.barriers import await_signals, signal
from ..common.pdl import await_earlier_launches, let_next_launch_start
from ..common.ptx import READ_FOUR_WORDS, block_barrier, hopper, ptx, shared_start, thread_number, warp_number
from ..common.scheduler import UNSPECIALISED, Work
from .layout import (
    ALL_BYTES,
    BLOCK_N,
    C_AT,
    LOADED_AT,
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
def _read_eight(addresses: tl.tensor, out: tl.tensor) -> tl.tensor:
    """Values for `out`, from the shared memory at a thread's first address."""
    constraints: tl.constexpr = "=r,=r,=r,=r,r,r,r,r,r,r,r,r"
    return gl.inline_asm_elementwise(READ_FOUR_WORDS, constraints, [addresses], out.dtype.element_ty, False, 8)


@gluon_jit
def _write_tiles(out: tl.tensor, shared: tl.tensor, work: Work) -> None:
    """Sixteen threads hold a row of the tile, eight columns each."""
    layout: tl.constexpr = row_major_layout([32, BLOCK_N], 8, gl.num_warps())
    column, own = axis_index(BLOCK_N, 1, 2, layout), gl.zeros([32, BLOCK_N], gl.int32, layout)
    row, piece = thread_number() >> 4 & 7, thread_number() & 15
    at = own + (shared + C_AT + row * 256 + (piece ^ row) * 16)
    await_earlier_launches()
    for number in range(gl.program_id(0), work.whole_tiles, gl.num_programs(0)):
        tile = own_work_tile(number, work).tile
        for warpgroup in gl.static_range(2):
            signal(WRITTEN + warpgroup, WRITTEN_THREADS)
        await_signals(SUMMED, SUMMED_THREADS)
        for first in range(0, tile.rows, 16):
            top, low = _read_eight(at + 256 * first, out), _read_eight(at + 256 * (first + 8), out)
            store(out, top, tile, own + (first + row), column)
            store(out, low, tile, own + (first + 8 + row), column)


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
        ptx("setmaxnreg.inc.sync.aligned.u32 216;", ())
        multiply_tiles(scales, bias, out, partials, shared, work, P)
    else:
        ptx("setmaxnreg.dec.sync.aligned.u32 40;", ())
        if warp < 12:
            _write_tiles(out, shared, work)
        else:
            load_tiles(codes, scales, shared, work, P.format)
