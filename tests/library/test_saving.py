"""`save`, and `mxfp4mm quantize`."""

import cProfile
import json
import pstats
import resource
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import mxfp4mm
from mxfp4mm.cli.main import main
from mxfp4mm.models.checkpoints import saving
from mxfp4mm.models.conversion.marker import modes_in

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
    return mxfp4mm.convert(small(kind), **{"experts_only": False} | options)


def _contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_plain_transformers_reads_what_is_saved(tmp_path, monkeypatch):
    pytest.importorskip("compressed_tensors")
    monkeypatch.setattr(saving, "_SMALLEST_SHARD", 1)
    cases = {
        "llama": ("llama", {"skip": "layers.1.mlp"}),
        "qwen3_moe": ("qwen3_moe", {}),
        "dense_experts": ("granitemoe", {"skip": "experts"}),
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


def test_each_layers_activations_are_declared(tmp_path):
    model = mxfp4mm.convert(small("mixtral"), skip="layers.1", experts_only=True, activation_bits=8)
    mxfp4mm.convert(model, skip=["lm_head", "o_proj"], activation_bits=4, experts=True)
    mxfp4mm.convert(model, experts_only=False)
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
        (lambda: mxfp4mm.convert(small("mixtral", intermediate_size=40)), "experts .* of 32"),
        (lambda: _converted("llama", skip="v_proj"), "pack or skip all of q_proj, k_proj, v_proj"),
        (lambda: _converted("gpt_oss"), "q_proj would be rounded and then stored dense"),
        (lambda: mxfp4mm.convert(small("gpt_oss"), activation_bits=8), "opens with 16-bit activations, not 8"),
        (lambda: _converted("llama4_text", skip="experts"), "would take .* apart"),
        (lambda: small("llama"), "no MXFP4 or NVFP4 layer"),
        (lambda: mxfp4mm.Linear(64, 64), "must be a transformers model"),
        (lambda: _converted("llama").to("meta"), "no values"),
    ],
)
def test_what_would_not_open_is_refused(tmp_path, make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        mxfp4mm.save(make(), tmp_path / "new")
    assert not list(tmp_path.iterdir())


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
    [([], 2, 16), (["--no-experts-only", "--skip", "o_proj", "1.self_attn", "--activation-bits", "8"], 5, 8)],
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


def test_quantize_leaves_gpt_osss_attention_as_it_was(tmp_path):
    small("gpt_oss").save_pretrained(tmp_path / "dense")
    assert main(["quantize", str(tmp_path / "dense"), str(tmp_path / "packed")]) == 0
    dense, packed = (load_file(tmp_path / name / "model.safetensors") for name in ("dense", "packed"))
    assert {key for key, x in packed.items() if key in dense and torch.equal(x, dense[key])} == {
        key for key in dense if not key.endswith("_proj")
    }


def _quantized(source, folder):
    assert main(["quantize", str(source), str(folder)]) == 0


def _saved(source, folder):
    with pytest.warns(UserWarning, match="does not use"):
        mxfp4mm.save(mxfp4mm.from_pretrained(source), folder)


@pytest.mark.parametrize("write", [_quantized, _saved])
def test_all_of_the_source_arrives(source, write):
    folder, keys = (
        source.with_name("packed"),
        ("mtp.fc.weight", "v_head.summary.weight", "model.layers.2.mlp.gate.weight"),
    )
    with makers.editing(source) as (_, tensors):
        tensors |= (extra := {key: torch.full((4, 64), float(i)) for i, key in enumerate(keys)})
    (source / "original").mkdir()
    others = {"LICENSE": b"terms", "chat_template.json": b"{}", "original/params.json": b"[]"}
    for name, content in (others | {"model.gguf": b"weights"}).items():
        (source / name).write_bytes(content)
    write(source, folder)
    saved, tensors = _contents(folder), load_file(folder / "model.safetensors")
    assert all(torch.equal(tensors[key], tensor) for key, tensor in extra.items())
    assert {name: saved.get(name) for name in (*others, "model.gguf")} == others | {"model.gguf": None}
    assert saved["tokenizer.json"] == (source / "tokenizer.json").read_bytes()
    assert "mtp.fc" in json.loads(saved["config.json"])["quantization_config"]["ignore"]


def test_a_sources_scales_for_its_cache_are_not_dropped(tmp_path, capsys):
    makers.compressed_tensors(tmp_path / "source")
    with makers.editing(tmp_path / "source") as (_, tensors):
        tensors["model.layers.0.self_attn.k_scale"] = torch.ones(1)
    assert main(["quantize", str(tmp_path / "source"), str(tmp_path / "new")]) == 2
    assert "is quantised already" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"k_scale, which is part of a quantisation"):
        mxfp4mm.save(mxfp4mm.from_pretrained(tmp_path / "source"), tmp_path / "new")


def test_the_work_grows_no_faster_than_the_layers(tmp_path):
    def calls(layers):
        model = mxfp4mm.convert(small("llama", num_hidden_layers=layers))
        with cProfile.Profile() as profile:
            mxfp4mm.save(model, tmp_path / str(layers))
        return pstats.Stats(profile).total_calls

    calls(1)  # It imports.
    assert calls(100) < 2.1 * calls(50)  # Fewer layers' patterns would fit the cache of `re`.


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
