"""One description of a multiply."""

import dataclasses
from typing import NamedTuple, TypeVar

import torch
import triton.language as tl
from torch import Tensor

from .base import INTERPRETED, require_tensor, validate

ACTIVATION_TYPES = (torch.bfloat16, torch.float16)
FLOAT_TYPES = (*ACTIVATION_TYPES, torch.float32)
ACTIVATION_BITS = (4, 8, 16)
_NAMES = ("a", "weight.codes", "weight.scales")


class Problem(NamedTuple):
    """C [m, width] = rounded(A [m, k]) @ B [n, k].T + bias, with A and C of type `dtype`.

    With `tile_rows`, B and the bias are those of several experts end to end, and a *table* gives
    each run of that many rows of A its expert and the number of rows that it uses.
    """

    m: int
    n: int
    k: int
    width: int  # the rows of B that are not padding
    dtype: torch.dtype = torch.bfloat16
    activation_bits: int = 4
    bias_type: torch.dtype | None = None
    tile_rows: int = 0

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    @property
    def table_type(self) -> torch.dtype | None:
        return torch.int32 if self.tile_rows else None

    @property
    def layer(self) -> "Layer":
        return Layer(self.n, self.k, self.width, self.activation_bits, self.dtype == torch.float16)


@dataclasses.dataclass(frozen=True)
class Layer:
    """What of a `Problem` is compiled into a kernel."""

    n: int
    k: int
    width: int
    bits: int
    fp16: bool


_Sizes = TypeVar("_Sizes", bound=Layer)


def as_constants(sizes: _Sizes) -> _Sizes:
    """`sizes` as a kernel's argument. Triton 3.8's interpreter takes a constant minus a tensor for a constant."""
    return sizes if INTERPRETED else type(sizes)(*map(tl.constexpr, vars(sizes).values()))


def require_activation_bits(bits: object) -> None:
    if type(bits) is not int or bits not in ACTIVATION_BITS:
        raise ValueError(f"activation_bits must be 4, 8 or 16, got {bits!r}")


def describe(a: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, bits: int, width: int | None) -> Problem:
    """The problem that these arguments pose, or an error that names the one at fault."""
    require_tensor("a", a, ACTIVATION_TYPES)
    require_activation_bits(bits)
    m, n, k = validate(a, codes, scales, _NAMES, a.dtype)
    width = n if width is None else width
    if not n - 64 < width <= n:
        raise ValueError(f"weight.codes has {n} rows, which is not {width} output features rounded up to 64")
    if bias is not None:
        require_tensor("bias", bias, (*FLOAT_TYPES, torch.float64))  # A layer's is that after `.double()`.
        if bias.shape != (width,) or bias.device != a.device:
            raise ValueError(f"bias must be [{width}] on {a.device}, got {list(bias.shape)} on {bias.device}")
    return Problem(m, n, k, width, a.dtype, bits, None if bias is None else bias.dtype)
