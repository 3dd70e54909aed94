"""The eight multiplying warps. Each holds one strip of B against all rows of the tile.

Lane 4 r + c decodes byte c of each word in rows r and r + 8 of the strip, or word c of each repacked group.
"""

from typing import NamedTuple

import triton.language as tl

from ...common.base import gl, gluon_jit
from ...common.epilogue import load_bias
from ...common.scales import row_scale_at
from ..common.barriers import await_phase, await_signals, signal
from ..common.chunks import has_large
from ..common.cluster import in_cluster
from ..common.decoder import NVFP4_GAIN, decode_in_order
from ..common.exchange import add_splits
from ..common.partials import write_partials
from ..common.pdl import await_earlier_launches
from ..common.ptx import ptx, read_four_words, read_matrices, read_word, thread_number, warp_number
from ..common.scheduler import Work, WorkTile
from ..common.store import leave_narrowed, store_sums
from ..common.wgmma import biased, finish_mmas, zero_accumulators
from .layout import (
    BLOCK_N,
    C_AT,
    HEIGHT_STEP,
    LOADED_AT,
    MULTIPLIED,
    MULTIPLIED_THREADS,
    ROWS_AT,
    SCALES_AT,
    SHORTEST,
    SLAB_BYTES,
    STAGE_BYTES,
    STAGES,
    SUMMED,
    SUMMED_THREADS,
    TALLEST,
    USED,
    USED_THREADS,
    WRITTEN,
    WRITTEN_THREADS,
    own_work_tile,
)
from .mma import start_group


class _Place(NamedTuple):
    """Where this lane reads in the ring's first stage."""

    shared: tl.tensor
    codes: tl.tensor
    scales: tl.tensor
    c: tl.tensor


@gluon_jit
def _read(turn: tl.tensor, step: tl.tensor, place: _Place, P: tl.constexpr) -> tl.tuple:
    """Wait for a step's words and scales, both as [group][row]. In MXFP4, bit 1 of `step` picks the byte."""
    stage = (turn & (STAGES - 1)) * STAGE_BYTES
    await_phase(place.shared + stage + LOADED_AT, turn.to(gl.uint32) // STAGES)
    words, scales = (), ()  # type: tuple, tuple
    for i in gl.static_range(4):
        if P.format == "nvfp4":
            scales += (read_word((place.scales & -4) + stage + 32 * i) >> 8 * (place.scales & 1),)
        else:
            scales += (ptx("ld.shared.u8 $0, [$1];", (place.scales + stage + (step & 2) + 32 * i,)),)
    if P.repacked:
        own = read_matrices(place.codes + stage)
    for i in gl.static_range(4):
        words += (own[i : i + 1] if P.repacked else read_four_words(place.codes + stage + 128 * i),)
    return words, scales


@gluon_jit
def _decode(words: tl.tuple, scales: tl.tuple, c: tl.tensor, PLAIN: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """One group of two rows, as pairs [word][row]."""
    top = decode_in_order(words[0], c, scales[0], PLAIN, P)
    low = decode_in_order(words[1], c, scales[1], PLAIN, P)
    return top[0], low[0], top[1], low[1], top[2], low[2], top[3], low[3]


@gluon_jit
def _mainloop(work_tile: WorkTile, turn: tl.tensor, place: _Place, HEIGHT: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """The MMAs of one group run while the next is decoded."""
    READS_EARLY: tl.constexpr = HEIGHT > 192  # Shorter tiles are faster if they start all MMAs before they wait.
    acc, following = zero_accumulators(HEIGHT), _read(turn, work_tile.first_step, place, P)
    for step in range(work_tile.steps):
        words, scales = following
        ahead = gl.minimum(step + 1, work_tile.steps - 1)
        is_large = has_large(scales, P)
        rows_at = place.shared + (turn + step & (STAGES - 1)) * STAGE_BYTES + ROWS_AT
        for row in gl.static_range(0, 4, 2):
            weights = _decode(words[row : row + 2], scales[row : row + 2], place.c, True, P)
            if P.format == "mxfp4" and is_large:
                weights = _decode(words[row : row + 2], scales[row : row + 2], place.c, False, P)
            if row == 2 and READS_EARLY:
                following = _read(turn + ahead, work_tile.first_step + ahead, place, P)
            acc = start_group(acc, weights, rows_at, row // 2, P.fp16)
            if row == 0:
                signal(USED + (turn + step - 1 & (STAGES - 1)), USED_THREADS)
        if not READS_EARLY:
            following = _read(turn + ahead, work_tile.first_step + ahead, place, P)
    return finish_mmas(acc)


@gluon_jit
def _scaled(acc: tl.tuple, row_scales: tl.tuple) -> tl.tuple:
    totals = ()  # type: tuple
    for i in gl.static_range(len(acc)):
        totals += (acc[i] * (row_scales[i // 2 % 2] * 2.0**NVFP4_GAIN) if len(row_scales) > 0 else acc[i],)
    return totals


@gluon_jit
def multiply_tiles(
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    shared: tl.tensor,
    work: Work,
    P: tl.constexpr,
) -> None:
    """A clustered work tile is its CTA's last."""
    lane, warp, turn = thread_number() & 31, warp_number() & 7, 0
    scales_at = SCALES_AT + warp // 2 * 128 + lane // 4 * 4 + warp % 2
    place = _Place(shared, shared + warp * 512 + (lane if P.repacked else lane // 4) * 16, shared + scales_at, lane % 4)
    for stage in gl.static_range(STAGES - 1):  # Each turn frees the stage before its own, the first turn too.
        signal(USED + stage, USED_THREADS)
    await_earlier_launches()
    for number in range(gl.program_id(0), work.work_tiles, gl.num_programs(0)):
        work_tile = own_work_tile(number, work)
        tile = work_tile.tile
        biases, row_scales = (), ()  # type: tuple, tuple
        columns = 16 * warp + lane // 4, 16 * warp + lane // 4 + 8
        if bias is not None:
            biases = load_bias(bias, tile, columns[0], True), load_bias(bias, tile, columns[1], True)
        if P.format == "nvfp4":
            at = row_scale_at(scales, gl.minimum(tile.first_column + columns[0], work.n - 9), work.k)
            row_scales = gl.load(at), gl.load(at + 8)
        needed = gl.maximum(tile.rows + HEIGHT_STEP - 1 & -HEIGHT_STEP, SHORTEST)
        # Each height has its own loop, and its own end: if the accumulators met again, ptxas would wait for every MMA.
        for height in gl.static_range(SHORTEST, TALLEST + 1, HEIGHT_STEP):
            if needed == height:
                acc = biased(_scaled(_mainloop(work_tile, turn, place, height, P), row_scales), biases)
                if number + gl.num_programs(0) >= work.work_tiles:  # The loaders must end before a cluster can meet.
                    signal(USED + (turn + work_tile.steps - 1 & (STAGES - 1)), USED_THREADS)
                if number < work.whole_tiles:
                    await_signals(WRITTEN + warp // 4, WRITTEN_THREADS)
                    leave_narrowed(acc, columns, shared + C_AT + warp // 4 * SLAB_BYTES, out.dtype.element_ty)
                    signal(SUMMED, SUMMED_THREADS)
                elif in_cluster():
                    await_signals(MULTIPLIED, MULTIPLIED_THREADS)
                    totals, rows, free = add_splits(acc, tile, shared, MULTIPLIED_THREADS)
                    store_sums(out, totals, columns, rows, free, MULTIPLIED, MULTIPLIED_THREADS)
                else:
                    write_partials(partials, acc, columns, number, tile, work, BLOCK_N)
        turn += work_tile.steps
