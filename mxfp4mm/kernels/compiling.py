"""Compiling the kernels of many plans side by side, so that a server starts sooner."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import triton

from .. import submission

_only_queueing = ContextVar("only_queueing", default=False)


def _not_compiled(*_: object) -> None:
    raise RuntimeError("this plan was built only to have its kernels compiled")


def compile_launcher(
    kernel: Any,
    grid: tuple[int, int, int],
    example: tuple,
    constants: tuple,
    shared_bytes: int | None = None,
    **options: Any,
) -> Callable[..., None]:
    """The submission's, except that under `compile_together` it does not wait."""
    if not _only_queueing.get():
        return submission.compile_launcher(kernel, grid, example, constants, shared_bytes, **options)
    kernel.warmup(*example, *constants, grid=grid, **options)
    return _not_compiled


def compile_together(builds: Iterable[Callable[[], object]]) -> None:
    """Leave in Triton's cache the kernels of the Hopper plans that `builds` make. The plans themselves cannot run."""
    before = _only_queueing.set(True)
    try:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads, triton.AsyncCompileMode(threads):
            for build in builds:
                build()
    finally:
        _only_queueing.reset(before)
