"""The blocks of experts that vLLM builds on CUDA for DeepSeek-V4 and Kimi-K3, LoRA, and routers, against float64."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import silu

from benchmarks import random_models
from mxfp4mm import reference
from mxfp4mm.bench import expected

from ..engines.ranks import needs_vllm, reports
from ..support.paths import needs_hopper
from .test_experts import LAYERS

pytestmark = needs_vllm

EXPERTS, HIDDEN, INNER = 16, 256, 128
_SIZES = {"hidden_size": HIDDEN, "moe_intermediate_size": INNER, "routed_scaling_factor": 1.0}
_V4 = LAYERS["deepseek_v4_fp8"][0] | _SIZES
_V4 |= {"n_routed_experts": EXPERTS, "topk_method": "noaux_tc"}
_KIMI = _SIZES | {"num_experts": EXPERTS, "num_experts_per_token": 4, "num_shared_experts": None, "hidden_act": "situ"}
_KIMI |= {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
_V41 = {
    "model_type": "deepseek_v41",
    "architectures": ["DeepseekV41ForCausalLM"],
    "vision_config": {"num_hidden_layers": 1},
}
# The checkpoint's config, its gate, and the bits that vLLM uses on Hopper.
BLOCKS = {
    "deepseek_v4": (_V4, LAYERS["deepseek_v4_fp8"][2], 8),
    "deepseek_v41": (
        _V41
        | {
            "text_config": _V4 | {"mlp_layer_types": None, "layer_types": None, "compress_ratios": [0] * 43},
            "quantization_config": _V4["quantization_config"],
        },
        LAYERS["deepseek_v4_fp8"][2],
        8,
    ),
    "kimi_k3": (LAYERS["mxfp4"][0] | {"text_config": _KIMI}, LAYERS["mxfp4"][2], 16),
}
_GROUPED = {"scoring_func": "sigmoid", "use_grouped_topk": True}
# The experts, the logits' type, whether there is a bias, and vLLM's arguments.
ROUTERS = {
    "gpt-oss": (32, torch.bfloat16, False, {"top_k": 4}),
    "qwen3": (128, torch.bfloat16, False, {"top_k": 8}),
    "minimax": (128, torch.float32, True, {"top_k": 4, "scoring_func": "sigmoid"}),
    "deepseek-v4": (
        384,
        torch.float32,
        True,
        {"top_k": 6, "scoring_func": "sqrtsoftplus", "routed_scaling_factor": 2.5},
    ),
    "kimi-k3": (896, torch.float32, True, _GROUPED | {"top_k": 16, "num_expert_group": 1, "topk_group": 1}),
    "deepseek-v3": (256, torch.float32, True, _GROUPED | {"top_k": 8, "num_expert_group": 8, "topk_group": 4}),
}
on_hopper = pytest.mark.parametrize(
    "served", [pytest.param("cuda", marks=[pytest.mark.gpu, needs_hopper])], indirect=True
)


def block_inputs():
    """The last token stands for an image. With fewer tokens, DeepSeek-V4's block would not be rounded."""
    generator = torch.Generator().manual_seed(0)
    return (32 * torch.randn((13, HIDDEN), generator=generator).sign()).bfloat16(), torch.tensor([*range(12), 129264])


def adapters():
    """LoRA's A and B, each for the gate, down and up."""
    generator, shapes = torch.Generator().manual_seed(1), ((INNER, HIDDEN), (HIDDEN, INNER), (INNER, HIDDEN))
    a = [torch.randn((EXPERTS, 16, k), generator=generator).bfloat16() / 16 for _, k in shapes]
    return a, [torch.randn((EXPERTS, n, 16), generator=generator).bfloat16() / 16 for n, _ in shapes]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_hopper])])
