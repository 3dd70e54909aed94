"""An engine's HTTP servers on this machine, and its own benchmark against them."""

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
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..serving.sglang import plugin as sglang
from ..serving.vllm import plugin as vllm

OURS, DEFAULT = "mxfp4mm", "default"
_HOST = "127.0.0.1"
_STOP_SECONDS = 15


class Engine(NamedTuple):
    name: str
    switch: str
    backend_flag: str
    server: str  # a module, and the arguments that come before the model
    client: str  # a module, its main function, and its arguments


VLLM = Engine(
    "vLLM",
    vllm.SWITCH,
    "--moe-backend",
    "vllm.entrypoints.cli.main serve",
    "vllm.entrypoints.cli.main main bench serve --dataset-name=random --ignore-eos --save-result --result-filename",
)
SGLANG = Engine(
    "SGLang",
    sglang.SWITCH,
    "--moe-runner-backend",
    "sglang.launch_server --model-path",
    "sglang.benchmark.server_traffic cli_main --backend=sglang-oai --dataset-name=random-ids --random-range-ratio=1 "
    "--output-file",
)
ENGINES = {"vllm": VLLM, "sglang": SGLANG}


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


def lines_of(log: Path) -> list[str]:
    """A server may be halfway through a character."""
    return log.read_text(errors="replace").splitlines()


class Server(NamedTuple):
    process: subprocess.Popen
    url: str
    log: Path

    def fault(self, what: str, *other_logs: Path) -> ServerFault:
        def ending(log: Path) -> str:
            return "\n".join(lines_of(log)[-15:])

        others = (f"\n{log.name} ends:\n{ending(log)}" for log in other_logs if log.exists())
        return ServerFault(f"{what}; its log ends:\n{ending(self.log)}{''.join(others)}")

    def ask(self, path: str, body: object = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as reply:
            return reply.read()

    def await_health(self) -> None:
        while self.process.poll() is None:
            with contextlib.suppress(OSError):
                self.ask("/health")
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
def serving(engine: Engine, contender: str, model: str, flags: Sequence[str], folder: Path) -> Iterator[Server]:
    """A server on a free loopback port, with OURS, the DEFAULT or a named back end. It may not be ready yet."""
    flags = flags if contender in (OURS, DEFAULT) else [*flags, engine.backend_flag, contender]
    environment, log = os.environ | {engine.switch: str(int(contender == OURS))}, folder / f"{contender}.log"
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", *engine.server.split(), model, *flags, "--host", _HOST, "--port", str(port)]
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment, start_new_session=True)
    try:
        yield Server(process, f"http://{_HOST}:{port}", log)
    finally:
        _stop(process)


def prepare_client(engine: Engine, log: Path) -> None:
    """For a process that then runs `bench_serve`, and so imports the engine only once."""
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.environ.update({engine.switch: "0", "no_proxy": _HOST})
    importlib.import_module("vllm.benchmarks.serve" if engine.name == "vLLM" else engine.client.split()[0])


def bench_serve(engine: Engine, url: str, flags: Sequence[str], load: Load, result: Path) -> Measured:
    """With random prompts. Each load has its own, so that none is found in the prefix cache."""
    options = {
        "base-url": url,
        "random-input-len": load.input_tokens,
        "random-output-len": load.output_tokens,
        "max-concurrency": load.concurrency,
        "num-prompts": load.requests,
        "seed": load.concurrency + load.requests + load.output_tokens,
    }
    given = (f"--{name}={value}" for name, value in options.items())
    module, main, *arguments = engine.client.split()
    sys.argv = [module, *arguments, str(result), "--disable-tqdm", *given, *flags]
    result.unlink(missing_ok=True)  # SGLang's appends.
    getattr(importlib.import_module(module), main)()
    found = json.loads(result.read_text())
    if found["completed"] != load.requests:
        raise ServerFault(f"only {found['completed']} of {load.requests} requests were answered")
    return Measured(found["output_throughput"], found["median_ttft_ms"], found["median_tpot_ms"])
