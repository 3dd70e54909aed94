"""From a router's logits to each token's experts."""

import torch
from torch import Tensor

from .kernels.common.base import require_tensor
from .kernels.common.problem import FLOAT_TYPES
from .kernels.moe import router
from .ops import is_plain_call


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
    groups: int | None = None,
    top_groups: int = 1,
) -> tuple[Tensor, Tensor]:
    """The int64 ids and fp32 weights [..., top_k] of each token's best experts, as `Experts` takes them.

    `bias` [experts] is added to the scores for the choice alone. With `groups`, only the `top_groups` best count.
    """
    require_tensor("logits", logits, FLOAT_TYPES)
    options: dict = {"scoring": scoring, "renormalize": renormalize, "scale": scale}
    routing = router.Routing(top_k, groups=groups, top_groups=top_groups, **options)
    if fault := routing.fault(logits.shape[-1] if logits.dim() else 0):
        raise ValueError(fault)
    if bias is not None:
        require_tensor("bias", bias, FLOAT_TYPES)
        if (bias.shape, bias.device) != (logits.shape[-1:], logits.device):
            raise ValueError(f"bias must be [{logits.shape[-1]}] on {logits.device}, got {list(bias.shape)}")
    rows = logits.reshape(-1, logits.shape[-1])
    if is_plain_call(rows):
        ids, weights = router.route(routing, rows, bias, id_type=torch.int64)
    else:  # Torch's own steps have gradients, and can be traced.
        ids, weights = router.route_in_torch(routing, rows, bias)
    return ids.view(*logits.shape[:-1], top_k), weights.view(*logits.shape[:-1], top_k)
