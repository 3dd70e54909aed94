"""The plug-in, inside vLLM's real layers, on two ranks of gloo over loopback."""

import importlib.util
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from mxfp4mm import reference
from mxfp4mm.harness import expected

from ..support import makers

needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM, which .ci/run installs")
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
}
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


def _python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=makers.DATA.parents[1], env=os.environ | ENVIRONMENT | environment)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The folder of the checkpoints, and what each rank reported."""
    root = tmp_path_factory.mktemp("vllm")
    for name, (write, _) in CHECKPOINTS.items():
        write(root / name)
    ranks = [_python("-m", "tests.support.vllm_rank", rank, root, MXFP4MM_VLLM="1") for rank in range(2)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return root, [torch.load(root / f"rank{rank}.pt") for rank in range(2)]


@needs_vllm
@pytest.mark.parametrize("layer", SOURCES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_sharded_layers_match_the_unsharded_reference(served, name, dtype, layer):
    root, reports = served
    tensors = safetensors.torch.load_file(root / name / "model.safetensors")
    results = [report[name, dtype, layer] for report in reports]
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
        assert result["tensors"] - {"bias"} == {"shuffled_codes", "shuffled_scales"}


@needs_vllm
def test_the_bias_is_added_once_over_two_ranks(served):
    assert [report["zero weights, bias of 1"].unique().tolist() for report in served[1]] == [[1], [1]]


@needs_vllm
def test_a_shard_that_cuts_a_group_is_refused(served):
    assert "720 of K=2880, which cuts a group" in served[1][0]["K = 2880, four ways"]


@needs_vllm
def test_a_rival_kernel_wins_without_us_and_what_we_cannot_serve_stays_vllms(served):
    assert served[1][0]["others"] == {
        "vLLM's own config": "Rival",
        "ignored": "UnquantizedLinearMethod",
        "rotated": "CompressedTensorsLinearTransformMethod",
        "experts": "vLLM's",
    }


@needs_vllm
def test_without_the_switch_vllm_is_unchanged():
    script = (
        "from vllm.plugins import load_general_plugins; load_general_plugins(); import sys; "
        "from vllm.model_executor.layers.quantization import get_quantization_config as config; "
        "assert 'mxfp4mm.vllm_plugin' in sys.modules and 'mxfp4mm.vllm' not in sys.modules; "
        "assert all(config(name).__module__.startswith('vllm.') for name in ('quark', 'compressed-tensors'))"
    )
    assert _python("-c", script, MXFP4MM_VLLM="").wait() == 0


def test_the_package_imports_neither_vllm_nor_transformers():
    script = (
        "import sys, mxfp4mm.vllm_plugin as p; p.register(); assert not {'vllm', 'transformers'} & set(sys.modules)"
    )
    assert _python("-c", script, MXFP4MM_VLLM="0").wait() == 0
