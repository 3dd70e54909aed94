"""vLLM's quantisation configs, which hand us their MXFP4 layers. All else stays vLLM's."""

from typing import Any

from torch import nn
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import get_quantization_config, register_quantization_config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod, Mxfp4MoEMethod
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.layers.quantization.quark.quark import QuarkLinearMethod
from vllm.model_executor.layers.quantization.quark.quark_moe import QuarkOCP_MX_MoEMethod

from ... import schemes
from . import displaced, policy
from .dense import GateLinear, offer_dense
from .experts import Mxfp4mmMoEMethod
from .linear import Mxfp4mmLinearMethod
from .report import Ledger, name_of, warn_of_other_models
from .routers import ROUTERS, offer_router


class _Taking:
    """Comes before one of vLLM's configs among a class's bases."""

    codes_name = "weight"

    def vllms_method(self, layer: nn.Module, prefix: str) -> Any:
        return super().get_quant_method(layer, prefix)  # type: ignore[misc]

    def declared_bits(self, layer: nn.Module, prefix: str) -> int | None:
        """Those of an MXFP4 layer's activations; None for any other layer. It may raise `UnsupportedScheme`."""
        if not isinstance(layer, RoutedExperts):
            return None
        with skip_checkpoint_backend_selection():
            theirs = self.vllms_method(layer, prefix)
        if not isinstance(theirs, Mxfp4MoEMethod | GptOssMxfp4MoEMethod):
            return None
        if not type(theirs).__module__.startswith("vllm."):
            raise schemes.UnsupportedScheme(f"another plug-in serves them with {type(theirs).__name__}")
        return 16

    def _displaced(self, layer: nn.Module, prefix: str, declared: int) -> displaced.Displaced:
        try:
            method = self.vllms_method(layer, prefix)
        except (NotImplementedError, ValueError):  # vLLM has no kernel for them here.
            method = None
        if isinstance(layer, RoutedExperts):
            return displaced.of_experts(method, declared)
        return displaced.of_linear(vars(layer).pop("scheme", None), declared)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | RoutedExperts):
            return self.vllms_method(layer, prefix)
        report = (ledger := Ledger.of(self, layer)).report
        try:
            declared = self.declared_bits(layer, prefix)
            objection = declared and policy.objection(layer)
        except schemes.UnsupportedScheme as error:
            declared, objection = None, str(error)
        if objection:
            report.left[objection][name_of(layer)] += 1
        elif not declared and isinstance(layer, LinearBase):
            offer_dense(ledger, layer)
        if objection or not declared:
            return self.vllms_method(layer, prefix)
        theirs = self._displaced(layer, prefix, declared)
        bits = report.switch.bits or theirs.bits
        report.taken[f"with {bits}-bit activations, in place of {theirs.name}"][name_of(layer)] += 1
        if isinstance(layer, RoutedExperts):
            offer_router(ledger, prefix)
            return Mxfp4mmMoEMethod(layer.moe_config, self.codes_name, bits)
        return Mxfp4mmLinearMethod(self.codes_name, bits)


class Mxfp4(_Taking, get_quantization_config("mxfp4")):  # type: ignore[misc]
    """Kimi-K3 comes under this name."""


class GptOss(_Taking, get_quantization_config("gpt_oss_mxfp4")):  # type: ignore[misc]
    pass


class DeepseekV4(_Taking, get_quantization_config("deepseek_v4_fp8")):  # type: ignore[misc]
    pass


class Fp8(_Taking, get_quantization_config("fp8")):  # type: ignore[misc]
    def declared_bits(self, layer: nn.Module, prefix: str) -> int | None:
        return super().declared_bits(layer, prefix) if self.store_dtype == "mxfp4" else None


class CompressedTensors(_Taking, get_quantization_config("compressed-tensors")):  # type: ignore[misc]
    codes_name = schemes.CODES_NAMES["compressed-tensors"]

    def declared_bits(self, layer: Any, prefix: str) -> int | None:
        names = [prefix]
        if isinstance(layer, RoutedExperts):
            self._add_fused_moe_to_target_scheme_map()
            projections = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
            names = [f"{prefix}.0.{projection}" for projection in projections if projection]
        scheme, *others = (self.get_scheme_dict(layer, name) for name in names)
        if not scheme or scheme["format"] != schemes.COMPRESSED_FORMAT or any(other != scheme for other in others):
            return None
        parts = ("weights", "input_activations", "output_activations")
        group = {part: scheme[part].model_dump(mode="json") for part in parts if scheme.get(part)}
        schemes.require_no_rotation(self.config or {})
        return schemes.compressed_tensors_bits(group)


class Quark(_Taking, get_quantization_config("quark")):  # type: ignore[misc]
    def declared_bits(self, layer: nn.Module, prefix: str) -> int | None:
        if self.get_quant_method_target(prefix, type(layer))[2] not in (QuarkLinearMethod, QuarkOCP_MX_MoEMethod):
            return None
        spec = self._find_matched_config(prefix, type(layer))
        if not schemes.quark_holds_mxfp4(spec):
            return None
        schemes.require_no_rotation(self.quant_config)
        return schemes.quark_bits(spec)


_CONFIGS = {
    "mxfp4": Mxfp4,
    "gpt_oss_mxfp4": GptOss,
    "deepseek_v4_fp8": DeepseekV4,
    "fp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "quark": Quark,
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
