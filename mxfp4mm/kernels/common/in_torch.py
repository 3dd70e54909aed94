"""Shuffled weights of either format, in plain torch."""

import functools

import torch
from torch import Tensor

from . import base, nvfp4
from .repacking import Layout, restore
from .rounding import round_in_torch
from .scales import format_of

_ROWS = 256  # of B, which are decoded at a time


def values_of(codes: Tensor, scales: Tensor) -> Tensor:
    """The fp32 matrix [N, K]."""
    n, k, row_major = len(codes), 2 * codes.shape[1], base.unshuffle_codes(codes)
    if format_of(codes, scales) == "mxfp4":
        return base.dequantize(row_major, base.unshuffle_scales(scales, n, k))
    return nvfp4.dequantize(row_major, *nvfp4.unshuffle_scales(scales, n, k))


def multiply_in_torch(
    a: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None = None, bits: int = 16, layout: Layout = "nibbles"
) -> Tensor:
    """The sums are float64, and the result has the type of `a`."""
    codes = restore(codes, layout)
    if format_of(codes, scales) == "mxfp4":
        return base.multiply_in_torch(a, codes, scales, bias, functools.partial(round_in_torch, bits=bits))
    out = a.new_empty((len(a), len(codes)))
    for block in (slice(first, first + _ROWS) for first in range(0, len(codes), _ROWS)):
        weights, added = values_of(codes[block], scales[block]).double(), 0 if bias is None else bias[block].detach()
        for rows, results in zip(a.detach().split(_ROWS), out.split(_ROWS), strict=True):
            results[:, block] = rows.to(torch.float64) @ weights.T + added
    return out
