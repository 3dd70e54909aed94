"""The leaderboard's shapes, and the two ways to name others."""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..submission import DIMENSION_LIMIT, Shape

EXAMPLE = "m: 4; n: 2880; k: 512; seed: 1"
MOST_ROWS = 1 << 20
_INTEGER = r"[+-]?\d{1,100}"
_SEPARATOR = re.compile(r"\s*[,;x]\s*|\s+", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"""^[^#]*(#N/A|#[A-Z/0]+[!?]|#{3,}(?="?\s*[,;\t]"?\d))""")
_USUAL_COLUMNS = ("m", "n", "k")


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
    if case.m > MOST_ROWS:
        raise InputError(f"M must be at most 2^20, got {case.m}")
    for name, size in (("N", case.n), ("K", case.k)):
        if size % 64 or not 0 < size < DIMENSION_LIMIT:
            raise InputError(f"{name} must be a multiple of 64, from 64 to below 2^20, got {size}")
    if not 0 <= case.seed < 2**63:
        raise InputError(f"the seed must be from 0 to below 2^63, got {case.seed}")
    return case


def _cells(line: str) -> list[str]:
    """As a spreadsheet or a person separates them. Empty ones at the end are left out."""
    bare = re.sub("[\"']", "", line).strip().rstrip(",; \t")
    return _SEPARATOR.split(bare.lower()) if bare else []


def _are_integers(cells: Sequence[str]) -> bool:
    return all(re.fullmatch(_INTEGER, cell) for cell in cells)


def parse_shape(text: str, columns: Sequence[str] = _USUAL_COLUMNS) -> Case:
    """`M,N,K`, or a row under a header of `columns`."""
    cells = _cells(text)
    if len(cells) != len(columns) or not _are_integers(cells):
        raise InputError(f"{text[:80]!r} is not a shape; write {','.join(columns).upper()}, such as 16,2112,7168")
    return _checked(Case(**dict(zip(columns, map(int, cells), strict=True))))


def _parse_line(line: str, columns: Sequence[str]) -> Case:
    if _are_integers(_cells(line)):
        return parse_shape(line, columns)
    if mapping := re.fullmatch(r"-?\s*\{(.*)\},?", line):  # as in the board's task.yml
        line = mapping[1].replace('"', "").replace(",", ";")
    values: dict[str, int] = {}
    for field in filter(str.strip, line.split(";")):
        match = re.fullmatch(rf"\s*(\w+)\s*[:=]\s*({_INTEGER})\s*", field)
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
    """Lines like `EXAMPLE`, rows of a table, or lines of the board's task.yml; `#` starts a comment."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only comments can hold other characters, so their encoding does not matter.
    text = raw.decode("utf-16" if wide else "utf-8", errors="replace").replace("\ufeff", "")
    cases: list[Case] = []
    columns: Sequence[str] = _USUAL_COLUMNS
    for number, line in enumerate(text.splitlines(), start=1):
        if cell := _SPREADSHEET_ERROR.search(line):  # It would pass for a comment.
            raise InputError(f"{path}, line {number}: {cell[1]} is a spreadsheet's error, not a number")
        cells = _cells(content := line.partition("#")[0].strip())
        if sorted(cells) in (sorted(_USUAL_COLUMNS), sorted(Case._fields)):
            columns = cells
        elif cells:
            try:
                cases.append(_parse_line(content, columns))
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from None
    if not cases:
        raise InputError(f"{path} holds no cases")
    return cases
