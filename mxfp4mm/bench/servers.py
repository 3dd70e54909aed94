"""vLLM's HTTP servers on this machine, and vLLM's own benchmark against them."""

import contextlib
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_COMMAND = "vllm.entrypoints.cli.main"
_HOST = "127.0.0.1"
_STOP_SECONDS = 15


class ServerFault(Exception):
    """A server ended, or lost requests."""


class Load(NamedTuple):
    concurrency: int
    requests: int
    input_tokens: int
    output_tokens: int


class Measured(NamedTuple):
    tokens_per_second: float  # of output
    first_token_ms: float  # the medians
    per_token_ms: float


class Server(NamedTuple):
    process: subprocess.Popen
    url: str
    log: Path

    def fault(self, what: str) -> ServerFault:
        ending = self.log.read_text(errors="replace").splitlines()[-15:]
        return ServerFault("\n".join([f"{what}; its log ends:", *ending]))

    def get(self, path: str) -> bytes:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.url + path, timeout=5) as reply:
            return reply.read()

    def await_health(self) -> None:
        while self.process.poll() is None:
            with contextlib.suppress(OSError):
                self.get("/health")
                return
            time.sleep(0.2)
        raise self.fault(f"the server ended with status {self.process.returncode}")


def _stop(process: subprocess.Popen) -> None:
    """Its workers go too, so that none keeps the GPU's memory."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@contextlib.contextmanager
def serving(model: str, flags: Sequence[str], environment: Mapping[str, str], log: Path) -> Iterator[Server]:
    """`vllm serve`, on a free port of the loopback address. It may not be ready yet."""
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", _COMMAND, "serve", model, *flags, "--host", _HOST, "--port", str(port)]
    with log.open("w") as file:
        process = subprocess.Popen(
            command, stdout=file, stderr=file, env={**os.environ, **environment}, start_new_session=True
        )
    try:
        yield Server(process, f"http://{_HOST}:{port}", log)
    finally:
        _stop(process)


def prepare_client(log: Path) -> None:
    """For a process that then runs `bench_serve`, and so imports vLLM only once."""
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.environ.update(MXFP4MM_VLLM="0", no_proxy=_HOST)
    importlib.import_module("vllm.benchmarks.serve")


def bench_serve(url: str, flags: Sequence[str], load: Load, result: Path) -> Measured:
    """`vllm bench serve` with random prompts. Each load has its own, so that none is found in the prefix cache."""
    options = {
        "base-url": url,
        "dataset-name": "random",
        "random-input-len": load.input_tokens,
        "random-output-len": load.output_tokens,
        "max-concurrency": load.concurrency,
        "num-prompts": load.requests,
        "seed": load.concurrency + load.requests + load.output_tokens,
        "result-dir": result.parent,
        "result-filename": result.name,
    }
    given = (f"--{name}={value}" for name, value in options.items())
    sys.argv = ["vllm", "bench", "serve", "--ignore-eos", "--save-result", "--disable-tqdm", *given, *flags]
    importlib.import_module(_COMMAND).main()
    found = json.loads(result.read_text())
    if found["completed"] != load.requests:
        raise ServerFault(f"only {found['completed']} of {load.requests} requests were answered")
    return Measured(found["output_throughput"], found["median_ttft_ms"], found["median_tpot_ms"])
