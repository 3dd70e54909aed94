"""The direct kernel."""

import dataclasses

import triton.language as tl

from ...base import code_offset, gl, gluon_jit, scale_offset
from ...tiles import Tile, this_tile
from ..common.overlap import await_earlier_launches, let_next_launch_start, prefetch
from ..common.ptx import ptx, warp_number
from ..common.store import store_parts
from .sums import Operands, needs_general_decoder, own_indices, own_place, own_steps, prefetch_steps, sum_direct


@dataclasses.dataclass(frozen=True)
class Sizes:
    k: int
    bits: int
    fp16: bool
    block_m: int
    block_n: int
    first_run: int  # the rest of the columns are the second
    ahead: int  # steps of B that are on their way to L2
    overlap: bool
    registers: int
    unrolled: int = 8


@gluon_jit
def _store_runs(out: tl.tensor, parts: tl.tuple, tiles: tl.tuple) -> None:
    for run in gl.static_range(len(tiles)):
        store_parts(out, parts[run], tiles[run])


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
    """A block holds a tile of C; its warps take turns along K, two groups each.

    Lane 4 r + c holds quarter c of those 64 values, for rows r, r + 8, ... of both A and B.
    Only the final sum over the warps goes through shared memory. All tiles' first runs lie before the second ones.
    """
    WARPS: tl.constexpr = gl.num_warps()
    K: tl.constexpr = D.k
    RUNS: tl.constexpr = (D.first_run, D.block_n - D.first_run)
    tile = this_tile(m, width, D.block_m, D.first_run)
    second = Tile(
        tile.first_row, tile.rows, gl.num_programs(1) * RUNS[0] + gl.program_id(1) * RUNS[1], width, tile.split
    )
    tiles = (tile, second) if RUNS[1] > 0 else (tile,)

    r, quarter = own_place()
    warp = warp_number() if D.ahead > 0 else 0
    strips, words, scale_bytes = (), (), ()  # type: tuple, tuple, tuple
    for run in gl.static_range(len(tiles)):
        first = gl.minimum(tiles[run].first_column, width - 1 & -RUNS[run]) if run else tile.first_column
        first = first.to(gl.uint32).to(gl.int64)
        strips += (codes + (first & -16) * (K // 8),)
        eighth, word = own_indices(RUNS[run] // 8, 2)
        own = quarter // 2 * 64 + (r + (first & 8)) * 4 + quarter % 2 * 2
        words += (strips[run] + own + (code_offset(8 * eighth, 0, K) // 4 + word),)
        own = scale_offset(first, 0, K) + scale_offset(r, quarter // 2, K)
        scale_bytes += (scales + own + scale_offset(8 * own_indices(RUNS[run] // 8, 1)[0], 0, K),)
        if D.ahead > 0:
            size = (K + 255) // 256 * 256 * max(RUNS[run] // 32, 1)
            prefetch(scales + scale_offset(first & -32, 0, K), size, warp == WARPS - 1)
            if bias is not None:
                ptx("prefetch.global.L2 [$1];", (bias + gl.minimum(first, width - 1),))
    row, pair = own_indices(D.block_m // 8, 8)
    row = tile.first_row + gl.minimum(r.to(gl.int32) + 8 * row, tile.rows - 1)
    source = Operands(a + 8 * quarter + row.to(gl.int64) * (K // 2) + pair, words, scale_bytes)
    if D.ahead > 0:
        prefetch_steps(strips, source, 0, min(D.ahead, (K + 64 * WARPS - 1) // (64 * WARPS)), warp, K)

    steps = own_steps(K)
    if D.overlap:
        await_earlier_launches()
        let_next_launch_start()
    # The cheaper arithmetic is tried first. A block that met a large value writes its tile again.
    parts, large = sum_direct(source, strips, bias, tiles, steps, D, True)
    _store_runs(out, parts, tiles)
    if needs_general_decoder(large, D):
        _store_runs(out, sum_direct(source, strips, bias, tiles, steps, D, False)[0], tiles)
