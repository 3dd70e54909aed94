"""gpt-oss through SGLang's own loader and layers, on two CPU ranks, against transformers' dense experts."""

import importlib.util

import pytest
import torch

import mxfp4mm
from mxfp4mm.serving.sglang import plugin

from ..support.models import small, with_rounded
from ..vllm.ranks import python

needs_sglang = pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang, which .ci/run installs")
_NOTHING = "mxfp4mm took nothing, since "
_MARLIN = "--moe-runner-backend marlin is set; drop that flag"
# The model, the switch, the flags, and how the lines of the log start.
CHOICES = {
    "back end": (
        "gpt_oss",
        "force",
        {"moe_runner_backend": "marlin"},
        [f"WARNING {_NOTHING}{_MARLIN}", "SGLang's own"],
    ),
    "strict": ("gpt_oss", "strict,force", {"moe_runner_backend": "marlin"}, [f"ERROR {_NOTHING}{_MARLIN}"]),
    "device": ("gpt_oss", "1", {}, [f"WARNING {_NOTHING}our tuned kernels cannot run", "SGLang's own"]),
    "other model": ("llama", "force", {}, [f"WARNING {_NOTHING}in SGLang it serves gpt-oss"]),
}


def tokens():
    return 4 * torch.randn((7, 64), generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Half of the experts' 96 values is padded to 64, so the ranks' shares differ."""
    root, wanted = tmp_path_factory.mktemp("sglang"), {}
    for name, spread in (("gpt_oss", 0.08), ("other", 0.1)):
        model = small("gpt_oss", num_key_value_heads=2, num_experts_per_tok=2, initializer_range=spread)
        with torch.no_grad():
            wanted[name] = with_rounded(model, ["model.layers.0.mlp.experts"]).model.layers[0].mlp(tokens()[None])[0][0]
        mxfp4mm.save(mxfp4mm.convert(model), root / name)
    small("llama", num_key_value_heads=2).save_pretrained(root / "llama")
    ranks = [python("-m", "tests.sglang.rank", rank, root, MXFP4MM_SGLANG="force") for rank in range(2)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return wanted, [torch.load(root / f"rank{rank}.pt") for rank in range(2)]


@needs_sglang
@pytest.mark.parametrize("split", ["tensor", "expert"])
def test_the_ranks_add_up_to_the_layer_before_and_after_an_update_of_the_weights(served, split):
    wanted, reports = served
    for key, name in (("output", "gpt_oss"), ("updated", "other")):
        assert (sum(report[split][key] for report in reports) - wanted[name]).norm() <= 0.02 * wanted[name].norm()
    assert all(report[split]["stayed"] for report in reports)
    assert reports[0][split]["log"][-1] == "INFO mxfp4mm took experts (2) with 16-bit activations, in place of marlin"


@needs_sglang
@pytest.mark.parametrize("name", CHOICES)
def test_the_log_says_why_nothing_was_taken(served, name):
    lines, starts = served[1][0][name], CHOICES[name][3]
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts


def test_a_mistake_in_the_switch_ends_the_start(monkeypatch):
    monkeypatch.setenv("MXFP4MM_SGLANG", "yes")
    with pytest.raises(SystemExit, match="must be 0, 1, strict"):
        plugin.register()
