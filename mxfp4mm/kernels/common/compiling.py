"""From a kernel to a way to start it. Many plans can be compiled side by side, so that a server starts sooner."""

import contextlib
import functools
import gc
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any

import triton

from .base import launcher_of

_only_queueing = ContextVar("only_queueing", default=False)


def _not_compiled(*_: object) -> None:
    raise RuntimeError("this plan was built only to have its kernels compiled")


def _in_clusters(compiled: Any, ctas: tuple[int, int, int]) -> Callable[..., None]:
    """Triton's `num_ctas` would make one program of a cluster. So only its launcher is told of the two CTAs."""
    driver, runtime, grid = triton.runtime.driver.active, triton.knobs.runtime, (ctas[0] // 2, *ctas[1:])
    device, sizes = driver.get_current_device(), (compiled.metadata.num_warps, 2, compiled.metadata.shared)

    def start(*arguments: object) -> None:
        stream = driver.get_current_stream(device)
        hooks = compiled.launch_metadata(grid, stream, *arguments), runtime.launch_enter_hook, runtime.launch_exit_hook
        compiled.run(*grid, stream, compiled.function, sizes, *hooks, *arguments)

    return start


def compile_launcher(
    kernel: Any,
    grid: tuple[int, int, int],
    example: tuple,
    constants: tuple,
    shared_bytes: int | None = None,
    clustered: bool = False,
    **options: Any,
) -> Callable[..., None]:
    """Under `compile_together` it does not wait. `clustered` CTAs form clusters of two."""
    options["enable_fp_fusion"] = True  # The kernels were tuned with FMAs, which Triton 3.10 makes only on request.
    warm_up = functools.partial(kernel.warmup, *example, *constants, grid=grid, **options)
    if _only_queueing.get():
        warm_up()
        return _not_compiled
    start = launcher_of(kernel, grid, example, constants, shared_bytes, **options)
    return _in_clusters(warm_up(), grid) if clustered else start


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def compile_together(builds: Iterable[Callable[[], object]], cores: int | None = None) -> None:
    """Leave in Triton's cache the kernels of the Hopper plans that `builds` make. The plans themselves cannot run."""

    def compile_all() -> None:
        _only_queueing.set(True)
        with ThreadPoolExecutor(cores or len(os.sched_getaffinity(0))) as threads, triton.AsyncCompileMode(threads):
            for build in builds:
                build()

    # A collection lets one thread into another's `ast.parse`, which fails before Python 3.11.8 (its gh-106905).
    with without_garbage_collection():
        copy_context().run(compile_all)  # After a failed compile, Triton 3.6 leaves its mode set in the context.
