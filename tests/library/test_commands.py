"""The commands, as a user runs them."""

import json
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mxfp4mm import submission
from mxfp4mm.bench import offline, timing
from mxfp4mm.bench.cases import Case, InputError
from mxfp4mm.cli import main as cli
from mxfp4mm.cli import plot, tune
from mxfp4mm.kernels import hopper

from ..support.paths import HAS_GPU

ROOT = Path(__file__).resolve().parents[2]
WRONG_SUBMISSION = """
from task import input_t
from reference import ref_kernel
print("loading")
def custom_kernel(data: input_t):
    if len(data[0]) == 3:
        raise RuntimeError("three rows")
    out = ref_kernel(data)
    out[1, 5] += 100
    return out
"""


COMMAND = [sys.executable, "-m", "mxfp4mm"]


def _command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, **options)


def test_check_says_what_ran_where(tmp_path):
    (tmp_path / "cases.txt").write_text("m: 2; n: 64; k: 2048; seed: 3")
    result = _command("check", "5,128,64", "--cases", tmp_path / "cases.txt", "--cases", "/dev/stdin", input="1,64,64")
    assert result.returncode == 0, result.stderr
    assert "[2/3] 2,64,2048" in result.stdout
    assert result.stdout.endswith("3 passed, 0 failed\n")
    assert ("No GPU found" in result.stdout) == ("in the interpreter" in result.stdout) == (not HAS_GPU)


@pytest.mark.parametrize("command", ["check", pytest.param("bench", marks=pytest.mark.gpu)])
def test_a_wrong_submission_fails_with_details(tmp_path, command):
    (tmp_path / "wrong.py").write_text(WRONG_SUBMISSION)
    result = _command(command, "2,64,64", "3,64,64", "--submission", tmp_path / "wrong.py", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["passed"]) == (1, False)
    assert "1 of 128 elements differ; the worst is C[1, 5]" in report["cases"][0]["message"]
    assert f"three rows') at {tmp_path / 'wrong.py'}:7" in report["cases"][1]["message"]


UNRULY_SUBMISSION = """
import os, sys
from beside import ref_kernel
def plan_for(): ...
def custom_kernel(data):
    os.system("echo noise")
    out, m = ref_kernel(data), len(data[0])
    if m == 2:
        sys.exit()
    if m == 3:
        data[3].view(-1).view(out.dtype).zero_()
    return data[0].copy_(out) if m == 4 else out
"""


def test_an_unruly_submission_is_judged_case_by_case(tmp_path):
    (tmp_path / "unruly.py").write_text(UNRULY_SUBMISSION)
    (tmp_path / "beside.py").write_text("from reference import ref_kernel")
    result = _command("check", *(f"{m},64,64" for m in range(1, 5)), "--submission", tmp_path / "unruly.py", "--json")
    assert result.returncode == 1
    assert [case["message"] for case in json.loads(result.stdout)["cases"]] == [
        "",
        f"SystemExit() at {tmp_path / 'unruly.py'}:9",
        "the call changed B_shuffle",
        "C lies in the memory of A",
    ]


@pytest.mark.parametrize(
    ("source", "status", "cause"),
    [
        ("import sys\nsys.exit()", 2, "dies.py:2"),
        ("import os\ndef custom_kernel(data): os._exit(0)", 1, "ended early: exit status 0"),
        ("import os\ndef custom_kernel(data): os.abort()", 1, "ended early: Aborted"),
    ],
)
def test_a_submission_that_ends_the_process(tmp_path, capfd, source, status, cause):
    (tmp_path / "dies.py").write_text(source)
    assert cli.main(["check", "1,64,64", "--submission", str(tmp_path / "dies.py")]) == status
    assert cause in capfd.readouterr().err


@pytest.mark.parametrize(("how", "status"), [("terminated", -signal.SIGTERM), ("reader leaves", 128 + signal.SIGPIPE)])
def test_check_ends_quietly_and_leaves_no_process(how, status):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "check", *["64,64,64"] * 20000], cwd=ROOT, **pipes) as process:
        process.stdout.readline()
        process.terminate() if how == "terminated" else process.stdout.close()
        # Standard error ends only when no process holds it.
        assert select.select([process.stderr], [], [], 60)[0]
        assert (process.stderr.read(), process.wait()) == (b"", status)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["check", "4,100,64"], "N must be a multiple of 64"),
        (["check", "4,64"], "is not a shape"),
        (["check", "1000000,1000000,1000000"], "is too large"),
        (["check", "--cases", "missing.txt"], "cannot read missing.txt"),
        (["bench", "--bias"], "need --server"),
        (["bench", "--server", "--experts", "1", "--cases", str(ROOT / "benchmarks/models.txt")], "shapes of its own"),
        (["inspect", "0,64,64"], "nothing to inspect"),
        (["export", "missing/submission.py"], "not a folder"),
        *([] if HAS_GPU else [(["bench"], "needs a GPU"), (["tune"], "needs a GPU")]),
    ],
)
def test_bad_input_is_refused_at_once(capsys, arguments, cause):
    assert cli.main(arguments) == 2
    assert cause in capsys.readouterr().err


