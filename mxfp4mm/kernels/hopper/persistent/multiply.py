"""The eight multiplying warps. Each holds one strip of B against all rows of the tile.

Lane 4 r + c reads rows r and r + 8 of the strip whole, and decodes byte c of each word.
"""

import triton.language as tl

from ...base import gl, gluon_jit
from ...epilogue import load_bias
from ...tiles import Tile
from ..common.barriers import await_phase, await_signals, signal
from ..common.decoder import LARGEST_PLAIN_SCALE, decode_in_order, wide_type
from ..common.overlap import await_earlier_launches
from ..common.ptx import WARP_ANY, ptx, read_four_words, thread_number, to_pair, warp_number
from ..common.shares import Work
from ..common.sums import finish_mmas, zero_sums
from .layout import (
    LOADED_AT,
    ROWS_AT,
    SCALES_AT,
    STAGE_BYTES,
    STAGES,
    SUMMED,
    SUMMED_THREADS,
    SUMS_AT,
    TALLEST,
    USED,
    USED_THREADS,
    WRITTEN,
    WRITTEN_THREADS,
    own_share,
)
from .mma import start_step
from .partials import write_partials


@gluon_jit
def _decode(words: tl.tuple, scales: tl.tuple, c: tl.tensor, PLAIN: tl.constexpr, FP16: tl.constexpr) -> tl.tuple:
    """Both come as [group][row]. The pairs go as [group][word][row]."""
    pairs = ()  # type: tuple
    for group in gl.static_range(0, 4, 2):
        top = decode_in_order(words[group], c, scales[group], PLAIN, wide_type(16, FP16))
        low = decode_in_order(words[group + 1], c, scales[group + 1], PLAIN, wide_type(16, FP16))
        for word in gl.static_range(4):
            pairs += (top[word], low[word])
    return pairs


@gluon_jit
def _step(
    sums: tl.tuple, turn: tl.tensor, step: tl.tensor, tile: Tile, shared: tl.tensor, own: tl.tuple, FP16: tl.constexpr
) -> tl.tuple:
    """`own` is this lane's place in a stage. Bit 1 of `step` picks its bytes from the words of scales."""
    codes_at, scales_at, c = own
    stage = shared + (turn & (STAGES - 1)) * STAGE_BYTES
    await_phase(stage + LOADED_AT, turn.to(gl.uint32) // STAGES)
    words, scales = (), ()  # type: tuple, tuple
    for i in gl.static_range(4):
        scales += (ptx("ld.shared.u8 $0, [$1];", (stage + scales_at + (step & 2) + 32 * i,)),)
    for i in gl.static_range(4):
        words += (read_four_words(stage + codes_at + 128 * i),)
    largest = gl.maximum(gl.maximum(scales[0], scales[1]), gl.maximum(scales[2], scales[3]))
    weights = _decode(words, scales, c, True, FP16)
    if ptx(WARP_ANY, ((largest > LARGEST_PLAIN_SCALE).to(gl.int32),)) != 0:
        weights = _decode(words, scales, c, False, FP16)
    return start_step(sums, weights, stage + ROWS_AT, tile.rows, USED + (turn - 1 & (STAGES - 1)), FP16)


@gluon_jit
def _hand_over(sums: tl.tuple, biases: tl.tuple, tile: Tile, shared: tl.tensor, FP16: tl.constexpr) -> None:
    """Narrow the sums, and leave them for the writers the right way round."""
    lane, warp = thread_number() & 31, warp_number()
    await_signals(WRITTEN + warp // 4, WRITTEN_THREADS)
    at = shared + SUMS_AT + (lane // 16 * 8 + lane % 8) * 256 + ((2 * warp + lane // 8 % 2) ^ lane % 8) * 16
    for row in gl.static_range(0, TALLEST, 16):
        if row < tile.rows:
            operands = (at + 256 * row,)  # type: tuple
            for i in gl.static_range(4):
                first, second = sums[row // 2 + 2 * i], sums[row // 2 + 2 * i + 1]
                if len(biases) > 0:
                    first, second = first + biases[i % 2], second + biases[i % 2]
                operands += (to_pair(first, second, wide_type(16, FP16)),)
            ptx("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$1], {$2, $3, $4, $5};", operands)
    signal(SUMMED, SUMMED_THREADS)


@gluon_jit
def multiply_tiles(bias: tl.tensor, partials: tl.tensor, shared: tl.tensor, work: Work, FP16: tl.constexpr) -> None:
    lane, warp, turn = thread_number() & 31, warp_number(), 0
    own = warp * 512 + lane // 4 * 16, SCALES_AT + warp // 2 * 128 + lane // 4 * 4 + warp % 2, lane % 4
    for stage in gl.static_range(STAGES - 1):  # Each turn frees the stage before its own, the first turn too.
        signal(USED + stage, USED_THREADS)
    await_earlier_launches()
    for number in range(gl.program_id(0), work.shares, gl.num_programs(0)):
        tile, first_step, steps = own_share(number, work)
        sums, biases = zero_sums(TALLEST), ()  # type: tuple, tuple
        for row in gl.static_range(0, 0 if bias is None else 16, 8):
            biases += (load_bias(bias, tile, 16 * warp + row + lane // 4, True),)
        for step in range(0, steps - 1, 2):  # In twos, because MMAs in flight hold on to their weights' registers.
            for i in gl.static_range(2):
                sums = _step(sums, turn + step + i, first_step + step, tile, shared, own, FP16)
        if steps % 2 == 1:
            sums = _step(sums, turn + steps - 1, first_step + steps - 1, tile, shared, own, FP16)
        sums = finish_mmas(sums)
        if number < work.whole_tiles:
            _hand_over(sums, biases, tile, shared, FP16)
        else:
            write_partials(partials, sums, biases, number - work.whole_tiles, tile, work)
        turn += steps
    signal(USED + (turn - 1 & (STAGES - 1)), USED_THREADS)
