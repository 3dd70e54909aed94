"""Input that is damaged, or past a limit, gets one line and exit status 2."""

import json
import subprocess
import sys

import pytest
import torch

import mxfp4mm
from mxfp4mm.cli.main import main

from ..support.makers import DATA, editing
from ..support.models import small


@pytest.fixture
def source(tmp_path):
    small("mixtral").save_pretrained(tmp_path / "dense")
    return tmp_path / "dense"


def _refusal(capsys, *arguments):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("vocab_size", size) for size in (10**7, 10**10, -1)),
        ("num_local_experts", 10**7),
        ("num_hidden_layers", 10**6),
        ("hidden_size", "64"),
    ],
)
def test_a_configs_size_is_named(source, capsys, key, value):
    with editing(source) as (config, _):
        config[key] = value
    assert key in _refusal(capsys, "quantize", source, source.with_name("new"))
    with pytest.raises(ValueError, match=key):
        mxfp4mm.from_pretrained(source)


def test_a_size_is_refused_before_transformers_is_imported(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"vocab_size": 10**10}}))
    script = (
        "import sys; from mxfp4mm.cli.main import main; "
        "assert main(['quantize', sys.argv[1], sys.argv[1] + '/new']) == 2; assert 'transformers' not in sys.modules"
    )
    subprocess.check_call([sys.executable, "-c", script, tmp_path], cwd=DATA.parents[1])


@pytest.mark.parametrize("arguments", [("inspect", f"{10**20 - 1},64,64"), ("check", "3000000,64,64")])
def test_a_commands_shape_is_named(capsys, arguments):
    assert "M must be at most 2^20" in _refusal(capsys, *arguments)


def test_a_trainers_file_is_no_state_dict(source, capsys):
    (source / "model.safetensors").unlink()
    torch.save({"state_dict": small("mixtral").state_dict()}, source / "pytorch_model.bin")
    assert "pytorch_model.bin" in _refusal(capsys, "quantize", source, source.with_name("new"))


def test_a_generation_config_that_transformers_skips_is_skipped(source):
    (source / "generation_config.json").write_text('{"max_new_tokens": 7}', "utf-8-sig")
    with pytest.warns(UserWarning, match="generation_config.json.* not used"):
        assert mxfp4mm.from_pretrained(source).generation_config.max_new_tokens is None
