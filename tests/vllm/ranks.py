"""Ranks of vLLM, which meet over loopback: python -m tests.vllm.ranks MODULE RANK RANKS FOLDER."""

import importlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from mxfp4mm.serving.vllm import plugin

needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM, which .ci/run installs")
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_TARGET_DEVICE": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=os.environ | ENVIRONMENT | environment)


def reports(module, folder, ranks=2, device="cpu"):
    """What `module.report(folder)` returns on each rank, with the switch on. Its DATA_PARALLEL says how they split."""
    switches = {"MXFP4MM_VLLM": "force", "VLLM_CACHE_ROOT": str(folder / "cache")}
    if device == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        switches |= {"MXFP4MM_VLLM": "1", "VLLM_TARGET_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": visible}
    processes = [python("-m", __name__, module, rank, ranks, folder, **switches) for rank in range(ranks)]
    try:
        assert [process.wait(600) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"rank{rank}.pt", "cpu") for rank in range(ranks)]


def _main(name, rank, ranks, folder):
    from vllm import config, distributed, platforms, plugins
    from vllm.v1.worker.workspace import init_workspace_manager

    if platforms.current_platform.is_cpu():
        # These two ask for vLLM's build for CPUs, which its layers and loaders do without.
        mock.patch.object(type(platforms.current_platform), "check_and_update_config").start()
        mock.patch("torch.accelerator.empty_cache").start()
    else:
        init_workspace_manager(torch.device("cuda", 0))
    # vLLM would start a new Python to look at each model's class.
    mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()).start()
    module, settings = importlib.import_module(f"tests.vllm.{name}"), config.VllmConfig()
    plugins.load_general_plugins()
    with config.set_current_vllm_config(settings), torch.no_grad():
        distributed.init_distributed_environment(ranks, rank, f"file://{folder}/rendezvous", rank, "gloo")
        if is_data_parallel := getattr(module, "DATA_PARALLEL", False):
            settings.parallel_config.data_parallel_size, settings.parallel_config.data_parallel_rank = ranks, rank
        distributed.initialize_model_parallel(1 if is_data_parallel else ranks, backend="gloo")
        plugin.announce()
        torch.save(module.report(folder), folder / f"rank{rank}.pt")


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
