"""The fused kernel."""

import triton.language as tl

from ...common.base import gl, gluon_jit
from ...common.epilogue import load_bias
from ...common.tiles import Tile
from ..common.copies import await_copies
from ..common.pdl import await_earlier_launches, let_next_launch_start
from ..common.ptx import (
    block_barrier,
    claim_shared_memory,
    hopper,
    in_any_thread,
    ptx,
    shared_start,
    thread_number,
    warp_number,
)
from ..common.wgmma import biased
from .layout import Place
from .multiply import Strip, copy_codes, copy_scales, has_large_scale, multiply_strip, own_strip
from .rounding import copy_pieces, round_piece
from .write import open_inbox, write_strip


@gluon_jit
def _round_small(strip: Strip, place: Place, F: tl.constexpr) -> tl.tensor:
    """Whether any thread of the CTA met a value or a scale beyond the cheaper arithmetic."""
    is_large = gl.to_tensor(False)
    for turn in gl.static_range(F.pieces):
        await_copies(F.stages - 1)
        copy_codes(strip, turn + F.stages - F.pieces, place, F)
        is_large |= round_piece(turn, place, F, True)
    await_copies(F.stages - 1)
    is_large |= has_large_scale(strip, place, F)
    hopper.fence_async_shared()
    return in_any_thread(is_large)


@gluon_jit
def _round_again(a: tl.tensor, tile: Tile, place: Place, F: tl.constexpr) -> None:
    copy_pieces(a, tile, place, F)
    await_copies(0)
    for turn in range(F.pieces):
        round_piece(turn, place, F, False)
    hopper.fence_async_shared()
    block_barrier()


@gluon_jit
def _finish(
    bias: tl.tensor, out: tl.tensor, strip: Strip, tile: Tile, place: Place, F: tl.constexpr, SMALL: tl.constexpr
) -> None:
    if place.warp < F.strips:
        top = 16 * place.warp + 2 * (place.lane >> 2)
        biases = () if bias is None else (load_bias(bias, tile, top, True), load_bias(bias, tile, top + 1, True))
        write_strip(out, biased(multiply_strip(strip, place, F, SMALL), biases), tile, place, F)


@gluon_jit(do_not_specialize=["m", "width"])
def fused_kernel(
    a: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    width: tl.tensor,
    F: tl.constexpr,
) -> None:
    """A CTA holds a tile of C, and its rows of A all along its split of K. The grid is (splits, rows, columns).

    All warps round A, and then each of the first multiplies a strip of B. Two splits are a cluster.
    """
    split, first_row = gl.program_id(0) if F.splits > 1 else gl.to_tensor(0), gl.program_id(1) * F.block_m
    tile = Tile(first_row, m - first_row, gl.program_id(2) * (16 * F.strips), width, split)
    place = Place(split * F.chunks, shared_start(), warp_number(), thread_number() & 31)
    if F.pdl:
        await_earlier_launches()
        let_next_launch_start()
    copy_pieces(a, tile, place, F)
    if tile.rows < 0:  # Never. With this and a fresh lane, ptxas leaves B's addresses until after A's copies.
        ptx("exit;", ())
    strip = own_strip(codes, scales, tile, Place(place.first_chunk, place.shared, place.warp, thread_number() & 31), F)
    copy_scales(strip, place, F)
    for chunk in gl.static_range(F.stages - F.pieces):
        copy_codes(strip, chunk, place, F)
    claim_shared_memory(F.shared_bytes)
    if F.splits > 1:
        open_inbox(place, F)
    if not _round_small(strip, place, F):
        _finish(bias, out, strip, tile, place, F, True)
    else:
        _round_again(a, tile, place, F)
        _finish(bias, out, strip, tile, place, F, False)
