"""`mxfp4mm quantize`."""

import shutil
import sys
from pathlib import Path

from ..checkpoints import _needing_transformers, from_pretrained
from ..checkpoints.staging import whole_folder
from ..harness.cases import InputError

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def _copy_tokenizer(name: str, folder: Path) -> None:
    from transformers import AutoTokenizer

    from ..checkpoints.files import find

    if any(find(name, file, {}) for file in ("tokenizer_config.json", "tokenizer.json", "tokenizer.model")):
        AutoTokenizer.from_pretrained(name, trust_remote_code=False).save_pretrained(folder)
    else:
        print(f"{name} has no tokenizer, so none is written", file=sys.stderr)
    for file in _PROCESSOR_FILES:
        if path := find(name, file, {}):
            shutil.copyfile(path, folder / file)


def _size(files: list[str]) -> str:
    return f"{sum(Path(file).stat().st_size for file in files) / 1e6:,.1f} MB"


def _quantize(name: str, folder: Path, overwrite: bool, **options: object) -> None:
    saving, files = (_needing_transformers(module, "quantize") for module in ("saving", "files"))
    if Path(name).resolve() == folder.resolve():
        raise ValueError("the folder is the model's own, whose dense weights would be lost")
    with whole_folder(folder, overwrite) as new:
        model = from_pretrained(name, trust_remote_code=False, **options)  # type: ignore[arg-type]
        export = saving.checked_export(model)
        _copy_tokenizer(name, new)
        saving.write(export, new)
    before, after = (_size(files.weight_files(source, {}, None, None)) for source in (name, str(folder)))
    print(f"wrote {folder}: {before} of weights became {after}")
    if export.config()["quant_method"] == "compressed-tensors":
        print("transformers and vLLM need the package compressed-tensors to open it.")
    print("The weights were rounded to nearest. Calibration loses less: see examples/gptq.py.")


def run(name: str, folder: Path, skip: list[str], bits: int | None, experts_only: bool, overwrite: bool) -> int:
    try:
        _quantize(name, folder, overwrite, skip=skip, activation_bits=bits, experts_only=experts_only)
    except (ImportError, OSError, TypeError, ValueError) as error:
        raise InputError(str(error).replace("ask to overwrite it", "pass --overwrite")) from None
    return 0
