"""Our experts as one of vLLM's modular kernels, so that vLLM's own exchange of tokens runs around them."""

import weakref
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from ...kernels.common.base import cdiv
from ...kernels.moe.problem import Mixture, Weights
from .. import layers

_Layout = modular_kernel.FusedMoEActivationFormat


class _Experts(modular_kernel.FusedMoEExpertsModular):
    longest: Mixture

    # Only vLLM's own choice among its kernels asks these. `policy.py` has answered them.
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = staticmethod(lambda *_: True)
    _supports_activation = _supports_parallel_config = staticmethod(lambda *_: True)

    def serve(self, layer: Any, longest: Mixture) -> None:
        self.layer, self.longest = weakref.ref(layer), longest

    def _tensors(self, w1: Tensor, w2: Tensor) -> layers.ExpertLayer:
        """vLLM may move or swap them, so they are looked up for each call."""
        layer: Any = self.layer()
        biases = (layer.w13_bias, layer.w2_bias) if self.moe_config.has_bias else (None, None)
        up, down = Weights(w1, layer.w13_weight_scale, biases[0]), Weights(w2, layer.w2_weight_scale, biases[1])
        return layers.ExpertLayer(self.longest, up, down)

    def _workspace(self, longest: Mixture, tokens: int) -> tuple[int]:
        """It is the second, since vLLM may lay the output over the first."""
        return (cdiv(layers.workspace_bytes(longest, tokens), longest.dtype.itemsize),)


class _LoRA:
    """vLLM's kernels for the adapters, between our stages."""

    def __init__(self, experts: "StandardExperts", x: Tensor, ids: Tensor, expert_map: Tensor | None, **common: Any):
        self.experts, self.context = experts, experts._lora_context
        self.of_up = {"x": x, "topk_ids": ids, "expert_map": expert_map}
        self.common = common | {"num_tokens": len(x), "top_k_num": ids.shape[1]}

    def after_up(self, sums: Tensor) -> None:
        self.tables = self.experts.apply_w13_lora(self.context, y=sums.flatten(0, 1), **self.of_up, **self.common)

    def after_down(self, results: Tensor, gated: Tensor) -> None:
        names = "sorted_token_ids_lora", "expert_ids_lora", "num_tokens_post_padded_lora", "token_lora_mapping"
        tables = dict(zip(names, self.tables, strict=True))
        self.experts.apply_w2_lora(self.context, y=results, x=gated.contiguous(), **tables, **self.common)


class StandardExperts(LoRAExpertsMixin, _Experts):
    """A row for each token. Rows whose ids are all -1 may hold anything."""

    activation_format = staticmethod(lambda: _Layout.PaddedStandard)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, topk: int, *_: Any, **__: Any) -> tuple:
        return (0,), self._workspace(self.longest._replace(top_k=topk), M), (M, K)

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        workspace2: Tensor,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        lora = self._lora_context and _LoRA(
            self, hidden_states, topk_ids, expert_map, topk_weights=weights, w1=w1, w2=w2
        )
        options = {"expert_map": expert_map, "x_scales": a1q_scale, "workspace": workspace2}
        layers.run_experts(self._tensors(w1, w2), hidden_states, topk_ids, weights, output, adapter=lora, **options)


class BatchedExperts(_Experts):
    """Rows for each expert. The exchange applies the routing weights."""

    activation_format = staticmethod(lambda: _Layout.BatchedExperts)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any, **__: Any) -> tuple:
        return (0,), self._workspace(self.longest._replace(capacity=M), M), (self.longest.experts, M, K)

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_ids: Tensor,
        a1q_scale: Tensor | None,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        counts, tokens = expert_tokens_meta.expert_num_tokens, len(topk_ids) * self.num_dispatchers
        options = {"x_scales": a1q_scale, "workspace": workspace2}
        layers.run_batched_experts(self._tensors(w1, w2), hidden_states, counts, tokens, output, **options)
