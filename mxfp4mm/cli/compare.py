"""`mxfp4mm compare`: a model behind an engine's HTTP server, with the switch off and on."""

import argparse
import contextlib
import functools
import importlib.metadata
import importlib.util
import json
import multiprocessing
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path

from tabulate import tabulate

from ..bench import machine, servers
from ..bench.cases import InputError
from ..bench.servers import DEFAULT, ENGINES, OURS, Engine, Load, Measured, Server
from . import plot

_FEWEST_REQUESTS = 3
_FIGURES = ("output tokens a second", "time to first token, ms", "time per output token, ms")
_CLIENT_LOG = "client.log"
_OWN_FLAGS = ("--host", "--port", "--uds", "--api-key")
Results = dict[str, list[Measured]]


def add_arguments(command: argparse.ArgumentParser, positive: Callable[[str], int]) -> None:
    command.epilog = "What follows -- goes to the server, as in: mxfp4mm compare MODEL -- --tensor-parallel-size 2"
    command.add_argument("model", help="a name on the hub, or a folder")
    installed = [name for name in ENGINES if importlib.util.find_spec(name)]
    command.add_argument(
        "--engine", choices=ENGINES, default=[*installed, "vllm"][0], help="default: the first that is installed"
    )
    command.add_argument("--concurrency", type=positive, nargs="+", default=[1, 32, 512], help="default: 1 32 512")
    command.add_argument("--input-len", type=positive, default=1000, help="tokens of a prompt (default: 1000)")
    command.add_argument("--output-len", type=positive, default=1000, help="tokens of an answer (default: 1000)")
    command.add_argument("--waves", type=positive, default=3, help="requests for each client (default: 3)")
    command.add_argument(
        "--against",
        nargs="+",
        default=[DEFAULT],
        metavar="BACKEND",
        help="the engine's back ends for experts; default: default",
    )
    command.add_argument("--together", action="store_true", help="start the servers side by side, if memory allows")
    command.add_argument("--logs", type=Path, metavar="FOLDER", help="keep the servers' logs in a new folder")
    command.add_argument("--plot", type=Path, metavar="FILE", help="draw the comparison into a new file")
    command.add_argument("--json", action="store_true", help="print JSON in place of the tables")


def _require_sound(options: argparse.Namespace, flags: Sequence[str]) -> None:
    names = {flag.partition("=")[0].replace("_", "-") for flag in flags}
    if taken := [flag for flag in _OWN_FLAGS if flag in names]:
        raise InputError(f"the servers listen only for this command, so it takes no {taken[0]}")
    if (flag := ENGINES[options.engine].backend_flag) in names:
        raise InputError(f"{flag} would turn the switch off; name back ends with --against")
    if options.output_len < 2:
        raise InputError("--output-len must be at least 2, for a time per token")
    if options.model.startswith("-") or not all(name.isidentifier() and name != OURS for name in options.against):
        raise InputError("the model or a back end has no proper name")
    if options.logs and options.logs.exists():
        raise InputError(f"{options.logs} exists")
    if options.plot:
        plot.require_drawable(options.plot)
    if not importlib.util.find_spec(options.engine):
        raise InputError(f"it needs {ENGINES[options.engine].name} in this environment: pip install {options.engine}")


def _measure(
    engine: Engine, name: str, server: Server, client: Executor, loads: Sequence[Load], flags: list[str]
) -> list[Measured]:
    def run(load: Load) -> Measured:
        try:
            return client.submit(
                servers.bench_serve, engine, server.url, flags, load, server.log.with_suffix(".json")
            ).result()
        except (Exception, SystemExit) as error:
            what = f"{engine.name}'s benchmark failed on {name}'s server: {error!r}"
            raise server.fault(what, server.log.with_name(_CLIENT_LOG)) from None

    lines = [line[line.index("mxfp4mm") :] for line in servers.lines_of(server.log) if "] mxfp4mm " in line]
    print(*dict.fromkeys(lines), f"Timing {name}", sep="\n", file=sys.stderr)
    if name == OURS and any("took nothing" in line for line in lines):
        raise InputError("the switch took no layer of this model, so there is nothing to compare")
    run(Load(8, 8, loads[0].input_tokens, 8))  # What a server compiles late is not timed.
    return [run(load) for load in loads]


