"""The layers around the experts that round nothing more: linear ones with 16-bit weights, and norms."""

import itertools
from pathlib import Path

import pytest
import torch

from mxfp4mm.bench import offline, resources
from mxfp4mm.kernels import hopper
from mxfp4mm.kernels.common.problem import Problem
from mxfp4mm.serving import trials
from mxfp4mm.serving.dense import dense_linear
from mxfp4mm.serving.norm import add_norm

from ..support.paths import needs_hopper

BF16, FP16 = torch.bfloat16, torch.float16
NORM_FORMS = list(itertools.product((False, True), repeat=2))
# M, N and K, with the rows, columns and warps of their tiles.
SHAPES = {
    (1, 33, 1088): (8, 8, 16),
    (100, 32, 2880): (8, 8, 16),
    (3, 1500, 7168): (8, 8, 8),
    (8, 2880, 4096): (8, 8, 4),
    (5, 5120, 2880): (8, 16, 8),
    (13, 1040, 1984): (16, 16, 4),
    (27, 2880, 4096): (32, 16, 4),
    (33, 2880, 4096): None,
    (16, 5120, 2880): None,
}
TAKEN = [shape for shape, tile in SHAPES.items() if tile]


def _problem(shape, dtype):
    return Problem(*shape, shape[1], dtype, 16, dtype)


def _drawn(dtype, device, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def _assert_rounded_once(got, wanted, slack):
    torch.testing.assert_close(got.double(), wanted, rtol=torch.finfo(got.dtype).eps * 0.51, atol=slack)


def test_the_shapes_cover_each_kind_of_tile():
    chosen = (hopper.choose_dense(_problem(shape, BF16)) for shape in SHAPES)
    assert [config and (config.block_m, config.block_n, config.warps) for config in chosen] == [*SHAPES.values()]


@pytest.mark.shared_out
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("shape", TAKEN, ids=str)
def test_no_tile_spills(shape, dtype):
    launches, problem, tensor = [], _problem(shape, dtype), torch.empty(0, device="meta")
    with offline.standing_in(offline.HOPPER, launches.append):
        hopper.choose_dense(problem).plan(problem, is_packed=False).run(tensor, tensor, None, tensor)
    assert list(map(resources.spills, launches)) == [False]


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(("dtype", "has_bias"), [(BF16, True), (FP16, False)], ids=str)
@pytest.mark.parametrize("shape", TAKEN, ids=str)
def test_a_linear_layer_rounds_once(shape, dtype, has_bias):
    m, n, k = shape
    x, weight, bias = _drawn(dtype, "cuda", (1, m, k + 8), (n, k), (n,))
    x, bias = x[..., :k], bias if has_bias else None
    wanted = x.double() @ weight.double().T + (bias if has_bias else 0)
    _assert_rounded_once(dense_linear(x, weight, bias), wanted, 1e-3)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("shape", [(0, 1024), (1, 2880), (2, 3, 1088), (300, hopper.WIDEST_NORM)], ids=str)
@pytest.mark.parametrize(("has_second", "keeps_sum"), NORM_FORMS)
def test_a_norm_and_its_sum_round_once(device, dtype, shape, has_second, keeps_sum):
    wide, residual, second, weight = _drawn(dtype, device, (*shape[:-1], shape[-1] + 8), shape, shape, shape[-1:])
    first = 300 * wide[..., 8:] if len(shape) == 2 else wide[..., 8:]  # Its squares leave fp16, or its rows lie apart.
    total = residual.double() + first.double() + has_second * second.double()
    normed, summed = add_norm(residual, first, second if has_second else None, weight, 0.5, keeps_sum)
    _assert_rounded_once(summed, total if keeps_sum else total.new_empty(0), 1e-6)
    _assert_rounded_once(normed, total * (total.square().mean(-1, True) + 0.5).rsqrt() * weight.double(), 1e-6)


@pytest.mark.shared_out
@pytest.mark.parametrize(("has_second", "keeps_sum"), NORM_FORMS)
def test_each_form_of_the_norm_reads_only_after_its_wait(has_second, keeps_sum):
    launches, row = [], torch.empty(0, device="meta")
    with offline.standing_in(offline.HOPPER, launches.append):
        start = hopper.norm_launcher(1, 4096, BF16, 0.5, has_second, keeps_sum)
        start(row, row, row if has_second else None, row, row, row if keeps_sum else None)
    before, after = Path(launches[0].files["ptx"]).read_text().split("griddepcontrol.wait")
    assert "ld.global" not in before
    assert (after.count("ld.global.v4"), after.count("st.global.v4")) == (6 + 2 * has_second, 2 + 2 * keeps_sum)


def test_the_operators_say_what_they_return(device):
    x, residual, weight = _drawn(BF16, device, (3, 1024), (3, 1024), (40, 1024))
    torch.library.opcheck(add_norm, (residual, x, None, weight[0], 1e-5, False))
    torch.library.opcheck(dense_linear, (x, weight, None))


@pytest.mark.gpu
@needs_hopper
def test_the_warm_up_finds_them_right():
    device = torch.device("cuda", 0)
    found = [*trials.norm_trials(device, (2880, BF16)), *trials.dense_trials(device, _problem((128, 2880, 4096), BF16))]
    assert len(found) > 3
    assert all(trial.is_right() for trial in found)
