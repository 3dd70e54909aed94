"""What a whole checkpoint's `quantization_config` declares: each layer's activations, and what we cannot follow."""

import re
import warnings
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from ... import schemes
from ...schemes import Spec, UnsupportedScheme, sole
from ..conversion import marker

_UNROUNDED = "they are left unrounded"


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


class Scheme:
    """An empty `config` is a dense checkpoint's. `chosen` bits override all that it says of activations."""

    def __init__(self, config: Spec, chosen: int | None = None) -> None:
        self.method, self._chosen = config.get("quant_method"), chosen
        self.is_foreign = bool(config) and self.method != marker.METHOD
        self.holds_only_experts = self.method in ("mxfp4", "fp8")
        self.fp8_blocks: list[Sequence[int]] = [size] if (size := config.get("weight_block_size")) else []
        self._recorded: dict[str, int | None] | None = None
        self._by_name: list[tuple[Callable[[str], object], int]] = []
        self._otherwise = 16
        schemes.require_no_rotation(config)
        if self.method == marker.METHOD:
            self._read_marker(config)
        elif self.method == "compressed-tensors":
            self._read_compressed_tensors(config)
        elif self.method == "quark":
            self._read_quark(config)
        elif self.method == "auto-round" and str(config.get("data_type")).startswith("mx_fp"):
            self._read_auto_round(config)
        elif self.method == "modelopt":
            self._read_modelopt(config)
        elif config and not self.holds_only_experts:
            name = " ".join(str(config[key]) for key in ("quant_method", "quant_algo") if config.get(key))
            raise UnsupportedScheme(
                f"the checkpoint is quantised by {name or 'an unnamed method'}, which we do not read"
            )

    def _read_marker(self, config: Spec) -> None:
        if not isinstance(config.get("format"), int) or not isinstance(config.get("activation_bits"), dict):
            raise UnsupportedScheme(
                "config.json's quantization_config names mxfp4mm, but lacks format or activation_bits"
            )
        if config["format"] > marker.FORMAT:
            raise UnsupportedScheme(f"the checkpoint has format {config['format']}, which needs a newer mxfp4mm")
        self._recorded = config["activation_bits"]

    def _bits(self, layer: Spec, weights: Spec | None, bits_of: Callable[[Spec, int | None], int]) -> int | None:
        """Those of a kind of layer whose `weights` have 4 bits; None where they are dense or FP8."""
        if weights is None:
            return None
        if isinstance(weights, dict) and schemes.is_fp8(weights):
            size = weights.get("group_size")
            self.fp8_blocks += filter(
                None, [weights.get("block_structure"), weights.get("block_size"), size and (1, size)]
            )
            return None
        unrounded = bits_of(layer, self._chosen or 16)  # which raises for weights of another kind
        try:
            return bits_of(layer, self._chosen)
        except UnsupportedScheme as error:
            _warn(f"{error}: {_UNROUNDED}")
            return unrounded

    def _read_compressed_tensors(self, config: Spec) -> None:
        groups = list((config.get("config_groups") or {}).values())
        modes = [(group, self._bits(group, group.get("weights"), schemes.compressed_tensors_bits)) for group in groups]
        packed = [(group, bits) for group, bits in modes if bits]
        if not packed:
            raise UnsupportedScheme("no group of the checkpoint's compressed-tensors config has MXFP4 or NVFP4 weights")
        self._otherwise = next((bits for group, bits in packed if "Linear" in group["targets"]), packed[0][1])
        for group, bits in packed:
            if (stored := group.get("format") or config.get("format")) not in (*schemes.COMPRESSED, "mixed-precision"):
                raise UnsupportedScheme(f"the weights are stored as {stored!r}, not as packed MXFP4 or NVFP4")
            for target in group["targets"]:  # A name comes before a pattern.
                if target.startswith("re:"):
                    self._by_name.append((re.compile(target[3:]).match, bits))
                else:
                    self._by_name.insert(0, (target.__eq__, bits))
        if any(group.get("output_activations") for group in groups):
            _warn(f"the checkpoint declares output_activations: {_UNROUNDED}")
        if config.get("kv_cache_scheme"):
            _warn(f"the checkpoint declares a kv_cache_scheme for keys and values: {_UNROUNDED}")

    def _read_quark(self, config: Spec) -> None:
        by_name, by_type = (config.get(key) or {} for key in ("layer_quant_config", "layer_type_quant_config"))
        named = [*by_name.items(), *(("*", layer) for layer in (*by_type.values(), config.get("global_quant_config")))]
        layers = [(pattern, layer) for pattern, layer in named if layer]
        for pattern, layer in layers:
            if bits := self._bits(layer, sole(layer.get("weight")), schemes.quark_bits):
                self._by_name.append((lambda name, pattern=pattern: fnmatchcase(name, pattern), bits))  # type: ignore[misc]
            rule = bits == 4 and not self._chosen and sole(layer["input_tensors"]).get("scale_calculation_mode")
            if rule and rule != "even":
                _warn(f"the activations' scale_calculation_mode is {rule!r}, but ours is 'even'")
        if not self._by_name:
            raise UnsupportedScheme("no layer of the checkpoint's Quark config has MXFP4 weights")
        if (stored := (config.get("export") or {}).get("weight_format")) == "fake_quantized":
            raise UnsupportedScheme(f"the weights are stored as {stored!r}, not as packed MXFP4")
        if config.get("kv_cache_quant_config") or any(layer.get("output_tensors") for _, layer in layers):
            _warn(f"the checkpoint declares output_tensors, or a cache of keys and values: {_UNROUNDED}")
        if any(layer.get("bias") for _, layer in layers):
            raise UnsupportedScheme("the checkpoint's biases are quantised")

    def _read_auto_round(self, config: Spec) -> None:
        if not str(packing := config.get("packing_format")).endswith("llm_compressor"):
            raise UnsupportedScheme(f"the weights are packed as {packing!r}, not as auto_round:llm_compressor")

        def bits_of(layer: Spec) -> int | None:
            return self._bits(layer, layer if layer.get("bits") not in (8, 16, 32) else None, schemes.auto_round_bits)

        for pattern, changes in (config.get("extra_config") or {}).items():
            if bits := bits_of({**config, **changes}):
                self._by_name.append((re.compile(pattern).fullmatch, bits))
        if not (bits := bits_of(config)) and not self._by_name:
            raise UnsupportedScheme("no layer of the checkpoint's AutoRound config has MXFP4 weights")
        self._otherwise = bits or 16

    def _read_modelopt(self, config: Spec) -> None:
        layers = [*(config.get("quantized_layers") or {}).values()] or [config]
        kinds = {str(layer.get("quant_algo")).upper() for layer in layers}
        others = {
            kind for kind in kinds if kind not in schemes.MODELOPT_NVFP4 and not kind.startswith(("FP8", "MXFP8"))
        }
        if others or not kinds & set(schemes.MODELOPT_NVFP4):
            raise UnsupportedScheme(
                f"the checkpoint is quantised by modelopt {min(others or kinds)}, not in plain NVFP4"
            )
        if kinds != {"W4A16_NVFP4"} and not self._chosen:
            _warn(f"the checkpoint has static scales for its activations: {_UNROUNDED}")
        if config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo"):
            _warn(f"the checkpoint declares a cache of keys and values: {_UNROUNDED}")

    def bits_of(self, names: list[str], in_our_format: bool, noted: int | None, weight_format: str) -> int:
        """Those of the layer that the model calls `names[0]`, and the checkpoint by the others."""
        if weight_format == "nvfp4":
            return self._chosen or 16
        if self._chosen or not in_our_format:
            named = (bits for fits, bits in self._by_name if any(map(fits, names)))
            return self._chosen or next(named, self._otherwise)
        if noted or self._recorded is None:
            return noted or 4  # A layer's state notes them, but version 0.1 recorded nothing.
        if bits := marker.recorded_bits(self._recorded, names[0]):
            return bits
        raise UnsupportedScheme("the config does not record this layer's mode; give activation_bits")
