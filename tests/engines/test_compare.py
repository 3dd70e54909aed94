"""`mxfp4mm compare`, with each engine's own benchmark against stand-ins for its servers."""

import json
import signal
from pathlib import Path

import pytest

from benchmarks import random_models
from mxfp4mm.bench import servers
from mxfp4mm.cli import compare
from mxfp4mm.cli.main import main

from .ranks import ENGINES, ENVIRONMENT


def _prepare_client(*arguments):
    """The client's process imports our tests for this, which lets SGLang import torchvision."""
    servers.prepare_client(*arguments)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)  # As one of the tests' modules, the stand-in would import torch.
    for name, engine in servers.ENGINES.items():
        monkeypatch.setitem(servers.ENGINES, name, engine._replace(server=f"fake_server {engine.switch}"))
    monkeypatch.setattr(servers, "prepare_client", _prepare_client)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    random_models.write_tokenizer(100, tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    return tmp_path


def _is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().split()[2] != "Z"


@pytest.mark.parametrize("engine", ENGINES)
def test_each_server_gets_the_users_flags_is_timed_and_is_stopped_with_its_workers(model, capsys, engine):
    sizes = ["--concurrency", "1", "2", "--waves", "1", "--input-len", "20", "--output-len", "10"]
    own = ["--engine", engine, "--against", "default", "marlin", "--json", "--plot", str(model / "speed.png")]
    assert main(["compare", str(model), *sizes, *own, "--", "--max-model-len", "64"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert {name: [cell["concurrency"] for cell in cells] for name, cells in results.items()} == {
        name: [1, 2] for name in ("mxfp4mm", "default", "marlin")
    }
    assert results["default"][0]["per_token_ms"] >= 15  # The stand-in sleeps for 20.
    assert 0 < results["default"][0]["tokens_per_second"] <= 50
    assert (model / "speed.png").read_bytes().startswith(b"\x89PNG")
    workers = {int(file.stem): file.read_text().partition(" --host")[0] for file in model.glob("*.worker")}
    assert sorted(workers.values()) == ["--max-model-len 64"] * 2 + [
        f"--max-model-len 64 {servers.ENGINES[engine].backend_flag} marlin"
    ]
    assert not any(map(_is_running, workers))


def test_answers_that_come_in_one_piece_have_no_time_per_token_to_divide_by(capsys):
    results = {"mxfp4mm": [servers.Measured(300, 10, 0)], "default": [servers.Measured(200, 20, 0)]}
    compare._print("a title", [servers.Load(1, 3, 20, 10)], results)
    lines = [line for line in capsys.readouterr().out.splitlines() if "over the best other" in line]
    assert [line.split("|")[2].strip() for line in lines] == ["1.50", "0.50", ""]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_server_that_ends_is_reported_with_its_log(model, capsys, engine):
    assert main(["compare", str(model), "--engine", engine, "--", "--broken"]) == 1
    assert "the server ended with status 1; its log ends:\nno such flag: --broken" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "--port=8000"], "takes no --port"),
        (["--engine", "vllm", "--", "--moe_backend", "marlin"], "name back ends with --against"),
        (["--engine", "sglang", "--", "--moe-runner-backend=marlin"], "name back ends with --against"),
        (["--against", "../log"], "no proper name"),
        (["--output-len", "1"], "at least 2"),
        (["--logs", "."], ". exists"),
    ],
)
def test_bad_arguments_are_refused_before_a_server_starts(capsys, arguments, message):
    assert main(["compare", "a-model", *arguments]) == 2
    assert message in capsys.readouterr().err
