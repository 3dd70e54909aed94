"""The four loading warps. Each fills one stage of the ring: A by TMA, and B by its lanes' copies."""

from typing import NamedTuple

import triton.language as tl

from ...common.base import compile_time, gl, gluon_jit
from ...common.scales import block_of, scale_at
from ...common.tiles import Tile, first_weight_row
from ..common.barriers import await_signals
from ..common.copies import copy
from ..common.pdl import await_earlier_launches
from ..common.ptx import ptx, thread_number, warp_number
from ..common.scheduler import Work
from ..common.tma import copy_box, fetch_map, with_map
from .layout import (
    BOX_ROWS,
    LOADED_AT,
    ROWS_AT,
    SCALES_AT,
    STAGE_BYTES,
    STAGES,
    TALLEST,
    USED,
    USED_THREADS,
    own_work_tile,
)

LOADS_ARRIVALS = tl.constexpr(33)  # each lane's copies, and the announcement of A's bytes


@compile_time
def _copy_rows(boxes: int, box_rows: int) -> str:
    """One lane copies $5 boxes of A from column $3 and row $4 to $1. The barrier $2 counts the bytes."""
    copies = (
        f"""add.s32 row, $4, {box * box_rows};
        setp.gt.s32 wanted, $5, {box};
        @!wanted bra done;
        {copy_box(f"$1 + {box * box_rows * 128}", "$3", "row", "$2")}"""
        for box in range(boxes)
    )
    return f"""{{
        .reg .pred wanted;
        .reg .b32 row, size;
        elect.sync _|wanted, -1;
        @!wanted bra done;
        mul.lo.s32 size, $5, {box_rows * 128};
        mbarrier.arrive.expect_tx.shared.b64 _, [$2], size;
        {"".join(copies)}
        done:
    }}"""


class _Source(NamedTuple):
    """A lane's 16 bytes of B's first step. Lanes 8 i to 8 i + 7 copy strips i and i + 4, and the scales of 32 rows."""

    first_codes: tl.tensor
    last_codes: tl.tensor
    scales: tl.tensor


@gluon_jit
def _source(codes: tl.tensor, scales: tl.tensor, tile: Tile, work: Work, FORMAT: tl.constexpr) -> _Source:
    """A tile that reaches past N reads its first half twice."""
    lane, row = thread_number() & 31, first_weight_row(tile)
    half = gl.where(tile.first_column + 64 < work.n, 64, 0)
    codes += (row + lane // 8 * 16) * (work.k // 2) + lane % 8 * 16
    scales += scale_at(row + (lane // 8 * 32 & (half | 32)), 0, work.k, FORMAT) + lane % 8 * 16
    return _Source(codes, codes + half * (work.k // 2), scales)


@gluon_jit
def _prefetch(source: _Source, step: tl.tensor, work: Work) -> None:
    """Ask L2 for a step of B. Four lanes spread over a strip's four lines."""
    at = 512 * gl.minimum(step, work.k // 64 - 1) + thread_number() % 4 * (128 - 16)
    addresses = source.first_codes + at, source.last_codes + at, source.scales
    ptx("prefetch.global.L2 [$1]; prefetch.global.L2 [$2]; prefetch.global.L2 [$3];", addresses)


@gluon_jit
def _load_step(stage: tl.tensor, source: _Source, step: tl.tensor, tile: Tile, FORMAT: tl.constexpr) -> None:
    lane, boxes = thread_number() & 31, (tile.rows + BOX_ROWS - 1) // BOX_ROWS
    operands = stage + ROWS_AT, stage + LOADED_AT, 64 * step, tile.first_row, boxes
    ptx(with_map("persistent_kernel", _copy_rows(TALLEST // BOX_ROWS, BOX_ROWS)), operands)
    strip = stage + lane // 8 * 512 + lane % 8 * 16
    for at in gl.static_range(0, 512, 128):
        copy(strip + at, source.first_codes + 512 * step + at, True)
        copy(strip + 4 * 512 + at, source.last_codes + 512 * step + at, True)
    copy(stage + SCALES_AT + 16 * lane, source.scales + (block_of(step >> 1, FORMAT) * 256 + (step & 1) * 128), True)
    ptx("cp.async.mbarrier.arrive.noinc.shared.b64 [$1];", (stage + LOADED_AT,))


@gluon_jit
def load_tiles(codes: tl.tensor, scales: tl.tensor, shared: tl.tensor, work: Work, FORMAT: tl.constexpr) -> None:
    ours = warp_number() & (STAGES - 1)
    step = ours
    ptx(fetch_map("persistent_kernel"), ())
    first = own_work_tile(gl.program_id(0), work)
    _prefetch(_source(codes, scales, first.tile, work, FORMAT), first.first_step + step, work)
    await_earlier_launches()
    for number in range(gl.program_id(0), work.work_tiles, gl.num_programs(0)):
        tile, first_step, steps = own_work_tile(number, work)
        source, end = _source(codes, scales, tile, work, FORMAT), first_step + steps
        step += first_step
        while step < end:
            await_signals(USED + ours, USED_THREADS)
            _load_step(shared + ours * STAGE_BYTES, source, step, tile, FORMAT)
            step += STAGES
        step -= end
    await_signals(USED + ours, USED_THREADS)  # No barrier is left half met.
