"""MXFP4 and NVFP4 tensors: quantising, and the shuffled layouts, of which MXFP4's are aiter's."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .kernels.common import base, nvfp4
from .kernels.common.base import require_tensor
from .kernels.common.problem import FLOAT_TYPES
from .kernels.common.scales import VALUES_PER_SCALE, format_of, require_format

# Checkpoints keep the bytes in whatever type their tools had. Scales in e4m3 are numbers of another format, though.
SCALE_TYPES = (*base.SCALE_TYPES, torch.int8)
CODE_TYPES = (
    *base.CODE_TYPES,
    *SCALE_TYPES[1:],
    *(getattr(torch, f"float8_{kind}") for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")),
)
# Temporaries are many times the input, so this many values are taken at a time: on a CPU, what its caches hold.
_CPU_PIECE, _GPU_PIECE = 1 << 17, 1 << 22

Quantized = tuple[Tensor, ...]  # row-major codes and scales, and in NVFP4 a tensor scale


class Weight(NamedTuple):
    """An [N, K] matrix as the kernels read it. In MXFP4, that is the leaderboard's B_shuffle and B_scale_sh."""

    codes: Tensor
    scales: Tensor


torch.serialization.add_safe_globals([tuple])  # Version 0.2 pickled the pairs of `quantize` with this name.


def _matrix_bytes(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], multiples: tuple[int, int]) -> Tensor:
    require_tensor(name, tensor, dtypes)
    if tensor.dim() != 2 or tensor.shape[0] % multiples[0] or tensor.shape[1] % multiples[1]:
        raise ValueError(f"{name} must be a matrix whose sizes are multiples of {multiples}, got {list(tensor.shape)}")
    return tensor.view(torch.uint8)


def _row_scales(tensor_scale: Tensor, codes: Tensor) -> Tensor:
    require_tensor("tensor_scale", tensor_scale, FLOAT_TYPES)
    rows, given = codes.shape[:-1], tensor_scale.squeeze() if tensor_scale.numel() == 1 else tensor_scale
    if given.shape != rows[: given.dim()]:
        raise ValueError(
            f"tensor_scale must be one number, or one for each matrix or row of {list(rows)}, got {list(given.shape)}"
        )
    return (
        given.detach().to(codes.device, torch.float32).view(given.shape + (1,) * (len(rows) - given.dim())).expand(rows)
    )


