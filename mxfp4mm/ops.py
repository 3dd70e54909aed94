"""The multiply as a `torch.library` operator."""

import math
from typing import Any

import torch
from torch import Tensor

from . import submission
from .formats import Weight
from .submission import require_tensor

ACTIVATION_TYPES = (torch.bfloat16, torch.float16)
_NAMES = ("a", "weight.codes", "weight.scales")


def _odd_bfloat16(a: Tensor) -> Tensor:
    """fp16 rounded to odd in bf16, which quantises exactly as the fp16 value itself would."""
    bits = a.float().view(torch.int32)
    bits |= (bits & 0xFFFF) + 0xFFFF
    return (bits >> 16).to(torch.int16).view(torch.bfloat16)


def _matmul(a: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    if a.dim() == 2 and a.dtype == torch.bfloat16:  # Even a reshape that changes nothing takes a microsecond.
        return submission.multiply(a, codes, scales, _NAMES)
    rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    if a.dtype == torch.float16:
        rows = _odd_bfloat16(rows)
    out = submission.multiply(rows, codes, scales, _NAMES)
    return out.to(a.dtype).reshape(*a.shape[:-1], out.shape[1])


def _fake_matmul(a: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return a.new_empty((*a.shape[:-1], codes.shape[0]))


# An operator too, so that torch.compile can trace a backward pass that is never run.
@torch.library.custom_op("mxfp4mm::refuse_backward", mutates_args=())
def _refuse_backward(gradient: Tensor, k: int) -> Tensor:
    raise RuntimeError("mxfp4mm is for inference only: matmul has no backward pass")


@_refuse_backward.register_fake
def _fake_refusal(gradient: Tensor, k: int) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], k))


def _remember_k(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.k = inputs[0].shape[-1]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    return _refuse_backward(gradient, ctx.k), None, None


torch.library.define("mxfp4mm::matmul", "(Tensor a, Tensor codes, Tensor scales) -> Tensor")
torch.library.impl("mxfp4mm::matmul", "default", _matmul)
torch.library.register_fake("mxfp4mm::matmul", _fake_matmul)
torch.library.register_autograd("mxfp4mm::matmul", _backward, setup_context=_remember_k)


def matmul(a: Tensor, weight: Weight | tuple[Tensor, Tensor]) -> Tensor:
    """`a` [..., K], quantised to MXFP4, times `weight` [N, K] transposed: a new tensor [..., N].

    `a` is bf16 or fp16, and so is the result, which has bf16's precision either way.
    """
    require_tensor("a", a, ACTIVATION_TYPES)
    if a.dim() == 0:
        raise ValueError("a must have at least 1 dimension")
    if not isinstance(weight, tuple) or len(weight) != 2:
        raise TypeError(f"weight must be a Weight, as `pack` makes it, got {type(weight).__name__}")
    codes, scales = weight
    # One meta tensor would select the fake implementation, and return memory never written.
    if not a.device == codes.device == scales.device:
        raise ValueError(f"a is on {a.device}, but weight.codes on {codes.device} and weight.scales on {scales.device}")
    return torch.ops.mxfp4mm.matmul.default(a, codes, scales)