def _client_flags(engine: Engine, flags: Sequence[str]) -> list[str]:
    """Those of the server that the client needs too, to load the same tokenizer."""
    if engine.name != "vLLM":  # SGLang's asks the server.
        return []
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    parser.add_argument("--tokenizer")
    parser.add_argument("--tokenizer-mode")
    parser.add_argument("--trust-remote-code", action="store_true")
    found = {name.replace("_", "-"): value for name, value in vars(parser.parse_known_args(flags)[0]).items()}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in found.items() if value]


def _results(options: argparse.Namespace, flags: Sequence[str], loads: Sequence[Load], folder: Path) -> Results:
    engine, names, results = ENGINES[options.engine], [OURS, *dict.fromkeys(options.against)], {}
    spawn = multiprocessing.get_context("spawn")
    client = ProcessPoolExecutor(1, spawn, servers.prepare_client, (engine, folder / _CLIENT_LOG))
    client.submit(int)  # It imports the engine while the servers start.
    try:
        for heat in [names] if options.together else [[name] for name in names]:
            with contextlib.ExitStack() as stack:
                print(f"Starting {', '.join(heat)}", file=sys.stderr)
                start = functools.partial(servers.serving, engine, model=options.model, flags=flags, folder=folder)
                started = {name: stack.enter_context(start(name)) for name in heat}
                for server in started.values():
                    server.await_health()
                for name, server in started.items():
                    results[name] = _measure(engine, name, server, client, loads, _client_flags(engine, flags))
    finally:
        for process in multiprocessing.active_children():
            process.kill()
        client.shutdown()
    return results


def _print(title: str, loads: Sequence[Load], results: Results) -> None:
    print(title)
    for index, figure in enumerate(_FIGURES):
        rows = {name: [measured[index] for measured in of_loads] for name, of_loads in results.items()}
        best = map(min if index else max, zip(*(row for name, row in rows.items() if name != OURS), strict=True))
        cells = [[name, *(f"{x:,.{2 if x < 100 else 0}f}" for x in row)] for name, row in rows.items()]
        ratios = (f"{x / y:.2f}" if y else "" for x, y in zip(rows[OURS], best, strict=True))
        cells.append(["over the best other", *ratios])
        heads = [figure, *(f"{load.concurrency} at once" for load in loads)]
        print(f"\n{tabulate(cells, heads, 'pipe', disable_numparse=True, colalign=('left', *['right'] * len(loads)))}")


def run(options: argparse.Namespace, flags: Sequence[str]) -> int:
    _require_sound(options, flags)
    loads = [
        Load(count, max(count * options.waves, _FEWEST_REQUESTS), options.input_len, options.output_len)
        for count in options.concurrency
    ]
    for ending in (signal.SIGTERM, signal.SIGHUP):  # The servers are then stopped on the way out.
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory() as temporary:
        if options.logs:
            options.logs.mkdir(parents=True)
        results = _results(options, flags, loads, options.logs or Path(temporary))
    version = importlib.metadata.version(options.engine)
    setting = {**machine.describe(), options.engine: version, "model": options.model}
    title = "{model}; {device}, {} {}, torch {torch}, Triton {triton}".format(
        ENGINES[options.engine].name, version, **setting
    )
    if options.json:
        cells = {
            name: [load._asdict() | measured._asdict() for load, measured in zip(loads, of_loads, strict=True)]
            for name, of_loads in results.items()
        }
        print(json.dumps(setting | {"flags": flags, "results": cells}, indent=2))
    else:
        _print(f"{title}; {options.input_len} tokens in, {options.output_len} out", loads, results)
    if options.plot:
        panels = {
            figure: [{name: row[place][index] for name, row in results.items()} for place in range(len(loads))]
            for index, figure in enumerate(_FIGURES)
        }
        plot.draw(
            options.plot, title, [str(load.concurrency) for load in loads], list(results), panels, "requests at once"
        )
    return 0
