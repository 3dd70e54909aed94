"""`mxfp4mm bench`."""

import contextlib
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from tqdm import tqdm

from .. import reference
from ..bench import baselines, entry
from ..bench.cases import Case, InputError
from ..bench.timing import Contender, host_microseconds, time_side_by_side
from . import plot, report
from .report import Report


def _baselines(names: Sequence[str] | None) -> list[Contender]:
    available = baselines.available()
    for name in names or ():
        if name not in available:
            raise InputError(f"{name} is not installed, or does not run on this GPU")
    return [contender for name, contender in available.items() if not names or name in names]


def _runs_on(baseline: Contender, case: Case) -> bool:
    """A peer may refuse a shape, or be broken. That is said, and leaves a gap in its column."""
    try:
        baseline.prepare(reference.generate_input(*case))()
    except Exception as error:
        tqdm.write(f"{baseline.name} does not run on {case}: {error!r}")
        return False
    return True


def _host_times(contenders: Sequence[Contender], case: Case) -> dict[str, float]:
    """The floor is left out: it bounds only the device's time."""
    data = reference.generate_input(*case)
    calls = {contender.name: contender.prepare(data) for contender in contenders if contender is not baselines.FLOOR}
    return host_microseconds(calls)


def _measure(module: ModuleType, name: str, others: Sequence[Contender], case: Case, runs: int) -> dict[str, Any]:
    verdict = entry.judge(module, case)
    times, host_times = {}, {}
    if verdict.passed:
        ours = Contender(name, lambda data: partial(module.custom_kernel, data))
        contenders = [ours, *(other for other in others if _runs_on(other, case))]
        for contender, timing in zip(contenders, time_side_by_side(contenders, case, runs), strict=True):
            if not timing.error:
                times[contender.name] = timing.microseconds
            elif contender is ours:
                verdict = verdict._replace(passed=False, message=timing.error)
            else:
                tqdm.write(f"{contender.name} is wrong on {case}: {timing.error}")
        host_times = _host_times([contender for contender in contenders if contender.name in times], case)
    return case._asdict() | verdict._asdict() | {"microseconds": times, "host_microseconds": host_times}


def run(
    cases: Sequence[Case],
    file: Path | None,
    as_json: bool,
    runs: int,
    against: Sequence[str] | None,
    picture: Path | None,
) -> int:
    if picture:
        plot.require_drawable(picture)
    with contextlib.redirect_stdout(sys.stderr):  # Peers and submissions print as they please.
        module, others = entry.load(file), _baselines(against)
        names = [file.name if file else "mxfp4mm", *(other.name for other in others)]
        results = [_measure(module, names[0], others, case, runs) for case in tqdm(cases, disable=None, leave=False)]
    notes = {other.name: other.note for other in others if other.note}
    method = f"mean of {runs} cold calls"
    return report.publish(Report(method, runs, names, list(map(str, cases)), results, notes), as_json, picture)
