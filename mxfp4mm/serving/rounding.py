"""A server's 8 bits are for speed. Few tokens are faster with 16, so they are not rounded."""

import bisect
import functools

from ..kernels.hopper import suits_skinny
from ..kernels.moe.problem import Mixture

_UNROUNDED_ROWS = 16  # of a linear layer


def unrounded_rows(activation_bits: int) -> int:
    return _UNROUNDED_ROWS if activation_bits == 8 else 0


def bits_for(rows: int, activation_bits: int) -> int:
    return 16 if rows <= unrounded_rows(activation_bits) else activation_bits


def _is_unrounded(mixture: Mixture) -> bool:
    """The skinny kernel multiplies in 16 bits anyway, so rounding for it would only add launches."""
    return mixture.activation_bits == 8 and not mixture.is_fp8 and suits_skinny(mixture)


def unrounded_tokens(longest: Mixture) -> int:
    """The most of any batch up to the `longest`."""
    counts = range(1, longest.tokens + 1)
    return bisect.bisect(counts, False, key=lambda tokens: not _is_unrounded(longest._replace(tokens=tokens)))


@functools.lru_cache(maxsize=4096)  # Every call of a layer asks.
def as_served(mixture: Mixture) -> Mixture:
    return mixture._replace(activation_bits=16) if _is_unrounded(mixture) else mixture
