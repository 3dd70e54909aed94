"""How any engine runs a layer of experts whose tensors it holds itself."""

import functools
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import pad

from ..kernels.common.rows import FP8_BLOCK
from ..kernels.moe import dispatch, scratch
from ..kernels.moe.problem import Adapter, Batch, Mixture, Weights
from .rounding import as_served


class ExpertLayer(NamedTuple):
    """A rank's share. `longest` describes its longest batch."""

    longest: Mixture
    up: Weights
    down: Weights


@functools.lru_cache(maxsize=4096)
def workspace_bytes(longest: Mixture, tokens: int) -> int:
    """What a batch of up to `tokens` needs."""
    pieces = 2 if longest.is_adapted else 1
    return scratch.workspace_bytes(longest._replace(tokens=min(tokens, pieces * dispatch.most_tokens(longest))))


def _require_scales(mixture: Mixture, x: Tensor, x_scales: Tensor | None) -> None:
    wanted = [*x.shape[:-1], x.shape[-1] / FP8_BLOCK.value] if x.itemsize == 1 else None
    if (found := None if x_scales is None else list(x_scales.shape)) != wanted:
        raise ValueError(f"x is {x.dtype} {list(x.shape)}, so its scales must be {wanted}, got {found}")
    if wanted and (mixture.activation_bits != 8 or mixture.is_adapted):
        raise ValueError("x may only come as FP8 to experts with 8-bit activations and no adapter")


def run_experts(
    layer: ExpertLayer,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    out: Tensor,
    *,
    expert_map: Tensor | None = None,
    x_scales: Tensor | None = None,
    workspace: Tensor | None = None,
    adapter: Adapter | None = None,
) -> None:
    """Write `out` [tokens, hidden]. `expert_map` gives the rank's own number for each id, or -1."""
    _require_scales(layer.longest, x, x_scales)
    ids = ids if expert_map is None else dispatch.localize(ids, expert_map)
    mixture = layer.longest._replace(
        tokens=len(x), top_k=ids.shape[1], id_type=ids.dtype, weight_type=weights.dtype, is_fp8=x_scales is not None
    )
    x = pad(x, (0, -mixture.hidden % 64)) if mixture.hidden % 64 else x
    dispatch.run(as_served(mixture), Batch(x, ids, weights, x_scales, adapter), layer.up, layer.down, out, workspace)


def run_batched_experts(
    layer: ExpertLayer,
    x: Tensor,
    counts: Tensor,
    likely_tokens: int,
    out: Tensor,
    *,
    x_scales: Tensor | None = None,
    workspace: Tensor | None = None,
) -> None:
    """`x` and `out` are [experts, capacity, hidden]. Only each expert's first `counts` rows are read and written.

    No routing weight is applied. `likely_tokens`, which are those of all ranks, only guide the choice of tiles.
    """
    _require_scales(layer.longest, x, x_scales)
    if layer.longest.hidden % 64:
        raise ValueError(f"the batched layout needs a hidden size that 64 divides, got {layer.longest.hidden}")
    mixture = layer.longest._replace(
        tokens=min(max(likely_tokens, 1), x.shape[1]),
        capacity=x.shape[1],
        id_type=counts.dtype,
        weight_type=None,
        is_fp8=x_scales is not None,
    )
    dispatch.run(as_served(mixture), Batch(x, counts, None, x_scales), layer.up, layer.down, out, workspace)
