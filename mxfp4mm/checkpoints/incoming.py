"""Stand-ins that hold a layer's tensors under the checkpoint's names, until all have arrived."""

from typing import Any

import torch
from torch import Tensor, nn

from ..conversion import dense_experts
from ..experts import Experts
from ..kernels.base import cdiv
from ..linear import Linear, quantize_weight
from .schemes import CODES_NAMES

DENSE, PACKED = "dense", "packed"  # The other layouts are named by their `quant_method`.
_PROJECTIONS = ("gate_up_proj", "down_proj")


def row_major_names(layout: str, weight: str) -> tuple[str, str]:
    """What holds the codes and the scales of the dense tensor `weight`."""
    if layout == "mxfp4":
        return f"{weight}_blocks", f"{weight}_scales"
    return weight + CODES_NAMES.get(layout, "weight_packed").removeprefix("weight"), f"{weight}_scale"


def _empty(*shape: int, dtype: torch.dtype = torch.uint8) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


class Incoming(nn.Module):
    """Takes the place of `dense`, a module of `kind` on the meta device."""

    def __init__(self, dense: Any, kind: str, layout: str, activation_bits: int) -> None:
        super().__init__()
        self.layout, self.is_experts, self.activation_bits = layout, kind == "experts", activation_bits
        self.transposed = kind == "conv1d" or (self.is_experts and dense.is_transposed)
        self.options = dense_experts.gate_options(dense) if self.is_experts else {}
        weights = {name: getattr(dense, name) for name in (_PROJECTIONS if self.is_experts else ("weight",))}
        self.shapes = {name: (weight.mT if self.transposed else weight).shape for name, weight in weights.items()}
        self.bias_names = [f"{name}_bias" for name in _PROJECTIONS] if self.is_experts else ["bias"]
        biases = {name: bias for name in self.bias_names if (bias := getattr(dense, name, None)) is not None}

        if layout == PACKED:
            tensors = self._blank(bool(biases), next(iter(weights.values())).dtype).state_dict()
        elif layout == DENSE:
            tensors = weights | biases
        else:
            tensors = dict(biases)
            for name, (*rows, k) in self.shapes.items():
                codes, scales = row_major_names(layout, name)
                tensors[codes] = _empty(*rows, k // 32, 16) if layout == "mxfp4" else _empty(*rows, k // 2)
                tensors[scales] = _empty(*rows, cdiv(k, 32))
        for name, tensor in tensors.items():
            self.register_parameter(name, _empty(*tensor.shape, dtype=tensor.dtype))
        for name in weights.keys() - tensors.keys():  # A parent may touch it while it sets itself up.
            setattr(self, name, weights[name].detach())
        self.awaited = set(tensors)
        self.fault: Exception | None = None

    def _blank(self, bias: bool, dtype: torch.dtype) -> Linear | Experts:
        if self.is_experts:
            count, hidden, inner = self.shapes["down_proj"]
            return Experts(
                count, hidden, inner, bias, "meta", dtype, **self.options, activation_bits=self.activation_bits
            )
        n, k = self.shapes["weight"]
        return Linear(k, n, bias, "meta", dtype, activation_bits=self.activation_bits)

    def quantize(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        """Trade the dense tensor `name` for places for its codes and scales, and return those by name."""
        expected = self.get_parameter(name)
        if weight.shape != expected.shape:
            raise ValueError(f"{name} is {list(weight.shape)}, but the model needs {list(expected.shape)}")
        quantized = quantize_weight(name, weight.mT if self.transposed else weight)
        tensors = dict(zip(row_major_names(DENSE, name), quantized, strict=True))
        delattr(self, name)
        setattr(self, name, expected.detach())
        for key, tensor in tensors.items():
            self.register_parameter(key, _empty(*tensor.shape))
        self.awaited = self.awaited - {name} | set(tensors)
        return tensors

    def finished(self) -> nn.Module:
        """The layer. If a tensor never came, the stand-in stays, and refuses to run."""
        if self.fault:
            raise self.fault
        if not all(getattr(self.get_parameter(name), "_is_hf_initialized", False) for name in self.awaited):
            return self
        tensors = {name: parameter.detach() for name, parameter in self.named_parameters()}
        if self.layout == PACKED:
            layer = self._blank(any(name.endswith("bias") for name in tensors), torch.bfloat16)
            layer.load_state_dict(tensors, assign=True)
            return layer
        names = (row_major_names(self.layout, name) for name in self.shapes)
        pairs = [(tensors[codes], tensors[scales]) for codes, scales in names]
        biases = [tensors.get(name) for name in self.bias_names]
        if self.is_experts:
            return Experts.from_quantized(
                pairs[0], pairs[1], *biases, **self.options, activation_bits=self.activation_bits
            )
        layer = Linear.from_quantized(*pairs[0], biases[0], activation_bits=self.activation_bits)
        layer.in_features = self.shapes["weight"][1]
        return layer

    def forward(self, *_: object) -> None:
        raise RuntimeError(f"the checkpoint lacks some of this layer's tensors: {sorted(self.awaited)}")
