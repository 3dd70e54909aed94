"""What a checkpoint's `quantization_config` asks for, or why we cannot give it."""

from collections.abc import Callable, Mapping
from typing import Any

Spec = Mapping[str, Any]
# The names of a layer's row-major codes, by `quant_method`. Its scales are `weight_scale` in both.
CODES_NAMES = {"compressed-tensors": "weight_packed", "quark": "weight"}
COMPRESSED_FORMAT = "mxfp4-pack-quantized"
_COMPRESSED_FIELDS = ("type", "num_bits", "strategy", "group_size")
_QUARK_FIELDS = ("dtype", "qscheme", "group_size", "scale_format")
_QUARK_MXFP4 = ("fp4", "per_group", 32, "e8m0")
_OTHER_ACTIVATIONS = (
    "the activations are neither dynamic MXFP4 nor FP8 by token; activation_bits=16 leaves them unrounded"
)


class UnsupportedScheme(ValueError):
    """The checkpoint's numbers mean something that our layers do not compute."""


def _fields(spec: Any, names: tuple[str, ...]) -> tuple:
    return tuple(spec.get(name) for name in names) if isinstance(spec, Mapping) else (spec,)


def _refusal(what: str, spec: Any, names: tuple[str, ...]) -> UnsupportedScheme:
    found = ", ".join(f"{name}={value}" for name, value in zip(names, _fields(spec, names), strict=False))
    return UnsupportedScheme(f"{what} ({found})")


def compressed_tensors_bits(group: Spec, chosen: int | None = None) -> int:
    """The activations' bits in one of `config_groups`, unless they are `chosen`."""
    weights, inputs = group.get("weights"), group.get("input_activations")
    if (kind := _fields(weights, _COMPRESSED_FIELDS)) != ("float", 4, "group", 32):
        name = "NVFP4, " if kind == ("float", 4, "tensor_group", 16) else ""
        raise _refusal(f"the weights are {name}not MXFP4", weights, _COMPRESSED_FIELDS)
    if chosen or inputs is None:
        return chosen or 16
    bits = {("float", 4, "group", 32): 4, ("float", 8, "token", None): 8}.get(_fields(inputs, _COMPRESSED_FIELDS))
    if bits is None or inputs.get("dynamic") is not True or group.get("output_activations"):
        raise _refusal(_OTHER_ACTIVATIONS, inputs, _COMPRESSED_FIELDS)
    return bits


def quark_holds_mxfp4(layer: Spec) -> bool:
    return _fields(layer.get("weight"), _QUARK_FIELDS) == _QUARK_MXFP4


def quark_bits(layer: Spec, chosen: int | None = None) -> int:
    """The activations' bits in one of Quark's layer configs, unless they are `chosen`."""
    inputs = layer.get("input_tensors")
    if not quark_holds_mxfp4(layer):
        raise _refusal("the weights are not MXFP4", layer.get("weight"), _QUARK_FIELDS)
    if chosen or inputs is None:
        return chosen or 16
    kind = _fields(inputs, _QUARK_FIELDS)
    bits = 4 if kind == _QUARK_MXFP4 else 8 if kind[:2] == ("fp8_e4m3", "per_channel") else None
    if bits is None or not inputs.get("is_dynamic"):
        raise _refusal(_OTHER_ACTIVATIONS, inputs, _QUARK_FIELDS)
    return bits


def require_no_rotation(config: Spec) -> None:
    """A rotation that is folded into the weights needs nothing from us. One of the activations does."""
    transforms = ((config.get("transform_config") or {}).get("config_groups") or {}).values()
    places = {step["location"] for scheme in transforms for step in scheme["apply"]} - {"weight_input", "weight_output"}
    algorithms = config.get("algo_config") or []
    for step in [algorithms] if isinstance(algorithms, Mapping) else algorithms:
        if step.get("name") in ("rotation", "quarot"):
            places |= {name for name in ("online_r1_rotation", "r3", "r4") if step.get(name)}
    if places:
        raise UnsupportedScheme(f"the checkpoint needs rotations at run time, which we do not apply: {sorted(places)}")


def _one_mode(layers: list[Spec], bits_of: Callable[[Spec, int | None], int], chosen: int | None) -> int:
    modes = {bits_of(layer, chosen) for layer in layers}
    if len(modes) != 1:
        raise UnsupportedScheme(f"the layers' activations have {sorted(modes)} bits; choose one with activation_bits")
    return modes.pop()


def activation_bits(config: Spec, chosen: int | None) -> int:
    """The bits for all quantised layers of another maker's checkpoint."""
    method = config.get("quant_method")
    require_no_rotation(config)
    if method == "mxfp4":
        return chosen or 16
    if method == "compressed-tensors":
        bits = _one_mode(list((config.get("config_groups") or {}).values()), compressed_tensors_bits, chosen)
        if config.get("format") != COMPRESSED_FORMAT:
            raise UnsupportedScheme(f"the weights are stored as {config.get('format')!r}, not as packed MXFP4")
        return bits
    if method == "quark":
        overrides = [
            *(config.get("layer_quant_config") or {}).values(),
            *(config.get("layer_type_quant_config") or {}).values(),
        ]
        bits = _one_mode([config["global_quant_config"], *overrides], quark_bits, chosen)
        if (stored := (config.get("export") or {}).get("weight_format")) == "fake_quantized":
            raise UnsupportedScheme(f"the weights are stored as {stored!r}, not as packed MXFP4")
        return bits
    name = " ".join(str(config[key]) for key in ("quant_method", "quant_algo") if config.get(key))
    raise UnsupportedScheme(f"the checkpoint is quantised by {name or 'an unnamed method'}, which is not MXFP4")
