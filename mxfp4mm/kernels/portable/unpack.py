"""Shuffled weights as dense ones, for the multiplies of a backward pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.base import INTERPRETED, aligned, cdiv, narrow
from ..common.in_torch import values_of
from ..common.scales import format_of, row_scale_at, scale_at
from .linear import decode_words, scale_places

_ROWS, _GROUPS = 32, 8  # whose scales are adjacent


@triton.jit
def unpack_kernel(
    words: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """A program holds GROUPS groups of ROWS rows."""
    PIECES: tl.constexpr = (K // 32 + GROUPS - 1) // GROUPS
    first_row, first_group = (tl.program_id(0) // PIECES).to(tl.int64) * ROWS, tl.program_id(0) % PIECES * GROUPS
    words += first_row * (K // 8)
    scales += scale_at(first_row, 0, K, FORMAT)
    out += first_row * K
    row = tl.arange(0, ROWS)[:, None]
    word = 4 * first_group + tl.arange(0, 4 * GROUPS)[None, :]
    k = 32 * first_group + tl.arange(0, 32 * GROUPS)[None, :]
    codes = tl.load(words + (row // 16 * (K // 2) + row % 16 + word // 4 * 16) * 4 + word % 4, word < K // 8, 0)
    at = scale_places(row, first_group, GROUPS, K, FORMAT)[0]
    values = decode_words(codes, tl.load(scales + at).to(tl.int32), True, "nibbles")
    if FORMAT == "nvfp4":
        values = values.to(tl.float32) * tl.load(row_scale_at(scales, row, K))
    tl.store(out + row * K + k, narrow(values, tl.bfloat16), k < K)


def unpack(codes: Tensor, scales: Tensor) -> Tensor:
    """The values [..., N, K] of shuffled codes [..., N, K/2]: in bf16, which holds MXFP4 exactly, or fp32 on a CPU."""
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    codes, scales = codes.flatten(0, -2), scales.flatten(0, -2)
    n, k = len(codes), shape[-1]
    if codes.is_cpu and not INTERPRETED:
        return values_of(codes, scales).view(shape)
    out = codes.new_empty(shape, dtype=torch.bfloat16)
    with torch.accelerator.device_index(codes.device.index):
        unpack_kernel[(n // _ROWS * cdiv(k // 32, _GROUPS),)](
            aligned(codes).view(torch.int32), aligned(scales), out, k, _ROWS, _GROUPS, format_of(codes, scales)
        )
    return out
