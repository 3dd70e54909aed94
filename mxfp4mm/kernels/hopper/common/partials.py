"""Where a tile's splits are not clustered, each writes fp32 *partials*, and one more launch adds them in a fixed order.

They lie as [split][split tile][rows / 8][column][8 rows]. A *slot* holds one tile's worth.
"""

from collections.abc import Callable

import torch
import triton.language as tl

from ...common.base import cdiv, compile_time, gl, gluon_jit
from ...common.compiling import compile_launcher
from ...common.tiles import Tile
from .pdl import await_with_address, let_next_launch_start
from .ptx import ptx, store_pair, thread_number, to_pair
from .scheduler import UNSPECIALISED, Work, work_tile_at

_COLUMNS = tl.constexpr(64)
_WRITE_TWO = tl.constexpr("st.global.v2.b32 [$1], {$2, $3};")


@gluon_jit
def write_partials(
    partials: tl.tensor,
    acc: tl.tuple,
    columns: tl.tuple,
    number: tl.tensor,
    tile: Tile,
    work: Work,
    BLOCK_N: tl.constexpr,
) -> None:
    """Those of work tile `number`. `columns` are those of a lane's top and low accumulators."""
    partials += (number - work.whole_tiles).to(gl.int64) * (work.block_m * BLOCK_N) + 2 * (thread_number() & 3)
    for row in gl.static_range(0, 2 * len(acc), 8):
        if row < tile.rows:
            for low in gl.static_range(2):
                first, second = acc[row // 2 + 2 * low], acc[row // 2 + 2 * low + 1]
                at = partials + 8 * columns[low] + row * BLOCK_N
                ptx(_WRITE_TWO, (at, first.to(gl.int32, bitcast=True), second.to(gl.int32, bitcast=True)))


@compile_time
def _adding_text(at_once: int) -> str:
    """Sum $6 runs of four values, which lie $5 bytes apart from $4 on. LLVM would multiply for each address."""
    values = [[f"x{4 * part + i}" for i in range(4)] for part in range(at_once)]
    loads = (
        f"""setp.gt.s32 wanted, left, {part}; {"".join(f"mov.b32 {x}, 0;" for x in run)}
        @wanted ld.relaxed.cta.global.v4.f32 {{{", ".join(run)}}}, [at]; add.s64 at, at, $5;"""
        for part, run in enumerate(values)
    )
    return f"""{{
        .reg .pred wanted; .reg .b64 at; .reg .b32 left; .reg .f32 x<{4 * at_once}>;
        mov.b64 at, $4; mov.b32 left, $6; mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;
        again: {"".join(loads)}
        {"".join(f"add.f32 ${i}, ${i}, {x};" for run in values for i, x in enumerate(run))}
        sub.s32 left, left, {at_once}; setp.gt.s32 wanted, left, 0; @wanted bra again;
    }}"""


@gluon_jit(do_not_specialize=[*UNSPECIALISED, "parts"])
def add_partials_kernel(
    partials: tl.tensor,
    out: tl.tensor,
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
    block_n: tl.tensor,
    parts: tl.tensor,
) -> None:
    """A CTA holds 8 rows by 64 columns of a split tile, and a thread four rows of a column, from all its `parts`."""
    let_next_launch_start()
    work = Work(
        m, n, k, width, block_m, row_tiles, column_tiles, whole_tiles, split_tiles, work_tiles, steps, split_steps
    )
    tile = work_tile_at(whole_tiles + gl.program_id(0), work, False, block_n).tile
    thread, first_row, slot_size = thread_number(), 8 * gl.program_id(1), (block_m * block_n).to(gl.int64)
    row, column = first_row + 4 * (thread & 1), _COLUMNS * gl.program_id(2) + (thread >> 1)
    partials += gl.program_id(0) * slot_size + (first_row * block_n + 8 * column + (row & 7))
    out += (tile.first_row + row).to(gl.int64) * width + (tile.first_column + column)
    rows = gl.where(tile.first_column + column < width, tile.rows - row, 0)
    runs = partials.to(gl.int64), 4 * split_tiles * slot_size, gl.where(rows > 0, parts, 0)
    await_with_address(out.to(gl.int64) | runs[0] | runs[1] | runs[2])
    totals = gl.inline_asm_elementwise(_adding_text(8), "=&f," * 4 + "l,l,r", runs, (gl.float32,) * 4, False, 1)
    for i in gl.static_range(4):
        store_pair(out + i * width, to_pair(totals[i], totals[i], out.dtype.element_ty), i < rows, "low")


def partial_bytes(work: Work, block_n: int) -> int:
    return 4 * (work.work_tiles - work.whole_tiles) * work.block_m * block_n


def compile_adding(work: Work, block_n: int, dtype: torch.dtype) -> Callable[[int, int], None]:
    """A way to add the partials at one address into the C at another.

    Plans without partials call this too, so that a server's warming leaves nothing to compile for another M.
    """
    grid = work.split_tiles, work.block_m // 8, block_n // _COLUMNS.value
    sizes = (*work, block_n, cdiv(work.steps, work.split_steps))
    # Without a limit, ptxas saves registers by waiting for half of the loads before it starts the others.
    start = compile_launcher(add_partials_kernel, grid, (torch.float32, dtype), sizes, maxnreg=64, launch_pdl=True)
    return lambda partials, out: start(partials, out, *sizes)
