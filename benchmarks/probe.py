"""An extension of vLLM's worker, which tells what its process asks of the GPU."""

import collections
from typing import Any

import torch
import triton


class Probe:
    def watch_triton(self) -> None:
        self.loaded_by_triton: list[str] = []
        triton.knobs.runtime.kernel_load_end_hook.add(lambda _, __, name, *___: self.loaded_by_triton.append(name))

    def late_kernels(self) -> list[str]:
        return self.loaded_by_triton

    def start_trace(self) -> None:
        self.trace: Any = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.trace.start()

    def kernel_microseconds(self) -> dict[str, float]:
        """It ends the trace. Where kernels overlap, the earlier has the time."""
        torch.cuda.synchronize()
        self.trace.stop()
        events = self.trace.profiler.kineto_results.events()
        on_gpu = (event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA)
        times: dict[str, float] = collections.defaultdict(float)
        reached = 0
        for start, end, name in sorted((e.start_ns(), e.end_ns(), e.name()[:60]) for e in on_gpu):
            times[name], reached = times[name] + max(end - max(start, reached), 0) / 1e3, max(end, reached)
        return dict(times)
