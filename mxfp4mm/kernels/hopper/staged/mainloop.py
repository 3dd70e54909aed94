"""The staged kernel's loops over K. The MMAs of one batch run while the next is decoded."""

import triton.language as tl

from ...common.base import gl, gluon_jit
from ..common.chunks import decode_half
from ..common.decoder import LARGEST_PLAIN_SCALE, largest_small_scale, small_gain, wide_pairs, wide_type
from ..common.lookup import E4M3_SHIFTS, E4M3_UNIT_SHIFT, FIRST_SHIFT, e4m3_table, look_up, row_maximum
from ..common.ptx import hopper, ptx, read_four_words, thread_number, write_four_words
from ..common.wgmma import batch_text, finish_mmas, update, zero_accumulators
from .rings import Place, Source, Weights, await_atoms, copy_atoms, copy_weights, fill_rings, meet_warps, read_weights

# Bytes $3 of the e4m3 words $1 and $2, times $4, as a pair of bf16.
_WIDEN_PAIR = tl.constexpr("""{
    .reg .b16 x, y;
    .reg .f32 low, high;
    prmt.b32 $0, $1, $2, $3;
    mov.b32 {x, y}, $0;
    cvt.rn.f16x2.e4m3x2 $0, x;
    mov.b32 {x, y}, $0;
    cvt.f32.f16 low, x;
    cvt.f32.f16 high, y;
    mul.f32 low, low, $4;
    mul.f32 high, high, $4;
    cvt.rn.bf16x2.f32 $0, high, low;
}""")


