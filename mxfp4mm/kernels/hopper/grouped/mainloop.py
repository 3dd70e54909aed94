"""A multiplying warp's step, in 16 bits or in 8. It waits for its MMAs: the other warpgroups' fill the gap.

A *short* tile, of up to eight rows, has only four accumulators. With 16 bits each warp then multiplies by itself.

Warp w of a warpgroup holds top and low rows 8 w to 8 w + 7 of the slab.
"""

from typing import NamedTuple

import triton.language as tl

from ...common.base import compile_time, gl, gluon_jit
from ..common.barriers import any_of
from ..common.chunks import add_group, decode_half, has_large
from ..common.decoder import E4M3_SHIFTS, E4M3_UNIT_SHIFT, FIRST_SHIFT, e4m3_table, look_up_by_sign, row_maximum
from ..common.ptx import read_four_words, read_matrices, thread_number
from ..common.wgmma import by_height, describe_rows, finish_mmas, mma_text, update
from .layout import GROUP_BYTES, LOW_AT, OWN, ROWS_AT, Sizes, codes_at, group_swizzle

# A window may fall this far below its row's highest, or the accumulators would leave fp32.
_DEEPEST = tl.constexpr(80)


class Step(NamedTuple):
    number: tl.tensor
    stage: tl.tensor  # its address
    codes: tl.tensor  # the address that this lane reads from
    short_rows: tl.tensor  # where in a short tile's A this lane reads
    has_group: tl.tensor  # whether K reaches this lane's group
    scales: tl.tuple  # the bytes of this lane's top and low row, for each group that it reads
    rows: tl.tensor
    warpgroup: tl.tensor


class Window(NamedTuple):
    """The scales of a row of B that e4m3 holds for now. Its accumulators count in units that follow from `lowest`."""

    lowest: tl.tensor
    highest: tl.tensor  # the highest that `lowest` has been


@gluon_jit
def own_codes(M: tl.constexpr) -> tl.tensor:
    """Where in a slab this lane reads: a whole group with e4m3, and else a row of the warp's four matrices."""
    thread = thread_number()
    lane, first = thread & 31, (thread >> 5 & 3) * 8
    if M.e4m3:
        own = (lane & 3) * GROUP_BYTES + (codes_at(first + (lane >> 2), 0, M) ^ group_swizzle(lane & 3, M))
    else:
        own = (lane >> 4) * GROUP_BYTES + codes_at(first + (lane & 7), lane >> 3 & 1, M)
    return own


@gluon_jit
def own_short_rows() -> tl.tensor:
    lane = thread_number() & 31
    return (lane & 7) * 128 + (lane >> 3 ^ lane & 7) * 16


@compile_time
def _batch_text(acc: int, kind: str, is_exact: bool) -> str:
    """After the accumulators come sixteen words of weights, A's address over 16, the case, and whether to add."""
    weights, pitch = 2 * acc, 1024 if kind == "e4m3" else 2048
    rows, case, keep = (f"${weights + 16 + i}" for i in range(3))
    descriptors = describe_rows(rows, range(0, 8, 2), pitch)

    def batch(height: int) -> str:
        mmas = (mma_text(kind, height, 0, weights + 4 * i, 2 * i, "1" if i else "keep") for i in range(4))
        return "".join(mmas) + "wgmma.commit_group.sync.aligned;"

    bodies = {height: batch(height) for height in range(2 * acc if is_exact else 8, 2 * acc + 1, 8)}
    return by_height(case, bodies, f"{descriptors} .reg .pred keep; setp.ne.b32 keep, {keep}, 0;")


@gluon_jit
def _start_batch(
    acc: tl.tuple, weights: tl.tuple, AT: tl.constexpr, step: Step, keep: tl.tensor, KIND: tl.constexpr, M: tl.constexpr
) -> tl.tuple:
    """Start adding 128 bytes of each row of A, from AT bytes into the stage."""
    others = (step.stage >> 4) + AT // 16, (step.rows - 1) >> 3, gl.cast(keep, gl.int32)
    return update(_batch_text(len(acc), KIND, M.by_height), acc, weights + others)


@gluon_jit
def _start_half(acc: tl.tuple, step: Step, is_large: tl.tensor, FIRST: tl.constexpr, M: tl.constexpr) -> tl.tuple:
    """Two groups. From sixteen rows on, a warp by itself would spend too much on reading A."""
    AT: tl.constexpr = ROWS_AT + 512 * FIRST
    weights = decode_half(read_matrices(step.codes + FIRST * GROUP_BYTES), step.scales, is_large, FIRST, M)
    if len(acc) == 4:
        for group in gl.static_range(2):
            pairs = read_matrices(step.stage + AT + (step.short_rows ^ 64 * group))
            acc = add_group(acc, weights[8 * group : 8 * group + 8], pairs, M)
    else:  # A height's own loop begins with zeros.
        keep = M.by_height or step.number + FIRST > 0
        acc = _start_batch(acc, weights, AT, step, keep, "f16" if M.fp16 else "bf16", M)
    return acc


@gluon_jit
def _add_halves(acc: tl.tuple, step: Step, is_large: tl.tensor, is_whole: tl.tensor, M: tl.constexpr) -> tl.tuple:
    acc = _start_half(acc, step, is_large, 0, M)
    if len(acc) == 4:
        if is_whole:
            acc = _start_half(acc, step, is_large, 2, M)
    elif M.registers < 128:  # The second half's weights then take the registers of the first's.
        acc = finish_mmas(acc)
        if is_whole:
            acc = finish_mmas(_start_half(acc, step, is_large, 2, M))
    else:
        if is_whole:
            acc = _start_half(acc, step, is_large, 2, M)
        acc = finish_mmas(acc)
    return acc


