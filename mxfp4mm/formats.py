"""MXFP4 tensors: quantising, and aiter's shuffled layouts. Codes and scales come back as uint8."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .kernels.common import base
from .kernels.common.base import require_tensor
from .kernels.common.problem import FLOAT_TYPES

# Checkpoints keep the bytes in whatever type their tools had. Scales in e4m3 are numbers of another format, though.
SCALE_TYPES = (*base.SCALE_TYPES, torch.int8)
CODE_TYPES = (
    *base.CODE_TYPES,
    *SCALE_TYPES[1:],
    *(getattr(torch, f"float8_{kind}") for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")),
)
# Temporaries are many times the input, so this many values are taken at a time: on a CPU, what its caches hold.
_CPU_PIECE, _GPU_PIECE = 1 << 17, 1 << 22


class Weight(NamedTuple):
    """An [N, K] matrix as the kernels read it: the leaderboard's B_shuffle and B_scale_sh."""

    codes: Tensor
    scales: Tensor


torch.serialization.add_safe_globals([tuple])  # Version 0.2 pickled the pairs of `quantize` with this name.


def _matrix_bytes(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], multiples: tuple[int, int]) -> Tensor:
    require_tensor(name, tensor, dtypes)
    if tensor.dim() != 2 or tensor.shape[0] % multiples[0] or tensor.shape[1] % multiples[1]:
        raise ValueError(f"{name} must be a matrix whose sizes are multiples of {multiples}, got {list(tensor.shape)}")
    return tensor.view(torch.uint8)


def matching_bytes(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Row-major codes and scales as uint8, once they are known to belong together."""
    require_tensor("codes", codes, CODE_TYPES)
    require_tensor("scales", scales, SCALE_TYPES)
    codes = codes.view(torch.uint8)
    if scales.dim() and codes.shape == (*scales.shape, 16):  # gpt-oss's blocks
        codes = codes.flatten(-2)
    if scales.dim() == 0 or codes.shape != (*scales.shape[:-1], 16 * scales.shape[-1]):
        raise ValueError(
            f"codes [..., K/2] need scales [..., K/32], got codes {list(codes.shape)} and scales {list(scales.shape)}"
        )
    if scales.device != codes.device:
        raise ValueError(f"scales are on {scales.device}, but codes are on {codes.device}")
    return codes, scales.view(torch.uint8)


def _pieces(*groups: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching runs of rows, from tensors that have a row for each group."""
    rows = (_CPU_PIECE if groups[0].is_cpu else _GPU_PIECE) // 32
    return iter(()) if groups[0].is_meta else zip(*(tensor.split(rows) for tensor in groups), strict=True)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Row-major codes [..., K/2] and scales [..., K/32] of `x` [..., K], as aiter makes them.

    A group that holds NaN or Inf gets scale byte 255, which means NaN.
    """
    require_tensor("x", x, FLOAT_TYPES)
    if x.dim() == 0 or x.shape[-1] % 32:
        raise ValueError(f"the last dimension of x must be a multiple of 32, got shape {list(x.shape)}")
    *leading, k = x.shape
    codes, scales = (x.new_empty((*leading, k // size), dtype=torch.uint8) for size in (2, 32))
    for values, some_codes, some_scales in _pieces(x.detach().reshape(-1, 32), codes.view(-1, 16), scales.view(-1, 1)):
        some_codes[:], some_scales[:] = base.quantize(values)
    return codes, scales


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """The float32 values [..., K] of row-major codes [..., K/2] and scales [..., K/32]."""
    codes, scales = matching_bytes(codes, scales)
    values = codes.new_empty((*codes.shape[:-1], 2 * codes.shape[-1]), dtype=torch.float32)
    for some_values, *piece in _pieces(values.view(-1, 32), codes.reshape(-1, 16), scales.reshape(-1, 1)):
        some_values[:] = base.dequantize(*piece)
    return values


def shuffle_codes(codes: Tensor) -> Tensor:
    """Row-major codes [N, K/2] in the order of aiter's `shuffle_weight(codes, (16, 16))`."""
    if isinstance(codes, Tensor) and codes.dim() == 3 and codes.shape[2] == 16:
        codes = codes.flatten(1)
    return base.shuffle_codes(_matrix_bytes("codes", codes, CODE_TYPES, (16, 16)))


def unshuffle_codes(codes: Tensor) -> Tensor:
    """The inverse of `shuffle_codes`."""
    return base.unshuffle_codes(_matrix_bytes("codes", codes, CODE_TYPES, (16, 16)))


def shuffle_scales(scales: Tensor) -> Tensor:
    """Row-major scales [N, K/32] in the order of aiter's `e8m0_shuffle`, padded with zeros."""
    return base.shuffle_scales(_matrix_bytes("scales", scales, SCALE_TYPES, (1, 1)))


def unshuffle_scales(scales: Tensor, n: int, k: int) -> Tensor:
    """The inverse of `shuffle_scales`, for an [n, k] matrix."""
    scales = _matrix_bytes("scales", scales, SCALE_TYPES, (256, 8))
    if k % 32 or scales.shape != base.padded_scale_shape(n, k):
        raise ValueError(f"scales {list(scales.shape)} are not the shuffled scales of n={n}, k={k}")
    return base.unshuffle_scales(scales, n, k).contiguous()


def pack(codes: Tensor, scales: Tensor) -> Weight:
    """Shuffle row-major codes and scales for `matmul`. N and K must be multiples of 64."""
    codes, scales = matching_bytes(codes, scales)
    if codes.dim() != 2 or codes.shape[0] % 64 or codes.shape[1] % 32:
        raise ValueError(f"codes must be [N, K/2] with N and K multiples of 64, got {list(codes.shape)}; Linear pads")
    return Weight(base.shuffle_codes(codes), base.shuffle_scales(scales))


def row_major(codes: Tensor, scales: Tensor, n: int, k: int) -> tuple[Tensor, Tensor]:
    """Copies of the first `n` rows, and the groups that hold `k` columns, of shuffled matrices [..., N, K/2]."""
    rows, groups = codes.shape[:-1], -(-k // 32)
    codes = base.unshuffle_codes(codes.flatten(0, -2))
    scales = base.unshuffle_scales(scales.flatten(0, -2), len(codes), k + -k % 32)
    codes, scales = (x.unflatten(0, rows)[..., :n, : size * groups] for x, size in ((codes, 16), (scales, 1)))
    return codes.contiguous(), scales.contiguous()
