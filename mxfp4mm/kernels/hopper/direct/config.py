"""The direct kernel's tiles, and its launch."""

import dataclasses
from collections.abc import Hashable

import torch
from torch import Tensor

from ...common.base import Plan, is_power_of_two, require_config
from ...common.compiling import compile_launcher
from ...common.problem import Problem, as_constants
from ...common.tiles import grid_for
from ..common.launch import address, allocator, register_limit
from .kernel import Sizes, direct_kernel


@dataclasses.dataclass(frozen=True)
class HopperDirect:
    """One launch with the shortest start, for little work. Every CTA reads, and rounds, its rows of A."""

    block_m: int
    block_n: int  # 48 spreads some widths more evenly over the card than a power of two does
    warps: int  # warps that share K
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
                self.block_n in (8, 48) or (is_power_of_two(self.block_n, 16) and n % self.block_n == 0),
                f"8, 48, or a power of two from 16 that divides N={n}",
            ),
            warps=(self.warps in (1, 2, 4, 8, 16, 32), "a power of two up to 32"),
            activation_bits=(
                problem.activation_bits == (4 if is_packed else 16),
                "4, or 16 for weights that are not packed",
            ),
        )
        first_panel, registers = 1 << self.block_n.bit_length() - 1, register_limit(self.warps, self.ctas)
        tile: dict = {"block_m": self.block_m, "block_n": self.block_n, "first_panel": first_panel}
        layer = dataclasses.replace(problem.layer, n=0, width=0)
        sizes = as_constants(Sizes(**vars(layer), **tile, pdl=self.pdl, registers=registers))
        scale_type = torch.uint8 if is_packed else None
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
