"""The command line: its arguments, and the exit status."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import triton

from .. import __version__
from ..harness import baselines, machine
from ..harness.cases import EXAMPLE, RANKED, TESTED, Case, InputError, parse_shape, read_cases
from . import bench, check, child, export, inspect, tune


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mxfp4mm", description="A fast MXFP4 matrix multiply for small batches.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str, default: Sequence[Case]) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        which = "the six ranked" if default == RANKED else "the leaderboard's ten"
        command.add_argument("shapes", nargs="*", metavar="M,N,K", help=f"default: {which} shapes")
        command.add_argument(
            "--cases",
            type=Path,
            action="append",
            default=[],
            metavar="FILE",
            help=f"repeatable; lines like '{EXAMPLE}'",
        )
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

    exporting = commands.add_parser("export", help="write submission.py")
    exporting.add_argument("file", nargs="?", default="submission.py", help="a new file, or a folder")
    return parser


def _cases(options: argparse.Namespace) -> list[Case]:
    cases = [parse_shape(text) for text in options.shapes]
    cases += [case for file in options.cases for case in read_cases(file)]
    if options.command != "check" and any(case.m == 0 for case in cases):
        raise InputError(f"M = 0 launches no kernel, so there is nothing to {options.command}")
    return cases or list(options.default_cases)


def _status(name: str, command: Callable[[], int]) -> int:
    try:
        status = command()
        sys.stdout.flush()
    except (InputError, child.Crash) as error:
        print(f"mxfp4mm {name}: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:  # The reader has left, as `head` does. Python would flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _command(options: argparse.Namespace, cases: list[Case]) -> Callable[[], int]:
    if options.command == "check":
        return partial(check.run, cases, options.submission, options.json)
    if options.command == "bench":
        return partial(bench.run, cases, options.submission, options.json, options.runs, options.against, options.plot)
    if options.command == "tune":
        return partial(tune.run, cases, options.seconds)
    return partial(inspect.run, cases, options.asm)


def _run(options: argparse.Namespace) -> int:
    if options.command == "export":
        return export.run(options.file)
    cases = _cases(options)
    if options.command in ("bench", "tune"):
        machine.require_gpu(options.command)
    if options.command != "inspect":
        machine.require_memory(cases)

    command, interpreting = _command(options, cases), triton.knobs.runtime.interpret
    if options.command in ("tune", "inspect") and not interpreting:
        return command()
    interpret = options.command == "check" and (interpreting or not machine.has_gpu())
    return child.run(partial(_status, options.command, command), interpret)


def main(arguments: Sequence[str] | None = None) -> int:
    """0 when all is well, 1 when a result is not, and 2 for bad input."""
    options = _parser().parse_args(arguments)
    return _status(options.command, partial(_run, options))
