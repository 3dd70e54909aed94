"""The direct kernel."""

import dataclasses

import triton.language as tl

from ...common.base import axis_index, code_offset, gl, gluon_jit
from ...common.epilogue import load_bias
from ...common.scales import row_bytes, row_scale_at, scale_at
from ...common.tiles import Tile, this_tile
from ..common.pdl import await_earlier_launches, let_next_launch_start, prefetch
from ..common.ptx import ptx, thread_number, warp_number
from ..common.store import store_slices
from .mainloop import (
    Operands,
    direct_mainloop,
    needs_general_decoder,
    own_indices,
    own_place,
    own_scale,
    own_steps,
    prefetch_sectors,
    prefetch_steps,
)


@dataclasses.dataclass(frozen=True)
class Sizes:
    k: int
    bits: int
    fp16: bool
    format: str
    repacked: bool
    block_m: int
    block_n: int
    first_panel: int  # the rest of the columns are the second
    ahead: int  # steps of B that are on their way to L2
    pdl: bool
    registers: int
    unrolled: int = 8  # the most steps that go without a loop


@gluon_jit
def _store_panels(out: tl.tensor, slices: tl.tuple, tiles: tl.tuple) -> None:
    for panel in gl.static_range(len(tiles)):
        store_slices(out, slices[panel], tiles[panel])


@gluon_jit
def _columns_of(slices: tl.tensor) -> tl.tensor:
    layout: tl.constexpr = slices.type.layout
    return axis_index(slices.shape[2], 2, 3, layout)


@gluon_jit
def _row_scaled(slices: tl.tuple, scales: tl.tensor, bias: tl.tensor, tiles: tl.tuple, K: tl.constexpr) -> tl.tuple:
    """NVFP4's sums at their true size, and only then with the bias."""
    scaled = ()  # type: tuple
    for panel in gl.static_range(len(tiles)):
        tile, total = tiles[panel], slices[panel]
        column = _columns_of(total)
        total *= gl.load(row_scale_at(scales, gl.minimum(tile.first_column + column, tile.width - 1), K))
        scaled += (total if bias is None else total + load_bias(bias, tile, column, thread_number() < 32),)
    return scaled


@gluon_jit
def _packed_panel(
    codes: tl.tensor, scales: tl.tensor, first: tl.tensor, warp: tl.tensor, COLUMNS: tl.constexpr, D: tl.constexpr
) -> tl.tuple:
    """The addresses of the panel's first strip, and of this thread's first words and scales."""
    r, quarter = own_place()
    strip = codes + (first & -16) * (D.k // 8)
    eighth, word = own_indices(COLUMNS // 8, 2)
    words = strip + (quarter // 2 * 64 + (r + (first & 8)) * 4 + quarter % 2 * 2)
    own_scales = scales + (scale_at(first, 0, D.k, D.format) + own_scale(r, quarter, D))
    if D.ahead > 0:
        size = row_bytes(D.k, D.format) * max(COLUMNS, 32)
        prefetch(scales + scale_at(first & -32, 0, D.k, D.format), size, warp == gl.num_warps() - 1)
    elif D.format == "nvfp4":
        ptx("prefetch.global.L2 [$1];", (row_scale_at(scales, first, D.k),))
    words += code_offset(8 * eighth, 0, D.k) // 4 + word
    return strip, words, own_scales + scale_at(8 * own_indices(COLUMNS // 8, 1)[0], 0, D.k, D.format)


@gluon_jit
def _in_two_runs(pair: tl.tensor) -> tl.tensor:
    """Four lanes read 64 bytes of 16-bit weights together, and A to match."""
    return (pair & 3) + 4 * (pair & 4)


@gluon_jit
def _dense_panel(
    pairs: tl.tensor, first: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    """The addresses of this thread's rows of row-major 16-bit weights."""
    eighth, pair = own_indices(COLUMNS // 8, 8)
    return pairs + gl.minimum(first + own_place()[0] + 8 * eighth, width - 1) * (K // 2) + _in_two_runs(pair)


@gluon_jit(do_not_specialize=["m"])
def direct_kernel(
    a: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    width: tl.tensor,
    D: tl.constexpr,
) -> None:
    """A CTA holds a tile of C; its warps take turns along K, two groups each.

    Lane 4 r + c holds quarter c of those 64 values, for rows r, r + 8, ... of both A and B.
    Without `scales`, the `codes` are row-major weights in A's type.
    Only the final sum over the warps goes through shared memory. All tiles' first panels lie before the second ones.
    """
    WARPS: tl.constexpr = gl.num_warps()
    K: tl.constexpr = D.k
    PANELS: tl.constexpr = (D.first_panel, D.block_n - D.first_panel)
    tile = this_tile(m, width, D.block_m, D.first_panel)
    second = Tile(
        tile.first_row, tile.rows, gl.num_programs(1) * PANELS[0] + gl.program_id(1) * PANELS[1], width, tile.split
    )
    tiles = (tile, second) if PANELS[1] > 0 else (tile,)

    r, quarter = own_place()
    warp = warp_number() if D.ahead > 0 else 0
    row, pair = own_indices(D.block_m // 8, 8)
    if scales is None:
        pair, own = _in_two_runs(pair), quarter // 4 * 32 + quarter % 4 * 4
    else:
        own = 8 * quarter
    strips, words, scale_bytes = (), (), ()  # type: tuple, tuple, tuple
    for panel in gl.static_range(len(tiles)):
        first = gl.minimum(tiles[panel].first_column, width - 1 & -PANELS[panel]) if panel else tile.first_column
        first = first.to(gl.uint32).to(gl.int64)
        if scales is None:
            words += (_dense_panel(codes + own, first, width, PANELS[panel], K),)
            prefetch_sectors(words[panel])
        else:
            strip, own_words, own_scales = _packed_panel(codes, scales, first, warp, PANELS[panel], D)
            strips, words, scale_bytes = strips + (strip,), words + (own_words,), scale_bytes + (own_scales,)
        if (D.ahead > 0 or scales is None) and bias is not None:
            ptx("prefetch.global.L2 [$1];", (bias + gl.minimum(first, width - 1),))
    row = tile.first_row + gl.minimum(r.to(gl.int32) + 8 * row, tile.rows - 1)
    source = Operands(a + own + row.to(gl.int64) * (K // 2) + pair, words, scale_bytes)
    if D.ahead > 0:
        prefetch_steps(strips, source, 0, min(D.ahead, (K + 64 * WARPS - 1) // (64 * WARPS)), warp, D)

    steps = own_steps(K)
    if D.pdl:
        await_earlier_launches()
        let_next_launch_start()
    if D.format == "nvfp4":
        slices = direct_mainloop(source, strips, None, tiles, steps, D, True)[0]
        _store_panels(out, _row_scaled(slices, scales, bias, tiles, K), tiles)
    else:  # The cheaper arithmetic is tried first. A CTA that met a large value writes its tile again.
        slices, large = direct_mainloop(source, strips, bias, tiles, steps, D, True)
        _store_panels(out, slices, tiles)
        if scales is not None and needs_general_decoder(large, D):
            _store_panels(out, direct_mainloop(source, strips, bias, tiles, steps, D, False)[0], tiles)
