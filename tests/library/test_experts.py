"""`Experts`, against float64."""

import copy
import functools
import io
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch

import mxfp4mm
from mxfp4mm import Experts, Gate, reference
from mxfp4mm.kernels.moe import dispatch

from ..support.experts import check, dense_weights, random_routing
from ..support.modes import EXPERTS, MODES, interpreted

DATA = Path(__file__).parents[1] / "data"
SAVED = DATA / "experts_2x40x24_format1.safetensors"
everywhere = pytest.mark.parametrize("run", EXPERTS)


def _dense(run):
    return dense_weights(5, 96, getattr(run, "inner", 72))


@everywhere
@pytest.mark.parametrize("mode", MODES)
def test_every_mode(run, mode):
    check(run, _dense(run), random_routing(6, 5, 3, mode[1]), bits=mode[0])


@everywhere
@pytest.mark.parametrize("tokens", [0, 1, 40, 100, 500])
def test_any_number_of_tokens_with_silu_and_no_bias(run, tokens):
    check(run, (*_dense(run)[:2], None, None), random_routing(tokens, 5, 3), "silu")


@everywhere
@pytest.mark.parametrize("bits", [16, 8])
def test_experts_without_a_gate(run, bits):
    up, down, up_bias, down_bias = _dense(run)
    inner = down.shape[2]
    dense, routing = (up[:, :inner], down, up_bias[:, :inner], down_bias), random_routing(40, 5, 3)
    check(run, dense, routing, Gate("relu2"), bits, lambda rows: rows.relu() ** 2, gated=False)


@everywhere
def test_all_tokens_on_one_expert_twice(run):
    x, ids, weights = random_routing(40, 5, 3)
    check(run, _dense(run), (x, torch.tensor([4, 4, 1], dtype=torch.int32).expand_as(ids), weights.float()))


@everywhere
@pytest.mark.parametrize("outside", [-1, 5, 2**32 + 1])
def test_an_id_outside_the_experts_adds_nothing(run, outside):
    x, ids, weights = random_routing(6, 5, 3)
    ids[0], ids[1, 1], weights[1, 1] = outside, outside, torch.nan
    assert not check(run, _dense(run), (x, ids, weights))[0].any()


@everywhere
def test_tokens_of_nan_and_experts_of_nan_touch_no_others(run):
    x, ids, weights = random_routing(8, 4, 3)
    layer = Experts.from_dense(*_dense(run), gate="gpt_oss")
    clean = run(layer, x, ids, weights)
    x[1:] = torch.nan
    layer.gate_up_scales[4] = layer.down_scales[4] = 255
    output = run(layer, x, ids, weights)
    assert torch.equal(output[0], clean[0])
    assert output[1:].isnan().all()


@everywhere
def test_gpt_oss_clamps_both_values(run):
    up, down = torch.zeros(1, 4, 2), torch.eye(2)[None]
    layer = Experts.from_dense(up, down, torch.tensor([[10.0, 10, 1, -10]]), gate="gpt_oss")
    output = run(
        layer, torch.zeros((1, 2), dtype=torch.float16), torch.zeros((1, 1), dtype=torch.int64), torch.ones(1, 1)
    )
    assert output[0].tolist() == pytest.approx([55.9996, -5.0748], rel=2**-11)


@everywhere
def test_the_routing_weight_comes_before_the_narrowing(run):
    layer = Experts.from_dense(torch.full((1, 128, 64), 0.5), torch.full((1, 64, 64), 2.0))
    routing = torch.ones((1, 64), dtype=torch.float16), torch.zeros((1, 1), dtype=torch.int64), torch.tensor([[0.25]])
    assert run(layer, *routing).unique().tolist() == [32768]


@everywhere
@pytest.mark.parametrize("mode", [(16, torch.bfloat16), (16, torch.float16), (8, torch.bfloat16)], ids=str)
def test_scales_that_lie_far_apart_in_a_row(run, mode):
    """Each token meets one group alone, so that no larger one hides a wrong scale."""
    up, down, *_ = dense_weights(5, 512, 64)
    powers = 2.0 ** torch.tensor([0, 9, -9, 3, 0, 0, 0, 0, 12, 12, -7, 5, -9, -9, -9, -9]).repeat_interleave(32)
    x, ids, weights = random_routing(16, 5, 3, mode[1], 512)
    x = (x * torch.eye(16).repeat_interleave(32, 1) / powers).to(x.dtype)
    check(run, ((up * powers).bfloat16(), down, None, None), (x, ids, weights), "silu", mode[0])


