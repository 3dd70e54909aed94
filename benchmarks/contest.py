"""An engine on several back ends, each in its own process. They start side by side, and are timed one at a time."""

import collections
import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch

from mxfp4mm.bench import cases, machine, servers
from mxfp4mm.serving.settings import bits_variable


def _switches(switch: str, bits: str = "") -> dict[str, str]:
    names = [engine.switch for engine in servers.ENGINES.values()]
    return dict.fromkeys(names, switch) | dict.fromkeys(map(bits_variable, names), bits)


# The engine's name for each back end, and its switches.
CONTENDERS: dict[str, tuple[str, dict[str, str]]] = {
    "mxfp4mm": ("auto", _switches("1")),
    "mxfp4mm-16": ("auto", _switches("1", "16")),
    "mxfp4mm-8": ("auto", _switches("1", "8")),
    "default": ("auto", {}),
    "triton": ("triton", {}),
    "marlin": ("marlin", {}),
    "humming": ("humming", {}),
    "humming-8": ("humming", {"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "float8e4m3"}'}),
    "flashinfer": ("flashinfer", {}),
    "flashinfer-8": ("flashinfer-8", {}),
}
_FOR_ALL = _switches("0") | {"VLLM_NO_USAGE_STATS": "1"}

Entry = Callable[[str], Iterator[Any]]  # Given the back end, it yields None when ready and after a turn, then results.


def require_gpu() -> None:
    try:
        machine.require_gpu(os.path.basename(sys.argv[0]))
    except cases.InputError as error:
        sys.exit(str(error))


def _compete(contender: str, entry: Entry, folder: str, pipe: Connection) -> None:
    os.setpgrp()
    backend, switches = CONTENDERS[contender]
    os.environ.update(_FOR_ALL | switches | {"VLLM_CACHE_ROOT": folder, "TRITON_CACHE_DIR": folder})
    os.dup2(2, 1)  # Engines log to stdout.
    try:
        with torch.no_grad():
            for result in entry(backend):
                pipe.send(result)
                pipe.recv()
    except Exception:
        print(f"{contender} failed: {traceback.format_exc()}", file=sys.stderr, flush=True)
    os._exit(1)  # An engine's own shutdown may hang.


def _kill(process: Any) -> None:
    """With the processes that its engine has started."""
    process.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def run(entries: Sequence[tuple[str, Entry]]) -> list[Any]:
    """Each entry's results, or None if it failed. All compile from empty caches."""
    context, pipes = multiprocessing.get_context("spawn"), []
    with contextlib.ExitStack() as stack:
        for contender, entry in entries:
            ours, theirs = context.Pipe()
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            process = context.Process(target=_compete, args=(contender, entry, folder, theirs))
            process.start()
            stack.callback(_kill, process)
            theirs.close()
            pipes.append(ours)
        for pipe in pipes:
            with contextlib.suppress(EOFError):
                pipe.recv()
        results, queue = dict.fromkeys(pipes), collections.deque(pipes)
        while queue:
            pipe = queue.popleft()
            try:
                pipe.send("your turn")
                results[pipe] = pipe.recv()
            except (EOFError, OSError):
                continue
            if results[pipe] is None:
                queue.append(pipe)
    return list(results.values())
