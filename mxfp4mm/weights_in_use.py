"""The tensors that an `nn.Linear` really multiplies by."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _Witness(TorchFunctionMode):
    """Notes the arguments of `linear`, and answers it with zeros."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[Tensor, Tensor | None]] = []

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        self.seen.append((weight.clone(), None if bias is None else bias.clone()))  # A hook may take them away again.
        return input.new_zeros((*input.shape[:-1], len(weight)))

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if func is nn.functional.linear else func)(*args, **(kwargs or {}))


def weights_in_use(linear: nn.Linear) -> tuple[Tensor, Tensor | None]:
    """`.weight` and `.bias` may be stale or empty where a hook supplies them, so such a layer is called once."""
    if not linear._forward_pre_hooks and "forward" not in vars(linear):
        return linear.weight, linear.bias
    device = "cpu" if linear.weight.is_meta else linear.weight.device
    try:
        with torch.no_grad(), _Witness() as witness:
            linear(torch.zeros((1, linear.in_features), dtype=linear.weight.dtype, device=device))
    except Exception as error:
        raise ValueError(f"the layer has a hook, and calling it to see its weights failed: {error!r}") from error
    if len(witness.seen) != 1:
        raise ValueError(f"the layer's hooks or forward multiply {len(witness.seen)} times, so its weights are unclear")
    return witness.seen[0]
