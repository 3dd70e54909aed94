"""Checkpoints with real models' shapes and random weights, in their makers' forms."""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from mxfp4mm.schemes import compressed_tensors_config

NVFP4 = compressed_tensors_config({16: set()}, {"lm_head", "re:.*mlp.gate$"}, "nvfp4")
_MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_FP8_BY_TOKEN = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}


def _compressed(*groups: dict) -> dict:
    stored = {"format": "mxfp4-pack-quantized"}
    named = {f"group_{i}": {"weights": _MXFP4, **stored, **group} for i, group in enumerate(groups)}
    ignored = ["lm_head", "re:.*mlp.gate$"]
    return {"quant_method": "compressed-tensors", **stored, "config_groups": named, "ignore": ignored}


def _gpt_oss(layers: int, experts: int) -> tuple[Any, dict]:
    return transformers.GptOssConfig(num_hidden_layers=layers, num_local_experts=experts, swiglu_limit=7.0), {
        "quant_method": "mxfp4"
    }


def _qwen3(quantization: dict) -> tuple[Any, dict]:
    sizes: dict = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 40}
    config = transformers.Qwen3Config(**sizes, num_attention_heads=40, num_key_value_heads=8)
    return config, quantization


def _qwen3_moe_nvfp4() -> tuple[Any, dict]:
    return transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, norm_topk_prob=True), NVFP4


def _small_qwen3_moe() -> tuple[Any, dict]:
    sizes: dict = {"hidden_size": 1024, "num_hidden_layers": 2, "vocab_size": 2048, "num_attention_heads": 8}
    config = transformers.Qwen3MoeConfig(**sizes, num_experts=16, num_experts_per_tok=4, moe_intermediate_size=512)
    experts = {"targets": ["re:.*experts.*_proj"], "input_activations": _FP8_BY_TOKEN}
    return config, _compressed({"targets": ["re:.*self_attn.*_proj"]}, experts)


MODELS: dict[str, Callable[[], tuple[Any, dict]]] = {
    "gpt-oss-20b": functools.partial(_gpt_oss, 24, 32),
    "gpt-oss-120b": functools.partial(_gpt_oss, 36, 128),
    "small-gpt-oss": functools.partial(_gpt_oss, 2, 32),
    "qwen3-14b": functools.partial(_qwen3, _compressed({"targets": ["Linear"]})),
    "qwen3-14b-nvfp4": functools.partial(_qwen3, NVFP4),
    "qwen3-30b-a3b-nvfp4": _qwen3_moe_nvfp4,
    "small-qwen3-moe": _small_qwen3_moe,
}


def random_mxfp4(*shape: int, device: str) -> tuple[Tensor, Tensor]:
    """Row-major codes and scales, of weights about 0.016 in size."""
    *rows, k = shape
    draw: dict = {"dtype": torch.uint8, "device": device}
    return torch.randint(256, (*rows, k // 2), **draw), torch.randint(119, 121, (*rows, k // 32), **draw)


def random_nvfp4(*shape: int, device: str) -> tuple[Tensor, Tensor, Tensor]:
    """As `random_mxfp4`, with the reciprocal of the tensor scale."""
    *rows, k = shape
    scales = torch.randint(112, 127, (*rows, k // 16), dtype=torch.uint8, device=device).view(torch.float8_e4m3fn)
    return random_mxfp4(*shape, device=device)[0], scales, torch.tensor([48000.0], device=device)


def _tensors(name: str, shape: torch.Size, is_gpt_oss: bool, is_nvfp4: bool, device: str) -> dict[str, Tensor]:
    """What the checkpoint holds for a dense parameter. Attention adds little, or all tokens would choose alike."""

    def compressed(stem: str, n: int, k: int) -> dict[str, Tensor]:
        if is_nvfp4:
            codes, scales, reciprocal = random_nvfp4(n, k, device=device)
            parts = {"packed": codes, "scale": scales, "global_scale": reciprocal * 8 ** stem.endswith("o_proj")}
            return {f"{stem}.weight_{name}": part for name, part in parts.items()}
        codes, scales = random_mxfp4(n, k, device=device)
        return {f"{stem}.weight_packed": codes, f"{stem}.weight_scale": scales - 3 * stem.endswith("o_proj")}

    stem, _, last = name.rpartition(".")
    if is_gpt_oss and last.endswith("_proj"):
        codes, scales = random_mxfp4(shape[0], shape[2], shape[1], device=device)
        return {f"{name}_blocks": codes.unflatten(2, (-1, 16)), f"{name}_scales": scales}
    if last.endswith("_proj"):
        parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        stems = (f"{stem}.{expert}.{part}" for expert in range(shape[0]) for part in parts)
        return {key: x for stem in stems for key, x in compressed(stem, shape[1] // len(parts), shape[2]).items()}
    if not is_gpt_oss and name.endswith("_proj.weight"):
        return compressed(stem, *shape)
    mean, spread = (1, 0) if "norm" in name else (0, 1 if "embed" in name else 0.002 if "o_proj" in name else 0.02)
    return {name: torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(mean, spread)}


def write_checkpoint(config: Any, quantization: dict, folder: Path, device: str) -> None:
    """A shard for each layer."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shards: dict[str, list] = {}
    for name, parameter in model.named_parameters():
        shards.setdefault(".".join(name.split(".")[:3]) + ".safetensors", []).append((name, parameter.shape))
    files: dict[str, str] = {}
    kind = config.model_type == "gpt_oss", quantization == NVFP4
    torch.manual_seed(0)
    for file, members in tqdm(shards.items(), "Writing", disable=None, leave=False):
        groups = (_tensors(name, shape, *kind, device) for name, shape in members)
        tensors = {key: x for group in groups for key, x in group.items()}
        save_file(tensors, folder / file, {"format": "pt"})
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    marks = {"dtype": "bfloat16", "architectures": [type(model).__name__], "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config.to_dict() | marks))


def write_tokenizer(size: int, folder: Path) -> None:
    """A word for each token, so that a server has text to read and to write."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{token}": token for token in range(size)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path, help="a new one")
    options = parser.parse_args()
    if options.folder.exists():
        parser.error(f"{options.folder} exists")
    options.folder.mkdir(parents=True)
    config, quantization = MODELS[options.model]()
    write_checkpoint(config, quantization, options.folder, "cuda" if torch.cuda.is_available() else "cpu")
    write_tokenizer(config.vocab_size, options.folder)


if __name__ == "__main__":
    main()
