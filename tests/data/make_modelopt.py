"""Writes the NVFP4 checkpoints that ModelOpt exports for two small models, with the logits of their rounded weights.

pip install nvidia-modelopt==0.49.0 && python -m tests.data.make_modelopt
"""

import copy
import shutil
import tempfile
from pathlib import Path

import modelopt.torch.quantization as mtq
import safetensors.torch
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor

from ..support.makers import editing
from ..support.models import logits, small

DATA = Path(__file__).parent


def decoded(codes, scales, tensor_scale):
    if tensor_scale is None:
        return (codes.float() * scales).bfloat16()
    packed = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.bfloat16, codes)
    return packed.dequantize(scale=scales, double_scale=tensor_scale, block_sizes={-1: 16})


for kind in ("llama", "qwen3_moe"):
    model, config = small(kind, num_key_value_heads=2, tie_word_embeddings=False), copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
    model.config.architectures = [type(model).__name__]
    if kind == "qwen3_moe":  # Its attention is FP8.
        config["quant_cfg"] += [
            {"quantizer_name": f"*self_attn*{which}_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}}
            for which in ("weight", "input")
        ]
    mtq.quantize(model, config, logits)
    shutil.rmtree(folder := DATA / f"modelopt_{kind}", ignore_errors=True)
    export_hf_checkpoint(model, export_dir=folder)
    with tempfile.TemporaryDirectory() as dense:  # ModelOpt's own forward pass needs a GPU; its decoder does not.
        shutil.copytree(folder, dense, dirs_exist_ok=True)
        with editing(Path(dense)) as (config, tensors):
            del config["quantization_config"]
            for key in [key for key in tensors if f"{key}_scale" in tensors]:
                tensors[key] = decoded(tensors[key], tensors[f"{key}_scale"], tensors.get(f"{key}_scale_2"))
            for key in [key for key in tensors if "_scale" in key]:
                del tensors[key]
        wanted = logits(type(model).from_pretrained(dense)).bfloat16()
    safetensors.torch.save_file({"logits": wanted}, DATA / f"modelopt_{kind}.logits")
