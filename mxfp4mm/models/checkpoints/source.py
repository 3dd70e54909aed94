"""The checkpoint that a model was opened from, and what of it a save carries over."""

import json
import os
import shutil
import warnings
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from torch import Tensor

from . import files, folders, routing, stored
from .declared import Scheme

_FOR_THE_HUB = ("cache_dir", "local_files_only", "revision", "token")


class Source(NamedTuple):
    name: str
    hub: dict[str, Any]  # transformers' options for finding a file
    variant: str | None = None
    key_mapping: dict[str, str] | None = None

    @classmethod
    def of(cls, model: Any) -> "Source | None":
        """None if the model was built from a config, or its files are gone. This downloads nothing."""
        name, noted = str(model.name_or_path or ""), getattr(model, "_mxfp4mm_source", {})
        source = (
            cls(*noted[name]) if name in noted else cls(name, {"revision": getattr(model.config, "_commit_hash", None)})
        )
        try:
            return source if name and files.find(source.name, folders.CONFIG, source._offline) else None
        except OSError:
            return None

    def note_in(self, model: Any) -> None:
        """A relative path would lose its meaning in another working folder, and a token must not be pickled."""
        place = os.path.abspath(self.name) if os.path.isdir(self.name) else self.name
        hub = {key: value for key, value in self.hub.items() if key in ("cache_dir", "revision", "subfolder")}
        model._mxfp4mm_source = {self.name: tuple(self._replace(name=place, hub=hub))}

    @property
    def _offline(self) -> dict[str, Any]:
        return self.hub | {"local_files_only": True}

    def weight_files(self) -> list[Path]:
        try:
            return list(map(Path, files.weight_files(self.name, self._offline, self.variant, None)))
        except OSError:  # Only its config was used.
            return []

    def _fp8_blocks(self) -> list:
        config = json.loads(Path(files.find(self.name, folders.CONFIG, self._offline) or "").read_bytes())
        declared = config.get("quantization_config") or config.get("text_config", {}).get("quantization_config")
        with warnings.catch_warnings():  # Loading gave them.
            warnings.simplefilter("ignore")
            return Scheme(declared or {}).fp8_blocks

    def unused_tensors(self, twin: Any) -> dict[str, Tensor]:
        """Those that the dense `twin` has no place for, such as draft layers or a value head."""
        tensors = files.mapped_tensors(map(str, self.weight_files()))
        if any(
            key.endswith((".codes", ".gate_up_codes")) for key in tensors
        ):  # `save_pretrained` wrote only the model's.
            return {}
        weights, router = stored.paired(tensors, self._fp8_blocks(), False), routing.Router(twin, self.key_mapping)
        routing.gather_experts(twin, weights, router)
        unused = {key: x for key, x in weights.items() if not router.target(key) and not routing.is_redundant(key, x)}
        for key, x in unused.items():
            if not isinstance(x, Tensor) or routing.rounds_activations(key):
                raise ValueError(
                    f"{self.name} holds {key}, which is part of a quantisation that the saved folder cannot keep; "
                    "to drop it and all else of the source, set model.name_or_path = '' first"
                )
        return unused  # type: ignore[return-value]

    def copy_other_files(self, folder: Path, besides: Path) -> None:
        """All but weights and their descriptions; hidden files; other models; and the folder `besides`."""
        if os.path.isdir(self.name):
            root = Path(self.name)
        else:
            options = {key: value for key, value in self.hub.items() if key in _FOR_THE_HUB}
            root = Path(
                huggingface_hub.snapshot_download(self.name, ignore_patterns=list(folders.ANY_WEIGHTS), **options)
            )
        root /= self.hub.get("subfolder") or ""
        for here, children, names in os.walk(root):
            inner = (Path(here, name) for name in children if not name.startswith((".", "__pycache__")))
            children[:] = [
                path.name for path in inner if path.resolve() != besides.resolve() and not _holds_a_model(path)
            ]
            for path in (Path(here, name) for name in names if not name.startswith(".")):
                name = str(path.relative_to(root))
                if path.is_file() and not (
                    _is_weights(name) or folders.is_of_the_model(name) or name == folders.ADAPTER
                ):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, folder / name)


def _is_weights(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in folders.ANY_WEIGHTS)


def _holds_a_model(folder: Path) -> bool:
    """As a trainer's `checkpoint-500` does."""
    return any(_is_weights(name) for name in os.listdir(folder))
