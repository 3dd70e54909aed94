"""`mxfp4mm fit`."""

import json
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from tabulate import tabulate

from ..bench import saved_timings
from ..bench.cases import InputError
from ..bench.saved_timings import Timed
from ..kernels.common.problem import Problem
from ..kernels.hopper.heuristics.candidates import candidates
from ..kernels.hopper.heuristics.estimate import COSTS, Costs, Counts, counts, microseconds, price

_RESTRAINT = 0.05  # on a variant's own costs, so that the shared ones explain what they can


def _by_problem(timings: Sequence[Timed]) -> dict[Problem, list[Timed]]:
    races: dict[Problem, list[Timed]] = {}
    for timed in timings:
        races.setdefault(timed.problem, []).append(timed)
    return races


def _pick(race: Sequence[Timed], costs: Mapping[str, Costs]) -> Timed:
    """Among the present candidates, if any was timed."""
    present = set(candidates(race[0].problem))
    race = [timed for timed in race if timed.config in present] or race
    return min(race, key=lambda timed: price(timed.config, timed.problem, costs))


def _fastest(race: Sequence[Timed]) -> Timed:
    return min(race, key=lambda timed: timed.microseconds)


def losses(timings: Sequence[Timed], costs: Mapping[str, Costs] = COSTS) -> dict[Problem, float]:
    """For each problem, the time of the config with the least price over that of the fastest."""
    races = _by_problem(timings)
    return {problem: _pick(race, costs).microseconds / _fastest(race).microseconds for problem, race in races.items()}


def _fit_kernel(rows: Sequence[tuple[Counts, float, float]]) -> Costs:
    """Each row has counts, their time, and how much its error matters."""
    from scipy.optimize import least_squares

    counted, times, weights = zip(*rows, strict=True)
    groups = [
        {name: np.array([row.get(name, 0.0) for row in group], float) for name in sorted(set().union(*group))}
        for group in zip(*counted, strict=True)
    ]
    # In these units every cost lies between 0 and about 1.
    units = {name: 1 / (count / times).max() for group in groups for name, count in group.items() if count.any()}

    is_particular = np.array([":" in name for name in units])

    def costs(shares: np.ndarray) -> dict[str, float]:
        return {name: unit * share for (name, unit), share in zip(units.items(), shares, strict=True)}

    def errors(shares: np.ndarray) -> np.ndarray:
        misses = np.log(microseconds(Counts(*groups), costs(shares)) / times) * weights
        return np.concatenate([misses, _RESTRAINT * shares * is_particular])

    found = least_squares(errors, np.full(len(units), 0.3), bounds=(0, 2), loss="soft_l1", f_scale=0.05)
    return {name: float(f"{cost:.4g}") for name, cost in costs(found.x.round(6)).items()}


def fit(timings: Sequence[Timed]) -> dict[str, Costs]:
    """Configs near the fastest matter most. Costs that the timings do not touch stay as they are."""
    rows: dict[str, list] = {}
    for race in _by_problem(timings).values():
        fastest = _fastest(race).microseconds
        for problem, config, time in race:
            name, counted = counts(config, problem)
            rows.setdefault(name, []).append((counted, time, (fastest / time) ** 3))
    return COSTS | {name: _fit_kernel(rows[name]) for name in sorted(rows)}


def _report(title: str, timings: Sequence[Timed], costs: Mapping[str, Costs]) -> str:
    found, rows = losses(timings, costs), []
    for mode in sorted({(problem.activation_bits, problem.repacked) for problem in found}):
        lost = {problem: loss for problem, loss in found.items() if (problem.activation_bits, problem.repacked) == mode}
        bits = f"{mode[0]}{', repacked' * mode[1]}"
        worst = max(lost, key=lost.__getitem__)
        rows.append([bits, len(lost), statistics.geometric_mean(lost.values()), lost[worst], worst.shape])
    table = tabulate(rows, ["Bits", "Shapes", "Geometric mean", "Worst", "at"], "pipe", ".3f")
    return f"With {title}, the choice's time over the fastest config's:\n\n{table}\n"


def run(files: Sequence[Path], check_only: bool) -> int:
    timings = [timed for file in files for timed in saved_timings.read(file)]
    print(_report("the present costs", timings, COSTS), file=sys.stdout if check_only else sys.stderr)
    if not check_only:
        try:
            costs = fit(timings)
        except ImportError:
            raise InputError("fitting needs SciPy: pip install scipy") from None
        print(_report("the new costs", timings, costs), file=sys.stderr)
        print(json.dumps(costs, indent=1))
    return 0
