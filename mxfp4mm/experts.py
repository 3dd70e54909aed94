"""A mixture of experts with MXFP4 weights."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from . import ops
from .formats import matching_bytes, pack
from .kernels.base import cdiv, padded_scale_shape, require_tensor
from .kernels.moe import dispatch
from .kernels.moe.gate import NUMBERS, Gate
from .kernels.moe.problem import Mixture, Weights
from .kernels.problem import FLOAT_TYPES, require_activation_bits
from .linear import as_activations, padding, quantize_weight, require_features, view_as_bytes

GATES = ("silu", "gpt_oss")
MOST_EXPERTS = 2048
_ID_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


@functools.lru_cache(maxsize=256)
def _gate_of(clamped: bool, alpha: float, limit: float, activation: str | None, *numbers: float) -> Gate:
    if activation:
        return Gate(activation, **dict(zip(NUMBERS, numbers, strict=True)))
    return Gate(alpha=alpha, gate_limit=limit, up_limit=limit, up_offset=1) if clamped else Gate()


def _run(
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
    gate_numbers: list[float] | None = None,
    interleaved: bool | None = None,
    total_experts: int | None = None,
) -> Tensor:
    """Saved programs hold this schema, so it may only grow, by arguments with defaults.

    `activation` and `gate_numbers` are a `Gate`'s. Without them, `clamped` chooses between the two named gates.
    """
    experts, out = len(packed[0]), x.new_empty((len(x), hidden_size))
    gate = _gate_of(clamped, alpha, limit, activation, *gate_numbers or ())
    up_bias_type, down_bias_type = (None if bias is None else bias.dtype for bias in (gate_up_bias, down_bias))
    mixture = Mixture(
        len(x), ids.shape[1], experts, total_experts or experts, hidden_size, intermediate_size,
        gate, clamped if interleaved is None else interleaved, activation_bits,
        x.dtype, ids.dtype, weights.dtype, up_bias_type, down_bias_type,
    )  # fmt: skip
    up, down = Weights(packed[0], packed[1], gate_up_bias), Weights(packed[2], packed[3], down_bias)
    dispatch.run(mixture, x, ids, weights, up, down, out)
    return out


_experts = torch.library.custom_op("mxfp4mm::experts", _run, mutates_args=())


@_experts.register_fake
def _fake_experts(x: Tensor, *arguments: Any) -> Tensor:
    return x.new_empty((x.shape[0], arguments[5]))


def _remember_sizes(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.sizes = inputs[0].shape[1], inputs[2].shape[1]


def _backward(ctx: Any, gradient: Tensor) -> tuple:
    of_x, of_weights = (ops.refuse_backward(gradient, size) for size in ctx.sizes)
    return of_x, None, of_weights, [None] * 4, *[None] * (len(ctx.needs_input_grad) - 4)


_experts.register_autograd(_backward, setup_context=_remember_sizes)


def pack_experts(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The stored form of row-major codes [E, N, K/2] and scales [E, N, K/32]."""
    experts, n, k = len(codes), codes.shape[1], 2 * codes.shape[2]
    if padding(n) or padding(k):
        codes, scales = (pad(x, (0, padding(k) // size, 0, padding(n))) for x, size in ((codes, 2), (scales, 32)))
    rows = experts * codes.shape[1]
    weight = pack(codes.flatten(0, 1), scales.flatten(0, 1))
    return weight.codes.unflatten(0, (experts, -1)), weight.scales[:rows].unflatten(0, (experts, -1)).clone()


class Experts(nn.Module):
    """The experts of one layer, for inference: both multiplies, the gate between them, and the weighted sum.

    `gate` is a `Gate`, "silu", or "gpt_oss", which uses `alpha` and `limit`. `interleaved` says that the gate's rows
    alternate with the others, as they do by default for "gpt_oss"; else they all come first. `total_experts` is the
    number that the router chooses from, where other ranks hold some; it only guides the choice of tiles.

    The constructor makes experts of zeros, for `load_state_dict` to fill; `dtype` is the biases'.
    """

    gate_up_codes: Tensor
    gate_up_scales: Tensor
    gate_up_bias: nn.Parameter | None
    down_codes: Tensor
    down_scales: Tensor
    down_bias: nn.Parameter | None
    interleaved: bool | None = None  # also for a pickled layer that has neither
    total_experts: int | None = None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        gate: str | Gate = "silu",
        alpha: float = 1.702,
        limit: float = 7.0,
        activation_bits: int = 16,
        interleaved: bool | None = None,
        total_experts: int | None = None,
    ) -> None:
        super().__init__()
        require_activation_bits(activation_bits)
        require_features(hidden_size=hidden_size, twice_intermediate_size=2 * intermediate_size)
        if not 0 < num_experts <= MOST_EXPERTS:
            raise ValueError(f"num_experts must be from 1 to {MOST_EXPERTS}, got {num_experts}")
        if total_experts is not None and total_experts < num_experts:
            raise ValueError(f"total_experts must be at least num_experts={num_experts}, got {total_experts}")
        if not isinstance(gate, Gate) and gate not in GATES:
            raise ValueError(f"gate must be {', '.join(map(repr, GATES))} or a Gate, got {gate!r}")
        if interleaved not in (None, False, True):
            raise TypeError(f"interleaved must be True, False or None, got {interleaved!r}")
        self.interleaved, self.total_experts = interleaved, total_experts
        self.num_experts, self.hidden_size, self.intermediate_size = num_experts, hidden_size, intermediate_size
        self.gate, self.alpha, self.limit, self.activation_bits = gate, float(alpha), float(limit), activation_bits
        for name, width, depth in (
            ("gate_up", 2 * intermediate_size, hidden_size),
            ("down", hidden_size, intermediate_size),
        ):
            n, k = width + padding(width), depth + padding(depth)
            for kind, size in (("codes", k // 2), ("scales", padded_scale_shape(n, k)[1])):
                self.register_buffer(
                    f"{name}_{kind}", torch.zeros((num_experts, n, size), dtype=torch.uint8, device=device)
                )
            zeros = torch.zeros((num_experts, width), dtype=dtype, device=device)
            self.register_parameter(f"{name}_bias", nn.Parameter(zeros, requires_grad=False) if bias else None)

    @classmethod
    def from_dense(
        cls,
        gate_up: Tensor,
        down: Tensor,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        **options: Any,
    ) -> "Experts":
        """Quantise `gate_up` [E, 2 I, H] and `down` [E, H, I]. `options` are the constructor's."""
        for name, weight in (("gate_up", gate_up), ("down", down)):
            require_tensor(name, weight, FLOAT_TYPES)
        if gate_up.dim() != 3 or down.dim() != 3 or gate_up.shape != (len(down), 2 * down.shape[2], down.shape[1]):
            raise ValueError(
                f"gate_up [E, 2 I, H] needs down [E, H, I], got {list(gate_up.shape)} and {list(down.shape)}"
            )
        quantized = quantize_weight("gate_up", gate_up), quantize_weight("down", down)
        return cls.from_quantized(*quantized, gate_up_bias, down_bias, **options)

    @classmethod
    def from_quantized(
        cls,
        gate_up: tuple[Tensor, Tensor],
        down: tuple[Tensor, Tensor],
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        **options: Any,
    ) -> "Experts":
        """Copy a checkpoint's row-major pairs: codes [E, N, K/2] or [E, N, K/32, 16], and scales [E, N, K/32]."""
        pairs = {"gate_up": matching_bytes(*gate_up), "down": matching_bytes(*down)}
        up_shape, down_shape = (scales.shape for _, scales in pairs.values())
        if (
            (len(up_shape), len(down_shape)) != (3, 3)
            or up_shape != (down_shape[0], up_shape[1] // 2 * 2, cdiv(down_shape[1], 32))
            or down_shape[2] != cdiv(up_shape[1], 64)
        ):
            raise ValueError(
                f"gate_up's scales [E, 2 I, H/32] need down's [E, H, I/32], got {list(up_shape)} and {list(down_shape)}"
            )
        layer = cls(down_shape[0], down_shape[1], up_shape[1] // 2, device="meta", **options)
        for (name, (codes, scales)), bias in zip(pairs.items(), (gate_up_bias, down_bias), strict=True):
            if bias is not None:
                require_tensor(f"{name}_bias", bias, FLOAT_TYPES)
                if bias.shape != scales.shape[:2]:
                    raise ValueError(f"{name}_bias must be {list(scales.shape[:2])}, got {list(bias.shape)}")
                setattr(layer, f"{name}_bias", nn.Parameter(bias.detach().clone(), requires_grad=False))
            elif (asked_for := getattr(layer, f"{name}_bias")) is not None:
                setattr(layer, f"{name}_bias", nn.Parameter(torch.zeros_like(asked_for, device=codes.device), False))
            for kind, tensor in zip(("codes", "scales"), pack_experts(codes, scales), strict=True):
                setattr(layer, f"{name}_{kind}", tensor)
        return layer

    def forward(self, x: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> Tensor:
        """`x` is [..., hidden], and the others [tokens, choices]. An id that names no expert adds nothing."""
        packed = [self.gate_up_codes, self.gate_up_scales, self.down_codes, self.down_scales]
        return self._forward_with(packed, (self.gate_up_bias, self.down_bias), x, expert_ids, routing_weights)

    def _forward_with(
        self, packed: list[Tensor], biases: tuple, x: Tensor, expert_ids: Tensor, routing_weights: Tensor
    ) -> Tensor:
        padded = as_activations(x, self.hidden_size)
        rows = padded.reshape(x.shape[:-1].numel(), padded.shape[-1])
        require_tensor("expert_ids", expert_ids, _ID_TYPES)
        require_tensor("routing_weights", routing_weights, (*FLOAT_TYPES, torch.float64))
        if (
            expert_ids.dim() == 0
            or expert_ids.shape[:-1].numel() != len(rows)
            or routing_weights.shape != expert_ids.shape
        ):
            raise ValueError(
                f"expert_ids and routing_weights must both be [{len(rows)}, choices], "
                f"got {list(expert_ids.shape)} and {list(routing_weights.shape)}"
            )
        for tensor in (expert_ids, routing_weights, *packed, *biases):
            if tensor is not None and tensor.device != x.device:
                raise ValueError(f"x is on {x.device}, but the routing or the experts are on {tensor.device}")
        routes = (tensor.reshape(len(rows), tensor.shape[-1]) for tensor in (expert_ids, routing_weights))
        floats = rows, routing_weights, *(bias for bias in biases if bias is not None)
        run: Any = _run if ops.is_plain_call(*floats) else _experts
        return run(rows, *routes, packed, *biases, *self._settings()).view(x.shape)

    def _settings(self) -> tuple:
        """The operator's arguments that follow its tensors."""
        named = self.gate == "gpt_oss", self.alpha, self.limit
        described: tuple = None, None
        if isinstance(self.gate, Gate):
            numbers = (getattr(self.gate, name) for name in NUMBERS)
            described = self.gate.activation, [math.inf if number is None else number for number in numbers]
        sizes = self.hidden_size, self.intermediate_size
        return *sizes, *named, self.activation_bits, *described, self.interleaved, self.total_experts

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in ("gate_up", "down"):
            view_as_bytes(state_dict, f"{prefix}{name}_codes", f"{prefix}{name}_scales")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        fields = ("num_experts", "hidden_size", "intermediate_size", "gate", "activation_bits")
        return ", ".join(f"{field}={getattr(self, field)}" for field in fields) + ", MXFP4"
