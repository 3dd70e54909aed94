"""Layers of experts at sizes that only a real GPU can run."""

import random

import pytest
import torch

from mxfp4mm import Experts, Gate
from mxfp4mm.bench import expected
from mxfp4mm.experts import pack_experts
from mxfp4mm.kernels import hopper
from mxfp4mm.kernels.moe import dispatch
from mxfp4mm.kernels.moe.problem import Batch, Mixture, Weights
from mxfp4mm.kernels.moe.scratch import Scratch, workspace_bytes

from ..support.experts import NAMED_GATES
from ..support.late import written_late
from ..support.paths import needs_hopper, room_on_the_gpu

pytestmark = pytest.mark.gpu


def _projections(experts, hidden, inner):
    torch.manual_seed(0)
    draw = {"dtype": torch.uint8, "device": "cuda"}
    return [
        (torch.randint(256, (experts, n, k // 2), **draw), torch.randint(119, 122, (experts, n, k // 32), **draw), None)
        for n, k in ((2 * inner, hidden), (hidden, inner))
    ]


def _routing(tokens, experts, choices, hidden):
    """A tenth of the experts get about half of the choices."""
    odds = torch.ones((tokens, experts), device="cuda")
    odds[:, : experts // 10] = 10
    x, weights = (torch.randn((tokens, width), device="cuda").bfloat16() for width in (hidden, choices))
    return x, odds.multinomial(choices), weights.softmax(1)


def _checked(up, down, routing, gate="silu", bits=16, rows=slice(None), **options):
    layer = Experts.from_quantized(up[:2], down[:2], gate=gate, activation_bits=bits, **options)
    if bits == 8:  # The 8-bit tensor cores add these exactly, so that the gated values round as the reference's do.
        routing = routing[0].sign(), *routing[1:]
    output = layer(*routing)
    fault = expected.experts_fault(output[rows], *(x[rows] for x in routing), up, down, NAMED_GATES[gate], bits)
    assert not fault, fault
    assert all(torch.equal(layer(*routing), output) for _ in range(3))
    return layer


@pytest.mark.parametrize("seed", range(16))
def test_random_layers_give_the_right_bits_on_every_call(seed):
    draw = random.Random(seed)
    experts, hidden, inner = (
        draw.randint(2, 2 ** draw.randint(2, 8)),
        32 * draw.randint(8, 60),
        32 * draw.randint(8, 40),
    )
    up, down = _projections(experts, hidden, inner)
    choices, gate = draw.randint(1, min(experts, 8)), draw.choice(list(NAMED_GATES))
    for share in (0.1, 2, 20, 50, 300):
        routing = _routing(max(int(share * experts / choices), 1), experts, choices, hidden)
        _checked(up, down, routing, gate, 8 if seed % 2 else 16)


@pytest.mark.parametrize(
    ("experts", "inner", "tokens"),
    [
        (32, 512, 1),
        (32, 512, 8),
        (16, 2880, 16),
        (256, 512, 384),
        (32, 512, 128),
        (32, 512, 1024),
        (16, 2880, 128),
        (8, 8320, 256),
    ],
)
@pytest.mark.parametrize("bits", [16, 8, 4])
def test_the_down_multiply_never_reads_the_gated_rows_of_the_call_before(experts, inner, tokens, bits):
    """In a graph the launches overlap most, and every call's scratch and routing are the same memory."""
    (up, down), routings = _projections(experts, 4096, inner), [_routing(tokens, experts, 2, 4096) for _ in range(4)]
    layer = _checked(up, down, routings[0], bits=bits, rows=slice(8))
    alone, buffers = [layer(*routing) for routing in routings], [tensor.clone() for tensor in routings[0]]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        together = [layer(*map(torch.Tensor.copy_, buffers, routing)) for routing in routings]
    for _ in range(200):
        graph.replay()
        assert all(map(torch.equal, together, alone))


@needs_hopper
@pytest.mark.parametrize("late", ["x", "ids", "weights", "down"])
@pytest.mark.parametrize("tokens", [1, 24, 600])
@pytest.mark.parametrize("bits", [16, 8])
def test_an_input_that_the_launch_before_is_still_writing(tokens, late, bits):
    x, ids, weights = _routing(tokens, 32, 2, 256)
    layer = Experts.from_quantized(*(projection[:2] for projection in _projections(32, 256, 256)), activation_bits=bits)
    ids[0, 0] = -1  # A zero in its place would name an expert.
    alone = layer(x, ids, weights)
    for _ in written_late({"x": x, "ids": ids, "weights": weights, "down": layer.down_codes}[late]):
        assert torch.equal(layer(x, ids, weights), alone)


@needs_hopper
@pytest.mark.parametrize(("choices", "hidden"), [(4, 2880), (9, 1088), (16, 1024)])
def test_results_that_leave_l2_unwritten_take_nothing_else_with_them(choices, hidden):
    """The bytes after them are still only in L2, and so are the results that other programs have yet to add."""
    tokens, projections = 4_000_000 // (choices * hidden), _projections(32, hidden, 128)
    batch = Batch(*_routing(tokens, 32, choices, hidden))
    mixture = Mixture(tokens, choices, 32, 32, hidden, 128, Gate(), False, weight_type=torch.bfloat16)
    up, down = (Weights(*pack_experts(*projection[:2]), None) for projection in projections)
    run, (first, out) = dispatch.plan_for(batch.x.device, mixture), batch.x.new_empty((2, tokens, hidden))
    workspace = batch.x.new_zeros(workspace_bytes(mixture), dtype=torch.uint8)
    run(batch, up, down, first, scratch := Scratch(out.device, workspace))
    assert not expected.experts_fault(first, *batch[:3], *projections, expected.silu_gate, 16)
    for mark in range(1, 20):
        after = workspace[scratch.used :][:4096].fill_(mark)
        run(batch, up, down, out, Scratch(out.device, workspace))
        assert (after == mark).all()
        assert torch.equal(out, first)


@needs_hopper
@pytest.mark.parametrize(("inner", "bits"), [(2112, 16), (2880, 16), (2112, 8), (8192, 8)])
@pytest.mark.parametrize("tokens", [24, 250])
def test_a_split_down_multiply_fits_the_workspace(tokens, inner, bits):
    projections, (x, ids, weights) = _projections(8, 1024, inner), _routing(tokens, 8, 4, 1024)
    mixture = Mixture(tokens, 4, 8, 8, 1024, inner, Gate(), False, bits, weight_type=torch.bfloat16)
    assert hopper.choose_experts(mixture).down.splits == 2
    up, down = (Weights(*pack_experts(*projection[:2]), None) for projection in projections)
    batch, out = Batch(x.sign(), ids, weights), torch.empty_like(x)
    workspace = x.new_full((workspace_bytes(mixture),), 255, dtype=torch.uint8)
    dispatch.plan_for(x.device, mixture)(batch, up, down, out, Scratch(x.device, workspace))
    assert not expected.experts_fault(out, *batch[:3], *projections, expected.silu_gate, bits)


@pytest.mark.parametrize("experts", [257, 1025, 2048])
@pytest.mark.parametrize("tokens", [256, 257, 8193])
def test_the_sort_with_one_program_with_several_and_with_several_turns_each(experts, tokens):
    _checked(*_projections(experts, 64, 64), _routing(tokens, experts, 4, 64))


@pytest.mark.parametrize("tokens", [1, 64, 4096])
def test_a_rank_that_holds_96_of_384_experts(tokens):
    x, ids, weights = _routing(tokens, 384, 6, 1024)
    _checked(*_projections(96, 1024, 512), (x, ids - 24, weights), total_experts=384)


@needs_hopper
@pytest.mark.parametrize(("tokens", "choices", "inner"), [(1, 16, 1088), (2, 9, 448), (4, 7, 832)])
def test_a_down_multiply_that_adds_shares_its_warps_among_any_number_of_local_choices(tokens, choices, inner):
    assert hopper.choose_experts(Mixture(tokens, choices, 16, 256, 4096, inner, Gate(), False)).down.combines
    projections, (x, ids, weights) = _projections(16, 4096, inner), _routing(tokens, 16, choices, 4096)
    for count in range(choices + 1):
        is_here = torch.rand(ids.shape, device="cuda").argsort(1) < count
        _checked(*projections, (x, ids.where(is_here, ids + 16), weights), total_experts=256)


@pytest.mark.parametrize(("total", "tokens"), [(384, 64), (3072, 64), (3072, 1024)])
@pytest.mark.parametrize("bits", [16, 8])
def test_far_more_experts_are_chosen_than_is_likely(total, tokens, bits):
    """Every choice falls on this rank, and on the next expert in turn."""
    x, ids, weights = _routing(tokens, 384, 6, 4096)
    in_turn = torch.arange(ids.numel(), device="cuda").view_as(ids) % 384
    _checked(*_projections(384, 4096, 128), (x, in_turn, weights), bits=bits, total_experts=total)


@pytest.mark.parametrize(("total", "tokens"), [(512, 40), (64, 200), (64, 2000), (64, 3000)])
def test_far_more_rows_are_rounded_than_is_likely(total, tokens):
    """Every choice falls on this rank's four experts, so the programs that round take several tiles each."""
    _checked(*_projections(4, 1024, 2048), _routing(tokens, 4, 4, 1024), bits=8, total_experts=total)


@pytest.mark.parametrize("tokens", [1, 24, 1000])
def test_gpt_oss_over_eight_ranks(tokens):
    """2880 is 90 groups, so seven ranks get twelve and the last gets six."""
    (up, down), routing, total = _projections(8, 2880, 2880), _routing(tokens, 8, 4, 2880), 0
    for first in range(0, 2880, 384):
        rows = [x[:, 2 * first : 2 * first + 768] for x in up[:2]]
        columns = [x[..., first // size : (first + 384) // size] for x, size in zip(down, (2, 32), strict=False)]
        total += Experts.from_quantized(rows, columns, gate="gpt_oss")(*routing).float()
    assert not expected.experts_fault(total, *routing, up, down, expected.gpt_oss_gate, 16)


def test_more_than_two_to_the_31_results_in_bounded_scratch():
    with room_on_the_gpu():
        routing = _routing(131072, 16, 8, 2048)
        layer = _checked(*_projections(16, 2048, 256), routing, rows=slice(1, None, 257))
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        layer(*routing)
        assert torch.cuda.max_memory_allocated() - before <= routing[0].nbytes + 2**31


@pytest.mark.parametrize("bits", [16, 8])
def test_scratch_is_little_more_than_two_rows_for_each_choice(bits):
    routing = _routing(4096, 64, 8, 1024)
    layer = _checked(*_projections(64, 1024, 512), routing, bits=bits, rows=slice(64))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    layer(*routing)
    assert torch.cuda.max_memory_allocated() - before - routing[0].nbytes <= 1.05 * 4096 * 8 * 2 * (1024 + 512)
