"""Where a tile's splits are not clustered, each writes fp32 *partials*, and one more launch adds them in a fixed order.

They lie as [slice][split][split tile][rows / 8][column][8 rows]. A *slot* holds one tile's worth.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from ...common.base import gl, gluon_jit
from ...common.compiling import compile_launcher
from ...common.epilogue import store
from ...common.tiles import Tile
from .ptx import ptx, thread_number
from .scheduler import UNSPECIALISED, Work, work_tile_at

_COLUMNS, _AT_ONCE = tl.constexpr(64), tl.constexpr(8)
_WRITE_TWO = tl.constexpr("st.global.v2.b32 [$1], {$2, $3};")


@gluon_jit
def write_partials(
    partials: tl.tensor,
    acc: tl.tuple,
    columns: tl.tuple,
    k_slice: tl.tensor,
    number: tl.tensor,
    tile: Tile,
    work: Work,
    BLOCK_N: tl.constexpr,
) -> None:
    """Those of work tile `number`. `columns` are those of a lane's top and low accumulators."""
    slot = k_slice * (work.work_tiles - work.whole_tiles) + number - work.whole_tiles
    partials += slot.to(gl.int64) * (work.block_m * BLOCK_N) + 2 * (thread_number() & 3)
    for row in gl.static_range(0, 2 * len(acc), 8):
        if row < tile.rows:
            for low in gl.static_range(2):
                first, second = acc[row // 2 + 2 * low], acc[row // 2 + 2 * low + 1]
                at = partials + 8 * columns[low] + row * BLOCK_N
                ptx(_WRITE_TWO, (at, first.to(gl.int32, bitcast=True), second.to(gl.int32, bitcast=True)))


@triton.jit(do_not_specialize=[*UNSPECIALISED, "slots"])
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
    slots: tl.tensor,
) -> None:
    """A program holds 8 rows by 64 columns of a split tile."""
    tl.extra.cuda.gdc_launch_dependents()
    work = Work(
        m, n, k, width, block_m, row_tiles, column_tiles, whole_tiles, split_tiles, work_tiles, steps, split_steps
    )
    tile = work_tile_at(whole_tiles + tl.program_id(0), work, False, block_n).tile
    first_row, first_column = 8 * tl.program_id(1), _COLUMNS * tl.program_id(2)
    partials += first_row * block_n + 8 * first_column + tl.arange(0, 8 * _COLUMNS)
    total = tl.zeros([8 * _COLUMNS], tl.float32)
    tl.extra.cuda.gdc_wait()
    for first in range(tl.program_id(0), slots, _AT_ONCE * split_tiles):
        for i in tl.static_range(_AT_ONCE):
            slot = first + i * split_tiles
            written = (slot < slots) & (first_row < tile.rows)
            total += tl.load(partials + slot.to(tl.int64) * (block_m * block_n), written, 0)
    row, column = first_row + tl.arange(0, 8)[:, None], first_column + tl.arange(0, _COLUMNS)[None, :]
    store(out, tl.trans(tl.reshape(total, (_COLUMNS, 8))), tile, row, column)


def partial_bytes(work: Work, block_n: int, slices: int) -> int:
    return 4 * slices * (work.work_tiles - work.whole_tiles) * work.block_m * block_n


def compile_adding(work: Work, block_n: int, slices: int, dtype: torch.dtype) -> Callable[[int, int], None]:
    """A way to add the partials at one address into the C at another.

    Plans without partials call this too, so that a server's warming leaves nothing to compile for another M.
    """
    grid = work.split_tiles, work.block_m // 8, block_n // _COLUMNS.value
    sizes = (*work, block_n, slices * (work.work_tiles - work.whole_tiles))
    start = compile_launcher(add_partials_kernel, grid, (torch.float32, dtype), sizes, launch_pdl=True)
    return lambda partials, out: start(partials, out, *sizes)
