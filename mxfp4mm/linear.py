"""A linear layer with MXFP4 weights."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .formats import FLOAT_TYPES, Weight, matching_bytes, pack, quantize
from .ops import ACTIVATION_TYPES, matmul
from .submission import DIMENSION_LIMIT, padded_scale_shape, require_tensor


def _padding(size: int) -> int:
    return -size % 64


class Linear(nn.Module):
    """`nn.Linear` for inference, with weights and activations in MXFP4.

    The constructor makes a layer of zeros, for `load_state_dict` to fill; `dtype` is the bias's.
    """

    codes: Tensor
    scales: Tensor
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if not 0 < size <= DIMENSION_LIMIT - 64:
                raise ValueError(f"{name} must be from 1 to {DIMENSION_LIMIT - 64}, got {size}")
        self.in_features, self.out_features = in_features, out_features
        n, k = out_features + _padding(out_features), in_features + _padding(in_features)
        # uint8 buffers pass through `.half()` and its kin unchanged.
        self.register_buffer("codes", torch.zeros((n, k // 2), dtype=torch.uint8, device=device))
        self.register_buffer("scales", torch.zeros(padded_scale_shape(n, k), dtype=torch.uint8, device=device))
        self.register_parameter("bias", None)
        if bias:
            self.bias = nn.Parameter(torch.zeros(out_features, dtype=dtype, device=device), requires_grad=False)

    @classmethod
    def from_linear(cls, linear: nn.Linear) -> "Linear":
        """Quantise a copy of `linear`."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be a torch.nn.Linear, got {type(linear).__name__}")
        require_tensor("linear.weight", linear.weight, FLOAT_TYPES)
        weight = linear.weight.detach()
        if not weight.is_meta and not weight.isfinite().all():
            raise ValueError("linear.weight holds NaN or Inf")
        layer = cls.from_quantized(*quantize(pad(weight, (0, _padding(weight.shape[1])))), linear.bias)
        layer.in_features = weight.shape[1]
        return layer.train(linear.training)

    @classmethod
    def from_quantized(cls, codes: Tensor, scales: Tensor, bias: Tensor | None = None) -> "Linear":
        """Copy a checkpoint's row-major codes, [N, K/2] or [N, K/32, 16], and scales [N, K/32]."""
        if isinstance(codes, Tensor) and codes.dim() == 3 and codes.shape[2] == 16 and codes.itemsize == 1:
            codes = codes.view(torch.uint8).flatten(1)
        codes, scales = matching_bytes(codes, scales)
        if codes.dim() != 2:
            raise ValueError(f"codes must be [N, K/2] or [N, K/32, 16], got {list(codes.shape)}")
        n, k = codes.shape[0], 2 * codes.shape[1]
        layer = cls(k, n, bias=False, device="meta")
        if bias is not None:
            require_tensor("bias", bias, FLOAT_TYPES)
            if bias.shape != (n,) or bias.device != codes.device:
                raise ValueError(f"bias must be [{n}] on {codes.device}, got {list(bias.shape)} on {bias.device}")
            layer.bias = nn.Parameter(bias.detach().clone(), requires_grad=False)
        layer.codes, layer.scales = pack(
            pad(codes, (0, _padding(k) // 2, 0, _padding(n))), pad(scales, (0, _padding(k) // 32, 0, _padding(n)))
        )
        return layer

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and not x.is_meta and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        require_tensor("x", x, ACTIVATION_TYPES)
        if x.dim() == 0 or x.shape[-1] != self.in_features:
            raise ValueError(f"x must be [..., {self.in_features}], got {list(x.shape)}")
        if _padding(self.in_features):
            x = pad(x, (0, _padding(self.in_features)))
        out = matmul(x, Weight(self.codes, self.scales))
        if _padding(self.out_features):
            out = out[..., : self.out_features]
        return out.contiguous() if self.bias is None else out + self.bias.to(out.dtype)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, MXFP4"
