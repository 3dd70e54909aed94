"""The operator."""

import random

import pytest
import torch

import mxfp4mm
from mxfp4mm import reference
from mxfp4mm.bench import cases, expected
from mxfp4mm.kernels.common.problem import Problem
from mxfp4mm.kernels.portable.linear import General

from ..support.inputs import PAST_TWO_TO_THE_31, assert_right, ending_in, varied
from ..support.modes import MODES, interpreted
from ..support.paths import dispatching, room_on_the_gpu


def _weight(data):
    return mxfp4mm.Weight(data[3].view(torch.uint8), data[4].view(torch.uint8))


@pytest.mark.parametrize("leading", [(), (0,), (6,), (2, 3), (2, 0, 3), (1, 2, 1, 3)])
def test_any_leading_dimensions(device, leading):
    data = varied(torch.Size(leading).numel(), 64, 320, device=device)
    output = mxfp4mm.matmul(data[0].reshape(*leading, 320), mxfp4mm.Weight(*data[3:]), activation_bits=4)
    assert output.shape == (*leading, 64)
    assert_right(data, output.reshape(-1, 64))


def test_every_fp16_value_is_rounded_once(device):
    values = torch.arange(2**16, device=device).to(torch.int16).view(torch.float16)
    values = values[values.abs() < 2**15]
    a = values[: len(values) // 64 * 64].reshape(-1, 64)
    a = torch.cat([a, a.reshape(64, -1).T])  # Neighbours, then values far apart.
    output = mxfp4mm.matmul(a, mxfp4mm.pack(*mxfp4mm.quantize(torch.eye(64, device=device))), activation_bits=4)
    assert torch.equal(output, reference.dequantize(*reference.quantize(a)).half())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_opcheck(device, dtype):
    data = varied(6, 64, 320, device=device)
    results = torch.library.opcheck(
        torch.ops.mxfp4mm.matmul.default, (data[0].to(dtype).view(2, 3, 320), *_weight(data))
    )
    assert set(results.values()) == {"SUCCESS"}


def _assert_right_in(bits, output, a, data, bias):
    scales = mxfp4mm.unshuffle_scales(data[4], *data[1].shape)
    fault = expected.fault(output, a, data[2].view(torch.uint8), scales, bias, bits, *expected.leeway_on_this_gpu(bits))
    assert not fault, fault


@pytest.mark.parametrize("mode", MODES)
def test_compiles_to_one_graph_with_dynamic_m(device, mode):
    data, (bits, dtype) = varied(40, 64, 320, device=device), mode
    weight, bias = _weight(data), data[1][:, 0].to(dtype)
    torch.compiler.reset()
    multiply = lambda a: mxfp4mm.matmul(-a, weight, bias, activation_bits=bits)  # noqa: E731
    compiled = torch.compile(multiply, fullgraph=True, dynamic=True)
    for turn, m in enumerate([5, 17, 40]):
        a = data[0][:m].to(dtype, copy=True)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            _assert_right_in(bits, compiled(a), -a, data, bias)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "mode"),
    [
        *((case.shape, (4, torch.bfloat16)) for case in cases.RANKED),
        *(
            (shape, *mode.values) for mode in MODES for shape in [(3, 1024, 1024), (64, 4096, 7168)]
        ),  # The last splits K.
        ((1000, 4096, 512), (16, torch.float16)),  # Its launch holds a descriptor of A.
    ],
    ids=str,
)
def test_replays_in_a_cuda_graph(shape, mode):
    data, graph, (bits, dtype) = varied(*shape, device="cuda"), torch.cuda.CUDAGraph(), mode
    with dispatching(), torch.cuda.graph(graph):
        a, bias = data[0].to(dtype), data[1][:, 0].to(dtype)
        output = mxfp4mm.matmul(a, _weight(data), bias, activation_bits=bits)
    for seed in (1, 2):
        for tensor, new in zip(data, varied(*shape, seed, "cuda"), strict=True):
            tensor.view(torch.uint8).copy_(new.view(torch.uint8))
        graph.replay()
        _assert_right_in(bits, output, a, data, bias)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(4))
def test_random_shapes(seed, mode):
    draw, (bits, dtype) = random.Random(f"{seed} {mode}"), mode
    data = varied(draw.randint(1, 4**seed * 8), 64 * draw.randint(1, 200), 64 * draw.randint(1, 120), seed, "cuda")
    a, bias = data[0].to(dtype), data[1][:, 0].float()
    _assert_right_in(bits, mxfp4mm.matmul(a, _weight(data), bias, activation_bits=bits), a, data, bias)


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("m", [3, 24])
@pytest.mark.parametrize("width", [16, 32, 48, 8224])
def test_padding_that_fills_whole_tiles(width, m, bits):
    a, b = varied(m, 8256, 128, device="cuda")[:2]
    weight = mxfp4mm.quantize(b[:width])
    output = mxfp4mm.Linear.from_quantized(*weight, activation_bits=bits)(a)
    assert not expected.fault(output, a, *weight, None, bits)


