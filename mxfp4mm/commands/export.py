"""`mxfp4mm export`."""

import os
from pathlib import Path

from .. import submission
from ..harness.cases import InputError


def require_new_file(file: Path) -> None:
    if os.path.lexists(file):
        raise InputError(f"{file} exists; remove it or name another file")
    if not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
        raise InputError(f"{file.parent} is not a folder that can be written to")


def run(name: str) -> int:
    file = Path(name)
    if name.endswith(os.sep) and not file.is_dir():
        require_new_file(file)
        file.mkdir()
    if file.is_dir():
        file /= "submission.py"
    require_new_file(file)
    file.write_bytes(Path(submission.__file__).read_bytes())
    print(f"wrote {file}")
    return 0
