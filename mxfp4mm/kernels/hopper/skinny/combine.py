"""The skinny kernel as a down multiply that also adds each token's results. That saves a launch."""

import dataclasses
from typing import ClassVar

import triton.language as tl

from ...common.base import cdiv, gl, gluon_jit, require_config
from ...common.problem import as_constants
from ...moe.epilogue import load_expert_bias, load_routing_weight
from ...moe.launch import Start, read_ahead
from ...moe.problem import Mixture, Projection
from ...moe.tiles import RowTile, expert_of
from ..common.pdl import await_earlier_launches, let_next_launch_start
from ..common.ptx import (
    block_barrier,
    claim_shared_memory,
    from_lane,
    in_any_lane,
    ptx,
    read_word,
    store_pair,
    thread_number,
    to_pair,
    warp_number,
    write_word,
)
from .experts import HopperSkinnyExperts, Tensors, tile_source
from .mainloop import fill_ring, skinny_mainloop
from .write import load_unit, true_sum

_BALLOT = tl.constexpr("""{
    .reg .pred set;
    setp.ne.b32 set, $1, 0;
    vote.sync.ballot.b32 $0, set, -1;
}""")


@gluon_jit
def _own_choice(ids: tl.tensor, token: tl.tensor, D: tl.constexpr) -> tl.tuple:
    """This warp's choice, as a tile that may lack its row, and how many warps share it. Foreign ids get none."""
    lane = thread_number() & 31
    expert = expert_of(ids, token * D.top_k + lane, lane < D.top_k, D.experts)
    are_here = ptx(_BALLOT, ((expert >= 0).to(gl.int32),))
    halvings = ptx("bfind.u32 $0, $1;", (gl.maximum(ptx("popc.b32 $0, $1;", (are_here,)) - 1, 0),)) + 1
    earlier = ptx("popc.b32 $0, $1;", (are_here & ~(-1 << lane),))
    is_own = (expert >= 0) & (earlier == (warp_number() << halvings) // gl.num_warps())
    place = ptx("bfind.u32 $0, $1;", (ptx(_BALLOT, (is_own.to(gl.int32),)),))
    choice = token * D.top_k + place
    return RowTile((place >= 0).to(gl.int32), from_lane(expert, place), choice, choice), gl.num_warps() >> halvings


@gluon_jit
def _weighted_sums(
    tensors: Tensors, tile: RowTile, warps: tl.tensor, first_column: tl.tensor, ring: tl.tensor, D: tl.constexpr
) -> tl.tuple:
    """Lane 4 r has those of columns r, r + 8, ... Only the rows of A wait for the launch before."""
    chunk = warp_number() & warps - 1
    source = tile_source(tensors, tile, (), first_column, chunk, warps, D)
    fill_ring(source, ring, True, False, D)
    weight = load_routing_weight(tensors.weights, tile.first_place)
    biases, units, totals = (), (), ()  # type: tuple, tuple, tuple
    for first in gl.static_range(0, D.block_n, 8):
        column = first_column + first + (thread_number() >> 2 & 7)
        biases += (load_expert_bias(tensors.bias, tile.expert, column, (column < D.width) & (chunk == 0), D.width),)
        units += (load_unit(tensors.scales, tile.expert, column, True, D),)
    await_earlier_launches()
    let_next_launch_start()
    fill_ring(source, ring, False, True, D)
    acc = skinny_mainloop(source, ring, D)
    for i in gl.static_range(len(biases)):
        totals += ((true_sum(acc[i // 2][0][i % 2 * 2], units[i], D) + biases[i]) * weight,)
    return totals


@gluon_jit(do_not_specialize=["tokens"])
def skinny_combine_kernel(
    a: tl.tensor,
    a_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    D: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    """A CTA holds some columns of a token. Each warp holds them all, for its own chunks of one of the choices."""
    token, first_column = gl.program_id(0) % tokens, gl.program_id(0) // tokens * D.block_n
    shared, thread = claim_shared_memory(D.shared_bytes), thread_number()
    ring, totals = shared + warp_number() * D.ring_bytes, (gl.to_tensor(0.0),) * (D.block_n // 8)  # type: tl.tensor, tuple
    read_ahead(True)
    tile, warps = _own_choice(ids, token, D)
    if in_any_lane(tile.rows > 0):
        totals = _weighted_sums(Tensors(a, codes, scales, bias, weights, out), tile, warps, first_column, ring, D)
    else:
        await_earlier_launches()
        let_next_launch_start()
    for i in gl.static_range(len(totals)):
        if thread & 3 == 0:
            write_word(ring + (thread & 31) + 32 * i, totals[i])
    block_barrier()
    if thread < D.block_n:
        total, column = gl.to_tensor(0.0), first_column + thread
        for warp in gl.static_range(gl.num_warps()):
            total += read_word(shared + 4 * thread + warp * D.ring_bytes).to(gl.float32, bitcast=True)
        pair = to_pair(total * SCALE, total, out.dtype.element_ty)
        store_pair(out + token * D.width + column, pair, column < D.width, "low")


@dataclasses.dataclass(frozen=True, kw_only=True)
class HopperSkinnyCombine(HopperSkinnyExperts):
    """For the down multiply of choices that are not sorted. Its `warps` share all of a token's choices."""

    combines: ClassVar[bool] = True

    def launcher(self, mixture: Mixture, projection: Projection, block_m: int, handed: int) -> Start:
        require_config(
            self,
            block_m=(block_m == 1, "1"),
            warps=(self.warps >= projection.top_k, f"at least top_k={projection.top_k}"),
        )
        sizes = self.sizes(projection, block_m)
        programs, constants = mixture.tokens * cdiv(sizes.width, self.block_n), (as_constants(sizes), mixture.scale)
        return self.compiled(skinny_combine_kernel, programs, mixture, sizes, block_m, (mixture.tokens,), constants)
