"""Which 4-bit layers we leave to SGLang. We take a layer only under settings that we know."""

import dataclasses
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.runtime_context import get_device, get_exec, get_parallel, get_server_args
from sglang.srt.utils import is_cuda

from ...experts import MOST_EXPERTS
from ...kernels.common.base import architecture_of
from ...kernels.common.problem import ACTIVATION_TYPES
from ...kernels.common.scales import VALUES_PER_SCALE
from ...kernels.dispatch import has_hopper_kernels
from ..settings import read_switch
from .experts import gate_of
from .plugin import SWITCH

# Others hold weights in the layout of SGLang's kernels, or take them from another server.
_LOAD_FORMATS = ("auto", "pt", "safetensors", "npcache", "dummy", "fastsafetensors", "runai_streamer")
# Each of these reads a layer's weights, or calls its kernel, itself.
_OWN_STEPS = "enable_lora lora_paths enable_torch_compile enable_deterministic_inference"
_OWN_STEPS_OF_EXPERTS = """enable_eplb ep_num_redundant_experts enable_paged_experts kt_weight_path
    enable_fused_moe_sum_all_reduce elastic_ep_backend"""
# The fields of a `MoeRunnerConfig` that we honour, or that do not concern us. Any other must be at its default.
_RUNNER_FIELDS = """num_experts num_local_experts hidden_size intermediate_size_per_partition layer_id top_k layer
    num_fused_shared_experts params_dtype routing_method_type activation is_gated inplace routed_scaling_factor
    gemm1_alpha gemm1_beta gemm1_clamp_limit swiglu_limit gate_up_interleaved"""


def _flags(names: str) -> dict[str, bool]:
    given = get_server_args()
    return {f"--{name.replace('_', '-')} is set; drop that flag": bool(getattr(given, name)) for name in names.split()}


def _first(reasons: dict[str, bool]) -> str:
    return next((reason for reason, holds in reasons.items() if holds), "")


def objection_to_settings(is_experts: bool) -> str:
    """The arguments are as the user gave them, before SGLang chose for the model."""
    given, exchange = get_server_args(), get_exec().moe.moe_a2a_backend
    flag, backend = "--fp4-gemm-backend", given.fp4_gemm_runner_backend
    if is_experts:
        flag, backend = "--moe-runner-backend", given.moe_runner_backend
    is_tuned = read_switch(SWITCH).is_forced or has_hopper_kernels(architecture_of(torch.device(get_device().device)))
    reasons = {
        f"{flag} {backend} is set; drop that flag": backend != "auto",
        **_flags(_OWN_STEPS + f" {_OWN_STEPS_OF_EXPERTS}" * is_experts),
        f"we do not know --moe-a2a-backend {exchange}": is_experts and exchange != "none",
        f"we do not know --load-format {given.load_format}": given.load_format not in _LOAD_FORMATS,
        "the ranks or servers share their weights": get_parallel().dwdp_size > 1 or given.weight_cache_mode != "off",
        f"our tuned kernels cannot run on this device; {SWITCH}=force takes them all the same": not is_tuned,
    }
    return _first(reasons)


def _of_experts(layer: Any, weight_format: str) -> dict[str, bool]:
    config, size, kind = layer.moe_runner_config, VALUES_PER_SCALE[weight_format], layer.quant_config.get_name()
    is_gpt_oss = kind == "mxfp4" and layer.with_bias
    others = (field for field in dataclasses.fields(config) if field.name not in _RUNNER_FIELDS.split())
    return {
        f"we have no gate for {config.activation} with its settings": gate_of(config) is None,
        f"a rank's share must be a multiple of {size}": not is_gpt_oss
        and bool(layer.intermediate_size_per_partition % size),
        "only gpt-oss's own checkpoints may have biases": layer.with_bias and not is_gpt_oss,
        # SGLang's loader may quantise those anew, for its own method.
        "shared experts are fused among them; pass --disable-shared-experts-fusion": (
            layer.num_fused_shared_experts > 0 and kind in ("fp8", "quark")
        ),
        "off CUDA, SGLang's blocks may apply the routed scale themselves": (
            not is_cuda() and config.routed_scaling_factor not in (None, 1)
        ),
        f"a rank holds over {MOST_EXPERTS} experts": layer.num_local_experts > MOST_EXPERTS,
        "the model has its own kind of experts": type(layer) is not FusedMoE,
        **{
            f"we do not know their setting {field.name}": getattr(config, field.name) != field.default
            for field in others
        },
    }


def objection(layer: Any, prefix: str, weight_format: str) -> str:
    """The first reason to leave `layer` to SGLang, or "". What the user chose comes first."""
    is_experts = isinstance(layer, FusedMoE)
    reasons = {
        f"we do not multiply {layer.params_dtype}": layer.params_dtype not in ACTIVATION_TYPES,
        "attention reads their weights itself": prefix.endswith("kv_b_proj"),
    }
    return objection_to_settings(is_experts) or _first(
        reasons | (_of_experts(layer, weight_format) if is_experts else {})
    )
