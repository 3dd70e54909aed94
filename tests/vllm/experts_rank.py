"""One rank of `test_experts.py`: whole models through vLLM's loader, and layers of models too large to build."""

import contextlib
import functools
import json
import os
from unittest import mock

import torch
import vllm
from safetensors.torch import load_file
from vllm import envs
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.linear import ColumnParallelLinear, QKVParallelLinear
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.model_executor.models.utils import StageMissingLayer, no_init_weights

from mxfp4mm.serving import dense
from mxfp4mm.serving.vllm import plugin

from ..engines.in_vllm import load, serving, update
from ..engines.ranks import logged
from .test_experts import CHOICES, LAYERS, MODELS, OTHER_MODELS, SPLITS, layer_inputs

_DRAFTING = {"method": "ngram", "num_speculative_tokens": 1, "prompt_lookup_max": 2}


def _run(experts, hidden):
    return experts(*layer_inputs(hidden, 4))[:, :hidden]


def _whole_model(folder, split):
    with serving(folder, split) as settings:
        model, lines = load()
        output = _run(model.model.layers[0].mlp.experts, settings.model_config.get_hidden_size())
        return {"output": output, "log": lines, "name": settings.model_config.quantization}


def _reloaded(folder, mode):
    """A model that started with other weights, and whether its tensors stayed where a graph would have them."""
    with mock.patch.dict(os.environ, VLLM_RELOAD_MODE=mode), serving(folder.with_suffix(".other")) as settings:
        model = load()[0]
        before = [tensor.data_ptr() for tensor in model.parameters()]
        update(model, folder)
        layer, hidden = model.model.layers[0], settings.model_config.get_hidden_size()
        output, stayed = _run(layer.mlp.experts, hidden), before == [tensor.data_ptr() for tensor in model.parameters()]
        linear = layer.self_attn.qkv_proj(layer_inputs(hidden, 4)[0])[0]
    with serving(folder) as settings:
        fresh = load()[0].model.layers[0].self_attn.qkv_proj(layer_inputs(hidden, 4)[0])[0]
    return {"output": output, "stayed": stayed, "linear is right": torch.equal(linear, fresh)}


class _Shared(torch.nn.Module):
    """A shared expert that gives a 1,024th of its input, once the ranks are added."""

    def forward(self, x):
        return x / 2048


def _layer(root, name, split):
    options, codes = LAYERS[name][1], "weight_packed" if name == "compressed-tensors" else "weight"
    with serving(root / name, split) as settings:
        layer = _small_experts(settings, shared_experts=_Shared(), **options)
        tensors = load_file(root / "experts.safetensors").items()
        list(layer.load_weights((key.replace("codes", codes), tensor) for key, tensor in tensors))
        method = layer.routed_experts.quant_method
        method.process_weights_after_loading(layer.routed_experts)
        return {"output": _run(layer, 64), "name": settings.model_config.quantization, "bits": method.activation_bits}


def _small_experts(settings, **options):
    build = {"params_dtype": torch.bfloat16, "quant_config": settings.quant_config}
    return FusedMoEFactory(4, 2, 64, 96, prefix="model.layers.0.mlp.experts", **build, **options)


def _biased(root):
    """Half of 96 is padded to 64, so the ranks' shares of the weights start at 0 and 64."""
    with serving(root / "compressed-tensors") as settings:
        layer = _small_experts(settings, has_bias=True)
        tensors = load_file(root / "experts.safetensors") | load_file(root / "biases.safetensors")
        list(layer.load_weights((key.replace("codes", "weight_packed"), tensor) for key, tensor in tensors.items()))
        layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)
        return _run(layer, 64)


def _without_a_gate(root):
    with serving(root / "modelopt") as settings:
        layer = _small_experts(settings, activation="relu2_no_mul", ckpt_names=("up_proj", "down_proj", None))
        list(layer.load_weights(load_file(root / "ungated.safetensors").items()))
        layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)
        return _run(layer, 64)


