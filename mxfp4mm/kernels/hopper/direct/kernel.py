"""The direct kernel."""

import dataclasses

import triton.language as tl

from ...common.base import code_offset, gl, gluon_jit, scale_offset, sum_slices
from ...common.epilogue import store
from ...common.problem import Layer
from ...common.tiles import Tile, this_tile
from ..common.pdl import await_earlier_launches, let_next_launch_start
from ..common.ptx import ptx
from .mainloop import (
    Operands,
    direct_mainloop,
    needs_general_decoder,
    own_indices,
    own_place,
    own_steps,
    prefetch_sectors,
)


@dataclasses.dataclass(frozen=True)
class Sizes(Layer):
    block_m: int
    block_n: int
    first_panel: int  # the rest of the columns are the second
    pdl: bool
    registers: int


@gluon_jit
def _store_panels(out: tl.tensor, slices: tl.tuple, tiles: tl.tuple) -> None:
    for panel in gl.static_range(len(tiles)):
        total, row, column = sum_slices(slices[panel], out.dtype.element_ty, 32)
        store(out, total, tiles[panel], row, column)


@gluon_jit
def _packed_panel(
    codes: tl.tensor, scales: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr, K: tl.constexpr
) -> tl.tuple:
    """The addresses of this thread's first words and scales."""
    r, quarter = own_place()
    eighth, word = own_indices(COLUMNS // 8, 2)
    words = codes + (first & -16) * (K // 8) + (quarter // 2 * 64 + (r + (first & 8)) * 4 + quarter % 2 * 2)
    scales += scale_offset(first, 0, K) + scale_offset(r, quarter // 2, K)
    words += code_offset(8 * eighth, 0, K) // 4 + word
    return words, scales + scale_offset(8 * own_indices(COLUMNS // 8, 1)[0], 0, K)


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
    K: tl.constexpr = D.k
    PANELS: tl.constexpr = (D.first_panel, D.block_n - D.first_panel)
    tile = this_tile(m, width, D.block_m, D.first_panel)
    second = Tile(
        tile.first_row, tile.rows, gl.num_programs(1) * PANELS[0] + gl.program_id(1) * PANELS[1], width, tile.split
    )
    tiles = (tile, second) if PANELS[1] > 0 else (tile,)

    r, quarter = own_place()
    row, pair = own_indices(D.block_m // 8, 8)
    if scales is None:
        pair, own = _in_two_runs(pair), quarter // 4 * 32 + quarter % 4 * 4
    else:
        own = 8 * quarter
    words, scale_bytes = (), ()  # type: tuple, tuple
    for panel in gl.static_range(len(tiles)):
        first = gl.minimum(tiles[panel].first_column, width - 1 & -PANELS[panel]) if panel else tile.first_column
        first = first.to(gl.uint32).to(gl.int64)
        if scales is None:
            words += (_dense_panel(codes + own, first, width, PANELS[panel], K),)
            prefetch_sectors(words[panel])
        else:
            own_words, own_scales = _packed_panel(codes, scales, first, PANELS[panel], K)
            words, scale_bytes = words + (own_words,), scale_bytes + (own_scales,)
        if scales is None and bias is not None:
            ptx("prefetch.global.L2 [$1];", (bias + gl.minimum(first, width - 1),))
    row = tile.first_row + gl.minimum(r.to(gl.int32) + 8 * row, tile.rows - 1)
    source = Operands(a + own + row.to(gl.int64) * (K // 2) + pair, words, scale_bytes)

    steps = own_steps(K)
    if D.pdl:
        await_earlier_launches()
        let_next_launch_start()
    # The cheaper arithmetic is tried first. A CTA that met a large value writes its tile again.
    slices, large = direct_mainloop(source, bias, tiles, steps, D, True)
    _store_panels(out, slices, tiles)
    if scales is not None and needs_general_decoder(large):
        _store_panels(out, direct_mainloop(source, bias, tiles, steps, D, False)[0], tiles)
