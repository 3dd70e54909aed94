"""A multiply's weights as a server holds them, and back."""

import torch
from torch import Tensor

from ..experts import pack_experts
from ..formats import matching_bytes, pack, padded, row_major
from ..kernels.common.repacking import Layout, repack, restore


def pack_weights(layout: Layout, codes: Tensor, scales: Tensor, *row_scales: Tensor) -> tuple[Tensor, Tensor]:
    """Of a row-major matrix, or of one for each expert. NVFP4's `row_scales` are [matrices, N]."""
    if codes.dim() == 3:
        codes, scales = pack_experts(codes, scales, *row_scales)
    else:
        codes, scales = pack(*padded(matching_bytes(codes, scales, *(each[0] for each in row_scales))))
    return repack(codes, layout), scales


def unpack_weights(layout: Layout, codes: Tensor, scales: Tensor, n: int, k: int) -> list[Tensor]:
    """The row-major bytes of the codes and the scales."""
    return [part.view(torch.uint8) for part in row_major(restore(codes, layout), scales, n, k)[:2]]
