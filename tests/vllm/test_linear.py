"""Linear layers inside vLLM, split over two ranks."""

import pytest
import safetensors.torch
import torch

from mxfp4mm import reference
from mxfp4mm.bench import expected

from ..engines.ranks import needs_vllm, reports
from ..support import makers

pytestmark = needs_vllm

CHECKPOINTS = {
    "compressed-16": (lambda folder: makers.compressed_tensors(folder, "MXFP4A16"), 16),
    "compressed-4": (lambda folder: makers.compressed_tensors(folder, "MXFP4"), 4),
    "quark-16": (lambda folder: makers.quark(folder, 16), 16),
    "quark-4": (lambda folder: makers.quark(folder, 4), 4),
}
SOURCES = {
    "self_attn.qkv_proj": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attn.o_proj": ["self_attn.o_proj"],
    "self_attn.q_proj": ["self_attn.q_proj"],
    "mlp.gate_up_proj": ["mlp.gate_proj", "mlp.up_proj"],
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The folder of the checkpoints, and what each rank reported."""
    root = tmp_path_factory.mktemp("vllm")
    for name, (write, _) in CHECKPOINTS.items():
        write(root / name)
    return root, reports("vllm.linear_rank", root)


@pytest.mark.parametrize("layer", SOURCES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_sharded_layers_match_the_unsharded_reference(served, name, dtype, layer):
    root, ranks = served
    tensors = safetensors.torch.load_file(root / name / "model.safetensors")
    results = [report[name, dtype, layer] for report in ranks]
    x, wholes = results[0]["x"], []
    for stem in (f"model.layers.0.{source}." for source in SOURCES[layer]):
        codes = tensors.get(f"{stem}weight_packed", tensors.get(f"{stem}weight"))
        weights = reference.dequantize(codes, tensors[f"{stem}weight_scale"]).double()
        wholes.append(expected.rounded(x, CHECKPOINTS[name][1]) @ weights.T + tensors.get(f"{stem}bias", 0))
    for rank, result in enumerate(results):
        # Ranks split the columns, but each holds the model's one key and value head, and a row layer's whole sum.
        parts = [whole if len(whole.T) == 32 or "o_proj" in layer else whole.chunk(2, 1)[rank] for whole in wholes]
        torch.testing.assert_close(result["output"].double(), torch.cat(parts, 1), rtol=2**-7, atol=2**-7)
        assert (result["method"], result["output"].dtype) == ("Mxfp4mmLinearMethod", dtype)
        assert result["tensors"] - {"bias", "weight_packed"} == {"weight", "weight_scale"}


def test_lora_and_mla_find_the_weights(served):
    root, (report, _) = served
    tensors = safetensors.torch.load_file(root / "compressed-16" / "model.safetensors")
    weights = reference.dequantize(
        *(tensors[f"model.layers.0.self_attn.q_proj.weight_{x}"] for x in ("packed", "scale"))
    )
    assert torch.equal(report["as MLA reads it"].float(), weights[:32].float())
    assert report["LoRA's device"] == "cpu"


def test_the_bias_is_added_once_over_two_ranks(served):
    assert [report["zero weights, bias of 1"].unique().tolist() for report in served[1]] == [[1], [1]]


def test_a_shard_that_cuts_a_group_is_refused(served):
    assert "720 of K=2880, which cuts a group" in served[1][0]["K = 2880, four ways"]


def test_a_rival_kernel_wins_without_us_and_what_we_cannot_serve_stays_vllms(served):
    assert served[1][0]["others"] == {
        "vLLM's own config": "Rival",
        "ignored": "UnquantizedLinearMethod",
        "rotated": "CompressedTensorsLinearTransformMethod",
    }