@everywhere
@pytest.mark.parametrize("groups", [20, 22, 26])
def test_one_far_scale_in_any_chunk_of_a_k_that_ends_in_a_lone_or_a_half_one(run, groups):
    """Expert e has it in chunk e, and the last has none. Each token meets one group of one expert alone."""
    up, down, *_ = dense_weights(8, 32 * groups, 64)
    powers = (2.0 ** (-12 * (torch.arange(groups) == 4 * torch.arange(8)[:, None] + 1))).repeat_interleave(32, 1)
    ids = torch.arange(8).repeat_interleave(groups)[:, None]
    x, _, weights = random_routing(len(ids), 8, 1, hidden=32 * groups)
    x = (x * torch.eye(groups).repeat_interleave(32, 1).repeat(8, 1) / powers[ids[:, 0]]).bfloat16()
    check(run, ((up * powers[:, None]).bfloat16(), down, None, None), (x, ids, weights), "silu", 8)


@everywhere
@pytest.mark.parametrize("bits", [16, 8])
def test_scales_that_lie_far_apart_in_a_row_of_down(run, bits):
    """Row i of it has only group i % 18, so that no larger one hides a wrong scale."""
    up, down, *_ = dense_weights(2, 96, 576)
    powers = 2.0 ** torch.tensor([0, 9, -9, 3, 0, 0, 0, 0, 12, 12, -7, 5, -9, -9, -9, -9, 12, -3])
    down = down * (torch.eye(18) * powers).repeat(6, 1)[:96].repeat_interleave(32, 1).bfloat16()
    x, ids, weights = random_routing(3, 2, 1)
    output = check(run, (up, down, None, None), (x.sign(), ids, weights), "silu", bits)
    plain = check(
        run, (up, down / powers.repeat_interleave(32).bfloat16(), None, None), (x.sign(), ids, weights), "silu", bits
    )
    assert torch.allclose(output.float() / powers.repeat(6)[:96], plain.float(), 0.02, 1e-3 * plain.abs().max().item())


@everywhere
def test_a_rank_that_holds_a_quarter_of_the_experts(run):
    x, ids, weights = random_routing(24, 20, 4)
    check(run, _dense(run), (x, ids - 5, weights), total_experts=20)


@pytest.mark.parametrize(("tokens", "choices"), [(1, 40), (30, 4)], ids=["unsorted", "sorted"])
def test_rounding_reaches_far_more_choices_than_are_likely(tokens, choices):
    """Half of them name this rank's experts, and the others lie among those."""
    x, ids, weights = random_routing(tokens, 40, choices)
    check(interpreted, dense_weights(5, 96, 72), (x.sign(), ids % 10, weights), bits=8, total_experts=200)


def _in_pieces(layer, *routing):
    with (
        mock.patch.object(dispatch, "SCRATCH_BYTES", 1),
        mock.patch.object(dispatch, "plan_for", wraps=dispatch.plan_for) as spy,
    ):
        output = layer.to(routing[0].device)(*routing)
    assert [call.args[1].tokens for call in spy.call_args_list] == [16, 16, 8]
    return output


@everywhere
def test_a_long_batch_goes_in_pieces(run):
    check(
        lambda layer, *routing: run(functools.partial(_in_pieces, layer), *routing),
        _dense(run),
        random_routing(40, 5, 3),
    )


def test_a_bias_that_is_asked_for_but_not_given_is_zeros():
    dense, routing = dense_weights(5, 96, 72)[:2], random_routing(6, 5, 3)
    assert torch.equal(Experts.from_dense(*dense, bias=True)(*routing), Experts.from_dense(*dense)(*routing))


