"""vLLM's method for a rank's experts. vLLM routes, exchanges tokens, adds the ranks, and runs the shared experts."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.utils import replace_parameter

from ...experts import Experts, pack_experts
from ...kernels.common.base import cdiv
from ...kernels.moe import dispatch
from ...kernels.moe.problem import Mixture
from .gates import gate_of

_PROJECTIONS = ("w13", "w2")


@functools.cache  # A model's layers are alike.
def _compiled_batches(device: torch.device, longest: Mixture) -> list[int]:
    batches = dispatch.warming_tokens(device, longest)
    dispatch.compile_ahead(device, (longest._replace(tokens=tokens) for tokens in batches))
    return batches


class Mxfp4mmMoEMethod(Mxfp4MoEMethod):
    """vLLM's own class makes and fills the row-major parameters. We shuffle them under the same names."""

    supports_pre_processed_weights = supports_eplb = is_monolithic = False
    topk_indices_dtype = torch.int32

    def __init__(self, moe: Any, codes_name: str, activation_bits: int) -> None:
        with skip_checkpoint_backend_selection():
            super().__init__(moe)
        self.experts_cls = None
        self.codes_name, self.activation_bits = codes_name, activation_bits
        batch = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        self.most_tokens = (batch + moe.sp_size - 1) * moe.dp_size * moe.pcp_size

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size: int, *_: Any) -> tuple[int, int]:
        """A rank gets whole groups of 32, so the last may get fewer than the others."""
        self.moe.tp_shard_with_padding = intermediate_size % 32 != 0
        return hidden_size, 32 * cdiv(intermediate_size, 32)

    def create_weights(self, layer: Any, **options: Any) -> None:
        super().create_weights(layer, **options)
        for name in _PROJECTIONS:
            layer.register_parameter(f"{name}_{self.codes_name}", layer._parameters.pop(f"{name}_weight"))
            if self.moe.has_bias:
                bias = getattr(layer, f"{name}_bias")
                bias.data = bias.data.to(options["params_dtype"])
        gate, interleaved = gate_of(self.moe)  # type: ignore[misc]
        sizes = self.num_experts, self.hidden_size, self.intermediate_size
        # vLLM may move or swap the tensors, so they stay its layer's, and this has none.
        self.experts = Experts(
            *sizes,
            device="meta",
            gate=gate,
            interleaved=interleaved,
            activation_bits=self.activation_bits,
            total_experts=self.moe.num_experts,
        )

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """None of vLLM's kernels needs one."""

    def process_weights_after_loading(self, layer: Any) -> None:
        for name in _PROJECTIONS:
            keys = f"{name}_{self.codes_name}", f"{name}_weight_scale"
            for key, tensor in zip(keys, pack_experts(*(getattr(layer, key).data for key in keys)), strict=True):
                replace_parameter(layer, key, tensor)
        self.first_expert = 0 if layer.expert_map is None else layer.expert_map.tolist().index(0)
        if layer.w2_weight_scale.is_cuda:
            self._compile_kernels(layer)

    def _compile_kernels(self, layer: Any) -> None:
        ours, dtype, device = self.experts, layer.params_dtype, layer.w2_weight_scale.device
        sizes = layer.top_k, ours.num_experts, self.moe.num_experts, ours.hidden_size, ours.intermediate_size
        types = dtype, torch.int32, torch.float32, *[dtype if self.moe.has_bias else None] * 2
        longest = Mixture(self.most_tokens, *sizes, *gate_of(self.moe), ours.activation_bits, *types)  # type: ignore[misc, call-arg]
        for tokens in _compiled_batches(device, longest):
            routes = torch.full((tokens, layer.top_k), -1, device=device)
            self.apply(layer, routes.new_zeros((tokens, ours.hidden_size), dtype=dtype), routes, routes)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        ids, weights = topk_ids.int(), topk_weights.float()  # One compiled kernel serves all routers.
        if self.first_expert:
            ids = ids - self.first_expert
        if layer.apply_router_weight_on_input:
            if ids.shape[1] != 1:
                raise ValueError(f"a routing weight on the input needs one choice for each token, got {ids.shape[1]}")
            x, weights = x * weights.to(x.dtype), torch.ones_like(weights)
        packed = [
            getattr(layer, f"{name}_{kind}") for name in _PROJECTIONS for kind in (self.codes_name, "weight_scale")
        ]
        biases = (layer.w13_bias, layer.w2_bias) if self.moe.has_bias else (None, None)
        return self.experts._forward_with(packed, biases, x, ids, weights)
