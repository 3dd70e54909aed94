"""The command line: its arguments, and the exit status."""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import triton

from ..harness import baselines, machine
from ..harness.cases import RANKED, TESTED, Case, InputError, parse_shape, read_cases
from . import bench, check, export, inspect, tune


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mxfp4mm", description="A fast MXFP4 matrix multiply for small batches.")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str, default: Sequence[Case]) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        which = "the six ranked" if default == RANKED else "the leaderboard's ten"
        command.add_argument("shapes", nargs="*", metavar="M,N,K", help=f"default: {which} shapes")
        command.add_argument("--cases", type=Path, metavar="FILE", help="lines like 'm: 4; n: 2880; k: 512; seed: 1'")
        command.set_defaults(default_cases=default)
        return command

    checking = add("check", "compare a submission with the reference", RANKED + TESTED)
    timing = add("bench", "time a submission beside its baselines, as the runner does", RANKED)
    for command in (checking, timing):
        command.add_argument("--submission", type=Path, metavar="FILE", help="default: ours")
        command.add_argument("--json", action="store_true", help="print JSON in place of the table")
    timing.add_argument("--runs", type=_positive, default=100, help="inputs for each shape (default: 100)")
    timing.add_argument("--against", action="append", choices=baselines.NAMES, help="repeatable; default: all present")
    timing.add_argument("--plot", type=Path, metavar="FILE", help="draw the comparison into a new file")

    tuning = add("tune", "search the configs on this GPU, and print table rows", RANKED + TESTED)
    tuning.add_argument("--seconds", type=_positive, default=300, help="the budget for all shapes (default: 300)")

    inspecting = add("inspect", "show what the gfx950 kernel compiles to; needs no GPU", RANKED + TESTED)
    inspecting.add_argument("--asm", action="store_true", help="print the code")

    exporting = commands.add_parser("export", help="write submission.py, ready to upload")
    exporting.add_argument("file", nargs="?", type=Path, default=Path("submission.py"), help="a new file, or a folder")
    return parser


def _cases(options: argparse.Namespace) -> list[Case]:
    cases = [parse_shape(text) for text in options.shapes]
    if options.cases:
        cases += read_cases(options.cases)
    if options.command != "check" and any(case.m == 0 for case in cases):
        raise InputError(f"M = 0 launches no kernel, so there is nothing to {options.command}")
    return cases or list(options.default_cases)


def _run(options: argparse.Namespace, arguments: Sequence[str]) -> int:
    if options.command == "export":
        return export.run(options.file)
    cases = _cases(options)
    if options.command in ("bench", "tune"):
        machine.require_gpu(options.command)
    if options.command != "inspect":
        machine.require_memory(cases)

    interpreting = triton.knobs.runtime.interpret
    wanted = options.command == "check" and (interpreting or not machine.has_gpu())
    if wanted != interpreting:  # Triton reads the switch when it is imported.
        environment = os.environ | {"TRITON_INTERPRET": str(int(wanted))}
        return subprocess.call([sys.executable, "-m", "mxfp4mm", *arguments], env=environment)

    if options.command == "check":
        return check.run(cases, options.submission, options.json)
    if options.command == "bench":
        return bench.run(cases, options.submission, options.json, options.runs, options.against, options.plot)
    if options.command == "tune":
        return tune.run(cases, options.seconds)
    return inspect.run(cases, options.asm)


def main(arguments: Sequence[str] | None = None) -> int:
    """0 when all is well, 1 when a result is not, and 2 for bad input."""
    arguments = sys.argv[1:] if arguments is None else arguments
    options = _parser().parse_args(arguments)
    try:
        return _run(options, arguments)
    except InputError as error:
        print(f"mxfp4mm {options.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
