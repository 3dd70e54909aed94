"""The direct kernel's loop over K."""

from typing import NamedTuple

import triton.language as tl

from ...common.base import axis_index, gl, gluon_jit, scale_offset
from ...common.epilogue import load_bias
from ...common.tiles import Tile
from ..common.decoder import decode_words, in_decoder_order, largest_small_scale, small_gain, wide_type
from ..common.ptx import WARP_ANY, hopper, in_any_thread, pair_larger_magnitude, ptx, thread_number, unpair
from ..common.rounding import SMALL_BINADE, activations, before_rounding, least_binade, round_small

_ADDRESS_REGISTERS = tl.constexpr(30)  # and the decoder's, beside the steps in flight and the accumulators
# Weights are read once, so they should be the first to leave L2.
_LOAD_ONCE = tl.constexpr("""{
    .reg .b64 policy;
    createpolicy.fractional.L2::evict_first.b64 policy, 1.0;
    ld.relaxed.cta.global.L2::cache_hint.v2.b32 {$0, $1}, [$2], policy;
}""")
_LOAD_FOUR_ONCE = tl.constexpr(_LOAD_ONCE.value.replace("v2.b32 {$0, $1}, [$2]", "v4.b32 {$0, $1, $2, $3}, [$4]"))


class Operands(NamedTuple):
    """A thread's share of a step: the addresses of its pairs, words and scale bytes, or those themselves.

    A tile has one or two *panels* of columns, each a power of two wide.
    """

    a: tl.tensor
    codes: tl.tuple  # for each panel
    scales: tl.tuple  # none for 16-bit weights, whose pairs then stand in for the codes


