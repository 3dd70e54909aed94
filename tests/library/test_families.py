"""Whatever the family, what we write opens in both readers. `--every-family` widens the sample to all."""

import random

import pytest
import torch

import mxfp4mm
from mxfp4mm.cli.main import main
from mxfp4mm.models.conversion.marker import modes_in

from ..support.families import CLASSES, outputs, tiny
from ..support.models import transformers, with_rounded

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore:mxfp4mm.* left")

# Their readers or their own code touch the weights, or their heads are tied in several places.
MUST_OPEN = ("gemma3", "t5", "gpt_bigcode", "nanochat", "bart", "ctrl", "mamba", "rwkv", "qwen4_text")
MAY_BE_REFUSED = ("nemotron_h", "ergo", "qwen3_vl_moe")  # transformers renames or transposes their weights.
JOINED_ON_DISK = ("nomic_bert",)  # q, k and v are one tensor there.


def pytest_generate_tests(metafunc):
    others = sorted(set(CLASSES) - {*MUST_OPEN, *MAY_BE_REFUSED, *JOINED_ON_DISK})
    sample = others if metafunc.config.getoption("--every-family") else random.Random(0).sample(others, 8)
    if metafunc.function.__name__.startswith("test_any_family"):
        metafunc.parametrize("kind", [*MUST_OPEN, *MAY_BE_REFUSED, *JOINED_ON_DISK, *sample])


def _assert_close(got, wanted):
    assert (got - wanted).norm() <= 0.05 * wanted.norm()


def _assert_opens_in_transformers(kind, folder, wanted):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    _assert_close(outputs(model), wanted)


def test_any_family_opens_or_is_refused(kind, tmp_path, capsys):
    dense = tiny(kind, tmp_path / "dense")
    if main(["quantize", str(tmp_path / "dense"), str(tmp_path / "packed")]):
        refusal = capsys.readouterr().err.splitlines()[-1]
        assert kind not in MUST_OPEN or "upgrade it" in refusal, refusal
        assert any(cure in refusal for cure in ("skip", "save_pretrained", "upgrade it", "can be packed")), refusal
        assert not (tmp_path / "packed").exists()
        return
    ours = mxfp4mm.from_pretrained(tmp_path / "packed")
    wanted = outputs(with_rounded(type(dense).from_pretrained(tmp_path / "dense"), modes_in(ours)))
    _assert_close(outputs(ours), wanted)
    if kind == "ctrl":
        pytest.importorskip("transformers", "5.27", "an older transformers mixes its types")
    if kind != "gpt_oss":  # It would fetch kernels; test_saving.py opens it.
        _assert_opens_in_transformers(type(dense), tmp_path / "packed", wanted)
    assert modes_in(mxfp4mm.convert(dense)) == modes_in(ours)


def test_any_family_comes_back_from_save_pretrained_and_never_random(kind, tmp_path, monkeypatch):
    dense = tiny(kind, tmp_path / "dense")
    try:
        ours = mxfp4mm.from_pretrained(tmp_path / "dense")
    except ValueError as error:
        pytest.skip(f"it is refused: {error}")
    ours.save_pretrained(tmp_path / "packed")
    assert torch.equal(outputs(mxfp4mm.from_pretrained(tmp_path / "packed")), outputs(ours))
    monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "mxfp4mm")  # as without us
    with pytest.raises(RuntimeError, match=r"mismatched|conversion"):
        type(dense).from_pretrained(tmp_path / "packed")


def test_fp16_runs_in_transformers(tmp_path):
    pytest.importorskip("transformers", "5.27", "an older transformers unpacks to bf16")
    dense = tiny("llama", tmp_path / "dense", torch.float16)
    mxfp4mm.save(mxfp4mm.convert(dense), tmp_path / "packed")
    _assert_opens_in_transformers(type(dense), tmp_path / "packed", outputs(dense))


def test_a_tied_head_that_was_packed_by_hand_leaves_the_embeddings(tmp_path):
    model = mxfp4mm.convert(tiny("bart", tmp_path / "dense"))
    model.lm_head = mxfp4mm.Linear.from_linear(model.lm_head)
    mxfp4mm.save(model, tmp_path / "packed")
    assert torch.equal(outputs(mxfp4mm.from_pretrained(tmp_path / "packed")), outputs(model))
    _assert_opens_in_transformers(type(model), tmp_path / "packed", outputs(model))


@pytest.mark.parametrize(
    ("kind", "read", "packed"),
    [
        ("mamba", "dt_proj", "in_proj"),
        ("rwkv", "attention.output", "attention.key"),
        ("nemotron_h", "out_proj", "in_proj"),
    ],
)
def test_a_layer_whose_weight_the_model_reads_stays_dense(kind, read, packed, tmp_path):
    model = mxfp4mm.convert(tiny(kind, tmp_path), experts_only=False)
    assert [any(name.endswith(end) for name in modes_in(model)) for end in (read, packed)] == [False, True]
    model.train()(torch.ones((1, 4), dtype=torch.int64)).logits.sum().backward()