def test_inspect_prints_figures_and_code(capsys):
    assert cli.main(["inspect", "32,4096,512", "--asm"]) == 0
    code, _, table = capsys.readouterr().out.partition("Compiled for gfx950, not run")
    header, _, row = ([cell.strip() for cell in line.split("|")] for line in table.splitlines()[-3:])
    figures = dict(zip(header, row, strict=True))
    assert (figures["workgroups"], figures["spills"], figures["barriers"]) == ("256", "0", "1")
    assert int(figures["MFMA"]) == code.count("v_mfma_scale") == 2


def test_export_writes_the_submission_and_overwrites_nothing(tmp_path):
    assert cli.main(["export", str(tmp_path)]) == 0
    assert (tmp_path / "submission.py").read_bytes() == (ROOT / "submission.py").read_bytes()
    assert cli.main(["export", f"{tmp_path}/new/"]) == 0
    assert (tmp_path / "new" / "submission.py").is_file()
    (tmp_path / "submission.py").write_text("mine")
    assert cli.main(["export", str(tmp_path)]) == 2
    assert (tmp_path / "submission.py").read_text() == "mine"


def test_the_plot_shows_each_time_and_overwrites_nothing(tmp_path):
    file = tmp_path / "times.svg"
    panels = {"µs": [{"ours": 5.5, "peer": 7.75}, {"ours": 6.5}]}
    plot.draw(file, "a card", ["1,64,64", "geomean"], ["ours", "peer"], panels, "M,N,K")
    assert all(text in file.read_text() for text in ["a card", "peer", "5.5", "7.8", "6.5"])
    for bad, cause in [(file, "exists"), (tmp_path / "times.txt", "suffix")]:
        with pytest.raises(InputError, match=cause):
            plot.require_drawable(bad)


@pytest.mark.parametrize("target", [offline.HOPPER, offline.GFX950], ids=["sm90", "gfx950"])
def test_the_tuner_starts_from_the_table_and_prints_what_the_table_takes(target, monkeypatch):
    monkeypatch.setattr(submission, "load_aiter", lambda: object())
    table, configs = tune.candidates(target, (256, 3072, 1536))
    home = hopper if target == offline.HOPPER else submission
    assert configs[0] == getattr(home, table)[256, 3072, 1536]
    assert (submission.Aiter() in configs) == (target == offline.GFX950)
    assert [eval(str(config), vars(home)) for config in configs] == configs


def test_a_rare_stall_of_the_host_does_not_count_but_a_habit_does():
    punctual, late = timing.Sample(10, False), timing.Sample(310, True)
    assert timing.mean_time([punctual] * 9 + [late]) == 10
    assert timing.mean_time([punctual] * 2 + [late]) == 110
    assert timing.mean_time([late]) == 310


@pytest.mark.gpu
def test_timing_in_graphs_lets_go_of_the_earlier_ones_memory():
    reserved = []
    for _ in range(4):
        timing.graph_microseconds({"fill": [lambda: torch.zeros(1 << 26, device="cuda")]}, 1)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[0] < 1 << 28


@pytest.mark.gpu
def test_the_tuner_drops_a_wrong_config():
    class Zeros:
        def build(self, m, n, k):
            return submission.Plan("zeros", lambda a, codes, scales: a.new_zeros((m, n)))

    right = submission.choose_portable(4, 64, 64)
    assert list(tune.race([Zeros(), right], Case(4, 64, 64), runs=2)) == [right]


@pytest.mark.gpu
def test_bench_times_the_submission_beside_its_baselines():
    result = _command("bench", "4,2880,512", "--runs", 3, "--against", "bf16", "--against", "floor", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["device"]) == (0, torch.cuda.get_device_name())
    assert report["geomean"] == pytest.approx(report["cases"][0]["microseconds"])
    assert len(report["geomean"]) == 3
    assert report["cases"][0]["host_microseconds"].keys() == report["geomean"].keys() - {"floor"}


@pytest.mark.gpu
@pytest.mark.parametrize("what", [["2,512,512", "--activation-bits", 8, "--fp16", "--bias"], ["--experts", 2]], ids=str)
def test_bench_times_the_library_in_a_graph(what):
    result = _command("bench", "--server", "--against", "floor", "--json", *what)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["geomean"].keys() == {"mxfp4mm", "floor"}
