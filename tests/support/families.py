"""Any of transformers' text models, shrunk by the names of its config's fields."""

import re

import pytest
import torch
from transformers.models.auto import modeling_auto

from .models import TOKENS, transformers

_TASKS = ("MASKED_LM", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")  # A later one wins.
CLASSES = {
    kind: name for task in _TASKS for kind, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items()
}
_SMALL = {
    r"(\w+_)?vocab_size(_\w+)?": 160,
    r"(num|n)_(\w+_)?layers?|(en|de)coder_layers|depth": 4,
    r"(\w+_)?(num|n)_(\w+_)?heads?(_\w+)?|\w+_attention_heads": 2,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts|num_experts_per_tok|moe_k|moe_topk|top_k_experts": 4,
    r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers|mamba_n_groups|o_groups": 1,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim|(mamba_d|ssm)_state(_size)?|(mamba_)?chunk_size": 16,
    r"\w*head_dim|d_kv|d_head|kv_channels|\w+_lora_rank": 32,
    r"\w*intermediate_size\w*|\w*ffn_\w*(dim|size)|d_ff|dff|n_inner|d_inner|mlp_dim": 128,
    r"\w*hidden_size\w*|d_model|n_embd|\w*embed_dim|embedding_size|dim|hidden_dim|emb_dim|lru_width": 64,
    r"max_position_embeddings|n_positions": 256,
    r"\w+_token_(id|index)|\w+_index": 151,
}
_MOST_PARAMETERS = 30e6


def _shrunk(config):
    fields = config.to_dict()
    layers = getattr(config, "num_hidden_layers", None)
    for key, value in list(fields.items()):
        if hasattr(getattr(config, key, None), "to_dict"):
            fields[key] = _shrunk(getattr(config, key))
        elif type(value) is int:
            fields[key] = min(value, next((size for name, size in _SMALL.items() if re.fullmatch(name, key)), value))
        elif isinstance(value, list) and len(value) == layers:
            fields[key] = value[:4]
    return fields


def outputs(model):
    extra = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=TOKENS, **extra).logits.float()


def tiny(kind, folder, dtype=torch.bfloat16):
    """The model, once plain transformers has saved it to `folder`, opened it and run it. Otherwise the test skips."""
    try:
        config_class, model_class = transformers.CONFIG_MAPPING[kind], getattr(transformers, CLASSES[kind])
        config = config_class.from_dict(_shrunk(config_class()))
        with torch.device("meta"):
            if model_class(config).num_parameters() > _MOST_PARAMETERS:
                raise ValueError("it stays large")
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            model_class(config).to(dtype).save_pretrained(folder)
        model, report = model_class.from_pretrained(folder, output_loading_info=True)
        if any(report.values()) or not outputs(model).isfinite().all():
            raise ValueError("it does not come back whole")
    except Exception as error:
        pytest.skip(f"transformers has no tiny {kind}: {str(error)[:80]!r}")
    return model
