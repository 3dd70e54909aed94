"""`convert` on transformers' models."""

import copy
import functools
import re
import warnings
from pathlib import Path

import pytest
import torch

import mxfp4mm
from mxfp4mm.conversion.marker import modes_in

from ..support.models import TOKENS, assert_near, logits, small, transformers, with_rounded


@pytest.mark.parametrize(
    ("kind", "option"), [("gpt2", "conv1d"), ("gpt_oss", "experts"), ("qwen3_moe", "experts"), ("mixtral", "experts")]
)
def test_a_mostly_dense_result_names_the_option_that_takes_the_rest(kind, option, device):
    dense = small(kind)
    with pytest.warns(UserWarning, match=rf"left \d+% of the weights dense.*{option}=True"):
        mxfp4mm.convert(copy.deepcopy(dense), skip="lm_head")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = mxfp4mm.convert(copy.deepcopy(dense), skip="lm_head", activation_bits=16, **{option: True})
    assert_near(model.to(device), logits(with_rounded(dense, modes_in(model))))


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


def test_deepseek_v32_runs():
    model = mxfp4mm.convert(small("deepseek_v32"), skip="lm_head", activation_bits=16, experts=True)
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
