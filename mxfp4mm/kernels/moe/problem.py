"""One description of a call to a layer of experts, and of its two multiplies."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.base import cdiv
from ..common.problem import Layer
from .gate import Gate


class Weights(NamedTuple):
    """The experts' shuffled codes [E, N, K/2] and scales [E, N, ...], and any bias [E, width]."""

    codes: Tensor
    scales: Tensor
    bias: Tensor | None


@dataclasses.dataclass(frozen=True)
class Projection(Layer):
    """What of a multiply can be compiled into a kernel. Only the up multiply has a `gate`."""

    experts: int
    top_k: int
    gate: Gate | None
    interleaved: bool
    out_width: int  # of the rows that it writes, padding included

    @property
    def columns(self) -> int:
        """The sums that a row of the output takes."""
        return self.out_width * (2 if self.gate else 1)


class Mixture(NamedTuple):
    tokens: int
    top_k: int
    experts: int
    all_experts: int  # that the router chooses from, here and on other ranks
    hidden: int
    inner: int
    gate: Gate
    interleaved: bool  # the gate's rows alternate with the others, or else all come first
    activation_bits: int = 16
    dtype: torch.dtype = torch.bfloat16
    id_type: torch.dtype = torch.int64
    weight_type: torch.dtype = torch.float32
    up_bias_type: torch.dtype | None = None
    down_bias_type: torch.dtype | None = None

    @property
    def choices(self) -> int:
        return self.tokens * self.top_k

    @property
    def rows_per_expert(self) -> float:
        """An expert's mean number of choices."""
        return self.choices / self.all_experts

    def most_tiles(self, block_m: int) -> int:
        """The row tiles that the worst routing needs."""
        return min(self.choices, (self.choices + self.experts * (block_m - 1)) // block_m)

    def _projection(self, width: int, depth: int, gate: Gate | None) -> Projection:
        n, k, out_width = (64 * cdiv(size, 64) for size in (width, depth, width // 2 if gate else width))
        mode = self.activation_bits, self.dtype == torch.float16
        return Projection(
            n, k, width, *mode, self.experts, self.top_k, gate, bool(gate and self.interleaved), out_width
        )

    @property
    def up(self) -> Projection:
        return self._projection(2 * self.inner, self.hidden, self.gate)

    @property
    def down(self) -> Projection:
        return self._projection(self.hidden, self.inner, None)

    def pointer_types(self, projection: Projection, is_sorted: bool) -> tuple:
        """Those of a multiply's arguments that follow A and B: bias, routing weights, ids, table, order, output."""
        own = (self.up_bias_type, None) if projection.gate else (self.down_bias_type, self.weight_type)
        return *own, *((None, torch.int32, torch.int32) if is_sorted else (self.id_type, None, None)), self.dtype
