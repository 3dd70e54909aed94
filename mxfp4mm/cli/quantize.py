"""`mxfp4mm quantize`."""

import sys
import warnings
from pathlib import Path
from typing import Any

from .. import convert
from ..bench.cases import InputError
from ..models.checkpoints import _needing_transformers, folders, from_pretrained, require_local_config_sane, staging


def _size(files: list[str]) -> str:
    return f"{sum(Path(file).stat().st_size for file in files) / 1e6:,.1f} MB"


def _quantize(name: str, folder: Path, overwrite: bool, **options: Any) -> None:
    require_local_config_sane(name)
    loading, saving, files = (_needing_transformers(module, "quantize") for module in ("loading", "saving", "files"))
    config, _ = loading.open_config(name, {}, {"trust_remote_code": False})
    if any(getattr(holder, "quantization_config", None) for holder in (config, config.get_text_config())) or files.find(
        name, "hf_quant_config.json", {}
    ):
        raise ValueError(f"{name} is quantised already; give the dense model")
    with warnings.catch_warnings():  # A rehearsal without weights finds most refusals at once.
        warnings.simplefilter("ignore")
        saving.checked_export(convert(loading.dense_twin(name, config, False), **options))
    weights = files.weight_files(name, {}, None, None)
    staging.require_replaceable(folder, overwrite, list(map(Path, weights)))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* does not use: ")  # They are saved all the same.
        model = from_pretrained(name, trust_remote_code=False, **options)
    saving.save(model, folder, overwrite, may_keep_tokenizer=False)
    if not any(map(folders.is_of_the_tokenizer, folders.files_that_readers_open(folder))):
        print(f"{name} has no tokenizer, so none is written", file=sys.stderr)
    after = _size(files.weight_files(str(folder), {}, None, None))
    print(f"wrote {folder}: {_size(weights)} of weights became {after}")
    if config.model_type != "gpt_oss":
        print("transformers and vLLM need the package compressed-tensors to open it.")
    print("The weights were rounded to nearest. Calibration loses less: see examples/gptq.py.")


def run(name: str, folder: Path, overwrite: bool, **options: Any) -> int:
    """`options` are `convert`'s."""
    try:
        _quantize(name, folder, overwrite, **options)
    except Exception as error:  # transformers meets a damaged checkpoint with errors of any type.
        is_worded = isinstance(error, ImportError | OSError | TypeError | ValueError)
        message = " ".join((str(error) if is_worded else f"{name} cannot be read: {error!r}").split())
        raise InputError(message.replace("ask to overwrite it", "pass --overwrite")) from None
    return 0