@gluon_jit
def own_indices(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Indices into what one thread holds: [1, ROWS, 1, 1, WIDTH] of [warp, row / 8, r, c, column]."""
    layout: tl.constexpr = gl.BlockedLayout(
        [1, ROWS, 1, 1, WIDTH], [1, 1, 8, 4, 1], [gl.num_warps(), 1, 1, 1, 1], [4, 3, 2, 1, 0]
    )
    return axis_index(ROWS, 1, 5, layout), axis_index(WIDTH, 4, 5, layout)


@gluon_jit
def _of_all_threads(own: tl.tensor) -> tl.tensor:
    """What the threads hold, as one [warp, row, c, column] tensor. Nothing moves."""
    whole = own.broadcast_to(gl.num_warps(), own.shape[1], 8, 4, own.shape[4])
    return whole.reshape(gl.num_warps(), 8 * own.shape[1], 4, own.shape[4])


@gluon_jit
def _load_in_order(pointers: tl.tensor, text: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Run a load of WIDTH words. ptxas keeps relaxed loads in order; plain ones it may delay past a wait."""
    constraints: tl.constexpr = "=r," * WIDTH + "l," * (WIDTH - 1) + "l"
    return gl.inline_asm_elementwise(text, constraints, [pointers], gl.int32, False, WIDTH)


@gluon_jit
def _load_direct(source: Operands, step: tl.tensor, D: tl.constexpr) -> Operands:
    """This thread's share of a step of A, B and the scales."""
    a, codes, scales = source
    WARPS: tl.constexpr = gl.num_warps()
    pairs = _load_in_order(a + step * (32 * WARPS), "ld.relaxed.cta.global.v4.b32 {$0, $1, $2, $3}, [$4];", 4)
    scales_at = scale_offset(0, step * (2 * WARPS), D.k)
    words, scale_bytes = (), ()  # type: tuple, tuple
    for panel in gl.static_range(len(codes)):
        if len(scales) == 0:
            words += (_load_in_order(codes[panel] + step * (32 * WARPS), _LOAD_FOUR_ONCE, 4),)
        else:
            words += (_load_in_order(codes[panel] + step * (128 * WARPS), _LOAD_ONCE, 2),)
            scale_bytes += (_load_in_order(scales[panel] + scales_at, "ld.relaxed.cta.global.u8 $0, [$1];", 1),)
    return Operands(pairs, words, scale_bytes)


@gluon_jit
def prefetch_sectors(pairs: tl.tensor) -> None:
    """Ask L2 for this thread's first step of 16-bit weights. More would delay the launch before."""
    _load_in_order(pairs, "prefetch.global.L2 [$4];", 4)


@gluon_jit
def _add_product(weights: tl.tensor, a: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`weights` are [warp, column, k], and `a` is [warp, k, row]. Eight columns leave half of each MMA empty."""
    if weights.shape[1] == 8:
        both = gl.join(weights, gl.zeros_like(weights)).permute(0, 3, 1, 2)
        weights = both.reshape(gl.num_warps(), 16, weights.shape[2])
    return hopper.mma_v2(
        gl.convert_layout(weights, gl.DotOperandLayout(0, total.type.layout, 2), assert_trivial=True),
        gl.convert_layout(a, gl.DotOperandLayout(1, total.type.layout, 2), assert_trivial=True),
        total,
    )


@gluon_jit
def _multiply_panel(
    words: tl.tensor, scale_bytes: tl.tensor, halves: tl.tuple, total: tl.tensor, D: tl.constexpr, SMALL: tl.constexpr
) -> tl.tensor:
    words = _of_all_threads(words)
    byte = gl.convert_layout(_of_all_threads(scale_bytes), words.type.layout, True)
    for u in gl.static_range(2):
        weights = decode_words(words, byte, u, SMALL, D).permute(0, 1, 3, 5, 2, 4)
        total = _add_product(weights.reshape(gl.num_warps(), words.shape[1], 32), halves[u], total)
    return total


@gluon_jit
def _as_loaded(pairs: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """All threads' `pairs` as [warp, row, k], in the order in which an MMA takes them without a move."""
    values = unpair(_of_all_threads(pairs), wide_type(D.bits, D.fp16))
    return values.permute(0, 1, 3, 2, 4).reshape(gl.num_warps(), 8 * pairs.shape[1], 64)


@gluon_jit
def _multiply_dense(pairs: tl.tensor, weights: tl.tuple, totals: tl.tuple, D: tl.constexpr) -> tl.tuple:
    a, added = _as_loaded(pairs, D).permute(0, 2, 1), ()  # type: tl.tensor, tuple
    for panel in gl.static_range(len(totals)):
        added += (_add_product(_as_loaded(weights[panel], D), a, totals[panel]),)
    return added


@gluon_jit
def _multiply_codes(
    loaded: Operands, totals: tl.tuple, large: tl.tensor, D: tl.constexpr, SMALL: tl.constexpr
) -> tl.tuple:
    """Add a step to each panel's total.

    SMALL needs small scales in B, and a rounded A below 2^122. If not, `large` passes `largest_small_scale`.
    """
    pairs, words, scale_bytes = loaded
    WARPS: tl.constexpr = gl.num_warps()
    pairs = before_rounding(pairs, D)
    for panel in gl.static_range(len(words) if SMALL else 0):
        large = gl.maximum(large, gl.max(scale_bytes[panel]))
    if SMALL:
        largest = gl.expand_dims(gl.reduce(pairs, 4, pair_larger_magnitude), 4)
        least = least_binade(largest, True)
        pairs = round_small(pairs, least)
        values = in_decoder_order(_of_all_threads(pairs).reshape(WARPS, D.block_m, 32), gl.bfloat16)
        large = gl.maximum(large, (gl.max(least) >> 24) + (largest_small_scale(gl.bfloat16) - SMALL_BINADE))
    else:
        values = activations(_of_all_threads(pairs).reshape(WARPS, D.block_m, 32), D)
    halves, added = gl.split(values.permute(0, 3, 2, 1)), ()  # type: tl.tuple, tuple
    for panel in gl.static_range(len(words)):
        added += (_multiply_panel(words[panel], scale_bytes[panel], halves, totals[panel], D, SMALL),)
    return added, large


@gluon_jit
def _multiply_step(
    loaded: Operands, totals: tl.tuple, large: tl.tensor, D: tl.constexpr, SMALL: tl.constexpr
) -> tl.tuple:
    a, codes, scales = loaded
    if len(scales) == 0:
        totals = _multiply_dense(a, codes, totals, D)
    else:
        totals, large = _multiply_codes(loaded, totals, large, D, SMALL)
    return totals, large


@gluon_jit
def _first_total(bias: tl.tensor, tile: Tile, COLUMNS: tl.constexpr, GAIN: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    mma: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1, 1], [1, 16, 8])
    total = gl.zeros([gl.num_warps(), max(COLUMNS, 16), D.block_m], gl.float32, mma)
    if bias is not None:
        total += load_bias(bias, tile, axis_index(max(COLUMNS, 16), 1, 3, mma), thread_number() < 32) * (1 / GAIN)
    return total


@gluon_jit
def direct_mainloop(
    source: Operands,
    bias: tl.tensor,
    tiles: tl.tuple,
    steps: tl.tensor,
    D: tl.constexpr,
    SMALL: tl.constexpr,
) -> tl.tuple:
    """For each panel, every warp's sum over its `steps`, as [warp, row, column]. Loads run ahead of the arithmetic."""
    DENSE: tl.constexpr = len(source.scales) == 0
    GAIN: tl.constexpr = 2.0 ** small_gain(gl.bfloat16) if SMALL and not DENSE else 1.0
    total = ()  # type: tuple
    for panel in gl.static_range(len(tiles)):
        total += (_first_total(bias, tiles[panel], 8 * source.codes[panel].shape[1], GAIN, D),)
    large, tile = gl.to_tensor(0), tiles[0]
    SHARED_STEPS: tl.constexpr = D.k // (64 * gl.num_warps())  # Only some warps have a step after these.
    STEPS: tl.constexpr = (D.k + 64 * gl.num_warps() - 1) // (64 * gl.num_warps())
    HELD: tl.constexpr = D.block_m + (8 if DENSE else 3) * D.block_n // 8  # registers for a step
    AHEAD: tl.constexpr = 2 if _ADDRESS_REGISTERS + 3 * HELD + D.block_m * D.block_n // 32 <= D.registers else 1
    # Inside a loop ptxas waits for all loads at once. So a short K is unrolled, if the registers allow.
    if SMALL and STEPS > 1 and (16 if DENSE else 8) >= STEPS and (AHEAD == 2 or D.block_n < 64):
        queued = ()  # type: tuple
        for step in gl.static_range(STEPS + AHEAD):
            if step < STEPS:
                queued += (_load_direct(source, step if step < STEPS - 1 else steps - 1, D),)
            # Every tile has rows. Where registers are short, that branch keeps ptxas from loading further ahead.
            if step >= AHEAD and (step - AHEAD < SHARED_STEPS or steps == STEPS) and (AHEAD == 2 or tile.rows > -step):
                total, large = _multiply_step(queued[step - AHEAD], total, large, D, SMALL)
    elif steps > 0:
        loaded = _load_direct(source, 0, D)
        for step in range(1, steps):
            following = _load_direct(source, step, D)
            total, large = _multiply_step(loaded, total, large, D, SMALL)
            loaded = following
        total, large = _multiply_step(loaded, total, large, D, SMALL)
    slices = ()  # type: tuple
    for panel in gl.static_range(len(tiles)):
        k_slice = total[panel].permute(0, 2, 1) * GAIN
        if source.codes[panel].shape[1] == 1:
            k_slice = gl.split(k_slice.reshape(gl.num_warps(), D.block_m, 2, 8).permute(0, 1, 3, 2))[0]
        slices += (k_slice,)
    return slices, large


@gluon_jit
def own_place() -> tl.tuple:
    """This thread's r, and which quarter of two groups it holds among those of a step."""
    thread = thread_number().to(gl.uint32)
    return thread >> 2 & 7, thread >> 5 << 2 | thread & 3


@gluon_jit
def own_steps(K: tl.constexpr) -> tl.tensor:
    WARPS: tl.constexpr = gl.num_warps()
    steps = gl.to_tensor(K // (64 * WARPS))
    if K % (64 * WARPS) != 0:  # The vote shows ptxas that a warp's lanes agree.
        steps += ptx(WARP_ANY, ((thread_number().to(gl.uint32) < K // 2 % (32 * WARPS)).to(gl.int32),))
    return steps


@gluon_jit
def needs_general_decoder(large: tl.tensor) -> tl.tensor:
    """Whether any thread of the CTA met a value beyond the SMALL arithmetic."""
    return in_any_thread(large > largest_small_scale(gl.bfloat16))
