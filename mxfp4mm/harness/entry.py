"""A submission under test: ours, or one from a file."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from .. import reference, submission, task
from .cases import Case, InputError


class Verdict(NamedTuple):
    passed: bool
    path: str
    message: str


def load(file: Path | None) -> ModuleType:
    """The module in `file`, or our submission."""
    if file is None:
        return submission
    spec = importlib.util.spec_from_file_location("submission_under_test", file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{file} is not a Python file")
    # On the runner a submission finds these two beside it.
    sys.modules.setdefault("task", task)
    sys.modules.setdefault("reference", reference)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"{file} fails to import: {error!r}") from error
    if not callable(getattr(module, "custom_kernel", None)):
        raise InputError(f"{file} defines no custom_kernel")
    return module


def judge(entry: ModuleType, case: Case) -> Verdict:
    """Run `entry` once against the reference. Falling back to a slower kernel is a failure."""
    data = reference.generate_input(*case)
    expected = reference.ref_kernel(data)
    try:
        passed, message = reference.compare(entry.custom_kernel(data), expected)
    except Exception as error:
        return Verdict(False, "raised", repr(error))
    if not hasattr(entry, "plan_for"):
        return Verdict(passed, "custom_kernel", message)
    plan = entry.plan_for(data[0], data[3], data[4])
    if passed and plan.fallback:
        return Verdict(False, plan.path, f"fell back: {plan.fallback}")
    return Verdict(passed, plan.path, message)
