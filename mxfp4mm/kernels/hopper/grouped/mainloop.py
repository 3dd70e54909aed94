"""A multiplying warp's step, in 16 bits or in 8. It waits for its MMAs: the other warpgroups' fill the gap.

A *short* tile, of up to eight rows, has only four accumulators. With 16 bits each warp then multiplies by itself.

Warp w of a warpgroup holds top and low rows 8 w to 8 w + 7 of the slab. Lane 4 r + c reads the scales of group c,
or in NVFP4 those of half c / 2 of groups c % 2 and c % 2 + 2.
"""

from typing import NamedTuple

import triton.language as tl

from ...common.base import compile_time, gl, gluon_jit
from ..common.barriers import any_of
from ..common.decoder import (
    E4M3_SHIFTS,
    E4M3_UNIT_SHIFT,
    FIRST_SHIFT,
    LARGEST_PLAIN_SCALE,
    e4m3_table,
    look_up_by_sign,
    nvfp4_factors,
    plain_factor,
    plain_factors,
    row_maximum,
    scaled_pairs,
    times_any_scale,
)
from ..common.ptx import WARP_ANY, ptx, read_four_words, thread_number, twice
from ..common.wgmma import by_height, finish_mmas, mma_text, update
from .layout import GROUP_BYTES, LOW_AT, OWN, ROWS_AT, Sizes, codes_at, group_swizzle

_READ_MATRICES = tl.constexpr("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];")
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


@gluon_jit
def _read_matrices(at: tl.tensor) -> tl.tuple:
    return gl.inline_asm_elementwise(_READ_MATRICES, "=r,=r,=r,=r,r", [at], (gl.int32,) * 4, False, 1)


@compile_time
def _batch_text(acc: int, kind: str, is_exact: bool) -> str:
    """After the accumulators come sixteen words of weights, A's address over 16, the case, and whether to add."""
    weights, pitch = 2 * acc, 1024 if kind == "e4m3" else 2048
    rows, case, keep = (f"${weights + 16 + i}" for i in range(3))

    def batch(height: int) -> str:
        mmas = (mma_text(kind, height, 0, weights + 4 * i, rows, 2 * i, "1" if i else "keep", pitch) for i in range(4))
        return "".join(mmas) + "wgmma.commit_group.sync.aligned;"

    bodies = {height: batch(height) for height in range(2 * acc if is_exact else 8, 2 * acc + 1, 8)}
    return by_height(case, bodies, f".reg .pred keep; setp.ne.b32 keep, {keep}, 0;")


@gluon_jit
def _start_batch(
    acc: tl.tuple, weights: tl.tuple, AT: tl.constexpr, step: Step, keep: tl.tensor, KIND: tl.constexpr, M: tl.constexpr
) -> tl.tuple:
    """Start adding 128 bytes of each row of A, from AT bytes into the stage."""
    others = (step.stage >> 4) + AT // 16, (step.rows - 1) >> 3, gl.cast(keep, gl.int32)
    return update(_batch_text(len(acc), KIND, M.by_height), acc, weights + others)


@compile_time
def _short_text(kind: str) -> str:
    """After the accumulators come four words of weights, and two of A."""
    operands = "{$0, $1, $2, $3}, {$8, $9, $10, $11}, {$12, $13}, {$4, $5, $6, $7}"
    return f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"


@gluon_jit
def _add_short(acc: tl.tuple, weights: tl.tuple, a: tl.tensor, step: Step, KIND: tl.constexpr) -> tl.tuple:
    """As `_start_batch`, with fewer instructions and no waiting. From sixteen rows on, reading A would cost more."""
    for group in gl.static_range(2):
        rows = _read_matrices(a + (step.short_rows ^ 64 * group))
        for u in gl.static_range(2):
            acc = update(
                _short_text(KIND), acc, weights[8 * group + 4 * u : 8 * group + 4 * u + 4] + rows[2 * u : 2 * u + 2]
            )
    return acc


@gluon_jit
def _from_group(value: tl.tensor, group: tl.tensor) -> tl.tensor:
    return ptx("shfl.sync.idx.b32 $0, $1, $2, 0x1C1F, -1;", (value, gl.to_tensor(group)))


