"""Replacing a save's files in place. At every moment the folder opens as the old save or the new one, or not at all."""

import contextlib
import fcntl
import filecmp
import os
import shutil
import signal
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from . import folders

_STAGE = ".mxfp4mm-partial"  # inside the folder, so that it is on the same mount
_UNFINISHED = "A save into this folder was cut off. Save again.\n"  # No reader takes this for a config.


class _Stopped(BaseException):
    """A signal that would have ended the process without cleaning up."""


def require_replaceable(folder: Path, overwrite: bool, source_weights: Collection[Path] = ()) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, not a folder")
    there = (path for name in folders.files_that_readers_open(folder) if (path := folder / name).exists())
    if any(path.samefile(weights) for path in there for weights in source_weights):
        raise ValueError(f"{folder} holds the model's own source, whose weights would be lost; name another folder")
    if not overwrite and any(path.name != _STAGE for path in folder.iterdir()):
        raise FileExistsError(f"{folder} holds files; name another folder, or ask to overwrite it")
    if (folder / folders.ADAPTER).exists():
        raise FileExistsError(f"{folder} holds an adapter, which readers would apply to the new model; name another")


@contextlib.contextmanager
def _signals_to(handler: Callable[[int], None], *numbers: int) -> Iterator[None]:
    """Each signal that comes is raised again afterwards. Only the main thread can handle any."""
    came: list[int] = []

    def note(number: int, _: Any) -> None:
        came.append(number)
        handler(number)

    can_handle = threading.current_thread() is threading.main_thread()
    before = {
        number: signal.signal(number, note) for number in numbers if can_handle and signal.getsignal(number) is not None
    }
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
        for number in came:
            signal.raise_signal(number)


def _stop(number: int) -> None:
    raise _Stopped(number)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _put(file: Path, place: Path) -> None:
    if place.is_file():
        shutil.copymode(place, file)
    place.parent.mkdir(parents=True, exist_ok=True)
    file.replace(place)


def _commit(stage: Path, folder: Path, keep_tokenizer: bool) -> None:
    """The config is spoilt first and written last, so that nothing opens in between."""
    names = sorted(str(path.relative_to(stage)) for path in stage.rglob("*") if path.is_file())
    stale = set(folders.files_that_readers_open(folder)) - set(names)
    if keep_tokenizer:
        names, stale = ([name for name in some if not folders.is_of_the_tokenizer(name)] for some in (names, stale))  # type: ignore[assignment]
    taken = [name for name in names if os.path.lexists(folder / name) and not folders.is_replaceable(name)]
    differing = [name for name in taken if not filecmp.cmp(stage / name, folder / name, shallow=False)]
    if differing:
        warnings.warn(f"{folder} keeps its own {', '.join(differing)}, not the source's", stacklevel=2)
    (tombstone := stage / _STAGE).write_text(_UNFINISHED)
    for name in (*names, _STAGE):
        _sync(stage / name)
    with _signals_to(lambda _: None, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        _put(tombstone, folder / folders.CONFIG)
        _sync(folder)
        for name in stale:
            (folder / name).unlink()
        for name in set(names) - {folders.CONFIG, *taken}:
            _put(stage / name, folder / name)
        _sync(folder)
        _put(stage / folders.CONFIG, folder / folders.CONFIG)
        _sync(folder)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"another save into {folder} is under way") from None
        except OSError:  # Some network file systems have no locks.
            pass
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(folder: Path, overwrite: bool, keep_tokenizer: bool) -> Iterator[Path]:
    """An empty folder, whose files replace the save in `folder` once the block has ended well."""
    folder = folder.resolve()
    made, stage = [path for path in (folder, *folder.parents) if not path.exists()], folder / _STAGE
    deadly = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    folder.mkdir(parents=True, exist_ok=True)
    with _signals_to(_stop, *deadly), _locked(folder):
        try:
            require_replaceable(folder, overwrite)
            shutil.rmtree(stage, ignore_errors=True)  # of a save that was killed
            stage.mkdir()
            yield stage
            _commit(stage, folder, keep_tokenizer)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
            with contextlib.suppress(OSError):  # Only what is still empty goes.
                for path in made:
                    path.rmdir()
