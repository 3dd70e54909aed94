"""`Experts`, against float64 and against transformers' own modules."""

import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch

import mxfp4mm
from mxfp4mm import Experts, reference
from mxfp4mm.harness import expected, offline
from mxfp4mm.kernels.moe import mixture

from ..support.modes import ANY_LAYER, MODES
from ..support.paths import dispatching

SAVED = Path(__file__).parents[1] / "data" / "experts_2x40x24_format1.safetensors"
everywhere = pytest.mark.parametrize("run", ANY_LAYER)


def _dense(experts, hidden, inner):
    """gate_up, down and their biases, from a formula, so that the saved file can be checked on any torch."""

    def matrices(n, k):
        expert, row, column = torch.meshgrid(*map(torch.arange, (experts, n, k)), indexing="ij")
        return (
            ((expert * 53 + row * 37 + column * 11 + row * column) % 29 - 14)
            / 32
            * 2.0 ** ((row + column // 32) % 3 - 2)
        )

    up, down = matrices(2 * inner, hidden), matrices(hidden, inner)
    return tuple(x.bfloat16() for x in (up, down, 4 * up[:, :, 1], 4 * down[:, :, 2]))


def _routing(tokens, experts, choices, dtype=torch.bfloat16, hidden=96):
    generator = torch.Generator().manual_seed(tokens)
    best = torch.rand((tokens, experts), generator=generator).topk(choices)
    return torch.randn((tokens, hidden), generator=generator).to(dtype), best.indices, best.values.softmax(1).to(dtype)


def _check(run, dense, routing, gate="gpt_oss", bits=16):
    def projection(weight, bias):
        padded = torch.nn.functional.pad(weight, (0, -weight.shape[2] % 32)).flatten(0, 1)
        return *(x.unflatten(0, weight.shape[:2]) for x in reference.quantize(padded)), bias

    output = run(Experts.from_dense(*dense, gate=gate, activation_bits=bits), *routing)
    up, down = projection(*dense[0::2]), projection(*dense[1::2])
    fault = expected.experts_fault(output, *routing, up, down, gate == "gpt_oss", bits)
    assert not fault, fault
    return output


@everywhere
@pytest.mark.parametrize("mode", MODES)
def test_every_mode(run, mode):
    _check(run, _dense(5, 96, 72), _routing(6, 5, 3, mode[1]), bits=mode[0])


@everywhere
@pytest.mark.parametrize("tokens", [0, 1, 40, 100, 500])
def test_any_number_of_tokens_with_silu_and_no_bias(run, tokens):
    _check(run, (*_dense(5, 96, 72)[:2], None, None), _routing(tokens, 5, 3), "silu")


@everywhere
def test_all_tokens_on_one_expert_twice(run):
    x, ids, weights = _routing(40, 5, 3)
    _check(run, _dense(5, 96, 72), (x, torch.tensor([4, 4, 1], dtype=torch.int32).expand_as(ids), weights.float()))


@everywhere
@pytest.mark.parametrize("outside", [-1, 5, 2**32 + 1])
def test_an_id_outside_the_experts_adds_nothing(run, outside):
    x, ids, weights = _routing(6, 5, 3)
    ids[0], ids[1, 1], weights[1, 1] = outside, outside, torch.nan
    assert not _check(run, _dense(5, 96, 72), (x, ids, weights))[0].any()


@everywhere
def test_tokens_of_nan_and_experts_of_nan_touch_no_others(run):
    x, ids, weights = _routing(8, 4, 3)
    layer = Experts.from_dense(*_dense(5, 96, 72), gate="gpt_oss")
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


def test_compiles_to_one_graph_and_refuses_a_backward_pass(device):
    layer = Experts.from_dense(*_dense(5, 96, 72)).to(device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for turn, tokens in enumerate([6, 40]):
        x, ids, weights = (tensor.to(device) for tensor in _routing(tokens, 5, 3))
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert torch.equal(compiled(x, ids, weights), layer(x[None], ids, weights)[0])
    with pytest.raises(RuntimeError, match="inference only"):
        layer(x, ids, weights.requires_grad_()).sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [6, 400])
def test_replays_in_a_cuda_graph_with_new_routing(tokens):
    layer, graph = Experts.from_dense(*_dense(5, 96, 72)).cuda(), torch.cuda.CUDAGraph()
    x, ids, weights = (tensor.cuda() for tensor in _routing(tokens, 5, 3))
    layer(x, ids, weights)
    with torch.cuda.graph(graph):
        output = layer(x, ids, weights)
    for _ in range(2):
        ids.copy_(ids // 2)
        graph.replay()
        assert torch.equal(output, layer(x, ids, weights))


@pytest.mark.parametrize(
    ("target", "tokens"),
    [(offline.GFX950, 1), (offline.GFX950, 1024), (offline.HOPPER, 1), (offline.HOPPER, 128), (offline.HOPPER, 1024)],
    ids=lambda value: str(getattr(value, "arch", value)),
)
def test_gpt_oss_compiles_for(target, tokens):
    layer, launches = Experts(32, 2880, 2880, True, "meta", torch.bfloat16), []
    up = mixture.Projection(layer.gate_up_codes, layer.gate_up_scales, layer.gate_up_bias, 5760)
    down = mixture.Projection(layer.down_codes, layer.down_scales, layer.down_bias, 2880)
    routing = (tensor.to("meta") for tensor in _routing(tokens, 32, 4, hidden=2880))
    with dispatching(), offline.standing_in(target, launches.append):
        mixture.run(*routing, up, down, mixture.Gate(True, 1.702, 7.0), 16)
    slab_launches = 2 if (tokens, target.arch) == (128, 90) else 0
    assert [launch.metadata.target for launch in launches] == [target] * (5 + slab_launches)


def test_holds_4_25_bits_a_weight():
    layer = copy.deepcopy(Experts.from_dense(*_dense(3, 256, 256)[:2])).half()
    assert 8 * sum(x.untyped_storage().nbytes() for x in layer.state_dict().values()) == 4.25 * 3 * 3 * 256 * 256


def test_the_saved_file_loads_and_saves_as_the_same_bytes():
    dense, layer = _dense(2, 40, 24), Experts(2, 40, 24, True, dtype=torch.bfloat16, gate="gpt_oss")
    layer.load_state_dict(safetensors.torch.load_file(SAVED))
    _check(lambda _, *routing: layer(*routing), dense, _routing(6, 2, 2, hidden=40))
    assert safetensors.torch.save(Experts.from_dense(*dense).state_dict()) == SAVED.read_bytes()


def test_bad_arguments_are_named():
    dense, (x, ids, weights) = _dense(5, 96, 72), _routing(6, 5, 3)
    layer = Experts.from_dense(*dense)
    for call, message in [
        (lambda: layer(x[:, :64], ids, weights), r"x must be \[\.\.\., 96\]"),
        (lambda: layer(x, weights, ids), "expert_ids must be torch.int64"),
        (lambda: layer(x, ids[:5], weights[:5]), r"must both be \[6, choices\]"),
        (lambda: layer(x, ids.to("meta"), weights), "are on meta"),
        (lambda: Experts(2, 64, 64, gate="gelu"), "gate must be"),
        (lambda: Experts.from_dense(dense[0].mT, dense[1]), "needs down"),
        (lambda: Experts.from_dense(*dense[:2], dense[3]), r"gate_up_bias must be \[5, 144\]"),
        (lambda: Experts.from_quantized(*[mxfp4mm.quantize(dense[0])] * 2), "need down's"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
