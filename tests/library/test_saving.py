"""`save`, and `mxfp4mm quantize`."""

import json
import resource
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import mxfp4mm
from mxfp4mm.checkpoints import saving
from mxfp4mm.commands.cli import main
from mxfp4mm.conversion.marker import modes_in

from ..support import makers
from ..support.models import TOKENS, logits, small, transformers, with_rounded

_PLAIN_READER = """
import json, sys, torch, transformers
for folder in sys.argv[2:]:
    # For gpt-oss, transformers would otherwise fetch kernels from the hub.
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if folder == "gpt_oss" else {}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    torch.save(model(torch.tensor(json.loads(sys.argv[1]))).logits.detach().float(), f"{folder}.logits")
assert "mxfp4mm" not in sys.modules
"""


def _converted(kind, **options):
    return mxfp4mm.convert(small(kind), **{"skip": "lm_head", "activation_bits": 16, "experts": True} | options)


def _contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_plain_transformers_reads_what_is_saved(tmp_path, monkeypatch):
    pytest.importorskip("compressed_tensors")
    monkeypatch.setattr(saving, "_SMALLEST_SHARD", 1)
    cases = {
        "llama": ("llama", {"skip": ["lm_head", "layers.1.mlp"]}),
        "head": ("llama", {"skip": ()}),
        "qwen3_moe": ("qwen3_moe", {}),
        "dense_experts": ("granitemoe", {"skip": ["lm_head", "experts"]}),
        "mixtral": ("mixtral", {"experts_only": True}),
        "deepseek_v3": ("deepseek_v3", {"experts_only": True}),
        "gpt_oss": ("gpt_oss", {"experts_only": True}),
    }
    models = {name: _converted(kind, **options) for name, (kind, options) in cases.items()}
    for name, model in models.items():
        mxfp4mm.save(model, tmp_path / name)
        again = mxfp4mm.from_pretrained(tmp_path / name)
        assert modes_in(again) == modes_in(model)
        assert torch.equal(logits(again), logits(model))
    subprocess.check_call([sys.executable, "-c", _PLAIN_READER, json.dumps(TOKENS.tolist()), *cases], cwd=tmp_path)
    for name, model in models.items():
        assert (torch.load(tmp_path / f"{name}.logits") - logits(model)).norm() <= 0.02 * logits(model).norm(), name


def test_gpt_oss_comes_back_byte_for_byte(tmp_path):
    makers.gpt_oss(tmp_path / "theirs")
    mxfp4mm.save(mxfp4mm.from_pretrained(tmp_path / "theirs"), tmp_path / "ours")
    assert _contents(tmp_path / "ours")["model.safetensors"] == _contents(tmp_path / "theirs")["model.safetensors"]


def test_gpt_osss_linear_layers_are_saved_dense_with_a_warning(tmp_path):
    model = _converted("gpt_oss")
    with pytest.warns(UserWarning, match="saved dense"):
        mxfp4mm.save(model, tmp_path)
    name = "model.layers.0.self_attn.q_proj"
    assert torch.equal(
        load_file(tmp_path / "model.safetensors")[f"{name}.weight"], model.get_submodule(name).to_dense()
    )


