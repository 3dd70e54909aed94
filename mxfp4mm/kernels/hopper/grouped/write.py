"""A warpgroup's results: through shared memory, 32 rows at a time, so that they leave in whole lines."""

import triton.language as tl

from ...common.base import compile_time, gl, gluon_jit
from ...moe.gate import activate, apply_gate
from ..common.barriers import await_signals
from ..common.ptx import ptx, read_four_words, read_two_floats, thread_number, to_pair
from .layout import INDICES_AT, OWN, RESULT_BYTES, ROW_SCALES_AT, WEIGHTS_AT, Item, Sizes

_GATED_PITCH, _PITCH = tl.constexpr(64 + 16), tl.constexpr(128 + 16)
_STORE = tl.constexpr("""{
    .reg .pred wanted;
    setp.ne.b32 wanted, $6, 0;
    @wanted st.global.v4.b32 [$1], {$2, $3, $4, $5};
}""")


@compile_time
def _write_halves(pitch: int) -> str:
    return f"{{ .reg .b16 x, y; mov.b32 {{x, y}}, $2; st.shared.b16 [$1], x; st.shared.b16 [$1 + {pitch}], y; }}"


@gluon_jit
def _of_own_rows(at: tl.tensor, FIRST: tl.constexpr, M: tl.constexpr) -> tl.tuple:
    """The item's numbers at `at` for this lane's two rows of each eight, among the 32 from FIRST."""
    numbers = ()  # type: tuple
    for row in gl.static_range(FIRST, min(FIRST + 32, M.tallest), 8):
        numbers += (read_two_floats(at + 8 * (thread_number() & 3) + 4 * row),)
    return numbers


