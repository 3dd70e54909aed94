"""NVFP4 tensors, and their values by the format's definition, in float64."""

import torch

CODES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def values(codes, scales, tensor_scale):
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
    byte = scales.view(torch.uint8).long()
    exponent, fraction = byte >> 3 & 15, (byte & 7).double() / 8
    sizes = torch.where(exponent > 0, (1 + fraction) * 2.0 ** (exponent - 7), fraction / 64)
    sizes = sizes.where(byte & 127 != 127, torch.nan).repeat_interleave(16, -1)
    return (
        CODES[nibbles]
        * sizes
        * tensor_scale.double().view(tensor_scale.shape + (1,) * (codes.dim() - tensor_scale.dim()))
    )


def drawn(*shape, seed=0):
    """Codes, scales that differ between all neighbours, and a tensor scale for each row, for matrices of `shape`."""
    *rows, k = shape
    options = {"generator": torch.Generator().manual_seed(seed)}
    codes = torch.randint(0, 256, (*rows, k // 2), dtype=torch.uint8, **options)
    scales = torch.randint(96, 127, (*rows, k // 16), dtype=torch.uint8, **options).view(torch.float8_e4m3fn)
    return codes, scales, (0.5 + torch.rand(rows, **options)) / (400 * k**0.5)


def _ungated():
    return {"up_proj": drawn(4, 96, 64), "down_proj": drawn(4, 64, 96, seed=1)}


def ungated_experts():
    """Four experts with a squared ReLU, under ModelOpt's names."""
    return {
        f"{expert}.{name}.weight{suffix}": part[expert].clone()
        for name, (codes, scales, row_scales) in _ungated().items()
        for suffix, part in (("", codes), ("_scale", scales), ("_scale_2", row_scales[:, 0]))
        for expert in range(4)
    }


def of_ungated_experts(x, ids, weights):
    up, down = (values(codes, scales, row_scales[:, 0]) for codes, scales, row_scales in _ungated().values())
    activated = torch.einsum("th,tcih->tci", x.double(), up[ids]).relu() ** 2
    return torch.einsum("tci,tchi,tc->th", activated, down[ids], weights.double())
