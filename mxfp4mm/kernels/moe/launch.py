"""How the layer's plain Triton kernels start. With PDL, on Hopper, each starts before the one ahead has ended."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from ..common.compiling import compile_launcher

Start = Callable[..., None]  # of a kernel's tensors


@triton.jit
def take_turn(PDL: tl.constexpr) -> None:
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def read_ahead(PDL: tl.constexpr) -> None:
    """Before its own wait, a program may read what an earlier launch waited for and only then let the next start.

    The first launch of a layer does so for all of the layer's inputs. The fence empties L1 of older copies.
    """
    if PDL:
        tl.inline_asm_elementwise("fence.acquire.gpu;", "=r", [], tl.int32, False, 1)


def precompiled(kernel: Any, blocks: int, types: tuple, sizes: tuple, constants: tuple, **options: Any) -> Start:
    """The kernel's arguments are tensors of `types`, then `sizes`, then `constants`."""
    start = compile_launcher(kernel, (blocks, 1, 1), (*types, *sizes), constants, launch_pdl=True, **options)
    return lambda *tensors: start(*tensors, *sizes, *constants)


def launcher(kernel: Any, blocks: int, types: tuple, sizes: tuple, constants: tuple, pdl: bool, warps: int) -> Start:
    """Other GPUs go through the JIT each time: on AMD it picks other code for tensors over 2 GiB."""
    if pdl:
        return precompiled(kernel, blocks, types, sizes, (*constants, True), num_warps=warps)
    return lambda *tensors: kernel[(blocks,)](*tensors, *sizes, *constants, False, num_warps=warps)
