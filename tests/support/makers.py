"""Checkpoints as their makers' packages write them, with the logits that those packages give."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch

from .models import logits, small

DATA = Path(__file__).parents[1] / "data"


def compressed_tensors(folder, scheme="MXFP4A16", dtype=None, **saving):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor

    model = small("llama").to(dtype)
    groups = {"group_0": quantization.preset_name_to_scheme(scheme, ["Linear"])}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*1.mlp.down_proj"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            bounds = layer.weight.data.unflatten(1, (-1, 32)).aminmax(dim=2)
            layer.weight_scale.data.copy_(
                quantization.utils.calculate_qparams(*bounds, layer.quantization_scheme.weights)[0]
            )
    expected = logits(model)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="mxfp4-pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder, **saving)
    compressor.update_config(folder)
    return expected


def quark(folder, bits):
    """Quark is a large install, so `data/make_quark.py` wrote these. The logits are those with 16 bits."""
    shutil.copytree(DATA / f"quark_a{bits}", folder, dirs_exist_ok=True)
    return safetensors.torch.load_file(DATA / "quark.logits")["logits"].float()
