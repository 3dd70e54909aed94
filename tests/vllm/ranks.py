"""Two ranks of vLLM on the CPU, which meet over loopback: python -m tests.vllm.ranks MODULE RANK FOLDER."""

import importlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM, which .ci/run installs")
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_TARGET_DEVICE": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=os.environ | _ENVIRONMENT | environment)


def reports(module, folder):
    """What `module.report(folder)` returns on each rank, with the switch on."""
    switches = {"MXFP4MM_VLLM": "1", "VLLM_CACHE_ROOT": str(folder / "cache")}
    ranks = [python("-m", __name__, module, rank, folder, **switches) for rank in range(2)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


def _main(module, rank, folder):
    from vllm import config, distributed, platforms, plugins

    # These two ask for vLLM's build for CPUs, which its layers and loaders do without.
    mock.patch.object(type(platforms.current_platform), "check_and_update_config").start()
    mock.patch("torch.accelerator.empty_cache").start()
    # vLLM would start a new Python to look at each model's class.
    mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()).start()
    plugins.load_general_plugins()
    with config.set_current_vllm_config(config.VllmConfig()), torch.no_grad():
        distributed.init_distributed_environment(2, rank, f"file://{folder}/rendezvous", rank, "gloo")
        distributed.initialize_model_parallel(2, backend="gloo")
        torch.save(importlib.import_module(f"tests.vllm.{module}").report(folder), folder / f"rank{rank}.pt")


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
