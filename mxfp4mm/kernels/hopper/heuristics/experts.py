"""Which kernels and tiles serve a layer of experts. The limits are from `tuning/experts-h200.csv`."""

import math

from ...common.base import cdiv
from ...moe.plan import Config
from ...moe.problem import Mixture, Projection
from ..common.launch import sm_count
from ..direct.experts import BLOCK_N, HopperDirectExperts
from ..grouped import BUDGETS, HopperGrouped

# The kinds of plan, with the most rows of a tile.
KINDS = {"direct": 1, "direct_sorted": 8, "grouped_short": BUDGETS[2].tallest, "grouped_tall": BUDGETS[1].tallest}
_SM_WARPS = 16  # of the direct kernel, which its registers allow
_SORT_BYTES = 4e6  # of weights, which take as long to read as a few choices take to sort
# Below these bytes, the grouped kernel's last items leave the card idle for too much of its time. It catches up sooner
# with 8 bits, and where a short K leaves the direct kernel's CTAs little to do.
_DIRECT_BYTES, _SHORT_K_BYTES, _8_BIT_BYTES, _SHORT_K = 700e6, 450e6, 250e6, 512
# With so short a K, the card cannot start narrow CTAs fast enough. With any other, wide ones would spill.
_WIDE_K = {"mxfp4": (128,), "nvfp4": (128, 256)}
# Rows of B that the card's CTAs hold at once. The down multiply can start on as many weights before those are done.
_DIRECT_ROWS, _GROUPED_ROWS = 32768, 50688
_HANDOVER_TOKENS = 2048  # Longer batches gain under 1%, and would keep their copy of the tokens for it.


def _direct(mixture: Mixture, projection: Projection, is_sorted: bool, loops: bool) -> HopperDirectExperts:
    """Few CTAs need more warps each. Many are better off with the fewest warps whose loop can be unrolled."""
    k, is_fp16, block_n = projection.k, projection.fp16 and projection.bits == 16, BLOCK_N
    if is_sorted and k in _WIDE_K[projection.format] and projection.gate is None and not is_fp16:
        warps, block_n = 2, 2 * BLOCK_N
    elif k <= 1024:
        warps = 1 if is_sorted and k <= _SHORT_K else 2
    elif is_fp16:
        warps = 4 if is_sorted and k % 512 else 8
    elif is_sorted or projection.gate:
        # A down multiply that is handed its tiles starts staggered, so only brief CTAs keep its last wave short.
        longest_for_two = 2048 if projection.gate is None and projection.bits == 16 else 3072
        warps = 8 if k > 4096 else 4 if k > longest_for_two else 2
        ctas = mixture.likely_choices * projection.columns // BLOCK_N
        while not is_sorted and warps < 8 and 2 * warps * ctas <= _SM_WARPS * sm_count():
            warps *= 2
    else:
        warps = 8
    unrolled = 8 if is_fp16 else 24  # fp16's decoder leaves no registers for a long unrolled loop.
    return HopperDirectExperts(warps=warps, ctas=_SM_WARPS // warps, block_n=block_n, unrolled=unrolled, loops=loops)


def experts_config(mixture: Mixture, kind: str) -> Config:
    projections = mixture.up, mixture.down
    if kind in ("direct", "direct_sorted"):
        is_sorted = kind == "direct_sorted"
        loops = is_sorted and (mixture.capacity > 0 or mixture.experts < mixture.all_experts)
        up, down = (_direct(mixture, p, is_sorted, loops) for p in projections)
        return Config(KINDS[kind], up, down, pdl=True, handed=cdiv(_DIRECT_ROWS, mixture.inner))
    ctas = 2 if kind == "grouped_short" else 1
    grouped_up, grouped_down = (HopperGrouped(rounds=cdiv(1024, p.k), ctas=ctas) for p in projections)
    handed = cdiv(_GROUPED_ROWS, mixture.inner) if mixture.tokens <= _HANDOVER_TOKENS else 0
    return Config(KINDS[kind], grouped_up, grouped_down, pdl=True, handed=handed)


def choose_kind(mixture: Mixture) -> str:
    rows = mixture.rows_per_expert
    all_bytes = mixture.experts * sum(p.n * p.k for p in (mixture.up, mixture.down)) * 17 / 32
    chosen = -math.expm1(mixture.tokens * math.log1p(-min(mixture.top_k / mixture.all_experts, 0.999)))
    direct_bytes = _SHORT_K_BYTES if mixture.inner <= _SHORT_K else _DIRECT_BYTES
    direct_bytes = _8_BIT_BYTES if mixture.activation_bits == 8 else direct_bytes
    if rows <= 4 and chosen * all_bytes <= direct_bytes:
        are_read_twice = mixture.tokens > 1 and (rows - chosen) * all_bytes > _SORT_BYTES
        return "direct_sorted" if are_read_twice or mixture.capacity else "direct"
    return "grouped_short" if rows <= 32 else "grouped_tall"


def choose_experts(mixture: Mixture) -> Config:
    return experts_config(mixture, choose_kind(mixture))
