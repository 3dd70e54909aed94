"""The two formats of weights, which differ only in their scales, and where kernels find those.

MXFP4 has a power of two for each group of 32 values. NVFP4 has an e4m3 number for each half of a group, and an fp32
*row scale*, which is that of the tensor from which the row came. The kernels apply it to their sums.

Shuffled scales come in *blocks* of 256 bytes for 32 rows. A word holds rows n and n + 16, for two groups that lie
four apart in MXFP4, and for the two halves of one group in NVFP4. There, one more block follows with the row scales.
"""

import triton
import triton.language as tl
from torch import Tensor

from .base import cdiv, padded_scale_shape, scale_offset

VALUES_PER_SCALE = {"mxfp4": 32, "nvfp4": 16}


def require_format(weight_format: object, activation_bits: int = 16) -> None:
    if not isinstance(weight_format, str) or weight_format not in VALUES_PER_SCALE:
        raise ValueError(f"weight_format must be 'mxfp4' or 'nvfp4', got {weight_format!r}")
    if weight_format == "nvfp4" and activation_bits != 16:
        raise ValueError(
            f"NVFP4 needs activation_bits=16, got {activation_bits}: its weights are exact in 16 bits, and not in fewer"
        )


def scale_shape(n: int, k: int, weight_format: str) -> tuple[int, int]:
    """That of the shuffled scales of an [n, k] matrix."""
    rows, columns = padded_scale_shape(n, k)
    return rows, columns if weight_format == "mxfp4" else 8 * cdiv(k, 128) + 8


def format_of(codes: Tensor, scales: Tensor) -> str:
    """Of shuffled tensors. NVFP4's scales are always the wider."""
    return "nvfp4" if scales.shape[-1] == scale_shape(0, 2 * codes.shape[-1], "nvfp4")[1] else "mxfp4"


@triton.jit
def row_bytes(k: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    return (k + 255 >> (8 if FORMAT == "mxfp4" else 7)) * 8


@triton.jit
def scale_at(row: tl.tensor, group: tl.tensor, k: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The byte that belongs to a row's group. NVFP4 has that of the second half two bytes on."""
    if FORMAT == "mxfp4":
        at = scale_offset(row, group, k)
    else:
        at = scale_offset(row, group // 4 * 8 + group % 4, 2 * k + 256)
    return at


@triton.jit
def block_of(chunk: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The block that holds the scales of a chunk of 128 values."""
    return chunk >> 1 if FORMAT == "mxfp4" else chunk


@triton.jit
def row_scale_at(scales: tl.tensor, row: tl.tensor, k: tl.tensor) -> tl.tensor:
    """The address of an NVFP4 row's scale."""
    blocks = (row >> 5).to(tl.int64) * (k + 255 >> 7) + (k + 127 >> 7)
    return scales.to(tl.pointer_type(tl.float32)) + (64 * blocks + (row & 31))
