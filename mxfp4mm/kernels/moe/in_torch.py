"""The layer on a CPU."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..common.base import multiply_in_torch
from ..common.rounding import round_in_torch
from .problem import Mixture, Weights


def run_in_torch(
    mixture: Mixture, x: Tensor, ids: Tensor, weights: Tensor, up: Weights, down: Weights, out: Tensor
) -> None:
    def multiply(a: Tensor, of: Weights, expert: int, width: int) -> Tensor:
        rounded = round_in_torch(pad(a, (0, -a.shape[1] % 64)), mixture.activation_bits).float()
        sums = multiply_in_torch(rounded, of.codes[expert], of.scales[expert], rounded=lambda rows: rows)[:, :width]
        return sums if of.bias is None else sums + of.bias[expert].float()

    total = torch.zeros_like(out, dtype=torch.float32)
    for expert in sorted(set(ids.flatten().tolist()) & set(range(mixture.experts))):
        token, place = torch.where(ids == expert)
        both = multiply(x[token], up, expert, 2 * mixture.inner)
        gated = mixture.gate(*((both[:, 0::2], both[:, 1::2]) if mixture.interleaved else both.chunk(2, 1)))
        rows = multiply(gated.to(x.dtype), down, expert, mixture.hidden)
        total.index_add_(0, token, weights[token, place, None].float() * rows)
    out.copy_(total)
