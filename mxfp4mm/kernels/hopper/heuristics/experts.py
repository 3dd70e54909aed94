"""Which kernels and tiles serve a layer of experts. The limits are from `tuning/experts-*.csv`."""

import math
import sys

from ...common.base import cdiv, power_of_two
from ...moe.plan import Config
from ...moe.problem import Mixture, Projection
from ...moe.tiles import RUN
from ..common.launch import sm_count
from ..grouped import BUDGETS, WARPGROUPS, HopperGrouped
from ..skinny.combine import HopperSkinnyCombine
from ..skinny.experts import HopperSkinnyExperts, widths_for

# The kinds of plan, with the most rows of a tile.
KINDS = {
    "skinny": 1,
    "skinny_sorted": RUN.value,
    "grouped_short": BUDGETS[2].tallest,
    "grouped_tall": BUDGETS[1].tallest,
}
_SM_WARPS = 16  # of the skinny kernel, which its shared memory allows
_SORT_BYTES = 8e6  # of weights, which take as long to read as a few choices take to sort
_SKINNY_SHARE = 4.5  # rows of an expert, in the mean. With more, the busy ones need several tiles.
_SHORT_SHARE, _SHORT_8_BIT_SHARE = 40, 32  # likewise, for the grouped kernel's short tiles
_8_BIT_BYTES = 2.1e8  # of the chosen experts. Beyond that the 8-bit tensor cores win on an H200, and tie on an H100,
_FEW_EXPERTS = 3  # unless fewer are chosen, whose items cannot fill the card.
# Rows of B that the skinny CTAs hold at once. The down multiply can start on as many weights before those are done.
_SKINNY_ROWS = 32768
_FEW_CTAS = 1.5  # of the skinny kernel, on an SM. With more, halving them does not relieve the busiest SM.
_IDLE_WEIGHTS = 80000  # by which the mean SM may trail the busiest, for each CTA there. That costs what a launch does.
_FEW_WAVES = 2  # With more, the last is a small part of the whole.
_UNSPLIT_K = 2048  # Up to that, a second row of results costs what shorter items gain.
_HANDOVER_TOKENS = 2048  # Longer batches gain about 1%, and would keep all their buffers at once for it.


def _skinny(mixture: Mixture, projection: Projection) -> HopperSkinnyExperts:
    """Few CTAs must be narrower, need more warps each, and must be spread evenly."""
    are_few = mixture.likely_choices * projection.columns // 64 <= _FEW_CTAS * sm_count()
    k, block_n = projection.k, (min if are_few else max)(widths_for(projection))
    column_tiles = projection.columns // block_n
    warps, likely = power_of_two(cdiv(k, 768), 1, 8 if k > 8192 else 4), mixture.likely_choices * column_tiles
    while warps < (8 if k > 3072 else 4) and 128 * warps < k and 2 * warps * likely <= _SM_WARPS * sm_count():
        warps *= 2
    needed = cdiv(min(2 * mixture.likely_choices, mixture.choices) * column_tiles, sm_count())
    ctas = _SM_WARPS // warps if warps < 4 else min(_SM_WARPS // warps, needed)
    return HopperSkinnyExperts(warps=warps, ctas=ctas, block_n=block_n)


def _combining(mixture: Mixture) -> HopperSkinnyCombine | None:
    """Its CTAs are few, since each takes all of a token's choices. They must fill the card evenly, in one wave."""
    m = mixture
    most_ctas = 2 if m.top_k <= _SM_WARPS // 2 and m.inner <= 1024 else 1  # A long K needs more warps.
    block_n = 32 if m.tokens * cdiv(m.hidden, 32) <= most_ctas * sm_count() else 64
    share = m.tokens * cdiv(m.hidden, block_n) / sm_count()
    ctas, weights = math.ceil(share), block_n * m.inner * m.likely_choices / m.tokens
    if m.is_adapted or m.top_k > _SM_WARPS or ctas > most_ctas or (ctas - share) * weights > ctas * _IDLE_WEIGHTS:
        return None
    return HopperSkinnyCombine(warps=_SM_WARPS // ctas, ctas=ctas, block_n=block_n)


def _full_span(projection: Projection) -> int:
    """The whole rounds that give an item at least eight steps."""
    return WARPGROUPS.value * cdiv(1024, projection.k)


def _grouped(mixture: Mixture, projection: Projection, ctas: int, splits: int = 1) -> HopperGrouped:
    """Where a few waves would leave SMs idle, items split a long K, and are as narrow as needs no further wave."""
    slabs, span, at_once = projection.columns // 64, _full_span(projection), ctas * sm_count()
    parts = splits * mixture.experts * (1 + int(mixture.rows_per_expert / BUDGETS[ctas].tallest))
    if (waves := cdiv(parts * cdiv(slabs, span), at_once)) > _FEW_WAVES:
        return HopperGrouped(span, ctas, splits)
    if splits < mixture.most_splits(projection) and projection.k > _UNSPLIT_K:
        return _grouped(mixture, projection, ctas, splits + 1)
    return HopperGrouped(cdiv(slabs, waves * at_once // parts), ctas, splits)


def experts_config(mixture: Mixture, kind: str) -> Config:
    projections = mixture.up, mixture.down
    if kind in ("skinny", "skinny_sorted"):
        up, down = (_skinny(mixture, p) for p in projections)
        handed = cdiv(_SKINNY_ROWS, mixture.inner) if mixture.activation_bits == 16 else 0
        return Config(KINDS[kind], up, (kind == "skinny" and _combining(mixture)) or down, pdl=True, handed=handed)
    ctas = 2 if kind == "grouped_short" else 1
    grouped_up, grouped_down = (_grouped(mixture, p, ctas) for p in projections)
    handed = sys.maxsize if mixture.tokens <= _HANDOVER_TOKENS else 0  # every tile, or none
    return Config(KINDS[kind], grouped_up, grouped_down, pdl=True, handed=handed)


def suits_skinny(mixture: Mixture) -> bool:
    """If so, any smaller batch does too."""
    fraction = mixture.chosen_fraction
    is_brief = fraction * mixture.weight_bytes <= _8_BIT_BYTES or fraction * mixture.experts < _FEW_EXPERTS
    return mixture.rows_per_expert <= _SKINNY_SHARE and (mixture.activation_bits != 8 or is_brief)


def choose_kind(mixture: Mixture) -> str:
    rows = mixture.rows_per_expert
    if suits_skinny(mixture):
        are_read_twice = mixture.tokens > 1 and (rows - mixture.chosen_fraction) * mixture.weight_bytes > _SORT_BYTES
        return "skinny_sorted" if are_read_twice or mixture.capacity else "skinny"
    short_share = _SHORT_8_BIT_SHARE if mixture.activation_bits == 8 else _SHORT_SHARE
    return "grouped_short" if rows <= short_share else "grouped_tall"


def choose_experts(mixture: Mixture) -> Config:
    return experts_config(mixture, choose_kind(mixture))
