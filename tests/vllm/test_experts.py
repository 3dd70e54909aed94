"""Experts inside vLLM, split over two ranks, against one rank's result in float64."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import silu

from benchmarks import random_models
from mxfp4mm.bench import expected

from ..engines.ranks import needs_vllm, reports
from ..support import nvfp4
from ..support.makers import DATA
from ..support.models import transformers

pytestmark = needs_vllm

SPLITS = ("tensor", "expert")
_SIZES = {"num_hidden_layers": 1, "vocab_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
_COMPRESSED = random_models.MODELS["small-qwen3-moe"]()[1]
_QWEN = transformers.Qwen3MoeConfig(
    **_SIZES, hidden_size=64, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128, norm_topk_prob=True
)
_GPT_OSS = transformers.GptOssConfig(**_SIZES, num_local_experts=4, num_experts_per_tok=2)  # 2880 wide, twice over
MODELS = {"gpt_oss": (_GPT_OSS, {"quant_method": "mxfp4"}), "qwen3_moe": (_QWEN, _COMPRESSED)}

_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_QUARK = json.loads((DATA / "quark_a4" / "config.json").read_text())["quantization_config"]
_WEIGHTS_ONLY = random_models.MODELS["qwen3-14b"]()[1]
_AS_QWEN = _QWEN.to_dict() | {"architectures": ["Qwen3MoeForCausalLM"]}
_DEEPSEEK = transformers.DeepseekV4Config().to_dict() | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "expert_dtype": "fp4",
}
_KIMI = {
    "model_type": "kimi_k3",
    "text_config": {"num_experts": 4},
    "architectures": ["KimiK3ForConditionalGeneration"],
}
_SITU = {"activation": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
_MINIMAX = {"activation": "swigluoai_uninterleave", "swiglu_limit": 7.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}
# By the name that vLLM asks for: the checkpoint's config, the layer's options, and its gate.
LAYERS = {
    "deepseek_v4_fp8": (
        _DEEPSEEK | {"quantization_config": _FP8},
        {"swiglu_limit": 10.0},
        lambda g, u: silu(g.clamp(max=10)) * u.clamp(-10, 10),
    ),
    "mxfp4": (
        _KIMI | {"quantization_config": _WEIGHTS_ONLY},
        _SITU,
        lambda g, u: 4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh(),
    ),
    "fp8": (
        _AS_QWEN | {"quantization_config": _FP8 | {"store_dtype": "mxfp4"}},
        _MINIMAX,
        lambda g, u: g.clamp(max=7) * (1.702 * g.clamp(max=7)).sigmoid() * (u.clamp(-7, 7) + 1),
    ),
    "compressed-tensors": (
        _AS_QWEN | {"quantization_config": _WEIGHTS_ONLY},
        {"activation": "swiglustep"},
        lambda g, u: silu(g).clamp(max=7) * u.clamp(-7, 7),
    ),
    "quark": (
        _AS_QWEN | {"quantization_config": _QUARK},
        {"activation": "gelu"},
        lambda g, u: torch.nn.functional.gelu(g) * u,
    ),
}
_TOOK = "INFO mxfp4mm took "
_LINEAR = "qkv_proj (1) with 16-bit activations, in place of no kernel"
_EXPERTS = "experts (1) with 8-bit activations in large batches, in place of no kernel"


def _both_left(reason):
    return [f"WARNING mxfp4mm took nothing, and left qkv_proj (1), experts (1) to vLLM, since {reason}"]


def _experts_left(reason):
    return [_TOOK + _LINEAR, f"WARNING mxfp4mm left experts (1) to vLLM, since {reason}"]


# A user's environment and arguments, and the log.
CHOICES = {
    "bits": (
        {"MXFP4MM_VLLM_ACTIVATION_BITS": "4"},
        {},
        [f"{_TOOK}qkv_proj (1), experts (1) with 4-bit activations, in place of no kernel"],
    ),
    "invariant": ({"VLLM_BATCH_INVARIANT": "1"}, {}, _both_left("VLLM_BATCH_INVARIANT is set; unset it")),
    "fp32": ({}, {"dtype": "float32"}, _both_left("we do not multiply torch.float32")),
    "monokernel": ({}, {"kernel_config": {"monokernel": True}}, _both_left("--monokernel is set; drop that flag")),
    "sharded": ({}, {"load_format": "sharded_state"}, _both_left("we do not know --load-format sharded_state")),
    "moe": ({}, {"moe_backend": "marlin"}, _experts_left("--moe-backend marlin is set; drop that flag")),
    "linear": (
        {},
        {"linear_backend": "humming"},
        [
            _TOOK + _EXPERTS,
            "WARNING mxfp4mm left qkv_proj (1) to vLLM, since --linear-backend humming is set; drop that flag",
        ],
    ),
    "override": (
        {},
        {"quantization_config": {"moe": {"activation": None}}},
        _experts_left("--quantization-config sets the activations' type; drop that flag"),
    ),
    "lora": ({}, {"enable_lora": True}, _experts_left("LoRA needs each rank's share to be a multiple of 32")),
}
_NOTHING = "WARNING mxfp4mm took nothing, since "
OTHER_MODELS = {
    "all dense": (_WEIGHTS_ONLY | {"ignore": ["re:.*"]}, f"{_NOTHING}the model has no layer in MXFP4 or NVFP4; unset"),
    "save_pretrained": ({"quant_method": "mxfp4mm"}, "write it again with mxfp4mm.save("),
}


def layer_inputs(hidden, experts):
    """x, large enough to reach the gates' limits, and the router's logits. Fewer tokens would not be rounded."""
    generator = torch.Generator().manual_seed(0)
    x, logits = (torch.randn((10, width), generator=generator) for width in (hidden, experts))
    return (x * 640 / hidden**0.5).bfloat16(), logits


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("experts")
    for name, checkpoint in (*MODELS.items(), ("qwen3_moe.other", MODELS["qwen3_moe"])):
        (root / name).mkdir()
        random_models.write_checkpoint(*checkpoint, root / name, "cpu")
    other = root / "qwen3_moe.other" / "model.layers.0.safetensors"
    save_file({key: tensor.flip(0) for key, tensor in load_file(other).items()}, other.with_suffix(".new"))
    other.with_suffix(".new").replace(other)
    others = {name: _AS_QWEN | {"quantization_config": of} for name, (of, _) in OTHER_MODELS.items()}
    for name, config in ({name: layer[0] for name, layer in LAYERS.items()} | others).items():
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    # Half of 96 would cut a group of 32.
    shapes, tensors = {"gate_proj": (96, 64), "up_proj": (96, 64), "down_proj": (64, 96)}, {}
    for stem, shape in ((f"{expert}.{name}", shape) for expert in range(4) for name, shape in shapes.items()):
        tensors[f"{stem}.codes"], tensors[f"{stem}.weight_scale"] = random_models.random_mxfp4(*shape, device="cpu")
    save_file(tensors, root / "experts.safetensors")
    biases = {
        key.replace("codes", "bias"): torch.randn(len(x)).bfloat16() for key, x in tensors.items() if "codes" in key
    }
    save_file(biases, root / "biases.safetensors")
    shutil.copytree(DATA / "modelopt_llama", root / "modelopt")
    save_file(nvfp4.ungated_experts(), root / "ungated.safetensors")
    return root


@pytest.fixture(scope="module")
def ranks(root):
    return reports("vllm.experts_rank", root)


def _stacked(tensors, codes, prefix=""):
    def projection(*names):
        stems = [[f"{prefix}{expert}.{name}_proj" for name in names] for expert in range(4)]
        return *(
            torch.stack([torch.cat([tensors[f"{stem}.{kind}"] for stem in parts]) for parts in stems])
            for kind in (codes, "weight_scale")
        ), None

    return projection("gate", "up"), projection("down")


def _fault(output, up, down, gate, bits=16, router=None):
    x, logits = layer_inputs(output.shape[1], 4)
    best = (logits if router is None else (x @ router.T).float()).topk(2)
    return expected.experts_fault(output, x, best.indices, best.values.softmax(1), up, down, gate, bits)


def _model_fault(output, root, name):
    tensors, stem = load_file(root / name / "model.layers.0.safetensors"), "model.layers.0.mlp.experts."
    if name == "qwen3_moe":  # Its layer holds the router, and ignores the logits that it is given.
        router = tensors["model.layers.0.mlp.gate.weight"]
        return _fault(output, *_stacked(tensors, "weight_packed", stem), expected.silu_gate, 8, router)
    up, down = (
        (tensors[f"{key}_blocks"].flatten(2), tensors[f"{key}_scales"], tensors[f"{key}_bias"])
        for key in (f"{stem}gate_up_proj", f"{stem}down_proj")
    )
    return _fault(output, up, down, expected.gpt_oss_gate)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", MODELS)
def test_a_loaded_models_experts_give_one_ranks_result(root, ranks, name, split):
    assert [_model_fault(rank[name, split]["output"], root, name) for rank in ranks] == ["", ""]


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_checkpoint_gets_its_gate_and_its_shared_expert(root, ranks, name, split):
    up, down = _stacked(load_file(root / "experts.safetensors"), "codes")
    for result in (rank[name, split] for rank in ranks):
        routed = result["output"].double() - layer_inputs(64, 4)[0].double() / 1024
        assert not _fault(routed, up, down, lambda rows: LAYERS[name][2](*rows.chunk(2, 1)))
        assert (result["name"], result["bits"]) == (name, 16)  # Quark's declares 4, which vLLM would not round to.


def test_biases_are_cut_where_the_weights_are(root, ranks):
    biases = load_file(root / "biases.safetensors")
    up, down = (
        (
            *of[:2],
            torch.stack([torch.cat([biases[f"{expert}.{name}_proj.bias"] for name in names]) for expert in range(4)]),
        )
        for of, names in zip(
            _stacked(load_file(root / "experts.safetensors"), "codes"), (("gate", "up"), ("down",)), strict=True
        )
    )
    assert [_fault(rank["biased"], up, down, expected.silu_gate) for rank in ranks] == ["", ""]


def test_nvfp4_experts_without_a_gate(ranks):
    if ranks[0]["ungated"] is None:
        pytest.skip("vLLM 0.35 builds such experts only on a GPU")
    x, logits = layer_inputs(64, 4)
    wanted = nvfp4.of_ungated_experts(x, logits.topk(2).indices, logits.topk(2).values.softmax(1))
    assert all((rank["ungated"] - wanted).norm() <= 0.02 * wanted.norm() for rank in ranks)


def test_each_rank_gets_its_share_of_the_gates_scales_and_of_the_others(ranks):
    shares = [[*range(first, first + 48), *range(first + 96, first + 144)] for first in (0, 48)]
    assert [rank["all at once"] for rank in ranks] == shares


def test_one_line_says_what_was_taken(ranks):
    gpt_oss, qwen = (ranks[0][name, "tensor"] for name in MODELS)
    assert (gpt_oss["name"], gpt_oss["log"]) == (
        "gpt_oss_mxfp4",
        [_TOOK + _EXPERTS.replace("8-bit activations in large batches", "16-bit activations")],
    )
    assert qwen["log"] == [f"{_TOOK}{_LINEAR.replace('(1)', '(1), o_proj (1)')}; {_EXPERTS}"]


def test_a_model_starts_and_is_reported_without_its_tower_for_images(ranks):
    assert ranks[0]["tower"] == [_TOOK + _LINEAR.replace("qkv_proj", "o_proj")]


def test_experts_that_the_model_skipped_are_refused(ranks):
    assert ranks[0]["never loaded"].startswith("model.layers.0.mlp.experts: vLLM loaded no weights")


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_a_model_that_is_not_for_us_is_told_so(ranks, name):
    (line,) = ranks[0][name]
    assert OTHER_MODELS[name][1] in line


def test_a_draft_model_may_be_dense(ranks):
    assert ranks[0]["draft"] == []


@pytest.mark.parametrize("choice", CHOICES)
def test_the_users_choice_wins_and_the_log_says_why(ranks, choice):
    assert ranks[0][choice] == CHOICES[choice][2]


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_a_reload_gives_the_new_weights_results_at_the_old_addresses(root, ranks, mode):
    for result in (rank[mode] for rank in ranks):
        assert not _model_fault(result["output"], root, "qwen3_moe")
        assert result["stayed"]
        assert result["linear is right"]


def test_each_setting_of_ours_has_its_own_compiled_graphs(ranks):
    keys = ranks[0]["cache keys"]
    assert keys[0] != keys[1]
    assert '"MXFP4MM_VLLM"' in keys[0]  # which plain vLLM's lacks
