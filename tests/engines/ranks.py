"""Ranks of an engine, which meet over loopback: python -m tests.engines.ranks ENGINE MODULE RANKS FOLDER."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

needs_vllm, needs_sglang = (
    pytest.mark.skipif(not importlib.util.find_spec(name), reason=f"needs {name}, which .ci/run installs")
    for name in ("vllm", "sglang")
)
ENGINES = [pytest.param("vllm", marks=needs_vllm), pytest.param("sglang", marks=needs_sglang)]
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_TARGET_DEVICE": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


def switch_of(engine):
    return f"MXFP4MM_{engine.upper()}"


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=os.environ | ENVIRONMENT | environment)


@contextlib.contextmanager
def logged(plugin):
    """Our lines of the log."""
    lines = []
    with mock.patch.multiple(plugin.logger, info=mock.DEFAULT, warning=mock.DEFAULT) as levels:
        for level, method in levels.items():
            method.side_effect = lambda text, *parts, level=level: lines.append(f"{level.upper()} {text % parts}")
        yield lines


def reports(module, folder, ranks=2, device="cpu", engine="vllm"):
    """What `report(folder)` of a `module` of the tests returns on each rank, with the switch on."""
    assert importlib.metadata.entry_points(name="mxfp4mm"), "An engine finds our plug-in only after `pip install`."
    switches = {switch_of(engine): "force", "VLLM_CACHE_ROOT": str(folder / "cache")}
    if device == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        switches |= {switch_of(engine): "1", "VLLM_TARGET_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": visible}
    process = python("-m", __name__, engine, module, ranks, folder, **switches)
    try:
        assert process.wait(600) == 0
    finally:
        process.kill()
    return [torch.load(folder / f"rank{rank}.pt", "cpu") for rank in range(ranks)]


def _report(rank, engine, name, ranks, folder):
    with engine.started(f"tests.{name}", rank, ranks, folder) as module:
        torch.save(torch.no_grad()(module.report)(folder), folder / f"rank{rank}.pt")


if __name__ == "__main__":
    torch.set_num_threads(1)
    ranks = int(sys.argv[3])
    arguments = importlib.import_module(f"tests.engines.in_{sys.argv[1]}"), sys.argv[2], ranks, Path(sys.argv[4])
    if ranks == 1:  # It may have a GPU, which a fork could not use.
        _report(0, *arguments)
    else:  # Forks share the engine's slow import, and one that fails ends the others.
        torch.multiprocessing.start_processes(_report, arguments, ranks, start_method="fork")
