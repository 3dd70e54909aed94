"""Which MXFP4 layers we leave to vLLM, and how many bits the others' activations get."""

from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.config.quantization import user_activation_override
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, RoutedExperts
from vllm.model_executor.layers.quantization.online.requantization import is_requantization_source

from ...experts import MOST_EXPERTS
from ...kernels.common.base import architecture_of
from ...kernels.common.problem import ACTIVATION_TYPES
from .gates import gate_of
from .plugin import asked_bits

_VLLMS_SWITCHES = (
    "VLLM_BATCH_INVARIANT",
    "VLLM_STRICT_QUANT_SCHEME",
    "VLLM_HUMMING_INPUT_QUANT_CONFIG",
)
_PROCESSED_FORMATS = ("ipc_cache", "modelexpress", "sharded_state", "runai_streamer_sharded", "tensorizer")
_PLAIN_EXPERTS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")  # Others add steps of their own.


def architecture() -> str:
    return architecture_of(torch.device(get_current_vllm_config().device_config.device))


def bits_for(declared: int) -> int:
    """Without FP4 tensor cores, vLLM does not round to 4 bits, so neither do we unless asked."""
    return asked_bits() or (16 if declared == 4 and architecture() != "hip:gfx950" else declared)


def _of_experts(layer: Any, config: Any) -> dict[str, bool]:
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    exchanges = parallel.dp_size > 1 or parallel.use_all2all_kernels or parallel.use_passthrough_all2all
    return {
        "--moe-backend is set": config.kernel_config.moe_backend != "auto",
        "LoRA on experts needs vLLM's kernels": moe.is_lora_enabled,
        "the load balancer moves experts": parallel.enable_eplb,
        f"we have no exchange by {parallel.all2all_backend}": (
            exchanges and parallel.all2all_backend != "allgather_reducescatter"
        ),
        "a rank's experts are not one run": (
            layer.expert_placement_strategy != "linear" or layer.expert_map_manager.num_fused_shared_experts > 0
        ),
        f"we have no gate for {moe.activation.value}": gate_of(moe) is None,
        f"a rank holds over {MOST_EXPERTS} experts": moe.num_local_experts > MOST_EXPERTS,
        "the model has its own kind of experts": (
            type(layer).__name__ not in _PLAIN_EXPERTS or type(moe) is not FusedMoEConfig
        ),
    }


def objection(layer: Any) -> str:
    """The first reason to leave `layer` to vLLM, or "". What the user chose comes first."""
    config, is_experts = get_current_vllm_config(), isinstance(layer, RoutedExperts)
    kernels, load_format = config.kernel_config, config.load_config.load_format
    reasons = {f"{name} is set": bool(getattr(envs, name)) for name in _VLLMS_SWITCHES}
    reasons["the activations' type is overridden"] = user_activation_override(
        "moe" if is_experts else "linear", config
    )[1]
    reasons["they are to be quantised anew"] = is_requantization_source()
    if is_experts:
        reasons |= _of_experts(layer, config)
    else:
        reasons["--linear-backend is set"] = (kernels.linear_backend_per_quant or {}).get(
            "mxfp4", kernels.linear_backend
        ) != "auto"
    reasons[f"{load_format} holds weights in the layout of vLLM's kernels"] = load_format in _PROCESSED_FORMATS
    reasons[f"we do not multiply {layer.params_dtype}"] = layer.params_dtype not in ACTIVATION_TYPES
    return next((reason for reason, holds in reasons.items() if holds), "")
