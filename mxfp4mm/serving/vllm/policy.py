"""Which 4-bit layers we leave to vLLM. We take a layer only under settings that we know."""

import dataclasses
from typing import Any

import torch
from vllm import envs
from vllm.config import KernelConfig, get_current_vllm_config
from vllm.config.quantization import user_activation_override
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, RoutedExperts
from vllm.model_executor.layers.quantization.online.requantization import is_requantization_source
from vllm.model_executor.models import ModelRegistry

from ...experts import MOST_EXPERTS
from ...kernels.common.base import architecture_of
from ...kernels.common.problem import ACTIVATION_TYPES
from ...kernels.dispatch import has_hopper_kernels
from ..settings import read_switch
from .gates import gate_of
from .plugin import SWITCH

_VLLMS_SWITCHES = ("VLLM_BATCH_INVARIANT", "VLLM_STRICT_QUANT_SCHEME", "VLLM_HUMMING_INPUT_QUANT_CONFIG")
# Others hold weights in the layout of vLLM's kernels.
_LOAD_FORMATS = "auto hf dummy fastsafetensors instanttensor mistral npcache pt runai_streamer safetensors"
_EXCHANGES = """allgather_reducescatter deepep_high_throughput deepep_low_latency deepep_v2 nixl_ep mooncake_ep
    flashinfer_all2allv flashinfer_nvlink_two_sided flashinfer_nvlink_one_sided alltoall_batched"""
_EXPERT_CLASSES = "RoutedExperts GptOssRoutedExperts TransformersRoutedExperts"  # Others add steps of their own.
# Of the models that have a package of their own, those that do not read their experts' weights themselves.
_MODEL_PACKAGES = """deepseek_v32 deepseek_v4 deepseek_v41 dots3_note glm5next hy_v4 hy_v4_flash kimi_k3 minicpm5_moe
    minimax_m3 mistral nemotron_h qwen3_5 qwen4_exp"""
# The fields that we honour, or that do not concern our layers. Any other must be at its default.
_KERNEL_FIELDS = """ir_op_priority enable_flashinfer_autotune enable_flashinfer_mm_encoder_autotune amd_kernels
    enable_rocm_segmented_attn_autotune enable_rocm_aiter_gemm_warmup enable_cutedsl_warmup enable_jit_warmup
    deepep_v2_do_cpu_sync step5_attention_backend sparse_indexer_topk_backend flashinfer_sparse_mla_kernel
    moe_backend linear_backend linear_backend_per_quant"""
_MOE_FIELDS = """num_experts experts_per_token hidden_dim intermediate_size num_local_experts num_logical_experts
    activation device routing_method moe_parallel_config in_dtype router_logits_dtype hidden_dim_unpadded has_bias
    intermediate_size_per_partition_unpadded intermediate_pad moe_backend max_num_tokens is_lora_enabled swiglu_limit
    has_hash_routing require_decomposed_backend require_partial_expert_execution require_routing_replay_capture
    shared_expert_prefix skip_final_all_reduce swiglu_alpha swiglu_beta activation_situ_beta max_capture_size
    activation_situ_linear_beta intermediate_size_per_partition tp_shard_with_padding rocm_aiter_fmoe_enabled
    qat_activation_key elastic_ep_max_dp_size"""


def architecture() -> str:
    return architecture_of(torch.device(get_current_vllm_config().device_config.device))


def _unknown_settings(settings: Any, known: str) -> list[str]:
    def default(field: dataclasses.Field) -> Any:
        return getattr(field.default, "default", field.default)  # pydantic wraps some

    fields = (field for field in dataclasses.fields(settings) if field.name not in known.split())
    return [field.name for field in fields if getattr(settings, field.name) != default(field)]


def _is_known_model(model_config: Any) -> bool:
    if model_config is None:
        return True
    entry = ModelRegistry.models.get(model_config.architecture)
    module = getattr(entry, "module_name", None) or getattr(entry, "model_cls", ModelRegistry).__module__
    package = module.removeprefix("vllm.models.").partition(".")[0]
    return module.startswith("vllm.model_executor.models.") or package in _MODEL_PACKAGES.split()


def _of_experts(layer: Any, config: Any, weight_format: str) -> dict[str, bool]:
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    exchanges = parallel.use_all2all_kernels or parallel.use_passthrough_all2all
    cuts_group = moe.intermediate_size_per_partition % 32 and moe.activation.value != "swigluoai"
    is_uneven = moe.hidden_dim % 64 or moe.intermediate_size_per_partition % 16
    return {
        f"--moe-backend {config.kernel_config.moe_backend} is set; drop that flag": moe.moe_backend != "auto",
        "--enable-elastic-ep is set; drop that flag": config.parallel_config.enable_elastic_ep,
        f"we do not know --all2all-backend {parallel.all2all_backend}": (
            exchanges and parallel.all2all_backend not in _EXCHANGES.split()
        ),
        "LoRA needs each rank's share to be a multiple of 32": moe.is_lora_enabled and cuts_group,
        "NVFP4 needs a hidden size that 64 divides, a share that 16 does, and no biases or interleaved gate": (
            weight_format == "nvfp4" and bool(is_uneven or moe.has_bias or moe.activation.value == "swigluoai")
        ),
        "shared experts are fused among them": layer.expert_map_manager.num_fused_shared_experts > 0,
        f"we have no gate for {moe.activation.value}": gate_of(moe) is None,
        f"a rank holds over {MOST_EXPERTS} experts": moe.num_local_experts > MOST_EXPERTS,
        "the model has its own kind of experts": (
            type(layer).__name__ not in _EXPERT_CLASSES.split()
            or type(moe) is not FusedMoEConfig
            or not _is_known_model(config.model_config)
        ),
        **{f"we do not know their setting {name}": True for name in _unknown_settings(moe, _MOE_FIELDS)},
    }


def objection(layer: Any, weight_format: str) -> str:
    """The first reason to leave `layer` to vLLM, or "". What the user chose comes first."""
    config, is_experts = get_current_vllm_config(), isinstance(layer, RoutedExperts)
    kernels: KernelConfig = config.kernel_config
    reasons = {f"{name} is set; unset it": bool(getattr(envs, name)) for name in _VLLMS_SWITCHES}
    for name in _unknown_settings(kernels, _KERNEL_FIELDS):
        reasons[f"--{name.replace('_', '-')} is set; drop that flag"] = True
    reasons["--additional-config is set; drop that flag"] = bool(config.additional_config)
    is_overridden = user_activation_override("moe" if is_experts else "linear", config)[1]
    reasons["--quantization-config sets the activations' type; drop that flag"] = is_overridden
    reasons["they are to be quantised anew"] = is_requantization_source()
    if is_experts:
        reasons |= _of_experts(layer, config, weight_format)
    else:
        chosen = (name for kind, name in (kernels.linear_backend_per_quant or {}).items() if weight_format in kind)
        backend = next(chosen, kernels.linear_backend)
        reasons[f"--linear-backend {backend} is set; drop that flag"] = backend != "auto"
    load_format = config.load_config.load_format
    reasons[f"we do not know --load-format {load_format}"] = load_format not in _LOAD_FORMATS.split()
    reasons[f"we do not multiply {layer.params_dtype}"] = layer.params_dtype not in ACTIVATION_TYPES
    is_tuned = has_hopper_kernels(architecture()) or read_switch(SWITCH).is_forced
    reasons[f"our tuned kernels cannot run on this device; {SWITCH}=force takes them all the same"] = not is_tuned
    return next((reason for reason, holds in reasons.items() if holds), "")
