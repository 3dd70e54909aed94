"""A multiplying warp's round in 8 bits. Lane 4 r + c decodes group c of its top and its low row.

Steps go in *pairs*, whose scales lie in the first one's stage. Past K, the rows of A hold zeros.
"""

from typing import NamedTuple

import triton.language as tl

from ...common.base import gl, gluon_jit
from ..common.barriers import any_of
from ..common.chunks import read_scales
from ..common.lookup import E4M3_SHIFTS, E4M3_UNIT_SHIFT, FIRST_SHIFT, e4m3_table, look_up, row_maximum
from ..common.ptx import read_four_words, thread_number
from ..common.wgmma import finish_mmas, update
from .layout import LOW_AT, OWN, ROWS_AT, Ring, advance, await_stage, free_stage, steps_of
from .mainloop import Own, start_batch

# A window may fall this far below its row's highest, or the accumulators would leave fp32.
_DEEPEST = tl.constexpr(80)


class Window(NamedTuple):
    """The scales of a row of B that e4m3 holds for now. Its accumulators count in units that follow from `lowest`."""

    lowest: tl.tensor
    highest: tl.tensor  # the highest that `lowest` has been


@gluon_jit
def _lowest_for(largest: tl.tensor) -> tl.tensor:
    """No window holds byte 255."""
    return gl.minimum(gl.maximum(largest - FIRST_SHIFT, 0), 255 - E4M3_SHIFTS)


@gluon_jit
def _first_window(byte: tl.tensor) -> Window:
    lowest = _lowest_for(row_maximum(byte))
    return Window(lowest, lowest)


@gluon_jit
def _unit_of(window: Window) -> tl.tensor:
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
def _read_codes(ring: Ring, own: Own, M: tl.constexpr) -> tl.tuple:
    at = ring.at + own.codes
    return read_four_words(at), read_four_words(at ^ 16 if M.interleaved else at + LOW_AT)


@gluon_jit
def _start_step(
    acc: tl.tuple, codes: tl.tuple, tables: tl.tuple, ring: Ring, own: Own, keep: tl.tensor, M: tl.constexpr
) -> tl.tuple:
    weights = ()  # type: tuple
    for word in gl.static_range(4):
        tops, lows = look_up(codes[0][word], tables[0], M.layout), look_up(codes[1][word], tables[1], M.layout)
        weights += (tops[0], lows[0], tops[1], lows[1])
    return start_batch(acc, weights, ROWS_AT, ring.at, own.rows, keep, "e4m3", M)


@gluon_jit
def _table_or_zeros(left: tl.tensor, window: Window) -> tl.tuple:
    """The table for a byte that is `left`, and what is left after it."""
    shift = left - window.lowest
    fits, words = shift.to(gl.uint32) < E4M3_SHIFTS, e4m3_table(shift)
    return (gl.where(fits, words[0], 0), gl.where(fits, words[1], 0)), gl.where(fits, -1, left)


@gluon_jit
def _within(scales: tl.tuple, number: tl.tensor, own: Own) -> tl.tuple:
    """The two `scales` of a step, or -1 if K does not reach this lane's group."""
    has_group = 128 * number + 32 * (thread_number() & 3) < own.depth
    return gl.where(has_group, scales[0], -1), gl.where(has_group, scales[1], -1)


@gluon_jit
def _step_by_windows(
    acc: tl.tuple, windows: tl.tuple, scales: tl.tuple, ring: Ring, own: Own, keep: tl.tensor, M: tl.constexpr
) -> tl.tuple:
    """Groups outside their row's window count as zeros. The windows then move, and the step runs again for those."""
    top_left, low_left = scales
    top, low = windows
    again = gl.to_tensor(True)
    while again:
        top_table, top_left = _table_or_zeros(top_left, top)
        low_table, low_left = _table_or_zeros(low_left, low)
        acc = _start_step(acc, _read_codes(ring, own, M), (top_table, low_table), ring, own, keep, M)
        keep, again = gl.to_tensor(True), any_of(OWN + own.warpgroup, 128, (top_left & low_left) >= 0)
        acc = finish_mmas(acc)
        if again:
            top, top_left, top_factor = _moved(top, top_left)
            low, low_left, low_factor = _moved(low, low_left)
            converted = ()  # type: tuple
            for i in gl.static_range(len(acc)):
                converted += (acc[i] * (low_factor if i & 2 else top_factor),)
            acc, again = converted, any_of(OWN + own.warpgroup, 128, (top_left & low_left) >= 0)
    return acc, (top, low)


@gluon_jit
def _start_second(acc: tl.tuple, shifts: tl.tuple, first: Ring, second: Ring, own: Own, M: tl.constexpr) -> tl.tuple:
    """Where registers allow, the first step's MMAs run while the second is decoded. This frees the first's stage."""
    await_stage(second)
    codes = _read_codes(second, own, M)
    if M.registers < 128:
        acc = finish_mmas(acc)
        free_stage(first)
    acc = _start_step(acc, codes, (e4m3_table(shifts[0]), e4m3_table(shifts[1])), second, own, True, M)
    if M.registers >= 128:
        acc = update("wgmma.wait_group.sync.aligned 1;", acc, ())
        free_stage(first)
    return acc


@gluon_jit
def _shifts(scales: tl.tuple, windows: tl.tuple) -> tl.tuple:
    return scales[0] - windows[0].lowest, scales[1] - windows[1].lowest


@gluon_jit
def _misfit(shifts: tl.tuple) -> tl.tensor:
    return gl.maximum(shifts[0].to(gl.uint32), shifts[1].to(gl.uint32)) >= E4M3_SHIFTS


@gluon_jit
def e4m3_round(acc: tl.tuple, ring: Ring, own: Own, shared: tl.tensor, M: tl.constexpr) -> tl.tuple:
    """The accumulators, the units of the top and low ones, and the ring. A pair with a half step goes by windows."""
    await_stage(ring)
    firsts, steps = _within(read_scales(ring.at, 0, own.scales, M), 0, own), steps_of(own.depth)
    windows = _first_window(firsts[0]), _first_window(firsts[1])
    plain_steps = gl.where(own.depth & 127 == 0, steps, steps - 1 & -2)
    for number in range(0, steps, 2):
        await_stage(ring)
        even, odd = read_scales(ring.at, 0, own.scales, M), read_scales(ring.at, 1, own.scales, M)
        codes, has_odd = _read_codes(ring, own, M), number + 1 < steps
        shifts, odd_shifts = _shifts(even, windows), _shifts(odd, windows)
        if any_of(OWN + own.warpgroup, 128, _misfit(shifts) | _misfit(odd_shifts) & has_odd | (number >= plain_steps)):
            for step in range(number, gl.minimum(number + 2, steps)):
                await_stage(ring)
                acc, windows = _step_by_windows(acc, windows, _within(even, step, own), ring, own, step > 0, M)
                free_stage(ring)
                ring, even = advance(ring, shared, M), odd
        else:
            acc = _start_step(acc, codes, (e4m3_table(shifts[0]), e4m3_table(shifts[1])), ring, own, number > 0, M)
            if has_odd:
                second = advance(ring, shared, M)
                acc, ring = finish_mmas(_start_second(acc, odd_shifts, ring, second, own, M)), second
            else:  # With one wait for both, ptxas runs short of registers.
                acc = finish_mmas(acc)
            free_stage(ring)
            ring = advance(ring, shared, M)
    return acc, (_unit_of(windows[0]), _unit_of(windows[1])), ring