def served(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, (config, *_) in (*BLOCKS.items(), ("qwen3_moe", LAYERS["compressed-tensors"])):
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    shapes = (2 * INNER, HIDDEN), (HIDDEN, INNER)
    up, down = (random_models.random_mxfp4(EXPERTS, *shape, device="cpu") for shape in shapes)
    tensors = {}
    for expert in range(EXPERTS):
        for kind, of_up, of_down in zip(("{codes}", "weight_scale"), up, down, strict=True):
            for place, tensor in enumerate((*of_up[expert].chunk(2), of_down[expert])):
                tensors[f"{expert}.{{{place}}}.{kind}"] = tensor.clone()
    save_file(tensors, root / "experts.safetensors")
    return reports("vllm.models_rank", root, 1, request.param)[0], (*up, None), (*down, None), request.param


@pytest.mark.parametrize("name", BLOCKS)
def test_a_models_own_block_with_the_bits_that_vllm_would_use(served, name):
    (report, up, down, device), (_, gate, bits) = served, BLOCKS[name]
    block, x = report[name], block_inputs()[0]
    assert block["bits"] == (bits if device == "cuda" else 16)
    assert ("in place of no kernel" in block["log"][-1]) == (device == "cpu")
    routing = x, block["ids"], block["weights"]
    served_bits = 16 if block["ids"].numel() <= 4.5 * EXPERTS else block["bits"]
    assert not expected.experts_fault(block["output"], *routing, up, down, lambda y: gate(*y.chunk(2, 1)), served_bits)


@on_hopper
def test_a_top_k_is_checked_before_it_serves(served):
    *_, check, summary = served[0]["kimi_k3"]["log"]
    assert "2 plans for routers" in check
    assert "routers (1) for their top-k" in summary


@pytest.mark.parametrize("obstacle", ["the user's kernel", "4-bit attention off Hopper"])
def test_vllms_compiler_hands_us_the_models_norms_but_for(served, obstacle):
    (forms, results, log), (their_forms, their_results, their_log) = served[0]["norms"][obstacle]
    assert (forms, their_forms) == ([(False, False), (True, True), (False, True)], [])
    assert ["layers' norms (1) with their residuals" in each for each in (log, their_log)] == [True, False]
    torch.testing.assert_close(results, their_results, rtol=0.02, atol=0.02)


@on_hopper
def test_dense_layers_get_fp8_as_they_do_from_vllm(served):
    assert served[0]["linear"][-1].startswith(
        "INFO mxfp4mm took up_proj (1) with 8-bit activations in large batches, in place of Humming"
    )


@on_hopper
def test_lora_on_experts(served):
    report, up, down, _ = served
    up, down = (
        reference.dequantize(*(x.flatten(0, 1) for x in of[:2])).double().unflatten(0, (EXPERTS, -1))
        for of in (up, down)
    )
    changes = [b.double() @ a.double() for a, b in zip(*adapters(), strict=True)]
    adapted = up + torch.cat(changes[0::2], 1), down + changes[1]
    for row, (x, output) in enumerate(zip(block_inputs()[0].double(), report["lora"], strict=True)):
        ids, (first, second) = x[:EXPERTS].argsort(descending=True, stable=True)[:2], adapted if row % 2 else (up, down)
        gates, values = (first[ids] @ x).chunk(2, 1)
        wanted = torch.einsum("enk,ek,e->n", second[ids], silu(gates) * values, x[ids].softmax(0))
        assert (output - wanted).norm() <= 0.015 * wanted.norm(), row


@on_hopper
@pytest.mark.parametrize("name", ROUTERS)
def test_our_top_k_chooses_the_experts_that_vllms_does(served, name):
    batches, (their_weights, their_ids), (weights, ids) = served[0]["router", name]
    assert batches == ({256, 257} if name in ("kimi-k3", "deepseek-v3") else {256})
    differing = (ids.sort().values != their_ids.sort().values).any(1)
    assert differing.view(3, -1).sum(1).tolist() == [0, 0, 0]
    torch.testing.assert_close(weights.sort().values, their_weights.sort().values, rtol=1e-4, atol=1e-6)
