"""SGLang's settings, loader and blocks, on a rank."""

import contextlib
import importlib
from unittest import mock

import torch
from safetensors.torch import load_file

from mxfp4mm.serving.sglang import plugin

from .ranks import logged

BACKEND, DEVICE = "moe_runner_backend", "cuda" if torch.cuda.is_available() else "cpu"
_place = {}


@contextlib.contextmanager
def started(name, rank, ranks, folder):
    from sglang.srt.plugins import load_plugins

    load_plugins()
    if DEVICE == "cpu":
        torch.compiler.set_stance("force_eager")  # SGLang would compile its top-k to C++.
        mock.patch("sglang.srt.layers.rotary_embedding.get_rope").start()  # It needs a kernel that this CPU lacks.
        mock.patch("sglang.srt.layers.moe.token_dispatcher.standard.get_device", return_value="cpu").start()
    _place.update(rank=rank, ranks=ranks, meeting=f"file://{folder}/rendezvous")
    yield importlib.import_module(name)


@contextlib.contextmanager
def serving(folder, split="tensor", default_backend="marlin", **flags):
    """SGLang's settings as a user's flags give them on Hopper, with its groups of ranks."""
    from sglang.srt import runtime_context
    from sglang.srt.arg_groups.overrides import declare_resolution
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.dp_attention import initialize_dp_attention
    from sglang.srt.layers.moe import initialize_moe_config
    from sglang.srt.server_args import ServerArgs

    rank, ranks, meeting = _place.values()
    parallel = {"tp_size": ranks, "ep_size": ranks if split == "expert" else 1}
    arguments = ServerArgs(model_path=str(folder), device=DEVICE, skip_tokenizer_init=True, **parallel | flags)
    arguments.resolve_once()
    declare_resolution(arguments, "as on Hopper", moe_runner_backend=default_backend)
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=rank, gpu_id=rank))
    parallel_state.init_distributed_environment(ranks, rank, meeting, rank, "gloo")
    parallel_state.initialize_model_parallel("gloo")
    initialize_dp_attention(server_args=arguments)
    initialize_moe_config()
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()


def load():
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.model_loader import get_model
    from sglang.srt.runtime_context import get_server_args, process_model_config

    how = {"load_config": LoadConfig(get_server_args().load_format), "device_config": DeviceConfig(DEVICE)}
    with logged(plugin) as lines:
        model = get_model(model_config=process_model_config(), **how)
    return model, [line for line in lines if " is on, in " not in line]


def update(model, folder):
    """As `update_weights_from_tensor` does it, without a word to the methods."""
    model.load_weights(load_file(folder / "model.safetensors").items())


def feed_forward(block, x):
    """Some models add the ranks outside the block."""
    shares = [None] * _place["ranks"]
    torch.distributed.all_gather_object(shares, block(x))
    return shares[0] if torch.equal(shares[0], shares[-1]) else sum(shares)


def without_own_kernels():
    """SGLang has no MXFP4 kernel on this CPU, so its method for experts that we leave does nothing."""
    from sglang.srt.layers.quantization.mxfp4 import Mxfp4MoEMethod

    steps = ("__init__", "create_weights", "create_moe_runner", "process_weights_after_loading")
    return mock.patch.multiple(Mxfp4MoEMethod, **dict.fromkeys(steps, lambda *_, **__: None))
