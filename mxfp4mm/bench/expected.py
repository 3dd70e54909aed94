"""What the library's multiply must give in each mode, in float64. Imports no kernel."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from .. import reference

_BLOCK = 4096  # rows of B at a time
_E4M3_LARGEST = 448
_FP32_SUM_LOSS, FP8_SUM_LOSS = 2.0**-20, 2.0**-10  # for terms of mixed signs
_HALF_STEP = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11}


def rounded(a: Tensor, bits: int) -> Tensor:
    """The values of `a` [M, K] that are multiplied."""
    if bits != 8:
        return (a if bits == 16 else reference.dequantize(*reference.quantize(a))).double()
    largest = a.double().abs().amax(1, keepdim=True)
    fraction, exponent = torch.frexp(largest / _E4M3_LARGEST)
    scale = ((exponent.long() - (fraction == 0.5).long()).clamp(min=-126) + 1023 << 52).view(torch.float64)
    return ((a.double() / scale).float().to(torch.float8_e4m3fn).double() * scale).where(largest.isfinite(), torch.nan)


def leeway_on_this_gpu(bits: int) -> tuple[torch.dtype | None, bool]:
    """`fault`'s last two arguments. On ROCm, 4 bits may go through the submission's kernels or aiter."""
    return (torch.bfloat16, True) if torch.version.hip and bits == 4 else (None, False)


def fault(
    output: Tensor,
    a: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    bits: int,
    precision: torch.dtype | None = None,
    bias_afterwards: bool = False,
) -> str:
    """How `output` strays from the product with row-major `codes` and `scales`, or "".

    An element may be off by half a step of `precision`, by default its type, and by a share of Σ|a||w|
    that its sum loses. With 16 bits of fp16, the weights may also round to fp16. `bias_afterwards` lets
    the product round before the bias too, as aiter's does.
    """
    if (output.shape, output.dtype) != ((len(a), len(codes)), a.dtype):
        return f"expected {a.dtype} {[len(a), len(codes)]}, got {output.dtype} {list(output.shape)}"
    values, lost = rounded(a, bits), FP8_SUM_LOSS if bits == 8 and torch.cuda.is_available() else _FP32_SUM_LOSS

    def judged(got: Tensor, weights: Tensor, added: Tensor) -> tuple[Tensor, Tensor]:
        exact, size = values @ weights.T + added, values.abs() @ weights.abs().T + added.abs()
        allowed = _HALF_STEP[precision or a.dtype] * (exact.abs() + torch.finfo(a.dtype).smallest_normal) + lost * size
        if bias_afterwards:
            allowed += _HALF_STEP[torch.bfloat16] * (exact - added).abs()
        return torch.where(exact.to(a.dtype).isfinite(), (got - exact).abs() <= allowed, ~got.isfinite()), exact

    for first in range(0, len(codes), _BLOCK):
        block = slice(first, first + _BLOCK)
        got, weights = output[:, block].double(), reference.dequantize(codes[block], scales[block]).double()
        added = weights.new_zeros(()) if bias is None else bias[block].double()
        right, exact = judged(got, weights, added)
        if (bits, a.dtype) == (16, torch.float16):
            right |= judged(got, weights.half().double(), added)[0]
        if not right.all():
            row, column = (~right).nonzero()[0].tolist()
            return (
                f"{int((~right).sum())} of {right.numel()} elements differ; the first is "
                f"C[{row}, {first + column}] = {got[row, column]:g}, expected {exact[row, column]:g}"
            )
    return ""


def experts_fault(
    output: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Sequence,
    down: Sequence,
    gate: Callable[[Tensor], Tensor],
    bits: int,
) -> str:
    """As `fault`, for a layer of experts whose projections are (row-major codes, scales, bias or None).

    `gate` takes the first projection's rows whole. Rounding its results turns small differences into whole steps,
    so each token is judged in norm.
    """

    def project(a: Tensor, projection: Sequence, expert: int) -> Tensor:
        codes, scales, bias = projection
        dense = reference.dequantize(codes[expert], scales[expert]).double()
        values = rounded(pad(a, (0, -a.shape[1] % 32)), bits) @ dense.T
        return values if bias is None else values + bias[expert]

    exact = torch.zeros_like(x, dtype=torch.float64)
    for expert in set(ids.flatten().tolist()) & set(range(len(up[0]))):
        token, place = torch.where(ids == expert)
        gated = gate(project(x[token], up, expert)).to(x.dtype)
        exact.index_add_(0, token, weights[token, place, None] * project(gated, down, expert))
    errors, allowed = (output - exact).norm(dim=1), {16: 0.005, 8: 0.02, 4: 0.03}[bits] * exact.norm(dim=1)
    wrong = ~torch.where(exact.isfinite().all(1), errors <= allowed, ~output.isfinite().all(1))
    return f"tokens {wrong.nonzero().flatten().tolist()[:8]} differ" if wrong.any() else ""


def silu_gate(rows: Tensor) -> Tensor:
    gate, up = rows.chunk(2, 1)
    return silu(gate) * up


def gpt_oss_gate(rows: Tensor) -> Tensor:
    gate, up = rows[:, 0::2].clamp(max=7), rows[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)
