"""FlashInfer's CUTLASS experts behind vLLM's top-k, called as SGLang calls them: vLLM lacks their 8-bit form."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from layers import Layer, inputs
from random_models import random_mxfp4
from torch import Tensor
from torch.nn.functional import pad


def _weights(shape: Layer, rounds: bool) -> dict[str, Any]:
    """Those of the other back ends, padded to multiples of 128, with the gate's rows last."""
    from flashinfer import fused_moe

    torch.manual_seed(0)
    arguments: dict[str, Any] = {"quant_scales": []}
    for name, parts, n, k in (("fc1", 2, shape.inner, shape.hidden), ("fc2", 1, shape.hidden, shape.inner)):
        codes, scales = random_mxfp4(shape.experts, parts * n, k, device="cuda")
        bias = torch.randn((shape.experts, parts * n, 1), device="cuda").bfloat16()
        arranged = []
        for tensor, columns, fill in ((codes, -k % 128 // 2, 0), (scales, -k % 128 // 32, 120), (bias, 0, 0)):
            is_interleaved = shape.activation == "swigluoai"
            split = (
                tensor.unflatten(1, (n, parts)).transpose(1, 2) if is_interleaved else tensor.unflatten(1, (parts, n))
            )
            arranged.append(pad(split.flip(1), (0, columns, 0, -n % 128), value=fill).flatten(1, 2).contiguous())
        codes, scales, bias = arranged
        if rounds:
            codes, scales, residual = fused_moe.preprocess_moe_weights_for_sm90_mixed_gemm_humming(codes, scales)
            rest = [64 * residual, torch.ones((), device="cuda")][:parts]
        else:
            codes, rest = fused_moe.interleave_moe_weights_for_sm90_mixed_gemm(codes, "fp4"), []
            scales = fused_moe.interleave_moe_scales_for_sm90_mixed_gemm(scales, group_size=32)
        arguments["quant_scales"] += [scales.view(torch.int32), *rest]
        arguments[f"{name}_expert_weights"] = codes
        arguments[f"{name}_expert_biases"] = bias.squeeze(2) if shape.activation == "swigluoai" else None
    return arguments


def _gate(shape: Layer) -> dict[str, Any]:
    from flashinfer import ActivationType

    numbers: dict[str, Any] = {
        "swigluoai": {"swiglu_alpha": 1.702, "swiglu_beta": 1.0, "swiglu_limit": 7.0},
        "situ": {"situ_beta": 4.0, "situ_linear_beta": 25.0},
        "silu": {"swiglu_limit": shape.limit} if shape.limit else {},
    }
    each = {name: torch.full((shape.experts,), x, device="cuda") for name, x in numbers[shape.activation].items()}
    return each | {"activation_type": ActivationType.Situ if shape.activation == "situ" else ActivationType.Swiglu}


def load() -> None:
    """The first use compiles for an hour or more, unless flashinfer-jit-cache is installed."""
    from flashinfer.fused_moe.core import get_cutlass_fused_moe_module

    get_cutlass_fused_moe_module("90")


def build(shape: Layer, rounds: bool, counts: Sequence[int]) -> tuple[Callable, Callable]:
    """The layer and the context that a call needs. Its autotuner times kernels, so the card must be idle."""
    import flashinfer
    from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router

    with torch.device("cuda"):
        router = create_fused_moe_router(top_k=shape.chosen, global_num_experts=shape.experts, **shape.router_options())
    arguments = _weights(shape, rounds) | _gate(shape) | {"use_w4_group_scaling": True, "use_wfp4afp8_humming": rounds}

    def layer(x: Tensor, logits: Tensor) -> Tensor:
        weights, ids = router.select_experts(x, logits)
        out = torch.empty_like(x := pad(x, (0, -shape.hidden % 128)) if shape.hidden % 128 else x)
        flashinfer.fused_moe.cutlass_fused_moe(x, ids, weights, output=out, output_dtype=x.dtype, **arguments)
        return out

    with flashinfer.autotune(True, tuning_buckets=tuple(sorted(set(counts)))):
        layer(*inputs(shape, max(counts), False)[0])

    def context(_: int) -> contextlib.AbstractContextManager:
        return flashinfer.autotune(False, tuning_buckets=tuple(sorted(set(counts))))

    return layer, context
