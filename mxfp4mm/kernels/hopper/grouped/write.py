"""A warpgroup's results. Lane 4 r + c holds one gated column, or else two neighbours, in rows 2 c and 2 c + 1 of eight.

Those of a short tile leave straight from the registers, which takes a third of the instructions for few rows.
Those of a tall tile go through shared memory, 32 rows at a time, so that they leave in whole lines.
"""

from typing import NamedTuple

import triton.language as tl

from ...common.base import compile_time, gl, gluon_jit
from ...moe.gate import activate, apply_gate
from ..common.barriers import await_signals
from ..common.ptx import further, ptx, read_four_words, read_two_floats, read_word, store_pair, thread_number, to_pair
from .layout import BUFFER_BYTES, INDICES_AT, OWN, ROW_SCALES_AT, WEIGHTS_AT, Item, Sizes

_SEND = tl.constexpr("""{
    .reg .pred wanted;
    setp.ne.b32 wanted, $6, 0;
    @wanted st.global.v4.b32 [$1], {$2, $3, $4, $5};
}""")


class Sums(NamedTuple):
    """A lane's accumulators, and what goes with its top and its low row of B."""

    acc: tl.tuple
    biases: tl.tuple  # or none
    units: tl.tuple  # with e4m3 or NVFP4


class _Target(NamedTuple):
    """Where a lane leaves eight rows."""

    rows: tl.tuple  # the addresses of the slab's first column in its two
    wanted: tl.tuple


@compile_time
def _pitch(is_gated: bool) -> int:
    """Of a buffer's rows."""
    return (64 if is_gated else 128) + 16


@gluon_jit
def _store(
    target: _Target, ROW: tl.constexpr, column: tl.tensor, pair: tl.tensor, PART: tl.constexpr, M: tl.constexpr
) -> None:
    if M.gate is not None and M.layout == "nibbles" and not M.is_rounded:  # for the down multiply's decoder
        column = (column & 32) + (column & 3) * 8 + (column >> 2 & 7)
    at = target.rows[ROW] + (2 * column if M.buffers > 0 else column)  # A shared address counts bytes.
    store_pair(at, pair, target.wanted[ROW], PART)


@gluon_jit
def _of_own_rows(item: Item, AT: tl.constexpr, FIRST: tl.constexpr, thread: tl.tensor) -> tl.tuple:
    return read_two_floats(item.at + 8 * (thread & 3) + (AT + 4 * FIRST))


