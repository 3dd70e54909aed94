"""Timing a call: as the runner does, with cold caches and checked results; in a graph; and on the host."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import reference
from ..kernels.common.compiling import without_garbage_collection
from ..task import input_t
from .cases import Case

# Far more than any cache, and long enough to fill that the host has queued the call by then.
_FLUSH_BYTES = 2 << 30
_BURSTS = 15
_BURST_CALLS = 50  # Few enough that the GPU's queue never fills.
_Name = TypeVar("_Name")


class Contender(NamedTuple):
    """`prepare` does the untimed work for one input, and returns the call to time."""

    name: str
    prepare: Callable[[input_t], Callable[[], Tensor]]
    checked: bool = True  # whether it computes the task's product
    note: str = ""


class Timing(NamedTuple):
    """`error` describes the first wrong result, if there was one."""

    microseconds: float
    error: str


class Sample(NamedTuple):
    """`late` means that the fill ended before the call was queued, so that the time includes the host's."""

    microseconds: float
    late: bool


def mean_time(samples: Sequence[Sample]) -> float:
    """A few late samples are stalls of the host, and do not count. Many are the contender's own doing."""
    punctual = [sample for sample in samples if not sample.late]
    counted = punctual if len(punctual) >= 0.8 * len(samples) else samples
    return statistics.fmean(sample.microseconds for sample in counted)


def time_once(call: Callable[[], Tensor], flush: Tensor) -> tuple[Sample, Tensor]:
    """The device time of `call`, and its result."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with without_garbage_collection():
        flush.zero_()
        start.record()
        output = call()
        end.record()
        late = start.query()
    end.synchronize()
    return Sample(start.elapsed_time(end) * 1000, late), output


def time_side_by_side(contenders: Sequence[Contender], case: Case, runs: int) -> list[Timing]:
    """The mean over `runs` inputs. Contenders take turns, so that drift reaches all alike."""
    flush = torch.empty(min(_FLUSH_BYTES, torch.cuda.mem_get_info()[0] // 2) // 4, dtype=torch.int32, device="cuda")
    samples: list[list[Sample]] = [[] for _ in contenders]
    errors = [""] * len(contenders)
    for run in range(runs + 1):  # The first compiles, and is not counted.
        data = reference.generate_input(*case.shape, case.seed + 13 * run)
        expected = reference.ref_kernel(data)
        for turn in range(len(contenders)):
            index = (turn + run) % len(contenders)
            sample, output = time_once(contenders[index].prepare(data), flush)
            samples[index].append(sample)
            if contenders[index].checked and not errors[index]:
                errors[index] = reference.compare(output, expected)[1]
    return [Timing(mean_time(times[1:]), error) for times, error in zip(samples, errors, strict=True)]


def host_microseconds(calls: Mapping[str, Callable[[], object]], count: int = _BURSTS) -> dict[str, float]:
    """How long the host takes to queue each call: the median of bursts that take turns, each on an idle GPU."""
    bursts: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(count):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_BURST_CALLS):
                call()
            bursts[name].append((time.perf_counter() - start) / _BURST_CALLS * 1e6)
    return {name: statistics.median(times) for name, times in bursts.items()}


def graph_microseconds(rounds: Mapping[_Name, Sequence[Callable[[], object]]], replays: int) -> dict[_Name, float]:
    """The time of one call, where each contender's calls run back to back in a CUDA graph. The graphs take turns."""
    graphs = {}
    torch.cuda.empty_cache()  # Earlier graphs' memory, which a capture that runs short cannot free.
    with torch.cuda.stream(torch.cuda.Stream()):  # A capture needs a stream of its own.
        torch.cuda.synchronize()
        for name, calls in rounds.items():
            calls[0]()  # Compiles.
            graph = graphs[name] = torch.cuda.CUDAGraph()
            graph.capture_begin()
            try:
                for call in calls:
                    call()
            finally:
                graph.capture_end()
        spans: dict[_Name, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in rounds}
        for _ in range(replays):
            for name, graph in graphs.items():
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                graph.replay()  # Keeps the GPU busy while the timed replay is queued.
                start.record()
                graph.replay()
                end.record()
                spans[name].append((start, end))
        torch.cuda.synchronize()
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in spans[name]) * 1000 / len(calls)
        for name, calls in rounds.items()
    }
