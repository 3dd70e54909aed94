"""What either view of `mxfp4mm bench` prints and draws."""

import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from ..bench import baselines, machine
from . import plot


class Report(NamedTuple):
    """A result has `passed`, `path`, `message`, and `microseconds` and `host_microseconds` by name. Ours is first."""

    method: str
    runs: int
    names: list[str]
    labels: list[str]
    results: list[dict[str, Any]]
    notes: dict[str, str]
    axis: str = "M,N,K"


def _geometric_means(names: Sequence[str], times: Sequence[dict[str, float]]) -> dict[str, float]:
    complete = [name for name in names if all(name in row for row in times)]
    return {name: statistics.geometric_mean(row[name] for row in times) for name in complete}


def _summary(report: Report) -> list[tuple[str, dict[str, float]]]:
    """A row for each shape, or where those are many, the means for each M."""
    rows = [(label, result["microseconds"]) for label, result in zip(report.labels, report.results, strict=True)]
    if len(rows) <= 12:
        return rows
    by_m: dict[int, list[dict[str, float]]] = {}
    for result in report.results:
        by_m.setdefault(result["m"], []).append(result["microseconds"])
    return [(f"M = {m}", _geometric_means(report.names, times)) for m, times in sorted(by_m.items())]


def _print_times(title: str, heads: Sequence[str], rows: Iterable[tuple[str, dict[str, float]]], digits: int) -> None:
    cells = [[label, *map(times.get, heads[1:])] for label, times in rows]
    print(f"{title}\n\n{tabulate(cells, heads, tablefmt='pipe', floatfmt=f'.{digits}f', missingval='-')}\n")


def _print(report: Report, means: dict[str, float]) -> None:
    labelled, ours = list(zip(report.labels, report.results, strict=True)), report.names[0]
    rows = [(label, result["microseconds"]) for label, result in labelled]
    rows += [row for row in _summary(report) if row not in rows] + [("geomean", means)]
    if ours in means:
        rows.append((f"time / {ours}", {name: mean / means[ours] for name, mean in means.items()}))
    _print_times(f"{machine.headline()}; microseconds, {report.method}", [report.axis, *report.names], rows, digits=2)
    host_heads = [report.axis, *(name for name in report.names if name != baselines.FLOOR.name)]
    host_rows = [(label, result["host_microseconds"]) for label, result in labelled]
    _print_times("Microseconds that the host takes to queue a call", host_heads, host_rows, digits=1)
    for name, note in report.notes.items():
        print(f"{name} {note}.")
    for label, result in labelled:
        print(f"{label}: {result['path']}" + ("" if result["passed"] else f" FAIL: {result['message']}"))


def publish(report: Report, as_json: bool, picture: Path | None) -> int:
    """Print and draw `report`, and return the exit status."""
    means = _geometric_means(report.names, [result["microseconds"] for result in report.results])
    passed = all(result["passed"] for result in report.results)
    if as_json:
        fields = {"method": report.method, "runs": report.runs, "passed": passed, "cases": report.results}
        print(json.dumps(machine.describe() | fields | {"geomean": means, "notes": report.notes}, indent=2))
    else:
        _print(report, means)
    if picture:
        labels, times = zip(*_summary(report), ("geomean", means), strict=True)
        panels, axis = {"microseconds (lower is better)": times}, report.axis if labels[0] in report.labels else ""
        plot.draw(picture, machine.headline(), labels, report.names, panels, axis)
    return 0 if passed else 1
