"""The grouped kernel's launch."""

import dataclasses

import torch

from ...common.base import cdiv, require_config
from ...common.problem import as_constants
from ...common.rows import Form
from ...moe.launch import Start, precompiled
from ...moe.problem import Mixture, Projection
from ..common.launch import sm_count
from ..common.tma import describer
from .kernel import grouped_kernel
from .layout import BLOCK_BYTES, BUDGETS, ROWS_AT, WARPGROUPS, Mode, Sizes, shared_bytes


@dataclasses.dataclass(frozen=True)
class HopperGrouped:
    """Warpgroup MMAs as tall as each tile. With 8 bits, on the 8-bit tensor cores."""

    span: int = WARPGROUPS.value  # the slabs of an item
    ctas: int = 1  # that share an SM

    def form(self, projection: Projection) -> Form | None:
        return Form.of(projection.k, projection.bits, packed=projection.bits == 8, reordered=not projection.repacked)

    def _mode(self, p: Projection) -> Mode:
        budget, e4m3, wide = BUDGETS[self.ctas], p.bits == 8, p.bits == 16
        interleaved, is_gathered = p.interleaved or not p.is_gated, p.gate is not None and not p.is_batched
        blocks = 2 if interleaved or p.width % 64 == 0 else 3
        codes_at = ROWS_AT.value + budget.tallest * (128 if e4m3 else 256)
        stage_bytes = codes_at + WARPGROUPS.value * blocks * BLOCK_BYTES.value
        return Mode(
            **vars(budget),
            e4m3=e4m3,
            fp16=p.fp16 and wide,
            format=p.format,
            repacked=p.repacked,
            gate=p.gate,
            is_gated=p.is_gated,
            interleaved=interleaved,
            reorders=wide and not p.repacked,
            by_height=self.ctas > 1 and not e4m3,
            blocks=blocks,
            box_rows=0 if is_gathered else 32 // self.ctas,
            codes_at=codes_at,
            stage_bytes=stage_bytes,
            stages=budget.ring_bytes // stage_bytes,
        )

    def launcher(self, mixture: Mixture, projection: Projection, block_m: int, handed: int) -> Start:
        p, mode = projection, self._mode(projection)
        require_config(self, block_m=(block_m in range(8, mode.tallest + 1, 8), f"a multiple of 8 to {mode.tallest}"))
        form = self.form(p) or Form.copy(p.k)
        a_type, a_scales_type = form.types(mixture.dtype)
        codes_example, describe_codes = describer(torch.uint8, [p.experts * p.n // 16, p.k // 16, 128], [2, 8])
        a_example, describe_a = torch.uint8, lambda a: a
        if mode.box_rows:
            a_shape = [mixture.choices if p.gate is None else mixture.x_rows, form.length]
            a_example, describe_a = describer(a_type, a_shape, [mode.box_rows])
        tiles, slabs = mixture.most_tiles(block_m), p.columns // 64
        start = precompiled(
            grouped_kernel,
            min(tiles * cdiv(slabs, self.span), self.ctas * sm_count()),
            (codes_example, a_example, a_scales_type, torch.uint8, *mixture.pointer_types(p, block_m)),
            Sizes(p.n, p.k, p.width, p.out_width, p.top_k, tiles, slabs, self.span, handed),
            (as_constants(mode),),
            shared_bytes=shared_bytes(mode.ring_bytes, mode.buffers),
            num_warps=16,
            maxnreg=128 // self.ctas,  # The warps' registers, which they then trade, must add up to the SM's.
        )
        return lambda a, a_scales, codes, *rest: start(describe_codes(codes), describe_a(a), a_scales, *rest)
