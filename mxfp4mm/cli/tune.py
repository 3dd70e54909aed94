"""`mxfp4mm tune`."""

import itertools
import multiprocessing
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial

import triton
from tqdm import tqdm
from triton.backends.compiler import GPUTarget

from .. import submission
from ..bench import machine, offline, resources
from ..bench.cases import Case
from ..bench.offline import Config, settle_cache_keys
from ..bench.timing import Contender, time_side_by_side
from ..kernels import hopper
from ..kernels.common.problem import Problem
from ..submission import Aiter, Gfx950, Portable, Shape

_SPLITS = (1, 2, 4, 7, 8, 14)
_BATCH = 16
_HEAT_RUNS = 6
_FINALISTS = 6
_FINAL_RUNS = 60


def candidates(target: GPUTarget, shape: Shape) -> tuple[str, list[Config]]:
    """The table that `target` reads, and its configs, the likeliest first."""
    m, n, k = shape
    found: list[Config]
    if target == offline.HOPPER:
        problem = Problem(m, n, k, n)
        table, found = "HOPPER_TABLE", [hopper.choose(problem, alone=True), *hopper.ranked(problem)]
    elif target == offline.GFX950:
        table, found = "GFX950_TABLE", [*submission.gfx950_candidates(*shape), submission.native_gfx950(*shape)]
        if Aiter.serves(*shape):
            found.append(Aiter())
        native = [
            Gfx950(block_m, strips, waves, depth, splits, bypass_l1)
            for block_m, strips, waves, splits in itertools.product((16, 32), range(1, 9), (1, 2, 4, 8, 16), _SPLITS)
            if n % (16 * strips) == 0 and block_m <= max(m, 16) and 128 * waves * splits <= max(k, 128)
            if splits == 1 or k >= 2048
            for depth in {min(triton.cdiv(k, 128 * waves * splits), most) for most in (2, 8)}
            for bypass_l1 in (False, True)
        ]
        found += sorted(native, key=lambda c: abs(c.workgroups(m, n) - 256) + 16 * c.splits)
    else:
        table, found = "PORTABLE_TABLE", [submission.choose_portable(*shape)]
        tiles = itertools.product((16, 32, 64), (32, 64, 128), (128, 256), (4, 8), _SPLITS)
        found += [Portable(*tile) for tile in tiles if tile[0] <= max(m, 16) and tile[2] * tile[4] <= max(k, 128)]
    return table, list(dict.fromkeys(found))


def compile_fault(target: GPUTarget, shape: Shape, config: Config) -> str:
    """Why `config` is not worth timing, or "". This also fills Triton's cache on disk."""
    if isinstance(config, Aiter):
        return ""
    try:
        launches = offline.compile_launches(target, config, shape)
    except Exception as error:
        return f"does not compile: {type(error).__name__}"
    return "spills" if any(map(resources.spills, launches)) else ""


def race(configs: Sequence[Config], case: Case, runs: int) -> dict[Config, float]:
    """The times of the configs that launch and are right."""
    entrants = {}
    for config in configs:
        try:
            multiply = offline.plan_of(config, case.shape).run
        except triton.OutOfResources as error:
            tqdm.write(f"dropped {config}: {error}", sys.stderr)
            continue
        entrants[config] = Contender(str(config), lambda data, f=multiply: partial(f, data[0], data[3], data[4]))  # type: ignore[misc]
    times = {}
    for config, timing in zip(entrants, time_side_by_side(list(entrants.values()), case, runs), strict=True):
        if timing.error:
            tqdm.write(f"dropped {config}: {timing.error}", sys.stderr)
        else:
            times[config] = timing.microseconds
    return times


def search(
    target: GPUTarget, configs: Sequence[Config], case: Case, deadline: float, pool: Executor
) -> dict[Config, float]:
    """Heats until the deadline (at least one), then a final among the fastest."""
    heats: dict[Config, float] = {}
    with tqdm(total=len(configs), desc=str(case), unit="config", disable=None, leave=False) as progress:
        for first in range(0, len(configs), _BATCH):
            batch = configs[first : first + _BATCH]
            faults = pool.map(partial(compile_fault, target, case.shape), batch)
            heats |= race([config for config, fault in zip(batch, faults, strict=True) if not fault], case, _HEAT_RUNS)
            progress.update(len(batch))
            if time.monotonic() > deadline:
                break
    return race(sorted(heats, key=heats.__getitem__)[:_FINALISTS], case, _FINAL_RUNS)


def run(cases: Sequence[Case], seconds: int) -> int:
    target = triton.runtime.driver.active.get_current_target()
    end, status = time.monotonic() + seconds, 0
    workers = min(len(os.sched_getaffinity(0)), _BATCH)
    settle_cache_keys()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), settle_cache_keys) as pool:
        for index, case in enumerate(cases):
            table, configs = candidates(target, case.shape)
            if index == 0:
                file = "mxfp4mm/kernels/hopper/heuristics/chooser.py" if target == offline.HOPPER else "submission.py"
                print(f"# Rows for {table} in {file}, from: {machine.headline()}")
            now = time.monotonic()
            times = search(target, configs, case, now + (end - now) / (len(cases) - index), pool)
            if times:
                best = min(times, key=times.__getitem__)
                print(f"    {case.shape}: {best},  # {times[best]:.2f} us", flush=True)
            else:
                print(f"mxfp4mm tune: no config for {case} compiles without spills and is right", file=sys.stderr)
                status = 1
    return status
