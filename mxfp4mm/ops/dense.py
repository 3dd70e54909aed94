"""The multiply as a `torch.library` operator."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ..formats import CODE_TYPES, SCALE_TYPES, Weight
from ..kernels import dispatch
from ..kernels.common.base import require_tensor
from ..kernels.common.problem import ACTIVATION_TYPES, FLOAT_TYPES, require_activation_bits
from ..kernels.portable.unpack import unpack


def _matmul(
    a: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    activation_bits: int = 4,
    out_features: int | None = None,
) -> Tensor:
    return dispatch.linear(a, codes, scales, bias, activation_bits, out_features, "nibbles")


def _fake_matmul(
    a: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    activation_bits: int = 4,
    out_features: int | None = None,
) -> Tensor:
    return a.new_empty((*a.shape[:-1], out_features or codes.shape[0]))


# One operator, so that torch.compile cannot keep the dense weight from the forward pass.
@torch.library.custom_op("mxfp4mm::matmul_backward", mutates_args=())
def _gradient_of_a(gradient: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    weight = unpack(codes, scales)[: gradient.shape[-1]]
    with torch.autocast(gradient.device.type, enabled=False):
        return (gradient.to(weight.dtype) @ weight).to(gradient.dtype).contiguous()


@_gradient_of_a.register_fake
def _fake_gradient(gradient: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], 2 * codes.shape[1]))


def _remember_weight(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    if inputs[0].requires_grad:
        ctx.save_for_backward(*inputs[1:3])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The weight is frozen, and the rounding of `a` passes the gradient straight through."""
    wanted, of_a, of_bias = ctx.needs_input_grad, None, None
    if wanted[0]:
        of_a = _gradient_of_a(gradient, *ctx.saved_tensors)
    if len(wanted) > 3 and wanted[3]:
        of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0, dtype=torch.float32)
    return (of_a, None, None, of_bias, None, None)[: len(wanted)]


# Saved programs hold this schema, and omit what equals a default. So it may only grow, and its 4 stays.
torch.library.define(
    "mxfp4mm::matmul",
    "(Tensor a, Tensor codes, Tensor scales, Tensor? bias=None, int activation_bits=4, int? out_features=None)"
    " -> Tensor",
)
torch.library.impl("mxfp4mm::matmul", "default", _matmul)
torch.library.register_fake("mxfp4mm::matmul", _fake_matmul)
torch.library.register_autograd("mxfp4mm::matmul", _backward, setup_context=_remember_weight)


def is_plain_call(*tensors: Tensor) -> bool:
    """Whether nothing traces, transforms or differentiates a call on the GPU, so that it can skip the dispatcher."""
    return not (
        torch.compiler.is_compiling()
        or not tensors[0].is_cuda
        or type(tensors[0]) is not Tensor
        or has_torch_function(tensors)
        or is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
        or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
    )


def linear(a: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, bits: int, width: int | None) -> Tensor:
    """The operator, for arguments whose types are known to be right."""
    tensors = (a, codes, scales) if bias is None else (a, codes, scales, bias)
    if is_plain_call(*tensors):
        return _matmul(a, codes, scales, bias, bits, width)
    # One meta tensor would select the fake implementation, and return memory never written.
    for name, tensor in zip(("weight.codes", "weight.scales", "bias"), tensors[1:], strict=False):
        if tensor.device != a.device:
            raise ValueError(f"a is on {a.device}, but {name} on {tensor.device}")
    return torch.ops.mxfp4mm.matmul.default(a, codes, scales, bias, bits, width)


def matmul(a: Tensor, weight: Weight, bias: Tensor | None = None, *, activation_bits: int = 16) -> Tensor:
    """`a` [..., K] times `weight` [N, K] transposed, plus `bias` [N]: a new tensor [..., N] of `a`'s type.

    `a` is bf16 or fp16. `activation_bits` says how it is rounded first: 4 to MXFP4, 8 to e4m3 with
    a scale for each row, and 16 not at all.
    """
    require_tensor("a", a, ACTIVATION_TYPES)
    require_activation_bits(activation_bits)
    if a.dim() == 0:
        raise ValueError("a must have at least 1 dimension")
    if not isinstance(weight, Weight):  # Row-major tensors can have the shapes of shuffled ones.
        raise TypeError(
            f"weight must be a Weight, got {type(weight).__name__}: pass pack(codes, scales) for row-major tensors, "
            "as `quantize` returns them, or Weight(codes, scales) for shuffled ones"
        )
    codes, scales = weight
    require_tensor("weight.codes", codes, CODE_TYPES)
    require_tensor("weight.scales", scales, SCALE_TYPES)
    if codes.dtype != torch.uint8 or scales.dtype != torch.uint8:
        codes, scales = codes.view(torch.uint8), scales.view(torch.uint8)
    if bias is not None:
        require_tensor("bias", bias, FLOAT_TYPES)
    return linear(a, codes, scales, bias, activation_bits, None)
