"""Our layer in place of a dense module of the meta device."""

from typing import Any

import torch
from torch import Tensor

from ...experts import Experts
from ...formats import Quantized
from ...kernels.common.scales import VALUES_PER_SCALE
from ...linear import Linear, quantize_weight
from ..conversion import dense_experts
from .stored import depth_of, split


class Recipe:
    """How `dense`, a module of `kind`, becomes ours. Its tensors may arrive in any order."""

    def __init__(self, dense: Any, kind: str, activation_bits: int, weight_format: str, largest: float) -> None:
        self.weight_format, self.largest = weight_format, largest
        self.is_experts = kind == "experts"
        self.transposed = kind == "conv1d" or (self.is_experts and dense.is_transposed)
        self.options: dict[str, Any] = (dense_experts.gate_options(dense) if self.is_experts else {}) | {
            "activation_bits": activation_bits,
            "weight_format": weight_format,
        }
        names = dense_experts.projections(dense) if self.is_experts else ("weight",)
        self.weights = {name: getattr(dense, name).detach() for name in names}
        self.bias_names = [f"{name}_bias" for name in names] if self.is_experts else ["bias"]
        self.biases = {name: bias for name in self.bias_names if (bias := getattr(dense, name, None)) is not None}
        self.dtype = next(iter(self.weights.values())).dtype
        self._arrived: dict[str, Any] = {}

    def _rows(self, name: str) -> torch.Size:
        return (self.weights[name].mT if self.transposed else self.weights[name]).shape

    def blank(self) -> Linear | Experts:
        if self.is_experts:
            count, hidden, inner = self._rows("down_proj")
            return Experts(count, hidden, inner, bool(self.biases), "meta", self.dtype, **self.options)
        n, k = self._rows("weight")
        return Linear(k, n, bool(self.biases), "meta", self.dtype, **self.options)

    def _quantized(self, name: str, tensor: Tensor) -> Quantized:
        *rows, k = self._rows(name)
        if tensor.dtype != torch.uint8:
            self._require_shape(name, tensor.shape, self.weights[name].shape)
            return quantize_weight(name, tensor.mT if self.transposed else tensor, self.weight_format, self.largest)
        k += -k % VALUES_PER_SCALE[self.weight_format]
        self._require_shape(name, (*tensor.shape[:-1], depth_of(tensor, self.weight_format)), (*rows, k))
        return split(tensor, self.weight_format)

    @staticmethod
    def _require_shape(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
        if found != wanted:
            raise ValueError(f"{name} is {list(found)}, but the model needs {list(wanted)}")

    def add(self, name: str, tensor: Tensor) -> Linear | Experts | None:
        """Take a bias, a dense weight or its `stored.join`ed rows. The last to arrive gives the layer."""
        if name in self.biases:
            self._require_shape(name, tensor.shape, self.biases[name].shape)
        self._arrived[name] = tensor if name in self.biases else self._quantized(name, tensor)
        if len(self._arrived) < len(self.weights) + len(self.biases):
            return None
        pairs = [self._arrived.pop(name) for name in self.weights]
        biases = [self._arrived.pop(name, None) for name in self.bias_names]
        if self.is_experts:
            return Experts.from_quantized(pairs[0], pairs[1], *biases, **self.options)
        layer = Linear._from_rows(pairs[0], biases[0], self.options["activation_bits"])
        layer.in_features, layer._dense_type = self._rows("weight")[1], self.dtype
        return layer
