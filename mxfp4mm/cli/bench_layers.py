"""`mxfp4mm bench --server`."""

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ..bench import baselines, dense_layer, expected, expert_layer
from ..bench.cases import Case, InputError
from ..bench.dense_layer import OURS, Mode
from ..bench.timing import graph_microseconds, host_microseconds
from ..kernels import dispatch
from ..kernels.common.problem import Problem
from ..serving.rounding import bits_for
from . import plot, report
from .report import Report

_HOST_BURSTS = 5


def _titles(known: Sequence[str], against: Sequence[str] | None, mode: Mode) -> dict[str, str]:
    """The contenders' column heads, by their names on the command line."""
    available = {name: other.name for name, other in baselines.available().items() if name in known}
    for name in against or ():
        if name not in available:
            raise InputError(f"{name} is not installed, or has no part in this view")
    if mode.activation_bits == 8 and "humming" in available:
        available["humming"] += " FP8"
    if mode.dtype == torch.float16 and "bf16" in available:
        available["bf16"] = available["bf16"].replace("bf16", "fp16")
    return {OURS: OURS} | {name: title for name, title in available.items() if not against or name in against}


def _timed(
    calls_of: Callable[[str], list], titles: Mapping[str, str], path: str, fault: str, runs: int
) -> dict[str, Any]:
    """A peer may refuse a shape, or be broken. That is said, and leaves a gap in its column."""
    rounds = {}
    for name, title in () if fault else titles.items():
        try:
            calls = calls_of(name)
            calls[0]()
            rounds[title] = calls
        except Exception as error:
            if name == OURS:
                raise
            tqdm.write(f"{title} does not run: {error!r}")
    firsts = {title: calls[0] for title, calls in rounds.items() if title != baselines.FLOOR.name}
    times = {
        "microseconds": graph_microseconds(rounds, runs),
        "host_microseconds": host_microseconds(firsts, _HOST_BURSTS),
    }
    return {"passed": not fault, "path": path, "message": fault} | times


def _dense(case: Case, titles: Mapping[str, str], mode: Mode, runs: int) -> dict[str, Any]:
    a, weights = dense_layer.random_activations(case, mode), dense_layer.random_weights(case.n, case.k, mode)
    calls_of = partial(dense_layer.calls, a=a, n=case.n, mode=mode)
    bits = bits_for(case.m, mode.activation_bits)
    fault = expected.fault(calls_of(OURS)[0](), a, *weights, bits, *expected.leeway_on_this_gpu(bits))
    bias_type = mode.dtype if mode.bias else None
    problem = Problem(*case.shape, case.n, mode.dtype, bits, bias_type, layout=mode.layout)
    plan = dispatch.plan_for(a.device, problem)
    fault = fault or (plan.fallback and f"fell back: {plan.fallback}")
    return case._asdict() | _timed(calls_of, titles, plan.path, fault, runs)


def _experts(tokens: int, titles: Mapping[str, str], mode: Mode, runs: int) -> dict[str, Any]:
    routes = expert_layer.random_routes(tokens, mode)
    calls_of = partial(expert_layer.calls, routes=routes, mode=mode)
    return {"m": tokens} | _timed(calls_of, titles, "Experts", expert_layer.fault(routes[0], mode), runs)


@torch.inference_mode()
def run(
    cases: Sequence[Case],
    tokens: Sequence[int] | None,
    mode: Mode,
    as_json: bool,
    runs: int,
    against: Sequence[str] | None,
    picture: Path | None,
) -> int:
    if picture:
        plot.require_drawable(picture)
    titles = _titles(expert_layer.NAMES if tokens else dense_layer.NAMES, against, mode)
    notes = {"floor": "only reads the weights, in launches that do not overlap"} if "floor" in titles else {}
    progress = partial(tqdm, disable=None, leave=False)
    with contextlib.redirect_stdout(sys.stderr):  # Peers print as they please.
        if tokens:
            mode, labels = mode._replace(bias=True), list(map(str, tokens))
            results = [_experts(count, titles, mode, runs) for count in progress(tokens)]
        else:
            dense_layer.compile_ahead(list(titles), cases, mode)
            # A layer's shapes are timed together, so that its copies are made once.
            by_layer = sorted(cases, key=lambda case: (case.n, case.k))
            timed = {case: _dense(case, titles, mode, runs) for case in progress(by_layer)}
            labels, results = list(map(str, cases)), [timed[case] for case in cases]
    if "humming" in titles and (tokens or mode.activation_bits == 4):
        notes[titles["humming"]] = "does only the two multiplies" if tokens else "leaves A at 16 bits"
    method = f"back to back in a CUDA graph, median of {runs} replays; {mode}"
    summary = Report(method, runs, list(titles.values()), labels, results, notes, "tokens" if tokens else "M,N,K")
    return report.publish(summary, as_json, picture)
