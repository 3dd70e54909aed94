"""NVFP4's products on every path, against float64."""

import functools

import pytest
import torch

from mxfp4mm import Experts, Gate, Linear

from ..support import nvfp4
from ..support.experts import random_routing
from ..support.modes import DENSE, EXPERTS

every_kernel = pytest.mark.parametrize("run", [run for run in DENSE if run.id != "gfx950"])
every_experts_kernel = pytest.mark.parametrize("run", EXPERTS)
both_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
N, K = 75, 336  # Neither fills a tile, and K ends in half a group.


def _check(run, a, codes, scales, tensor_scale, bias):
    output = run(Linear.from_quantized(codes, scales, bias, tensor_scale=tensor_scale), a)
    weights, added = nvfp4.values(codes, scales, tensor_scale), 0 if bias is None else bias.double()
    exact, finfo = a.double() @ weights.T + added, torch.finfo(a.dtype)
    allowed = finfo.eps / 2 * (exact.abs() + finfo.smallest_normal) + 2**-20 * (
        a.double().abs() @ weights.abs().T + abs(added)
    )
    assert output.dtype == a.dtype
    assert torch.equal(output.isnan(), exact.isnan())
    assert ((output - exact).abs() <= allowed)[~exact.isnan()].all()
    return output


def _inputs(m, dtype, n=N, k=K):
    generator = torch.Generator().manual_seed(m)
    a, bias = (torch.randn(shape, generator=generator).to(dtype) for shape in ((m, k), (n,)))
    return a, *nvfp4.drawn(n, k, seed=m), bias


@every_kernel
@both_types
@pytest.mark.parametrize("m", [0, 1, 67])
def test_any_m_with_a_scale_for_each_row(run, dtype, m):
    _check(run, *_inputs(m, dtype))


@every_kernel
def test_a_long_k_without_a_bias(run):
    _check(run, *_inputs(3, torch.bfloat16, 192, 4224)[:4], None)


@every_kernel
@both_types
def test_every_scale_is_exact_in_either_half_and_nan_spoils_its_own_column(run, dtype):
    """A picks single weights. Zero and the subnormals are among the scales."""
    _, codes, scales, _, bias = _inputs(1, dtype)
    scales = (torch.arange(scales.numel()) % 127).byte().view(scales.shape)
    scales[40, 7], scales[41, 20] = 0x7F, 0xFF
    a = torch.eye(K, dtype=dtype)[::5]
    output = _check(run, a, codes, scales, torch.tensor(1.0), 0 * bias)
    assert torch.equal(output[:, :40].double(), nvfp4.values(codes, scales, torch.tensor(1.0))[:40, ::5].T)
    assert output.isnan().any(0).nonzero().flatten().tolist() == [40, 41]


@every_kernel
def test_sums_beyond_fp16_come_back_through_the_tensor_scale(run):
    a, codes, scales, _, bias = _inputs(1, torch.float16)
    largest = torch.full_like(a, 60000), torch.full_like(codes, 0x77), torch.full(scales.shape, 448.0).to(scales.dtype)
    assert _check(run, *largest, torch.tensor(1e-6), bias).isfinite().all()


def _check_experts(run, routing, gate, formula, hidden=112, inner=80, biased=True, **options):
    x, ids, weights = routing
    width = inner * (2 if options.get("gated", True) else 1)
    up, down = nvfp4.drawn(5, width, hidden, seed=1), nvfp4.drawn(5, hidden, inner, seed=2)
    biases = [(torch.arange(5 * n).view(5, n) % 7 / 8).to(x.dtype) if biased else None for n in (width, hidden)]
    output = run(Experts.from_quantized(up, down, *biases, gate=gate, **options), *routing)

    def project(rows, weight, bias, expert):
        return rows.double() @ nvfp4.values(*weight)[expert].T + (bias[expert] if biased else 0)

    exact = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(5):
        token, place = torch.where(ids == expert)
        activated = formula(project(x[token], up, biases[0], expert)).to(x.dtype)
        exact.index_add_(0, token, weights[token, place, None] * project(activated, down, biases[1], expert))
    assert ((output - exact).norm(dim=1) <= 0.005 * exact.norm(dim=1)).all()


def _swiglu(rows, interleaved=False):
    gate, up = (rows[:, 0::2], rows[:, 1::2]) if interleaved else rows.chunk(2, 1)
    return torch.nn.functional.silu(gate) * up


@every_experts_kernel
@pytest.mark.parametrize(("tokens", "inner"), [(1, 336), (100, 336), (9, 352)])  # The last allows narrow tiles.
def test_experts_whose_gate_and_up_have_their_own_scales(run, tokens, inner):
    x, ids, weights = random_routing(tokens, 5, 3, hidden=336)
    ids[1:, 1] = -1
    _check_experts(run, (x, ids, weights), "silu", _swiglu, hidden=336, inner=inner, biased=False)


@every_experts_kernel
def test_interleaved_experts_with_biases_in_fp16(run):
    routing = random_routing(40, 5, 3, torch.float16, 112)
    _check_experts(run, routing, "silu", functools.partial(_swiglu, interleaved=True), interleaved=True)


@every_experts_kernel
def test_experts_without_a_gate(run):
    routing = random_routing(100, 5, 3, hidden=112)
    _check_experts(run, routing, Gate("relu2"), lambda rows: rows.relu() ** 2, inner=208, biased=False, gated=False)
