"""One of two ranks of SGLang, which meet over loopback: python -m tests.sglang.rank RANK FOLDER."""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

from mxfp4mm.serving.sglang import plugin

from .test_gpt_oss import CHOICES, tokens


@contextlib.contextmanager
def _serving(folder, rank, **flags):
    """SGLang's settings as a user's flags give them, with its groups of ranks."""
    from sglang.srt import runtime_context
    from sglang.srt.arg_groups.overrides import declare_resolution
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.dp_attention import initialize_dp_attention
    from sglang.srt.layers.moe import initialize_moe_config
    from sglang.srt.server_args import ServerArgs

    arguments = ServerArgs(model_path=str(folder), device="cpu", tp_size=2, skip_tokenizer_init=True, **flags)
    arguments.resolve_once()
    declare_resolution(arguments, "as on Hopper", moe_runner_backend="marlin")
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=rank, gpu_id=rank))
    parallel_state.init_distributed_environment(2, rank, f"file://{folder.parent}/rendezvous", rank, "gloo")
    parallel_state.initialize_model_parallel("gloo")
    initialize_dp_attention(server_args=arguments)
    initialize_moe_config()
    lines = []
    with mock.patch.object(
        plugin.logger, "handle", lambda record: lines.append(f"{record.levelname} {record.getMessage()}")
    ):
        yield lines
    parallel_state.destroy_model_parallel()


def _load():
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.model_loader import get_model
    from sglang.srt.runtime_context import process_model_config

    return get_model(model_config=process_model_config(), load_config=LoadConfig(), device_config=DeviceConfig("cpu"))


def _share(model):
    """This rank's part of the first layer's sum."""
    return model.model.layers[0].mlp(tokens())


def _served(root, rank, **flags):
    with _serving(root / "gpt_oss", rank, **flags) as lines:
        model = _load()
        output, before = _share(model), [tensor.data_ptr() for tensor in model.parameters()]
        model.load_weights(load_file(root / "other/model.safetensors").items())
        stayed = before == [tensor.data_ptr() for tensor in model.parameters()]
        return {"output": output, "updated": _share(model), "stayed": stayed, "log": lines}


def _choice(root, rank, folder, switch, flags):
    from mxfp4mm.serving.sglang.configs import register_configs

    register_configs()  # Only a process's first model is looked at.
    with mock.patch.dict("os.environ", MXFP4MM_SGLANG=switch), _serving(root / folder, rank, **flags) as lines:
        with mock.patch("sglang.srt.layers.quantization.mxfp4.Mxfp4MoEMethod", side_effect=InterruptedError):
            try:
                _load()
            except InterruptedError:  # SGLang has no MXFP4 kernel on this CPU.
                lines.append("SGLang's own")
            except RuntimeError as error:
                lines.append(f"ERROR {error}")
        return lines[1:]


def _main(rank, root):
    from sglang.srt.plugins import load_plugins

    load_plugins()
    mock.patch("sglang.srt.models.gpt_oss.get_rope").start()  # Attention needs a kernel that this CPU lacks.
    mock.patch("sglang.srt.models.llama.get_rope").start()
    mock.patch("sglang.srt.layers.moe.token_dispatcher.standard.get_device", return_value="cpu").start()
    plugin.logger.setLevel("INFO")
    with torch.no_grad():
        report = {"tensor": _served(root, rank), "expert": _served(root, rank, ep_size=2)}
        report |= {name: _choice(root, rank, *choice[:3]) for name, choice in CHOICES.items()}
    torch.save(report, root / f"rank{rank}.pt")


if __name__ == "__main__":
    _main(int(sys.argv[1]), Path(sys.argv[2]))
