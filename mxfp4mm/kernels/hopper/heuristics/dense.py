"""Where the direct kernel beats cuBLAS on weights that are not packed, and with which tiles."""

from ...common.problem import Problem
from ..direct import HopperDirect

MOST_DENSE_ROWS = 16


def choose_dense(problem: Problem) -> HopperDirect | None:
    if not 0 < problem.m <= MOST_DENSE_ROWS or problem.k % 64:
        return None
    return HopperDirect(8, 16, 8, 1024, 2, True)
