"""vLLM's settings, loader and blocks, on a rank."""

import contextlib
import importlib
from unittest import mock

import torch
from vllm import config, distributed, platforms, plugins
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model, get_model_loader
from vllm.model_executor.model_loader.reload import lifecycle
from vllm.v1.worker.workspace import init_workspace_manager

from mxfp4mm.serving.vllm import plugin

from .ranks import logged

BACKEND = "moe_backend"


@contextlib.contextmanager
def started(name, rank, ranks, folder):
    """The module of that `name`, whose DATA_PARALLEL says how the ranks split."""
    if platforms.current_platform.is_cpu():
        # These two ask for vLLM's build for CPUs, which its layers and loaders do without.
        mock.patch.object(type(platforms.current_platform), "check_and_update_config").start()
        mock.patch("torch.accelerator.empty_cache").start()
    else:
        init_workspace_manager(torch.device("cuda", 0))
    # vLLM would start a new Python to look at each model's class.
    mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()).start()
    module, settings = importlib.import_module(name), config.VllmConfig()
    plugins.load_general_plugins()
    with config.set_current_vllm_config(settings):
        distributed.init_distributed_environment(ranks, rank, f"file://{folder}/rendezvous", rank, "gloo")
        if is_data_parallel := getattr(module, "DATA_PARALLEL", False):
            settings.parallel_config.data_parallel_size, settings.parallel_config.data_parallel_rank = ranks, rank
        distributed.initialize_model_parallel(1 if is_data_parallel else ranks, backend="gloo")
        plugin.announce()
        yield module


@contextlib.contextmanager
def serving(folder, split="tensor", **options):
    """vLLM's settings, as a user's arguments give them."""
    parallel = {"tensor_parallel_size": 2, "enable_expert_parallel": split == "expert"}
    arguments = EngineArgs(
        str(folder), skip_tokenizer_init=True, max_model_len=64, **{"enforce_eager": True} | parallel | options
    )
    settings = arguments.create_engine_config()
    with config.set_current_vllm_config(settings), set_forward_context(None, settings):
        yield settings


def load():
    with logged(plugin) as lines:
        return get_model(vllm_config=config.get_current_vllm_config()), lines


def update(model, folder):
    settings = config.get_current_vllm_config()
    settings.model_config.model = str(folder)
    lifecycle.start_reload(model)
    model.load_weights(get_model_loader(settings.load_config).get_all_weights(settings.model_config, model))
    lifecycle.finish_reload(model, settings.model_config, torch.device("cpu"))


def feed_forward(block, x):
    return block(x)[:, : x.shape[1]]


def without_own_kernels():
    """vLLM has no MXFP4 kernel on this CPU, so its method for experts that we leave does nothing."""
    from vllm.model_executor.layers.quantization import mxfp4

    select = mock.Mock(return_value=(mxfp4.Mxfp4MoeBackend.NONE, None))
    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch.object(mxfp4, "select_mxfp4_moe_backend", select))
    stack.enter_context(mock.patch.object(mxfp4.GptOssMxfp4MoEMethod, "process_weights_after_loading"))
    return stack
