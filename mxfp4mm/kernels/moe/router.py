"""From a token's logits to its experts and their weights, in one launch."""

import dataclasses
import functools
import math
import numbers

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from ..common.base import aligned, architecture_of, narrow, power_of_two
from ..common.problem import as_constants
from ..common.rounding import widen
from ..dispatch import has_hopper_kernels
from ..hopper.top_k import ENTRIES, SIZES, WARPS, best_candidates, empty_lists, list_candidates
from .launch import Start, launcher, take_turn

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
MOST_ROUTED = 4096


@dataclasses.dataclass(frozen=True)
class Routing:
    """A token takes the `top_k` experts with the highest score plus bias. Of equals, the first wins.

    With `groups`, only the experts of the `top_groups` best count. A group is as good as the sum of its two best
    experts, or without a bias as its best. The weights are the scores without the bias, times `scale`.
    """

    top_k: int
    _: dataclasses.KW_ONLY
    scoring: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    groups: int | None = None
    top_groups: int = 1

    def __post_init__(self) -> None:
        if self.scoring not in SCORINGS:
            raise ValueError(f"scoring must be one of {SCORINGS}, got {self.scoring!r}")
        counts = self.top_k, self.top_groups, 1 if self.groups is None else self.groups
        if any(type(count) is not int or count < 1 for count in counts) or self.top_groups > counts[2]:
            raise ValueError(f"top_k, top_groups and groups must be counts, with top_groups up to groups; got {self}")
        if not isinstance(self.scale, numbers.Real) or not math.isfinite(self.scale):
            raise ValueError(f"scale must be a finite number, got {self.scale!r}")

    def fault(self, experts: int) -> str:
        """Why it cannot choose among so many `experts`, or ""."""
        groups = self.groups or 1
        if not 0 < experts <= MOST_ROUTED or experts % groups or experts < 2 * groups > 2:
            return f"the experts must be up to {MOST_ROUTED}, and fill {groups} groups evenly; got {experts}"
        eligible = experts // groups * self.top_groups
        return f"top_k={self.top_k} is more than the {eligible} experts to choose from" if self.top_k > eligible else ""


@dataclasses.dataclass(frozen=True)
class _Sizes(Routing):
    members: int = 0  # of a group
    shape: tuple[int, int] = (0, 0)  # groups and members, as powers of two
    places: int = 0  # top_k, as a power of two
    lists_candidates: bool = False


