"""The few sizes of M that stand for all others, so that a server compiles few kernels.

An *octave* holds the sizes above half of a power of two, up to that *top*.
"""

from ...common.base import power_of_two
from ...common.problem import Problem

_MOST_FINELY_SAMPLED = 2048  # Few tiles make the choice vary most.


def samples_of_octave(top: int) -> list[int]:
    """Its two ends, or also its quarters. Heights go in steps of 16."""
    quarters = range(top * 5 // 8, top, top // 8) if 32 < top <= _MOST_FINELY_SAMPLED else ()
    return sorted({min(m + -m % 16, top) for m in (top // 2 + 1, *quarters, top)})


def samples_for(problem: Problem) -> list[Problem]:
    """Those of its octave. With 4 bits, only the top counts."""
    top = power_of_two(problem.m, 4 if problem.activation_bits == 16 else 8, 1 << 31)
    return [problem._replace(m=m) for m in ([top] if problem.activation_bits == 4 else samples_of_octave(top))]
