"""`mxfp4mm sweep`."""

import multiprocessing
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import triton
from tqdm import tqdm

from .. import __version__
from ..bench import dense_layer, machine, offline, saved_timings
from ..bench.cases import Case, InputError
from ..bench.saved_timings import Timed
from ..bench.timing import Contender, graph_microseconds, time_side_by_side
from ..kernels import hopper
from ..kernels.common.problem import Problem
from .export import require_new_file, write_new_file

_REPLAYS, _COLD_RUNS = 3, 8


def _compile(problem: Problem, config: hopper.HopperConfig) -> None:
    offline.compile_problem(offline.HOPPER, config, problem)


def _time(case: Case, problem: Problem, configs: Sequence[hopper.HopperConfig]) -> list[float]:
    runs = [config.plan(problem).run for config in configs]
    if problem.activation_bits == 4:
        alone = [Contender("", lambda data, run=run: partial(run, data[0], *data[3:]), False) for run in runs]  # type: ignore[misc]
        return [timing.microseconds for timing in time_side_by_side(alone, case, _COLD_RUNS)]
    mode = dense_layer.Mode(problem.activation_bits)
    a, layers = dense_layer.random_activations(case, mode), dense_layer.layers(dense_layer.OURS, case.n, case.k, mode)
    rounds = {run: [partial(run, a, layer.codes, layer.scales) for layer in layers] for run in runs}
    return list(graph_microseconds(rounds, _REPLAYS).values())


@torch.inference_mode()
def run(cases: Sequence[Case], bits: int, most: int, file: Path) -> int:
    if triton.runtime.driver.active.get_current_target() != offline.HOPPER:
        raise InputError(f"sweep times Hopper's kernels, and this is a {machine.describe()['device']}")
    require_new_file(file)
    layout = dense_layer.Mode(bits).layout
    problems = {case: Problem(*case.shape, case.n, activation_bits=bits, layout=layout) for case in cases}
    entrants = {case: hopper.ranked(problem)[:most] for case, problem in problems.items()}
    pairs = ((problems[case], config) for case in problems for config in entrants[case])
    kernels = {config.kernel(problem): (problem, config) for problem, config in pairs}
    offline.settle_cache_keys()
    workers, context = min(len(os.sched_getaffinity(0)), len(kernels)), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, offline.settle_cache_keys) as pool:
        list(pool.map(_compile, *zip(*kernels.values(), strict=True)))
    timings: list[Timed] = []
    # A layer's shapes are timed together, so that its copies are made once.
    for case in tqdm(sorted(problems, key=lambda case: (case.n, case.k)), disable=None, leave=False):
        times = _time(case, problems[case], entrants[case])
        timings += map(partial(Timed, problems[case]), entrants[case], times)
    write_new_file(file, saved_timings.as_csv(timings, machine.describe() | {"mxfp4mm": __version__}).encode())
    print(f"wrote {len(timings)} timings to {file}, from: {machine.headline()}", file=sys.stderr)
    return 0
