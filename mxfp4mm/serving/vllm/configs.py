"""vLLM's quantisation configs, which hand us their MXFP4 and NVFP4 layers. All else stays vLLM's."""

from typing import Any

from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import get_quantization_config, register_quantization_config
from vllm.model_executor.layers.quantization.modelopt import ModelOptLinearMethod, ModelOptNvFp4FusedMoE
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod, Mxfp4MoEMethod
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.layers.quantization.quark.quark import QuarkLinearMethod
from vllm.model_executor.layers.quantization.quark.quark_moe import QuarkOCP_MX_MoEMethod
from vllm.model_executor.layers.quantization.utils.quant_utils import kNvfp4Static

from ... import schemes
from ..declared import Declared, of_compressed_tensors, of_modelopt, of_quark
from ..report import short_name
from . import displaced, policy
from .dense import GateLinear, offer_dense
from .experts import method_for_experts
from .linear import Mxfp4mmLinearMethod
from .norms import offer_norms
from .report import ledger_of, warn_of_other_models
from .routers import ROUTERS, offer_router


class _Taking:
    """Comes before one of vLLM's configs among a class's bases."""

    def vllms_method(self, layer: nn.Module, prefix: str) -> Any:
        return super().get_quant_method(layer, prefix)  # type: ignore[misc]

    def declared(self, layer: nn.Module, prefix: str) -> Declared | None:
        """None for a layer that has no 4-bit weights. It may raise `UnsupportedScheme`."""
        if not isinstance(layer, RoutedExperts):
            return None
        with skip_checkpoint_backend_selection():
            theirs = self.vllms_method(layer, prefix)
        if not isinstance(theirs, Mxfp4MoEMethod | GptOssMxfp4MoEMethod):
            return None
        if not type(theirs).__module__.startswith("vllm."):
            raise schemes.UnsupportedScheme(f"another plug-in serves them with {type(theirs).__name__}")
        return Declared(16)

    def _displaced(self, layer: nn.Module, prefix: str, declared: Declared) -> displaced.Displaced:
        try:
            method = self.vllms_method(layer, prefix)
        except (NotImplementedError, ValueError):  # vLLM has no kernel for them here.
            method = None
        scheme = vars(layer).pop("scheme", None)
        if declared.naming.weight_format == "nvfp4":
            return displaced.of_nvfp4(method, isinstance(layer, RoutedExperts))
        if isinstance(layer, RoutedExperts):
            return displaced.of_experts(method, declared.bits)
        return displaced.of_linear(scheme, declared.bits)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | RoutedExperts):
            return self.vllms_method(layer, prefix)
        report = (ledger := ledger_of(self, layer)).report
        name = "experts" if isinstance(layer, RoutedExperts) else short_name(prefix)
        try:
            declared = self.declared(layer, prefix)
            objection = declared and policy.objection(layer, declared.naming.weight_format)
        except schemes.UnsupportedScheme as error:
            declared, objection = None, str(error)
        if objection:
            report.left[objection][name] += 1
        elif not declared and isinstance(layer, LinearBase):
            offer_dense(ledger, layer)
        if objection or not declared:
            return self.vllms_method(layer, prefix)
        bits = report.take(name, declared.naming.weight_format, *self._displaced(layer, prefix, declared))
        if isinstance(layer, RoutedExperts):
            offer_router(ledger, prefix)
            return method_for_experts(layer.moe_config, declared.naming, bits, report)
        most_tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        method = Mxfp4mmLinearMethod(prefix, declared.naming, bits, report, most_tokens)
        offer_norms(ledger, layer, method)
        return method


class Mxfp4(_Taking, get_quantization_config("mxfp4")):  # type: ignore[misc]
    """Kimi-K3 comes under this name."""


class GptOss(_Taking, get_quantization_config("gpt_oss_mxfp4")):  # type: ignore[misc]
    pass


class DeepseekV4(_Taking, get_quantization_config("deepseek_v4_fp8")):  # type: ignore[misc]
    pass


class Fp8(_Taking, get_quantization_config("fp8")):  # type: ignore[misc]
    def declared(self, layer: nn.Module, prefix: str) -> Declared | None:
        return super().declared(layer, prefix) if self.store_dtype == "mxfp4" else None


class CompressedTensors(_Taking, get_quantization_config("compressed-tensors")):  # type: ignore[misc]
    def declared(self, layer: Any, prefix: str) -> Declared | None:
        names = [prefix]
        if isinstance(layer, RoutedExperts):
            self._add_fused_moe_to_target_scheme_map()
            projections = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
            names = [f"{prefix}.0.{projection}" for projection in projections if projection]
        return of_compressed_tensors([self.get_scheme_dict(layer, name) for name in names], self.config or {})


class Quark(_Taking, get_quantization_config("quark")):  # type: ignore[misc]
    def declared(self, layer: nn.Module, prefix: str) -> Declared | None:
        if self.get_quant_method_target(prefix, type(layer))[2] not in (QuarkLinearMethod, QuarkOCP_MX_MoEMethod):
            return None
        return of_quark(self._find_matched_config(prefix, type(layer)), self.quant_config)


class _TakingModelOpt(_Taking):
    def declared(self: Any, layer: nn.Module, prefix: str) -> Declared | None:
        with skip_checkpoint_backend_selection():
            theirs = self.vllms_method(layer, prefix)
        if type(theirs) is ModelOptNvFp4FusedMoE:
            group_size = theirs.quant_config.group_size
        elif type(theirs) is ModelOptLinearMethod and theirs.spec.weight == kNvfp4Static:
            group_size = theirs.ctx.group_size
        else:
            return None
        return of_modelopt(self, group_size)


class ModelOpt(_TakingModelOpt, get_quantization_config("modelopt_fp4")):  # type: ignore[misc]
    pass


class ModelOptMixed(_TakingModelOpt, get_quantization_config("modelopt_mixed")):  # type: ignore[misc]
    pass


_CONFIGS = {
    "mxfp4": Mxfp4,
    "gpt_oss_mxfp4": GptOss,
    "deepseek_v4_fp8": DeepseekV4,
    "fp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "quark": Quark,
    "modelopt_fp4": ModelOpt,
    "modelopt_mixed": ModelOptMixed,
}


def register_configs() -> None:
    """A config or a layer that another plug-in has replaced stays that plug-in's."""
    for name, config in _CONFIGS.items():
        if get_quantization_config(name).__module__.startswith("vllm."):
            register_quantization_config(name)(config)
    for layer in (GateLinear, *ROUTERS):
        if layer.__name__ not in op_registry_oot:
            PluggableLayer.register_oot(layer, name=layer.__name__)
    warn_of_other_models(_Taking)
