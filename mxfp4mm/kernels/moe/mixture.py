"""A layer of experts: the dense kernels, with the routing steps around them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from .. import dispatch, hopper
from ..base import INTERPRETED, aligned, cdiv, power_of_two, submission
from ..problem import Problem
from . import routing

_ENOUGH_PROGRAMS = 512


class Projection(NamedTuple):
    """The experts' shuffled codes [E, N, K/2] and scales [E, N, ...], and any bias [E, width]."""

    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    width: int

    def problem(self, m: int, dtype: torch.dtype, bits: int, tile_rows: int = 0) -> Problem:
        _, n, half_k = self.codes.shape
        return Problem(
            m, n, 2 * half_k, self.width, dtype, bits, None if self.bias is None else self.bias.dtype, tile_rows
        )


class Gate(NamedTuple):
    """gpt-oss's gate, on interleaved columns, if `clamped`; else SiLU, on the gate's columns and then the others."""

    clamped: bool
    alpha: float
    limit: float

    def in_torch(self, gate_up: Tensor) -> Tensor:
        if not self.clamped:
            gate, up = gate_up.chunk(2, -1)
            return silu(gate) * up
        gate, up = gate_up[..., 0::2].clamp(max=self.limit), gate_up[..., 1::2].clamp(-self.limit, self.limit)
        return (up + 1) * gate * torch.sigmoid(self.alpha * gate)


def choose_tile_rows(choices: int, experts: int, free_padding: bool) -> int:
    """Twice an expert's average share, so that few are read twice; but the rows that pad tall tiles cost time too.

    With `free_padding`, the tallest tiles go to Hopper's persistent kernel, which multiplies only the rows in use.
    """
    share = choices // experts
    if free_padding and share >= 96:
        return hopper.TALLEST.value
    return 128 if share >= 512 else power_of_two(2 * choices // experts, 8, 64)


def _in_torch(
    x: Tensor, ids: Tensor, weights: Tensor, up: Projection, down: Projection, gate: Gate, bits: int
) -> Tensor:
    def multiply(a: Tensor, projection: Projection, expert: int) -> Tensor:
        run = dispatch.plan_for(a.device, projection.problem(len(a), a.dtype, bits)).run
        return run(a, *(None if tensor is None else tensor[expert] for tensor in projection[:3]))

    total = x.new_zeros((len(x), down.width), dtype=torch.float32)
    for expert in set(ids.flatten().tolist()) & set(range(len(up.codes))):
        token, place = torch.where(ids == expert)
        gated = gate.in_torch(multiply(x[token], up, expert).float()).to(x.dtype)
        rows = multiply(pad(gated, (0, -gated.shape[1] % 64)), down, expert)
        total.index_add_(0, token, weights[token, place, None].float() * rows.float())
    return total.to(x.dtype)


def _in_kernels(
    x: Tensor, ids: Tensor, weights: Tensor, up: Projection, down: Projection, gate: Gate, bits: int, early: bool
) -> Tensor:
    (count, k), top_k, experts, choices = x.shape, ids.shape[1], len(up.codes), ids.numel()
    tile_rows = choose_tile_rows(choices, experts, early and bits == 16 and not submission.hopper_fault())
    tiles = min(choices, (choices + experts * (tile_rows - 1)) // tile_rows)  # the most that any routing needs
    m, columns, inner = tiles * tile_rows, min(16384 // tile_rows, 512), 2 * down.codes.shape[2]
    overlap = {"EARLY": True, "launch_pdl": True} if early else {"EARLY": False}  # ROCm refuses even a false one.

    def multiply(a: Tensor, projection: Projection) -> Tensor:
        run = dispatch.plan_for(x.device, projection.problem(m, x.dtype, bits, tile_rows)).run
        return run(a, *(None if tensor is None else aligned(tensor) for tensor in projection[:3]), table)

    table, slots, tokens = (x.new_empty(size, dtype=torch.int32) for size in (2 * tiles, choices, m))
    rows, grid = x.new_empty((m, k)), (tiles, min(cdiv(k, columns), cdiv(_ENOUGH_PROGRAMS, tiles)))
    sizes = (experts, top_k, k, tile_rows, 128 if choices <= 128 else 1024, columns)
    routing.sort_kernel[grid](x, ids, table, slots, tokens, rows, choices, *sizes, num_warps=8, **overlap)
    gate_up, rows = multiply(rows, up), x.new_empty((m, inner))
    columns = 4096 // tile_rows if INTERPRETED else max(512 // tile_rows, 32)
    gate_sizes = (up.width // 2, inner, *gate, tile_rows, columns)
    routing.gate_kernel[(tiles, cdiv(inner, columns))](gate_up, table, rows, *gate_sizes, **overlap)
    del gate_up
    out, grid = x.new_empty((count, down.width)), (count, cdiv(down.width, 1024))
    routing.combine_kernel[grid](
        multiply(rows, down), ids, slots, weights, out, experts, top_k, down.width, 1024, **overlap
    )
    return out


def run(x: Tensor, ids: Tensor, weights: Tensor, up: Projection, down: Projection, gate: Gate, bits: int) -> Tensor:
    """[tokens, down.width], from `x` [tokens, K] and its `ids` and `weights` [tokens, choices]."""
    if ids.numel() == 0:
        return x.new_zeros((len(x), down.width))
    with torch.accelerator.device_index(x.device.index):
        architecture = "interpreter" if INTERPRETED else submission.architecture_of(x.device)
        if architecture == "cpu":
            return _in_torch(x, ids, weights, up, down, gate, bits)
        return _in_kernels(aligned(x), aligned(ids), aligned(weights), up, down, gate, bits, architecture == "cuda:90")
