"""From a checkpoint's name to a model in which every weight was read."""

from typing import Any

import torch
import transformers

from ..conversion import marker
from . import schemes
from .incoming import DENSE
from .quantizer import Mxfp4mmConfig

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)
_SHOWN = 4


def _take_scheme(config: Any, bits: int | None, skip: list[str]) -> Mxfp4mmConfig:
    """Remove the checkpoint's own `quantization_config`, and return ours for it."""
    holders = [holder for holder in (config, config.get_text_config()) if getattr(holder, "quantization_config", None)]
    scheme = holders[0].quantization_config if holders else None
    for holder in holders:
        vars(holder).pop("quantization_config", None)
    if scheme is None:
        return Mxfp4mmConfig(layout=DENSE, all_bits=bits, skip=skip)
    if scheme.get("quant_method") == marker.METHOD:
        return Mxfp4mmConfig(scheme["format"], scheme["activation_bits"], all_bits=bits, skip=skip)
    return Mxfp4mmConfig(layout=scheme.get("quant_method"), all_bits=schemes.activation_bits(scheme, bits), skip=skip)


def _require_all_read(name: str, model: Any, report: dict[str, Any]) -> None:
    """transformers only logs these, and leaves the weights random."""
    layers = tuple(f"{layer}." for layer in marker.modes_in(model))
    faults = {
        "has tensors of the wrong shape": [
            f"{key} is {list(found)}, not {list(wanted)}" for key, found, wanted in report["mismatched_keys"]
        ],
        "lacks tensors": report["missing_keys"],
        # An output's scale is for a cache in FP8, which transformers does not keep.
        "has tensors that MXFP4 layers do not apply": [
            key for key in report["unexpected_keys"] if key.startswith(layers) and not key.endswith(".output_scale")
        ],
    }
    for fault, keys in faults.items():
        if keys:
            more = f", and {len(keys) - _SHOWN} more" if len(keys) > _SHOWN else ""
            raise ValueError(f"{name} {fault}: {', '.join(sorted(keys)[:_SHOWN])}{more}")


def load(name: str, bits: int | None, skip: list[str], options: dict[str, Any]) -> Any:
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", "auto")
    if str(dtype).removeprefix("torch.") not in ("auto", "bfloat16", "float16"):
        raise ValueError(f"dtype must be {torch.bfloat16} or {torch.float16}, got {dtype}")
    for taken in options.keys() & {"config", "quantization_config", "ignore_mismatched_sizes", "output_loading_info"}:
        raise TypeError(f"from_pretrained sets {taken} itself")
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    config, options = transformers.AutoConfig.from_pretrained(name, return_unused_kwargs=True, **hub, **options)
    ours = _take_scheme(config, bits, skip)
    if ours.layout == DENSE:
        options["quantization_config"] = ours
    else:
        config.quantization_config = ours.to_dict()

    model_class = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModelForCausalLM)
    model, report = model_class.from_pretrained(
        name, config=config, dtype=dtype, ignore_mismatched_sizes=True, output_loading_info=True, **hub | options
    )
    _require_all_read(name, model, report)
    return model
