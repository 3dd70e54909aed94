"""The host's side of a launch: the card's size, and memory for one call."""

import functools
from collections.abc import Callable

import torch
import triton
from torch import Tensor

# The allocator that torch.compile's own code calls. It skips the dispatcher, but is not public.
try:
    from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]
except ImportError:
    _empty_strided_cuda = None

SHARED_BYTES = 227 * 1024
_H100_SMS = 132


def sm_count() -> int:
    """Those of the current GPU. Without one, choices are made for an H100 SXM."""
    if not torch.cuda.is_available():
        return _H100_SMS
    return torch.cuda.get_device_properties().multi_processor_count


def register_limit(warps: int, ctas: int) -> int:
    """Of a thread, if so many CTAs share an SM."""
    return min(255, 2048 // (warps * ctas) // 8 * 8)


def shared_limit(ctas: int) -> int:
    """The bytes of each of so many CTAs on an SM. The driver takes a KiB more for each."""
    return (SHARED_BYTES + 1024) // ctas // 128 * 128 - 1024


def allocator(rows: int, columns: int, dtype: torch.dtype) -> Callable[[], Tensor]:
    """The host's quickest way to a new matrix on the current device."""
    device = triton.runtime.driver.active.get_active_torch_device()
    if _empty_strided_cuda and device.type == "cuda":
        return functools.partial(_empty_strided_cuda, (rows, columns), (columns, 1), dtype)
    return functools.partial(torch.empty, rows, columns, dtype=dtype, device=device)


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
