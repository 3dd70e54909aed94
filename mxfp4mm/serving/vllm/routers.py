"""vLLM's routers, with our top-k in place of theirs once we have taken their experts."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.router import fused_topk_bias_router, fused_topk_router, grouped_topk_router
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

from ...kernels.common.base import architecture_of
from ...kernels.dispatch import has_hopper_kernels
from ...kernels.moe.router import Routing, route
from ..ledger import Ledger
from ..trials import router_trials


def _pays(routing: Routing, tokens: int, experts: int) -> bool:
    """Our kernel spends more threads on a token, so it needs room on the card. vLLM's for many sigmoids are slower."""
    return tokens <= 256 or (routing.scoring == "sigmoid" and experts >= 256)


class _Routing:
    """Comes before one of vLLM's routers among a class's bases."""

    routing: Routing | None = None

    def described(self: Any) -> Routing | None:
        """None where vLLM's kernel does more than ours."""
        reads_tokens = getattr(self, "_hash_indices_table", None) is not None or self.bias_vl is not None
        if reads_tokens or bool(getattr(self, "num_fused_shared_experts", 0)):
            return None
        groups, top_groups = getattr(self, "num_expert_group", None), getattr(self, "topk_group", 1)
        if groups and (self.e_score_correction_bias is None or self.scoring_func != "sigmoid"):
            return None  # vLLM then ranks in torch, whose ties fall anywhere.
        scale = float(getattr(self, "routed_scaling_factor", 1))
        options = {"scoring": self.scoring_func, "renormalize": bool(self.renormalize), "scale": scale}
        return Routing(self.top_k, groups=groups, top_groups=top_groups, **options)

    def _compute_routing(
        self: Any, hidden_states: Tensor, router_logits: Tensor, indices_type: torch.dtype | None, **rest: Any
    ) -> tuple[Tensor, Tensor]:
        routing = self.routing
        bias: Any = getattr(self, "e_score_correction_bias", None)
        if (
            routing is None
            or not _pays(routing, *router_logits.shape)
            or routing.fault(router_logits.shape[1])
            or (routing.groups and {router_logits.dtype, bias.dtype} != {torch.float32})  # vLLM rounds those scores.
            or not has_hopper_kernels(architecture_of(router_logits.device))
        ):
            return super()._compute_routing(hidden_states, router_logits, indices_type, **rest)  # type: ignore[misc]
        is_padding = get_moe_padding_mask(len(router_logits))
        ids, weights = route(routing, router_logits, bias, is_padding, indices_type or torch.int32)
        return weights, ids


class FusedTopKRouter(_Routing, fused_topk_router.FusedTopKRouter):
    pass


class FusedTopKBiasRouter(_Routing, fused_topk_bias_router.FusedTopKBiasRouter):
    pass


class GroupedTopKRouter(_Routing, grouped_topk_router.GroupedTopKRouter):
    pass


ROUTERS = FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter


def _take(ledger: Ledger, runners: dict[str, Any], name: str) -> None:
    router = getattr(runners.get(name), "router", None)
    if not isinstance(router, _Routing) or not (routing := router.described()):
        return
    moe, device = runners[name].moe_config, runners[name].routed_experts.w2_weight.device
    if has_hopper_kernels(architecture_of(device)) and not routing.fault(moe.num_logical_experts):
        bias_type = getattr(getattr(router, "e_score_correction_bias", None), "dtype", None)
        like = routing, moe.num_logical_experts, moe.router_logits_dtype, bias_type
        ledger.report.warm_up("routers", device, router_trials, like)
        router.routing = routing
        ledger.report.taken["for their top-k"]["routers"] += 1


def offer_router(ledger: Ledger, name: str) -> None:
    """For the experts of that `name`, whose runner does not exist yet."""
    runners = get_current_vllm_config().compilation_config.static_forward_context
    ledger.when_whole.append(functools.partial(_take, ledger, runners, name))
