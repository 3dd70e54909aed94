"""The one rank of `test_models.py`: vLLM's own blocks of experts, with their own gates and routers."""

import contextlib
import functools
import os
import traceback
from unittest import mock

import torch
from safetensors.torch import load_file
from vllm.compilation.decorators import support_torch_compile
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import get_current_vllm_config
from vllm.ir.ops import fused_add_rms_norm
from vllm.lora.layers import FusedMoEWithLoRA, LoRAMapping
from vllm.lora.punica_wrapper import get_punica_wrapper
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.models.deepseek_v4.nvidia import model as v4
from vllm.models.deepseek_v41.nvidia import model as v41
from vllm.models.deepseek_v41.quant_config import DeepseekV4FP8Config
from vllm.models.kimi_k3.nvidia import model as kimi
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from mxfp4mm.serving import dense, norm
from mxfp4mm.serving.vllm import norms, plugin, routers
from mxfp4mm.serving.vllm.dense import offer_dense

from ..engines.in_vllm import serving
from ..engines.ranks import logged
from .test_models import EXPERTS, HIDDEN, INNER, ROUTERS, adapters, block_inputs

DEVICE = "cpu" if current_platform.is_cpu() else "cuda"
register_quantization_config("deepseek_v4_fp8")(DeepseekV4FP8Config)  # as vLLM does on CUDA
BLOCKS = {
    "deepseek_v4": lambda settings, prefix: v4.DeepseekV4MoE(settings, prefix, num_hash_layers=1),
    "deepseek_v41": v41.DeepseekV4MoE,
    "kimi_k3": lambda settings, prefix: kimi.KimiMoE(
        settings.model_config.hf_text_config, settings, settings.quant_config, prefix
    ),
}


@contextlib.contextmanager
def _built(root, name, build, **options):
    """A module with random weights, but for its experts, and the log."""
    with serving(root / name, tensor_parallel_size=1, max_num_batched_tokens=64, max_num_seqs=8, **options) as settings:
        with logged(plugin) as lines, set_default_torch_dtype(torch.bfloat16), torch.device(DEVICE):
            vars(settings.model_config.hf_config)["n_shared_experts"] = None
            module = build(settings, "model.layers.0.mlp")
            torch.manual_seed(0)
            for parameter in module.parameters():
                if parameter.is_floating_point():
                    parameter.normal_(0, 0.002)
                elif parameter.dtype == torch.uint8:
                    parameter.fill_(120)
            runner = getattr(module, "experts", module)
            if experts := getattr(runner, "routed_experts", None):
                names = experts.ckpt_gate_proj_name, experts.ckpt_up_proj_name, experts.ckpt_down_proj_name
                codes = experts.quant_method.naming.codes
                tensors = load_file(root / "experts.safetensors").items()
                list(runner.load_weights((key.format(*names, codes=codes), tensor) for key, tensor in tensors))
            (experts or module).quant_method.process_weights_after_loading(experts or module)
            settings.quant_config.mxfp4mm_ledger.finish()
        yield module, lines


def _sqrtsoftplus(router_logits, top_k, input_ids, hash_indices_table, **_):
    """vLLM has this only in its build for CPUs."""
    ids = router_logits.topk(top_k).indices if hash_indices_table is None else hash_indices_table[input_ids]
    return router_logits.gather(1, ids.long()).softmax(1), ids.int()


@mock.patch("vllm.model_executor.layers.fused_moe.router.cpu_router._sqrtsoftplus_bias_topk", _sqrtsoftplus)
def _block(root, name):
    x, tokens = (tensor.to(DEVICE) for tensor in block_inputs())
    with _built(root, name, BLOCKS[name]) as (block, lines):
        block.gate.cpu_linear = torch.nn.functional.linear  # as vLLM's build for CPUs sets it
        weights, ids = block.experts.router.select_experts(x, block.gate(x)[0], input_ids=tokens)
        output = block(x) if name == "kimi_k3" else block(x, tokens)
        bits = block.experts.routed_experts.quant_method.activation_bits
    return {"output": output, "ids": ids, "weights": weights, "bits": bits, "log": lines}


def _plain_layer(settings, prefix):
    return FusedMoEFactory(EXPERTS, 2, HIDDEN, INNER, quant_config=settings.quant_config, prefix=f"{prefix}.experts")


def _with_lora(root):
    """Every other token has the adapter."""
    x = block_inputs()[0].to(DEVICE)
    with _built(root, "qwen3_moe", _plain_layer, enable_lora=True) as (layer, _):
        settings, wrapped = get_current_vllm_config(), FusedMoEWithLoRA(layer)
        wrapped.create_lora_weights(1, settings.lora_config, settings.model_config.hf_config)
        wrapped.set_lora(0, *([x.to(DEVICE) for x in side] for side in adapters()))
        punica = get_punica_wrapper(64, 8, DEVICE, lora_config=settings.lora_config)
        wrapped.set_mapping(punica)
        punica.update_metadata(LoRAMapping([row % 2 for row in range(len(x))], [1]), [1], 1, 128)
        return wrapped(x, x[:, :EXPERTS].contiguous())


