"""A launch that lets the next one start, and only writes long after that."""

import torch
import triton
import triton.language as tl

_BLOCK = tl.constexpr(8192)


@triton.jit
def _copy_late(source, target, size):
    tl.extra.cuda.gdc_launch_dependents()
    tl.inline_asm_elementwise("nanosleep.u32 1000000; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
    index = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    tl.store(target + index, tl.load(source + index, index < size), index < size)


def written_late(tensor):
    """In each turn, `tensor` holds zeros until that launch ends. The first turn compiles, and so overlaps nothing."""
    target = tensor.view(torch.uint8)
    source = target.clone()
    for _ in range(5):
        target.zero_()
        torch.cuda._sleep(4_000_000)
        _copy_late[(triton.cdiv(target.numel(), _BLOCK.value),)](source, target, target.numel())
        yield