def _in_narrow_tiles(a, codes, scales):
    return General(16, 32, 128, 4, 1).plan(Problem(len(a), 64, 128, 32, activation_bits=16)).run(a, codes, scales)


def test_a_tile_that_holds_only_padding_stores_nothing():
    data = varied(3, 64, 128)
    output = interpreted(_in_narrow_tiles, data[0], *_weight(data))
    assert not expected.fault(output, data[0], *reference.quantize(data[1][:32]), None, 16)


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("m", [8, 64, 2048])
def test_a_chain_of_overlapping_layers_gives_the_bits_of_separate_calls(bits, m):
    weight = mxfp4mm.pack(*mxfp4mm.quantize(varied(1, 2048, 2048, device="cuda")[1] / 16))

    def chain(between):
        x = varied(m, 64, 2048, device="cuda")[0]
        torch.cuda._sleep(20_000_000)  # The queue fills before it starts.
        for _ in range(30):
            x = mxfp4mm.matmul(x, weight, activation_bits=bits)
            between()
        return x

    separate = chain(torch.cuda.synchronize)
    assert separate.isfinite().all()
    assert torch.equal(chain(lambda: None), separate)


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("mode", [(4, torch.float16), (8, torch.bfloat16), (16, torch.float16)], ids=str)
@pytest.mark.parametrize("shape", PAST_TWO_TO_THE_31)
def test_offsets_past_two_to_the_31(shape, mode, portable):
    (m, n, k), (bits, dtype) = shape, mode
    with room_on_the_gpu(), dispatching(**{"architecture_of": lambda _: "other"} if portable else {}):
        corner = varied(3, 64, k, device="cuda")
        a, *weight = ending_in(corner, m, n, torch.zeros)
        a, bias = a.view(dtype), torch.arange(n, device="cuda").float() % 64
        a[-3:] = corner[0]
        output = mxfp4mm.matmul(a, mxfp4mm.Weight(*weight), bias, activation_bits=bits)
        _assert_right_in(bits, output[-3:, -64:], a[-3:], corner, bias[-64:])
        assert (output[:3, :64] == bias[:64]).all()
        del a, weight, output


@pytest.mark.gpu
@pytest.mark.parametrize("k", [512, 4096, 16384])
def test_terms_of_one_sign_stay_within_the_bound_for_the_fp8_sum(k):
    a, b = (matrix.abs() for matrix in reference.generate_input(256, 128, k, 0)[:2])
    quantized = mxfp4mm.quantize(b)
    exact = expected.rounded(a, 8) @ mxfp4mm.dequantize(*quantized).double().T
    loss = (mxfp4mm.matmul(a, mxfp4mm.pack(*quantized), activation_bits=8) / exact - 1).abs().max()
    assert loss <= 2**-8 + k * 2**-16


def test_a_bare_pair_is_refused():
    a, (codes, scales) = torch.ones((1, 256), dtype=torch.bfloat16), mxfp4mm.quantize(torch.ones(256, 256))
    for pair in ((codes, scales), [codes, scales], tuple(mxfp4mm.pack(codes, scales))):
        with pytest.raises(TypeError, match=r"pack\(codes, scales\).* Weight\(codes, scales\)"):
            mxfp4mm.matmul(a, pair)


def test_no_activation_is_rounded_unless_that_is_asked_for(device):
    a, b = varied(16, 64, 320, device=device)[:2]
    quantized = mxfp4mm.quantize(b)
    exact = a.double() @ mxfp4mm.dequantize(*quantized).double().T
    for output in (mxfp4mm.matmul(a, mxfp4mm.pack(*quantized)), mxfp4mm.Linear.from_quantized(*quantized)(a)):
        assert (output - exact).norm() <= 0.003 * exact.norm()


def test_autocast_leaves_the_sum_alone(device):
    data = varied(4, 64, 320, device=device)
    plain = mxfp4mm.matmul(data[0], _weight(data))
    with torch.autocast(device, torch.float16):
        assert torch.equal(mxfp4mm.matmul(data[0], _weight(data)), plain)


def test_bad_arguments_are_named():
    data = varied(2, 64, 128)
    a, weight = data[0], _weight(data)
    for arguments, message in [
        ((a.float(), weight), "a must be torch.bfloat16 or torch.float16"),
        ((a[0, 0], weight), "a must have at least 1 dimension"),
        ((a[:, :64], weight), "a has K=64, but weight.codes"),
        ((a, weight, torch.ones(63)), r"bias must be \[64\]"),
        ((a, weight, torch.ones(64, dtype=torch.int32)), "bias must be torch.bfloat16"),
        ((a, weight, torch.ones(64, device="meta")), "bias on meta"),
        ((a, weight.codes), "weight must be a Weight"),
        ((a, weight._replace(scales=weight.scales[:64])), "weight.scales must be"),
        ((a, weight._replace(codes=weight.codes.to("meta"))), "weight.codes on meta"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mxfp4mm.matmul(*arguments)
