"""The staged kernel's tiles, its shared memory, and the launches around it."""

import dataclasses
import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...base import Multiply, Plan, cdiv, compile_launcher, power_of_two, reduce_kernel, require_config
from ...problem import Problem, as_constants
from ...tiles import grid_for
from ..common.launch import SHARED_BYTES, address, allocator, in_one_launch, multiprocessors
from .kernel import staged_kernel
from .rings import THREAD_WEIGHT_BYTES, Tiling
from .slabs import slab_kernel

_REDUCE_BLOCK = 512


@triton.jit
def _early_reduce_kernel(
    partials: tl.tensor, out: tl.tensor, size: tl.int64, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """`reduce_kernel`, launched before its producer has ended."""
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    reduce_kernel(partials, out, size, SPLITS, BLOCK, "")


@dataclasses.dataclass(frozen=True)
class HopperStaged:
    """Warpgroup MMAs, in at most two overlapping launches."""

    block_m: int  # 8 to 256
    block_n: int  # 64, 128 or 256
    parts: int  # sets of block_n / 16 warps that share K inside a block
    splits: int  # blocks that share K
    stages: int  # steps that the rings hold
    fused: bool  # each block rounds its share of A, which must fit in shared memory

    @property
    def warps(self) -> int:
        return self.parts * self.block_n // 16

    def tiling(self, n: int, k: int) -> Tiling:
        return self.tiling_for(Problem(1, n, k, n))

    def tiling_for(self, problem: Problem) -> Tiling:
        layer = problem.layer
        span, narrow = 128 * self.parts * self.splits, layer.bits == 8
        steps = cdiv(layer.k, span)
        a_stage = (128 if narrow else 256) * self.parts * self.block_m
        b_stage = THREAD_WEIGHT_BYTES.value * 32 * self.warps
        b_ring = a_stage * (steps if self.fused else self.stages + narrow)  # The extra stage is for turning to 16 bits.
        sum_bytes = self.parts * self.block_m * self.block_n * (4 if span > 128 else 2)
        barriers = max(b_ring + self.stages * b_stage, sum_bytes)
        like = problem._replace(m=power_of_two(problem.m, 8, 1 << 20))  # so that few kernels serve all M
        if math.prod(grid_for(like, self.block_m, self.block_n, self.splits)) <= multiprocessors():
            # Over half of the shared memory, or early launches pile up on a few multiprocessors.
            barriers = max(barriers, SHARED_BYTES // 2 + 512)
        unit = a_stage if self.fused else 64 * self.block_m
        shared_bytes = cdiv(barriers + (0 if self.fused else 8 * self.stages), unit) * unit
        whole = layer.k % span == 0 and layer.n % self.block_n == 0
        return Tiling(
            **vars(layer), **vars(self), steps=steps, whole=whole, a_stage_bytes=a_stage, b_stage_bytes=b_stage,
            b_ring=b_ring, barriers=barriers, shared_bytes=shared_bytes,
        )  # fmt: skip

    def together(self, tiling: Tiling) -> int:
        """The blocks that can share a multiprocessor, if each takes only the registers that it needs."""
        return max(min(SHARED_BYTES // tiling.shared_bytes, 2048 // (self.warps * max(96 + self.block_m // 2, 128))), 1)

    def build(self, m: int, n: int, k: int) -> Plan:
        return self.plan(Problem(m, n, k, n))

    def plan(self, problem: Problem) -> Plan:
        require_config(
            self,
            block_m=(self.block_m in (8, 16, 32, 64, 128, 256), "a power of two from 8 to 256"),
            block_n=(self.block_n in (64, 128, 256, 512), "a power of two from 64 to 512"),
            parts=(self.warps in (4, 8, 16, 32), "a power of two that keeps a block within 32 warps"),
            splits=(self.splits >= 1, "at least 1"),
            stages=(self.stages >= 2, "at least 2"),
            fused=(not self.fused or problem.activation_bits != 8, "False for 8 bits"),
        )
        tiling = self.tiling_for(problem)
        constant = as_constants(tiling)
        inputs = (
            torch.int32 if self.fused else torch.uint8,
            torch.uint8,
            torch.uint8,
            problem.bias_type,
        )
        start = compile_launcher(
            staged_kernel,
            grid_for(problem, self.block_m, self.block_n, self.splits),
            (*inputs, problem.dtype, torch.float32, torch.float32, torch.int32, problem.m),
            (constant,),
            tiling.shared_bytes,
            num_warps=self.warps,
            maxnreg=min(255, 2048 // (self.warps * self.together(tiling)) // 8 * 8),
            launch_pdl=True,
        )
        if not self.fused:
            return Plan(str(self), self._after_slabs(start, constant, problem, tiling))
        if self.splits > 1:
            return Plan(str(self), self._before_reducing(start, constant, problem))
        return Plan(str(self), in_one_launch(start, problem, 0, 0, 0, problem.m, constant))

    def _slab_launcher(self, problem: Problem, chunks: int, counters: int) -> tuple[Callable[..., None], tuple]:
        """A way to start `slab_kernel`, and the arguments that follow its pointers."""
        rows, bits = cdiv(problem.m, self.block_m) * self.block_m, problem.activation_bits
        if bits == 8:
            grid, warps = (rows, 1, 1), power_of_two(cdiv(problem.k, 1024), 4, 16)
            a_type, slab_type = problem.dtype, torch.float8_e4m3fn
        else:
            grid, warps = (rows // 8, cdiv(chunks, 2), 1), 4
            a_type, slab_type = torch.int32, problem.dtype if bits == 16 else torch.bfloat16
        pointers = (a_type, slab_type, torch.float32, torch.int32 if counters else None)
        sizes = (problem.m, problem.k, chunks, self.block_m, counters)
        mode = as_constants(dataclasses.replace(problem.layer, n=0, k=0, width=0))
        start = compile_launcher(slab_kernel, grid, (*pointers, *sizes), (mode,), num_warps=warps, launch_pdl=True)
        return start, (*sizes, mode)

    def _after_slabs(self, start: Callable[..., None], constant: Tiling, problem: Problem, tiling: Tiling) -> Multiply:
        """One allocation holds the slabs and any token scales, then any partials and their counters."""
        m, narrow, chunks = problem.m, problem.activation_bits == 8, tiling.steps * self.parts * self.splits
        rows = cdiv(m, self.block_m) * self.block_m
        counters = rows // self.block_m * cdiv(problem.n, self.block_n) * self.warps if self.splits > 1 else 0
        scales_at = rows * chunks * (128 if narrow else 256)
        partials_at = scales_at + (4 * rows if narrow else 0)
        arrivals_at = partials_at + (cdiv(self.splits * m * problem.width, 4) * 16 if self.splits > 1 else 0)
        new_out = allocator(m, problem.width, problem.dtype)
        new_scratch = allocator(1, arrivals_at + 4 * counters, torch.uint8)
        start_slabs, slab_sizes = self._slab_launcher(problem, chunks, counters)

        def run(a: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
            out, scratch = new_out(), new_scratch()
            slabs = scratch.data_ptr()
            tokens, partials, arrivals = slabs + scales_at, slabs + partials_at, slabs + arrivals_at
            start_slabs(a.data_ptr(), slabs, tokens, arrivals, *slab_sizes)
            inputs = slabs, codes.data_ptr(), scales.data_ptr(), address(bias)
            start(*inputs, out.data_ptr(), tokens, partials, arrivals, m, constant)
            return out

        return run

    def _before_reducing(self, start: Callable[..., None], constant: Tiling, problem: Problem) -> Multiply:
        m, size, splits = problem.m, problem.m * problem.width, self.splits
        new_out, new_scratch = allocator(m, problem.width, problem.dtype), allocator(splits, size, torch.float32)
        grid, example = (cdiv(size, _REDUCE_BLOCK), 1, 1), (torch.float32, problem.dtype, size)
        start_reduce = compile_launcher(_early_reduce_kernel, grid, example, (splits, _REDUCE_BLOCK), launch_pdl=True)

        def run(a: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
            out, scratch = new_out(), new_scratch()
            partials = scratch.data_ptr()
            start(a.data_ptr(), codes.data_ptr(), scales.data_ptr(), address(bias), 0, 0, partials, 0, m, constant)
            start_reduce(partials, out.data_ptr(), size, splits, _REDUCE_BLOCK)
            return out

        return run
