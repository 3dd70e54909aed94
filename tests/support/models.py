"""Small transformers models with random weights, and what their MXFP4 twins must give."""

import copy

import pytest
import torch

from mxfp4mm import reference

transformers = pytest.importorskip("transformers", minversion="5.16.1")

_SIZES = {
    "vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 64, "initializer_range": 0.08,
}  # fmt: skip
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4}  # All are chosen, so that no near tie can flip.
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 96, "q_lora_rank": 32}
_DEEPSEEK_V3 = _SIZES | _ROUTED | {
    "num_key_value_heads": 2, "head_dim": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32,
    "kv_lora_rank": 32, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
}  # fmt: skip
_CONFIGS = {
    "llama": {**_SIZES, "tie_word_embeddings": True, "attention_bias": True},
    "gpt_oss": {**_SIZES, **_EXPERTS, "sliding_window": 8},
    "mixtral": {**_SIZES, **_EXPERTS},
    "qwen3_moe": {**_SIZES, "num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 96},
    "granitemoe": {**_SIZES, **_EXPERTS},
    "llama4_text": {**_SIZES, **_EXPERTS, "intermediate_size_mlp": 96},
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": {**_DEEPSEEK_V3, "index_head_dim": 32, "index_n_heads": 2},
    "deepseek_v4": {**_SIZES, **_ROUTED, "o_groups": 2, "o_lora_rank": 32, "mlp_layer_types": ["moe"] * 2},
    "gpt2": {"vocab_size": 128, "n_embd": 64, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0},
}
TOKENS = torch.arange(24).view(2, 12) * 5


def small(kind, **changes):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **_CONFIGS[kind] | changes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.data.normal_(0, 0.08)
    return model


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits.float().cpu()


def assert_near(model, expected, share=0.02):
    assert (logits(model) - expected).norm() <= share * expected.norm()


def with_rounded(model, names):
    """A copy in which the layers `names` have their MXFP4 values, but stay transformers' own."""
    model = copy.deepcopy(model)
    for module in map(model.get_submodule, names):
        transposed = getattr(module, "is_transposed", type(module).__name__ == "Conv1D")
        for name, weight in module.named_parameters():
            if not name.endswith("bias"):
                rows = weight.data.mT if transposed else weight.data
                rows.copy_(reference.dequantize(*reference.quantize(rows.flatten(0, -2))).view(rows.shape))
    return model