def _scales_all_at_once(root):
    """As Llama 4's loader hands them over. Each row holds its own number."""
    with serving(root / "modelopt") as settings:
        scales = _small_experts(settings).routed_experts.w13_weight_scale
        rows = torch.arange(192, dtype=torch.uint8)[:, None].repeat(4, 1, 4).view(scales.dtype)
        scales.weight_loader(scales, rows, "w13_weight_scale", shard_id="w1", expert_id=0)
        return scales.data.view(torch.uint8)[3, :, 0].tolist()


def _choice(folder, environment, options):
    """Our lines of the log. vLLM has no MXFP4 kernel on this CPU, so building stops where it is asked."""
    with mock.patch.dict(os.environ, environment), serving(folder, **options) as settings, logged(plugin) as lines:
        build = {"params_dtype": settings.model_config.dtype, "quant_config": settings.quant_config}
        with mock.patch.object(type(settings.quant_config), "vllms_method", side_effect=NotImplementedError):
            with contextlib.suppress(NotImplementedError):
                QKVParallelLinear(64, 32, 2, prefix="model.layers.0.self_attn.qkv_proj", **build)
            with contextlib.suppress(NotImplementedError):
                FusedMoEFactory(4, 2, 64, 96, prefix="model.layers.0.mlp.experts", **build)
        settings.quant_config.mxfp4mm_ledger.finish()
    return lines


def _other_model(folder, **options):
    try:
        with serving(folder, load_format="dummy", **options) as settings, logged(plugin) as lines:
            initialize_model(settings)
            settings.quant_config.mxfp4mm_ledger.finish()
    except ValueError as error:
        return [str(error)]
    return lines


def _without_its_tower(folder):
    """As vLLM builds a model for text and images under --language-model-only."""
    with serving(folder) as settings, logged(plugin) as lines:
        model, build = torch.nn.Module(), {"params_dtype": torch.bfloat16, "quant_config": settings.quant_config}
        with no_init_weights(model, functools.partial(StageMissingLayer, "image")):
            model.tower = ColumnParallelLinear(1024, 1024, prefix="lm_head", **build)
        model.o_proj = ColumnParallelLinear(64, 64, prefix="model.layers.0.self_attn.o_proj", **build)
        with mock.patch.object(dense, "architecture_of", return_value="cuda:90"):
            process_weights_after_loading(model, settings.model_config, torch.device("cpu"))
    return lines


def _never_loaded(folder):
    with serving(folder, "expert") as settings:
        experts = _small_experts(settings).routed_experts
        try:
            experts.quant_method.process_weights_after_loading(experts)
        except ValueError as error:
            return str(error)


def _cache_key(**environment):
    with mock.patch.dict(os.environ, environment):
        return json.dumps(envs.compile_factors(), default=str)


def report(root):
    mixture = root / "qwen3_moe"
    jobs = {
        "tower": functools.partial(_without_its_tower, mixture),  # We look at a process's first model by a hook.
        "never loaded": functools.partial(_never_loaded, root / "compressed-tensors"),
        **{(name, split): functools.partial(_whole_model, root / name, split) for name in MODELS for split in SPLITS},
        **{(name, split): functools.partial(_layer, root, name, split) for name in LAYERS for split in SPLITS},
        **{mode: functools.partial(_reloaded, mixture, mode) for mode in ("layerwise", "direct")},
        **{name: functools.partial(_choice, mixture, *choice[:2]) for name, choice in CHOICES.items()},
        **{name: functools.partial(_other_model, root / name) for name in OTHER_MODELS},
        "draft": functools.partial(_other_model, root / "all dense", speculative_config=dict(_DRAFTING)),
        "all at once": functools.partial(_scales_all_at_once, root),
        "biased": functools.partial(_biased, root),
        "ungated": lambda: None if vllm.__version__.startswith("0.35") else _without_a_gate(root),
        "cache keys": lambda: [_cache_key(MXFP4MM_VLLM_ACTIVATION_BITS=bits) for bits in ("", "8")],
    }
    return {key: job() for key, job in jobs.items()}
