"""Writing a folder whole or not at all."""

import contextlib
import ctypes
import os
import secrets
import shutil
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

# Left beside a new save, one of these could be read in its place.
_OLD_SAVE = ("model*.safetensors", "pytorch_model*.bin", "*.index.json", "generation_config.json")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def require_replaceable(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, not a folder")
    if folder.exists() and not overwrite and any(folder.iterdir()):
        raise FileExistsError(f"{folder} holds files; name another folder, or ask to overwrite it")
    if os.path.ismount(folder) or Path.cwd().is_relative_to(folder):
        raise OSError(f"{folder} is a mount point or holds the working folder, and cannot be replaced; name a new one")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _keep_other_files(old: Path, new: Path) -> None:
    def replaced(folder: str, names: list[str]) -> list[str]:
        stale = (name for name in names if any(fnmatchcase(name, pattern) for pattern in _OLD_SAVE))
        return [*stale, *os.listdir(new)] if Path(folder) == old else []

    shutil.copytree(old, new, symlinks=True, ignore=replaced, dirs_exist_ok=True)


def _exchange(new: Path, old: Path) -> None:
    """In one step, which Python has no call for. Network file systems cannot: there `old` is aside for a moment."""
    if ctypes.CDLL(None).renameat2(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE):
        aside = old.rename(new.with_suffix(".old"))
        try:
            new.rename(old)
        except BaseException:
            aside.rename(old)
            raise
        aside.rename(new)


@contextlib.contextmanager
def whole_folder(name: str | os.PathLike, overwrite: bool) -> Iterator[Path]:
    """An empty folder beside `name`, which takes its place once the block has ended well."""
    folder = Path(name).resolve()
    require_replaceable(folder, overwrite)
    new = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.partial")
    new.mkdir(parents=True)
    try:
        yield new
        for file in (*new.iterdir(), new):
            _sync(file)
        if overwrite and folder.exists():
            _keep_other_files(folder, new)
            _exchange(new, folder)
        else:
            new.rename(folder)  # which fails if files have appeared there since
        _sync(folder.parent)
    finally:
        shutil.rmtree(new, ignore_errors=True)
