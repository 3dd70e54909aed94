"""The files of a checkpoint, in a folder or on the hub."""

import pickle
from collections.abc import Iterable
from typing import Any

from safetensors import SafetensorError
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils.hub import cached_file, get_checkpoint_shard_files


def find(name: str, file: str, hub: dict[str, Any]) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)


def weight_files(name: str, hub: dict[str, Any], variant: str | None, use_safetensors: bool | None) -> list[str]:
    """In transformers' order of preference."""
    kinds = [("model", "safetensors")] * (use_safetensors is not False)
    kinds += [("pytorch_model", "bin")] * (use_safetensors is not True)
    infix, tried = f".{variant}" if variant else "", []
    for stem, suffix in kinds:
        whole, index = f"{stem}{infix}.{suffix}", f"{stem}.{suffix}.index{infix}.json"
        if path := find(name, whole, hub):
            return [path]
        if path := find(name, index, hub):
            try:
                return get_checkpoint_shard_files(name, path, **hub)[0]
            except (KeyError, ValueError) as error:
                raise ValueError(f"{path} is not an index of shards: {error!r}") from None
        tried += [whole, index]
    raise OSError(f"{name} has no weights: it holds none of {', '.join(tried)}")


def mapped_tensors(files: Iterable[str], **options: Any) -> dict[str, Tensor]:
    """Nothing is read from the disk until it is used."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            held = load_state_dict(file, **options)
        except (SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise ValueError(f"{file} is cut off or damaged: {error}") from None
        if not isinstance(held, dict):
            raise ValueError(f"{file} holds a {type(held).__name__}, not a state dict")
        for key, value in held.items():
            if not isinstance(value, Tensor):
                raise ValueError(f"{file} holds a {type(value).__name__} under {key!r}, so it is no plain state dict")
        tensors |= held
    return tensors
