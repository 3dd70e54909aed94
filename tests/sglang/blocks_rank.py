"""The one rank of `test_blocks.py`."""

import contextlib
from unittest import mock

import torch
from safetensors.torch import load_file
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.layers.linear import MergedColumnParallelLinear, MergedColumnParallelRepeatedLinear
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.model_loader import loader
from sglang.srt.models import deepseek_v2, kimi_k3, qwen3_next
from sglang.srt.runtime_context import process_model_config

from mxfp4mm.serving import dense
from mxfp4mm.serving.sglang import linear, plugin, policy

from ..engines.in_sglang import DEVICE, serving
from .test_blocks import CHOSEN, EXPERTS, HIDDEN, INNER, fused_weights, tokens

_PREFIX = "model.layers.3.mlp"
TOKENS = tokens().to(DEVICE)


def _deepseek_v4(config, quantization):
    return deepseek_v2.DeepseekV2MoE(config, 3, quantization, _PREFIX, is_deepseek_v4=True)


def _kimi_k3(config, quantization):
    return kimi_k3.KimiK3MoE(config, quantization, _PREFIX, 3)


def _load(module, experts, tensors):
    """As the models' own loaders do."""
    parameters = dict(experts.named_parameters())
    for key, tensor in tensors.items():
        expert, projection, kind = key.split(".")
        shard = {"gate_proj": "w1", "up_proj": "w3" if experts.moe_runner_config.is_gated else "w1"}.get(
            projection, "w2"
        )
        name = f"{'w2' if shard == 'w2' else 'w13'}_{kind}"
        parameters[name].weight_loader(parameters[name], tensor, name, shard_id=shard, expert_id=int(expert))
    loader.DefaultModelLoader.postprocess_weights(module, torch.device(DEVICE))


@contextlib.contextmanager
def _building(folder, default_backend):
    with (
        serving(folder, default_backend=default_backend, disable_radix_cache=True),
        loader.set_default_torch_dtype(torch.bfloat16),
    ):
        model = process_model_config()
        model.is_fp4_experts = True  # SGLang reads that from the weights' files.
        vars(model.hf_text_config)["n_shared_experts"] = None
        with torch.device(DEVICE):
            yield model.hf_text_config, loader._get_quantization_config(model, LoadConfig())


def _block(folder, build, default_backend):
    with _building(folder, default_backend) as settings, mock.patch.object(policy, "is_cuda", return_value=True):
        block, routed = build(*settings), []
        torch.manual_seed(0)
        for parameter in block.gate.parameters():
            parameter.normal_(0, 0.002)
        _load(block, block.experts, load_file(folder / "experts.safetensors"))
        block._forward_shared_experts = lambda *_, **__: None
        block.topk.register_forward_hook(lambda _, __, chosen: routed.append(chosen))
        # Only on CUDA does DeepSeek's block leave the routed scale to the kernel, as we expect.
        with mock.patch.object(deepseek_v2, "_is_xpu", DEVICE == "cpu"):
            output = block(TOKENS)
        return output, routed[0].topk_ids, routed[0].topk_weights


def _without_a_gate(folder):
    with _building(folder, "marlin") as (_, quantization):
        options = {"quant_config": quantization, "prefix": f"{_PREFIX}.experts", "activation": "relu2"}
        layer = FusedMoE(4, 64, 96, 3, 2, is_gated=False, **options)
        _load(layer, layer, load_file(folder / "experts.safetensors"))
        ids, weights = (tensor.to(DEVICE) for tensor in CHOSEN)
        return layer(TOKENS[:, :64], StandardTopKOutput(weights, ids.int(), None))


def _qwen3_nexts_layer(quantization):
    layer = MergedColumnParallelLinear(64, [64, 64], False, quant_config=quantization, prefix="in_proj_qkvz")
    qwen3_next.Qwen3GatedDeltaNet._bind_packed_weight_loaders(layer)
    return layer


def _with_the_models_own_loader(folder):
    """What a fused layer of Qwen3-Next gives after its first load, and after an update."""
    weights = fused_weights(0), fused_weights(1)
    with _building(folder, "marlin") as (_, quantization):
        layer = _qwen3_nexts_layer(quantization)
        for turn, tensors in enumerate(weights):
            for name, tensor in zip(("weight", "weight_scale", "weight_scale_2"), tensors, strict=True):
                (parameter := getattr(layer, name)).weight_loader(parameter, tensor)
            if turn == 0:
                loader.DefaultModelLoader.postprocess_weights(layer, torch.device(DEVICE))
            yield layer(TOKENS[:, :64])[0]


def _loaders_of_compressed_tensors(folder):
    """If only one were the model's, the ranks would split the codes and the scales in different ways."""
    with _building(folder, "auto") as (_, quantization):
        layer = _qwen3_nexts_layer(quantization)
        return {name: getattr(each.weight_loader, "__module__", "") for name, each in layer.named_parameters()}


def _dense_without_a_bias(folder):
    """GLM-5-Next has such a layer, which lacks even the attribute."""
    with _building(folder, "marlin"), mock.patch.object(dense, "_gains", return_value=True):
        layer = MergedColumnParallelRepeatedLinear(1024, [64], [64])
        layer.weight.fill_(1)
        linear.offer_dense(plugin.new_report(), "fused", layer)
        return type(layer.quant_method).__name__, layer(torch.ones((2, 1024))).unique().tolist()


def _objection_to_a_routed_scale(folder):
    with _building(folder, "marlin") as (_, quantization):
        layer = FusedMoE(EXPERTS, HIDDEN, INNER, 3, 2, quant_config=quantization, prefix="experts")
        layer.moe_runner_config.routed_scaling_factor = 2.5
        return policy.objection(layer, "experts", "mxfp4")


def _refusal(folder, tensors):
    with _building(folder, "marlin") as (_, quantization):
        layer = FusedMoE(EXPERTS, HIDDEN, INNER, 3, 2, quant_config=quantization, prefix="experts")
        try:
            _load(layer, layer, tensors)
        except ValueError as error:
            return str(error)


def report(root):
    unpacked = {"0.up_proj.weight": torch.ones((INNER, HIDDEN), dtype=torch.bfloat16)}
    return {
        "deepseek_v4": _block(root / "deepseek_v4", _deepseek_v4, "flashinfer_mxfp4"),
        "kimi_k3": _block(root / "kimi_k3", _kimi_k3, "auto"),
        "ungated": _without_a_gate(root / "ungated"),
        "own loader": list(_with_the_models_own_loader(root / "ungated")),
        "loaders": _loaders_of_compressed_tensors(root / "kimi_k3"),
        "dense": _dense_without_a_bias(root / "ungated"),
        "routed scale": (DEVICE, _objection_to_a_routed_scale(root / "deepseek_v4")),
        "refusals": [_refusal(root / "deepseek_v4", tensors) for tensors in ({}, unpacked)],
    }
