"""`mxfp4mm export`."""

import os
import secrets
from pathlib import Path

from .. import submission
from ..bench.cases import InputError


def require_new_file(file: Path) -> None:
    if os.path.lexists(file):
        raise InputError(f"{file} exists; remove it or name another file")
    if not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
        raise InputError(f"{file.parent} is not a folder that can be written to")


def write_new_file(file: Path, contents: bytes) -> None:
    """Whole, or not at all."""
    partial = file.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        partial.write_bytes(contents)
        require_new_file(file)
        partial.rename(file)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from None
    finally:
        if partial.exists():
            partial.unlink()


def run(name: str) -> int:
    file = Path(name)
    if name.endswith(os.sep) and not file.is_dir():
        require_new_file(file)
        file.mkdir()
    if file.is_dir():
        file /= "submission.py"
    require_new_file(file)
    write_new_file(file, Path(submission.__file__).read_bytes())
    print(f"wrote {file}")
    return 0
