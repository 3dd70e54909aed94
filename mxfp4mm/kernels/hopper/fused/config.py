"""The fused kernel's tiles, its shared memory, and its launch."""

import dataclasses
from collections.abc import Hashable

import torch
from torch import Tensor

from ...common.base import Plan, cdiv, require_config
from ...common.compiling import compile_launcher
from ...common.problem import Problem, as_constants
from ..common.launch import SHARED_BYTES, address, allocator
from .kernel import fused_kernel
from .layout import STRIP_BYTES, Sizes

_WARPS = 16


@dataclasses.dataclass(frozen=True)
class HopperFused:
    """One launch for 4 bits, with warpgroup MMAs. Every CTA rounds its rows of A and keeps them, so K must be short."""

    block_m: int  # 16, 32 or 64
    block_n: int  # 64, 128 or 192
    splits: int  # CTAs that share K
    pdl: bool = False  # with the launches before and after; that delays a call that comes alone

    def grid(self, problem: Problem) -> tuple[int, int, int]:
        return self.splits, cdiv(problem.m, self.block_m), cdiv(problem.n, self.block_n)

    def chunks(self, problem: Problem) -> int:
        """Those of one split."""
        return cdiv(problem.k, 128 * self.splits)

    def sizes(self, problem: Problem) -> Sizes:
        strips, chunks = self.block_n // 16, self.chunks(problem)
        whole_chunks, pieces = problem.k // 128 - chunks * (self.splits - 1), cdiv(chunks * self.block_m, 8 * _WARPS)
        stages = max(pieces, 3 if strips > 8 else 4)  # More of B in flight would delay A.
        codes_at, scales_pitch = 256 * self.block_m * chunks, 256 * cdiv(chunks, 2)
        scales_at = codes_at + min(stages, chunks) * strips * STRIP_BYTES.value
        inbox_at = scales_at + strips // 2 * scales_pitch
        barriers_at = inbox_at + 2 * self.block_m * self.block_n * (self.splits > 1)
        mode = problem.k, problem.dtype == torch.float16, problem.width % 2 == 0, self.pdl
        tiles = self.block_m, strips, self.splits, chunks, whole_chunks, pieces, stages
        memory = codes_at, scales_at, scales_pitch, inbox_at, barriers_at, barriers_at + 8 * (_WARPS + 1)
        return Sizes(*mode, *tiles, *memory)

    def kernel(self, problem: Problem) -> Hashable:
        return self.sizes(problem)

    def holds(self, problem: Problem) -> bool:
        return self.sizes(problem).shared_bytes <= SHARED_BYTES

    def plan(self, problem: Problem) -> Plan:
        require_config(
            self,
            block_n=(self.block_n in (64, 128, 192), "64, 128 or 192"),
            splits=(self.splits in (1, 2), "1 or 2"),
            activation_bits=(problem.activation_bits == 4, "4"),
        )
        fits = self.block_m in (16, 32, 64) and self.holds(problem)
        require_config(self, block_m=(fits, f"16, 32 or 64, and so few that shared memory holds K={problem.k}"))
        sizes = self.sizes(problem)
        rest = problem.m, problem.width, as_constants(sizes)
        start = compile_launcher(
            fused_kernel,
            self.grid(problem),
            (torch.int32, torch.uint8, torch.uint8, problem.bias_type, problem.dtype),
            rest,
            sizes.shared_bytes,
            self.splits > 1,
            num_warps=_WARPS,
            launch_pdl=self.pdl,
        )
        new_out = allocator(problem.m, problem.width, problem.dtype)

        def run(a: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
            out = new_out()
            start(a.data_ptr(), codes.data_ptr(), scales.data_ptr(), address(bias), out.data_ptr(), *rest)
            return out

        return Plan(str(self), run)
