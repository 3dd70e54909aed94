"""From a checkpoint's name to a model in which every weight was read, and every tensor is accounted for."""

import re
import warnings
from collections.abc import Collection
from typing import Any

import torch
import transformers

from ..conversion import marker
from ..conversion.replace import warn_if_mostly_dense
from . import files
from .declared import Scheme
from .plan import Plan
from .quantizer import Mxfp4mmConfig

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_OURS_TO_SET = {"config", "quantization_config", "ignore_mismatched_sizes", "output_loading_info", "state_dict"}
_SHOWN = 4


def _take_scheme(config: Any, bits: int | None) -> Scheme:
    """Remove the checkpoint's own `quantization_config`, which a model for text and images may keep one level down."""
    holders = (config, config.get_text_config())
    found = [vars(holder).pop("quantization_config", None) for holder in holders]
    return Scheme(next(filter(None, found), {}), bits)


def _model_class(config: Any, trust_remote_code: bool | None) -> Any:
    if named := getattr(transformers, (config.architectures or [""])[0], None):
        return named
    with torch.device("meta"):
        return type(transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code))


def _listed(keys: Collection[str]) -> str:
    return ", ".join(sorted(keys)[:_SHOWN]) + (f", and {len(keys) - _SHOWN} more" if len(keys) > _SHOWN else "")


def _require_all_read(name: str, model: Any, report: dict[str, Any]) -> None:
    """transformers only logs these, and leaves the weights random."""
    layers, modules = tuple(f"{layer}." for layer in marker.modes_in(model)), dict(model.named_modules())

    def changes_a_weight(key: str) -> bool:
        owner, _dot, last = key.rpartition(".")
        owner = re.sub(r"(?<=experts)\.\d+\.\w+$", "", owner)
        return key.startswith(layers) or (owner in modules and bool(re.search("scale|zero|g_idx", last)))

    faults = {
        "has tensors of the wrong shape": [
            f"{key} is {list(found)}, not {list(wanted)}" for key, found, wanted in report["mismatched_keys"]
        ],
        "lacks tensors": report["missing_keys"],
        "has tensors that we do not apply": list(filter(changes_a_weight, report["unexpected_keys"])),
    }
    for fault, keys in faults.items():
        if keys:
            raise ValueError(f"{name} {fault}: {_listed(keys)}")
    if unused := report["unexpected_keys"]:
        warnings.warn(f"{name} has tensors that {type(model).__name__} does not use: {_listed(unused)}", stacklevel=2)


def _base_model(
    name: str, bits: int | None, skip: list[str], experts_only: bool, hub: dict[str, Any], options: dict[str, Any]
) -> Any:
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", "auto")
    if str(dtype).removeprefix("torch.") not in ("auto", "bfloat16", "float16"):
        raise ValueError(f"dtype must be {torch.bfloat16} or {torch.float16}, got {dtype}")
    trust = options.pop("trust_remote_code", None)
    choice = options.pop("variant", None), options.pop("use_safetensors", None)
    config, options = transformers.AutoConfig.from_pretrained(
        name, return_unused_kwargs=True, trust_remote_code=trust, **hub, **options
    )
    scheme = _take_scheme(config, bits)
    reading = {key: options[key] for key in ("weights_only", "disable_mmap") if key in options}
    weights = files.mapped_tensors(files.weight_files(name, hub, *choice), **reading)
    plan = Plan(weights, scheme, skip, experts_only, options.get("key_mapping"))
    if "generation_config" not in options and files.find(name, "generation_config.json", hub):
        options["generation_config"] = transformers.GenerationConfig.from_pretrained(name, **hub)

    model, report = _model_class(config, trust).from_pretrained(
        None,
        config=config,
        state_dict=weights,
        quantization_config=Mxfp4mmConfig(plan),
        dtype=dtype,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **{key: value for key, value in options.items() if key not in (*_HUB_OPTIONS, "name_or_path")},
    )
    weights.clear()  # which lets go of the mapped files
    model.name_or_path = model.config.name_or_path = name
    _require_all_read(name, model, report)
    if plan.is_dense and not (experts_only or scheme.holds_only_experts):
        head = [key for key, module in model.named_modules() if module is model.get_output_embeddings()]
        warn_if_mostly_dense("from_pretrained", model, skip + head)
    return model


def load(name: str, bits: int | None, skip: list[str], experts_only: bool, options: dict[str, Any]) -> Any:
    for taken in options.keys() & _OURS_TO_SET:
        raise TypeError(f"from_pretrained sets {taken} itself")
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    if not files.find(name, "adapter_config.json", hub):
        return _base_model(name, bits, skip, experts_only, hub, options)
    try:
        import peft
    except ImportError:
        raise ImportError(f"{name} holds an adapter, which needs peft: pip install peft") from None
    adapter = {key: options.pop(key) for key in ("adapter_name", "is_trainable") if key in options}
    base, base_hub = name, hub
    if not files.find(name, "config.json", hub):
        config = peft.PeftConfig.from_pretrained(name, **hub)
        base, base_hub = config.base_model_name_or_path, hub | {"revision": config.revision, "subfolder": ""}
        if not base:
            raise ValueError(f"{name} holds an adapter that does not name its base model")
    model = _base_model(base, bits, skip, experts_only, base_hub, options)
    return peft.PeftModel.from_pretrained(model, name, **adapter, **hub)
