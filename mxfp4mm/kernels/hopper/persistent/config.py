"""The persistent kernel's tiles, and its launch."""

import dataclasses

import torch
from torch import Tensor

from ...base import Plan, compile_launcher, gl, require_config
from ...problem import Problem
from ...tiles import grid_for
from ..common.launch import in_one_launch, multiprocessors
from .kernel import persistent_kernel
from .layout import ALL_BYTES, BLOCK_N, BOX_ROWS, TALLEST


@dataclasses.dataclass(frozen=True)
class HopperPersistent:
    """Tall tiles in one launch, with A read where it lies. A tile with fewer rows does less work."""

    block_m: int

    def tiles(self, problem: Problem) -> tuple[int, int]:
        return grid_for(problem, self.block_m, BLOCK_N.value)[:2]

    def plan(self, problem: Problem) -> Plan:
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor  # Not every vendor's Triton has it.

        require_config(
            self,
            block_m=(self.block_m in range(16, TALLEST.value + 1, 16), f"a multiple of 16 up to {TALLEST.value}"),
            activation_bits=(problem.activation_bits == 16, "16"),
        )
        (m, n, k), (row_tiles, column_tiles) = problem.shape, self.tiles(problem)
        sizes = (m, n, k, problem.width, self.block_m, row_tiles, column_tiles)
        boxes = ([m, k], [k, 1], [BOX_ROWS.value, 64], gl.NVMMASharedLayout(128, 16))
        example = TensorDescriptor(torch.empty(0, dtype=problem.dtype, device="meta"), *boxes)
        start = compile_launcher(
            persistent_kernel,
            (min(row_tiles * column_tiles, multiprocessors()), 1, 1),
            (example, torch.uint8, torch.uint8, problem.bias_type, problem.dtype, *sizes),
            (),
            ALL_BYTES.value,
            num_warps=16,
            maxnreg=128,  # The warps' shares, which they then trade, must add up to all registers.
            launch_pdl=True,
        )

        def describe(a: Tensor) -> object:
            if a.is_cuda:  # A descriptor needs CUDA's context, which a new thread lacks. The device stays the same.
                torch.cuda.set_device(a.get_device())
            return TensorDescriptor(a, *boxes)

        return Plan(str(self), in_one_launch(start, problem, *sizes, pass_a=describe))
