"""A server's 8 bits are for speed. Few tokens are faster with 16, so they are not rounded."""

import functools

from ..kernels.moe.problem import Mixture

_UNROUNDED_ROWS = 16  # of a linear layer
_SMALL_LAYER_BYTES = 1e9  # A larger layer of experts makes up sooner for the launch that rounds.


def unrounded_rows(activation_bits: int) -> int:
    return _UNROUNDED_ROWS if activation_bits == 8 else 0


def bits_for(rows: int, activation_bits: int) -> int:
    return 16 if rows <= unrounded_rows(activation_bits) else activation_bits


def unrounded_tokens(mixture: Mixture) -> int:
    could_round = mixture.activation_bits == 8 and not mixture.is_fp8
    rows_per_expert = 4 if mixture.weight_bytes <= _SMALL_LAYER_BYTES else 2
    return rows_per_expert * mixture.all_experts // mixture.top_k if could_round else 0


@functools.lru_cache(maxsize=4096)  # Every call of a layer asks.
def as_served(mixture: Mixture) -> Mixture:
    return mixture._replace(activation_bits=16) if mixture.tokens <= unrounded_tokens(mixture) else mixture
