"""A's values rounded to 4 or 8 bits, for a 16-bit multiply. bf16 holds either kind exactly."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .base import INTERPRETED, decode, dequantize, encode, narrow, power_of_two, quantize
from .problem import Problem
from .tiles import rows_in_use


def odd_bfloat16(a: Tensor) -> Tensor:
    """fp16 rounded to odd in bf16, which quantises exactly as the fp16 value itself would."""
    bits = a.float().view(torch.int32)
    bits |= (bits & 0xFFFF) + 0xFFFF
    return (bits >> 16).to(torch.int16).view(torch.bfloat16)


def round_in_torch(rows: Tensor, bits: int) -> Tensor:
    if bits != 8:
        return rows if bits == 16 else dequantize(*quantize(rows))
    largest = rows.abs().amax(1, keepdim=True).float()
    scale = ((((largest.view(torch.int32) + 0x1FFFFF) >> 23) - 8).clamp(1, 254) << 23).view(torch.float32)
    return ((rows / scale).to(torch.float8_e4m3fn).float() * scale).where(largest.isfinite(), torch.nan)


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """bf16 or fp16 as fp32. The interpreter would lose bf16's denormals in a cast."""
    if values.dtype == tl.bfloat16:
        wide = (values.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = values.to(tl.float32)
    return wide


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """These order as the magnitudes do, with NaN on top."""
    return widen(values).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def token_scale(largest: tl.tensor) -> tl.tuple:
    """The least power of two that brings a row within e4m3's 448, and its inverse. NaN for a row that is not finite."""
    byte = tl.maximum(((largest + 0x1FFFFF) >> 23) - 8, 1)
    scale = tl.where(largest < 0x7F800000, byte << 23, 0x7FC00000)
    return scale.to(tl.float32, bitcast=True), ((254 - byte) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _to_e4m3(values: tl.tensor) -> tl.tensor:
    """Adding a number whose last bit is worth one step of e4m3 rounds to even. Not every GPU has the type."""
    binade = tl.maximum(values.to(tl.int32, bitcast=True) & 0x7F800000, (127 - 6) << 23)
    magic = (binade + (20 << 23) + 0x400000).to(tl.float32, bitcast=True)
    return values + magic - magic


@triton.jit
def _to_mxfp4(values: tl.tensor) -> tl.tensor:
    bits = widen(values).to(tl.int32, bitcast=True)
    odd = (bits | (bits & 0xFFFF) + 0xFFFF) >> 16  # as `odd_bfloat16`
    codes, scales = encode(odd[None, :])
    return tl.reshape(decode(codes, scales), values.shape)


@triton.jit(do_not_specialize=["m"])
def _round_kernel(
    a: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    K: tl.constexpr,
    BITS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program holds one row of A, BLOCK values at a time."""
    row = tl.program_id(0)
    if row % TILE_ROWS >= rows_in_use(table, m, row // TILE_ROWS, TILE_ROWS):
        return
    k = tl.arange(0, BLOCK)
    a, out = a + row.to(tl.int64) * K, out + row.to(tl.int64) * K
    if BITS == 8:
        largest = tl.zeros((BLOCK,), tl.int32)
        for first in range(0, K, BLOCK):
            largest = tl.maximum(largest, magnitude_bits(tl.load(a + (first + k), k < K - first, 0)))
        scale, inverse = token_scale(tl.max(largest))
    for first in range(0, K, BLOCK):
        values = tl.load(a + (first + k), k < K - first, 0)
        rounded = _to_e4m3(widen(values) * inverse) * scale if BITS == 8 else _to_mxfp4(values)
        tl.store(out + (first + k), narrow(rounded, tl.bfloat16), k < K - first)


def round_on_device(a: Tensor, table: Tensor | None, problem: Problem) -> Tensor:
    out = a.new_empty(a.shape, dtype=torch.bfloat16)
    block = power_of_two(problem.k, 512, 8192 if INTERPRETED else 2048)
    _round_kernel[(problem.m,)](
        a, table, out, problem.m, problem.k, problem.activation_bits, problem.tile_rows or 1, block
    )
    return out
