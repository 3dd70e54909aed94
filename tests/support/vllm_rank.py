"""One of the two ranks of `test_vllm.py`: python -m tests.support.vllm_rank RANK FOLDER."""

import copy
import json
import sys
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.kernels.linear import MxFp4LinearKernel, register_linear_kernel
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

from ..library.test_vllm import CHECKPOINTS, SOURCES

LAYERS = {
    "self_attn.qkv_proj": (linear.QKVParallelLinear, (64, 32, 2, 1), {}, ["q", "k", "v"]),
    "self_attn.o_proj": (linear.RowParallelLinear, (64, 64), {"input_is_parallel": False}, [None]),
    "self_attn.q_proj": (linear.ColumnParallelLinear, (64, 64), {}, [None]),
    "mlp.gate_up_proj": (linear.MergedColumnParallelLinear, (64, [96, 96]), {"bias": False}, [0, 1]),
}


class Rival(MxFp4LinearKernel):
    """Takes any MXFP4 layer, as Marlin does on a GPU."""

    @classmethod
    def is_supported(cls, *_, **__):
        return True, None

    can_implement = _supports_quant_scheme = is_supported

    def process_weights_after_loading(self, layer):
        raise AssertionError("the rival was chosen")

    def apply_weights(self, layer, x, bias=None):
        raise AssertionError("the rival was chosen")


def _config(scheme, kind=None):
    config = (kind or get_quantization_config(scheme["quant_method"])).from_config(copy.deepcopy(scheme))
    config.packed_modules_mapping = {
        name.split(".")[1]: [s.split(".")[1] for s in parts] for name, parts in SOURCES.items() if parts[1:]
    }
    return config


def _layer(name, config, dtype=torch.bfloat16):
    kind, sizes, options, _ = LAYERS[name]
    return kind(*sizes, params_dtype=dtype, quant_config=config, prefix=f"model.layers.0.{name}", **options)


def _run(name, config, tensors, dtype):
    layer = _layer(name, config, dtype)
    for source, shard in zip(SOURCES[name], LAYERS[name][3], strict=True):
        for key, parameter in layer.named_parameters():
            parameter.weight_loader(parameter, tensors[f"model.layers.0.{source}.{key}"], *[shard][: shard is not None])
    layer.quant_method.process_weights_after_loading(layer)
    x = torch.randn((5, 64), generator=torch.Generator().manual_seed(0)).to(dtype)
    return {
        "x": x,
        "output": layer(x)[0],
        "method": type(layer.quant_method).__name__,
        "tensors": set(layer.state_dict()),
    }


def _others(scheme):
    """Who serves the layers that are not ours."""
    own = _layer("self_attn.o_proj", _config(scheme, compressed_tensors.CompressedTensorsConfig))
    rotation = {"type": "hadamard", "head_dim": 32, "apply": [{"targets": ["re:.*o_proj"], "location": "input"}]}
    rotating = _config(scheme | {"transform_config": {"config_groups": {"v": rotation}}})
    with mock.patch.object(compressed_tensors.CompressedTensorsMoEMethod, "get_moe_method", return_value="vLLM's"):
        experts = _config(scheme).get_quant_method(mock.Mock(spec=compressed_tensors.RoutedExperts), "mlp.experts")
    return {
        "vLLM's own config": type(own.scheme.kernel).__name__,
        "ignored": type(
            _layer("self_attn.o_proj", _config(scheme | {"ignore": ["re:.*o_proj"]})).quant_method
        ).__name__,
        "rotated": type(rotating.get_quant_method(own, own.prefix)).__name__,
        "experts": experts,
    }


def _report(root):
    report = {}
    for name in CHECKPOINTS:
        scheme = json.loads((root / name / "config.json").read_text())["quantization_config"]
        tensors = safetensors.torch.load_file(root / name / "model.safetensors")
        for dtype in (torch.bfloat16, torch.float16):
            report |= {(name, dtype, layer): _run(layer, _config(scheme), tensors, dtype) for layer in LAYERS}
        if name == "compressed-16":
            report["others"] = _others(scheme)
            plain = {key: torch.full_like(x, key.endswith("bias")) for key, x in tensors.items()}
            report["zero weights, bias of 1"] = _run("self_attn.o_proj", _config(scheme), plain, torch.bfloat16)[
                "output"
            ]
            layer = _layer("self_attn.o_proj", _config(scheme))
            try:  # as the layer calls it on each of four ranks
                layer.quant_method.create_weights(layer, 720, [64], 2880, 64, torch.bfloat16, weight_loader=None)
            except ValueError as error:
                report["K = 2880, four ways"] = str(error)
    return report


if __name__ == "__main__":
    rank, root = int(sys.argv[1]), Path(sys.argv[2])
    register_linear_kernel(Rival, current_platform._enum, "mxfp4")
    load_general_plugins()
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))), torch.no_grad():
        init_distributed_environment(2, rank, f"file://{root}/rendezvous", rank, "gloo")
        initialize_model_parallel(2, backend="gloo")
        torch.save(_report(root), root / f"rank{rank}.pt")
