"""`Linear.weight`: a read-only tensor whose values are unpacked each time that they are read."""

import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


def refuse_change(layer_name: str) -> NoReturn:
    raise RuntimeError(
        f"{layer_name} holds MXFP4, and has no dense weight to change or to hand to a kernel. To merge an adapter, "
        "call mxfp4mm.widen(model) first. If the model itself needs this weight, leave the layer out with skip=..."
    )


class PackedWeight(Tensor):
    """A write, through a view too, is an error, so that nothing can seem to change the layer."""

    layer_name: str
    unpack: Callable[[], Tensor]
    _is_hf_initialized = True  # or transformers would draw new values
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, layer_name: str, unpack: Callable[[], Tensor], shape: Any, **layout: Any) -> Any:
        weight = Tensor._make_wrapper_subclass(cls, shape, **layout)
        weight.layer_name, weight.unpack = layer_name, unpack
        return weight

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        refuse_change(self.layer_name)

    def _view(self, values: Tensor) -> "PackedWeight":
        layout = {"strides": values.stride(), "dtype": values.dtype, "device": values.device}
        return PackedWeight(self.layer_name, lambda: values, values.shape, **layout)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(argument.name) for argument in func._schema.arguments if argument.is_write]
        for leaf in tree_leaves(written):
            if isinstance(leaf, cls):
                leaf._refuse()
        values, options = tree_map_only(cls, lambda weight: weight.unpack(), (args, kwargs))
        result = func(*values, **options)
        return tree_map_only(Tensor, args[0]._view, result) if func.is_view and isinstance(args[0], cls) else result

    # These never reach the dispatcher.
    data: Any = property(lambda self: self, _refuse)
    data_ptr = untyped_storage = _refuse

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({list(self.shape)}, dtype={self.dtype}, device={self.device})"


def refuse_copy_for_training(layer_name: str) -> None:
    """peft's `modules_to_save` copies a layer and trains its parameters, silently none. Only the stack shows that."""
    if any(frame.f_globals.get("__name__") == "peft.utils.other" for frame, _ in traceback.walk_stack(None)):
        raise RuntimeError(f"{layer_name} holds MXFP4, so modules_to_save cannot train it; leave it out with skip=...")
