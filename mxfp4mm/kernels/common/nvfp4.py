"""NVFP4 on the host. Row-major, it is codes [R, K/2] and scales [R, K/16] as uint8, and fp32 row scales [R]."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import base

_LARGEST_CODE, _LARGEST_SCALE, _NAN = 6, 448, 0x7F
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def tensor_scale_for(largest: Tensor) -> Tensor:
    """It brings the `largest` magnitude to the top of the range. Its reciprocal, which some files hold, restores it."""
    return 1 / (_LARGEST_CODE * _LARGEST_SCALE / largest.float()).clamp(max=2.0**126).where(largest > 0, 1)


def quantize(x: Tensor, row_scales: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and scales of `x` [R, K]. Each is rounded to nearest, and ties to even."""
    x, row_scales = x.float().unflatten(1, (x.shape[1] // 16, 16)), row_scales[:, None, None]
    largest = x.abs().amax(2, keepdim=True)
    scales = (largest / _LARGEST_CODE / row_scales).clamp(max=_LARGEST_SCALE).to(torch.float8_e4m3fn)
    sizes = (x.abs() / (scales.float() * row_scales)).nan_to_num(0, 0).clamp(max=_LARGEST_CODE)
    binade = (sizes >= 2).int() + (sizes >= 4).int()
    codes = (((2 * sizes / (1 << binade)).round().int() + 2 * binade) | (x.signbit() * 8)).flatten(1)
    scales = scales.view(torch.uint8).where(largest.isfinite(), _NAN).squeeze(2)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).byte(), scales


def dequantize(codes: Tensor, scales: Tensor, row_scales: Tensor) -> Tensor:
    """The fp32 values [R, K]."""
    signed = torch.tensor([*_MAGNITUDES, *(-size for size in _MAGNITUDES)], dtype=torch.float32, device=codes.device)
    values = torch.cartesian_prod(signed, signed).flip(1).index_select(0, codes.flatten().int())
    values = values.view(*scales.shape, 16).mul_(scales.view(torch.float8_e4m3fn).float()[:, :, None])
    return values.flatten(1).mul_(row_scales[:, None])


def shuffle_scales(scales: Tensor, row_scales: Tensor) -> Tensor:
    """The kernels read no NaN in e4m3, so such a row's scale becomes NaN. The row scales as they came follow those."""
    if not scales.is_meta and ((scales > 0x80) & (scales != 0xFF)).any():
        raise ValueError("NVFP4's scales must not be negative")
    scales = pad(scales & 0x7F, (0, -scales.shape[1] % 8 + 8))
    shuffled = base.shuffle_scales(scales.unflatten(1, (-1, 4, 2)).mT.flatten(1))
    both = torch.stack([row_scales.where((scales != _NAN).all(1), torch.nan), row_scales])
    both = pad(both, (0, len(shuffled) - len(scales))).unflatten(1, (-1, 32)).transpose(0, 1).flatten(1)
    shuffled.view(len(both), -1)[:, -256:] = both.view(torch.uint8)
    return shuffled


def unshuffle_scales(shuffled: Tensor, rows: int, k: int) -> tuple[Tensor, Tensor]:
    """The inverse of `shuffle_scales`, for a [rows, k] matrix."""
    scales = base.unshuffle_scales(shuffled, rows, 32 * shuffled.shape[1]).unflatten(1, (-1, 2, 4)).mT.flatten(1)
    row_scales = shuffled.reshape(len(shuffled) // 32, -1)[:, -128:].clone().view(torch.float32)
    return scales[:, : k // 16], row_scales.flatten()[:rows]
