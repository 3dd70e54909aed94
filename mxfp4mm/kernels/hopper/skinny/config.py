"""The skinny kernel's tiles, and its launch."""

import dataclasses
from collections.abc import Hashable

import torch
from torch import Tensor

from ...common.base import Plan, cdiv, require_config
from ...common.compiling import compile_launcher
from ...common.problem import Problem, as_constants
from ..common.launch import address, allocator, register_limit, shared_limit
from .kernel import Tiling, skinny_kernel
from .ring import Ring


@dataclasses.dataclass(frozen=True)
class HopperSkinny:
    """One launch for few rows, with 16 bits. Every warp reads its rows of A where they lie."""

    block_m: int
    block_n: int
    warps: int  # that share K
    ctas: int  # the most that share an SM
    splits: int = 1  # Two form a cluster.

    def ring(self, k: int = 0) -> Ring:
        return Ring.of(self.block_n // 16, cdiv(self.block_n, 32), self.block_m, k)

    @property
    def fits(self) -> bool:
        return self.ring().bytes_for(self.warps, self.ctas) <= shared_limit(self.ctas)

    def tiles(self, problem: Problem) -> int:
        return cdiv(problem.m, self.block_m) * cdiv(problem.n, self.block_n)

    def kernel(self, problem: Problem) -> Hashable:
        return self, self.ring(problem.k)

    def plan(self, problem: Problem) -> Plan:
        (m, n, k), layer, ring = problem.shape, problem.layer, self.ring(problem.k)
        require_config(
            self,
            block_m=(self.block_m in (4, 8, 16, 32), "a power of two from 4 to 32"),
            block_n=(self.block_n in range(16, min(n, 128) + 1, 16), f"a multiple of 16, up to 128 and N={n}"),
            warps=(self.warps in (2, 4, 8, 16), "a power of two from 2 to 16"),
            ctas=(self.fits, "few enough for the shared memory"),
            splits=(self.splits in (1, 2), "1 or 2"),
            activation_bits=(problem.activation_bits == 16, "16"),
        )
        shared_bytes = ring.bytes_for(self.warps, self.ctas)
        mode: dict = {"fp16": layer.fp16, "format": layer.format, "layout": layer.layout}
        tiling = Tiling(**vars(ring), **mode, splits=self.splits, shared_bytes=shared_bytes)
        sizes = m, n, k, problem.width, cdiv(m, self.block_m), as_constants(tiling)
        start = compile_launcher(
            skinny_kernel,
            (self.splits * self.tiles(problem), 1, 1),
            (*[torch.uint8] * 3, problem.bias_type, problem.dtype),
            sizes,
            shared_bytes,
            self.splits > 1,
            num_warps=self.warps,
            maxnreg=register_limit(self.warps, self.ctas),
            launch_pdl=True,
        )
        new_out = allocator(m, problem.width, problem.dtype)

        def run(a: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
            out = new_out()
            start(a.data_ptr(), codes.data_ptr(), scales.data_ptr(), address(bias), out.data_ptr(), *sizes)
            return out

        return Plan(str(self), run)
