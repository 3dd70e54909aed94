"""A layer of experts, and its backward pass, as `torch.library` operators."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.common.scales import format_of
from ..kernels.moe import backward, dispatch
from ..kernels.moe.gate import NUMBERS, Gate
from ..kernels.moe.problem import Batch, Mixture, Weights

_TENSORS = "Tensor x, Tensor ids, Tensor weights, Tensor[] packed, Tensor? gate_up_bias, Tensor? down_bias"
# Saved programs hold these, so they may only grow, by arguments with defaults.
_SETTINGS = (
    "SymInt hidden_size, SymInt intermediate_size, bool clamped, float alpha, float limit, SymInt activation_bits, "
    "str? activation=None, float[]? gate_numbers=None, bool? interleaved=None, SymInt? total_experts=None, "
    "bool gated=True"
)


@functools.lru_cache(maxsize=256)
def gate_of(clamped: bool, alpha: float, limit: float, activation: str | None, *numbers: float) -> Gate:
    if activation:
        return Gate(activation, **dict(zip(NUMBERS, numbers, strict=True)))
    return Gate(alpha=alpha, gate_limit=limit, up_limit=limit, up_offset=1) if clamped else Gate()


def _describe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    packed: list[Tensor],
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    hidden_size: int,
    intermediate_size: int,
    clamped: bool,
    alpha: float,
    limit: float,
    activation_bits: int,
    activation: str | None = None,
    gate_numbers: Sequence[float] | None = None,
    interleaved: bool | None = None,
    total_experts: int | None = None,
    gated: bool = True,
) -> tuple[Mixture, Weights, Weights]:
    """`activation` and `gate_numbers` are a `Gate`'s. Without them, `clamped` chooses between the two named gates."""
    experts, gate = len(packed[0]), gate_of(clamped, alpha, limit, activation, *gate_numbers or ())
    up_bias_type, down_bias_type = (None if bias is None else bias.dtype for bias in (gate_up_bias, down_bias))
    mixture = Mixture(
        len(x), ids.shape[1], experts, total_experts or experts, hidden_size, intermediate_size,
        gate, clamped if interleaved is None else interleaved, activation_bits,
        x.dtype, ids.dtype, weights.dtype, up_bias_type, down_bias_type,
        is_gated=gated, format=format_of(*packed[:2]),
    )  # fmt: skip
    return mixture, Weights(packed[0], packed[1], gate_up_bias), Weights(packed[2], packed[3], down_bias)


def run(*arguments: Any) -> Tensor:
    """The operator's work, for a call that can skip the dispatcher."""
    mixture, up, down = _describe(*arguments)
    x, ids, weights = arguments[:3]
    out = x.new_empty((len(x), mixture.hidden))
    dispatch.run(mixture, Batch(x, ids, weights), up, down, out)
    return out


def _run_backward(biases: bool, gradient: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    mixture, up, down = _describe(*arguments)
    x, ids, weights = arguments[:3]
    return tuple(backward.gradients(mixture, gradient, x, ids, weights, up, down, biases))


experts = torch.library.custom_op(
    "mxfp4mm::experts", run, mutates_args=(), schema=f"({_TENSORS}, {_SETTINGS}) -> Tensor"
)
_gradients = torch.library.custom_op(
    "mxfp4mm::experts_backward",
    _run_backward,
    mutates_args=(),
    schema=f"(bool biases, Tensor gradient, {_TENSORS}, {_SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.cudagraph_unsafe,),  # It reads the experts' counts on the host.
)


@experts.register_fake
def _fake_experts(x: Tensor, *arguments: Any) -> Tensor:
    return x.new_empty((x.shape[0], arguments[5]))


@_gradients.register_fake
def _fake_gradients(biases: bool, gradient: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    x, ids, _, packed, _, _, hidden, inner, *_ = arguments
    gated = arguments[16] if len(arguments) > 16 else True  # torch leaves out last arguments that have their defaults.
    return tuple(backward.Gradients.zeros(x, ids, packed[0].shape[0], hidden, (1 + gated) * inner))


def _remember_inputs(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3], *inputs[4:6], *inputs[3])
    ctx.settings = inputs[6:]


def _backward(ctx: Any, gradient: Tensor) -> tuple:
    x, ids, weights, up_bias, down_bias, *packed = ctx.saved_tensors
    wanted = ctx.needs_input_grad
    of_x, of_weights, *of_biases = _gradients(
        any(wanted[4:6]), gradient, x, ids, weights, packed, up_bias, down_bias, *ctx.settings
    )
    of_biases = [of_bias if is_wanted else None for of_bias, is_wanted in zip(of_biases, wanted[4:6], strict=True)]
    return of_x, None, of_weights, [None] * 4, *of_biases, *[None] * (len(wanted) - 6)


experts.register_autograd(_backward, setup_context=_remember_inputs)
