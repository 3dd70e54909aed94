"""Before a server's first request: compile what its layers need, and check each kind of Hopper plan once."""

import os
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch

from ..kernels import dispatch
from ..kernels.common.base import architecture_of
from ..kernels.common.compiling import compile_together
from ..kernels.moe import dispatch as moe
from .trials import Trial

Trials = Callable[[torch.device, Any], Iterable[Trial]]
_warmed: set[Hashable] = set()  # A model's layers are alike.


class Warming(NamedTuple):
    plans: int
    compile_seconds: float
    check_seconds: float
    fault: str  # After one, all layers use the portable kernels.


def warm_up(device: torch.device, trials_for: Trials, longest: Hashable, local_ranks: int = 1) -> Warming | None:
    """For a layer whose `longest` call is described. None if nothing is left to do. `local_ranks` share the cores."""
    architecture = architecture_of(device)
    if architecture == "cpu" or (key := (device, trials_for, longest)) in _warmed:
        return None
    _warmed.add(key)
    with torch.accelerator.device_index(device.index), torch.no_grad():
        began, trials = time.perf_counter(), list(trials_for(device, longest))
        prepared = time.perf_counter()
        if is_hopper := dispatch.has_hopper_kernels(architecture):
            compile_together((trial.build for trial in trials), max(len(os.sched_getaffinity(0)) // local_ranks, 1))
            for trial in trials:  # This loads the kernels, as the first calls would have to.
                trial.build()
        compiled = time.perf_counter()
        wrong = [trial.name for trial in trials if not trial.is_right()]
    fault = f"{wrong[0]} gave wrong results" if wrong and is_hopper else ""
    if fault:
        dispatch.distrust_hopper(fault)
        moe.plan_for.cache_clear()
    return Warming(len(trials), compiled - prepared, time.perf_counter() - compiled + prepared - began, fault)
