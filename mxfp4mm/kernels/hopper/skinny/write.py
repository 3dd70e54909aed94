"""A tile of experts' results. The warps take turns, a row each, so rows that it lacks cost nothing.

Lane i then holds columns 2 i and 2 i + 1, which may be a gate's sum and its partner's.
"""

from typing import NamedTuple

import triton.language as tl

from ...common.base import gl, gluon_jit
from ...common.scales import row_scale_at
from ...moe.epilogue import load_expert_bias, load_routing_weight
from ...moe.gate import activate, apply_gate
from ...moe.tiles import RowTile, row_of_b
from ..common.decoder import NVFP4_GAIN
from ..common.ptx import (
    block_barrier,
    from_lane,
    further,
    read_two_floats,
    shared_start,
    store_pair,
    thread_number,
    to_pair,
    warp_number,
    write_word,
)

_PITCH = tl.constexpr(4 * 68)  # of a row of sums, so that a warp's writes miss each other's banks


class Ending(NamedTuple):
    """All that a lane's sums need, so that it can be loaded before them."""

    biases: tl.tuple
    units: tl.tuple
    choice: tl.tensor  # In the down multiply, lane i has that of row i,
    weight: tl.tensor  # and its weight.


@gluon_jit
def _own_column(D: tl.constexpr) -> tl.tensor:
    return 2 * thread_number() & D.block_n - 1


@gluon_jit
def load_unit(scales: tl.tensor, expert: tl.tensor, b_row: tl.tensor, wanted: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """The row scale, which only NVFP4 has."""
    row = expert.to(gl.int64) * D.n + b_row
    return gl.load(row_scale_at(scales, row, D.k), wanted, 0) if D.format == "nvfp4" else 1.0


@gluon_jit
def true_sum(total: tl.tensor, unit: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return total * (unit * 2.0**NVFP4_GAIN) if D.format == "nvfp4" else total


@gluon_jit
def load_ending(
    tensors: tl.tuple, tile: RowTile, choice: tl.tensor, first_column: tl.tensor, D: tl.constexpr
) -> Ending:
    biases, units = (), ()  # type: tuple, tuple
    for i in gl.static_range(2):
        column = first_column + _own_column(D) + i
        b_row, is_real = row_of_b(column, D), column < D.width
        biases += (load_expert_bias(tensors.bias, tile.expert, b_row, is_real, D.width),)
        units += (load_unit(tensors.scales, tile.expert, b_row, is_real, D),)
    return Ending(biases, units, choice, load_routing_weight(tensors.weights, choice))


@gluon_jit
def leave_sums(acc: tl.tuple, ring: tl.tensor, D: tl.constexpr) -> None:
    """In the warp's own `ring`, as [row][column], with a gate's columns interleaved."""
    EACH: tl.constexpr = D.strips // 2 if D.in_halves else D.strips
    APART: tl.constexpr = 8 if D.in_halves else 4  # bytes, from a row of B to the next
    lane = thread_number() & 31
    at = ring + 2 * (lane & 3) * _PITCH + (lane >> 2) * APART
    for strip in gl.static_range(D.strips):
        for i in gl.static_range(4 * len(acc[strip])):
            place = (i // 4 * 8 + i % 2) * _PITCH + (strip % EACH * 16 + i // 2 % 2 * 8) * APART + strip // EACH * 4
            write_word(at + place, acc[strip][i // 4][i % 4])


@gluon_jit
def _totals(row: tl.tensor, ending: Ending, first_column: tl.tensor, D: tl.constexpr) -> tl.tuple:
    """Those of padding are zeros."""
    at, totals = shared_start() + row * _PITCH + 4 * _own_column(D), ()  # type: tl.tensor, tuple
    sums = read_two_floats(at)
    for warp in gl.static_range(1, gl.num_warps()):
        more = read_two_floats(at + warp * D.ring_bytes)
        sums = sums[0] + more[0], sums[1] + more[1]
    for i in gl.static_range(2):
        total = true_sum(sums[i], ending.units[i], D)
        is_real = D.width == D.columns or first_column + _own_column(D) + i < D.width
        totals += (gl.where(is_real, total + ending.biases[i], 0.0),)
    return totals


@gluon_jit
def write_results(out: tl.tensor, tile: RowTile, ending: Ending, first_column: tl.tensor, D: tl.constexpr) -> None:
    """Once every warp has left its sums."""
    block_barrier()
    out += first_column + _own_column(D) >> D.is_gated
    is_wanted = D.block_n == 64 or thread_number() & 31 < D.block_n // 2
    for row in range(warp_number(), tile.rows, gl.num_warps()):
        x, index = _totals(row, ending, first_column, D), tile.first_slot + row
        if D.gate is None:
            weight = from_lane(ending.weight.to(gl.int32, bitcast=True), row).to(gl.float32, bitcast=True)
            x, index = (x[0] * weight, x[1] * weight), from_lane(ending.choice, row)
        elif D.is_gated:
            x = (apply_gate(x[0], x[1], D.gate),) * 2
        else:
            x = activate(x[0], D.gate), activate(x[1], D.gate)
        pair = to_pair(x[0], x[1], out.dtype.element_ty)
        store_pair(further(out, index, 2 * D.out_width), pair, is_wanted, "low" if D.is_gated else "both")
