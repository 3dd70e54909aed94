"""A copy of A's rows in the form that a multiply wants: rounded, and perhaps packed or reordered."""

import dataclasses

import torch
import triton
import triton.language as tl

from .base import INTERPRETED, cdiv, decode, encode, narrow, power_of_two
from .rounding import magnitude_bits, odd_bits, to_e4m3, token_scale, widen

FP8_BLOCK = tl.constexpr(128)


@dataclasses.dataclass(frozen=True)
class Form:
    """Rounded values are held in bf16. If `packed`, they are e4m3 with a scale for each row, or MXFP4.

    If `reordered`, values take the order of Hopper's decoder. In 16 bits, a group is transposed as rows of four.
    e4m3 is padded to whole chunks, which are transposed as rows of eight runs of four.
    """

    k: int
    bits: int
    packed: bool
    reordered: bool
    rows: int  # that a program holds
    block: int  # values of a row that it holds at a time
    length: int  # of a row of the copy, in its elements

    @staticmethod
    def of(k: int, bits: int, packed: bool = False, reordered: bool = False) -> "Form | None":
        """None where A serves as it is."""
        return None if bits == 16 and not reordered else Form.copy(k, bits, packed, reordered)

    @staticmethod
    def copy(k: int, bits: int = 16, packed: bool = False, reordered: bool = False) -> "Form":
        block = power_of_two(k, 128, 8192)
        length = k if not packed else k // 2 if bits == 4 else 128 * cdiv(k, 128) if reordered else k
        return Form(k, bits, packed, reordered, max((32768 if INTERPRETED else 4096) // block, 1), block, length)

    def types(self, a_type: torch.dtype) -> tuple[torch.dtype, torch.dtype | None]:
        """Those of the copy, and of its scales."""
        if self.packed:
            return (torch.uint8, torch.uint8) if self.bits == 4 else (torch.float8_e4m3fn, torch.float32)
        return a_type if self.bits == 16 else torch.bfloat16, None

    @property
    def scales(self) -> int:
        """Those of a row, if it is packed."""
        return self.k // 32 if self.bits == 4 else 1


@triton.jit
def _transposed(values: tl.tensor, ACROSS: tl.constexpr, DOWN: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Runs of RUN values, taken as matrices of DOWN by ACROSS runs."""
    matrices = tl.reshape(values, (values.shape[0] * values.shape[1] // (DOWN * ACROSS * RUN), DOWN, ACROSS, RUN))
    return tl.reshape(tl.permute(matrices, (0, 2, 1, 3)), values.shape)


@triton.jit
def _load(a: tl.tensor, scales: tl.tuple, first: tl.tensor, present: tl.tensor, F: tl.constexpr) -> tl.tensor:
    k = first + tl.arange(0, F.block)[None, :]
    values = tl.load(a + k, present & (k < F.k), 0.0)
    if scales is not None:
        block = first // FP8_BLOCK + tl.arange(0, F.block // FP8_BLOCK)[None, :]
        factors = tl.load(scales[0][:, None] + block * scales[1], present & (block < F.k // FP8_BLOCK), 0)
        blocks = tl.reshape(values.to(tl.float32), (F.rows, F.block // FP8_BLOCK, FP8_BLOCK))
        values = tl.reshape(blocks * factors[:, :, None], (F.rows, F.block))
    return values


@triton.jit
def write_rows(
    a: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    row: tl.tensor,
    present: tl.tensor,
    F: tl.constexpr,
    row_of_a: tl.tensor = None,
    a_scales: tl.tuple = None,
) -> None:
    """If `a` is e4m3, `a_scales` are each row's first address and their stride. There is one for each FP8_BLOCK."""
    a += (row if row_of_a is None else row_of_a).to(tl.int64)[:, None] * F.k
    row, present, k = row.to(tl.int64)[:, None], present[:, None], tl.arange(0, F.block)[None, :]
    out += row * F.length
    values = _load(a, a_scales, 0, present, F)
    if F.bits == 8:
        largest = magnitude_bits(values)
        for first in range(F.block, F.k, F.block):
            largest = tl.maximum(largest, magnitude_bits(_load(a, a_scales, first, present, F)))
        scale, inverse = token_scale(tl.max(largest, 1)[:, None])
        if F.packed:
            tl.store(out_scales + row, scale, present)
    for first in range(0, F.k, F.block):
        if first > 0:
            values = _load(a, a_scales, first, present, F)
        if F.bits == 4 and F.packed:
            codes, scales = encode(odd_bits(values))
            byte, group = first // 2 + tl.arange(0, F.block // 2), first // 32 + tl.arange(0, F.block // 32)
            tl.store(out + byte[None, :], codes, present & (byte < F.length)[None, :])
            tl.store(out_scales + row * (F.k // 32) + group[None, :], scales, present & (group < F.k // 32)[None, :])
        else:
            if F.packed:
                copy = (widen(values) * inverse).to(tl.float8e4nv)
            elif F.bits == 8:
                copy = narrow(to_e4m3(widen(values) * inverse) * scale, tl.bfloat16)
            elif F.bits == 4:
                codes, scales = encode(odd_bits(values))
                copy = narrow(decode(codes, scales), tl.bfloat16)
            else:
                copy = values
            if F.reordered:
                copy = _transposed(copy, 8, 4, 4) if F.packed else _transposed(copy, 4, 8, 1)
            tl.store(out + first + k, copy, present & (k < F.length - first))
