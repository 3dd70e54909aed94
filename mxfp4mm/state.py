"""A layer's state dict: what it holds beside the weights, and the checks on one that is loaded."""

import json
from typing import Any

import torch
from torch import Tensor

from .formats import CODE_TYPES, SCALE_TYPES, unshuffle_codes
from .kernels.common.base import require_tensor
from .kernels.common.scales import format_of

SETTINGS = "_extra_state"  # torch's key for what `get_extra_state` returns


def settings_of(layer: Any) -> dict[str, Any]:
    """A state without a format is MXFP4's."""
    named = {} if layer.weight_format == "mxfp4" else {"weight_format": layer.weight_format}
    return {"activation_bits": layer.activation_bits} | named


def encode_settings(settings: dict[str, Any]) -> Tensor:
    """As bytes, since safetensors holds only tensors, and `.half()` must leave them alone."""
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8, device="cpu")


def decode_settings(state: Tensor) -> dict[str, Any]:
    require_tensor(SETTINGS, state, (torch.uint8,))
    return json.loads(bytes(state.tolist()))


def placeholder(dimensions: int) -> Tensor:
    """It takes the dense weight's key. transformers leaves a missing weight random, but stops at a misshapen one."""
    return torch.ones([1] * dimensions, dtype=torch.bool, device="cpu")


def is_placeholder(tensor: object) -> bool:
    """As it saves, transformers may squeeze one, or join a few."""
    return isinstance(tensor, Tensor) and tensor.dtype == torch.bool and tensor.numel() <= 4


def vet_settings(state: dict[str, Any], prefix: str, dense_name: str, own: Tensor) -> None:
    """Format 1 has no settings, so the layer's `own` stand."""
    if is_placeholder(state.get(prefix + dense_name)):
        del state[prefix + dense_name]
    if prefix + SETTINGS not in state or state[prefix + SETTINGS].is_meta:
        state[prefix + SETTINGS] = own


def vet_weight(state: dict[str, Any], stem: str, like: Tensor, weight_format: str, n: int, k: int) -> None:
    """Ready the codes and scales whose keys start with `stem`, for a layer of [n, k] whose own codes are `like`."""
    for key, types in ((f"{stem}codes", CODE_TYPES), (f"{stem}scales", SCALE_TYPES)):
        if isinstance(state.get(key), Tensor) and state[key].itemsize == 1:
            require_tensor(key, state[key], types)
            state[key] = state[key].view(torch.uint8)  # Loading copies values, which would change other types' bytes.
    codes, scales = state.get(f"{stem}codes"), state.get(f"{stem}scales")
    are_matrices = all(isinstance(tensor, Tensor) and tensor.dim() > 1 for tensor in (codes, scales))
    if are_matrices and (found := format_of(state[f"{stem}codes"], state[f"{stem}scales"])) != weight_format:
        raise ValueError(
            f"{stem}scales are not {weight_format.upper()}'s; build the layer with weight_format={found!r}"
        )
    if n % 64 == k % 64 == 0 or not isinstance(codes, Tensor) or codes.is_meta or codes.shape != like.shape:
        return
    codes = unshuffle_codes(codes.flatten(0, -2).to(torch.uint8)).view(like.shape)
    beyond = codes[..., n:, :], codes[..., (k + 1) // 2 :], codes[..., k // 2 : (k + 1) // 2] >> 4
    if any(part.any() for part in beyond):
        raise ValueError(f"{stem}codes are those of a larger layer than [{n}, {k}]: the padding is not zero")
