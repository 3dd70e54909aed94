"""vLLM's loader reads what `save` writes."""

import torch

import mxfp4mm

from ..support.models import small
from .ranks import needs_vllm, reports
from .test_experts import layer_inputs

pytestmark = needs_vllm

KINDS = ("llama", "qwen3_moe", "mixtral")


@torch.no_grad()
def test_a_dense_model_and_mixtures_give_their_own_results(tmp_path):
    models = {kind: small(kind, num_key_value_heads=2, intermediate_size=128) for kind in KINDS}
    for kind, model in models.items():
        mxfp4mm.save(mxfp4mm.convert(model, skip="lm_head", activation_bits=16, experts=True), tmp_path / kind)
    x = layer_inputs(64, 4)[0] / 64
    for rank, report in enumerate(reports("saved_rank", tmp_path)):
        for kind, model in models.items():
            layer = model.model.layers[1]
            heads = [layer.self_attn.get_submodule(f"{name}_proj")(x).chunk(2, 1)[rank] for name in "qkv"]
            for output, wanted in zip(report[kind], (torch.cat(heads, 1), layer.mlp(x[None])[0]), strict=True):
                assert (output - wanted).norm() <= 0.02 * wanted.norm(), kind
