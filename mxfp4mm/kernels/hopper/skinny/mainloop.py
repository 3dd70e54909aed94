"""The skinny kernels' loop over K. Warps take turns, a chunk each."""

import triton.language as tl

from ...common.base import gl, gluon_jit
from ..common.chunks import add_group, decode_half, has_large, own_scale, read_scales
from ..common.copies import await_copies, end_copies
from ..common.decoder import pairs_in_decoder_order
from ..common.ptx import ptx, read_four_words, read_matrices, thread_number
from ..common.wgmma import zero_accumulators
from .ring import STAGES, Source, fill, piece_at


@gluon_jit
def _add_half(
    acc: tl.tuple,
    at: tl.tuple,
    scales: tl.tuple,
    is_large: tl.tensor,
    HALF: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """`at` is where this lane reads the codes, and an even and an odd group of A."""
    EIGHTS: tl.constexpr = len(acc[0])
    pairs, added = (), ()  # type: tuple, tuple
    for i in gl.static_range(2 * EIGHTS):
        group = at[1 + i % 2] + 128 * T.rows * HALF + i // 2 * 1024
        words = read_matrices(group) if T.layout == "repacked" else read_four_words(group)
        pairs += (pairs_in_decoder_order(words) if T.layout == "nibbles" else words,)
    for strip in gl.static_range(T.strips):
        words = read_matrices(at[0] + 1024 * strip + 512 * HALF)
        weights, sums = decode_half(words, scales[strip], is_large, 2 * HALF, T), ()  # type: tuple, tuple
        for eight in gl.static_range(EIGHTS):
            first = add_group(acc[strip][eight], weights[:8], pairs[2 * eight], T)
            sums += (add_group(first, weights[8:], pairs[2 * eight + 1], T),)
        added += (sums,)
    return added


@gluon_jit
def _add_step(
    acc: tl.tuple, stage: tl.tensor, own: tl.tuple, source: Source, step: tl.tensor, T: tl.constexpr
) -> tl.tuple:
    chunk, scales, every = source.chunk + step * source.warps, (), ()  # type: tl.tensor, tuple, tuple
    for strip in gl.static_range(T.strips):
        scales += (read_scales(stage + own[3], chunk, source.scale_places[strip], T),)
        every += scales[strip]
    is_large, is_whole = has_large(every, T), T.whole or source.left - step * (128 * source.warps) > 64
    at = (stage + own[0], own[1], own[2]) if T.is_lean else (stage + own[0], stage + own[1], stage + own[2])
    if not T.is_lean and is_whole and not is_large:  # One block lets ptxas hide the MMAs' latency, for more registers.
        acc = _add_half(_add_half(acc, at, scales, False, 0, T), at, scales, False, 1, T)
    else:
        acc = _add_half(acc, at, scales, is_large, 0, T)
        if is_whole:
            acc = _add_half(acc, at, scales, is_large, 1, T)
    return acc


@gluon_jit
def fill_ring(source: Source, ring: tl.tensor, WEIGHTS: tl.constexpr, ROWS: tl.constexpr, T: tl.constexpr) -> None:
    """Before the loop, both must be on their way, and the ROWS not before the WEIGHTS."""
    for step in gl.static_range(STAGES):
        stage = ring + step * T.stage_bytes
        fill(stage, source, step, thread_number() & 31, WEIGHTS, ROWS and (step == 0 or not T.is_lean), T)
        if ROWS:
            end_copies()


@gluon_jit
def skinny_mainloop(source: Source, ring: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """This warp's sums, as [strip][eight rows of A][four accumulators]. Those of rows that it lacks are arbitrary."""
    lane = thread_number() & 31
    row, piece = (lane, lane >> 3) if T.layout == "repacked" else (lane >> 2, lane & 3)
    even = T.rows_at + piece_at(row & min(T.rows, 8) - 1, piece)
    rows = (ring + even, ring + (even ^ 64)) if T.is_lean else (even, even ^ 64)
    own = 16 * lane, rows[0], rows[1], 1024 * T.strips + own_scale(T) + (lane >> 2) * 4
    acc, stage = ((zero_accumulators(8),) * ((T.rows + 7) // 8),) * T.strips, ring
    for step in range((source.left + 128 * source.warps - 1) // (128 * source.warps)):
        await_copies(STAGES - 1)
        acc = _add_step(acc, stage, own, source, step, T)
        ptx("bar.warp.sync -1;", ())  # Other lanes have read what this one overwrites.
        if T.is_lean:
            fill(ring, source, step + 1, lane, False, True, T)
            end_copies()
        fill(stage, source, step + STAGES, lane, True, not T.is_lean, T)
        end_copies()
        stage = gl.where(stage == ring + (STAGES - 1) * T.stage_bytes, ring, stage + T.stage_bytes)
    return acc
