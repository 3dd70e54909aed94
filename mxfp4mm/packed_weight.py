"""`Linear.weight`: a tensor without values, for code that asks a layer for its shape, type or device."""

from typing import Any, NoReturn

import torch
from torch import Tensor


class PackedWeight(Tensor):
    """Any use of its values is an error, so that nothing can seem to read or change the layer."""

    layer_name: str
    _is_hf_initialized = True  # or transformers would draw new values
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, layer_name: str, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Any:
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight.layer_name = layer_name
        return weight

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            f"{self.layer_name} holds MXFP4, and has no dense weight to read or change. To merge an adapter, call "
            "mxfp4mm.widen(model) first. If the model itself needs this weight, leave the layer out with skip=..."
        )

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        weight = next(leaf for leaf in leaves if isinstance(leaf, cls))
        if func is not torch.ops.aten.detach.default:
            weight._refuse()
        return cls(weight.layer_name, (weight.shape[0], weight.shape[1]), weight.dtype, weight.device)

    # These never reach the dispatcher.
    data: Any = property(lambda self: self, _refuse)
    data_ptr = untyped_storage = _refuse

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({list(self.shape)}, dtype={self.dtype}, device={self.device})"
