"""A's values rounded to 4 or 8 bits, for a 16-bit multiply. bf16 holds either kind exactly."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .base import dequantize, quantize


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
def to_e4m3(values: tl.tensor) -> tl.tensor:
    """Adding a number whose last bit is worth one step of e4m3 rounds to even. Not every GPU has the type."""
    binade = tl.maximum(values.to(tl.int32, bitcast=True) & 0x7F800000, (127 - 6) << 23)
    magic = (binade + (20 << 23) + 0x400000).to(tl.float32, bitcast=True)
    return values + magic - magic


@triton.jit
def odd_bits(values: tl.tensor) -> tl.tensor:
    """The bits of `odd_bfloat16`."""
    bits = widen(values).to(tl.int32, bitcast=True)
    return (bits | (bits & 0xFFFF) + 0xFFFF) >> 16
