"""The staged kernel's tiles, its shared memory, and the launches around it."""

import dataclasses
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...submission import Multiply, Plan, cdiv, compile_launcher, reduce_kernel, require_config
from .launch import SHARED_BYTES, allocator, in_one_launch, multiprocessors
from .rounding import round_kernel
from .staged import THREAD_WEIGHT_BYTES, Tiling, staged_kernel

_REDUCE_BLOCK = 512


@triton.jit
def _early_reduce_kernel(
    partials: tl.tensor, out: tl.tensor, size: tl.int64, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """`reduce_kernel`, launched before its producer has ended."""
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
        span = 128 * self.parts * self.splits
        steps = cdiv(k, span)
        a_stage, b_stage = 256 * self.parts * self.block_m, THREAD_WEIGHT_BYTES.value * 32 * self.warps
        b_ring = a_stage * (steps if self.fused else self.stages)
        sum_bytes = self.parts * self.block_m * self.block_n * (4 if span > 128 else 2)
        barriers = max(b_ring + self.stages * b_stage, sum_bytes)
        if cdiv(n, self.block_n) * self.splits <= multiprocessors():
            # Over half of the shared memory, or early launches pile up on a few multiprocessors.
            barriers = max(barriers, SHARED_BYTES // 2 + 512)
        unit = a_stage if self.fused else 64 * self.block_m
        shared_bytes = cdiv(barriers + (0 if self.fused else 8 * self.stages), unit) * unit
        whole = k % span == 0 and n % self.block_n == 0
        return Tiling(
            n, k, self.block_m, self.block_n, self.parts, self.splits, steps, self.stages, self.fused, whole,
            a_stage, b_stage, b_ring, barriers, shared_bytes,
        )  # fmt: skip

    def build(self, m: int, n: int, k: int) -> Plan:
        require_config(
            self,
            block_m=(self.block_m in (8, 16, 32, 64, 128, 256), "a power of two from 8 to 256"),
            block_n=(self.block_n in (64, 128, 256, 512), "a power of two from 64 to 512"),
            parts=(self.warps in (4, 8, 16, 32), "a power of two that keeps a block within 32 warps"),
            splits=(self.splits >= 1, "at least 1"),
            stages=(self.stages >= 2, "at least 2"),
        )
        tiling = self.tiling(n, k)
        constant = Tiling(*map(tl.constexpr, vars(tiling).values()))
        a_type = torch.int32 if self.fused else torch.bfloat16
        start = compile_launcher(
            staged_kernel,
            (cdiv(m, self.block_m), cdiv(n, self.block_n), self.splits),
            (a_type, torch.uint8, torch.uint8, torch.bfloat16, torch.float32, torch.int32, m),
            (constant,),
            tiling.shared_bytes,
            num_warps=self.warps,
            launch_pdl=not self.fused,
        )
        if not self.fused:
            return Plan(str(self), self._after_rounding(start, constant, m, tiling))
        if self.splits > 1:
            return Plan(str(self), self._before_reducing(start, constant, m, n))
        return Plan(str(self), in_one_launch(start, m, n, 0, 0, m, constant))

    def _after_rounding(self, start: Callable[..., None], constant: Tiling, m: int, tiling: Tiling) -> Multiply:
        """One allocation holds the slabs, then any partials and their counters."""
        n, block_m, row_tiles = tiling.n, self.block_m, cdiv(m, self.block_m)
        chunks = tiling.steps * self.parts * self.splits
        counters = row_tiles * cdiv(n, self.block_n) * self.warps if self.splits > 1 else 0
        partials_at = row_tiles * block_m * chunks * 256
        arrivals_at = partials_at + (4 * self.splits * m * n if self.splits > 1 else 0)
        new_out, new_scratch = allocator(m, n), allocator(1, arrivals_at // 2 + 2 * counters)
        row_pairs, grid = tiling.k // 2, (row_tiles * block_m // 8, cdiv(chunks, 2), 1)
        pointers = (torch.int32, torch.bfloat16, torch.int32 if counters else None)
        example = (*pointers, m, row_pairs, chunks, block_m, counters)
        start_round = compile_launcher(round_kernel, grid, example, (), num_warps=4, launch_pdl=True)

        def run(a: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
            out, scratch = new_out(), new_scratch()
            slabs = scratch.data_ptr()
            partials, arrivals = slabs + partials_at, slabs + arrivals_at
            start_round(a.data_ptr(), slabs, arrivals, m, row_pairs, chunks, block_m, counters)
            start(slabs, codes.data_ptr(), scales.data_ptr(), out.data_ptr(), partials, arrivals, m, constant)
            return out

        return run

    def _before_reducing(self, start: Callable[..., None], constant: Tiling, m: int, n: int) -> Multiply:
        size, splits = m * n, self.splits
        new_out, new_scratch = allocator(m, n), allocator(splits, 2 * size)
        grid, example = (cdiv(size, _REDUCE_BLOCK), 1, 1), (torch.float32, torch.bfloat16, size)
        start_reduce = compile_launcher(_early_reduce_kernel, grid, example, (splits, _REDUCE_BLOCK), launch_pdl=True)

        def run(a: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
            out, scratch = new_out(), new_scratch()
            partials = scratch.data_ptr()
            start(a.data_ptr(), codes.data_ptr(), scales.data_ptr(), 0, partials, 0, m, constant)
            start_reduce(partials, out.data_ptr(), size, splits, _REDUCE_BLOCK)
            return out

        return run
