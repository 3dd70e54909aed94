"""The direct kernel."""

import dataclasses

import triton.language as tl

from ...base import code_offset, gl, gluon_jit, scale_offset
from ...tiles import first_weight_row, this_tile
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
    ahead: int  # steps of B that are on their way to L2
    overlap: bool
    registers: int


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
    Only the final sum over the warps goes through shared memory.
    """
    WARPS: tl.constexpr = gl.num_warps()
    K: tl.constexpr = D.k
    tile = this_tile(m, width, D.block_m, D.block_n)
    weight_row = first_weight_row(tile)
    codes += weight_row * (K // 8)
    if D.ahead > 0:
        warp = warp_number()
        SCALE_BYTES: tl.constexpr = (K + 255) // 256 * 256 * max(D.block_n // 32, 1)
        prefetch(scales + scale_offset(weight_row & -32, 0, K), SCALE_BYTES, warp == WARPS - 1)
        prefetch_steps(codes, 0, min(D.ahead, (K + 64 * WARPS - 1) // (64 * WARPS)), warp, D)
        if bias is not None:
            ptx("prefetch.global.L2 [$1];", (bias + gl.minimum(tile.first_column, width - 1),))

    r, quarter = own_place()
    row, word = own_indices(D.block_n // 8, 2)
    words = codes + (quarter // 2 * 64 + r * 4 + quarter % 2 * 2) + (code_offset(8 * row, 0, K) // 4 + word)
    scales += scale_offset(weight_row, 0, K) + scale_offset(r, quarter // 2, K)
    scales += scale_offset(8 * own_indices(D.block_n // 8, 1)[0], 0, K)
    row, pair = own_indices(D.block_m // 8, 8)
    row = tile.first_row + gl.minimum(r.to(gl.int32) + 8 * row, tile.rows - 1)
    source = Operands(a + 8 * quarter + row.to(gl.int64) * (K // 2) + pair, words, scales)

    steps = own_steps(K)
    if D.overlap:
        await_earlier_launches()
        let_next_launch_start()
    # The cheaper arithmetic is tried first. A block that met a large value writes its tile again.
    parts, large = sum_direct(source, codes, bias, tile, steps, D, True)
    store_parts(out, parts, tile)
    if needs_general_decoder(large, D):
        store_parts(out, sum_direct(source, codes, bias, tile, steps, D, False)[0], tile)
