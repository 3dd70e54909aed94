"""What a checkpoint's tensors are: each quantised weight is paired with its scales, under its dense name."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from ...formats import SCALE_TYPES, Quantized, dequantize, format_of_rows, matching_bytes
from ...kernels.common.base import cdiv
from ...kernels.common.scales import VALUES_PER_SCALE
from ..conversion.replace import errors_named

# What follows a weight's dense name, in the keys of its values and of its scales.
_SUFFIXES = (("_packed", "_scale"), ("_blocks", "_scales"), ("", "_scale"), ("", "_scale_inv"))


def join(codes: Tensor, scales: Tensor, *row_scales: Tensor) -> Tensor:
    """Each row's bytes in turn. transformers can stack and split such rows as it does dense ones."""
    last = (each[..., None].clone(memory_format=torch.contiguous_format) for each in row_scales)
    return torch.cat([part.view(torch.uint8) for part in (codes, scales, *last)], -1)


def depth_of(rows: Tensor, weight_format: str) -> int:
    """The K of joined `rows`."""
    return rows.shape[-1] // 17 * 32 if weight_format == "mxfp4" else (rows.shape[-1] - 4) // 9 * 16


def split(rows: Tensor, weight_format: str) -> Quantized:
    k = depth_of(rows, weight_format)
    parts = rows.tensor_split([k // 2, k // 2 + k // VALUES_PER_SCALE[weight_format]], -1)
    codes, scales, rest = (part.clone(memory_format=torch.contiguous_format) for part in parts)
    if weight_format == "mxfp4":
        return codes, scales
    return codes, scales.view(torch.float8_e4m3fn), rest.view(torch.float32).squeeze(-1)


@dataclass
class Packed:
    parts: Quantized

    @property
    def codes(self) -> Tensor:
        return self.parts[0]

    def rows(self, device: Any) -> Tensor:
        return join(*(part.to(device) for part in self.parts))

    def values(self, device: Any) -> Tensor:
        return dequantize(*(part.to(device) for part in self.parts))


@dataclass
class Fp8:
    """`scales` has one number for each `block` of the last two dimensions."""

    codes: Tensor
    scales: Tensor
    block: Sequence[int]

    def values(self, device: Any) -> Tensor:
        n, k = self.codes.shape[-2:]
        whole_blocks = pad(self.codes.to(device).view(torch.uint8), (0, -k % self.block[1], 0, -n % self.block[0]))
        pair = {"w.weight": [whole_blocks.view(self.codes.dtype)], "w.weight_scale_inv": [self.scales.to(device)]}
        return Fp8Dequantize(None).convert(pair)["w.weight"][0][..., :n, :k]


@dataclass
class Stack:
    """Experts that are stored one by one, each in one part or in two, whose rows follow each other or alternate."""

    experts: list[list["Stored"]]
    interleaved: bool

    def _stacked(self, read: Callable[[Any], Tensor]) -> Tensor:
        pairs = (torch.stack(list(map(read, parts)), int(self.interleaved)) for parts in self.experts)
        return torch.stack([pair.flatten(0, 1) for pair in pairs])

    def rows(self, device: Any) -> Tensor:
        return self._stacked(lambda part: part.rows(device))

    def values(self, device: Any) -> Tensor:
        return self._stacked(lambda part: values(part, device))


Stored = Tensor | Packed | Fp8 | Stack


def values(stored: Stored, device: Any) -> Tensor:
    return stored.to(device) if isinstance(stored, Tensor) else stored.values(device)


def count(stored: Stored) -> int:
    """How many values it stands for."""
    if isinstance(stored, Stack):
        return sum(count(part) for parts in stored.experts for part in parts)
    return stored.numel() if isinstance(stored, Tensor) else stored.codes.numel() * (1 + isinstance(stored, Packed))


def packed_format(stored: Stored) -> str:
    """ "mxfp4" or "nvfp4", if all of it has that; or else ""."""
    if isinstance(stored, Stack):
        found = {packed_format(part) for parts in stored.experts for part in parts}
        return found.pop() if len(found) == 1 else ""
    return format_of_rows(stored.parts) if isinstance(stored, Packed) else ""


def _fp8(codes: Tensor, scales: Tensor, blocks: list[Sequence[int]]) -> Fp8:
    if codes.dim() < 2 or not (scales.is_floating_point() or scales.dtype == torch.uint8):
        raise ValueError(f"FP8 weights {list(codes.shape)} cannot have scales of {scales.dtype}")
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    *leading, n, k = codes.shape
    if scales.numel() == 1:
        scales = scales.reshape(()).expand(leading)
    if scales.dim() < codes.dim():  # one for each matrix, or for each row
        scales = scales.reshape(*scales.shape, *[1] * (codes.dim() - scales.dim()))
    # A last block may be short, so the grid alone does not give a block's size.
    for block in (*blocks, (n, k), (1, k), (1, 32), (1, 128), (128, 128)):
        if list(scales.shape) == [*leading, cdiv(n, block[0]), cdiv(k, block[1])]:
            return Fp8(codes, scales.contiguous(), block)
    raise ValueError(f"scales {list(scales.shape)} fit no tensor, channel or block of FP8 weights {list(codes.shape)}")


def _pair(codes: Tensor, scales: Tensor, tensor_scale: Tensor | None, blocks: list[Sequence[int]]) -> Packed | Fp8:
    two_to_a_byte = scales.dtype in SCALE_TYPES and scales.dim() > 1 and codes.shape[-1] == 16 * scales.shape[-1]
    if str(codes.dtype).startswith("torch.float8") and not two_to_a_byte and tensor_scale is None:
        return _fp8(codes, scales, blocks)
    return Packed(matching_bytes(codes, scales, tensor_scale))


def _take_tensor_scale(name: str, tensors: dict[str, Any]) -> Tensor | None:
    """NVFP4's. ModelOpt stores the number itself, and compressed-tensors its reciprocal."""
    reciprocal = tensors.pop(f"{name}_global_scale", None)
    return tensors.pop(f"{name}_scale_2", None) if reciprocal is None else 1 / reciprocal.float()


def _by_columns(key: str, tensors: dict[str, Any]) -> Packed:
    """ModelOpt's NVFP4 for experts that the model holds as [E, K, N]: codes and scales keep that order."""
    names = f"{key}_weight_scale", f"{key}_weight_scale_2"
    if lacking := [name for name in names if name not in tensors]:
        raise ValueError(f"the checkpoint lacks tensors: {lacking[0]}")
    scales, tensor_scale = map(tensors.pop, names)
    return Packed(matching_bytes(tensors[key].mT, torch.atleast_2d(scales).mT, tensor_scale))


def paired(tensors: dict[str, Tensor], blocks: list[Sequence[int]], quantised: bool) -> dict[str, Stored]:
    """The tensors decide, and not the config, which often leaves layers out. `blocks` are its sizes for FP8."""
    found: dict[str, Stored] = dict(tensors)
    for key, codes in tensors.items():
        if codes.itemsize > 1 or codes.dim() < 2 or key not in found:
            continue
        names = [(key.removesuffix(own), scale) for own, scale in _SUFFIXES if key.endswith(own)]
        candidates = [(name, name + scale) for name, scale in names] + [(key, re.sub(r"\bweight$", "scale", key))]
        name, scale = next((pair for pair in candidates if pair[1] != key and pair[1] in tensors), (None, ""))
        if codes.dtype == torch.uint8 and (f"{key}_weight_scale" in tensors or f"{key}_weight_scale_2" in tensors):
            with errors_named(key, TypeError, ValueError):
                found[key] = _by_columns(key, found)
        elif name:
            del found[key], found[scale]
            with errors_named(name.removesuffix(".weight"), TypeError, ValueError):
                found[name] = _pair(codes, tensors[scale], _take_tensor_scale(name, found), blocks)
        elif re.search(r"(\bweight|_packed|_blocks|_proj)$", key) and (quantised or not codes.is_floating_point()):
            raise ValueError(f"the checkpoint lacks tensors: {candidates[0][1]}, the scales of {key}")
    return found
