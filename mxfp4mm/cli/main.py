"""The command line: its arguments, and the exit status."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import triton

from .. import __version__
from ..bench import baselines, dense_layer, machine, servers
from ..bench.cases import EXAMPLE, MOST_ROWS, RANKED, TESTED, Case, InputError, parse_shape, read_cases
from ..kernels.common.problem import ACTIVATION_BITS
from ..kernels.common.scales import VALUES_PER_SCALE
from . import bench, bench_layers, check, child, compare, export, fit, inspect, quantize, sweep, tune


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= MOST_ROWS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number up to 2^20")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mxfp4mm",
        description="Fast 4-bit experts and linear layers: time a server, quantise a model, or tune kernels.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "serve a model in vLLM or SGLang with our switch off and on, and compare speed and latency"
    compare.add_arguments(commands.add_parser("compare", help=summary, description=summary), _positive)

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
    timing.add_argument("--runs", type=_positive, help="inputs for each shape (default: 100), or replays (default: 5)")
    timing.add_argument("--against", action="append", choices=baselines.NAMES, help="repeatable; default: all present")
    timing.add_argument("--plot", type=Path, metavar="FILE", help="draw the comparison into a new file")
    view = timing.add_argument_group("the view of a server", "The library's layers, back to back in a CUDA graph.")
    view.add_argument("--server", action="store_true", help="time this in place of a submission")
    view.add_argument("--activation-bits", type=int, choices=ACTIVATION_BITS, help="default: 16")
    view.add_argument("--fp16", action="store_true", help="default: bf16")
    view.add_argument("--bias", action="store_true", help="give the layers one")
    view.add_argument(
        "--experts", type=_positive, nargs="+", metavar="TOKENS", help="time gpt-oss-20b's experts instead"
    )

    tuning = add("tune", "search the configs on this GPU, and print table rows", RANKED + TESTED)
    tuning.add_argument("--seconds", type=_positive, default=300, help="the budget for all shapes (default: 300)")

    sweeping = add("sweep", "time the likeliest configs on this Hopper GPU, and save the timings", RANKED + TESTED)
    sweeping.add_argument("--save", type=Path, required=True, metavar="FILE", help="a new CSV file")
    sweeping.add_argument("--activation-bits", type=int, choices=ACTIVATION_BITS, default=16, help="default: 16")
    sweeping.add_argument("--configs", type=_positive, default=40, help="for each shape (default: 40)")

    summary = "fit the costs behind the choice of Hopper's tiles to saved timings, and print them; needs no GPU"
    fitting = commands.add_parser("fit", help=summary, description=summary)
    fitting.add_argument("files", nargs="+", type=Path, metavar="FILE", help="from sweep")
    fitting.add_argument("--check", action="store_true", help="only tell how well the present costs choose")

    inspecting = add("inspect", "show what the gfx950 kernel compiles to; needs no GPU", RANKED + TESTED)
    inspecting.add_argument("--asm", action="store_true", help="print the code")

    exporting = commands.add_parser("export", help="write submission.py")
    exporting.add_argument("file", nargs="?", default="submission.py", help="a new file, or a folder")

    summary = "round a dense model's weights to MXFP4 or NVFP4, and save it for transformers and vLLM"
    quantizing = commands.add_parser("quantize", help=summary, description=summary)
    quantizing.add_argument("model", help="a name on the hub, or a folder")
    quantizing.add_argument("folder", type=Path, help="a new or empty one")
    quantizing.add_argument(
        "--skip", action="extend", nargs="+", default=[], metavar="MODULE", help="leave these dense; wildcards work"
    )
    quantizing.add_argument(
        "--experts-only", action=argparse.BooleanOptionalAction, help="leave all else dense; the default for a mixture"
    )
    quantizing.add_argument("--activation-bits", type=int, choices=ACTIVATION_BITS, default=16, help="default: 16")
    quantizing.add_argument("--weight-format", choices=VALUES_PER_SCALE, default="mxfp4", help="default: mxfp4")
    quantizing.add_argument("--overwrite", action="store_true", help="replace the model that the folder holds")
    return parser


def _cases(options: argparse.Namespace) -> list[Case]:
    cases = [parse_shape(text) for text in options.shapes]
    cases += [case for file in options.cases for case in read_cases(file)]
    if options.command != "check" and any(case.m == 0 for case in cases):
        raise InputError(f"M = 0 launches no kernel, so there is nothing to {options.command}")
    return cases or list(options.default_cases)


def _require_one_view(options: argparse.Namespace) -> None:
    if not options.server and (options.activation_bits or options.fp16 or options.bias or options.experts):
        raise InputError("--activation-bits, --fp16, --bias and --experts need --server")
    if options.server and options.submission:
        raise InputError("--server times the library, so it takes no --submission")
    if options.experts and (options.shapes or options.cases):
        raise InputError("--experts has shapes of its own, so it takes no others")


def _status(name: str, command: Callable[[], int]) -> int:
    try:
        status = command()
        sys.stdout.flush()
    except (InputError, child.Crash, servers.ServerFault) as error:
        print(f"mxfp4mm {name}: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:  # The reader has left, as `head` does. Python would flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:  # such as a full disk under stdout, which Python would try again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        print(f"mxfp4mm {name}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _command(options: argparse.Namespace, cases: list[Case]) -> Callable[[], int]:
    if options.command == "check":
        return partial(check.run, cases, options.submission, options.json)
    if options.command == "bench" and options.server:
        mode = dense_layer.Mode(
            options.activation_bits or 16, torch.float16 if options.fp16 else torch.bfloat16, options.bias
        )
        return partial(
            bench_layers.run,
            cases,
            options.experts,
            mode,
            options.json,
            options.runs or 5,
            options.against,
            options.plot,
        )
    if options.command == "bench":
        return partial(
            bench.run, cases, options.submission, options.json, options.runs or 100, options.against, options.plot
        )
    if options.command == "tune":
        return partial(tune.run, cases, options.seconds)
    if options.command == "sweep":
        return partial(sweep.run, cases, options.activation_bits, options.configs, options.save)
    return partial(inspect.run, cases, options.asm)


def _run(options: argparse.Namespace) -> int:
    if options.command == "export":
        return export.run(options.file)
    if options.command == "fit":
        return fit.run(options.files, options.check)
    if options.command == "quantize":
        choices = {
            name: getattr(options, name) for name in ("skip", "activation_bits", "experts_only", "weight_format")
        }
        return quantize.run(options.model, options.folder, options.overwrite, **choices)
    cases = _cases(options)
    if options.command == "bench":
        _require_one_view(options)
    if options.command in ("bench", "tune", "sweep"):
        machine.require_gpu(options.command)
    if options.command != "inspect":
        machine.require_memory(cases)

    command, interpreting = _command(options, cases), triton.knobs.runtime.interpret
    if options.command in ("tune", "sweep", "inspect") and not interpreting:
        return command()
    interpret = options.command == "check" and (interpreting or not machine.has_gpu())
    return child.run(partial(_status, options.command, command), interpret)


def main(arguments: Sequence[str] | None = None) -> int:
    """0 when all is well, 1 when a result is not, and 2 for bad input."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:1] == ["compare"]:
        end = [*arguments, "--"].index("--")
        return _status("compare", partial(compare.run, _parser().parse_args(arguments[:end]), arguments[end + 1 :]))
    options = _parser().parse_args(arguments)
    return _status(options.command, partial(_run, options))
