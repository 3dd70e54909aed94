"""Reading transformers' modules of experts: their weights, and which gate they apply."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ...experts import Experts
from ...kernels.moe.gate import ACTIVATIONS, Gate


def projections(module: nn.Module) -> tuple[str, str]:
    """The names of its two weights."""
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def holds_experts(module: nn.Module) -> bool:
    """Whether `module` follows transformers' interface for experts."""
    return hasattr(module, "is_transposed") and all(
        getattr(getattr(module, name, None), "ndim", 0) == 3 for name in projections(module)
    )


def _number(module: Any, *paths: str) -> float | None:
    """The first of these attributes that is one."""
    found = (functools.reduce(lambda at, name: getattr(at, name, None), path.split("."), module) for path in paths)
    return next((value for value in found if isinstance(value, int | float)), None)


def _candidates(module: Any) -> Iterator[Gate]:
    """The gates that the module's own numbers could describe."""
    limit, alpha = _number(module, "limit", "swiglu_limit"), _number(module, "alpha", "swiglu_alpha")
    gate_cap, up_cap = (_number(module, f"act_fn.{name}_softcap.softcap") for name in ("gate", "up"))
    for activation in ACTIVATIONS:
        yield Gate(activation)
        yield Gate(activation, gate_limit=limit, up_limit=limit)
        yield Gate(activation, activation_limit=limit, up_limit=limit)
    yield Gate(gate_cap=gate_cap, up_cap=up_cap)
    yield Gate(alpha=1 if alpha is None else alpha, gate_limit=limit, up_limit=limit, up_offset=1)


def gate_options(module: Any) -> dict[str, Any]:
    """`Experts`' arguments for the gate. It is told by what it computes, since models name it in many ways."""
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError("these experts apply a norm, which Experts does not; leave them out with skip")
    probe = torch.randn((20, 256), generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    probe *= torch.logspace(-3, 16, 20, 2, device="cpu", dtype=torch.float32)[:, None]
    is_gated = getattr(module, "has_gate", True)
    with torch.no_grad():
        gated = (module._apply_gate if is_gated else module.act_fn)(probe.clone())
    for gate in () if is_gated else map(Gate, ACTIVATIONS):
        if torch.allclose(gated, gate(probe), 1e-5, 8e-6):
            return {"gate": gate, "gated": False}
    for gate, interleaved in itertools.product(_candidates(module) if is_gated else (), (False, True)):
        g, u = (probe[:, 0::2], probe[:, 1::2]) if interleaved else probe.chunk(2, 1)
        ours, noise = gate(g, u), 1e-6 * g.abs().clamp(max=8) * (u.abs() + 1)  # of fp32, in an activation's tail
        if gated.shape == ours.shape and ((gated - ours).abs() <= 1e-5 * ours.abs() + noise).all():
            if interleaved and gate.up_offset and gate.gate_limit is not None:
                return {"gate": "gpt_oss", "alpha": gate.alpha, "limit": gate.gate_limit}
            return {"gate": "silu" if gate == Gate() else gate, "interleaved": interleaved}
    raise ValueError("no Gate describes what these experts compute between their multiplies; leave them out with skip")


def quantize(module: Any, activation_bits: int, weight_format: str = "mxfp4") -> Experts:
    gate_up, down = (
        getattr(module, name).mT if module.is_transposed else getattr(module, name) for name in projections(module)
    )
    up_bias, down_bias = (getattr(module, f"{name}_bias", None) for name in projections(module))
    options: dict[str, Any] = gate_options(module) | {
        "activation_bits": activation_bits,
        "weight_format": weight_format,
    }
    return Experts.from_dense(gate_up, down, up_bias, down_bias, **options)