@pytest.mark.parametrize("gate", ["silu", Gate("gelu", up_limit=1)], ids=str)
def test_compiles_to_one_graph(device, gate):
    layer = Experts.from_dense(*dense_weights(5, 96, 72), gate=gate).to(device)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for turn, tokens in enumerate([6, 40]):
        x, ids, weights = (tensor.to(device) for tensor in random_routing(tokens, 5, 3))
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert torch.equal(compiled(x, ids, weights), layer(x[None], ids, weights)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [6, 400])
def test_replays_in_a_cuda_graph_with_new_routing(tokens):
    layer, graph = Experts.from_dense(*dense_weights(5, 96, 72)).cuda(), torch.cuda.CUDAGraph()
    x, ids, weights = (tensor.cuda() for tensor in random_routing(tokens, 5, 3))
    layer(x, ids, weights)
    with torch.cuda.graph(graph):
        output = layer(x, ids, weights)
    for _ in range(2):
        ids.copy_(ids // 2)
        graph.replay()
        assert torch.equal(output, layer(x, ids, weights))
    real = output[:4].clone()
    x[4:], weights[4:], ids[5:] = torch.nan, torch.nan, 2**31 - 1  # A server pads its batch with whatever was there.
    graph.replay()
    assert torch.equal(output[:4], real)


def test_holds_4_25_bits_a_weight():
    layer = copy.deepcopy(Experts.from_dense(*dense_weights(3, 256, 256)[:2])).half()
    assert 8 * sum(x.untyped_storage().nbytes() for x in layer.buffers()) == 4.25 * 3 * 3 * 256 * 256


def test_the_weights_come_back_row_major_and_dense(device):
    dense = [weight.to(device) for weight in dense_weights(5, 96, 64)[:2]]
    layer = Experts.from_dense(*dense)
    for weight, pair, values in zip(dense, layer.to_quantized(), layer.to_dense(torch.float32), strict=True):
        expected = reference.quantize(weight.flatten(0, 1))
        assert all(torch.equal(ours.flatten(0, 1), theirs) for ours, theirs in zip(pair, expected, strict=True))
        assert torch.equal(values.flatten(0, 1), reference.dequantize(*expected))


def test_the_state_of_a_larger_layer_that_pads_alike_is_refused():
    with pytest.raises(ValueError, match="the padding is not zero"):
        Experts(2, 64, 40).load_state_dict(Experts.from_dense(*dense_weights(2, 64, 64)[:2]).state_dict())


def test_a_state_of_format_1_loads_and_its_tensors_stay_the_same_bytes():
    dense, layer = dense_weights(2, 40, 24), Experts(2, 40, 24, True, dtype=torch.bfloat16, gate="gpt_oss")
    layer.load_state_dict(safetensors.torch.load_file(SAVED))
    check(lambda _, *routing: layer(*routing), dense, random_routing(6, 2, 2, hidden=40))
    state = Experts.from_dense(*dense).state_dict()
    assert safetensors.torch.save({key: state[key] for key in safetensors.torch.load_file(SAVED)}) == SAVED.read_bytes()


@pytest.mark.parametrize("other", [{}, {"gate": "gpt_oss", "limit": 5}, {"gate": "gpt_oss", "interleaved": False}])
def test_the_state_of_experts_with_another_gate_is_refused(other):
    state, layer = (
        Experts.from_dense(*dense_weights(4, 64, 64)[:2], gate="gpt_oss").state_dict(),
        Experts(4, 64, 64, **other),
    )
    with pytest.raises(ValueError, match=r"the state is of experts with Gate.*, but these have Gate"):
        layer.load_state_dict(state)
    assert not layer.down_codes.any()


@pytest.mark.parametrize("options", [{"alpha": 1.702}, {"limit": 7}, {"gate": mxfp4mm.Gate(), "limit": 10}])
def test_numbers_that_the_gate_would_ignore_are_refused(options):
    with pytest.raises(ValueError, match="alpha and limit are for gate='gpt_oss'"):
        Experts(4, 64, 64, **options)


@pytest.mark.parametrize(
    "load",
    [
        lambda: torch.load(DATA / "experts_2x40x24_release1.pt", weights_only=False),
        lambda: torch.export.load(DATA / "experts_2x40x24_release1.pt2").module(),
    ],
    ids=["pickle", "program"],
)
def test_what_the_first_release_saved_still_runs(load):
    check(lambda _, *routing: load()(*routing), dense_weights(2, 40, 24), random_routing(6, 2, 2, hidden=40))


def test_a_described_gate_survives_a_pickle_and_an_export():
    layer = Experts.from_dense(*dense_weights(5, 96, 72), gate=Gate("gelu", up_cap=2), interleaved=True)
    routing, pickled, exported = random_routing(6, 5, 3), io.BytesIO(), io.BytesIO()
    torch.save(layer, pickled)
    torch.export.save(torch.export.export(layer, routing), exported)
    for file, load in ((pickled, functools.partial(torch.load, weights_only=False)), (exported, torch.export.load)):
        file.seek(0)
        loaded = load(file)
        assert torch.equal((loaded if file is pickled else loaded.module())(*routing), layer(*routing))


def test_bad_arguments_are_named():
    dense, (x, ids, weights) = dense_weights(5, 96, 72), random_routing(6, 5, 3)
    layer = Experts.from_dense(*dense)
    for call, message in [
        (lambda: layer(x[:, :64], ids, weights), r"x must be \[\.\.\., 96\]"),
        (lambda: layer(x, weights, ids), "expert_ids must be torch.int64"),
        (lambda: layer(x, ids[:5], weights[:5]), r"must both be \[6, choices\]"),
        (lambda: layer(x, ids.to("meta"), weights), "are on meta"),
        (lambda: Experts(2, 64, 64, gate="gelu"), "gate must be"),
        (lambda: Experts(2, 64, 64, total_experts=1), "total_experts must be at least"),
        (lambda: Experts(2, 64, 64, interleaved="no"), "interleaved must be"),
        (lambda: Gate("swish"), "activation must be one of"),
        (lambda: Gate(up_limit=-1), "up_limit must be a finite number from 0"),
        (lambda: Gate(gate_cap=0), "caps must be above 0"),
        (lambda: Gate("gelu", alpha=2), "alpha is for"),
        (lambda: Experts.from_dense(dense[0].mT, dense[1]), "needs down"),
        (lambda: Experts.from_dense(*dense[:2], dense[3]), r"gate_up_bias must be \[5, 144\]"),
        (lambda: Experts.from_quantized(*[mxfp4mm.quantize(dense[0])] * 2), "need down's"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
