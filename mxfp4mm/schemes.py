"""The makers' descriptions of a layer's numbers, for the loader, the saver and vLLM."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

Spec = Mapping[str, Any]
MODELOPT_NVFP4 = ("NVFP4", "W4A16_NVFP4")  # Its other kinds scale the activations, or add a term of low rank.
_COMPRESSED_WEIGHTS = {"mxfp4": ("float", 4, "group", 32), "nvfp4": ("float", 4, "tensor_group", 16)}
_COMPRESSED_FIELDS = ("type", "num_bits", "strategy", "group_size")
_QUARK_FIELDS = ("dtype", "qscheme", "group_size", "scale_format")
_AUTO_ROUND_FIELDS = ("data_type", "bits", "group_size")
_QUARK_MXFP4 = ("fp4", "per_group", 32, "e8m0")
_OTHER_ACTIVATIONS = "the activations are neither dynamic MXFP4 nor FP8 by token"


class Naming(NamedTuple):
    """What a checkpoint calls a layer's row-major tensors. Its scales are always `weight_scale`."""

    weight_format: str
    codes: str
    tensor_scale: str = ""
    input_scale: str = ""
    is_reciprocal: bool = False  # the tensor scale


PLAIN_MXFP4 = Naming("mxfp4", "weight")
MODELOPT = Naming("nvfp4", "weight", "weight_scale_2", "input_scale")
COMPRESSED = {
    "mxfp4-pack-quantized": Naming("mxfp4", "weight_packed"),
    "nvfp4-pack-quantized": Naming("nvfp4", "weight_packed", "weight_global_scale", "input_global_scale", True),
}


class UnsupportedScheme(ValueError):
    """The checkpoint's numbers mean something that our layers do not compute."""


def sole(spec: Any) -> Any:
    """Quark writes a spec as it is, or as a list of stages."""
    return spec[0] if isinstance(spec, list) and len(spec) == 1 else spec


def _fields(spec: Any, names: tuple[str, ...]) -> tuple:
    spec = sole(spec)
    return tuple(spec.get(name) for name in names) if isinstance(spec, Mapping) else (spec,)


def _refusal(what: str, spec: Any, names: tuple[str, ...]) -> UnsupportedScheme:
    found = ", ".join(f"{name}={value}" for name, value in zip(names, _fields(spec, names), strict=False))
    return UnsupportedScheme(f"{what} ({found})")


def compressed_tensors_bits(group: Spec, chosen: int | None = None) -> int:
    """The activations' bits in one of `config_groups`, unless they are `chosen`."""
    weights, inputs = group.get("weights"), group.get("input_activations")
    if (kind := _fields(weights, _COMPRESSED_FIELDS)) not in _COMPRESSED_WEIGHTS.values():
        raise _refusal("the weights are not MXFP4 or NVFP4", weights, _COMPRESSED_FIELDS)
    if chosen or inputs is None:
        return chosen or 16
    if kind == _COMPRESSED_WEIGHTS["nvfp4"]:
        raise _refusal("beside NVFP4 weights, we round no activations", inputs, _COMPRESSED_FIELDS)
    bits = {("float", 4, "group", 32): 4, ("float", 8, "token", None): 8}.get(_fields(inputs, _COMPRESSED_FIELDS))
    if bits is None or inputs.get("dynamic") is not True or group.get("output_activations"):
        raise _refusal(_OTHER_ACTIVATIONS, inputs, _COMPRESSED_FIELDS)
    return bits


def quark_holds_mxfp4(layer: Spec) -> bool:
    return _fields(layer.get("weight"), _QUARK_FIELDS) == _QUARK_MXFP4


def quark_bits(layer: Spec, chosen: int | None = None) -> int:
    """The activations' bits in one of Quark's layer configs, unless they are `chosen`."""
    inputs = sole(layer.get("input_tensors"))
    if not quark_holds_mxfp4(layer):
        raise _refusal("the weights are not MXFP4", layer.get("weight"), _QUARK_FIELDS)
    if (axis := sole(layer["weight"]).get("ch_axis")) not in (None, -1, 1):
        raise UnsupportedScheme(f"the weights' groups do not run along their rows (ch_axis={axis})")
    if chosen or inputs is None:
        return chosen or 16
    kind = _fields(inputs, _QUARK_FIELDS)
    bits = 4 if kind == _QUARK_MXFP4 else 8 if kind[:2] == ("fp8_e4m3", "per_channel") else None
    if bits is None or not inputs.get("is_dynamic"):
        raise _refusal(_OTHER_ACTIVATIONS, inputs, _QUARK_FIELDS)
    return bits