@gluon_jit
def _totals(sums: Sums, item: Item, FIRST: tl.constexpr, thread: tl.tensor, M: tl.constexpr) -> tl.tuple:
    """This lane's true sums among the eight rows from FIRST, as [top or low][row], with the bias and any weight."""
    scales, x = _of_own_rows(item, ROW_SCALES_AT, FIRST, thread) if M.e4m3 else (1.0, 1.0), ()  # type: tuple, tuple
    for i in gl.static_range(4):
        total = sums.acc[FIRST // 2 + i]
        total = total * (sums.units[i // 2] * scales[i % 2]) if len(sums.units) > 0 else total
        x += (total + sums.biases[i // 2] if len(sums.biases) > 0 else total,)
    if M.gate is None:
        w = _of_own_rows(item, WEIGHTS_AT, FIRST, thread)
        x = x[0] * w[0], x[1] * w[1], x[2] * w[0], x[3] * w[1]
    return x


@gluon_jit
def _leave(
    x: tl.tuple, target: _Target, thread: tl.tensor, real: tl.tensor, dtype: tl.constexpr, M: tl.constexpr
) -> None:
    """The slab has so many `real` rows of B. The up multiply writes zeros for the others."""
    own = thread >> 2 & 31
    if M.gate is None:
        for row in gl.static_range(2):
            _store(target, row, 2 * own, to_pair(x[row], x[2 + row], dtype), "both", M)
    else:
        for low in gl.static_range(1 if M.is_gated else 2):
            if M.is_gated:
                pair = to_pair(apply_gate(x[0], x[2], M.gate), apply_gate(x[1], x[3], M.gate), dtype)
            else:
                pair = to_pair(activate(x[2 * low], M.gate), activate(x[2 * low + 1], M.gate), dtype)
            pair &= gl.where(2 * own + low < real, -1, 0)
            column = own if M.is_gated else 2 * own + low
            _store(target, 0, column, pair, "low", M)
            _store(target, 1, column, pair, "high", M)


@gluon_jit
def _write_short(out: tl.tensor, sums: Sums, item: Item, real: tl.tensor, sizes: Sizes, M: tl.constexpr) -> None:
    thread = thread_number()
    left = item.rows - 2 * (thread & 3)
    if M.gate is not None:
        out = further(out, item.first_slot + 2 * (thread & 3), 2 * sizes.out_width)
    for first in gl.static_range(0, M.tallest, 8):
        if first == 0 or first < item.rows:
            rows = ()  # type: tuple
            indices = _of_own_rows(item, INDICES_AT, first, thread) if M.gate is None else ()
            for i in gl.static_range(2):
                index = indices[i].to(gl.int32, bitcast=True) if M.gate is None else first + i
                rows += (further(out, index, 2 * sizes.out_width),)
            target = _Target(rows, (first < left, first + 1 < left))
            _leave(_totals(sums, item, first, thread, M), target, thread, real, out.dtype.element_ty, M)


@gluon_jit
def _fetch(out: tl.tensor, first: tl.tensor, item: Item, buffers: tl.tensor, sizes: Sizes, M: tl.constexpr) -> tl.tuple:
    """This thread's one or two stores of the 32 rows from `first`, as the operands of _SEND."""
    ACROSS: tl.constexpr = 4 if M.is_gated else 8  # threads that share a row
    thread, stores = thread_number() & 127, ()  # type: tl.tensor, tuple
    piece = thread & ACROSS - 1
    pieces = buffers + (first >> 5 & M.buffers - 1) * BUFFER_BYTES + 16 * piece
    for top in gl.static_range(0, 32, 128 // ACROSS):
        row = top + (thread >> (2 if M.is_gated else 3))
        index = read_word(item.at + INDICES_AT + 4 * (first + row)) if M.gate is None else item.first_slot + first + row
        to = further(out + 8 * piece, index, 2 * sizes.out_width)
        words = read_four_words(pieces + row * _pitch(M.is_gated))
        stores += ((to,) + words + ((first + row < item.rows).to(gl.int32),),)
    return stores


@gluon_jit
def _send(stores: tl.tuple) -> None:
    for i in gl.static_range(len(stores)):
        ptx(_SEND, stores[i])


@gluon_jit
def _write_tall(
    out: tl.tensor,
    sums: Sums,
    item: Item,
    real: tl.tensor,
    shared: tl.tensor,
    warpgroup: tl.tensor,
    sizes: Sizes,
    M: tl.constexpr,
) -> None:
    """ptxas moves no read of shared memory above a write. So each pass begins with all of its reads, and those of the
    pass before, whose rows it sends: few warps are there to hide a wait.
    """
    PITCH: tl.constexpr = _pitch(M.is_gated)
    buffers = shared + M.ring_bytes + warpgroup * M.buffers * BUFFER_BYTES
    for first in gl.static_range(0, M.tallest, 32):
        if first < item.rows:
            thread, eights = thread_number(), ()  # type: tl.tensor, tuple
            stores = _fetch(out, first - 32, item, buffers, sizes, M) if first > 0 else ()
            for row in gl.static_range(first, first + 32, 8):
                eights += (_totals(sums, item, row, thread, M),)
            if first == 0:
                await_signals(OWN + warpgroup, 128)  # What the buffer held has left it.
            for i in gl.static_range(4):
                at = buffers + 2 * (thread & 3) * PITCH + (first // 32 % M.buffers * BUFFER_BYTES + 8 * i * PITCH)
                _leave(eights[i], _Target((at, at + PITCH), (1, 1)), thread, real, out.dtype.element_ty, M)
            _send(stores)
            await_signals(OWN + warpgroup, 128)
    _send(_fetch(out, item.rows - 1 & -32, item, buffers, sizes, M))


@gluon_jit
def write_results(
    out: tl.tensor,
    sums: Sums,
    item: Item,
    slab: tl.tensor,
    shared: tl.tensor,
    warpgroup: tl.tensor,
    sizes: Sizes,
    M: tl.constexpr,
) -> None:
    out, real = out + (32 if M.is_gated else 64) * slab, sizes.width - 64 * slab
    if M.buffers == 0:
        _write_short(out, sums, item, real, sizes, M)
    else:
        _write_tall(out, sums, item, real, shared, warpgroup, sizes, M)
