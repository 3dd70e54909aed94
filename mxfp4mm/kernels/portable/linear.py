"""Plain Triton for every mode: for any GPU that has no tuned kernel, and for the interpreter."""

import dataclasses
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.base import INTERPRETED, Plan, cdiv, power_of_two, reduce_kernel
from ..common.epilogue import load_bias, store
from ..common.problem import Problem, as_constants
from ..common.repacking import GATHER, LAST_PAIR_BITS, SHIFT, TINY_BITS, TURN
from ..common.rounding import widen
from ..common.rows import Form, write_rows
from ..common.scales import row_scale_at, scale_at
from ..common.tiles import first_weight_row, grid_for, this_tile


@triton.constexpr_function
def _format_of(dtype: tl.dtype) -> str:
    """`tl.dot_scaled`'s name for A's elements."""
    return {"uint8": "e2m1", "fp8e4nv": "e4m3"}.get(dtype.name, dtype.name)


@triton.jit
def _bfloat16(bits: tl.tensor) -> tl.tensor:
    """The low 16 bits as a number. The interpreter has no arithmetic in bf16."""
    values = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return widen(values) if INTERPRETED else values


@triton.jit
def decode_words(words: tl.tensor, scales: tl.tensor, IN_ORDER: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """The values [R, 32 G] of `words` [R, 4 G] and their `scales`: [R, G] in MXFP4, or [R, 2 G] in NVFP4.

    Unless IN_ORDER, a word's value 4 h + j goes to 2 j + h.
    A code `seem` placed as `s000000e em000000` reads as its value times 2^-126. Four codes move at once.
    """
    if LAYOUT == "repacked":
        turned = words << TURN | (words.to(tl.uint32) >> -TURN + 32).to(tl.int32)
        pairs = tl.join(tl.join(words, turned), tl.join(words << SHIFT, (turned & LAST_PAIR_BITS) * GATHER)) & TINY_BITS
    else:
        SIGNS: tl.constexpr = 0x88008800 - (1 << 32)
        both = tl.join(words << 8, words) & SIGNS | tl.join(words << 2, words >> 6) & ~SIGNS
        pairs = tl.join(both << 4, both) & TINY_BITS
    if LAYOUT == "spread":  # Byte j has both signs of pair j, and a multiply takes each to its half.
        signs = (tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)) & 0x88) * 0x10000100
        pairs = pairs & 0x01C001C0 | signs & ~0x7FFF7FFF
    tiny = _bfloat16(tl.join(pairs, pairs >> 16))
    if LAYOUT == "repacked":
        tiny = tl.reshape(tiny, (words.shape[0], words.shape[1] // 4, 2, 2, 4, 2))
        tiny = tl.permute(tiny, (0, 1, 4, 2, 3, 5) if IN_ORDER else (0, 1, 4, 3, 5, 2))
    elif IN_ORDER:
        tiny = tl.permute(tiny, (0, 1, 4, 2, 3))
    SHARING: tl.constexpr = 8 * words.shape[1] // scales.shape[1]
    if SHARING == 32:
        factors = _bfloat16(tl.where(scales == 255, 0x7FC0, tl.maximum(scales << 7, 0x40)))
    else:  # At the foot of bf16, e4m3 reads as its value times 2^-120.
        factors = _bfloat16(scales << 4) * _bfloat16(tl.full((), 0x7B80, tl.int32))
    values = tl.reshape(tiny, (scales.shape[0], scales.shape[1], SHARING)) * _bfloat16(tl.full((), 0x7E80, tl.int32))
    return tl.reshape(values * factors[:, :, None], (words.shape[0], 8 * words.shape[1]))


@triton.jit
def scale_places(
    row: tl.tensor, first_group: tl.tensor, GROUPS: tl.constexpr, K: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tuple:
    """The bytes that hold the scales of so many groups, in the order of K, and whether K reaches each."""
    if FORMAT == "mxfp4":
        group, later = first_group + tl.arange(0, GROUPS)[None, :], 0
    else:
        half = tl.arange(0, 2 * GROUPS)[None, :]
        group, later = first_group + half // 2, half % 2 * 2
    return scale_at(row, group, K, FORMAT) + later, group < K // 32


@triton.jit
def _deal_rows(rows: tl.tensor, HANDS: tl.constexpr) -> tl.tensor:
    """Runs of eight rows, dealt out in turn to HANDS parts that then follow each other."""
    runs = tl.reshape(rows, (rows.shape[0] // (8 * HANDS), HANDS, 8, rows.shape[1]))
    return tl.reshape(tl.permute(runs, (1, 0, 2, 3)), rows.shape)


@triton.jit
def _dot_in_place(weights: tl.tensor, values: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Add `weights`, not IN_ORDER, times a few rows of A. `total` is transposed, with its rows dealt to four warps.

    Order is free inside a sum. In this one, each thread of `mma.sync` has loaded its own weights, and only A moves.
    """
    N: tl.constexpr = weights.shape[0]
    M: tl.constexpr = values.shape[0]
    K: tl.constexpr = values.shape[1]
    weights = tl.reshape(tl.permute(tl.reshape(weights, (N, 4, K // 16, 4)), (0, 2, 1, 3)), (N, K))
    values = tl.reshape(tl.permute(tl.reshape(values, (M, 4, K // 32, 2, 2, 2)), (0, 2, 4, 1, 5, 3)), (M, K))
    return tl.dot(_deal_rows(weights, 4), values.T, total)


class Operands(NamedTuple):
    """A tile's rows of A and of B, as columns, and which of them exist."""

    a: tl.tensor
    codes: tl.tensor  # words, or for `tl.dot_scaled` bytes
    scales: tl.tensor  # words, because Triton does not load single bytes ahead
    a_row: tl.tensor
    in_m: tl.tensor
    b_row: tl.tensor
    in_n: tl.tensor


@triton.jit
def general_sums(
    operands: Operands,
    a_scales: tl.tensor,
    split: tl.tensor,
    P: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    SCALED_DOT: tl.constexpr,
) -> tl.tensor:
    """A tile's sums over one share of K. With `a_scales`, A is packed."""
    a, codes, scales, a_row, in_m, b_row, in_n = operands
    K: tl.constexpr = P.k
    BLOCK_M: tl.constexpr = a_row.shape[0]
    BLOCK_N: tl.constexpr = b_row.shape[0]
    STEPS: tl.constexpr = (K + BLOCK_K * SPLITS - 1) // (BLOCK_K * SPLITS)
    WHOLE: tl.constexpr = K % (BLOCK_K * SPLITS) == 0
    FORMAT: tl.constexpr = _format_of(a.dtype.element_ty)
    A_GROUP: tl.constexpr = 16 if FORMAT == "e2m1" else 32
    GROUP: tl.constexpr = 16 if SCALED_DOT else 4
    TRANSPOSED: tl.constexpr = SCALED_DOT or BLOCK_M < 64
    total = tl.zeros((BLOCK_N, BLOCK_M) if TRANSPOSED else (BLOCK_M, BLOCK_N), tl.float32)
    for step in range(STEPS):
        first_group = (split * STEPS + step) * (BLOCK_K // 32)
        k = first_group * A_GROUP + tl.arange(0, BLOCK_K // 32 * A_GROUP)[None, :]
        values = tl.load(a + (a_row * (K // 32 * A_GROUP) + k), in_m & ((k < K // 32 * A_GROUP) | WHOLE), 0.0)
        at, in_k = scale_places(b_row, first_group, BLOCK_K // 32, K, P.format)
        in_k |= WHOLE
        b_scales = tl.load(scales + (at >> 2), in_n & in_k, 0) >> (at & 3) * 8 & 0xFF
        place = first_group * GROUP + tl.arange(0, BLOCK_K // 32 * GROUP)[None, :]
        offsets = (b_row // 16 * (K // 2) + b_row % 16 + place // GROUP * 16) * GROUP + place % GROUP
        b_codes = tl.load(codes + offsets, in_n & ((place < K // 32 * GROUP) | WHOLE), 0)
        if FORMAT == "e2m1":
            group = first_group + tl.arange(0, BLOCK_K // 32)[None, :]
            group_scales = tl.load(a_scales + (a_row * (K // 32) + group), in_m & in_k, 0)
            total = tl.dot_scaled(b_codes, b_scales.to(tl.uint8), "e2m1", values.T, group_scales, FORMAT, total)
        elif SCALED_DOT:
            total = tl.dot_scaled(b_codes, b_scales.to(tl.uint8), "e2m1", values.T, None, FORMAT, total)
        else:
            values = widen(values) if INTERPRETED else values
            weights = decode_words(b_codes, b_scales, not TRANSPOSED, P.layout).to(values.dtype)
            total = _dot_in_place(weights, values, total) if TRANSPOSED else tl.dot(values, weights.T, total)

    if TRANSPOSED and not SCALED_DOT:
        total = _deal_rows(total, BLOCK_N // 32)
    total = total.T if TRANSPOSED else total
    if FORMAT == "e4m3":
        total *= tl.load(a_scales + a_row, in_m, 0)
    if P.format == "nvfp4":
        total *= tl.load(row_scale_at(scales, b_row, K), in_n, 0).T
    return total


@triton.jit(do_not_specialize=["m"])
def _multiply_kernel(
    a: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    P: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    SCALED_DOT: tl.constexpr,
) -> None:
    """A program holds one tile of C over one share of K, and writes it to out[split]."""
    tile = this_tile(m, P.width, BLOCK_M, BLOCK_N)
    a += tile.first_row.to(tl.int64) * P.k
    codes += first_weight_row(tile) * (P.k // (2 if SCALED_DOT else 8))
    scales += scale_at(first_weight_row(tile), 0, P.k, P.format) // 4
    row, column = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N)
    in_n = (column[:, None] < P.n - tile.first_column) | (P.n % BLOCK_N == 0)
    operands = Operands(a, codes, scales, row, row < tile.rows, column[:, None], in_n)
    total = general_sums(operands, None, tile.split, P, BLOCK_K, SPLITS, SCALED_DOT)
    if bias is not None:
        total += load_bias(bias, tile, column, True)[None, :]
    store(out + tile.split.to(tl.int64) * m * P.width, total, tile, row, column[None, :])


@triton.jit(do_not_specialize=["m"])
def _round_kernel(a: tl.tensor, out: tl.tensor, m: tl.tensor, FORM: tl.constexpr) -> None:
    """A program holds a few rows of A."""
    row = tl.program_id(0) * FORM.rows + tl.arange(0, FORM.rows)
    write_rows(a, out, None, row, row < m, FORM)


def general_options(warps: int, stages: int, scaled_dot: bool) -> dict[str, int]:
    return {"num_warps": warps, "num_stages": stages} | ({"matrix_instr_nonkdim": 16} if scaled_dot else {})


@dataclasses.dataclass(frozen=True)
class General:
    """The tiles of the package's portable kernel. With fewer than 16 bits, a launch that rounds A comes first."""

    block_m: int
    block_n: int  # a multiple of 32, the rows that share a run of scales
    block_k: int
    warps: int
    splits: int  # programs that share K; more than one needs the reduce kernel
    stages: int = 3
    scaled_dot: bool = False  # leave the decoding to `tl.dot_scaled`, on gfx950

    def plan(self, problem: Problem) -> Plan:
        m, width, splits = problem.m, problem.width, self.splits
        grid = grid_for(problem, self.block_m, self.block_n, splits)
        constants = (as_constants(problem.layer), self.block_m, self.block_n, self.block_k, splits, self.scaled_dot)
        options = general_options(self.warps, self.stages, self.scaled_dot)
        form = Form.of(problem.k, problem.activation_bits)
        code_type, reduce_block = torch.uint8 if self.scaled_dot else torch.int32, 16384 if INTERPRETED else 512

        # This goes through the JIT each time: on AMD it picks other code for tensors over 2 GiB.
        def run(a: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
            out = a.new_empty(m, width)
            partials = a.new_empty((splits, m, width), dtype=torch.float32) if splits > 1 else out
            if form:
                unrounded, a = a, a.new_empty(a.shape, dtype=torch.bfloat16)
                _round_kernel[(cdiv(m, form.rows),)](unrounded, a, m, as_constants(form), num_warps=8)
            weight = codes.view(code_type), scales.view(torch.int32)
            _multiply_kernel[grid](a, *weight, bias, partials, m, *constants, **options)
            if splits > 1:
                reduce_kernel[(cdiv(m * width, reduce_block),)](partials, out, m * width, splits, reduce_block, "")
            return out

        return Plan(f"{self}{' in the interpreter' if INTERPRETED else ''}", run)


def choose_general(problem: Problem, scaled_dot: bool = False) -> General:
    """K is split where it is long and the tiles are few. The tiles fit 64 KiB of shared memory."""
    (m, n, k), scaled_dot = problem.shape, scaled_dot and problem.format == "mxfp4"
    shortest = 16 if scaled_dot or torch.version.hip else 8  # of the vendor's MMAs
    block_m = power_of_two(m, shortest, 128)
    if INTERPRETED:  # Its time goes by the number of tiles.
        block_n, block_k = 256, 512
    else:
        block_n, block_k = (128, 64) if block_m > 32 else (64, 128)
    tiles = power_of_two(cdiv(m, block_m), 1, 512) * cdiv(n, block_n)
    splits = max(min((1024 if block_m <= 32 else 256) // tiles, k // 512, 8), 1)
    warps = 8 if block_m == 128 and not scaled_dot else 4
    return General(block_m, block_n, block_k, warps, splits, 2 if scaled_dot else 3, scaled_dot)
