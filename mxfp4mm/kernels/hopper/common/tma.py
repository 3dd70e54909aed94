"""Tensors as the copy engine reads them: in *boxes* of lines of 128 bytes, swizzled, and with zeros outside."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...common.base import compile_time, gl


def describer(dtype: torch.dtype, shape: list[int], lines: list[int]) -> tuple[Any, Callable[[Tensor], Any]]:
    """An example to compile with, and the way from a tensor to its descriptor. A box has so many `lines`."""
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor  # Not every vendor's Triton has it.

    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    boxes = shape, strides, [*lines, 128 // dtype.itemsize], gl.NVMMASharedLayout(128, 8 * dtype.itemsize, len(shape))

    def describe(tensor: Tensor) -> Any:
        if tensor.is_cuda:  # A descriptor needs CUDA's context, which a new thread lacks. The device stays the same.
            torch.cuda.set_device(tensor.get_device())
        return TensorDescriptor(tensor, *boxes)

    return describe(torch.empty(0, dtype=dtype, device="meta")), describe


@compile_time
def with_map(kernel: str, text: str, parameter: int = 0) -> str:
    """`text` may use the address `map` of a descriptor, which Gluon does not tell.

    In PTX, each descriptor is followed by two parameters for each of its axes.
    """
    return f"{{ .reg .b64 map; mov.b64 map, {kernel}_param_{parameter}; cvta.param.u64 map, map; {text} }}"


@compile_time
def fetch_map(kernel: str, parameter: int = 0) -> str:
    return with_map(kernel, "prefetch.tensormap [map];", parameter)


@compile_time
def copy_box(to: str, column: str, row: str, barrier: str) -> str:
    copy = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    return f"{copy} [{to}], [map, {{{column}, {row}}}], [{barrier}];"
