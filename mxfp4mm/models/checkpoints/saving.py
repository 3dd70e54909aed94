"""From a model to a folder in a standard format."""

import copy
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from tqdm.auto import tqdm

from ..conversion.marker import modes_in
from . import folders, staging
from .exports import Export, export_of
from .source import Source

_SMALLEST_SHARD, _LARGEST_SHARD = 32 << 20, 5 << 30


def checked_export(model: Any) -> Export:
    if any(hasattr(module, "base_layer") for module in getattr(model, "modules", tuple)()):
        raise ValueError("model holds an adapter: its save_pretrained saves that, and mxfp4mm.widen lets it be merged")
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}; save its state_dict")
    if not modes_in(model):
        raise ValueError("model holds no MXFP4 or NVFP4 layer; see mxfp4mm.convert")
    return export_of(model)


def _shards(tensors: Iterable[tuple[str, Tensor]], size: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    held = 0
    for key, tensor in tensors:
        if shard and held + tensor.nbytes > size:
            yield shard
            shard.clear()
            held = 0
        shard[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)  # Tied ones must not share.
        held += tensor.nbytes
    yield shard


def _write_weights(export: Export, folder: Path, with_index: bool) -> None:
    # A shard is held beside the model, so it is no larger than the model's largest tensor.
    sizes = [tensor.nbytes for tensor in (*export.model.state_dict().values(), *export.unused.values())]
    size = min(max(*sizes, _SMALLEST_SHARD), _LARGEST_SHARD)
    keys, total = [], 0
    quiet = not transformers.utils.logging.is_progress_bar_enabled()
    with tqdm(desc="Writing weights", total=sum(sizes), unit="B", unit_scale=True, disable=quiet) as progress:
        for index, shard in enumerate(_shards(export.tensors(), size)):
            try:
                save_file(shard, folder / str(index), {"format": "pt"})
            except SafetensorError as error:
                raise OSError(f"cannot write the weights: {error}") from None
            (folder / str(index)).chmod(folder.stat().st_mode & 0o666)  # safetensors keeps its files private.
            keys.append(list(shard))
            total += sum(tensor.nbytes for tensor in shard.values())
            progress.update(total - progress.n)
        progress.total = total  # Tied weights and padding are not written.
    weight_map: dict[str, str] = {}
    for index, some in enumerate(keys):
        name = f"model-{index + 1:05}-of-{len(keys):05}.safetensors" if keys[1:] else folders.WEIGHTS
        (folder / str(index)).rename(folder / name)
        weight_map |= dict.fromkeys(some, name)
    if keys[1:] or with_index:
        contents = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / folders.INDEX).write_text(json.dumps(contents, indent=2))


def _write_configs(export: Export, folder: Path) -> None:
    model = export.model
    config = copy.deepcopy(model.config)
    for holder in (config, config.get_text_config()):
        vars(holder).pop("quantization_config", None)
        if export.unties:
            holder.tie_word_embeddings = False
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.quantization_config = export.config()
    config.save_pretrained(folder)
    if model.can_generate():  # Its own `save_pretrained` refuses settings that many published models have.
        model.generation_config.to_json_file(folder / "generation_config.json")
    if model._auto_class:
        transformers.dynamic_module_utils.custom_object_save(model, folder)


def save(model: Any, folder: Path, overwrite: bool, may_keep_tokenizer: bool = True) -> None:
    export, source = checked_export(model), Source.of(model)
    for key, tensor in model.state_dict().items():
        if tensor.is_meta:
            raise ValueError(f"{key} is on the meta device, so it has no values to save")
    staging.require_replaceable(folder, overwrite, source.weight_files() if source else ())
    export.unused = source.unused_tensors(export.twin) if source else {}
    # Without a model beside it, a tokenizer is no leftover: it was put there for this save.
    keep_tokenizer = (
        may_keep_tokenizer and (folder / "tokenizer_config.json").exists() and not (folder / folders.CONFIG).exists()
    )
    # Without an index, vLLM would read these too.
    has_other_weights = any(not folders.is_of_the_model(path.name) for path in folder.glob("*.safetensors"))
    with staging.replacing(folder, overwrite, keep_tokenizer) as new:
        if source:
            source.copy_other_files(new, besides=folder)
        _write_weights(export, new, with_index=has_other_weights)
        _write_configs(export, new)
