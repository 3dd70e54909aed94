"""From a checkpoint's name to a model in which every weight was read, and every tensor is accounted for."""

import contextlib
import copy
import json
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from ..conversion import marker
from ..conversion.selection import warn_if_mostly_dense
from . import files, folders, limits
from .adapters import open_adapter
from .declared import Scheme
from .plan import Plan
from .quantizer import Mxfp4mmConfig
from .source import Source

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_OURS_TO_SET = {"config", "quantization_config", "ignore_mismatched_sizes", "output_loading_info", "state_dict"}
_SHOWN = 4
Packing = tuple[list[str], bool | None, str | None]  # `skip`, `experts_only` and `weight_format`


def _take_scheme(config: Any, modelopt_file: str | None, bits: int | None) -> Scheme:
    """Remove the checkpoint's own `quantization_config`, which a model for text and images may keep one level down."""
    holders = (config, config.get_text_config())
    found = [vars(holder).pop("quantization_config", None) for holder in holders]
    if modelopt_file:  # Its older exports say nothing in config.json.
        found.append(
            {"quant_method": "modelopt"} | json.loads(Path(modelopt_file).read_bytes()).get("quantization", {})
        )
    return Scheme(next(filter(None, found), {}), bits)


@contextlib.contextmanager
def _blaming(config: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, OSError):
        raise
    except Exception as error:  # A model's code meets a bad value with an error of any type.
        raise ValueError(f"{config} describes no model that can be built: {' '.join(str(error).split())}") from error


def _generation_config(name: str, hub: dict[str, Any]) -> Any:
    """As in transformers, a file that cannot be read leaves the settings to the model's config."""
    try:
        found = files.find(name, "generation_config.json", hub)
        return found and transformers.GenerationConfig.from_pretrained(name, **hub)
    except OSError as error:
        warnings.warn(f"{error} Its settings are not used.", stacklevel=2)
        return None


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
    name: str,
    bits: int | None,
    packing: Packing,
    hub: dict[str, Any],
    options: dict[str, Any],
) -> Any:
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", "auto")
    if str(dtype).removeprefix("torch.") not in ("auto", "bfloat16", "float16"):
        raise ValueError(f"dtype must be {torch.bfloat16} or {torch.float16}, got {dtype}")
    trust = options.pop("trust_remote_code", None)
    choice = options.pop("variant", None), options.pop("use_safetensors", None)
    config, options = open_config(name, hub, options | {"trust_remote_code": trust})
    scheme = _take_scheme(config, files.find(name, "hf_quant_config.json", hub), bits)
    model_class = type(dense_twin(name, config, trust))
    reading = {key: options[key] for key in ("weights_only", "disable_mmap") if key in options}
    weights = files.mapped_tensors(files.weight_files(name, hub, *choice), **reading)
    plan = Plan(weights, scheme, *packing, options.get("key_mapping"))
    if "generation_config" not in options and (generation := _generation_config(name, hub)):
        options["generation_config"] = generation

    model, report = model_class.from_pretrained(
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
    Source(name, hub, choice[0], plan.key_mapping).note_in(model)
    _require_all_read(name, model, report)
    if plan.is_dense:
        warn_if_mostly_dense("from_pretrained", model)
    return model


def open_config(name: str, hub: dict[str, Any], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config, and the `options` that are not its."""
    if not (file := files.find(name, folders.CONFIG, hub)):
        raise OSError(f"{name} holds no {folders.CONFIG}")
    limits.require_sane_config(Path(file))
    limits.require_sizes("from_pretrained", options)
    with _blaming(file):
        return transformers.AutoConfig.from_pretrained(name, return_unused_kwargs=True, **hub, **options)


def dense_twin(name: str, config: Any, trust_remote_code: bool | None) -> Any:
    """The model of `config` on the meta device."""
    with _blaming(f"the config of {name}"), torch.device("meta"):
        if named := getattr(transformers, (config.architectures or [""])[0], None):
            return named(copy.deepcopy(config))
        return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


def load(name: str, bits: int | None, packing: Packing, options: dict[str, Any]) -> Any:
    for taken in options.keys() & _OURS_TO_SET:
        raise TypeError(f"from_pretrained sets {taken} itself")
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}

    def open_base(name: str, hub: dict[str, Any]) -> Any:
        return _base_model(name, bits, packing, hub, options)

    return (
        open_adapter(name, hub, options, open_base) if files.find(name, folders.ADAPTER, hub) else open_base(name, hub)
    )
