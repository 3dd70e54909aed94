"""Timings of Hopper's configs, as the CSV that `sweep` writes and `fit` reads."""

import csv
import dataclasses
import functools
import io
import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..kernels.common.problem import ACTIVATION_BITS, Problem
from ..kernels.hopper import HopperConfig, HopperDirect, HopperPersistent, HopperStaged
from ..kernels.hopper.heuristics.candidates import candidates
from .cases import InputError, parse_shape

_COLUMNS = ["m", "n", "k", "bits", "kernel", "fields", "microseconds"]
_KERNELS: dict[str, type] = {"direct": HopperDirect, "staged": HopperStaged, "persistent": HopperPersistent}


class Timed(NamedTuple):
    problem: Problem
    config: HopperConfig
    microseconds: float


def as_csv(timings: Iterable[Timed]) -> str:
    text, names = io.StringIO(), {kind: name for name, kind in _KERNELS.items()}
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for problem, config, microseconds in timings:
        fields = " ".join(str(int(value)) for value in dataclasses.astuple(config))
        writer.writerow([*problem.shape, problem.activation_bits, names[type(config)], fields, f"{microseconds:.2f}"])
    return text.getvalue()


@functools.lru_cache(maxsize=1)
def _candidates(problem: Problem) -> set[HopperConfig]:
    return set(candidates(problem))


def _parse(row: list[str]) -> Timed:
    if len(row) != len(_COLUMNS):
        raise ValueError(f"a line has {len(_COLUMNS)} values, not {len(row)}")
    m, n, k, bits, kernel, fields, microseconds = row
    case = parse_shape(f"{m},{n},{k}")
    if kernel not in _KERNELS or int(bits) not in ACTIVATION_BITS or case.m == 0:
        raise ValueError(f"there is no {kernel} kernel for {bits} bits and M = {m}")
    if not 0 < float(microseconds) < math.inf:
        raise ValueError(f"{microseconds} is not a time")
    kinds, texts = [field.type for field in dataclasses.fields(_KERNELS[kernel])], fields.split()
    if kernel == "staged" and len(texts) == len(kinds) + 1:  # Version 0.2 saved an idle field before the last.
        del texts[-2]
    if len(texts) != len(kinds):
        raise ValueError(f"a {kernel} config has {len(kinds)} fields, not {len(texts)}")
    config = _KERNELS[kernel](
        *(bool(int(text)) if kind is bool else int(text) for kind, text in zip(kinds, texts, strict=True))
    )
    problem = Problem(*case.shape, case.n, activation_bits=int(bits))
    if config not in _candidates(problem):
        raise ValueError(f"{config} is not a candidate for {case} with {bits} bits")
    return Timed(problem, config, float(microseconds))


def read(path: Path) -> list[Timed]:
    try:
        rows = list(csv.reader(path.read_text("utf-8-sig").splitlines()))
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if rows[:1] != [_COLUMNS]:
        raise InputError(f"{path} does not start with the line {','.join(_COLUMNS)}")
    timings = []
    for number, row in enumerate(rows, start=1):
        try:
            timings += [_parse(row)] if any(row) and row != _COLUMNS else []
        except (ValueError, InputError) as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if not timings:
        raise InputError(f"{path} holds no timings")
    return timings
