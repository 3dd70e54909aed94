"""The persistent kernel's tiles, and its launch."""

import dataclasses
from collections.abc import Hashable

import torch
from torch import Tensor

from ...common.base import Plan, cdiv, require_config
from ...common.compiling import compile_launcher
from ...common.problem import Problem, as_constants
from ..common.launch import address, allocator, sm_count
from ..common.partials import compile_adding, partial_bytes
from ..common.scheduler import Work, can_cluster, divide
from ..common.tma import describer
from .kernel import persistent_kernel
from .layout import ALL_BYTES, BLOCK_N, BOX_ROWS, HEIGHT_STEP, SHORTEST, TALLEST


@dataclasses.dataclass(frozen=True)
class HopperPersistent:
    """Tall tiles, with A read where it lies. A tile with fewer rows does less work."""

    block_m: int
    splits: int = 1  # of K, for the tiles of the last wave; unless they are clustered, a second launch adds them

    @property
    def height(self) -> int:
        """The rows that a whole tile's MMAs have."""
        return max(cdiv(self.block_m, HEIGHT_STEP.value) * HEIGHT_STEP.value, SHORTEST.value)

    def work(self, problem: Problem) -> Work:
        return divide(problem, self.block_m, BLOCK_N.value, 128, self.splits, True)

    def in_cluster(self, work: Work) -> bool:
        """Only where no CTA has more than one split work tile, which is then its last."""
        return can_cluster(work) and 2 * work.split_tiles <= sm_count() and sm_count() % 2 == 0

    def has_partials(self, work: Work) -> bool:
        return work.split_tiles > 0 and not self.in_cluster(work)

    def kernel(self, problem: Problem) -> Hashable:
        return HopperPersistent

    def plan(self, problem: Problem) -> Plan:
        require_config(
            self,
            block_m=(self.block_m in range(16, TALLEST.value + 1, 16), f"a multiple of 16 up to {TALLEST.value}"),
            splits=(self.splits in range(1, 17), "from 1 to 16"),
            activation_bits=(problem.activation_bits == 16, "16"),
        )
        work, (example, describe) = self.work(problem), describer(problem, BOX_ROWS.value)
        mode = as_constants(dataclasses.replace(problem.layer, n=0, k=0, width=0))
        start = compile_launcher(
            persistent_kernel,
            (min(work.work_tiles, sm_count()), 1, 1),
            (example, torch.uint8, torch.uint8, problem.bias_type, problem.dtype, torch.float32),
            (*work, mode),
            ALL_BYTES.value,
            self.in_cluster(work),
            num_warps=16,
            maxnreg=128,  # The warps' registers, which they then trade, must add up to the SM's.
            launch_pdl=True,
        )
        start_adding = compile_adding(work, BLOCK_N.value, problem.dtype)
        has_partials = self.has_partials(work)
        new_out = allocator(problem.m, problem.width, problem.dtype)
        new_partials = allocator(1, partial_bytes(work, BLOCK_N.value), torch.uint8)

        def run(a: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
            out, partials = new_out(), new_partials() if has_partials else None
            inputs = describe(a), codes.data_ptr(), scales.data_ptr(), address(bias)
            start(*inputs, out.data_ptr(), address(partials) or 0, *work, mode)
            if partials is not None:
                start_adding(partials.data_ptr(), out.data_ptr())
            return out

        return Plan(str(self), run)
