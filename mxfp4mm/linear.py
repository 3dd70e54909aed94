"""A linear layer with MXFP4 or NVFP4 weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from . import hooks, ops, state
from .formats import (
    Quantized,
    dequantize,
    format_of_rows,
    largest_of,
    matching_bytes,
    pack,
    padded,
    padding,
    quantize,
    quantize_nvfp4,
    row_major,
)
from .kernels.common.base import DIMENSION_LIMIT, require_tensor
from .kernels.common.problem import FLOAT_TYPES, require_activation_bits
from .kernels.common.scales import VALUES_PER_SCALE, require_format, scale_shape
from .ops.packed_weight import PackedWeight, refuse_change, refuse_copy_for_training


def require_features(**sizes: int) -> None:
    for name, size in sizes.items():
        if not 0 < size <= DIMENSION_LIMIT - 64:
            raise ValueError(f"{name} must be from 1 to {DIMENSION_LIMIT - 64}, got {size}")


def quantize_weight(name: str, weight: Tensor, weight_format: str, largest: float = 0) -> Quantized:
    """Of a dense `weight` [..., K], with K padded to a whole group. NVFP4's tensor scale covers the `largest` too."""
    require_tensor(name, weight, FLOAT_TYPES)
    require_format(weight_format)
    if lacking := -weight.shape[-1] % VALUES_PER_SCALE[weight_format]:
        weight = pad(weight, (0, lacking))
    is_mxfp4 = weight_format == "mxfp4"
    quantized = quantize(weight) if is_mxfp4 else quantize_nvfp4(weight, largest_of(weight).clamp(min=largest))
    if not weight.is_meta and (quantized[1].view(torch.uint8) == (255 if is_mxfp4 else 127)).any():
        raise ValueError(f"{name} holds NaN or Inf")
    return quantized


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
    """`nn.Linear` with frozen 4-bit weights. `activation_bits` is as in `matmul`, and `weight_format` as in `quantize`.

    The constructor makes a layer of zeros, for `load_state_dict` to fill; `dtype` is the bias's.
    `weight` is read-only, and unpacked each time that its values are read.
    """

    codes: Tensor
    scales: Tensor
    bias: nn.Parameter | None  # type: ignore[assignment]
    activation_bits: int = 4  # These are for a pickled layer that has none, which ran with 4 bits.
    weight_format: str = "mxfp4"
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
        weight_format: str = "mxfp4",
    ) -> None:
        nn.Module.__init__(self)
        require_activation_bits(activation_bits)
        require_format(weight_format, activation_bits)
        self.activation_bits, self.weight_format = activation_bits, weight_format
        self._dense_type = dtype or torch.bfloat16
        require_features(in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = in_features, out_features
        n, k = out_features + padding(out_features), in_features + padding(in_features)
        # uint8 buffers pass through `.half()` and its kin unchanged.
        self.register_buffer("codes", torch.zeros((n, k // 2), dtype=torch.uint8, device=device))
        self.register_buffer("scales", torch.zeros(scale_shape(n, k, weight_format), dtype=torch.uint8, device=device))
        self.register_parameter("bias", None)
        if bias:
            self.bias = nn.Parameter(torch.zeros(out_features, dtype=dtype, device=device), requires_grad=False)

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, activation_bits: int = 16, weight_format: str = "mxfp4") -> "Linear":
        """Quantise a copy of `linear`, with its hooks."""
        return cls._from_linear(linear, activation_bits, weight_format)

    @classmethod
    def _from_linear(cls, linear: nn.Linear, activation_bits: int, weight_format: str, largest: float = 0) -> "Linear":
        if not isinstance(linear, nn.Linear) or isinstance(linear, Linear):
            raise TypeError(f"linear must be a dense torch.nn.Linear, got {type(linear).__name__}")
        layer = cls._from_dense(*hooks.weights_in_use(linear), activation_bits, weight_format, largest)
        hooks.carry_hooks(linear, layer.train(linear.training), keep_handles=False)
        hooks.require_hooks_to_run(layer)
        return layer

    @classmethod
    def _from_dense(
        cls, weight: Tensor, bias: Tensor | None, activation_bits: int, weight_format: str = "mxfp4", largest: float = 0
    ) -> "Linear":
        layer = cls._from_rows(quantize_weight("linear.weight", weight, weight_format, largest), bias, activation_bits)
        layer.in_features, layer._dense_type = weight.shape[1], weight.dtype
        return layer

    @classmethod
    def from_quantized(
        cls,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None = None,
        *,
        tensor_scale: Tensor | None = None,
        activation_bits: int = 16,
    ) -> "Linear":
        """Copy a checkpoint's row-major codes, [N, K/2] or [N, K/32, 16], and scales [N, K/32].

        With a `tensor_scale`, which is one number or one for each row, they are NVFP4's.
        """
        return cls._from_rows(
            (codes, scales) if tensor_scale is None else (codes, scales, tensor_scale), bias, activation_bits
        )

    @classmethod
    def _from_rows(cls, quantized: Quantized, bias: Tensor | None, activation_bits: int) -> "Linear":
        codes = (quantized := matching_bytes(*quantized))[0]
        if codes.dim() != 2:
            raise ValueError(f"codes must be [N, K/2] or [N, K/32, 16], got {list(codes.shape)}")
        n, k = codes.shape[0], 2 * codes.shape[1]
        layer = cls(k, n, False, "meta", activation_bits=activation_bits, weight_format=format_of_rows(quantized))
        if bias is not None:
            require_tensor("bias", bias, FLOAT_TYPES)
            if bias.shape != (n,) or bias.device != codes.device:
                raise ValueError(f"bias must be [{n}] on {codes.device}, got {list(bias.shape)} on {bias.device}")
            layer.bias = nn.Parameter(bias.detach().clone(), requires_grad=False)
        layer.codes, layer.scales = pack(*padded(quantized))
        return layer

    def to_quantized(self) -> Quantized:
        """Row-major codes and scales, with K rounded up to a whole group; in NVFP4 also each row's tensor scale."""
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
        return state.encode_settings(state.settings_of(self))

    def set_extra_state(self, _: Tensor) -> None:
        """They are there for `from_pretrained`. A layer that is loaded keeps its own bits."""

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = state.placeholder(2)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        state.vet_settings(state_dict, prefix, "weight", self.get_extra_state())
        state.vet_weight(state_dict, prefix, self.codes, self.weight_format, self.out_features, self.in_features)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{sizes}, activation_bits={self.activation_bits}, {self.weight_format.upper()}"
