"""A warp's *pieces* of A: the same eight rows of every so many chunks. It rounds them where they land."""

from typing import NamedTuple

import triton.language as tl

from ...common.base import gl, gluon_jit
from ...common.tiles import Tile
from ..common.copies import end_copies
from ..common.decoder import pairs_in_decoder_order
from ..common.ptx import further, ptx, read_four_words, write_four_words
from ..common.rounding import round_group
from .layout import Place

# Each half of a chunk has its size, which past K is 0. The copy then writes zeros.
_COPY_PIECE = tl.constexpr("""cp.async.cg.shared.global [$1], [$5], 16, $7;
    cp.async.cg.shared.global [$2], [$5 + 128], 16, $8;
    cp.async.cg.shared.global [$3], [$6], 16, $7;
    cp.async.cg.shared.global [$4], [$6 + 128], 16, $8;""")


class _Piece(NamedTuple):
    exists: tl.tensor
    chunk: tl.tensor
    first_row: tl.tensor
    at: tl.tensor


@gluon_jit
def _piece(turn: tl.tensor, place: Place, F: tl.constexpr) -> _Piece:
    AT_ONCE: tl.constexpr = 8 * gl.num_warps() // F.block_m  # chunks
    chunk = turn * AT_ONCE + (place.warp.to(gl.uint32) // (F.block_m // 8) & AT_ONCE - 1).to(gl.int32)
    first_row = 8 * place.warp & F.block_m - 1
    return _Piece(chunk < F.chunks, chunk, first_row, place.shared + chunk * (256 * F.block_m) + 128 * first_row)


@gluon_jit
def copy_pieces(a: tl.tensor, tile: Tile, place: Place, F: tl.constexpr) -> None:
    """The second split holds the halves of the tile's rows the other way round, so that each finishes its first."""
    lane, first = place.lane, _piece(0, place, F)
    a += (64 * (place.first_chunk + first.chunk) + 4 * (lane & 7)).to(gl.uint32)
    row = (first.first_row ^ tile.split * (F.block_m // 2)) + (lane >> 3)
    top = further(a, tile.first_row + gl.minimum(row, tile.rows - 1), 2 * F.k)
    low = further(a, tile.first_row + gl.minimum(row + 4, tile.rows - 1), 2 * F.k)
    for turn in gl.static_range(F.pieces):
        exists, chunk, _, at = _piece(turn, place, F)
        at += (lane ^ lane >> 3) * 16
        places = at, at + 128 * F.block_m, (at ^ 64) + 512, (at ^ 64) + (512 + 128 * F.block_m)
        left, sizes = F.k - 128 * (place.first_chunk + chunk), ()  # type: tl.tensor, tuple
        for half in gl.static_range(2):
            sizes += (gl.where((chunk < F.whole_chunks) | (left > 64 * half), 16, 0),)
        if exists:
            ptx(_COPY_PIECE, places + (top + 64 * (chunk - first.chunk), low + 64 * (chunk - first.chunk)) + sizes)
        end_copies()


@gluon_jit
def round_piece(turn: tl.tensor, place: Place, F: tl.constexpr, SMALL: tl.constexpr) -> tl.tensor:
    """Whether SMALL met a value that it cannot round. Lane 8 g + r holds group g of row r."""
    exists, _, _, at = _piece(turn, place, F)
    own = (place.lane >> 4) * (128 * F.block_m) + (place.lane & 7) * 128 + (place.lane >> 1 & 4 ^ place.lane & 7) * 16
    is_large = gl.to_tensor(False)
    if exists:
        pairs, words = (), ()  # type: tuple, tuple
        for c in gl.static_range(4):
            pairs += read_four_words(at + (own ^ 16 * c))
        rounded, is_large = round_group(pairs, F.reads_fp16, SMALL)
        for c in gl.static_range(4):
            words += pairs_in_decoder_order(rounded[4 * c : 4 * c + 4])
        for i in gl.static_range(4):
            write_four_words(at + (own ^ 16 * i), words[i::4])
    return is_large
