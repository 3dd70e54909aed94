"""SGLang's own blocks of experts for DeepSeek-V4 and Kimi-K3, with their gates and routed scales, against float64."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from benchmarks import random_models
from mxfp4mm.bench import expected

from ..engines.ranks import needs_sglang, reports
from ..support import nvfp4
from ..support.makers import DATA
from ..support.paths import needs_hopper
from ..vllm.test_models import BLOCKS, EXPERTS, HIDDEN, INNER

pytestmark = needs_sglang

SCALE = 2.5
CHOSEN = torch.arange(18).view(9, 2) % 4, torch.linspace(0.1, 0.9, 18).view(9, 2)
_OWN = {"routed_scaling_factor": SCALE}
_ATTENTION = dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank"), 64)
_V4, _KIMI = BLOCKS["deepseek_v4"][0], BLOCKS["kimi_k3"][0]
# The config, and the name and type of its experts' scales.
_MODELS = {
    "deepseek_v4": (_V4 | _OWN | {"compress_ratios": [0] * 43}, "weight_scale_inv", torch.float8_e8m0fnu),
    "kimi_k3": (_KIMI | {"text_config": _KIMI["text_config"] | _OWN | _ATTENTION}, "weight_scale", torch.uint8),
}


def tokens():
    return (32 * torch.randn((9, HIDDEN), generator=torch.Generator().manual_seed(0)).sign()).bfloat16()


def fused_weights(turn):
    codes, scales, row_scales = nvfp4.drawn(128, 64, seed=turn)
    return codes, scales, row_scales[0]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_hopper])])
def served(request, tmp_path_factory):
    root, shapes = tmp_path_factory.mktemp("blocks"), ((2 * INNER, HIDDEN), (HIDDEN, INNER))
    up, down = (random_models.random_mxfp4(EXPERTS, *shape, device="cpu") for shape in shapes)
    for name, (config, *scales) in _MODELS.items():
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
        tensors = {
            f"{expert}.{projection}_proj.{kind}": tensor.view(dtype).clone()
            for (kind, dtype), of_up, of_down in zip((("weight", torch.int8), scales), up, down, strict=True)
            for expert in range(EXPERTS)
            for projection, tensor in zip(
                ("gate", "up", "down"), (*of_up[expert].chunk(2), of_down[expert]), strict=True
            )
        }
        save_file(tensors, root / name / "experts.safetensors")
    save_file(
        nvfp4.ungated_experts(), shutil.copytree(DATA / "modelopt_llama", root / "ungated") / "experts.safetensors"
    )
    return reports("sglang.blocks_rank", root, 1, request.param, "sglang")[0], (*up, None), (*down, None)


@pytest.mark.parametrize("name", _MODELS)
def test_a_models_own_block(served, name):
    (output, ids, weights), up, down = served[0][name], *served[1:]
    torch.testing.assert_close(weights.sum(1).float(), torch.ones(9), atol=0.01, rtol=0)  # The scale is not in those.
    assert not expected.experts_fault(
        output, tokens(), ids, SCALE * weights, up, down, lambda y: BLOCKS[name][1](*y.chunk(2, 1)), 16
    )


def test_nvfp4_experts_without_a_gate(served):
    wanted = nvfp4.of_ungated_experts(tokens()[:, :64], *CHOSEN)
    assert (served[0]["ungated"] - wanted).norm() <= 0.02 * wanted.norm()


@pytest.mark.parametrize("turn", [0, 1], ids=["first load", "update"])
def test_a_model_may_load_a_layer_by_itself(served, turn):
    wanted = tokens()[:, :64].double() @ nvfp4.values(*fused_weights(turn)).T
    assert (served[0]["own loader"][turn] - wanted).norm() <= 0.01 * wanted.norm()


def test_it_finds_the_codes_under_any_name(served):
    assert served[0]["loaders"] == dict.fromkeys(("weight_packed", "weight_scale"), "sglang.srt.models.qwen3_next")


def test_a_16_bit_layer_need_not_know_of_biases(served):
    assert served[0]["dense"] == ("Mxfp4mmDenseMethod", [1024])


def test_a_routed_scale_is_ours_on_cuda_alone(served):
    device, objection = served[0]["routed scale"]
    assert objection == "off CUDA, SGLang's blocks may apply the routed scale themselves" * (device == "cpu")


def test_missing_and_dense_weights_are_refused(served):
    assert served[0]["refusals"] == [
        "experts: SGLang loaded no w13_weight, or no scales",
        "w13_weight must come as 4-bit codes, got torch.bfloat16",
    ]
