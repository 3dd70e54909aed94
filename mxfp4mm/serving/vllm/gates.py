"""vLLM's activations for experts, as `Gate`s."""

from typing import Any

from ...kernels.moe.gate import Gate


def gate_of(moe: Any) -> tuple[Gate, bool] | None:
    """The gate of a `FusedMoEConfig`, and whether its rows are interleaved. None if there is no such gate."""
    limit, alpha, offset = moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
    match name := moe.activation.value:
        case "silu":
            return Gate(gate_limit=limit, up_limit=limit), False
        case "gelu" | "gelu_tanh" | "relu2":
            return Gate(name), False
        case "silu_no_mul" | "gelu_no_mul" | "gelu_tanh_no_mul" | "relu2_no_mul" if limit is None:
            return Gate(name.removesuffix("_no_mul")), False
        case "swigluoai":
            return Gate(alpha=1.702, gate_limit=7, up_limit=7, up_offset=1), True
        case "swigluoai_uninterleave":
            alpha = 1 if alpha is None else alpha
            return Gate(alpha=alpha, gate_limit=limit, up_limit=limit, up_offset=offset or 0), False
        case "swiglustep":
            limit = 7 if limit is None else limit
            return Gate(activation_limit=limit, up_limit=limit), False
        case "situ" if moe.activation_situ_beta:
            up_cap = moe.activation_situ_linear_beta
            return Gate(gate_cap=moe.activation_situ_beta, up_cap=up_cap if up_cap and up_cap > 0 else None), False
    return None