@gluon_jit
def _from_neighbour(value: tl.tensor, which: tl.tensor) -> tl.tensor:
    """From the first or the second of this lane's two."""
    return ptx("shfl.sync.idx.b32 $0, $1, $2, 0x1E1F, -1;", (value, gl.to_tensor(which)))


@gluon_jit
def _start_half(
    acc: tl.tuple, step: Step, factors: tl.tensor, is_large: tl.tensor, FIRST: tl.constexpr, M: tl.constexpr
) -> tl.tuple:
    """Two groups. If a scale `is_large`, the `factors` of this lane's group leave out the scales, which then follow."""
    dtype: tl.constexpr = gl.float16 if M.fp16 else gl.bfloat16
    words = _read_matrices(step.codes + FIRST * GROUP_BYTES)
    weights = ()  # type: tuple
    for group in gl.static_range(2):
        both = _from_group(factors, FIRST + group) if M.format == "mxfp4" else _from_neighbour(factors, group)
        for u in gl.static_range(2):
            top = scaled_pairs(words[2 * group], twice(both, False), u, M)
            low = scaled_pairs(words[2 * group + 1], twice(both, True), u, M)
            weights += (top[0], low[0], top[1], low[1])
    if M.format == "mxfp4" and is_large:
        scaled = ()  # type: tuple
        for group in gl.static_range(2):
            scales = _from_group(step.scales[0], FIRST + group), _from_group(step.scales[1], FIRST + group)
            for i in gl.static_range(8):
                scaled += (times_any_scale(weights[8 * group + i], scales[i % 2], dtype),)
        weights = scaled
    KIND: tl.constexpr = "f16" if M.fp16 else "bf16"
    if len(acc) == 4:
        acc = _add_short(acc, weights, step.stage + ROWS_AT + 512 * FIRST, step, KIND)
    else:  # A height's own loop begins with zeros.
        acc = _start_batch(acc, weights, ROWS_AT + 512 * FIRST, step, M.by_height or step.number + FIRST > 0, KIND, M)
    return acc


@gluon_jit
def _add_halves(
    acc: tl.tuple, step: Step, factors: tl.tuple, is_large: tl.tensor, is_whole: tl.tensor, M: tl.constexpr
) -> tl.tuple:
    acc = _start_half(acc, step, factors[0], is_large, 0, M)
    if len(acc) == 4:
        if is_whole:
            acc = _start_half(acc, step, factors[1], is_large, 2, M)
    elif M.registers < 128:  # The second half's weights then take the registers of the first's.
        acc = finish_mmas(acc)
        if is_whole:
            acc = finish_mmas(_start_half(acc, step, factors[1], is_large, 2, M))
    else:
        if is_whole:
            acc = _start_half(acc, step, factors[1], is_large, 2, M)
        acc = finish_mmas(acc)
    return acc


@gluon_jit
def wide_step(acc: tl.tuple, step: Step, sizes: Sizes, M: tl.constexpr) -> tl.tuple:
    """Lane 4 r + c decodes word c of each group of its two rows."""
    dtype: tl.constexpr = gl.float16 if M.fp16 else gl.bfloat16
    top, low, is_whole = step.scales[0], step.scales[1], step.number < sizes.k >> 7
    if M.format == "nvfp4":
        first, is_large = nvfp4_factors(top + (low << 16), dtype), False
        second = nvfp4_factors(step.scales[2] + (step.scales[3] << 16), dtype)
    else:
        is_large = ptx(WARP_ANY, ((gl.maximum(top, low) > LARGEST_PLAIN_SCALE).to(gl.int32),)) != 0
        first = plain_factors(top, low, dtype)
        second = first
    if len(acc) == 4 and is_whole and not is_large:  # One block lets ptxas hide the MMAs' latency.
        acc = _add_halves(acc, step, (first, second), False, True, M)
    else:
        if M.format == "mxfp4":
            first = gl.where(is_large, plain_factor(127, dtype), first)
            second = first
        acc = _add_halves(acc, step, (first, second), is_large, is_whole, M)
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
