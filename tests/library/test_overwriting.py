"""A save replaces an earlier save, and nothing else."""

import itertools
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mxfp4mm
from mxfp4mm.models.checkpoints import saving, staging

from ..support.makers import DATA
from ..support.models import logits, small, transformers


@pytest.fixture
def model():
    return mxfp4mm.convert(small("llama"))


@pytest.fixture
def folder(tmp_path):
    small("mixtral").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def _files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def _assert_holds(folder, model):
    assert torch.equal(logits(mxfp4mm.from_pretrained(folder)), logits(model))


def test_overwriting_is_asked_for_and_leaves_no_stale_weights(folder, model, monkeypatch):
    before = _files(folder)
    with pytest.raises(FileExistsError, match="holds files"):
        mxfp4mm.save(model, folder)
    assert _files(folder) == before
    monkeypatch.setattr(saving, "_SMALLEST_SHARD", 1)
    mxfp4mm.save(model, folder, overwrite=True)
    assert not (folder / "model.safetensors").exists()
    _assert_holds(folder, model)
    assert list(folder.parent.iterdir()) == [folder]


def test_other_files_stay_the_same_files(folder, model):
    names = ("model_best.safetensors", "model.fp16.safetensors", "pytorch_model_epoch3.bin", "faiss.index.json", "log")
    for name in names:
        (folder / name).write_text("mine")
    os.mkfifo(folder / "pipe")
    (folder / "config.json").chmod(0o600)
    before = {name: (folder / name).stat().st_ino for name in (*names, "pipe", ".")}
    with (folder / "log").open("a") as log:
        mxfp4mm.save(model, folder, overwrite=True)
        log.write(", still")
    assert {name: (folder / name).stat().st_ino for name in before} == before
    assert [(folder / name).read_text() for name in names] == ["mine"] * 4 + ["mine, still"]
    assert stat.S_IMODE((folder / "config.json").stat().st_mode) == 0o600
    _assert_holds(folder, model)


def test_a_private_folder_stays_private(tmp_path, model):
    (tmp_path / "new").mkdir(0o700)
    mxfp4mm.save(model, tmp_path / "new")
    assert stat.S_IMODE((tmp_path / "new").stat().st_mode) == 0o700


@pytest.mark.parametrize("through", ["itself", "links", "the hub's cache"])
def test_the_source_is_never_replaced(folder, through):
    name, options = folder, {}
    if through != "itself":
        name = links = folder.with_name("links")
        if through == "the hub's cache":
            name, options = "maker/model", {"cache_dir": folder.parent, "local_files_only": True}
            links = folder.with_name("models--maker--model") / "snapshots" / ("0" * 40)
            (links.parents[1] / "refs").mkdir(parents=True)
            (links.parents[1] / "refs" / "main").write_text(links.name)
        links.mkdir(parents=True)
        for file in folder.iterdir():
            (links / file.name).symlink_to(file)
    before = _files(folder)
    with pytest.raises(ValueError, match="the model's own source"):
        mxfp4mm.save(mxfp4mm.from_pretrained(name, **options), folder, overwrite=True)
    assert _files(folder) == before


def test_an_adapter_is_not_applied_again(folder, model):
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="holds an adapter"):
        mxfp4mm.save(model, folder, overwrite=True)


def test_an_earlier_saves_chat_template_goes(folder, model):
    tokenizer = transformers.GPT2Tokenizer(vocab={"a": 0, "<|endoftext|>": 1}, merges=[], chat_template="old")
    tokenizer.save_pretrained(folder)
    assert "chat_template.jinja" in _files(folder)
    mxfp4mm.save(model, folder, overwrite=True)
    assert sorted(_files(folder)) == ["config.json", "generation_config.json", "model.safetensors"]


def test_at_every_step_the_folder_is_the_old_save_or_the_new_or_refused(folder, model, monkeypatch):
    monkeypatch.setattr(saving, "_SMALLEST_SHARD", 1)
    states = [_files(folder)]
    for name in ("replace", "unlink"):

        def noting(*arguments, step=getattr(Path, name)):  # noqa: B008
            step(*arguments)
            states.append(_files(folder))

        monkeypatch.setattr(Path, name, noting)
    mxfp4mm.save(model, folder, overwrite=True)
    monkeypatch.undo()
    between = [state for state, _ in itertools.groupby(states)][1:-1]
    assert len(between) > 4
    assert {state["config.json"] for state in between} == {staging._UNFINISHED.encode()}
    (folder / "config.json").write_text(staging._UNFINISHED)
    with pytest.raises(ValueError, match="was cut off"):
        mxfp4mm.from_pretrained(folder)
    with pytest.raises(OSError, match="not a valid JSON"):
        transformers.AutoConfig.from_pretrained(folder)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_the_old_save(folder, model, number):
    before = _files(folder)
    script = (
        "import os, sys, mxfp4mm; from tests.support.models import small; model = mxfp4mm.convert(small('llama')); "
        f"type(model.config).save_pretrained = lambda *_: os.kill(os.getpid(), {number:d}); "
        "mxfp4mm.save(model, sys.argv[1], overwrite=True)"
    )
    assert subprocess.call([sys.executable, "-c", script, folder], cwd=DATA.parents[1]) == -number
    assert _files(folder) == before
    if number == signal.SIGKILL:  # Only the next save can tidy up.
        mxfp4mm.save(model, folder, overwrite=True)
    assert all(path.is_file() for path in folder.iterdir())
