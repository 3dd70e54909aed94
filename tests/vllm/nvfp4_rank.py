"""One rank of `test_nvfp4.py`."""

import torch
import vllm
from safetensors.torch import load_file
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

from .experts_rank import _load, _run, _serving
from .test_experts import layer_inputs
from .test_nvfp4 import CHECKPOINTS


def _outputs(folder, split):
    with _serving(folder, split) as settings:
        (model, log), x = _load(settings), layer_inputs(64, 4)[0] / 64
        layer = model.model.layers[0]
        layer.self_attn.qkv_proj.return_bias = False
        return layer.self_attn.qkv_proj(x), layer.mlp(x), log


def _without_a_gate(root):
    with _serving(root / "modelopt_llama") as settings:
        build = {"params_dtype": torch.bfloat16, "quant_config": settings.quant_config, "activation": "relu2_no_mul"}
        layer = FusedMoEFactory(
            4, 2, 64, 96, prefix="model.layers.0.mlp.experts", ckpt_names=("up_proj", "down_proj", None), **build
        )
        list(layer.load_weights(load_file(root / "ungated.safetensors").items()))
        layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)
        return _run(layer, 64)


def report(root):
    with _serving(root / "compressed_qwen3_moe", load_format="dummy") as settings:
        dummy = _load(settings)[0].model.layers[0].mlp(layer_inputs(64, 4)[0])
    outputs = {(name, split): _outputs(root / name, split) for name, split in CHECKPOINTS}
    return outputs | {"dummy": dummy, "ungated": None if vllm.__version__.startswith("0.35") else _without_a_gate(root)}
