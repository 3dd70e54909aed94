"""The staged kernel's tiles, its shared memory, and its launches."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ...common.base import Plan, cdiv, power_of_two, require_config
from ...common.compiling import compile_launcher
from ...common.problem import Problem, as_constants
from ..common.launch import SHARED_BYTES, address, allocator, register_limit, sm_count
from ..common.octaves import samples_for
from ..common.partials import compile_adding, partial_bytes
from ..common.scheduler import Work, can_cluster, divide
from ..common.tma import describer
from .atoms import compile_atoms
from .e4m3_atoms import compile_e4m3_atoms
from .kernel import staged_kernel
from .rings import THREAD_WEIGHT_BYTES, Tiling

_EARLY_BYTES = 2e6  # of B, which are fetched during the launch before; more would delay that
_MOST_EARLY_CHUNKS = 4  # for each CTA


class _Rows(NamedTuple):
    """How A comes to the kernel."""

    example: object  # of its first argument
    prepare: Callable[[Tensor, int], object]  # that argument, from A and the scratch's address
    scratch_bytes: int  # before any token scales


def _boxes(problem: Problem, tiling: Tiling) -> _Rows:
    example, describe = describer(problem, tiling.box_rows)
    return _Rows(example, lambda a, _: describe(a), 0)


def _atoms(problem: Problem, tiling: Tiling, work: Work) -> _Rows:
    rows, chunks = work.row_tiles * tiling.block_m, work.steps * tiling.slices
    atom_bytes = work.row_tiles * work.steps * tiling.a_stage_bytes
    compile_writing = compile_e4m3_atoms if tiling.bits == 8 else compile_atoms
    start = compile_writing(problem, rows, chunks, tiling.block_m)

    def prepare(a: Tensor, atoms: int) -> int:
        start(a.data_ptr(), atoms)
        return atoms

    return _Rows(torch.uint8, prepare, atom_bytes)


@dataclasses.dataclass(frozen=True)
class HopperStaged:
    """Warpgroup MMAs. Unless the codes are repacked, a launch beside them prepares A."""

    block_m: int  # 8 to 256
    block_n: int  # a warpgroup for each 64
    slices: int  # sets of block_n / 16 warps that share K inside a CTA
    splits: int  # CTAs that share K
    stages: int  # steps that the rings hold
    last_wave: bool = False  # only its tiles are split

    @property
    def warps(self) -> int:
        return self.slices * self.block_n // 16

    def work(self, problem: Problem) -> Work:
        """Tiles that come in boxes are about equally tall, so that the last is not shorter than a box."""
        rows = 8 * cdiv(problem.m, 8 * cdiv(problem.m, self.block_m)) if problem.repacked else self.block_m
        return divide(problem, rows, self.block_n, 128 * self.slices, self.splits, self.last_wave)

    def has_partials(self, work: Work) -> bool:
        return work.split_tiles > 0 and not can_cluster(work)

    def tiling(self, problem: Problem) -> Tiling:
        layer = problem.layer
        a_stage = (128 if layer.bits == 8 else 256) * self.slices * self.block_m
        b_stage = THREAD_WEIGHT_BYTES * 32 * self.warps
        spare_stage = a_stage * self.stages
        b_ring = spare_stage + a_stage * (layer.bits == 8)  # The spare stage is for turning to 16 bits.
        sums = 4 * self.slices * (self.block_m + 16) * self.block_n  # Inboxes and then C take the rings' place.
        barriers = max(b_ring + self.stages * b_stage, sums)
        bits, fp16 = (16, layer.fp16) if layer.bits == 16 else (8 if layer.bits == 8 else 16, False)  # 4 come as bf16.
        whole = layer.k % (128 * self.slices) == 0 and layer.n % self.block_n == 0
        like = next(sample for sample in samples_for(problem) if sample.m >= problem.m)
        if self.work(like).work_tiles <= sm_count() or self._room(bits, fp16, layer.repacked, whole) == 1:
            # Over half of the shared memory, or early launches crowd on a few SMs.
            barriers = max(barriers, SHARED_BYTES // 2 + 512)
        shared_bytes = barriers + 8 * self.stages
        tiles = self.block_m, self.block_n, self.slices, self.stages
        box_rows = power_of_two(cdiv(self.block_m, self.block_n // 32), 8, 128)  # at most a box for each warp
        copiers = 2 * self.slices * cdiv(self.block_m, box_rows) if problem.repacked else 1
        memory = a_stage, b_stage, spare_stage, b_ring, barriers, shared_bytes
        return Tiling(bits, fp16, layer.format, layer.layout, *tiles, whole, box_rows, copiers, *memory)

    def kernel(self, problem: Problem) -> Hashable:
        """Equal for the configs that share a compiled kernel, given the types."""
        return self.tiling(problem)

    def together(self, tiling: Tiling) -> int:
        """The CTAs that can share an SM."""
        room = self._room(tiling.bits, tiling.fp16, tiling.repacked, tiling.whole)
        return max(min(SHARED_BYTES // tiling.shared_bytes, room), 1)

    def _room(self, bits: int, fp16: bool, repacked: bool, whole: bool) -> int:
        """The CTAs that an SM has registers for, if each takes only those that it needs."""
        is_bf16 = bits == 16 and not fp16
        is_lean = is_bf16 or self.stages == 3
        registers = max(104 + self.block_m // 2 + 8 * fp16 + 8 * (not whole), 128)
        if whole and self.block_m == 16 and is_bf16 and self.stages == 3:
            registers = 96
        elif (repacked and self.block_m <= 64) or (whole and self.block_m == 64 and is_lean):
            registers = 128
        elif not whole and (bits, self.block_m, self.stages) == (8, 32, 4):
            registers = 136
        return max(2048 // (self.warps * registers), 1)

    def plan(self, problem: Problem) -> Plan:
        """One allocation holds the atoms and any token scales, then any partials."""
        require_config(
            self,
            block_m=(self.block_m in range(8, 257, 8), "a multiple of 8 up to 256"),
            block_n=(self.block_n in (64, 128, 192, 256, 512), "192, or a power of two from 64 to 512"),
            slices=(self.slices == 1 or (self.slices == 2 and self.block_n in (64, 128)), "1, or 2 up to 128 columns"),
            splits=(self.splits >= 1, "at least 1"),
            stages=(self.stages >= 2, "at least 2"),
        )
        work, tiling = self.work(problem), self.tiling(problem)
        warps, together = power_of_two(self.warps, 4, 32), self.together(tiling)
        at_once = min(work.work_tiles, together * sm_count())
        early_chunks = round(_EARLY_BYTES * min(work.row_tiles, 4) / at_once / (68 * self.block_n))
        sizes = (*work, min(early_chunks, _MOST_EARLY_CHUNKS), as_constants(tiling))
        example, prepare, scales_at = _boxes(problem, tiling) if tiling.repacked else _atoms(problem, tiling, work)
        pointers = (example, torch.uint8, torch.uint8, problem.bias_type, problem.dtype, torch.float32, torch.float32)
        start = compile_launcher(
            staged_kernel,
            (work.work_tiles, 1, 1),
            pointers,
            sizes,
            tiling.shared_bytes,
            can_cluster(work),
            num_warps=warps,
            maxnreg=register_limit(warps, together),
            launch_pdl=True,
        )
        has_partials = self.has_partials(work)
        start_adding = compile_adding(work, self.block_n, problem.dtype)
        partials_at = scales_at + (4 * work.row_tiles * self.block_m if tiling.bits == 8 else 0)
        scratch_bytes = partials_at + has_partials * partial_bytes(work, self.block_n)
        new_out = allocator(problem.m, problem.width, problem.dtype)
        new_scratch = allocator(1, scratch_bytes, torch.uint8)

        def run(a: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
            out, scratch = new_out(), new_scratch() if scratch_bytes else None
            at = address(scratch) or 0
            rows, tokens, partials = prepare(a, at), at + scales_at, at + partials_at
            start(rows, codes.data_ptr(), scales.data_ptr(), address(bias), out.data_ptr(), tokens, partials, *sizes)
            if has_partials:
                start_adding(partials, out.data_ptr())
            return out

        return Plan(str(self), run)
