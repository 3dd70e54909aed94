"""One rank of `test_parallel.py`. Each has tokens of its own."""

import contextlib
from unittest import mock

import torch
from safetensors.torch import load_file
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.eplb.eplb_communicator import create_eplb_communicator
from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.models.deepseek_v41.quant_config import DeepseekV4FP8Config

from .test_parallel import EXPERTS, HIDDEN, INNER, PLACEMENTS, TOKENS, rank_inputs, routes_of

DATA_PARALLEL = True
register_quantization_config("deepseek_v4_fp8")(DeepseekV4FP8Config)  # as vLLM does on CUDA


class _ByTokenId(BaseRouter):
    """As DeepSeek-V4's hash and image routing, whose own kernels need a GPU, it reads each row's token."""

    routing_method_type = None
    physical = torch.arange(EXPERTS)

    def _compute_routing(self, hidden_states, router_logits, indices_type, *, input_ids=None):
        assert len(input_ids) == len(hidden_states)
        ids, weights = routes_of(input_ids)
        return weights, self.physical[ids]

    def _validate_eplb_state(self):
        """vLLM's kernel that maps ids needs a GPU too, so `physical` stands in."""

    def _apply_eplb_mapping(self, topk_ids):
        return topk_ids


@contextlib.contextmanager
def _layer(root, parallel, **options):
    arguments = EngineArgs(str(root), skip_tokenizer_init=True, enforce_eager=True, max_model_len=64)
    settings, rank = arguments.create_engine_config(), distributed.get_dp_group().rank_in_group
    vars(settings.parallel_config).update(data_parallel_size=2, data_parallel_rank=rank, **parallel)
    counts = torch.tensor(TOKENS, dtype=torch.int32)
    with set_current_vllm_config(settings), set_forward_context(None, settings, TOKENS[rank], counts):
        layer = FusedMoEFactory(
            EXPERTS, 2, HIDDEN, INNER, params_dtype=torch.bfloat16, quant_config=settings.quant_config,
            prefix="model.layers.0.ffn.experts", router=_ByTokenId(2, EXPERTS), swiglu_limit=10.0, **options,
        )  # fmt: skip
        list(layer.load_weights(load_file(root / "experts.safetensors").items()))
        layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)
        yield layer


def _run(layer, rank=None):
    x, tokens = rank_inputs(distributed.get_dp_group().rank_in_group if rank is None else rank)
    return layer(x, torch.zeros((len(x), EXPERTS)), input_ids=tokens)


@mock.patch("torch.accelerator.current_stream", mock.Mock())
def _balanced(root):
    """Two experts are held twice. vLLM's own code then moves them about, between the ranks too."""
    outputs, group = [], distributed.get_ep_group()
    parallel = {"enable_expert_parallel": True, "enable_eplb": True}
    with _layer(root, parallel, enable_eplb=True, num_redundant_experts=2) as layer:
        weights = list(layer.get_expert_weights())
        spare = [torch.empty_like(weight) for weight in weights]
        mover = create_eplb_communicator(group, "torch_gloo", [weights], spare)
        for old, new in zip(PLACEMENTS[:1] + PLACEMENTS, PLACEMENTS, strict=False):
            rearrange_expert_weights_inplace(*torch.tensor([[old], [new]]), [weights], spare, group.cpu_group, mover)
            layer.router.physical = torch.tensor([len(new) - 1 - new[::-1].index(e) for e in range(EXPERTS)])
            outputs.append(_run(layer))
    return outputs


def _batched(root):
    """DeepEP needs several GPUs. vLLM's reference for its layout gives each rank the rows of its experts instead."""
    exchange = BatchedPrepareAndFinalize(64, EXPERTS // 2, 1, distributed.get_dp_group().rank_in_group)
    parallel = {"enable_expert_parallel": True, "all2all_backend": "alltoall_batched"}
    with (
        mock.patch(
            "vllm.model_executor.layers.fused_moe.oracle.base.maybe_make_prepare_finalize", return_value=exchange
        ),
        _layer(root, parallel) as layer,
    ):
        x, tokens = rank_inputs(0)
        ids, weights = routes_of(tokens)
        method = layer.routed_experts.quant_method
        return type(method.moe_kernel.fused_experts).__name__, method.apply(
            layer.routed_experts, x, weights, ids, None, None
        )


def _gather(_, tensors, dim, sizes):
    """vLLM has these two collectives only for GPUs."""
    torch.distributed.all_gather_object(everyone := [None] * len(sizes), tensors)
    return [torch.cat(parts) for parts in zip(*everyone, strict=True)]


def _reduce_scatter(communicator, tensor, dim, sizes):
    torch.distributed.all_reduce(total := tensor.float())
    return total.split(sizes)[communicator.rank_in_group].to(tensor.dtype)


@mock.patch.multiple(CpuCommunicator, all_gatherv=_gather, reduce_scatterv=_reduce_scatter)
def report(root):
    found = {}
    for name, is_split in (("data", False), ("data and expert", True)):
        with _layer(root, {"enable_expert_parallel": is_split}) as layer:
            found[name] = _run(layer)
            found["config"] = [kind.__module__ for kind in type(layer.routed_experts.quant_config).__mro__]
    return found | {"balanced": _balanced(root), "batched": _batched(root)}
