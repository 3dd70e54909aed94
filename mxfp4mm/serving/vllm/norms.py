"""Our norm, as a provider of vLLM's operator. vLLM's own fusions come first, and we get the norms that they leave."""

import torch
from torch import Tensor
from vllm.ir.ops import fused_add_rms_norm

from ...kernels.hopper import WIDEST_NORM
from ..norm import add_norm
from ..report import Report
from ..trials import norm_trials

_PRIORITY = ["mxfp4mm", "native"]
_warmed: set[tuple[int, torch.dtype]] = set()


def _fits(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    if weight is None or variance_size is not None or (weight.numel(), x.dtype) not in _warmed:
        return False
    return x.dtype == x_residual.dtype == weight.dtype and x.shape == x_residual.shape and x.shape[-1:] == weight.shape


@fused_add_rms_norm.register_impl(_PRIORITY[0], supports_args=_fits)
def _provide(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return add_norm(x, x_residual, weight, epsilon)


def take_norms(report: Report, projection: Tensor) -> None:
    """Those as wide as the input of the `projection`'s weights, where torch.compile would else write their kernels."""
    like = projection.shape[1], projection.dtype
    if like[0] <= WIDEST_NORM and fused_add_rms_norm.get_priority() in (_PRIORITY, _PRIORITY[1:]):
        report.warm_up("norms", projection.device, norm_trials, like)
        report.taken["with their residuals"]["layers' norms"] += 1
        _warmed.add(like)
        fused_add_rms_norm.set_default(_PRIORITY)
