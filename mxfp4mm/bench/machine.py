"""The device that the commands run on."""

import os
from collections.abc import Iterable

import torch
import triton

from .cases import Case, InputError

# The reference works in float64, and holds several temporaries of each matrix.
_REFERENCE_BYTES_PER_ELEMENT = 28


def has_gpu() -> bool:
    return torch.cuda.is_available()


def require_gpu(command: str) -> None:
    if not has_gpu():
        raise InputError(f"{command} needs a GPU, and torch {torch.__version__} finds none")


def describe() -> dict[str, str]:
    """What a result was measured on."""
    device = torch.cuda.get_device_name() if has_gpu() else "CPU"
    return {"device": device, "torch": str(torch.__version__), "triton": triton.__version__}


def headline() -> str:
    return "{device}, torch {torch}, Triton {triton}".format(**describe())


def require_memory(cases: Iterable[Case]) -> None:
    """Refuse, before any work, a case whose check cannot fit."""
    available = torch.cuda.mem_get_info()[0] if has_gpu() else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for case in cases:
        needed = _REFERENCE_BYTES_PER_ELEMENT * (case.m * case.k + case.n * case.k + case.m * case.n)
        if needed > available:
            raise InputError(
                f"{case} is too large: checking it takes about {needed / 2**30:,.1f} GiB, "
                f"and the {describe()['device']} has {available / 2**30:,.1f} GiB"
            )
