"""Timings of Hopper's configs, as the CSV that `sweep` writes and `fit` reads."""

import csv
import dataclasses
import io
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ..kernels.common.problem import ACTIVATION_BITS, Problem
from ..kernels.hopper import HopperConfig, HopperDirect, HopperFused, HopperPersistent, HopperSkinny, HopperStaged
from .cases import InputError, parse_shape

_KERNELS: dict[str, type] = {
    "direct": HopperDirect,
    "fused": HopperFused,
    "skinny": HopperSkinny,
    "staged": HopperStaged,
    "persistent": HopperPersistent,
}
_BITS = {"direct": (4,), "fused": (4,), "skinny": (16,), "staged": ACTIVATION_BITS, "persistent": (16,)}
_FIELDS = {name: [field.name for field in dataclasses.fields(kind)] for name, kind in _KERNELS.items()}
_MAY_BE_ZERO = ("pdl", "last_wave")
_GONE = {"direct": 3, "staged": 5}  # the place of a field that only version 0.2 had
_NEEDED = ["m", "n", "k", "bits", "kernel", "microseconds"]


class Timed(NamedTuple):
    problem: Problem
    config: HopperConfig
    microseconds: float


def as_csv(timings: Iterable[Timed], setting: Mapping[str, str]) -> str:
    """A comment line for each part of the `setting`, and a column for each field of any config."""
    text, names = io.StringIO(), {kind: name for name, kind in _KERNELS.items()}
    text.writelines(f"# {name}: {value}\n" for name, value in setting.items())
    columns = [*_NEEDED, "repacked", *dict.fromkeys(field for fields in _FIELDS.values() for field in fields)]
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    for problem, config, microseconds in timings:
        row = *problem.shape, problem.activation_bits, names[type(config)], f"{microseconds:.2f}"
        numbers = {name: int(x) for name, x in (vars(config) | {"repacked": problem.repacked}).items()}
        writer.writerow(dict(zip(_NEEDED, row, strict=True)) | numbers)
    return text.getvalue()


def _parse(row: dict[str, str]) -> Timed:
    case, kernel, bits = parse_shape("{m},{n},{k}".format(**row)), row["kernel"], int(row["bits"])
    if bits not in _BITS.get(kernel, ()) or case.m == 0:
        raise ValueError(f"there is no {kernel} kernel for {bits} bits and M = {case.m}")
    if not 0 < (microseconds := float(row["microseconds"])) < math.inf:
        raise ValueError(f"{microseconds} is not a time")
    if texts := row.get("fields", "").split():  # Version 0.2 saved them in order, with some that are gone.
        row |= zip(_FIELDS[kernel], (text for at, text in enumerate(texts) if at != _GONE.get(kernel)), strict=False)
    for name in _FIELDS[kernel]:
        if not row.get(name, "").isdecimal() or not (name not in _MAY_BE_ZERO) <= int(row[name]) <= 512:
            raise ValueError(f"a {kernel} config cannot have {name}={row.get(name, '')!r}")
    if (repacked := row.get("repacked", "0")) not in ("0", "1" if bits == 16 else "0"):
        raise ValueError(f"{bits} bits cannot have repacked={repacked!r}")
    kinds = (bool if field.type is bool else int for field in dataclasses.fields(_KERNELS[kernel]))
    config = _KERNELS[kernel](*(kind(int(row[name])) for kind, name in zip(kinds, _FIELDS[kernel], strict=True)))
    problem = Problem(*case.shape, case.n, activation_bits=bits, layout="repacked" if repacked == "1" else "nibbles")
    return Timed(problem, config, microseconds)


def read(path: Path) -> list[Timed]:
    """Files may be joined end to end."""
    try:
        rows = list(csv.reader(path.read_text("utf-8-sig").splitlines()))
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    timings, columns = [], []
    for number, row in enumerate(rows, start=1):
        try:
            if set(_NEEDED) <= set(row):
                columns = row
            elif any(row) and not row[0].startswith("# "):
                if len(row) != len(columns):
                    raise ValueError(f"it has {len(row)} values, but follows no such header with {','.join(_NEEDED)}")
                named = dict(zip(columns, row, strict=True))
                if (named["kernel"], named["bits"]) != ("direct", "16"):  # Version 0.2 had that kernel.
                    timings.append(_parse(named))
        except (ValueError, InputError) as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if not timings:
        raise InputError(f"{path} holds no timings")
    return timings
