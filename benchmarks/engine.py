"""Tokens a second in a whole engine, on our kernels and on its own, and how far their results lie apart."""

import argparse
import collections
import functools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from operator import sub
from pathlib import Path
from typing import Any, NamedTuple

import contest
import random_models
import torch
from engines import BATCHES, ENGINES
from tabulate import tabulate

from mxfp4mm.bench import machine

PREFILL = (8, 1024)  # prompts, and their length
_STEPS, _PROFILED_STEPS = 100, 20
_TURNS, _SECONDS_OF_RUNS = 3, 0.8  # The host's speed varies, and bounds a short step. So contenders take turns.
_ODD_LENGTHS = (3, 20, 50, 150, 300, 700, 1500, 3000)
Work = Callable[[], object]


class Result(NamedTuple):
    speeds: list[float]  # tokens a second, for each context and batch, and then in prefill
    start_seconds: float
    late_kernels: list[str]  # that Triton loaded after the start, in vLLM
    stall_seconds: float
    log_probabilities: list[float]
    kernels: list[dict[str, float]]  # µs of a step, for each batch, and then in prefill


def _seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _runs(measure: Callable[[], Sequence[float]]) -> Iterator[Sequence[float]]:
    end = time.perf_counter() + _SECONDS_OF_RUNS
    while time.perf_counter() < end:
        yield measure()


def _entry(options: argparse.Namespace, model: str, backend: str) -> Iterator[Any]:
    began = time.perf_counter()
    cached_tokens = max(BATCHES) * (max(options.contexts) + _STEPS + 12)
    engine = ENGINES[options.engine](model, backend, cached_tokens, options.options)
    start_seconds, draws = time.perf_counter() - began, torch.Generator().manual_seed(0)
    engine.probe("watch_triton")

    def traced(work: Work) -> collections.Counter:
        engine.probe("start_trace")
        work()
        return collections.Counter(engine.probe("kernel_microseconds"))

    def prompts(batch: int, length: int) -> list[list[int]]:
        return torch.randint(engine.vocabulary, (batch, length), generator=draws).tolist()

    def prefill(batch: int, length: int, clock: Callable[[Work], Any] = _seconds) -> Any:
        return clock(engine.queue(prompts(batch, length), 1))

    def decoding(rows: list[list[int]], clock: Callable[[Work], Any], steps: int) -> list:
        """With the `steps`, and without them. After the first call, the prompts are in the prefix cache."""
        return [clock(engine.queue(rows, new)) for new in (1 + steps, 1)]

    stall = sum(prefill(1, length) - prefill(1, length) for length in _ODD_LENGTHS)
    # Short prompts go through the graphs that decoding uses.
    scores = [score for length in (*range(2, 9), 32, 128, 1000) for score in engine.score(prompts(1, length)[0])]
    prefill(*PREFILL)
    batches = [
        rows[:batch] for rows in [prompts(max(BATCHES), length) for length in options.contexts] for batch in BATCHES
    ]
    for rows in batches:
        engine.queue(rows, 4)()
    late_kernels = engine.probe("late_kernels") or []
    measures: list[Callable] = [
        *(functools.partial(decoding, rows, _seconds, _STEPS) for rows in batches),
        lambda: [prefill(*PREFILL), 0],
    ]
    runs: list[list[Sequence[float]]] = [[] for _ in measures]
    for _ in range(_TURNS):
        yield None
        engine.queue(batches[0], _STEPS)()  # After a wait, the host is slow for a moment.
        for so_far, measure in zip(runs, measures, strict=True):
            so_far += _runs(measure)
    tokens = [*(len(rows) * _STEPS for rows in batches), PREFILL[0] * PREFILL[1]]
    speeds = [count / sub(*map(min, zip(*times, strict=True))) for count, times in zip(tokens, runs, strict=True)]
    kernels = []
    if options.profile:
        profiles = (sub(*decoding(rows, traced, _PROFILED_STEPS)) for rows in batches[: len(BATCHES)])
        kernels = [{name: total / _PROFILED_STEPS for name, total in times.most_common()} for times in profiles]
        kernels.append(dict(prefill(*PREFILL, traced)))
    yield tuple(Result(speeds, start_seconds, late_kernels, stall, scores, kernels))


def _print(results: dict[str, Result], contexts: Sequence[int]) -> None:
    def table(title: str, heads: list[str], row: Callable[[Result], list], style: str) -> None:
        rows = [[name, *row(result)] for name, result in results.items()]
        print(f"\n{title}\n\n{tabulate(rows, ['', *heads], 'pipe', style)}")

    def distances(one: Result) -> list[float]:
        pairs = (zip(one.log_probabilities, other.log_probabilities, strict=True) for other in results.values())
        return [statistics.fmean(abs(x - y) for x, y in pair) for pair in pairs]

    phases = [*(f"Batch {batch} after {context}" for context in contexts for batch in BATCHES), "Prefill"]
    table("Tokens a second", phases, lambda result: result.speeds, ",.0f")
    table(
        "Starting",
        ["Seconds", "Later stalls, s", "Triton kernels loaded later"],
        lambda r: [r.start_seconds, r.stall_seconds, " ".join(sorted(set(r.late_kernels)))],
        ".2f",
    )
    table("Mean distance between the log-probabilities of random prompts", list(results), distances, ".4f")
    for name, result in results.items():
        if kernels := result.kernels:
            rows = [
                [kernel, *(step.get(kernel) for step in kernels)] for kernel in collections.ChainMap(*kernels[::-1])
            ]
            heads = ["", *phases[: len(BATCHES)], phases[-1]]
            rows.append(["all", *(sum(step.values()) for step in kernels)])
            print(f"\nµs of a step: {name}\n\n{tabulate(rows, heads, 'pipe', '.0f')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a name or a folder; {', '.join(random_models.MODELS)} get random weights")
    parser.add_argument("--engine", choices=ENGINES, default="vllm")
    parser.add_argument("--contenders", nargs="+", choices=contest.CONTENDERS, default=["mxfp4mm", "default"])
    parser.add_argument("--contexts", type=int, nargs="+", default=[16], help="the tokens before decoding")
    parser.add_argument("--options", type=json.loads, default={}, metavar="JSON", help="arguments for the engine")
    parser.add_argument("--profile", action="store_true", help="list the kernels of a step, in vLLM")
    options = parser.parse_args()
    contest.require_gpu()
    with tempfile.TemporaryDirectory() as folder:
        is_random = options.model in random_models.MODELS
        if is_random:
            random_models.write_checkpoint(*random_models.MODELS[options.model](), Path(folder), "cuda")
            torch.cuda.empty_cache()
        entry = functools.partial(_entry, options, folder if is_random else options.model)
        results = contest.run([(name, entry) for name in options.contenders])
    print(f"{machine.headline()}; {options.model}{', random weights' * is_random}")
    named = zip(options.contenders, results, strict=True)
    _print({name: Result(*result) for name, result in named if result}, options.contexts)
    if None in results:
        parser.exit(1, "A contender failed; its error is above.\n")


if __name__ == "__main__":
    main()