@gluon_jit
def wide_step(acc: tl.tuple, step: Step, sizes: Sizes, M: tl.constexpr) -> tl.tuple:
    is_large, is_whole = has_large(step.scales, M), step.number < sizes.k >> 7
    if len(acc) == 4 and is_whole and not is_large:  # One block lets ptxas hide the MMAs' latency.
        acc = _add_halves(acc, step, False, True, M)
    else:
        acc = _add_halves(acc, step, is_large, is_whole, M)
    return acc


@gluon_jit
def _lowest_for(largest: tl.tensor) -> tl.tensor:
    """No window holds byte 255."""
    return gl.minimum(gl.maximum(largest - FIRST_SHIFT, 0), 255 - E4M3_SHIFTS)


@gluon_jit
def _first_window(byte: tl.tensor) -> Window:
    lowest = _lowest_for(row_maximum(byte))
    return Window(lowest, lowest)


@gluon_jit
def unit_of(window: Window) -> tl.tensor:
    return (window.lowest + E4M3_UNIT_SHIFT << 23).to(gl.float32, bitcast=True)


@gluon_jit
def _moved(window: Window, left: tl.tensor) -> tl.tuple:
    """A window for a row's bytes that are `left`, what is then left, and the factor for the row's accumulators."""
    left = gl.where(left < window.highest - _DEEPEST, -1, left)
    largest = row_maximum(left)
    lowest = gl.where((largest < 0) | (largest == 255), window.lowest, _lowest_for(largest))
    factor = gl.where(largest == 255, 0x7FC00000, gl.maximum(127 + window.lowest - lowest, 0) << 23)
    moved = Window(lowest, gl.maximum(window.highest, lowest))
    return moved, gl.where(largest == 255, -1, left), factor.to(gl.float32, bitcast=True)


@gluon_jit
def _start_e4m3(acc: tl.tuple, tables: tl.tuple, step: Step, keep: tl.tensor, M: tl.constexpr) -> tl.tuple:
    top_words = read_four_words(step.codes)
    low_words = read_four_words(step.codes ^ 16 if M.interleaved else step.codes + LOW_AT)
    weights = ()  # type: tuple
    for word in gl.static_range(4):
        tops, lows = (
            look_up_by_sign(top_words[word], tables[0], step.warpgroup),
            look_up_by_sign(low_words[word], tables[1], step.warpgroup),
        )
        weights += (tops[0], lows[0], tops[1], lows[1])
    return _start_batch(acc, weights, ROWS_AT, step, keep, "e4m3", M)


@gluon_jit
def _table_or_zeros(left: tl.tensor, window: Window) -> tl.tuple:
    """The table for a byte that is `left`, and what is left after it."""
    shift, table = left - window.lowest, ()  # type: tl.tensor, tuple
    fits, words = shift.to(gl.uint32) < E4M3_SHIFTS, e4m3_table(shift)
    for i in gl.static_range(4):
        table += (gl.where(fits, words[i], 0),)
    return table, gl.where(fits, -1, left)


@gluon_jit
def _step_by_windows(acc: tl.tuple, windows: tl.tuple, step: Step, M: tl.constexpr) -> tl.tuple:
    """Groups outside their row's window count as zeros. The windows then move, and the step runs again for those."""
    top_left, low_left = gl.where(step.has_group, step.scales[0], -1), gl.where(step.has_group, step.scales[1], -1)
    top, low = windows
    keep, again = step.number > 0, gl.to_tensor(True)
    while again:
        top_table, top_left = _table_or_zeros(top_left, top)
        low_table, low_left = _table_or_zeros(low_left, low)
        acc = _start_e4m3(acc, (top_table, low_table), step, keep, M)
        keep, again = gl.to_tensor(True), any_of(OWN + step.warpgroup, 128, (top_left & low_left) >= 0)
        acc = finish_mmas(acc)
        if again:
            top, top_left, top_factor = _moved(top, top_left)
            low, low_left, low_factor = _moved(low, low_left)
            converted = ()  # type: tuple
            for i in gl.static_range(len(acc)):
                converted += (acc[i] * (low_factor if i & 2 else top_factor),)
            acc, again = converted, any_of(OWN + step.warpgroup, 128, (top_left & low_left) >= 0)
    return acc, (top, low)


@gluon_jit
def e4m3_step(acc: tl.tuple, windows: tl.tuple, step: Step, M: tl.constexpr) -> tl.tuple:
    """Lane 4 r + c decodes group c of its two rows. Past K, the rows of A hold zeros."""
    if step.number == 0:
        top, low = gl.where(step.has_group, step.scales[0], -1), gl.where(step.has_group, step.scales[1], -1)
        windows = _first_window(top), _first_window(low)
    top_shift = gl.where(step.has_group, step.scales[0] - windows[0].lowest, 0)
    low_shift = gl.where(step.has_group, step.scales[1] - windows[1].lowest, 0)
    if any_of(OWN + step.warpgroup, 128, gl.maximum(top_shift.to(gl.uint32), low_shift.to(gl.uint32)) >= E4M3_SHIFTS):
        acc, windows = _step_by_windows(acc, windows, step, M)
    else:
        acc = finish_mmas(_start_e4m3(acc, (e4m3_table(top_shift), e4m3_table(low_shift)), step, step.number > 0, M))
    return acc, windows