@triton.jit
def _scores(logits: tl.tensor, R: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    """EXACT takes the steps of vLLM's kernels, so that the same scores come out equal."""
    if R.scoring == "softmax":
        powers = libdevice.exp(logits - tl.max(logits)) if EXACT else tl.exp(logits - tl.max(logits))
        scores = powers * tl.div_rn(1.0, tl.sum(powers))
    elif R.scoring == "sqrtsoftplus":
        scores = tl.sqrt(tl.where(logits > 20, logits, tl.log(1 + tl.exp(logits))))
    elif EXACT and R.groups is not None:
        scores = 0.5 * libdevice.tanh(0.5 * logits) + 0.5
    else:
        scores = tl.div_rn(1.0, 1 + tl.exp(-logits))
    return tl.where(scores == scores, scores, 0.0)


@triton.jit
def _in_best_groups(merits: tl.tensor, IS_BIASED: tl.constexpr, R: tl.constexpr) -> tl.tensor:
    best, first = tl.max(merits, 1, return_indices=True)
    if IS_BIASED:
        best += tl.max(tl.where(tl.arange(0, merits.shape[1])[None, :] == first[:, None], -float("inf"), merits), 1)
    group = tl.arange(0, merits.shape[0])
    ties = (best[None, :] == best[:, None]) & (group[None, :] < group[:, None])
    return tl.sum(((best[None, :] > best[:, None]) | ties).to(tl.int32), 1)[:, None] < R.top_groups


@triton.jit
def _write_choices(
    ids: tl.tensor, weights: tl.tensor, best: tl.tensor, scores: tl.tensor, is_skipped: tl.tensor, R: tl.constexpr
) -> None:
    place = tl.arange(0, R.places)
    chosen, at = tl.where(place < R.top_k, scores, 0.0), tl.program_id(0) * R.top_k + place
    if R.renormalize:
        chosen = tl.div_rn(chosen, tl.where(tl.sum(chosen) > 0, tl.sum(chosen), 1.0))
    best = best // R.shape[1] * R.members + best % R.shape[1]
    if is_skipped:
        best, chosen = tl.full(best.shape, -1, tl.int32), tl.zeros_like(chosen)
    tl.store(ids + at, best, place < R.top_k)
    tl.store(weights + at, narrow(chosen * R.scale, weights.dtype.element_ty), place < R.top_k)


@triton.jit
def route_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    is_padding: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    R: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program holds a token's logits, as [group, member].

    It ranks a list of candidates, or else finds the best by one sort of keys that end in the id.
    """
    GROUPS: tl.constexpr = 1 if R.groups is None else R.groups
    SIZE: tl.constexpr = R.shape[0] * R.shape[1]
    group, member = tl.arange(0, R.shape[0])[:, None], tl.arange(0, R.shape[1])[None, :]
    expert, exists, token = group * R.members + member, (group < GROUPS) & (member < R.members), tl.program_id(0)
    lists = empty_lists(SIZE) if R.lists_candidates else None
    take_turn(PDL)
    is_skipped = is_padding is not None and tl.load(is_padding + token) != 0
    logits += token.to(tl.int64) * (GROUPS * R.members)
    biases = None if bias is None else tl.load(bias + expert, exists, 0)  # ptxas moves no load above a division.
    scores = _scores(tl.where(exists, widen(tl.load(logits + expert, exists, 0)), -float("inf")), R, PDL)
    merits = scores if bias is None else scores + widen(biases)
    if GROUPS > 1:
        exists &= _in_best_groups(tl.where(exists, merits, -float("inf")), bias is not None, R)
    bits, numbers = merits.to(tl.int32, bitcast=True), group * R.shape[1] + member
    ordered = tl.where(exists, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), -(2**31))
    if R.lists_candidates and list_candidates(ordered ^ -(2**31), scores, numbers, lists, R.top_k) <= ENTRIES:
        best, chosen = best_candidates(tl.arange(0, R.places), lists, R.top_k, SIZE)
        _write_choices(ids, weights, best, chosen, is_skipped, R)
    else:
        keys = (ordered.to(tl.int64) << 32) + (SIZE - 1 - numbers)
        best = SIZE - 1 - tl.topk(tl.reshape(keys, (SIZE,)), R.places).to(tl.int32)
        _write_choices(ids, weights, best, tl.gather(tl.reshape(scores, (SIZE,)), best, 0), is_skipped, R)


def routing_launcher(routing: Routing, tokens: int, experts: int, types: tuple, pdl: bool) -> Start:
    """`types` are those of the logits, the bias, the padding, the ids and the weights."""
    groups = routing.groups or 1
    shape = power_of_two(groups, 1, MOST_ROUTED), power_of_two(experts // groups, 32 if groups == 1 else 2, MOST_ROUTED)
    places, size = power_of_two(routing.top_k, 2, MOST_ROUTED), shape[0] * shape[1]
    lists = pdl and size in SIZES and 2 * places <= ENTRIES.value
    sizes = _Sizes(**vars(routing), members=experts // groups, shape=shape, places=places, lists_candidates=lists)
    warps = WARPS.value if lists else min(max(size // 128, 1), 8)
    return launcher(route_kernel, tokens, types, (), (as_constants(sizes),), pdl, warps)


@functools.lru_cache(maxsize=4096)
def _start_for(device: torch.device, routing: Routing, tokens: int, experts: int, types: tuple) -> Start:
    return routing_launcher(routing, tokens, experts, types, has_hopper_kernels(architecture_of(device)))


def route_in_torch(routing: Routing, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    scoring = {"softmax": lambda x: x.softmax(1), "sigmoid": torch.sigmoid}
    scores = scoring.get(routing.scoring, lambda x: torch.nn.functional.softplus(x).sqrt())(logits.float())
    scores = scores.where(~scores.isnan(), 0)
    merits = scores.detach() if bias is None else scores.detach() + bias.float()
    if (routing.groups or 1) > 1:
        grouped = merits.unflatten(1, (routing.groups, -1))
        best = grouped.topk(1 if bias is None else 2).values.sum(2)
        ranks = best.argsort(dim=1, descending=True, stable=True).argsort(1)
        merits = grouped.where(ranks[..., None] < routing.top_groups, -torch.inf).flatten(1)
    ids = merits.argsort(dim=1, descending=True, stable=True)[:, : routing.top_k].contiguous()
    weights = scores.gather(1, ids)
    if routing.renormalize:
        total = weights.sum(1, keepdim=True)
        weights = weights / total.where(total > 0, 1)
    return ids, weights * routing.scale


def route(
    routing: Routing,
    logits: Tensor,
    bias: Tensor | None = None,
    is_padding: Tensor | None = None,
    id_type: torch.dtype = torch.int32,
    weight_type: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """The ids and weights for `logits` [tokens, experts]. A token that `is_padding` gets -1 and 0."""
    if not len(logits) or architecture_of(logits.device) == "cpu":
        ids, weights = route_in_torch(routing, logits, bias)
        if is_padding is not None:
            ids, weights = ids.masked_fill(is_padding[:, None], -1), weights.masked_fill(is_padding[:, None], 0)
        return ids.to(id_type), weights.to(weight_type)
    padding = is_padding if is_padding is None else is_padding.view(torch.uint8)
    inputs = [tensor if tensor is None else aligned(tensor) for tensor in (logits, bias, padding)]
    types = *(tensor if tensor is None else tensor.dtype for tensor in inputs), id_type, weight_type
    ids, weights = (logits.new_empty((len(logits), routing.top_k), dtype=kind) for kind in types[-2:])
    with torch.accelerator.device_index(logits.device.index):
        _start_for(logits.device, routing, *logits.shape, types)(*inputs, ids, weights)
    return ids, weights
