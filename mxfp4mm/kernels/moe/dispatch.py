"""From a call to the plans that serve it on a device."""

import functools

import torch
from torch import Tensor

from .. import hopper
from ..common.base import aligned, cdiv
from ..dispatch import architecture_of, has_hopper_kernels
from ..portable.experts import choose_general_experts
from . import sort
from .in_torch import run_in_torch
from .launches import localizing
from .plan import Config, Run, build
from .problem import Batch, Mixture, Weights
from .scratch import Scratch
from .stages import build_stages

SCRATCH_BYTES = 2**31  # for the rows of one piece of a batch, whose offsets then fit 32 bits


def choose(mixture: Mixture, architecture: str) -> Config:
    if has_hopper_kernels(architecture):
        return hopper.choose_experts(mixture)
    return choose_general_experts(mixture, architecture == "hip:gfx950")


def build_for(mixture: Mixture, config: Config) -> Run:
    return (build_stages if mixture.is_adapted else build)(mixture, config)


def warming_tokens(device: torch.device, longest: Mixture, above: int) -> list[int]:
    """Batches that compile all that those from `above` to the `longest` need."""
    architecture, shortest = architecture_of(device), {}
    for tokens in range(longest.tokens, above, -1):
        mixture = longest._replace(tokens=tokens)
        config = choose(mixture, architecture)
        shortest[config._replace(handed=0), sort.programs_for(mixture.choices) > 1] = tokens
    return sorted(shortest.values())


@functools.lru_cache(maxsize=4096)
def plan_for(device: torch.device, mixture: Mixture) -> Run:
    """`device` must be current."""
    if (architecture := architecture_of(device)) == "cpu":
        return functools.partial(run_in_torch, mixture)
    return build_for(mixture, choose(mixture, architecture))


def most_tokens(mixture: Mixture) -> int:
    """Those of a piece. Multiples of 16 keep each aligned."""
    return max(SCRATCH_BYTES // (2 * mixture.top_k * (mixture.hidden + mixture.inner + 128)) // 16, 1) * 16


def localize(ids: Tensor, expert_map: Tensor) -> Tensor:
    """The int32 numbers that a rank's int32 `expert_map` gives its experts, and -1 for any other id."""
    if not ids.numel() or (architecture := architecture_of(ids.device)) == "cpu":
        return expert_map[ids.long().clamp(0, len(expert_map) - 1)].where((ids >= 0) & (ids < len(expert_map)), -1)
    local_ids, pdl = torch.empty(ids.shape, dtype=torch.int32, device=ids.device), has_hopper_kernels(architecture)
    with torch.accelerator.device_index(ids.device.index):
        start = localizing(ids.device, ids.dtype, ids.numel(), len(expert_map), pdl)
        start(aligned(ids), aligned(expert_map), local_ids)
    return local_ids


def run(
    mixture: Mixture, batch: Batch, up: Weights, down: Weights, out: Tensor, workspace: Tensor | None = None
) -> None:
    """Write `out`, which has the shape of x without padding. A long batch goes in even pieces."""
    if mixture.choices == 0:
        out.zero_()
        return
    x, ids, weights, x_scales, adapter = batch
    if x_scales is not None and x_scales.data_ptr() % 16:
        x_scales = x_scales.clone()
    batch = Batch(aligned(x), aligned(ids), weights if weights is None else aligned(weights), x_scales, adapter)
    up, down = (
        Weights(aligned(codes), aligned(scales), bias if bias is None else aligned(bias))
        for codes, scales, bias in (up, down)
    )
    pieces = 1 if mixture.capacity else cdiv(mixture.tokens, most_tokens(mixture))
    with torch.accelerator.device_index(x.device.index):
        if pieces == 1 or (adapter and pieces == 2):  # An adapter needs it whole, and its offsets still fit.
            return plan_for(x.device, mixture)(batch, up, down, out, Scratch(x.device, workspace))
        if adapter:
            raise ValueError(f"an adapter allows {2 * most_tokens(mixture)} tokens, got {mixture.tokens}")
        tokens = 16 * cdiv(mixture.tokens, 16 * pieces)
        for first in range(0, mixture.tokens, tokens):
            piece = slice(first, first + tokens)
            plan = plan_for(x.device, mixture._replace(tokens=len(x[piece])))
            part = Batch(*(tensor if tensor is None else tensor[piece] for tensor in batch[:4]))  # type: ignore[arg-type]
            plan(part, up, down, out[piece], Scratch(x.device, workspace))
