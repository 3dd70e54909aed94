"""SGLang's quantisation configs, which hand us their MXFP4 and NVFP4 layers. All else stays SGLang's."""

from typing import Any

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization import QUANTIZATION_METHODS, fp8, modelopt_quant, mxfp4
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.layers.quantization.quark import quark
from sglang.srt.runtime_context import get_exec, get_schedule, process_model_config

from ... import schemes
from ..declared import Declared, of_compressed_tensors, of_modelopt, of_quark
from ..report import short_name
from . import policy
from .experts import Mxfp4mmMoEMethod
from .linear import Mxfp4mmLinearMethod
from .report import Models

_models: Models


class _Taking:
    """Comes before one of SGLang's configs among a class's bases."""

    expert_scales = "weight_scale"

    def declared(self, layer: Any, prefix: str) -> Declared | None:
        raise NotImplementedError

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, LinearBase | FusedMoE):
            is_experts, report = isinstance(layer, FusedMoE), _models.ledger(layer).report
            name = "experts" if is_experts else short_name(prefix)
            try:
                declared = self.declared(layer, prefix)
                objection = declared and policy.objection(layer, prefix, declared.naming.weight_format)
            except schemes.UnsupportedScheme as error:
                declared, objection = None, str(error)
            if objection:
                report.left[objection][name] += 1
            elif declared:
                # On Hopper, SGLang's kernels round activations only if this flag says so.
                rounds = is_experts and get_exec().moe.flashinfer_mxfp4_moe_precision == "fp8"
                theirs = get_exec().moe.moe_runner_backend if is_experts else "auto"
                displaced = "SGLang's choice" if theirs == "auto" else theirs
                bits = report.take(name, declared.naming.weight_format, displaced, 8 if rounds else 16)
                most_tokens = max(get_schedule().chunked_prefill_size or 0, get_schedule().max_prefill_tokens)
                if is_experts:
                    return Mxfp4mmMoEMethod(declared.naming, self.expert_scales, bits, report, most_tokens)
                return Mxfp4mmLinearMethod(prefix, declared.naming, bits, report, most_tokens)
        return super().get_quant_method(layer, prefix)  # type: ignore[misc]


class Mxfp4(_Taking, mxfp4.Mxfp4Config):
    """gpt-oss."""

    def declared(self, layer: Any, prefix: str) -> Declared | None:
        return Declared(16) if isinstance(layer, FusedMoE) and self.is_checkpoint_mxfp4_serialized else None


class Fp8(_Taking, fp8.Fp8Config):
    """DeepSeek-V4."""

    expert_scales = "weight_scale_inv"

    def declared(self, layer: Any, prefix: str) -> Declared | None:
        if not (isinstance(layer, FusedMoE) and self.is_fp4_experts):
            return None
        if self.dequant_fp4_to_fp8:
            raise schemes.UnsupportedScheme("SGLANG_DSV4_FP4_DEQUANT is set; unset it")
        is_skipped = fp8.is_layer_skipped(prefix, self.ignored_layers, fused_mapping=self.packed_modules_mapping)
        return None if is_skipped else Declared(16)


class CompressedTensors(_Taking, CompressedTensorsConfig):
    is_kimi_k3 = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """Where Kimi-K3 sees MXFP4's format, it makes a config of SGLang's own class for its experts."""
        made, architectures = super().from_config(config), process_model_config().hf_config.architectures
        is_kimi_k3 = architectures[0].startswith("KimiK3") and made.quant_format == "mxfp4-pack-quantized"
        if is_kimi_k3 and not policy.objection_to_settings(is_experts=True):
            for scheme in made.target_scheme_map.values():
                scheme["format"] = scheme["format"] or made.quant_format
            made.is_kimi_k3, made.quant_format = True, None
        return made

    def declared(self, layer: Any, prefix: str) -> Declared | None:
        is_experts = isinstance(layer, FusedMoE)
        if self.is_kimi_k3 and is_experts:
            return Declared(16)  # Its loader takes "_packed" off the names.
        if self.linear_fp8_config and not is_experts:
            return None
        scheme = self._get_moe_scheme_dict(layer, prefix) if is_experts else self.get_scheme_dict(layer, prefix)
        return of_compressed_tensors([scheme], self.config or {})


class Quark(_Taking, quark.QuarkConfig):
    def declared(self, layer: Any, prefix: str) -> Declared | None:
        is_excluded = quark.should_ignore_layer(prefix, self.exclude_layers, self.packed_modules_mapping)
        if is_excluded or not self.is_prequantized:
            return None
        return of_quark(self._find_matched_config(prefix, layer), self.quant_config)


def _is_excluded(config: Any, layer: Any, prefix: str) -> bool:
    is_skipped = modelopt_quant.is_layer_skipped(prefix, config.exclude_modules, config.packed_modules_mapping)
    return config.is_layer_excluded(prefix) or (is_skipped and isinstance(layer, LinearBase))


class ModelOpt(_Taking, modelopt_quant.ModelOptFp4Config):
    def declared(self, layer: Any, prefix: str) -> Declared | None:
        is_nvfp4 = self.is_checkpoint_nvfp4_serialized and not _is_excluded(self, layer, prefix)
        return of_modelopt(self, self.group_size) if is_nvfp4 else None


class ModelOptMixed(_Taking, modelopt_quant.ModelOptMixedPrecisionConfig):
    def declared(self, layer: Any, prefix: str) -> Declared | None:
        is_nvfp4 = self._resolve_quant_algo(prefix) in schemes.MODELOPT_NVFP4 and not _is_excluded(self, layer, prefix)
        return of_modelopt(self, self.nvfp4_config.group_size) if is_nvfp4 else None


_CONFIGS = {
    "mxfp4": Mxfp4,
    "fp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "quark": Quark,
    "modelopt_fp4": ModelOpt,
    "modelopt_mixed": ModelOptMixed,
}


def register_configs() -> None:
    """A config that another plug-in has replaced stays that plug-in's."""
    global _models
    for name, config in _CONFIGS.items():
        if QUANTIZATION_METHODS.get(name, config.__bases__[1]) is config.__bases__[1]:
            QUANTIZATION_METHODS[name] = config
    _models = Models({name for name, config in _CONFIGS.items() if QUANTIZATION_METHODS[name] is config})
