"""Run a command in a process of its own.

Triton reads its interpreter switch on import, a submission may crash, and what it prints must stay out of the JSON.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe

# `-c` puts the current folder on the path, so that is undone before anything is imported.
_START = "import sys; sys.path[:] = sys.argv[2:]; from mxfp4mm.cli.child import serve; serve(int(sys.argv[1]))"


class Crash(Exception):
    """The process ended before its command did."""


def run(command: Callable[[], int], interpret: bool) -> int:
    """The status that `command`, which must pickle, returns there."""
    ours, theirs = Pipe()
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    arguments = [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path]
    with subprocess.Popen(arguments, env=environment, pass_fds=[theirs.fileno()]) as process, ours:
        theirs.close()
        try:
            ours.send(command)
            status: int = ours.recv()
        except (EOFError, ConnectionError):
            code = process.wait()
            ending = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise Crash(f"the process that ran the kernels ended early: {ending}") from None
        process.wait()
        return status


def _end_with_parent(parent: Connection) -> None:
    parent.poll(None)  # It sends nothing more, so this returns when it is gone.
    os._exit(1)


def serve(descriptor: int) -> None:
    """The child's side of `run`."""
    os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets it too, and then takes us along.
    parent = Connection(descriptor)
    command = parent.recv()
    threading.Thread(target=_end_with_parent, args=(parent,), daemon=True).start()
    # Only `sys.stdout` leads to the real output now: native code and other programs print to standard error.
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    status = command()
    sys.stdout = sys.stderr
    parent.send(status)
