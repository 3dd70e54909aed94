"""SGLang's config for gpt-oss, which hands us its experts under the settings that we know."""

import importlib.metadata
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.runtime_context import get_device, get_exec, get_parallel, get_server_args, process_model_config

from ... import __version__
from ...kernels.common.base import architecture_of
from ...kernels.common.problem import ACTIVATION_TYPES
from ...kernels.dispatch import has_hopper_kernels
from .experts import Mxfp4mmMoEMethod
from .plugin import SWITCH, logger, new_report

# Others hold weights in the layout of SGLang's kernels, or take them from another server.
_LOAD_FORMATS = ("auto", "pt", "safetensors", "npcache", "dummy", "fastsafetensors", "runai_streamer")
# Each of these reads the experts' weights, or their kernel, itself.
_OWN_STEPS = """enable_lora lora_paths enable_eplb ep_num_redundant_experts enable_paged_experts kt_weight_path
    enable_fused_moe_sum_all_reduce enable_torch_compile enable_deterministic_inference elastic_ep_backend"""


def _is_gpt_oss() -> bool:
    model = process_model_config()
    return model.hf_config.architectures == ["GptOssForCausalLM"] and model.quantization == "mxfp4"


def _objection(layer: Any, is_forced: bool) -> str:
    """The first reason to leave `layer` to SGLang, or "". The arguments are as the user gave them."""
    given, exchange = get_server_args(), get_exec().moe.moe_a2a_backend
    is_tuned = is_forced or has_hopper_kernels(architecture_of(torch.device(get_device().device)))
    reasons = {
        f"--moe-runner-backend {given.moe_runner_backend} is set; drop that flag": given.moe_runner_backend != "auto",
        **{f"--{name.replace('_', '-')} is set; drop that flag": getattr(given, name) for name in _OWN_STEPS.split()},
        f"we do not know --moe-a2a-backend {exchange}": exchange != "none",
        f"we do not know --load-format {given.load_format}": given.load_format not in _LOAD_FORMATS,
        "the ranks share out their weights": get_parallel().dwdp_size > 1,
        f"we do not multiply {layer.params_dtype}": layer.params_dtype not in ACTIVATION_TYPES,
        f"our tuned kernels cannot run on this device; {SWITCH}=force takes them all the same": not is_tuned,
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


class Mxfp4(Mxfp4Config):
    report: Any = None  # of the model that is being built

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if not (isinstance(layer, FusedMoE) and self.is_checkpoint_mxfp4_serialized and _is_gpt_oss()):
            return super().get_quant_method(layer, prefix)
        is_first, report = self.report is None, self.report or new_report()
        self.report = report
        if objection := _objection(layer, report.switch.is_forced):
            if is_first:
                report.took_nothing(objection)
            return super().get_quant_method(layer, prefix)
        bits, theirs = report.switch.bits or 16, get_exec().moe.moe_runner_backend
        report.taken[f"with {bits}-bit activations, in place of {theirs}"]["experts"] += 1
        return Mxfp4mmMoEMethod(bits, report, writes_report=is_first)


def register_configs() -> None:
    """Other models never call our config, so torch says when the first of SGLang's layers is being built."""

    def look(parent: torch.nn.Module, *_: Any) -> None:
        if type(parent).__module__.startswith("sglang.srt.models."):
            hook.remove()
            logger.info("mxfp4mm %s is on, in SGLang %s", __version__, importlib.metadata.version("sglang"))
            if not _is_gpt_oss():
                new_report().took_nothing(f"in SGLang it serves gpt-oss in MXFP4 alone; unset {SWITCH}")
            elif QUANTIZATION_METHODS.get("mxfp4") is not Mxfp4:
                new_report().took_nothing("another plug-in serves MXFP4")

    if QUANTIZATION_METHODS.get("mxfp4", Mxfp4Config) is Mxfp4Config:
        QUANTIZATION_METHODS["mxfp4"] = Mxfp4
    hook = torch.nn.modules.module.register_module_module_registration_hook(look)
