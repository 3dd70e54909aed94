"""A warpgroup's results: through shared memory, 32 rows at a time, so that they leave in whole lines."""

import triton.language as tl

from ...common.base import compile_time, gl, gluon_jit
from ...moe.gate import activate, apply_gate
from ..common.barriers import await_signals
from ..common.ptx import ptx, read_four_words, thread_number, to_pair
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
def _of_own_rows(at: tl.tensor, row: tl.tensor) -> tl.tuple:
    """The item's two numbers at `at` for this lane's rows among the eight from `row`."""
    own = at + 8 * (thread_number() & 3) + 4 * row
    return gl.inline_asm_elementwise("ld.shared.v2.f32 {$0, $1}, [$2];", "=f,=f,r", [own], (gl.float32,) * 2, False, 1)


@gluon_jit
def _totals(
    acc: tl.tuple, ROW: tl.constexpr, biases: tl.tuple, units: tl.tuple, item: Item, M: tl.constexpr
) -> tl.tuple:
    """This lane's four true accumulators among the eight rows from ROW, with the bias."""
    totals = ()  # type: tuple
    scales = _of_own_rows(item.at + ROW_SCALES_AT, ROW) if M.e4m3 else (1.0, 1.0)
    for i in gl.static_range(4):
        total = acc[ROW // 2 + i] * (units[i // 2] * scales[i % 2]) if len(units) > 0 else acc[ROW // 2 + i]
        totals += (total + biases[i // 2] if len(biases) > 0 else total,)
    return totals


@gluon_jit
def _write_activated(
    out: tl.tensor,
    acc: tl.tuple,
    biases: tl.tuple,
    units: tl.tuple,
    item: Item,
    slab: tl.tensor,
    buffer: tl.tensor,
    warpgroup: tl.tensor,
    sizes: Sizes,
    FIRST: tl.constexpr,
    M: tl.constexpr,
) -> None:
    """The up multiply's 32 rows from FIRST. A slab gives one run of 32 columns with a gate, and else two."""
    dtype: tl.constexpr = out.dtype.element_ty
    RUNS: tl.constexpr = 1 if M.is_gated else 2
    PITCH: tl.constexpr = _GATED_PITCH if M.is_gated else _PITCH
    thread = thread_number() & 127
    column = 8 * (thread >> 5) + ((thread & 31) >> 2)
    place = (column & 3) * 8 + (column >> 2) if M.reorders else column
    own = buffer + 2 * (thread & 3) * PITCH + 2 * place
    for row in gl.static_range(FIRST, min(FIRST + 32, M.tallest), 8):
        if M.tallest > 64 or row < item.rows:  # In tall tiles a branch would cost more than it saves.
            x = _totals(acc, row, biases, units, item, M)
            for run in gl.static_range(RUNS):
                if M.is_gated:
                    pair = to_pair(apply_gate(x[0], x[2], M.gate), apply_gate(x[1], x[3], M.gate), dtype)
                else:
                    pair = to_pair(activate(x[2 * run], M.gate), activate(x[2 * run + 1], M.gate), dtype)
                kept = gl.where(64 * slab + (2 * column if M.is_gated else column + 32 * run) < sizes.width, -1, 0)
                ptx(_write_halves(PITCH), (own + (row - FIRST) * PITCH + 64 * run, pair & kept))
    await_signals(OWN + warpgroup, 128)
    ours, piece = thread >> 2, thread & 3
    to = out + ((item.first_slot + FIRST + ours) * sizes.out_width + 32 * RUNS * slab + 8 * piece)
    for run in gl.static_range(RUNS):
        words = read_four_words(buffer + ours * PITCH + 16 * piece + 64 * run)
        ptx(_STORE, (to + 32 * run,) + words + ((FIRST + ours < item.rows).to(gl.int32),))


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
    """The biases, if any, and with e4m3 or NVFP4 the units, are those of this lane's top and low rows."""
    dtype: tl.constexpr = out.dtype.element_ty
    thread = thread_number() & 127
    lane, warp, buffers = thread & 31, thread >> 5, shared + M.ring_bytes + warpgroup * M.buffers * RESULT_BYTES
    for first in gl.static_range(0, M.tallest, 32):
        if first < item.rows:
            if first == 0 or M.buffers == 1:
                await_signals(OWN + warpgroup, 128)  # What the buffer held has left it.
            buffer = buffers + first // 32 % M.buffers * RESULT_BYTES
            if M.gate is None:
                own = buffer + ((lane >> 4) * 8 + (lane & 7)) * _PITCH + (lane >> 3 & 1) * 64 + warp * 16
                for sixteen in gl.static_range(0, min(32, M.tallest - first), 16):
                    operands = (own + sixteen * _PITCH,)  # type: tuple
                    for row in gl.static_range(first + sixteen, first + sixteen + 16, 8):
                        x, w = _totals(acc, row, biases, units, item, M), _of_own_rows(item.at + WEIGHTS_AT, row)
                        operands += (to_pair(x[0] * w[0], x[1] * w[1], dtype), to_pair(x[2] * w[0], x[3] * w[1], dtype))
                    ptx("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$1], {$2, $3, $4, $5};", operands)
                await_signals(OWN + warpgroup, 128)
                for sixteen in gl.static_range(0, min(32, M.tallest - first), 16):
                    ours, piece = sixteen + (thread >> 3), thread & 7
                    choice = ptx("ld.shared.b32 $0, [$1];", (item.at + INDICES_AT + 4 * (first + ours),))
                    to = out + (64 * slab + 8 * piece) + choice.to(gl.int64) * sizes.out_width
                    words = read_four_words(buffer + ours * _PITCH + 16 * piece)
                    ptx(_STORE, (to,) + words + ((first + ours < item.rows).to(gl.int32),))
            else:
                _write_activated(out, acc, biases, units, item, slab, buffer, warpgroup, sizes, first, M)
