"""Between transformers' models and checkpoints. transformers is imported only when that is asked for."""

import importlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...kernels.common.problem import require_activation_bits
from ...kernels.common.scales import require_format
from . import folders, limits


def _needing_transformers(module: str, caller: str) -> Any:
    try:
        return importlib.import_module(f".{module}", __name__)
    except ImportError as error:
        raise ImportError(f"{caller} needs transformers 5.16.1 or newer, and accelerate ({error})") from error


def require_local_config_sane(folder: str | os.PathLike, subfolder: str = "") -> None:
    """This spares a refusal the seconds that importing transformers takes."""
    if (file := Path(folder, subfolder, folders.CONFIG)).is_file():
        limits.require_sane_config(file)


def from_pretrained(
    name_or_folder: str | os.PathLike,
    *,
    activation_bits: int | None = None,
    skip: str | Iterable[str] = (),
    experts_only: bool | None = None,
    weight_format: str | None = None,
    **options: Any,
) -> Any:
    """A transformers model with 4-bit weights, from a quantised checkpoint, a dense one, or peft's adapter for either.

    `activation_bits` overrides the checkpoint's; a dense one gets 16. `skip`, `experts_only` and `weight_format`
    are as in `convert`, for a dense checkpoint. `options` go to transformers' own `from_pretrained`.
    """
    if activation_bits is not None:
        require_activation_bits(activation_bits)
    if weight_format is not None:
        require_format(weight_format, activation_bits or 16)
    patterns = [skip] if isinstance(skip, str) else list(skip)
    require_local_config_sane(name_or_folder, options.get("subfolder", ""))
    loading = _needing_transformers("loading", "from_pretrained")
    return loading.load(os.fspath(name_or_folder), activation_bits, (patterns, experts_only, weight_format), options)


def save(model: Any, folder: str | os.PathLike, *, overwrite: bool = False) -> None:
    """Write a transformers model as a checkpoint that transformers and vLLM open without this package.

    gpt-oss gets its own format, and any other model compressed-tensors'. What the model's source holds
    beside its weights is copied. If `folder` holds files, `overwrite` must be set: only an earlier save is replaced.
    """
    _needing_transformers("saving", "save").save(model, Path(folder), overwrite)
