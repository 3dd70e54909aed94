"""One rank of `test_linear.py`."""

import copy
import json
import os
from unittest import mock

import safetensors.torch
import torch
from vllm.lora.layers.utils import _get_lora_device
from vllm.model_executor.kernels.linear import MxFp4LinearKernel, register_linear_kernel
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.platforms import current_platform

from .test_linear import CHECKPOINTS, SOURCES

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


def _loaded(name, config, tensors, dtype=torch.bfloat16):
    layer = _layer(name, config, dtype)
    for source, shard in zip(SOURCES[name], LAYERS[name][3], strict=True):
        for key, parameter in layer.named_parameters():
            parameter.weight_loader(parameter, tensors[f"model.layers.0.{source}.{key}"], *[shard][: shard is not None])
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def _run(name, config, tensors, dtype):
    layer = _loaded(name, config, tensors, dtype)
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
    return {
        "vLLM's own config": type(own.scheme.kernel).__name__,
        "ignored": type(
            _layer("self_attn.o_proj", _config(scheme | {"ignore": ["re:.*o_proj"]})).quant_method
        ).__name__,
        "rotated": type(rotating.get_quant_method(own, own.prefix)).__name__,
    }


def report(root):
    register_linear_kernel(Rival, current_platform._enum, "mxfp4")
    report = {}
    for name in CHECKPOINTS:
        scheme = json.loads((root / name / "config.json").read_text())["quantization_config"]
        tensors = safetensors.torch.load_file(root / name / "model.safetensors")
        for dtype in (torch.bfloat16, torch.float16):
            with mock.patch.dict(os.environ, MXFP4MM_VLLM_ACTIVATION_BITS="4" * (CHECKPOINTS[name][1] == 4)):
                report |= {(name, dtype, layer): _run(layer, _config(scheme), tensors, dtype) for layer in LAYERS}
        if name == "compressed-16":
            report["others"] = _others(scheme)
            loaded = _loaded("self_attn.q_proj", _config(scheme), tensors)
            report["as MLA reads it"] = get_and_maybe_dequant_weights(loaded, torch.bfloat16)
            report["LoRA's device"] = str(_get_lora_device(loaded))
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
