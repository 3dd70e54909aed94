"""One description of a multiply."""

import copy
import dataclasses
from typing import NamedTuple, TypeVar

import torch
import triton.language as tl
from torch import Tensor

from .base import INTERPRETED, padded_scale_shape, require_tensor, validate
from .repacking import Layout
from .scales import format_of, require_format

ACTIVATION_TYPES = (torch.bfloat16, torch.float16)
FLOAT_TYPES = (*ACTIVATION_TYPES, torch.float32)
ACTIVATION_BITS = (4, 8, 16)
_NAMES = ("a", "weight.codes", "weight.scales")


class Problem(NamedTuple):
    """C [m, width] = rounded(A [m, k]) @ B [n, k].T + bias, with A and C of type `dtype`."""

    m: int
    n: int
    k: int
    width: int  # the rows of B that are not padding
    dtype: torch.dtype = torch.bfloat16
    activation_bits: int = 4
    bias_type: torch.dtype | None = None
    format: str = "mxfp4"
    layout: Layout = "nibbles"

    @property
    def repacked(self) -> bool:
        return self.layout == "repacked"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    @property
    def layer(self) -> "Layer":
        is_fp16 = self.dtype == torch.float16
        return Layer(self.n, self.k, self.width, self.activation_bits, is_fp16, self.format, self.layout)


@dataclasses.dataclass(frozen=True)
class Layer:
    """What of a `Problem` is compiled into a kernel."""

    n: int
    k: int
    width: int
    bits: int
    fp16: bool
    format: str
    layout: Layout

    @property
    def repacked(self) -> bool:
        return bool(self.layout == "repacked")


_Sizes = TypeVar("_Sizes")


def as_constants(sizes: _Sizes) -> _Sizes:
    """`sizes` as a kernel's argument. Not in Triton 3.8's interpreter, where `constexpr(4) - tensor` is no tensor."""
    if INTERPRETED:
        return sizes
    constants = copy.copy(sizes)
    for name, value in vars(sizes).items():
        vars(constants)[name] = tl.constexpr(value)
    return constants


def require_activation_bits(bits: object) -> None:
    if type(bits) is not int or bits not in ACTIVATION_BITS:
        raise ValueError(f"activation_bits must be 4, 8 or 16, got {bits!r}")


def describe(
    a: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, bits: int, width: int | None, layout: Layout
) -> Problem:
    """The problem that these arguments pose, or an error that names the one at fault."""
    require_tensor("a", a, ACTIVATION_TYPES if layout == "nibbles" else (torch.bfloat16,))
    require_activation_bits(bits)
    if layout != "nibbles" and (layout, bits) != ("repacked", 16):  # Any other would be decoded as wrong values.
        raise ValueError(f"a linear layer's codes cannot be {layout!r} with activation_bits={bits}")
    weight_format = format_of(codes, scales) if codes.dim() == scales.dim() == 2 else "mxfp4"
    require_format(weight_format, bits)
    if weight_format != "mxfp4":
        scales = scales[:, : padded_scale_shape(0, 2 * codes.shape[1])[1]]
    m, n, k = validate(a, codes, scales, _NAMES, a.dtype)
    width = n if width is None else width
    if not n - 64 < width <= n:
        raise ValueError(f"weight.codes has {n} rows, which is not {width} output features rounded up to 64")
    if bias is not None:
        require_tensor("bias", bias, (*FLOAT_TYPES, torch.float64))  # A layer's is that after `.double()`.
        if bias.shape != (width,) or bias.device != a.device:
            raise ValueError(f"bias must be [{width}] on {a.device}, got {list(bias.shape)} on {bias.device}")
    return Problem(m, n, k, width, a.dtype, bits, None if bias is None else bias.dtype, weight_format, layout)
