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
from ..kernels.common.base import Shape
from ..kernels.common.problem import Problem
from ..kernels.hopper.heuristics.candidates import candidates
from ..kernels.hopper.heuristics.estimate import COSTS, Costs, Counts, counts, microseconds, price

Race = Sequence[Timed]  # One problem's configs in one file: another file may be of another card.
_RESTRAINT = 0.05  # on a variant's own costs, so that the shared ones explain what they can


def read_races(file: Path) -> list[Race]:
    races: dict[Problem, list[Timed]] = {}
    for timed in saved_timings.read(file):
        races.setdefault(timed.problem, []).append(timed)
    return list(races.values())


def _pick(race: Race, costs: Mapping[str, Costs]) -> Timed:
    """Among the present candidates, if any was timed."""
    present = set(candidates(race[0].problem))
    race = [timed for timed in race if timed.config in present] or race
    return min(race, key=lambda timed: price(timed.config, timed.problem, costs))


def _fastest(race: Race) -> Timed:
    return min(race, key=lambda timed: timed.microseconds)


def loss(race: Race, costs: Mapping[str, Costs] = COSTS) -> float:
    """The time of the config with the least price over that of the fastest."""
    return _pick(race, costs).microseconds / _fastest(race).microseconds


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


def fit(races: Sequence[Race]) -> dict[str, Costs]:
    """Configs near the fastest matter most. Costs that the timings do not touch stay as they are."""
    rows: dict[str, list] = {}
    for race in races:
        fastest = _fastest(race).microseconds
        for problem, config, time in race:
            name, counted = counts(config, problem)
            rows.setdefault(name, []).append((counted, time, (fastest / time) ** 3))
    return COSTS | {name: _fit_kernel(rows[name]) for name in sorted(rows)}


def _report(title: str, races: Sequence[Race], costs: Mapping[str, Costs]) -> str:
    by_mode: dict[tuple[int, bool], list[tuple[float, Shape]]] = {}
    for race in races:
        problem = race[0].problem
        by_mode.setdefault((problem.activation_bits, problem.repacked), []).append((loss(race, costs), problem.shape))
    rows = []
    for (bits, repacked), lost in sorted(by_mode.items()):
        mean = statistics.geometric_mean(ratio for ratio, _ in lost)
        rows.append([f"{bits}{', repacked' * repacked}", len(lost), mean, *max(lost)])
    table = tabulate(rows, ["Bits", "Shapes", "Geometric mean", "Worst", "at"], "pipe", ".3f")
    return f"With {title}, the choice's time over the fastest config's:\n\n{table}\n"


def run(files: Sequence[Path], check_only: bool) -> int:
    races = [race for file in files for race in read_races(file)]
    print(_report("the present costs", races, COSTS), file=sys.stdout if check_only else sys.stderr)
    if not check_only:
        try:
            costs = fit(races)
        except ImportError:
            raise InputError("fitting needs SciPy: pip install scipy") from None
        print(_report("the new costs", races, costs), file=sys.stderr)
        print(json.dumps(costs, indent=1))
    return 0
