"""NVFP4 checkpoints through vLLM's loader on two ranks. A rank's share of 96 is a multiple of 16 only."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

import mxfp4mm
from mxfp4mm import schemes

from ..support import makers, nvfp4
from ..support.models import small
from .ranks import needs_vllm, reports
from .test_experts import layer_inputs

pytestmark = [needs_vllm, pytest.mark.filterwarnings("ignore:the checkpoint has static")]

CHECKPOINTS = [
    ("modelopt_llama", "tensor"),
    ("modelopt_qwen3_moe", "tensor"),
    ("compressed_qwen3_moe", "tensor"),
    ("compressed_qwen3_moe", "expert"),
]
UP, DOWN = nvfp4.drawn(4, 96, 64), nvfp4.drawn(4, 64, 96, seed=1)


def _compressed(folder):
    """Every tensor has its own scale, also where vLLM fuses them."""
    small("qwen3_moe", num_key_value_heads=2).save_pretrained(folder)
    with makers.editing(folder) as (config, tensors):
        config["quantization_config"] = schemes.compressed_tensors_config(
            {16: set()}, {"lm_head", "re:.*gate$"}, "nvfp4"
        )
        for turn, key in enumerate([key for key in tensors if key.endswith("_proj.weight")]):
            codes, scales, tensor_scale = mxfp4mm.quantize(tensors.pop(key) * (1 + turn % 4 / 2), weight_format="nvfp4")
            tensors |= {f"{key}_packed": codes, f"{key}_scale": scales, f"{key}_global_scale": 1 / tensor_scale[None]}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("nvfp4")
    for name in ("modelopt_llama", "modelopt_qwen3_moe"):
        shutil.copytree(makers.DATA / name, root / name)
    with makers.editing(root / "modelopt_qwen3_moe") as (config, tensors):  # vLLM has no FP8 kernel on this CPU.
        layers = config["quantization_config"]["quantized_layers"]
        for name in [name for name in layers if "self_attn" in name]:
            del layers[name], tensors[f"{name}.input_scale"]
            tensors[f"{name}.weight"] = (
                tensors[f"{name}.weight"].float() * tensors.pop(f"{name}.weight_scale")
            ).bfloat16()
    _compressed(root / "compressed_qwen3_moe")
    ungated = {
        f"{expert}.{name}.weight{suffix}": part[expert].clone()
        for name, (codes, scales, row_scales) in (("up_proj", UP), ("down_proj", DOWN))
        for suffix, part in (("", codes), ("_scale", scales), ("_scale_2", row_scales[:, 0]))
        for expert in range(4)
    }
    save_file(ungated, root / "ungated.safetensors")
    return root, reports("nvfp4_rank", root)


@pytest.mark.parametrize(("name", "split"), CHECKPOINTS)
@torch.no_grad()
def test_a_checkpoint_gives_what_it_does_in_transformers(served, name, split):
    layer, x = mxfp4mm.from_pretrained(served[0] / name).model.layers[0], layer_inputs(64, 4)[0] / 64
    for rank, report in enumerate(served[1]):
        *outputs, log = report[name, split]
        heads = [layer.self_attn.get_submodule(f"{letter}_proj")(x).chunk(2, 1)[rank] for letter in "qkv"]
        for output, wanted in zip(outputs, (torch.cat(heads, 1), layer.mlp(x[None])[0]), strict=True):
            assert (output - wanted).norm() <= 0.02 * wanted.norm()
        assert any("with 16-bit activations and NVFP4's activation scales unused" in line for line in log)
        assert not any(line.startswith("WARNING") for line in log)


def test_experts_without_a_gate(served):
    if served[1][0]["ungated"] is None:
        pytest.skip("vLLM 0.35 builds such experts only on a GPU")
    x, logits = layer_inputs(64, 4)
    up, down = (nvfp4.values(codes, scales, row_scales[:, 0]) for codes, scales, row_scales in (UP, DOWN))
    best = logits.double().topk(2)
    activated = torch.einsum("th,tcih->tci", x.double(), up[best.indices]).relu() ** 2
    wanted = torch.einsum("tci,tchi,tc->th", activated, down[best.indices], best.values.softmax(1))
    assert all((report["ungated"] - wanted).norm() <= 0.02 * wanted.norm() for report in served[1])


def test_dummy_weights_load(served):
    assert served[1][0]["dummy"].isfinite().all()
