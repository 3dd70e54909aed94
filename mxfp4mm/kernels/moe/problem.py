"""One description of a call to a layer of experts, and of its two multiplies."""

import dataclasses
import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..common.base import cdiv
from ..common.problem import Layer
from ..common.repacking import Layout
from .gate import Gate

SPLIT_CHOICES = 8192  # Splitting K for more would enlarge a server's workspace.


class Weights(NamedTuple):
    """The experts' shuffled codes [E, N, K/2] and scales [E, N, ...], and any bias [E, width]."""

    codes: Tensor
    scales: Tensor
    bias: Tensor | None


class Adapter(Protocol):
    """It adds to each multiply's results in place, as LoRA does. Those are [tokens, top_k, width]."""

    def after_up(self, sums: Tensor) -> None: ...

    def after_down(self, results: Tensor, gated: Tensor) -> None: ...


class Batch(NamedTuple):
    """`x` is [tokens, padded hidden], and `ids` and `weights` are [tokens, top_k].

    In the batched layout `x` is [experts, capacity, hidden], `ids` are the experts' counts, and there are no weights.
    """

    x: Tensor
    ids: Tensor
    weights: Tensor | None
    x_scales: Tensor | None = None  # fp32, one for each 128 values, if `x` is e4m3
    adapter: Adapter | None = None


@dataclasses.dataclass(frozen=True)
class Projection(Layer):
    """What of a multiply can be compiled into a kernel. Only the up multiply has a `gate`."""

    experts: int
    top_k: int
    gate: Gate | None
    is_gated: bool  # Two sums make a result; or else the `gate` is only an activation.
    interleaved: bool
    out_width: int  # of the rows that it writes, padding included
    bias_type: torch.dtype | None
    weight_type: torch.dtype | None  # of the routing weights, if it applies them
    is_batched: bool

    @property
    def columns(self) -> int:
        """The sums that a row of the output takes."""
        return self.out_width * (1 + self.is_gated)

    @property
    def in_halves(self) -> bool:
        """Whether a gate's rows of B all come first, and their partners after them."""
        return bool(self.is_gated and not self.interleaved)


class Mixture(NamedTuple):
    tokens: int  # in the batched layout an estimate for all ranks, which only guides the choice of tiles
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
    weight_type: torch.dtype | None = torch.float32
    up_bias_type: torch.dtype | None = None
    down_bias_type: torch.dtype | None = None
    capacity: int = 0  # of the batched layout, which is the most tokens of all ranks
    is_fp8: bool = False  # whether x comes as e4m3
    is_adapted: bool = False
    is_gated: bool = True  # or else the first multiply has only the gate's rows
    format: str = "mxfp4"
    scale: float = 1.0  # of a token's sum
    layout: Layout = "nibbles"  # The others need bf16, and repacked codes 16 bits.

    @property
    def choices(self) -> int:
        """The most that there can be."""
        return self.capacity * min(self.top_k, self.experts) if self.capacity else self.tokens * self.top_k

    @property
    def x_rows(self) -> int:
        return self.experts * self.capacity or self.tokens

    @property
    def rows_per_expert(self) -> float:
        """An expert's mean number of choices."""
        return self.tokens * self.top_k / self.all_experts

    @property
    def weight_bytes(self) -> float:
        """Those of this rank's experts, as in MXFP4."""
        return self.experts * sum(p.n * p.k for p in (self.up, self.down)) * 17 / 32

    @property
    def likely_choices(self) -> int:
        """Those of this rank's experts, if the routing is even."""
        return min(cdiv(self.tokens * self.top_k * self.experts, self.all_experts), self.choices)

    @property
    def chosen_fraction(self) -> float:
        """Of the experts, if the routing is even."""
        return -math.expm1(self.tokens * math.log1p(-min(self.top_k / self.all_experts, 0.999)))

    def most_splits(self, projection: Projection) -> int:
        """Of its K. Each starts a block of scales, and only the layer's last launch can add their results."""
        is_added = projection.gate is None and not self.capacity and not self.is_adapted
        has_range = not projection.fp16  # or else a part could overflow where the whole does not
        return 2 if is_added and has_range and projection.k > 256 and self.choices <= SPLIT_CHOICES else 1

    def halves(self, sums: Tensor) -> tuple[Tensor, ...]:
        """The gate's arguments among the first multiply's `sums` [..., width]."""
        if not self.is_gated:
            return (sums,)
        return (sums[..., 0::2], sums[..., 1::2]) if self.interleaved else sums.chunk(2, -1)

    def most_tiles(self, block_m: int) -> int:
        """The row tiles that the worst routing needs."""
        return min(self.choices, (self.choices + self.experts * (block_m - 1)) // block_m)

    def _projection(self, width: int, depth: int, gate: Gate | None, *types: torch.dtype | None) -> Projection:
        is_gated = gate is not None and self.is_gated
        return Projection(
            n=64 * cdiv(width, 64),
            k=64 * cdiv(depth, 64),
            width=width,
            bits=self.activation_bits,
            fp16=self.dtype == torch.float16,
            format=self.format,
            layout=self.layout,
            experts=self.experts,
            top_k=1 if self.capacity else self.top_k,
            gate=gate,
            is_gated=is_gated,
            interleaved=is_gated and self.interleaved,
            out_width=64 * cdiv(width // 2 if is_gated else width, 64),
            bias_type=types[0],
            weight_type=types[1],
            is_batched=self.capacity > 0,
        )

    @property
    def up(self) -> Projection:
        """For an adapter it stops before the gate, and so works as the down multiply does."""
        gate = None if self.is_adapted else self.gate
        return self._projection((1 + self.is_gated) * self.inner, self.hidden, gate, self.up_bias_type, None)

    @property
    def down(self) -> Projection:
        return self._projection(self.hidden, self.inner, None, self.down_bias_type, self.weight_type)

    def route_types(self, block_m: int) -> tuple:
        """Those of the ids, the table and the order."""
        return (None, torch.int32, torch.int32) if block_m > 1 else (self.id_type, None, None)

    def pointer_types(self, projection: Projection, block_m: int) -> tuple:
        """Those of a multiply's arguments that follow A and B: bias, routing weights, routes, output."""
        return projection.bias_type, projection.weight_type, *self.route_types(block_m), self.dtype