@gluon_jit
def _totals(acc: tl.tuple, biases: tl.tuple, units: tl.tuple, scales: tl.tuple) -> tl.tuple:
    """This lane's four true accumulators among eight rows, with the bias."""
    totals = ()  # type: tuple
    for i in gl.static_range(4):
        total = acc[i] * (units[i // 2] * scales[i % 2]) if len(units) > 0 else acc[i]
        totals += (total + biases[i // 2] if len(biases) > 0 else total,)
    return totals


@gluon_jit
def _leave_activated(
    totals: tl.tuple,
    rows: tl.tensor,
    slab: tl.tensor,
    buffer: tl.tensor,
    sizes: Sizes,
    dtype: tl.constexpr,
    M: tl.constexpr,
) -> None:
    """The up multiply's. A slab gives one run of 32 columns with a gate, and else two."""
    PITCH: tl.constexpr = _GATED_PITCH if M.is_gated else _PITCH
    thread = thread_number() & 127
    column = 8 * (thread >> 5) + ((thread & 31) >> 2)
    place = (column & 3) * 8 + (column >> 2) if M.reorders else column
    own = buffer + 2 * (thread & 3) * PITCH + 2 * place
    for eight in gl.static_range(len(totals)):
        if M.tallest > 64 or 8 * eight < rows:  # In tall tiles a branch would cost more than it saves.
            x = totals[eight]
            for run in gl.static_range(1 if M.is_gated else 2):
                if M.is_gated:
                    pair = to_pair(apply_gate(x[0], x[2], M.gate), apply_gate(x[1], x[3], M.gate), dtype)
                else:
                    pair = to_pair(activate(x[2 * run], M.gate), activate(x[2 * run + 1], M.gate), dtype)
                kept = gl.where(64 * slab + (2 * column if M.is_gated else column + 32 * run) < sizes.width, -1, 0)
                ptx(_write_halves(PITCH), (own + 8 * eight * PITCH + 64 * run, pair & kept))


@gluon_jit
def _leave_weighted(totals: tl.tuple, weights: tl.tuple, buffer: tl.tensor, dtype: tl.constexpr) -> None:
    """The down multiply's."""
    lane, warp = thread_number() & 31, thread_number() >> 5 & 3
    own = buffer + ((lane >> 4) * 8 + (lane & 7)) * _PITCH + (lane >> 3 & 1) * 64 + warp * 16
    for first in gl.static_range(0, len(totals), 2):
        operands = (own + 8 * first * _PITCH,)  # type: tuple
        for eight in gl.static_range(first, first + 2):
            x, w = totals[eight], weights[eight]
            operands += (to_pair(x[0] * w[0], x[1] * w[1], dtype), to_pair(x[2] * w[0], x[3] * w[1], dtype))
        ptx("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$1], {$2, $3, $4, $5};", operands)


@gluon_jit
def _fetch(
    out: tl.tensor, first: tl.tensor, item: Item, slab: tl.tensor, buffers: tl.tensor, sizes: Sizes, M: tl.constexpr
) -> tl.tuple:
    """This thread's one or two stores of the 32 rows from `first`, as the operands of _STORE."""
    ACROSS: tl.constexpr = 4 if M.is_gated else 8  # threads that share a row
    thread, stores = thread_number() & 127, ()  # type: tl.tensor, tuple
    piece = thread & ACROSS - 1
    pieces = buffers + (first >> 5 & M.buffers - 1) * RESULT_BYTES + 16 * piece
    for top in gl.static_range(0, 32, 128 // ACROSS):
        row = top + (thread >> (2 if M.is_gated else 3))
        if M.gate is None:
            index = ptx("ld.shared.b32 $0, [$1];", (item.at + INDICES_AT + 4 * (first + row),))
        else:
            index = item.first_slot + first + row
        to = out + 8 * (ACROSS * slab + piece) + index.to(gl.uint32).to(gl.int64) * sizes.out_width.to(gl.uint32)
        words = read_four_words(pieces + row * (_GATED_PITCH if M.is_gated else _PITCH))
        stores += ((to,) + words + ((first + row < item.rows).to(gl.int32),),)
    return stores


@gluon_jit
def _send(stores: tl.tuple) -> None:
    for i in gl.static_range(len(stores)):
        ptx(_STORE, stores[i])


@gluon_jit
def write_results(
    out: tl.tensor,
    acc: tl.tuple,
    biases: tl.tuple,
    units: tl.tuple,
    item: Item,
    slab: tl.tensor,
    shared: tl.tensor,
    warpgroup: tl.tensor,
    sizes: Sizes,
    M: tl.constexpr,
) -> None:
    """The biases, if any, and with e4m3 or NVFP4 the units, are those of this lane's top and low rows.

    ptxas moves no read of shared memory above a write. So each pass begins with all of its reads, and those of the
    pass before, whose rows it sends: few warps are there to hide a wait.
    """
    dtype: tl.constexpr = out.dtype.element_ty
    buffers = shared + M.ring_bytes + warpgroup * M.buffers * RESULT_BYTES
    for first in gl.static_range(0, M.tallest, 32):
        if first < item.rows:
            scales = _of_own_rows(item.at + ROW_SCALES_AT, first, M) if M.e4m3 else ((1.0, 1.0),) * 4
            weights = _of_own_rows(item.at + WEIGHTS_AT, first, M) if M.gate is None else ()
            stores = _fetch(out, first - 32, item, slab, buffers, sizes, M) if first > 0 else ()
            if first == 0 or M.buffers == 1:
                await_signals(OWN + warpgroup, 128)  # What the buffer held has left it.
            buffer, totals = buffers + first // 32 % M.buffers * RESULT_BYTES, ()  # type: tl.tensor, tuple
            for row in gl.static_range(first, min(first + 32, M.tallest), 8):
                totals += (_totals(acc[row // 2 : row // 2 + 4], biases, units, scales[row % 32 // 8]),)
            if M.gate is None:
                _leave_weighted(totals, weights, buffer, dtype)
            else:
                _leave_activated(totals, item.rows - first, slab, buffer, sizes, dtype, M)
            _send(stores)
            await_signals(OWN + warpgroup, 128)
    _send(_fetch(out, item.rows - 1 & -32, item, slab, buffers, sizes, M))
