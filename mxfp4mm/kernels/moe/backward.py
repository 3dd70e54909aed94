"""The layer's gradients. It runs the first multiply again, on a few unpacked experts at a time."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from ..common.rounding import round_in_torch
from ..portable.unpack import unpack
from .problem import Mixture, Weights

UNPACKED_VALUES = 2**28  # the most, unless one expert has more


class Gradients(NamedTuple):
    """In fp32. Those of biases that nobody wants stay zero."""

    x: Tensor
    weights: Tensor
    up_bias: Tensor
    down_bias: Tensor

    @classmethod
    def zeros(cls, x: Tensor, ids: Tensor, experts: int, hidden: int, up_width: int) -> "Gradients":
        shapes = x.shape, ids.shape, (experts, up_width), (experts, hidden)
        return cls(*(x.new_zeros(shape, dtype=torch.float32) for shape in shapes))


def _padded(rows: Tensor) -> Tensor:
    return pad(rows, (0, -rows.shape[1] % 64)) if rows.shape[1] % 64 else rows


def _through_gate(mixture: Mixture, sums: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The gate's results, and the gradient of its `sums`."""
    with torch.inference_mode(False):  # This turns autograd on again, inside an operator.
        leaves = [half.to(torch.float32, copy=True).requires_grad_() for half in mixture.halves(sums)]
        gated = mixture.gate(*leaves)
        slopes = [slope.to(sums.dtype) for slope in torch.autograd.grad(gated, leaves, gradient)]
    return gated.detach(), torch.stack(slopes, 2 if mixture.interleaved else 1).flatten(1)


def gradients(
    mixture: Mixture, of_out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, up: Weights, down: Weights, biases: bool
) -> Gradients:
    """`x` is padded. The rounding of activations passes a gradient straight through."""
    total, bits = Gradients.zeros(x, ids, mixture.experts, mixture.hidden, mixture.up.width), mixture.activation_bits
    expert_of, order = ids.flatten().long().sort(stable=True)
    bounds = torch.searchsorted(expert_of, torch.arange(mixture.experts + 1, device=x.device), out_int32=True)
    first_slot = bounds.tolist()
    rounded_x, of_out = round_in_torch(x, bits), _padded(of_out)
    step = max(UNPACKED_VALUES // (2 * (up.codes[0].numel() + down.codes[0].numel())), 1)

    def add(first: int, end: int) -> None:
        slots, ends = slice(first_slot[first], first_slot[end]), bounds[first + 1 : end + 1] - first_slot[first]
        choice, expert = order[slots], expert_of[slots]
        token, weight = choice // mixture.top_k, weights.flatten()[choice, None].float()
        up_dense, down_dense = (unpack(of.codes[first:end], of.scales[first:end]) for of in (up, down))

        def multiply(rows: Tensor, dense: Tensor) -> Tensor:
            return grouped_mm(rows.to(dense.dtype), dense, offs=ends)

        sums = multiply(rounded_x[token], up_dense.mT)[:, : mixture.up.width]
        if up.bias is not None:
            sums += up.bias[expert]
        of_rows = of_out[token]
        of_gated = multiply(of_rows, down_dense)[:, : mixture.inner]  # apart from the routing weight
        gated, of_sums = _through_gate(mixture, sums, of_gated * weight)
        total.x.index_add_(0, token, multiply(_padded(of_sums), up_dense).float())

        if bits != 16:
            gated = round_in_torch(_padded(gated.to(x.dtype)), bits)[:, : mixture.inner]
        of_weight, of_rows = (gated * of_gated).sum(1), of_rows[:, : mixture.hidden]
        if down.bias is not None:
            of_weight += (of_rows.float() * down.bias[expert]).sum(1)
        total.weights.view(-1)[choice] = of_weight
        if biases:
            total.up_bias.index_add_(0, expert, of_sums.float())
            total.down_bias.index_add_(0, expert, of_rows * weight)

    with torch.autocast(x.device.type, enabled=False):
        for first in range(0, mixture.experts, step):
            if first_slot[first] < first_slot[end := min(first + step, mixture.experts)]:
                add(first, end)
    return total