def matching_bytes(codes: Tensor, scales: Tensor, tensor_scale: Tensor | None = None) -> Quantized:
    """Row-major codes and scales as uint8, and NVFP4's scale of each row, once they are known to belong together."""
    require_tensor("codes", codes, CODE_TYPES)
    if tensor_scale is None and getattr(scales, "dtype", None) == torch.float8_e4m3fn:
        raise TypeError("scales are e4m3, so these are NVFP4, and need their tensor_scale")
    require_tensor("scales", scales, SCALE_TYPES if tensor_scale is None else (torch.float8_e4m3fn, torch.uint8))
    codes, size = codes.view(torch.uint8), VALUES_PER_SCALE["mxfp4" if tensor_scale is None else "nvfp4"]
    if scales.dim() and codes.shape == (*scales.shape, size // 2):  # gpt-oss's blocks
        codes = codes.flatten(-2)
    if scales.dim() == 0 or codes.shape != (*scales.shape[:-1], size // 2 * scales.shape[-1]):
        raise ValueError(
            f"codes [..., K/2] need scales [..., K/{size}], "
            f"got codes {list(codes.shape)} and scales {list(scales.shape)}"
        )
    if scales.device != codes.device:
        raise ValueError(f"scales are on {scales.device}, but codes are on {codes.device}")
    return codes, scales.view(torch.uint8), *(() if tensor_scale is None else (_row_scales(tensor_scale, codes),))


def format_of_rows(quantized: Quantized) -> str:
    return "nvfp4" if len(quantized) == 3 else "mxfp4"


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching runs of rows, from tensors of which the first holds values."""
    rows = max((_CPU_PIECE if tensors[0].is_cpu else _GPU_PIECE) // max(tensors[0].shape[1], 1), 1)
    return iter(()) if tensors[0].is_meta else zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def largest_of(x: Tensor) -> Tensor:
    """The largest finite magnitude of each matrix in `x` [..., N, K], in fp32."""
    rows = x.detach().reshape(x.shape[:-1].numel(), x.shape[-1])
    of_rows = rows.new_zeros(len(rows), dtype=torch.float32)
    for values, largest in _pieces(rows, of_rows) if x.numel() else ():
        largest[:] = values.abs().nan_to_num(0, 0).amax(1)
    return pad(of_rows.view(x.shape[:-1] or 1), (0, 1)).amax(-1)


def quantize_nvfp4(x: Tensor, largest: Tensor) -> Quantized:
    """`largest` may be that of more matrices, so that they share their tensor scale."""
    (*leading, k), tensor_scale = x.shape, nvfp4.tensor_scale_for(largest)
    codes, scales = (x.new_empty((*leading, k // size), dtype=torch.uint8) for size in (2, 16))
    rows = (t.reshape(x.shape[:-1].numel(), t.shape[-1]) for t in (x.detach(), codes, scales))
    for values, some_codes, some_scales, row_scales in _pieces(*rows, _row_scales(tensor_scale, codes).flatten()):
        some_codes[:], some_scales[:] = nvfp4.quantize(values, row_scales)
    return codes, scales.view(torch.float8_e4m3fn), tensor_scale


def quantize(x: Tensor, *, weight_format: str = "mxfp4") -> Quantized:
    """Row-major codes [..., K/2] and scales [..., K/32] of `x` [..., K], as aiter makes them.

    In NVFP4 the scales are e4m3 [..., K/16], and a tensor scale follows for each matrix.
    A group that holds NaN or Inf gets NaN for its scale.
    """
    require_tensor("x", x, FLOAT_TYPES)
    require_format(weight_format)
    size = VALUES_PER_SCALE[weight_format]
    if x.dim() == 0 or x.shape[-1] % size:
        raise ValueError(f"the last dimension of x must be a multiple of {size}, got shape {list(x.shape)}")
    if weight_format == "nvfp4":
        return quantize_nvfp4(x, largest_of(x))
    *leading, k = x.shape
    codes, scales = (x.new_empty((*leading, k // size), dtype=torch.uint8) for size in (2, 32))
    for values, some_codes, some_scales in _pieces(x.detach().reshape(-1, 32), codes.view(-1, 16), scales.view(-1, 1)):
        some_codes[:], some_scales[:] = base.quantize(values)
    return codes, scales


def dequantize(codes: Tensor, scales: Tensor, tensor_scale: Tensor | None = None) -> Tensor:
    """The float32 values [..., K] of what `quantize` returns."""
    codes, scales, *row_scales = quantized = matching_bytes(codes, scales, tensor_scale)
    values = codes.new_empty((*codes.shape[:-1], 2 * codes.shape[-1]), dtype=torch.float32)
    size = VALUES_PER_SCALE[format_of_rows(quantized)]
    groups = values.view(-1, size), codes.reshape(-1, size // 2), scales.reshape(-1, 1)  # One row may be too long.
    for some_values, *piece in _pieces(*groups, *(t[..., None].expand_as(scales).flatten() for t in row_scales)):
        some_values[:] = (nvfp4 if row_scales else base).dequantize(*piece)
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


def pack(codes: Tensor, scales: Tensor, tensor_scale: Tensor | None = None) -> Weight:
    """Shuffle what `quantize` returns, for `matmul`. N and K must be multiples of 64."""
    codes, scales, *row_scales = matching_bytes(codes, scales, tensor_scale)
    if codes.dim() != 2 or codes.shape[0] % 64 or codes.shape[1] % 32:
        raise ValueError(f"codes must be [N, K/2] with N and K multiples of 64, got {list(codes.shape)}; Linear pads")
    return Weight(base.shuffle_codes(codes), (nvfp4 if row_scales else base).shuffle_scales(scales, *row_scales))


def padding(size: int) -> int:
    return -size % 64


def padded(quantized: Quantized) -> Quantized:
    """The result of `matching_bytes`, with zeros up to multiples of 64 for N and K."""
    codes, scales, *row_scales = quantized
    rows, columns = padding(codes.shape[-2]), padding(2 * codes.shape[-1])
    size = VALUES_PER_SCALE[format_of_rows(quantized)]
    if not rows and not columns:
        return quantized
    matrices = pad(codes, (0, columns // 2, 0, rows)), pad(scales, (0, columns // size, 0, rows))
    return *matrices, *(pad(each, (0, rows)) for each in row_scales)


def row_major(codes: Tensor, scales: Tensor, n: int, k: int) -> Quantized:
    """Copies of the first `n` rows, and the groups that hold `k` columns, of shuffled matrices [..., N, K/2]."""
    rows, weight_format = codes.shape[:-1], format_of(codes, scales)
    k += -k % VALUES_PER_SCALE[weight_format]
    parts: Quantized = (base.unshuffle_codes(codes.flatten(0, -2))[:, : k // 2],)
    if weight_format == "mxfp4":
        parts += (base.unshuffle_scales(scales.flatten(0, -2), rows.numel(), k),)
    else:
        halves, row_scales = nvfp4.unshuffle_scales(scales.flatten(0, -2), rows.numel(), k)
        parts += halves.view(torch.float8_e4m3fn), row_scales
    return tuple(part.unflatten(0, rows).narrow(len(rows) - 1, 0, n).contiguous() for part in parts)
