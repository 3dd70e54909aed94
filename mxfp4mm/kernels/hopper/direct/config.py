"""The direct kernel's tiles, and its launch."""

import dataclasses
from collections.abc import Hashable

import torch
from torch import Tensor

from ...common.base import Plan, cdiv, is_power_of_two, require_config
from ...common.compiling import compile_launcher
from ...common.problem import Problem, as_constants
from ...common.tiles import grid_for
from ..common.launch import address, allocator
from .kernel import Sizes, direct_kernel
from .mainloop import register_limit

_UNROLLED_WITHOUT_DECODING = 16  # steps


@dataclasses.dataclass(frozen=True)
class HopperDirect:
    """One launch with the shortest start, for little work. Every CTA reads, and rounds, its rows of A."""

    block_m: int
    block_n: int  # 40 and 48 spread some widths more evenly over the card than a power of two does
    warps: int  # warps that share K
    prefetch_kib: int = 0  # of its weights that a CTA keeps on their way to L2
    ctas: int = 1  # that the registers must let share an SM
    pdl: bool = False  # with the launches before and after; that delays a call that comes alone

    def kernel(self, problem: Problem) -> Hashable:
        return self, problem.k

    def plan(self, problem: Problem, is_packed: bool = True) -> Plan:
        """Weights that are not packed are row-major, in A's type, and come without scales."""
        n = problem.n
        require_config(
            self,
            block_m=(is_power_of_two(self.block_m, 8), "a power of two from 8"),
            block_n=(
                self.block_n in (8, 40, 48) or (is_power_of_two(self.block_n, 16) and n % self.block_n == 0),
                f"8, 40, 48, or a power of two from 16 that divides N={n}",
            ),
            warps=(self.warps in (1, 2, 4, 8, 16, 32), "a power of two up to 32"),
            activation_bits=(problem.activation_bits != 8, "4 or 16"),
        )
        first_panel = 1 << self.block_n.bit_length() - 1
        ahead = cdiv(32 * self.prefetch_kib, self.block_n * self.warps)
        layer, registers = problem.layer, register_limit(self.warps, self.ctas)
        tile = self.block_m, self.block_n, first_panel
        scale_type, unrolled = (torch.uint8, Sizes.unrolled) if is_packed else (None, _UNROLLED_WITHOUT_DECODING)
        mode = layer.k, layer.bits, layer.fp16, layer.format, layer.repacked
        sizes = as_constants(Sizes(*mode, *tile, ahead, self.pdl, registers, unrolled))
        start = compile_launcher(
            direct_kernel,
            grid_for(problem, self.block_m, self.block_n),
            (torch.int32, torch.int32, scale_type, problem.bias_type, problem.dtype, problem.m, problem.width),
            (sizes,),
            num_warps=self.warps,
            maxnreg=registers,
            launch_pdl=self.pdl,
        )
        new_out, rest = allocator(problem.m, problem.width, problem.dtype), (problem.m, problem.width, sizes)

        def run(a: Tensor, codes: Tensor, scales: Tensor | None, bias: Tensor | None = None) -> Tensor:
            out = new_out()
            start(a.data_ptr(), codes.data_ptr(), address(scales), address(bias), out.data_ptr(), *rest)
            return out

        return Plan(str(self), run)