def test_each_layers_activations_are_declared(tmp_path):
    model = mxfp4mm.convert(small("mixtral"), skip="layers.1", experts_only=True, activation_bits=8)
    mxfp4mm.convert(model, skip=["lm_head", "o_proj"], activation_bits=4, experts=True)
    mxfp4mm.convert(model, skip="lm_head", activation_bits=16)
    mxfp4mm.save(model, tmp_path)
    assert modes_in(mxfp4mm.from_pretrained(tmp_path)) == modes_in(model)
    declared = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    parsed = pytest.importorskip("compressed_tensors").QuantizationConfig.model_validate(declared)
    inputs = [group.input_activations for group in parsed.config_groups.values()]
    assert sorted(spec.num_bits if spec else 16 for spec in inputs) == [4, 8, 16]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: _converted("granitemoe"), "cannot read granitemoe's experts"),
        (lambda: _converted("qwen3_moe", skip="layers.1.mlp"), r"layers\.1\.mlp\.experts.* quantise all the experts"),
        (lambda: _converted("gpt2", conv1d=True), "gpt2's Conv1D"),
        (lambda: mxfp4mm.convert(small("llama", intermediate_size=40), activation_bits=16), "down_proj .* of 32"),
        (lambda: small("llama"), "no MXFP4 layer"),
        (lambda: mxfp4mm.Linear(64, 64), "must be a transformers model"),
        (lambda: _converted("llama").to("meta"), "no values"),
    ],
)
def test_what_would_not_open_is_refused(tmp_path, make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        mxfp4mm.save(make(), tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_overwriting_is_asked_for_and_leaves_no_stale_weights(tmp_path, monkeypatch):
    folder, model = tmp_path / "model", _converted("llama")
    small("mixtral").save_pretrained(folder)
    (folder / "notes.txt").write_text("mine")
    before = _contents(folder)
    with pytest.raises(FileExistsError, match="holds files"):
        mxfp4mm.save(model, folder)
    assert _contents(folder) == before
    monkeypatch.setattr(saving, "_SMALLEST_SHARD", 1)
    mxfp4mm.save(model, folder, overwrite=True)
    assert not (folder / "model.safetensors").exists()
    assert (folder / "notes.txt").read_text() == "mine"
    assert torch.equal(logits(mxfp4mm.from_pretrained(folder)), logits(model))
    assert list(tmp_path.iterdir()) == [folder]


def test_a_kill_leaves_the_old_save(tmp_path):
    small("mixtral").save_pretrained(tmp_path / "model")
    before = _contents(tmp_path / "model")
    script = (
        "import os, sys, mxfp4mm; from tests.library.test_saving import _converted; model = _converted('llama'); "
        "type(model.config).save_pretrained = lambda *_: os.kill(os.getpid(), 9); "
        "mxfp4mm.save(model, sys.argv[1], overwrite=True)"
    )
    assert subprocess.call([sys.executable, "-c", script, tmp_path / "model"], cwd=makers.DATA.parents[1]) == -9
    assert _contents(tmp_path / "model") == before


@pytest.fixture
def source(tmp_path):
    model = small("qwen3_moe")
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path / "dense")
    transformers.GPT2Tokenizer(vocab={"a": 0, "b": 1, "<|endoftext|>": 2}, merges=[]).save_pretrained(
        tmp_path / "dense"
    )
    return tmp_path / "dense"


@pytest.mark.parametrize(
    ("flags", "layers", "bits"),
    [([], 10, 16), (["--experts-only"], 2, 16), (["--skip", "q_proj", "1.self_attn", "--activation-bits", "8"], 5, 8)],
)
def test_quantize(source, capsys, flags, layers, bits):
    folder = source.with_name("packed")
    assert main(["quantize", str(source), str(folder), *flags]) == 0
    sizes = (f"{(at / 'model.safetensors').stat().st_size / 1e6:.1f} MB" for at in (source, folder))
    assert " of weights became ".join(sizes) in capsys.readouterr().out
    model = mxfp4mm.from_pretrained(folder)
    assert list(modes_in(model).values()) == [bits] * layers
    expected = logits(with_rounded(small("qwen3_moe"), modes_in(model)))
    assert (logits(model) - expected).norm() <= (0.02 if bits == 16 else 0.1) * expected.norm()
    assert model.generation_config.max_new_tokens == 7
    assert transformers.AutoTokenizer.from_pretrained(folder)("ba").input_ids == [1, 0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["dense", "dense", "--overwrite"], "the model's own"),
        (["dense", "full"], "pass --overwrite"),
        (["dense", "new", "--skip", "nothing"], "matches no module"),
        (["./full", "new"], "full"),
    ],
)
def test_quantize_refuses_bad_input(source, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(source.parent)
    source.with_name("full").mkdir()
    (source.with_name("full") / "notes.txt").touch()
    before = sorted(source.parent.iterdir()), _contents(source.parent)
    assert main(["quantize", *arguments]) == 2
    assert cause in capsys.readouterr().err
    assert (sorted(source.parent.iterdir()), _contents(source.parent)) == before


@pytest.mark.parametrize("arguments", [["quantize", "dense", "old", "--overwrite"], ["export", "old/new.py"]])
def test_a_full_disk_gives_one_line_and_leaves_what_was_there(source, monkeypatch, capsys, arguments):
    monkeypatch.chdir(source.parent)
    small("llama").save_pretrained("old")
    before, limits = _contents(source.parent), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        status = main(arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    assert "cannot write" in capsys.readouterr().err.splitlines()[-1]
    assert _contents(source.parent) == before
