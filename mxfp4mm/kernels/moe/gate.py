"""The gate between an expert's two multiplies: its description, and its definitions in torch and in kernels."""

import dataclasses
import math
import numbers

import torch
import triton
import triton.language as tl
from torch import Tensor

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
_BOUNDS = ("gate_limit", "activation_limit", "up_limit", "gate_cap", "up_cap")
NUMBERS = ("alpha", "up_offset", *_BOUNDS)  # Saved programs hold them in this order.
# tanh's GELU is g sigmoid(g (_LINEAR + _CUBIC g²)).
_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_CUBIC = tl.constexpr(0.044715 * _LINEAR.value)


@dataclasses.dataclass(frozen=True)
class Gate:
    """What an expert makes of a gate value g and an up value u. A bound of None does nothing.

        g = min(g, gate_limit)
        a = min(cap(g, gate_cap) · s(g), activation_limit)
        a · (cap(clamp(u, ±up_limit), up_cap) + up_offset)

    `cap(x, c)` is c · tanh(x / c), and g · s(g) is the `activation`. SiLU's s is sigmoid(alpha · g).
    """

    __module__ = "mxfp4mm"  # Pickles hold this name.

    activation: str = "silu"
    _: dataclasses.KW_ONLY
    alpha: float = 1.0
    gate_limit: float | None = None
    activation_limit: float | None = None
    up_limit: float | None = None
    gate_cap: float | None = None
    up_cap: float | None = None
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"a gate's activation must be one of {ACTIVATIONS}, got {self.activation!r}")
        for name in NUMBERS:
            value, is_bound = getattr(self, name), name in _BOUNDS
            if is_bound and value in (None, math.inf):
                value = None
            elif not isinstance(value, numbers.Real) or not math.isfinite(value) or (is_bound and float(value) < 0):
                raise ValueError(f"a gate's {name} must be a finite number{' from 0' * is_bound}, got {value!r}")
            object.__setattr__(self, name, None if value is None else float(value))
        if 0 in (self.gate_cap, self.up_cap):
            raise ValueError("a gate's caps must be above 0")
        if self.alpha != 1 and self.activation != "silu":
            raise ValueError(f"alpha is for a gate whose activation is 'silu', not {self.activation!r}")

    def __repr__(self) -> str:
        changed = (f", {name}={value}" for name, value in list(vars(self).items())[1:] if value != getattr(Gate, name))
        return f"Gate({self.activation!r}{''.join(changed)})"

    def __call__(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        """Without `up`, the result is a."""

        def capped(x: Tensor, cap: float | None) -> Tensor:
            return x if cap is None else cap * torch.tanh(x / cap)

        def at_most(x: Tensor, limit: float | None) -> Tensor:
            return x if limit is None else x.clamp(max=limit)

        gate = at_most(gate, self.gate_limit)
        factor = {
            "silu": lambda: torch.sigmoid(self.alpha * gate),
            "gelu": lambda: torch.special.ndtr(gate),
            "gelu_tanh": lambda: torch.sigmoid(gate * (_LINEAR.value + _CUBIC.value * gate * gate)),
            "relu": lambda: gate > 0,
            "relu2": gate.relu,
        }[self.activation]()
        activated = at_most(capped(gate, self.gate_cap) * factor, self.activation_limit)
        if up is None:
            return activated
        up = up if self.up_limit is None else up.clamp(-self.up_limit, self.up_limit)
        return activated * (capped(up, self.up_cap) + self.up_offset)


@triton.jit
def _sigmoid(x: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """Of x times FACTOR. A division would take three more instructions, for quotients under 2^-126."""
    root = tl.rsqrt(1 + tl.exp2(x * (-1.4426950408889634 * FACTOR)))
    return root * root


@triton.jit
def _capped(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """Near zero the sigmoid's form would cancel, so a series stands in."""
    if CAP is not None:
        near = x - x * x * x * (1 / (3 * CAP * CAP))
        x = tl.where(tl.abs(x) < CAP / 16, near, _sigmoid(x, 2 / CAP) * (2 * CAP) - CAP)
    return x


@triton.jit
def _at_most(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    if LIMIT is not None:
        x = tl.minimum(x, LIMIT, tl.PropagateNan.ALL)
    return x


@triton.jit
def activate(gate: tl.tensor, G: tl.constexpr) -> tl.tensor:
    gate = _at_most(gate, G.gate_limit)
    if G.activation == "silu":
        factor = _sigmoid(gate, G.alpha)
    elif G.activation == "gelu":
        factor = tl.erf(gate * 0.7071067811865476) * 0.5 + 0.5
    elif G.activation == "gelu_tanh":
        factor = _sigmoid(gate * (gate * gate * _CUBIC + _LINEAR), 1)
    elif G.activation == "relu":
        factor = (gate > 0).to(tl.float32)
    else:
        factor = tl.maximum(gate, 0.0)
    return _at_most(_capped(gate, G.gate_cap) * factor, G.activation_limit)


@triton.jit
def apply_gate(gate: tl.tensor, up: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """`Gate.__call__`, on fp32 values."""
    activated = activate(gate, G)
    if G.up_limit is not None:
        up = tl.maximum(_at_most(up, G.up_limit), -G.up_limit, tl.PropagateNan.ALL)
    up = _capped(up, G.up_cap)
    if G.up_offset != 0:
        up += G.up_offset
    return activated * up