@gluon_jit
def _decode(weights: Weights, lowest: tl.tensor, PLACE: tl.constexpr, T: tl.constexpr, FAST: tl.constexpr) -> tl.tuple:
    """A row's two words for the chunk's MMA number PLACE."""
    if T.bits == 8 and FAST:
        decoded = look_up(weights.words[PLACE], e4m3_table(weights.scale - lowest), T.layout)
    else:
        word = weights.words[PLACE % 4]
        decoded = wide_pairs(word, weights.scale, PLACE // 4, PLACE // 2 % 2, FAST, T)
    return decoded


@gluon_jit
def _widen_atoms(stage: tl.tensor, U: tl.constexpr, token_scales: tl.tensor, place: Place, T: tl.constexpr) -> None:
    """Write half U of each chunk of a stage of e4m3 as 16-bit atoms, into the spare stage.

    A thread holds half a row of an atom at a time: its pieces h, which become the pieces p.
    """
    meet_warps(T)
    for half in range(place.thread, T.a_stage_bytes // 32, 32 * T.warps):
        at = place.shared + ((32 * half) ^ ((half << 2) & 48))  # the 64-byte swizzle
        scale = gl.load(token_scales + gl.cast(half >> 1, gl.uint32) % T.block_m).to(gl.int32, bitcast=True)
        pieces = read_four_words(at + stage * T.a_stage_bytes), read_four_words((at ^ 16) + stage * T.a_stage_bytes)
        for p in gl.static_range(2):
            to, words = (at ^ 16 * p) + T.spare_stage, ()  # type: tl.tensor, tuple
            for c in gl.static_range(4):
                words += (
                    ptx(_WIDEN_PAIR, (pieces[0][c], pieces[1][c], gl.to_tensor(0x40 + 0x11 * (2 * U + p)), scale)),
                )
            write_four_words(to, words)
    hopper.fence_async_shared()
    meet_warps(T)


@gluon_jit
def _step(
    acc: tl.tuple,
    rows: tl.tuple,
    lowest: tl.tuple,
    lap: tl.tensor,
    stage: tl.tensor,
    token_scales: tl.tensor,
    source: Source,
    place: Place,
    T: tl.constexpr,
    FAST: tl.constexpr,
) -> tl.tuple:
    """Multiply one step, and meanwhile refill the rings and read the next step's `rows` of B.

    FAST is e4m3 for 8 bits, and else the SMALL decoder.
    """
    E4M3: tl.constexpr = T.bits == 8 and FAST
    WIDENED: tl.constexpr = T.bits == 8 and not FAST
    BATCH: tl.constexpr = 2 if E4M3 else 4
    KIND: tl.constexpr = "e4m3" if E4M3 else "f16" if T.fp16 else "bf16"
    step = lap * T.stages + stage
    atoms = (place.shared >> 4) + ((T.stages if WIDENED else stage) * T.slices + place.k_slice) * (T.bits * T.block_m)
    for first in gl.static_range(0, 4 if E4M3 else 8, BATCH):
        if T.repacked:
            operands = decode_half(rows[0][first : first + 4], rows[1], not FAST, first // 2, T)
        else:
            operands = ()
            for i in gl.static_range(first, first + BATCH):
                top, low = _decode(rows[0], lowest[0], i, T, FAST), _decode(rows[1], lowest[1], i, T, FAST)
                operands += (top[0], low[0], top[1], low[1])
        if first == 0:
            await_atoms(stage, lap if FAST else lap + (source.steps + T.stages - 1 - stage) // T.stages, place, T)
        else:  # With this before the decoding, 16 bits take up to 8% longer.
            meet_warps(T)  # Only this step's MMAs are in flight now, so the last step's atoms are free.
        if WIDENED:
            acc = finish_mmas(acc)
            _widen_atoms(stage, first // BATCH, token_scales, place, T)
        acc = update(
            batch_text(KIND, T.block_m, 0 if WIDENED else first, BATCH, T.repacked),
            acc,
            operands + (atoms,),
        )
        if first == 0:
            copy_weights(source, (lap + 1) * T.stages, stage, place, T)
            following = read_weights(source, step + 1, (stage + 1) % T.stages, place, T)
        else:
            copy_atoms(source, step + T.stages - 1, (stage + T.stages - 1) % T.stages, place, T)
        if T.waits:
            acc = finish_mmas(acc)
    return acc, following


@gluon_jit
def _lowest_scale(weights: Weights) -> tl.tensor:
    """The row's scale byte at e4m3's lowest shift. The bounds keep its accumulators inside fp32."""
    return row_maximum(gl.minimum(gl.maximum(weights.scale, 40), 200) - FIRST_SHIFT)


@gluon_jit
def _highest(so_far: tl.tensor, rows: tl.tuple, lowest: tl.tuple, T: tl.constexpr) -> tl.tensor:
    """The highest scale, or with 8 bits the highest shift, unsigned. A group of zero bits, as in padding, has none."""
    for i in gl.static_range(2 if T.format == "mxfp4" else 0):
        words, scale = (rows[0], rows[1][i]) if T.repacked else rows[i]
        higher = gl.maximum(so_far, (scale - lowest[i]).to(gl.uint32))
        so_far = (
            gl.where(words[0] | words[1] | words[2] | words[3] | scale == 0, so_far, higher) if T.bits == 8 else higher
        )
    return so_far


@gluon_jit
def _afresh(place: Place) -> Place:
    """Or else a later loop's addresses would hold registers all through the first."""
    return Place(place.shared, thread_number(), place.k_slice)


@gluon_jit
def _opaque(value: tl.tensor) -> tl.tensor:
    """Or else ptxas would keep what the first fill made of it, for the second."""
    return ptx("shfl.sync.bfly.b32 $0, $1, 0, 31, -1;", (value,))


@gluon_jit
def fast_mainloop(source: Source, place: Place, T: tl.constexpr) -> tl.tuple:
    """The accumulators by the fast decoder, the units of this lane's two rows, and whether a scale spoilt them."""
    acc, rows, highest = (
        zero_accumulators(T.block_m),
        read_weights(source, 0, 0, place, T),
        gl.to_tensor(0).to(gl.uint32),
    )
    lowest = (_lowest_scale(rows[0]), _lowest_scale(rows[1])) if T.bits == 8 else (0, 0)
    laps = source.steps // T.stages
    for lap in range(laps):
        for stage in gl.static_range(T.stages):  # Unrolled, each stage's addresses are constants.
            highest = _highest(highest, rows, lowest, T)
            acc, rows = _step(acc, rows, lowest, lap, stage, None, source, place, T, True)
    acc = finish_mmas(acc)  # or ptxas needs more registers
    place = _afresh(place)
    for left in range(source.steps - laps * T.stages):
        highest = _highest(highest, rows, lowest, T)
        acc, rows = _step(acc, rows, lowest, laps, left, None, source, place, T, True)
    dtype: tl.constexpr = wide_type(16, T.fp16)
    if T.bits == 8:
        top, low = lowest[0] + E4M3_UNIT_SHIFT << 23, lowest[1] + E4M3_UNIT_SHIFT << 23
        units, misfit = (top.to(gl.float32, bitcast=True), low.to(gl.float32, bitcast=True)), highest >= E4M3_SHIFTS
    elif T.repacked and T.format == "mxfp4":
        units, misfit = (gl.to_tensor(1.0),) * 2, highest > LARGEST_PLAIN_SCALE
    else:
        units, misfit = (gl.to_tensor(2.0 ** small_gain(dtype, T.format)),) * 2, highest > largest_small_scale(dtype)
    return finish_mmas(acc), units, misfit


@gluon_jit
def general_mainloop(token_scales: tl.tensor, source: Source, place: Place, T: tl.constexpr) -> tl.tuple:
    """The true accumulators over again, for any scales."""
    ptx("cp.async.wait_group 0;", ())
    place, chunk, filled = _afresh(place), _opaque(source.first_chunk), _opaque(source.filled_steps)
    source = Source(
        source.a, source.top_codes, source.low_codes, source.scales, chunk, filled, source.steps, source.atom_steps
    )
    fill_rings(source, place, T)
    acc, rows = zero_accumulators(T.block_m), read_weights(source, 0, 0, place, T)
    for step in range(source.steps):
        lap, stage = step // T.stages, step % T.stages
        acc, rows = _step(acc, rows, (0, 0), lap, stage, token_scales, source, place, T, False)
    acc = finish_mmas(acc)
    meet_warps(T)  # The accumulators will overwrite the rings.
    return acc
