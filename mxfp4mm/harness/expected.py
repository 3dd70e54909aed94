"""What the library's multiply must give in each mode, in float64. Imports no kernel."""

import torch
from torch import Tensor

from .. import reference

_BLOCK = 4096  # rows of B at a time
_E4M3_LARGEST = 448
_HALF_STEP = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11}


def rounded(a: Tensor, bits: int) -> Tensor:
    """The values of `a` [M, K] that are multiplied."""
    if bits != 8:
        return (a if bits == 16 else reference.dequantize(*reference.quantize(a))).double()
    largest = a.double().abs().amax(1, keepdim=True)
    fraction, exponent = torch.frexp(largest / _E4M3_LARGEST)
    scale = ((exponent.long() - (fraction == 0.5).long()).clamp(min=-126) + 1023 << 52).view(torch.float64)
    return ((a.double() / scale).float().to(torch.float8_e4m3fn).double() * scale).where(largest.isfinite(), torch.nan)


def fault(output: Tensor, a: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, bits: int) -> str:
    """How `output` strays from the product with row-major `codes` and `scales`, or "".

    An element may be off by half a step of its type, and by what its sum loses, in proportion to Σ|a||w|.
    """
    if (output.shape, output.dtype) != ((len(a), len(codes)), a.dtype):
        return f"expected {a.dtype} {[len(a), len(codes)]}, got {output.dtype} {list(output.shape)}"
    values, lost = rounded(a, bits), 2.0**-10 if bits == 8 and output.is_cuda else 2.0**-20
    for first in range(0, len(codes), _BLOCK):
        block = slice(first, first + _BLOCK)
        weights = reference.dequantize(codes[block], scales[block]).double()
        added = 0 if bias is None else bias[block].double()
        exact, size = values @ weights.T + added, values.abs() @ weights.abs().T + abs(added)
        allowed = _HALF_STEP[a.dtype] * (exact.abs() + torch.finfo(a.dtype).smallest_normal) + lost * size
        got = output[:, block].double()
        right = torch.where(exact.to(a.dtype).isfinite(), (got - exact).abs() <= allowed, ~got.isfinite())
        if not right.all():
            row, column = (~right).nonzero()[0].tolist()
            return (
                f"{int((~right).sum())} of {right.numel()} elements differ; the first is "
                f"C[{row}, {first + column}] = {got[row, column]:g}, expected {exact[row, column]:g}"
            )
    return ""
