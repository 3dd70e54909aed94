"""A server's 8 bits are for speed. Few tokens are faster with 16, so they are not rounded."""

from ..kernels.moe.problem import Mixture

_UNROUNDED_ROWS, _UNROUNDED_SHARE = 16, 3  # of a linear layer; and of an expert, in the mean


def unrounded_rows(activation_bits: int) -> int:
    return _UNROUNDED_ROWS if activation_bits == 8 else 0


def bits_for(rows: int, activation_bits: int) -> int:
    return 16 if rows <= unrounded_rows(activation_bits) else activation_bits


def unrounded_tokens(mixture: Mixture) -> int:
    could_round = mixture.activation_bits == 8 and not mixture.is_fp8
    return _UNROUNDED_SHARE * mixture.all_experts // mixture.top_k if could_round else 0


def as_served(mixture: Mixture) -> Mixture:
    return mixture._replace(activation_bits=16) if mixture.tokens <= unrounded_tokens(mixture) else mixture
