"""The leaderboard's shapes, and the two ways to name others."""

import codecs
import re
from pathlib import Path
from typing import NamedTuple

from ..submission import DIMENSION_LIMIT, Shape

EXAMPLE = "m: 4; n: 2880; k: 512; seed: 1"
_SHAPE = re.compile(r"\s*(-?\d+)\s*[,x]\s*(-?\d+)\s*[,x]\s*(-?\d+)\s*", re.IGNORECASE)


class InputError(Exception):
    """The user asked for something impossible; the message says what."""


class Case(NamedTuple):
    m: int
    n: int
    k: int
    seed: int = 0

    @property
    def shape(self) -> Shape:
        return self.m, self.n, self.k

    def __str__(self) -> str:
        return f"{self.m},{self.n},{self.k}"


RANKED = (
    Case(4, 2880, 512, 4565),
    Case(16, 2112, 7168, 15),
    Case(32, 4096, 512, 457),
    Case(32, 2880, 512, 54),
    Case(64, 7168, 2048, 687),
    Case(256, 3072, 1536, 7856),
)
TESTED = (
    Case(8, 2112, 7168, 124),
    Case(16, 3072, 1536, 6635),
    Case(64, 3072, 1536, 45),
    Case(256, 2880, 512, 78),
)


def _checked(case: Case) -> Case:
    if case.m < 0:
        raise InputError(f"M must not be negative, got {case.m}")
    for name, size in (("N", case.n), ("K", case.k)):
        if size % 64 or not 0 < size < DIMENSION_LIMIT:
            raise InputError(f"{name} must be a multiple of 64, from 64 to below 2^20, got {size}")
    if not 0 <= case.seed < 2**63:
        raise InputError(f"the seed must be from 0 to below 2^63, got {case.seed}")
    return case


def parse_shape(text: str) -> Case:
    """`M,N,K` from the command line."""
    sizes = _SHAPE.fullmatch(text)
    if not sizes:
        raise InputError(f"{text!r} is not a shape; write M,N,K, such as 16,2112,7168")
    return _checked(Case(*map(int, sizes.groups())))


def _parse_line(line: str) -> Case:
    if _SHAPE.fullmatch(line):
        return parse_shape(line)
    if mapping := re.fullmatch(r"-?\s*\{(.*)\},?", line):  # as in the board's task.yml
        line = mapping[1].replace('"', "").replace(",", ";")
    values: dict[str, int] = {}
    for field in filter(str.strip, line.split(";")):
        match = re.fullmatch(r"\s*(\w+)\s*[:=]\s*([+-]?\d+)\s*", field)
        if not match:
            raise InputError(f"{field.strip()!r} is not `key: integer`; write `{EXAMPLE}`, or `4,2880,512`")
        key = match[1].lower()
        if key not in Case._fields:
            raise InputError(f"unknown key {match[1]!r}; the keys are m, n, k and seed")
        if key in values:
            raise InputError(f"{key} is given twice")
        values[key] = int(match[2])
    if missing := [key for key in "mnk" if key not in values]:
        raise InputError(f"no value for {', '.join(missing)}")
    return _checked(Case(**values))


def read_cases(path: Path) -> list[Case]:
    """Lines like `EXAMPLE`, like a shape, or as in the board's task.yml; `#` starts a comment."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only comments can hold other characters, so their encoding does not matter.
    text = raw.decode("utf-16" if wide else "utf-8", errors="replace").replace("\ufeff", "")
    cases = []
    for number, line in enumerate(text.splitlines(), start=1):
        if content := line.partition("#")[0].strip():
            try:
                cases.append(_parse_line(content))
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from None
    if not cases:
        raise InputError(f"{path} holds no cases")
    return cases
