"""compute-sanitizer finds nothing in any Hopper kernel. It is slow, so it runs only with `./run test --sanitize`."""

import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import mxfp4mm
from mxfp4mm import reference, submission
from mxfp4mm.bench import cases
from mxfp4mm.kernels.common.problem import Problem
from mxfp4mm.kernels.hopper import HopperDirect, HopperFused, HopperPersistent, HopperSkinny, HopperStaged
from mxfp4mm.kernels.portable.linear import General
from mxfp4mm.serving.dense import dense_linear
from mxfp4mm.serving.norm import add_norm

from ..support.paths import always_discarding

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize]

BF16, FP16 = torch.bfloat16, torch.float16
CHOICE = "mxfp4mm.kernels.hopper.heuristics.experts"
RAGGED = [
    (HopperDirect(16, 48, 8, 2, True), FP16, 4),
    (HopperSkinny(4, 32, 4, 1, 2), FP16, 16),
    (HopperSkinny(16, 48, 2, 2), BF16, 16),
    (HopperSkinny(8, 96, 4, 3), BF16, 16),
    (HopperStaged(16, 64, 2, 2, 3), FP16, 16),
    (HopperStaged(32, 128, 1, 1, 4), BF16, 8),
    (HopperStaged(16, 64, 2, 3, 3), BF16, 4),
    (HopperStaged(24, 192, 1, 2, 4), BF16, 8),
    (HopperFused(16, 128, 1), FP16, 4),
    (HopperFused(32, 192, 2, True), FP16, 4),
    (HopperPersistent(16, 5), BF16, 16),
    (General(16, 64, 128, 4, 2), BF16, 8),
]


@mock.patch(f"{CHOICE}._SORT_BYTES", 0)  # or so small a layer would never be sorted
@mock.patch(f"{CHOICE}._UNSPLIT_K", 0)
@always_discarding()
def _work():
    """Inputs are made on the CPU, so that the sanitizer sees little but our kernels."""
    for case in (cases.RANKED[0], *cases.RANKED[4:]):
        data = reference.generate_input(*case, device="cpu")
        submission.multiply(data[0].cuda(), data[3].cuda(), data[4].cuda())
    weights = torch.randn(320, 1600)
    weights[70, -1] = 1e6  # One tile turns to the general decoder.
    weight = [tensor.cuda() for tensor in mxfp4mm.pack(*mxfp4mm.quantize(weights))]
    for config, dtype, bits in RAGGED:
        a, bias = torch.randn(19, 1600, dtype=dtype).cuda(), torch.randn(301, dtype=dtype).cuda()
        config.plan(Problem(19, 320, 1600, 301, dtype, bits, dtype)).run(a, *weight, bias)
    staged = HopperStaged(24, 64, 2, 2, 3), HopperStaged(24, 64, 2, 1, 3), HopperStaged(40, 192, 1, 1, 4)
    for config in (HopperSkinny(4, 48, 2, 2), *staged, HopperPersistent(16, 5)):
        plan = config.plan(Problem(19, 320, 1600, 320, BF16, 16, layout="repacked"))  # Any bytes are such codes.
        plan.run(torch.randn(19, 1600, dtype=BF16).cuda(), *weight)
    many_tiles = Problem(800, 320, 1600, 320, BF16, 16)  # more than a wave
    for config in (HopperPersistent(16, 2), HopperStaged(16, 128, 1, 3, 3, last_wave=True)):
        config.plan(many_tiles).run(torch.randn(800, 1600, dtype=BF16).cuda(), *weight)
    nvfp4 = mxfp4mm.pack(*mxfp4mm.quantize(weights, weight_format="nvfp4"))
    for config, dtype, _ in RAGGED[2:5] + RAGGED[-2:]:
        plan = config.plan(Problem(19, 320, 1600, 320, dtype, 16, None, "nvfp4"))
        plan.run(torch.randn(19, 1600, dtype=dtype).cuda(), *(tensor.cuda() for tensor in nvfp4))
    for gate, bits, kind, inner in (("silu", 16, "mxfp4", 72), ("gpt_oss", 8, "mxfp4", 72), ("silu", 16, "nvfp4", 288)):
        dense = torch.randn(5, 2 * inner, 320), torch.randn(5, 320, inner), torch.randn(5, 2 * inner)
        experts = mxfp4mm.Experts.from_dense(*dense, gate=gate, activation_bits=bits, weight_format=kind).cuda()
        for tokens in (1, 9, 60, 1100):  # unsorted, skinny, short, and tall with the long sort
            ids = torch.randint(-1, 6, (tokens, 2)).index_fill(0, torch.arange(min(tokens, 5)), 2)  # One is busy.
            routing = torch.randn(tokens, 320, dtype=BF16), ids, torch.rand(tokens, 2)
            few = 2 * (kind == "nvfp4")  # Tiles and items are then narrow, K is split, and one token's multiply adds.
            with mock.patch.multiple(CHOICE, _FEW_CTAS=few, _FEW_WAVES=few, _IDLE_WEIGHTS=few * 10**5):
                experts(*(tensor.cuda() for tensor in routing))
    tied = torch.randn(3, 300).index_fill(0, torch.tensor(1), 0)  # That row has too many candidates.
    mxfp4mm.route(tied.cuda(), 6)
    for m, n in ((3, 33), (5, 2128), (19, 1040)):
        dense_linear(*(torch.randn(shape, dtype=BF16).cuda() for shape in ((m, 1088), (n, 1088), (n,))))
    add_norm(*(torch.randn(shape, dtype=BF16).cuda() for shape in (*[(3, 1088)] * 3, (1088,))), 1e-5, True)
    torch.cuda.synchronize()


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck", "synccheck"])
def test_the_sanitizer_is_content(tool, monkeypatch):
    assert shutil.which("compute-sanitizer"), "compute-sanitizer comes with the CUDA toolkit"
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # Each tensor then has bounds of its own.
    barriers = ["--num-cuda-barriers", "1024"] if tool == "synccheck" else []  # or its table overflows
    work = [sys.executable, "-c", "from tests.kernels.test_sanitizer import _work; _work()"]
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "20", *barriers, *work]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "SUMMARY: 0" in result.stdout
