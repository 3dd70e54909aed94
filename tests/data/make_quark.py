"""Writes the Quark checkpoints beside this file, with the logits that Quark gives. Needs amd-quark 0.13.

python -m tests.data.make_quark [NAME ...]   # without a GPU: QUARK_MXFP4_IMPL=triton TRITON_INTERPRET=1
"""

import contextlib
import sys
from pathlib import Path

import torch
from quark.torch import ModelQuantizer, export_safetensors
from quark.torch.quantization import FP8E4M3PerChannelSpec, FP8E4M3PerTensorSpec, OCP_MXFP4Spec, QConfig, QLayerConfig
from quark.torch.utils.llm import preprocess_for_quantization
from safetensors.torch import save_file

from ..support.models import TOKENS, logits, small

if not torch.cuda.is_available():  # Quark's Triton kernels select a GPU even in the interpreter.
    torch.cuda.device = contextlib.nullcontext

WEIGHTS, INPUTS = (OCP_MXFP4Spec(ch_axis=-1, is_dynamic=dynamic).to_quantization_spec() for dynamic in (False, True))
STATIC = FP8E4M3PerTensorSpec(is_dynamic=False).to_quantization_spec()
BY_ROW = FP8E4M3PerChannelSpec(is_dynamic=False, ch_axis=0).to_quantization_spec()
ATTENTION = {"*[qk]_proj": QLayerConfig(weight=BY_ROW), "*[vo]_proj": QLayerConfig(weight=STATIC)}
# The model, its activations, its other layers, and the name of its logits, which are those with 16 bits.
CHECKPOINTS = {
    "quark_a4": ("llama", INPUTS, {}, None),
    "quark_a16": ("llama", None, {}, "quark"),
    "quark_mixed": ("llama", STATIC, {"layer_quant_config": ATTENTION}, "quark_mixed"),
    "quark_gpt_oss": ("gpt_oss", STATIC, {"exclude": ["lm_head", "*self_attn*", "*router*"]}, "quark_gpt_oss"),
}


def _quantized(kind, inputs, others):
    model = small(kind).to("cuda" if torch.cuda.is_available() else "cpu")
    if kind == "gpt_oss":
        preprocess_for_quantization(model)
    config = QConfig(QLayerConfig(weight=WEIGHTS, input_tensors=inputs), **{"exclude": ["lm_head"]} | others)
    quantizer = ModelQuantizer(config)
    return quantizer, quantizer.quantize_model(model, torch.utils.data.DataLoader(TOKENS))


for name in sys.argv[1:] or CHECKPOINTS:
    kind, inputs, others, logits_name = CHECKPOINTS[name]
    folder = Path(__file__).with_name(name)
    if logits_name:
        unrounded = logits(_quantized(kind, None, others)[1])
        save_file({"logits": unrounded.bfloat16()}, folder.with_name(f"{logits_name}.logits"))
    quantizer, model = _quantized(kind, inputs, others)
    export_safetensors(quantizer.freeze(model), folder)
