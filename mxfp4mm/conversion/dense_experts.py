"""Reading transformers' modules of experts: their weights, and which gate they apply."""

from typing import Any

import torch
from torch import nn

from ..experts import Experts
from ..kernels.moe.mixture import Gate


def holds_experts(module: nn.Module) -> bool:
    """Whether `module` follows transformers' interface for experts."""
    return hasattr(module, "is_transposed") and all(
        getattr(getattr(module, name, None), "ndim", 0) == 3 for name in ("gate_up_proj", "down_proj")
    )


def gate_options(module: Any) -> dict[str, Any]:
    """`Experts`' arguments for the gate. It is told by what it computes, since models vary it in many ways."""
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError("these experts apply a norm, which Experts does not; leave them out with skip")
    alpha, limit = (getattr(module, name, None) or 0.0 for name in ("alpha", "limit"))
    width = module.gate_up_proj.shape[2 if module.is_transposed else 1]
    probe = torch.randn((4, width), generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    probe *= torch.tensor([[1], [4], [16], [256]], device="cpu")
    with torch.no_grad():
        gated = module._apply_gate(probe.clone())
    for options, gate in (
        ({"gate": "silu"}, Gate(False, 0, 0)),
        ({"gate": "gpt_oss", "alpha": alpha, "limit": limit}, Gate(True, alpha, limit)),
    ):
        if torch.allclose(gated, gate.in_torch(probe), 1e-4, 1e-6):
            return options
    raise ValueError("these experts' gate is neither SiLU nor gpt-oss's; leave them out with skip")


def quantize(module: Any, activation_bits: int) -> Experts:
    weights = (weight.mT if module.is_transposed else weight for weight in (module.gate_up_proj, module.down_proj))
    gate_up, down = weights
    biases = getattr(module, "gate_up_proj_bias", None), getattr(module, "down_proj_bias", None)
    return Experts.from_dense(gate_up, down, *biases, **gate_options(module), activation_bits=activation_bits)
