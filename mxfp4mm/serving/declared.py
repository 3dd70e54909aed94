"""What a checkpoint declares of a layer, from the configs that both engines parse it into.

Each function gives None for a layer without 4-bit weights, and may raise `UnsupportedScheme`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import schemes


class Declared(NamedTuple):
    bits: int  # of the activations
    naming: schemes.Naming = schemes.PLAIN_MXFP4


def of_compressed_tensors(parts: Sequence[Any], config: schemes.Spec) -> Declared | None:
    """`parts` are the schemes of a layer's projections."""
    scheme, *others = parts
    if not scheme or any(other != scheme for other in others):
        return None
    if not (naming := schemes.COMPRESSED.get(scheme["format"] or config.get("format", ""))):
        return None
    kinds = ("weights", "input_activations", "output_activations")
    group = {kind: scheme[kind].model_dump(mode="json") for kind in kinds if scheme.get(kind)}
    schemes.require_no_rotation(config)
    return Declared(schemes.compressed_tensors_bits(group, 16 if naming.weight_format == "nvfp4" else None), naming)


def of_quark(spec: schemes.Spec, config: schemes.Spec) -> Declared | None:
    if not schemes.quark_holds_mxfp4(spec):
        return None
    schemes.require_no_rotation(config)
    return Declared(schemes.quark_bits(spec))


def of_modelopt(config: Any, group_size: int) -> Declared:
    """For a layer in NVFP4."""
    layers = vars(config), *getattr(config, "quantized_layers", {}).values()
    if group_size != 16 or any(each.get("weight_scale_encoding") for each in layers):
        raise schemes.UnsupportedScheme("their scales are not one e4m3 for each 16 values")
    if getattr(config, "is_awq", False):
        raise schemes.UnsupportedScheme("they scale their activations, as AWQ does")
    return Declared(16, schemes.MODELOPT)
