"""One rank of `test_experts.py`: whole models through vLLM's loader, and layers of models too large to build."""

import contextlib
import functools
import json
import os
from unittest import mock

import torch
from safetensors.torch import load_file
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.model_loader import get_model, get_model_loader
from vllm.model_executor.model_loader.reload import lifecycle
from vllm.model_executor.model_loader.utils import initialize_model

from mxfp4mm.serving.vllm import plugin

from .test_experts import CHOICES, LAYERS, MODELS, OTHER_MODELS, SPLITS, layer_inputs


@contextlib.contextmanager
def _serving(folder, split="tensor", **options):
    """vLLM's settings, as a user's arguments give them."""
    parallel = {"tensor_parallel_size": 2, "enable_expert_parallel": split == "expert"}
    arguments = EngineArgs(
        str(folder), skip_tokenizer_init=True, enforce_eager=True, max_model_len=64, **parallel | options
    )
    settings = arguments.create_engine_config()
    with set_current_vllm_config(settings), set_forward_context(None, settings):
        yield settings


@contextlib.contextmanager
def _logged():
    """Our lines of the log, once the block has ended."""
    lines = []
    with mock.patch.object(plugin, "logger") as logger:
        yield lines
    lines += [f"{level.upper()} {arguments[0] % arguments[1:]}" for level, arguments, _ in logger.method_calls]


def _load(settings):
    with _logged() as lines:
        model = get_model(vllm_config=settings)
    return model, lines


def _run(experts, hidden):
    return experts(*layer_inputs(hidden, 4))[:, :hidden]


def _whole_model(folder, split):
    with _serving(folder, split) as settings:
        model, lines = _load(settings)
        output = _run(model.model.layers[0].mlp.experts, settings.model_config.get_hidden_size())
        return {"output": output, "log": lines, "name": settings.model_config.quantization}


def _reloaded(folder, mode):
    """A model that started with other weights, and whether its tensors stayed where a graph would have them."""
    with mock.patch.dict(os.environ, VLLM_RELOAD_MODE=mode), _serving(folder.with_suffix(".other")) as settings:
        model = _load(settings)[0]
        before = [tensor.data_ptr() for tensor in model.parameters()]
        settings.model_config.model = str(folder)
        lifecycle.start_reload(model)
        model.load_weights(get_model_loader(settings.load_config).get_all_weights(settings.model_config, model))
        lifecycle.finish_reload(model, settings.model_config, torch.device("cpu"))
        layer, hidden = model.model.layers[0], settings.model_config.get_hidden_size()
        output, stayed = _run(layer.mlp.experts, hidden), before == [tensor.data_ptr() for tensor in model.parameters()]
        linear = layer.self_attn.qkv_proj(layer_inputs(hidden, 4)[0])[0]
    with _serving(folder) as settings:
        fresh = _load(settings)[0].model.layers[0].self_attn.qkv_proj(layer_inputs(hidden, 4)[0])[0]
    return {"output": output, "stayed": stayed, "linear is right": torch.equal(linear, fresh)}


class _Shared(torch.nn.Module):
    """A shared expert that gives a 1,024th of its input, once the ranks are added."""

    def forward(self, x):
        return x / 2048


def _layer(root, name, split):
    options, codes = LAYERS[name][1], "weight_packed" if name == "compressed-tensors" else "weight"
    with _serving(root / name, split) as settings:
        layer = FusedMoEFactory(
            4, 2, 64, 96, params_dtype=torch.bfloat16, quant_config=settings.quant_config,
            prefix="model.layers.0.mlp.experts", shared_experts=_Shared(), **options,
        )  # fmt: skip
        tensors = load_file(root / "experts.safetensors").items()
        list(layer.load_weights((key.replace("codes", codes), tensor) for key, tensor in tensors))
        method = layer.routed_experts.quant_method
        method.process_weights_after_loading(layer.routed_experts)
        return {"output": _run(layer, 64), "name": settings.model_config.quantization, "bits": method.activation_bits}


def _biased(root):
    """Half of 96 is padded to 64, so the ranks' shares of the weights start at 0 and 64."""
    with _serving(root / "compressed-tensors") as settings:
        build = {"params_dtype": torch.bfloat16, "quant_config": settings.quant_config, "has_bias": True}
        layer = FusedMoEFactory(4, 2, 64, 96, prefix="model.layers.0.mlp.experts", **build)
        tensors = load_file(root / "experts.safetensors") | load_file(root / "biases.safetensors")
        list(layer.load_weights((key.replace("codes", "weight_packed"), tensor) for key, tensor in tensors.items()))
        layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)
        return _run(layer, 64)


def _choice(folder, environment, options):
    """Our lines of the log. vLLM has no MXFP4 kernel on this CPU, so building stops where it is asked."""
    from vllm.model_executor.layers.linear import QKVParallelLinear

    with mock.patch.dict(os.environ, environment), _serving(folder, **options) as settings, _logged() as lines:
        build = {"params_dtype": settings.model_config.dtype, "quant_config": settings.quant_config}
        with mock.patch.object(type(settings.quant_config), "vllms_method", side_effect=NotImplementedError):
            with contextlib.suppress(NotImplementedError):
                QKVParallelLinear(64, 32, 2, prefix="model.layers.0.self_attn.qkv_proj", **build)
            with contextlib.suppress(NotImplementedError):
                FusedMoEFactory(4, 2, 64, 96, prefix="model.layers.0.mlp.experts", **build)
        try:
            settings.quant_config.mxfp4mm_ledger.finish()
        except RuntimeError as error:
            lines.append(f"ERROR {error}")
    return lines


def _other_model(folder):
    from mxfp4mm.serving.vllm import configs

    configs.register_configs()  # Only a process's first model is looked at.
    try:
        with _serving(folder, load_format="dummy") as settings, _logged() as lines:
            initialize_model(settings)
            if ledger := getattr(settings.quant_config, "mxfp4mm_ledger", None):
                ledger.finish()
    except ValueError as error:
        return [str(error)]
    return lines


def _cache_key(**environment):
    with mock.patch.dict(os.environ, environment):
        return json.dumps(envs.compile_factors(), default=str)


def report(root):
    mixture = root / "qwen3_moe"
    jobs = {
        **{(name, split): functools.partial(_whole_model, root / name, split) for name in MODELS for split in SPLITS},
        **{(name, split): functools.partial(_layer, root, name, split) for name in LAYERS for split in SPLITS},
        **{mode: functools.partial(_reloaded, mixture, mode) for mode in ("layerwise", "direct")},
        **{name: functools.partial(_choice, mixture, *choice[:2]) for name, choice in CHOICES.items()},
        **{name: functools.partial(_other_model, root / name) for name in OTHER_MODELS},
        "biased": functools.partial(_biased, root),
        "cache keys": lambda: [_cache_key(MXFP4MM_VLLM_ACTIVATION_BITS=bits) for bits in ("", "8")],
    }
    return {key: job() for key, job in jobs.items()}
