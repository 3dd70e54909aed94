"""From a model to a folder in a standard format."""

import copy
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from tqdm.auto import tqdm

from ..conversion.marker import modes_in
from ..linear import Linear
from .exports import Export, export_of
from .staging import whole_folder

_SMALLEST_SHARD, _LARGEST_SHARD = 32 << 20, 5 << 30


def checked_export(model: Any) -> Export:
    if any(hasattr(module, "base_layer") for module in getattr(model, "modules", tuple)()):
        raise ValueError("model holds an adapter: its save_pretrained saves that, and mxfp4mm.widen lets it be merged")
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}; save its state_dict")
    if not modes_in(model):
        raise ValueError("model holds no MXFP4 layer; see mxfp4mm.convert")
    for key, tensor in model.state_dict().items():
        if tensor.is_meta:
            raise ValueError(f"{key} is on the meta device, so it has no values to save")
    return export_of(model)


def _shards(tensors: Iterable[tuple[str, Tensor]], size: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    held = 0
    for key, tensor in tensors:
        if shard and held + tensor.nbytes > size:
            yield shard
            shard.clear()
            held = 0
        shard[key] = tensor.contiguous().cpu()
        held += tensor.nbytes
    yield shard


def _write_weights(export: Export, folder: Path) -> None:
    # A shard is held beside the model, so it is no larger than the model's largest tensor.
    sizes = [tensor.nbytes for tensor in export.model.state_dict().values()]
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
    if len(keys) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for index, some in enumerate(keys):
        file = (folder / str(index)).rename(folder / f"model-{index + 1:05}-of-{len(keys):05}.safetensors")
        weight_map |= dict.fromkeys(some, file.name)
    contents = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(contents, indent=2))


def write(export: Export, folder: Path) -> None:
    model = export.model
    _write_weights(export, folder)
    config = copy.deepcopy(model.config)
    for holder in (config, config.get_text_config()):
        vars(holder).pop("quantization_config", None)
        if isinstance(model.get_output_embeddings(), Linear):
            holder.tie_word_embeddings = False
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.quantization_config = export.config()
    config.save_pretrained(folder)
    if model.can_generate():  # Its own `save_pretrained` refuses settings that many published models have.
        model.generation_config.to_json_file(folder / "generation_config.json")
    if model._auto_class:
        transformers.dynamic_module_utils.custom_object_save(model, folder)


def save(model: Any, folder: str | os.PathLike, overwrite: bool) -> None:
    export = checked_export(model)
    with whole_folder(folder, overwrite) as new:
        write(export, new)
