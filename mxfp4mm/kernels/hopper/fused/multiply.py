"""A warp's strip of B. Lane 4 r + c holds its rows 2 r and 2 r + 1.

The codes come through a ring of the warp's own. Two strips share their scales, which all come first.
"""

from typing import NamedTuple

import triton.language as tl

from ...common.base import gl, gluon_jit
from ...common.scales import row_bytes
from ...common.tiles import Tile
from ..common.chunks import decode_half, own_scale, read_scales, row_place
from ..common.copies import await_copies, copy, end_copies
from ..common.ptx import further, ptx, read_four_words, read_matrices
from ..common.wgmma import batch_text, finish_mmas, update, zero_accumulators
from .layout import STRIP_BYTES, Place


class Strip(NamedTuple):
    """Where a lane copies from, at the start of its CTA's split, and where the scales land and it reads them."""

    codes: tl.tensor
    scales: tl.tensor
    scales_at: tl.tensor
    own_scales_at: tl.tensor


@gluon_jit
def own_strip(codes: tl.tensor, scales: tl.tensor, tile: Tile, place: Place, F: tl.constexpr) -> Strip:
    """One past N is one of the last two again."""
    row = gl.minimum(tile.first_column + 16 * place.warp, (tile.width + 63 & -64) - 32 + 16 * (place.warp & 1))
    codes = further(codes + (place.first_chunk * STRIP_BYTES + 16 * place.lane), row, F.k // 2)
    scales = further(scales + 256 * (place.first_chunk >> 1), row & -32, row_bytes(F.k, "mxfp4"))
    at = place.shared + F.scales_at + (place.warp >> 1) * F.scales_pitch
    return Strip(codes, scales, at, at + own_scale(F) + row_place(16 * (place.warp & 1) + 2 * (place.lane >> 2)))


@gluon_jit
def _copied_scales(first: tl.tensor, place: Place, F: tl.constexpr) -> tl.tuple:
    """Where this lane's sixteen bytes lie, whether it has any, and the group of its first."""
    own = first + 512 * (place.warp & 1) + 16 * place.lane
    group = 8 * ((place.first_chunk >> 1) + (own >> 8)) + (own >> 6 & 3)
    return own, (place.warp < F.strips) & (own < F.scales_pitch) & (group < F.k // 32), group


@gluon_jit
def copy_scales(strip: Strip, place: Place, F: tl.constexpr) -> None:
    for first in gl.static_range(0, F.scales_pitch, 1024):
        own, exists, _ = _copied_scales(first, place, F)
        copy(strip.scales_at + own, strip.scales + own, exists)


@gluon_jit
def has_large_scale(strip: Strip, place: Place, F: tl.constexpr) -> tl.tensor:
    """Whether this lane copied a byte from 128. Padding does not count."""
    found = gl.to_tensor(0)
    for first in gl.static_range(0, F.scales_pitch, 1024):
        own, exists, group = _copied_scales(first, place, F)
        if exists:
            words = read_four_words(strip.scales_at + own)
            found |= (words[0] | words[1] | words[2] | words[3]) & gl.where(group + 4 < F.k // 32, -1, 0xFFFF)
    return (found | found >> 16) & 0x8080 != 0


@gluon_jit
def _stage_at(chunk: tl.tensor, place: Place, F: tl.constexpr) -> tl.tensor:
    return place.shared + F.codes_at + place.warp * STRIP_BYTES + chunk % F.stages * (F.strips * STRIP_BYTES)


@gluon_jit
def _slot(row: tl.tensor) -> tl.tensor:
    """Swizzled, so that the reads of eight even rows miss each other."""
    return (row ^ row >> 3 & 1) * 16


@gluon_jit
def copy_codes(strip: Strip, chunk: tl.tensor, place: Place, F: tl.constexpr) -> None:
    if chunk < F.chunks:
        to, left = _stage_at(chunk, place, F) + _slot(place.lane), F.k - 128 * (place.first_chunk + chunk)
        for half in gl.static_range(2):
            exists = (place.warp < F.strips) & ((left > 64 * half) | (chunk < F.whole_chunks))
            copy(to + 512 * half, strip.codes + (chunk * STRIP_BYTES + 512 * half), exists)
    end_copies()


@gluon_jit
def _read_chunk(strip: Strip, chunk: tl.tensor, place: Place, F: tl.constexpr) -> tl.tuple:
    """The words of each half, and the scales."""
    lane, number = place.lane, (place.first_chunk & 1) + chunk
    scales = read_scales(strip.own_scales_at + 256 * (number >> 1), number, (0, 4), F)
    is_real = (4 * (place.first_chunk + chunk) + (lane & 3) < F.k // 32) | (chunk < F.whole_chunks)
    scales = gl.where(is_real, scales[0], 0), gl.where(is_real, scales[1], 0)  # The others may read as NaN.
    await_copies(F.stages - 1)
    at = _stage_at(chunk, place, F) + _slot((lane & 16) + 2 * (lane & 7) + (lane >> 3 & 1))
    return (read_matrices(at), read_matrices(at + 512)), scales


@gluon_jit
def _add_chunk(
    acc: tl.tuple, read: tl.tuple, strip: Strip, chunk: tl.tensor, place: Place, F: tl.constexpr, SMALL: tl.constexpr
) -> tl.tuple:
    """The new sums, and the next chunk as `read`."""
    words, scales = read
    rows = (place.shared >> 4) + chunk * (16 * F.block_m)
    for half in gl.static_range(2):
        weights = decode_half(words[half], scales, not SMALL, 2 * half, F)
        acc = update(batch_text("bf16", F.block_m, 4 * half, 4, True), acc, weights + (rows,))
        if half == 0 and chunk + 1 < F.chunks:
            ptx("bar.warp.sync -1;", ())  # Other lanes have read what this one overwrites.
            copy_codes(strip, chunk + F.stages, place, F)
            read = _read_chunk(strip, chunk + 1, place, F)
    return acc, read


@gluon_jit
def multiply_strip(strip: Strip, place: Place, F: tl.constexpr, SMALL: tl.constexpr) -> tl.tuple:
    acc, read = zero_accumulators(F.block_m), _read_chunk(strip, 0, place, F)
    if SMALL:
        for unrolled in gl.static_range(F.chunks):
            acc, read = _add_chunk(acc, read, strip, unrolled, place, F, SMALL)
    else:
        for chunk in range(F.chunks):
            acc, read = _add_chunk(acc, read, strip, chunk, place, F, SMALL)
    return finish_mmas(acc)
