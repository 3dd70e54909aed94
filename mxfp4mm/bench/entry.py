"""A submission under test: ours, or one from a file."""

import importlib.util
import inspect
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference, submission, task
from .cases import Case, InputError

_INPUT_NAMES = ("A", "B", "B_q", "B_shuffle", "B_scale_sh")


class Verdict(NamedTuple):
    passed: bool
    path: str
    message: str


def _described(error: BaseException, file: str | None) -> str:
    """The error, and the last line of `file` that led to it."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{error!r} at {file}:{lines[-1]}" if lines else repr(error)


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
    sys.path.append(str(file.resolve().parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"{file} fails to import: {_described(error, spec.origin)}") from error
    if not callable(getattr(module, "custom_kernel", None)):
        raise InputError(f"{file} defines no custom_kernel")
    return module


def _misuse(data: task.input_t, originals: list[Tensor], output: object) -> str:
    """What a call did to its inputs that it must not."""
    for name, tensor, original in zip(_INPUT_NAMES, data, originals, strict=True):
        if isinstance(output, Tensor) and output.numel() and output.untyped_storage() is tensor.untyped_storage():
            return f"C lies in the memory of {name}"
        if not torch.equal(tensor.view(torch.uint8), original):
            return f"the call changed {name}"
    return ""


def _plan(entry: ModuleType, data: task.input_t) -> submission.Plan | None:
    """What `custom_kernel` ran, if `entry` is a copy of our submission."""
    if getattr(getattr(entry, "Plan", None), "_fields", None) != submission.Plan._fields:
        return None
    race = {"race": True} if "race" in inspect.signature(entry.plan_for).parameters else {}
    return entry.plan_for(data[0], data[3], data[4], **race)


def judge(entry: ModuleType, case: Case) -> Verdict:
    """Run `entry` once against the reference. Falling back to a slower kernel is a failure."""
    data = reference.generate_input(*case)
    expected, originals = reference.ref_kernel(data), [tensor.view(torch.uint8).clone() for tensor in data]
    try:
        output = entry.custom_kernel(data)
        fault = _misuse(data, originals, output) or reference.compare(output, expected)[1]
    except (Exception, SystemExit) as error:
        return Verdict(False, "raised", _described(error, entry.__file__))
    plan = _plan(entry, data)
    if plan and plan.fallback:
        return Verdict(False, f"{plan.path}, a fallback", f"fell back: {plan.fallback}; {fault or 'C is right'}")
    return Verdict(not fault, plan.path if plan else "custom_kernel", fault)