def _linear(root):
    def build(settings, prefix):
        return ColumnParallelLinear(HIDDEN, HIDDEN, quant_config=settings.quant_config, prefix=f"{prefix}.up_proj")

    with _built(root, "qwen3_moe", build) as (_, lines):
        return lines


@support_torch_compile
class _Norms(torch.nn.Module):
    """Three of a model's norms in a row, and one of another width."""

    def __init__(self, *, vllm_config, prefix="", is_packed=False):
        super().__init__()
        self.experts = _plain_layer(vllm_config, prefix)
        config = vllm_config.quant_config if is_packed else None
        self.qkv_proj = ColumnParallelLinear(1024, 1024, quant_config=config, prefix="qkv_proj", return_bias=False)
        self.qkv_proj.cpu_linear = torch.nn.functional.linear
        self.norms = torch.nn.ModuleList(RMSNorm(width) for width in (1024, 1024, 1024, 512))
        if not is_packed:
            offer_dense(vllm_config.quant_config.mxfp4mm_ledger, self.qkv_proj)

    def forward(self, x: torch.Tensor, residual: torch.Tensor):
        residual = residual.clone()
        for layer in self.norms[:3]:
            x, residual = layer(self.qkv_proj(x), residual)
        return x, residual, self.norms[3](x[:, :512] * 2, x[:, 512:] * 2)[0]


def _compiled_norms(root, is_packed, priority="native", is_hopper=True):
    """The forms in which our kernel was called, the results, and the log."""

    def build(settings, prefix):
        return _Norms(vllm_config=settings, prefix=prefix, is_packed=is_packed)

    compilation = {"mode": 3, "backend": "inductor", "cudagraph_mode": "NONE", "compile_sizes": []}
    with (
        mock.patch.dict(os.environ, VLLM_CACHE_ROOT=str(root / f"{is_packed}-{priority}-{is_hopper}")),
        mock.patch.object(dense, "_gains", return_value=True),
        mock.patch.object(norms, "has_hopper_kernels", return_value=is_hopper),
        mock.patch.object(FixFunctionalizationPass, "__call__"),  # It names kernels that only vLLM's builds have.
        fused_add_rms_norm.set_priority([priority]),
        _built(root, "qwen3_moe", build, enforce_eager=False, compilation_config=compilation) as (block, lines),
    ):
        if is_packed:
            block.qkv_proj.quant_method.process_weights_after_loading(block.qkv_proj)
        for norm_layer in block.norms:
            norm_layer.weight.fill_(1)
        with mock.patch.object(norm, "_outputs", wraps=norm._outputs) as outputs:
            results = block(*torch.randn((2, 5, 1024), device=DEVICE).bfloat16())
    return [(call.args[2] is not None, call.args[5]) for call in outputs.call_args_list], results, "\n".join(lines)


def _norms(root):
    fused_add_rms_norm.register_impl("users")(fused_add_rms_norm.impls["native"].impl_fn)
    return {
        "the user's kernel": [_compiled_norms(root, False), _compiled_norms(root, False, priority="users")],
        "4-bit attention off Hopper": [_compiled_norms(root, True), _compiled_norms(root, True, is_hopper=False)],
    }


def _both_routers(experts, dtype, is_biased, options):
    """The batches that we took, vLLM's ids and weights, and ours. Most tokens have ties."""
    torch.manual_seed(0)
    bias = torch.randn(experts, device=DEVICE).round() / 8 if is_biased else None
    router = create_fused_moe_router(global_num_experts=experts, e_score_correction_bias=bias, **options)
    logits = 3 * torch.randn((8192, experts), device=DEVICE)
    logits = torch.cat([logits, logits.round(), 40 * logits]).to(dtype)
    theirs = router.select_experts(logits, logits)
    router.routing = router.described()
    with mock.patch.object(routers, "route", wraps=routers.route) as route:
        ours = [router.select_experts(some, some) for some in logits.split(256)]
        router.select_experts(logits[:257], logits[:257])
    taken = {len(call.args[1]) for call in route.call_args_list}
    return taken, theirs, [torch.cat(parts) for parts in zip(*ours, strict=True)]


def report(root):
    jobs = {name: functools.partial(_block, root, name) for name in BLOCKS} | {"norms": functools.partial(_norms, root)}
    if DEVICE == "cuda":
        jobs |= {"lora": functools.partial(_with_lora, root), "linear": functools.partial(_linear, root)}
        jobs |= {("router", name): functools.partial(_both_routers, *of) for name, of in ROUTERS.items()}
    found = {}
    for name, job in jobs.items():
        try:
            found[name] = job()
        except Exception:  # One that fails should not hide the others' results.
            traceback.print_exc()
    return found