def auto_round_bits(layer: Spec, chosen: int | None = None) -> int:
    """The activations' bits in AutoRound's config for a layer, unless they are `chosen`."""

    def is_mxfp4(fields: tuple[str, ...]) -> bool:
        kind, *sizes = _fields(layer, fields)
        return str(kind).startswith("mx_fp") and sizes == [4, 32]

    if not is_mxfp4(_AUTO_ROUND_FIELDS):
        raise _refusal("the weights are not MXFP4", layer, _AUTO_ROUND_FIELDS)
    if chosen or (layer.get("act_bits") or 16) >= 16:
        return chosen or 16
    if not is_mxfp4(fields := tuple(f"act_{field}" for field in _AUTO_ROUND_FIELDS)):
        raise _refusal(_OTHER_ACTIVATIONS, layer, fields)
    return 4


def require_no_rotation(config: Spec) -> None:
    """A rotation that is folded into the weights needs nothing from us. One of the activations does."""
    transforms = ((config.get("transform_config") or {}).get("config_groups") or {}).values()
    places = {step["location"] for scheme in transforms for step in scheme["apply"]} - {"weight_input", "weight_output"}
    algorithms = config.get("algo_config") or []
    for step in [algorithms] if isinstance(algorithms, Mapping) else algorithms:
        if step.get("name") in ("rotation", "quarot"):
            places |= {name for name in ("online_r1_rotation", "r3", "r4") if step.get(name)}
    places |= {key for key in config if re.search("rotation|hadamard|spinquant", key) and config[key]}  # AutoRound's
    if places:
        raise UnsupportedScheme(f"the checkpoint needs rotations at run time, which we do not apply: {sorted(places)}")


def is_fp8(spec: Spec) -> bool:
    """Whether weights of either maker's `spec` are FP8, with a scale for the tensor, each row or each block."""
    if "qscheme" in spec:
        axis = {"per_channel": (0, -2), "per_group": (-1, 1)}.get(spec["qscheme"])
        return str(spec.get("dtype")).startswith("fp8") and (axis is None or spec.get("ch_axis") in axis)
    return (spec.get("type"), spec.get("num_bits")) == ("float", 8)


def compressed_tensors_config(
    targets: Mapping[Any, set[str]], dense: set[str], weight_format: str = "mxfp4"
) -> dict[str, Any]:
    """For packed layers, by their activations' bits. The commonest kind is `Linear`, which every reader resolves."""
    weights = dict(zip(_COMPRESSED_FIELDS, _COMPRESSED_WEIGHTS[weight_format], strict=True))
    weights["scale_dtype"] = str(torch.uint8 if weight_format == "mxfp4" else torch.float8_e4m3fn)
    inputs = {4: weights, 8: {"type": "float", "num_bits": 8, "strategy": "token"}}
    groups = {}
    for index, bits in enumerate(sorted(targets, key=lambda bits: -len(targets[bits]))):
        patterns = sorted(name for name in targets[bits] if name.startswith("re:"))
        groups[f"group_{index}"] = {
            "format": f"{weight_format}-pack-quantized",
            "targets": sorted(targets[bits]) if index else ["Linear", *patterns],
            "weights": weights | {"symmetric": True, "dynamic": False},
            "input_activations": inputs[bits] | {"symmetric": True, "dynamic": True} if bits in inputs else None,
            "output_activations": None,
        }
    return {
        "quant_method": "compressed-tensors",
        "format": f"{weight_format}-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": sorted(dense),
        "kv_cache_scheme": None,
        # transformers then unpacks while it loads, not in the first call, and so sets up and casts dense layers.
        "dequantize": True,
    }
