"""Where the direct kernel beats cuBLAS on weights that are not packed, and with which tiles."""

from ...common.base import cdiv, power_of_two
from ...common.problem import Problem
from ..common.launch import sm_count
from ..direct import HopperDirect

MOST_DENSE_ROWS = 128
_SHORTEST_K, _MOST_WEIGHTS = 1024, 16 << 20  # Outside these, cuBLAS is as close to the memory's limit.
_LONG_K = 4096


def choose_dense(problem: Problem) -> HopperDirect | None:
    """More than eight rows pay where each CTA has its own SM, as a router's do, or where cuBLAS would split K."""
    m, n, k = problem.shape
    if not 0 < m <= MOST_DENSE_ROWS or k % 64 or k < _SHORTEST_K or n * k > _MOST_WEIGHTS:
        return None
    in_turn = cdiv(cdiv(m, 8) * cdiv(n, 8), sm_count())
    if in_turn == 1:
        return HopperDirect(block_m=8, block_n=8, warps=16, pdl=True)
    if m > 8:
        wins = m <= 32 and n <= k <= _LONG_K and n % 16 == 0
        return HopperDirect(block_m=power_of_two(m, 16, 32), block_n=16, warps=4, ctas=2, pdl=True) if wins else None
    if in_turn > 2 and k < _LONG_K and n % 16 == 0:
        return HopperDirect(block_m=8, block_n=16, warps=8, ctas=3, pdl=True)
    warps = 4 if in_turn > 2 else 8
    return HopperDirect(block_m=8, block_n=8, warps=warps, ctas=16 // warps, pdl=True)
