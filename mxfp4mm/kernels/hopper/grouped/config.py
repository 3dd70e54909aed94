"""The grouped kernel's launch."""

import dataclasses
from typing import ClassVar

import torch

from ...common.base import cdiv, require_config
from ...common.problem import as_constants
from ...common.rows import Form
from ...moe.launch import Start, precompiled
from ...moe.problem import Mixture, Projection
from ..common.launch import sm_count
from .kernel import grouped_kernel
from .layout import BUDGETS, ROWS_AT, WARPGROUPS, Mode, Sizes, shared_bytes


@dataclasses.dataclass(frozen=True)
class HopperGrouped:
    """Warpgroup MMAs as tall as each tile, whose rows are gathered. With 8 bits, on the 8-bit tensor cores."""

    span: int = WARPGROUPS.value  # the slabs of an item
    ctas: int = 1  # that share an SM
    splits: int = 1  # of K
    combines: ClassVar[bool] = False

    def form(self, projection: Projection) -> Form | None:
        return Form.of(projection.k, projection.bits, packed=projection.bits == 8, reordered=not projection.repacked)

    def launcher(self, mixture: Mixture, projection: Projection, block_m: int, handed: int) -> Start:
        p, e4m3, budget = projection, projection.bits == 8, BUDGETS[self.ctas]
        require_config(
            self,
            block_m=(1 < block_m <= budget.tallest, f"from 2 to {budget.tallest}"),
            activation_bits=(e4m3 or p.layout != "spread", "8, for spread codes"),
            splits=(0 < self.splits <= mixture.most_splits(p), f"from 1 to {mixture.most_splits(p)}"),
        )
        wide = p.bits == 16
        gating: dict = {"gate": p.gate, "is_gated": p.is_gated, "interleaved": not p.in_halves}
        arithmetic: dict = {"e4m3": e4m3, "fp16": p.fp16 and wide, "format": p.format, "layout": p.layout}
        rows: dict = {"gathers": p.gate is not None and not p.is_batched, "is_rounded": not wide}
        stage_bytes = ROWS_AT.value + budget.tallest * (128 if e4m3 else 256)
        ring: dict = {"stage_bytes": stage_bytes, "stages": budget.ring_bytes // stage_bytes}
        mode = Mode(**vars(budget), **gating, **arithmetic, **rows, **ring, by_height=self.ctas > 1 and not e4m3)
        tiles, slabs = mixture.most_tiles(block_m), p.columns // 64
        return precompiled(
            grouped_kernel,
            min(tiles * self.splits * cdiv(slabs, self.span), self.ctas * sm_count()),
            (
                torch.uint8,
                torch.float32 if e4m3 else None,
                torch.uint8,
                torch.uint8,
                *mixture.pointer_types(p, block_m),
            ),
            Sizes(p.n, p.k, p.width, p.out_width, p.top_k, tiles, slabs, self.span, self.splits, handed),
            (as_constants(mode),),
            shared_bytes=shared_bytes(budget.ring_bytes, budget.buffers),
            num_warps=16,
            maxnreg=128 // self.ctas,  # The warps' registers, which they then trade, must add up to the SM's.
        )
