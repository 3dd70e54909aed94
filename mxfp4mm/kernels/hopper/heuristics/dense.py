"""Where the direct kernel beats cuBLAS on weights that are not packed, and with which tiles."""

from ...common.base import cdiv
from ...common.problem import Problem
from ..common.launch import sm_count
from ..direct import HopperDirect

MOST_DENSE_ROWS = 128
_SHORTEST_K, _MOST_WEIGHTS = 1024, 16 << 20  # Outside these, cuBLAS is as close to the memory's limit.


def choose_dense(problem: Problem) -> HopperDirect | None:
    """More than eight rows pay only where the layer is so narrow, as a router is, that each CTA has its own SM."""
    m, n, k = problem.shape
    ctas = cdiv(m, 8) * cdiv(n, 8)
    if (
        not 0 < m <= MOST_DENSE_ROWS
        or k % 64
        or k < _SHORTEST_K
        or n * k > _MOST_WEIGHTS
        or (m > 8 and ctas > sm_count())
    ):
        return None
    warps = 4 if ctas > 2 * sm_count() else 8
    return HopperDirect(block_m=8, block_n=8, warps=warps, ctas=16 // warps, pdl=True)
