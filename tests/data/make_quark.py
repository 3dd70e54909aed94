"""Writes the Quark checkpoints beside this file, with the logits that Quark gives. Needs amd-quark 0.13.

python -m tests.data.make_quark   # without a GPU: QUARK_MXFP4_IMPL=triton TRITON_INTERPRET=1
"""

import contextlib
from pathlib import Path

import torch
from quark.torch import ModelQuantizer, export_safetensors
from quark.torch.quantization import OCP_MXFP4Spec, QConfig, QLayerConfig
from safetensors.torch import save_file

from ..support.models import TOKENS, logits, small

if not torch.cuda.is_available():  # Quark's Triton kernels select a GPU even in the interpreter.
    torch.cuda.device = contextlib.nullcontext

for bits in (4, 16):
    folder = Path(__file__).with_name(f"quark_a{bits}")
    weights, inputs = (
        OCP_MXFP4Spec(ch_axis=-1, is_dynamic=dynamic).to_quantization_spec() for dynamic in (False, True)
    )
    layer = QLayerConfig(weight=weights, input_tensors=inputs if bits == 4 else None)
    quantizer = ModelQuantizer(QConfig(global_quant_config=layer, exclude=["lm_head"]))
    model = quantizer.quantize_model(
        small("llama").to("cuda" if torch.cuda.is_available() else "cpu"), torch.utils.data.DataLoader(TOKENS)
    )
    if bits == 16:  # The interpreter cannot run its kernel for activations.
        save_file({"logits": logits(model).bfloat16()}, folder.with_name("quark.logits"))
    export_safetensors(quantizer.freeze(model), folder)
