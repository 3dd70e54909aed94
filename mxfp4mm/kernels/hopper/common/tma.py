"""A as the copy engine reads it: in *boxes* of some rows by 64 values, with the 128-byte swizzle and zeros outside."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...common.base import compile_time, gl
from ...common.problem import Problem


def describer(problem: Problem, box_rows: int) -> tuple[Any, Callable[[Tensor], Any]]:
    """An example to compile with, and the way from A to its descriptor."""
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor  # Not every vendor's Triton has it.

    boxes = [problem.m, problem.k], [problem.k, 1], [box_rows, 64], gl.NVMMASharedLayout(128, 16)

    def describe(a: Tensor) -> Any:
        if a.is_cuda:  # A descriptor needs CUDA's context, which a new thread lacks. The device stays the same.
            torch.cuda.set_device(a.get_device())
        return TensorDescriptor(a, *boxes)

    return describe(torch.empty(0, dtype=problem.dtype, device="meta")), describe


@compile_time
def with_map(kernel: str, text: str) -> str:
    """`text` may use the descriptor's address `map`. Gluon does not tell it, so it must be the first parameter."""
    return f"{{ .reg .b64 map; mov.b64 map, {kernel}_param_0; cvta.param.u64 map, map; {text} }}"


@compile_time
def fetch_map(kernel: str) -> str:
    return with_map(kernel, "prefetch.tensormap [map];")


@compile_time
def copy_box(to: str, column: str, row: str, barrier: str) -> str:
    copy = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    return f"{copy} [{to}], [map, {{{column}, {row}}}], [{barrier}];"
