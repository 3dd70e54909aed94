"""Checkpoints as their makers' packages write them, with the logits that those packages give."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from mxfp4mm import reference

from .models import logits, small, transformers

DATA = Path(__file__).parents[1] / "data"
AUTO_ROUND = {
    "quant_method": "auto-round", "packing_format": "auto_round:llm_compressor", "data_type": "mx_fp", "bits": 4,
    "group_size": 32, "act_group_size": 32, "sym": True,
}  # fmt: skip


@contextlib.contextmanager
def editing(folder):
    config = json.loads((folder / "config.json").read_text())
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    yield config, tensors
    (folder / "config.json").write_text(json.dumps(config))
    copies = {key: x.clone(memory_format=torch.contiguous_format) for key, x in tensors.items()}
    safetensors.torch.save_file(copies, folder / "model.safetensors", {"format": "pt"})


def gpt_oss(folder):
    small("gpt_oss").save_pretrained(folder)
    with editing(folder) as (config, tensors):
        dense = ["model.layers.*.self_attn"]
        config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": dense}
        for key in [key for key in tensors if key.endswith("_proj")]:
            rows = tensors.pop(key).mT
            codes, scales = reference.quantize(rows.flatten(0, 1))
            tensors[f"{key}_blocks"] = codes.view(*rows.shape[:2], -1, 16)
            tensors[f"{key}_scales"] = scales.view(*rows.shape[:2], -1)
    dequantizing = transformers.Mxfp4Config(dequantize=True)
    return logits(transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=dequantizing))


def _calibrate(layer):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    spec, weight = layer.quantization_scheme.weights, layer.weight.data
    n, k = weight.shape
    rows, columns = spec.block_structure or (n if spec.strategy == "tensor" else 1, spec.group_size or k)
    blocks = torch.nn.functional.pad(weight, (0, -k % columns, 0, -n % rows)).unflatten(1, (-1, columns))
    blocks = blocks.unflatten(0, (-1, rows))
    if hasattr(layer, "weight_global_scale"):  # Each layer has its own, fused siblings too.
        layer.weight_global_scale.data.copy_(generate_gparam(weight.amin(), weight.amax()))
    scales = calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), spec, getattr(layer, "weight_global_scale", None)
    )[0]
    layer.weight_scale.data.copy_(scales.view(layer.weight_scale.shape))


def compressed_tensors(folder, scheme="MXFP4A16", dtype=None, attention=None, **saving):
    """`attention` holds the fields of an FP8 spec for those layers' weights."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor

    model = small("llama").to(dtype)
    groups = {"group_0": quantization.preset_name_to_scheme(scheme, ["Linear"])}
    if attention:
        weights = quantization.QuantizationArgs(num_bits=8, type="float", **attention)
        groups["group_1"] = quantization.QuantizationScheme(targets=["re:.*self_attn.*_proj"], weights=weights)
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*1.mlp.down_proj"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            _calibrate(layer)
    expected = logits(model)
    compressor = ModelCompressor.from_pretrained_model(
        model, quantization_format=None if attention else f"{scheme[:5].lower()}-pack-quantized"
    )
    compressor.compress_model(model)
    model.save_pretrained(folder, **saving)
    compressor.update_config(folder)
    return expected


def quark(folder, bits):
    """Quark is a large install, so `data/make_quark.py` wrote these. The logits are those with 16 bits."""
    shutil.copytree(DATA / f"quark_a{bits}", folder, dirs_exist_ok=True)
    return saved_logits("quark")


def saved_logits(name):
    return safetensors.torch.load_file(DATA / f"{name}.logits")["logits"].float()
