"""`convert` on transformers' models."""

import copy
import functools
import re
import runpy
import warnings
from pathlib import Path

import pytest
import torch

import mxfp4mm
from mxfp4mm.models.conversion.marker import modes_in

from ..support.families import tiny
from ..support.models import TOKENS, assert_near, logits, small, transformers, with_rounded


@pytest.mark.filterwarnings("error:mxfp4mm")
@pytest.mark.parametrize(
    ("kind", "layers"), [("llama", 14), ("gpt2", 8), ("gpt_oss", 2), ("qwen3_moe", 2), ("mixtral", 2)]
)
def test_by_default_the_head_stays_dense_and_so_does_all_of_a_mixture_but_its_experts(kind, layers, device):
    model = mxfp4mm.convert(small(kind))
    assert list(modes_in(model).values()) == [16] * layers
    assert_near(model.to(device), logits(with_rounded(small(kind), modes_in(model))))


def test_a_trained_model_still_answers(capsys, monkeypatch):
    try:
        transformers.AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("cannot download SmolLM2")
    monkeypatch.setattr("sys.argv", ["generate.py", "--tokens", "8"])
    runpy.run_path(Path(__file__).parents[2] / "examples" / "generate.py", run_name="__main__")
    assert "Paris" in capsys.readouterr().out


def test_a_model_that_shares_the_config_is_untouched():
    model = small("llama")
    other = type(model)(model.config)
    assert mxfp4mm.convert(model).config.quantization_config["quant_method"] == "mxfp4mm"
    assert not hasattr(other.config, "quantization_config")
    assert model.model.layers[0].mlp.config is model.config


def test_a_part_that_holds_no_config_keeps_its_bits(tmp_path):
    model = tiny("gpt_neox", tmp_path / "dense")
    for layer, bits in zip(model.gpt_neox.layers, (16, 8), strict=False):
        mxfp4mm.convert(layer.mlp, activation_bits=bits)
    model.save_pretrained(tmp_path / "packed")
    assert torch.equal(logits(mxfp4mm.from_pretrained(tmp_path / "packed")), logits(model))


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe"])
def test_experts_match_transformers_own_on_its_routing(kind):
    if kind == "qwen3_moe":
        pytest.importorskip("transformers", "5.18", 'an older transformers has no mark for "none"')
    dense = with_rounded(small(kind), ["model.layers.0.mlp.experts"]).model.layers[0].mlp
    ours = mxfp4mm.convert(copy.deepcopy(dense), activation_bits=16, experts=True).experts
    x = 8 * torch.randn((4, 64), generator=torch.Generator().manual_seed(0)).bfloat16()  # large enough to be clamped
    ids = torch.tensor([[0, 1], [2, 2], [3, 0], [1, 3 if kind == "gpt_oss" else 4]])  # 4 is its mark for "none".
    weights = torch.tensor([[0.5, 0.5], [1, 2], [0, -1], [1, 1]])
    dense.experts.config._experts_implementation = "eager"
    expected = dense.experts.float()(x.float(), ids, weights)
    assert ((ours(x, ids, weights) - expected).norm(dim=1) <= 0.01 * expected.norm(dim=1)).all()


def test_experts_with_another_gate_are_refused():
    model = small("mixtral", hidden_act="mish")
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts: no Gate describes .* skip"):
        mxfp4mm.convert(model, experts=True)
    assert not modes_in(model)


def test_a_parent_that_asks_its_layers_weight_for_its_type_runs():
    config = transformers.T5Config(vocab_size=128, d_model=64, d_ff=64, num_layers=1, num_heads=2, d_kv=32)
    dense = transformers.T5EncoderModel(config).bfloat16().eval()
    model = mxfp4mm.convert(copy.deepcopy(dense), activation_bits=16)
    ours, theirs = (each(TOKENS).last_hidden_state for each in (model, with_rounded(dense, modes_in(model))))
    assert (ours - theirs).norm() <= 0.02 * theirs.norm()


def test_deepseek_v32_runs_and_keeps_its_indexer_dense():
    model = mxfp4mm.convert(small("deepseek_v32"), skip="lm_head", activation_bits=16, experts=True)
    assert not [name for name in modes_in(model) if "indexer" in name]
    assert_near(model, logits(with_rounded(small("deepseek_v32"), modes_in(model))))


def test_experts_only_needs_no_list_of_the_other_layers():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = mxfp4mm.convert(small("mixtral"), experts_only=True)
    assert modes_in(model) == {f"model.layers.{layer}.mlp.experts": 16 for layer in range(2)}
    with pytest.raises(ValueError, match=r"experts_only: .* holds none"):
        mxfp4mm.convert(small("llama"), experts_only=True)


def test_the_manuals_recipe_for_a_state_dict(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "library.md").read_text()
    recipe = next(
        code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "init_empty_weights" in code
    )
    saved = mxfp4mm.convert(small("llama"), skip="lm_head", activation_bits=16)
    saved.save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    build = functools.partial(transformers.AutoModelForCausalLM.from_config, saved.config, dtype=torch.bfloat16)
    exec(recipe, names := {"mxfp4mm": mxfp4mm, "build_model": build})
    assert torch.equal(logits(names["model"]), logits(saved))
