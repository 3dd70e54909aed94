"""The layer on a CPU."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..common.in_torch import multiply_in_torch
from ..common.rounding import round_in_torch
from ..common.rows import FP8_BLOCK
from .problem import Batch, Mixture, Weights


def run_in_torch(mixture: Mixture, batch: Batch, up: Weights, down: Weights, out: Tensor, _: object) -> None:
    x, ids, weights, x_scales, adapter = batch
    if x_scales is not None:
        x = x.float() * x_scales.repeat_interleave(FP8_BLOCK.value, -1)
    if mixture.capacity:
        in_use = torch.arange(mixture.capacity, device=x.device) < ids[: len(x), None]
        owner = torch.arange(len(x), device=x.device)[:, None]
        x, ids = x.flatten(0, 1), owner.where(in_use, -1).view(-1, 1)
    is_ours = (ids.long() >= 0) & (ids.long() < mixture.experts)

    def multiply(rows_of: Callable[[Tensor, Tensor], Tensor], of: Weights, width: int) -> Tensor:
        results = x.new_zeros((*ids.shape, width), dtype=torch.float32)
        for expert in ids[is_ours].unique().tolist():
            a = rows_of(*(choices := torch.where(ids == expert)))
            rounded = round_in_torch(pad(a, (0, -a.shape[1] % 64)), mixture.activation_bits).float()
            sums = multiply_in_torch(rounded, of.codes[expert], of.scales[expert], layout=mixture.layout)[:, :width]
            results[choices] = sums if of.bias is None else sums + of.bias[expert].float()
        return results

    both = multiply(lambda token, _: x[token], up, mixture.up.width)
    if adapter:
        adapter.after_up(both := both.to(mixture.dtype))
    gated = mixture.gate(*(half.float() for half in mixture.halves(both))).to(mixture.dtype)
    results = multiply(lambda token, place: gated[token, place], down, mixture.hidden)
    if weights is not None:
        results *= weights[..., None].float()
    if adapter:
        adapter.after_down(results := results.to(mixture.dtype), gated.flatten(0, 1))
    total = results.where(is_ours[..., None], 0).sum(1, dtype=torch.float32).view(out.shape) * mixture.scale
    out.copy_(total.where(in_use[..., None], out) if mixture.capacity else total)
