"""A linear layer with MXFP4 weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from . import hooks, ops, state
from .formats import dequantize, matching_bytes, pack, quantize, row_major
from .kernels.common.base import DIMENSION_LIMIT, padded_scale_shape, require_tensor
from .kernels.common.problem import FLOAT_TYPES, require_activation_bits
from .ops.packed_weight import PackedWeight, refuse_change, refuse_copy_for_training


def padding(size: int) -> int:
    return -size % 64


def require_features(**sizes: int) -> None:
    for name, size in sizes.items():
        if not 0 < size <= DIMENSION_LIMIT - 64:
            raise ValueError(f"{name} must be from 1 to {DIMENSION_LIMIT - 64}, got {size}")


def quantize_weight(name: str, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Row-major codes and scales of a dense `weight` [..., K], with K padded to a whole group."""
    require_tensor(name, weight, FLOAT_TYPES)
    codes, scales = quantize(pad(weight, (0, -weight.shape[-1] % 32)) if weight.shape[-1] % 32 else weight)
    if not weight.is_meta and (scales == 255).any():
        raise ValueError(f"{name} holds NaN or Inf")
    return codes, scales


def as_activations(x: Tensor, features: int) -> tuple[Tensor, bool]:
    """`x` [..., features] in 16 bits, padded as the weights are; and whether the result must go back to fp32."""
    if isinstance(x, Tensor) and not x.is_meta and torch.is_autocast_enabled(kind := x.device.type):
        x = x.to(torch.get_autocast_dtype(kind))
    require_tensor("x", x, FLOAT_TYPES)
    if is_fp32 := x.dtype == torch.float32:
        x = x.bfloat16()
    if x.dim() == 0 or x.shape[-1] != features:
        raise ValueError(f"x must be [..., {features}], got {list(x.shape)}")
    return pad(x, (0, padding(features))) if features % 64 else x, is_fp32


class Linear(nn.Linear):
    """`nn.Linear` with frozen MXFP4 weights. `activation_bits` is as in `matmul`.

    The constructor makes a layer of zeros, for `load_state_dict` to fill; `dtype` is the bias's.
    `weight` is read-only, and unpacked each time that its values are read.
    """

    codes: Tensor
    scales: Tensor
    bias: nn.Parameter | None  # type: ignore[assignment]
    activation_bits: int = 4  # These are for a pickled layer that has none, which ran with 4 bits.
    _dense_type: torch.dtype = torch.bfloat16
    _name: str = "this mxfp4mm.Linear"
    _is_hf_initialized = True  # or transformers would draw a new weight, as for any `nn.Linear`

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation_bits: int = 16,
    ) -> None:
        nn.Module.__init__(self)
        require_activation_bits(activation_bits)
        self.activation_bits, self._dense_type = activation_bits, dtype or torch.bfloat16
        require_features(in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = in_features, out_features
        n, k = out_features + padding(out_features), in_features + padding(in_features)
        # uint8 buffers pass through `.half()` and its kin unchanged.
        self.register_buffer("codes", torch.zeros((n, k // 2), dtype=torch.uint8, device=device))
        self.register_buffer("scales", torch.zeros(padded_scale_shape(n, k), dtype=torch.uint8, device=device))
        self.register_parameter("bias", None)
        if bias:
            self.bias = nn.Parameter(torch.zeros(out_features, dtype=dtype, device=device), requires_grad=False)

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, activation_bits: int = 16) -> "Linear":
        """Quantise a copy of `linear`, with its hooks."""
        if not isinstance(linear, nn.Linear) or isinstance(linear, Linear):
            raise TypeError(f"linear must be a dense torch.nn.Linear, got {type(linear).__name__}")
        layer = cls._from_dense(*hooks.weights_in_use(linear), activation_bits).train(linear.training)
        hooks.carry_hooks(linear, layer, keep_handles=False)
        hooks.require_hooks_to_run(layer)
        return layer

    @classmethod
    def _from_dense(cls, weight: Tensor, bias: Tensor | None, activation_bits: int) -> "Linear":
        layer = cls.from_quantized(*quantize_weight("linear.weight", weight), bias, activation_bits=activation_bits)
        layer.in_features, layer._dense_type = weight.shape[1], weight.dtype
        return layer

    @classmethod
    def from_quantized(
        cls, codes: Tensor, scales: Tensor, bias: Tensor | None = None, *, activation_bits: int = 16
    ) -> "Linear":
        """Copy a checkpoint's row-major codes, [N, K/2] or [N, K/32, 16], and scales [N, K/32]."""
        codes, scales = matching_bytes(codes, scales)
        if codes.dim() != 2:
            raise ValueError(f"codes must be [N, K/2] or [N, K/32, 16], got {list(codes.shape)}")
        n, k = codes.shape[0], 2 * codes.shape[1]
        layer = cls(k, n, bias=False, device="meta", activation_bits=activation_bits)
        if bias is not None:
            require_tensor("bias", bias, FLOAT_TYPES)
            if bias.shape != (n,) or bias.device != codes.device:
                raise ValueError(f"bias must be [{n}] on {codes.device}, got {list(bias.shape)} on {bias.device}")
            layer.bias = nn.Parameter(bias.detach().clone(), requires_grad=False)
        layer.codes, layer.scales = pack(
            pad(codes, (0, padding(k) // 2, 0, padding(n))), pad(scales, (0, padding(k) // 32, 0, padding(n)))
        )
        return layer

    def to_quantized(self) -> tuple[Tensor, Tensor]:
        """Row-major codes [N, K/2] and scales [N, K/32], with K rounded up to a whole group."""
        return row_major(self.codes, self.scales, self.out_features, self.in_features)

    def to_dense(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The weight's values [N, K]."""
        return dequantize(*self.to_quantized())[:, : self.in_features].to(dtype).contiguous()

    def forward(self, x: Tensor) -> Tensor:
        x, is_fp32 = as_activations(x, self.in_features)
        out = ops.linear(x, self.codes, self.scales, self.bias, self.activation_bits, self.out_features)
        return out.float() if is_fp32 else out

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            shape, dtype = (self.out_features, self.in_features), self._dense_type
            return PackedWeight(self._name, partial(self.to_dense, dtype), shape, dtype=dtype, device=self.codes.device)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not isinstance(value, PackedWeight):  # peft hands a layer its own weight, as it unloads.
            refuse_change(self._name)

    def __getstate__(self) -> dict[str, Any]:
        refuse_copy_for_training(self._name)
        return super().__getstate__()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._dense_type = fn(torch.empty(0, dtype=self._dense_type, device="cpu")).dtype
        return super()._apply(fn, recurse)

    def reset_parameters(self) -> None:
        """The weights are frozen."""

    def get_extra_state(self) -> Tensor:
        return state.encode_settings({"activation_bits": self.activation_bits})

    def set_extra_state(self, _: Tensor) -> None:
        """The bits are there for `from_pretrained`. A layer that is loaded keeps its own."""

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = state.placeholder(2)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        state.vet_settings(state_dict, prefix, "weight", self.get_extra_state())
        state.vet_weight(state_dict, prefix, self.codes, self.out_features, self.in_features)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, activation_bits={self.activation_bits}, MXFP4"
