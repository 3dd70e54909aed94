"""`mxfp4mm check`."""

import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from ..bench import entry, machine
from ..bench.cases import Case


def run(cases: Sequence[Case], file: Path | None, as_json: bool) -> int:
    results = []
    # With --json, the progress and a submission's own prints must stay out of the JSON.
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        module = entry.load(file)
        print(machine.headline())
        if not machine.has_gpu():
            print("No GPU found: Triton kernels run in its interpreter. This checks answers, not speed.")
        for number, case in enumerate(cases, start=1):
            print(f"{f'[{number}/{len(cases)}]':>7} {case!s:16}", end=" ", flush=True)
            verdict = entry.judge(module, case)
            print("ok  " if verdict.passed else "FAIL", verdict.path, flush=True)
            if verdict.message:
                print(f"        {verdict.message}")
            results.append(case._asdict() | verdict._asdict())
        failures = sum(not result["passed"] for result in results)
        print(f"{len(results) - failures} passed, {failures} failed")
    if as_json:
        print(json.dumps(machine.describe() | {"passed": not failures, "cases": results}, indent=2))
    return 1 if failures else 0
