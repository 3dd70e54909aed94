"""The operator."""

import pytest
import torch

import mxfp4mm
from mxfp4mm import reference
from mxfp4mm.harness import cases

from .inputs import assert_right, replace_a, varied
from .paths import dispatching


def _weight(data):
    return mxfp4mm.Weight(data[3].view(torch.uint8), data[4].view(torch.uint8))


@pytest.mark.parametrize("leading", [(), (0,), (6,), (2, 3), (2, 0, 3), (1, 2, 1, 3)])
def test_any_leading_dimensions(device, leading):
    data = varied(torch.Size(leading).numel(), 64, 320, device=device)
    output = mxfp4mm.matmul(data[0].reshape(*leading, 320), data[3:])
    assert output.shape == (*leading, 64)
    assert_right(data, output.reshape(-1, 64))


def test_every_fp16_value_is_rounded_once(device):
    values = torch.arange(2**16, device=device).to(torch.int16).view(torch.float16)
    values = values[values.abs() < 2**15]
    a = values[: len(values) // 64 * 64].reshape(-1, 64)
    a = torch.cat([a, a.reshape(64, -1).T])  # Neighbours, then values far apart.
    output = mxfp4mm.matmul(a, mxfp4mm.pack(*mxfp4mm.quantize(torch.eye(64, device=device))))
    assert torch.equal(output, reference.dequantize(*reference.quantize(a)).half())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_opcheck(device, dtype):
    data = varied(6, 64, 320, device=device)
    results = torch.library.opcheck(
        torch.ops.mxfp4mm.matmul.default, (data[0].to(dtype).view(2, 3, 320), *_weight(data))
    )
    assert set(results.values()) == {"SUCCESS"}


def test_compiles_to_one_graph_with_dynamic_m(device):
    data = varied(40, 64, 320, device=device)
    weight = _weight(data)
    compiled = torch.compile(lambda a: -mxfp4mm.matmul(-a, weight), fullgraph=True, dynamic=True)
    for turn, m in enumerate([5, 17, 40]):
        a = data[0][:m].clone()
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert_right(replace_a(data, a), compiled(a))


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*cases.RANKED, cases.Case(64, 4096, 7168)], ids=str)  # The last splits K.
def test_replays_in_a_cuda_graph(case):
    data, graph = varied(*case.shape, device="cuda"), torch.cuda.CUDAGraph()
    with dispatching(), torch.cuda.graph(graph):
        output = mxfp4mm.matmul(data[0], _weight(data))
    for seed in (1, 2):
        for tensor, new in zip(data, varied(*case.shape, seed, "cuda"), strict=True):
            tensor.view(torch.uint8).copy_(new.view(torch.uint8))
        graph.replay()
        assert_right(data, output)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_pass_says_inference_only(compiled):
    data = varied(2, 64, 64)
    matmul = torch.compile(mxfp4mm.matmul, backend="aot_eager", fullgraph=True) if compiled else mxfp4mm.matmul
    output = matmul(data[0].clone().requires_grad_(), _weight(data))
    assert_right(data, output.detach())
    with pytest.raises(RuntimeError, match="inference only"):
        output.sum().backward()


def test_autocast_leaves_the_sum_alone(device):
    data = varied(4, 64, 320, device=device)
    expected = mxfp4mm.matmul(data[0], _weight(data))
    with torch.autocast(device, torch.float16):
        assert torch.equal(mxfp4mm.matmul(data[0], _weight(data)), expected)


def test_bad_arguments_are_named():
    data = varied(2, 64, 128)
    a, (codes, scales) = data[0], _weight(data)
    for arguments, message in [
        ((a.float(), (codes, scales)), "a must be torch.bfloat16 or torch.float16"),
        ((a[0, 0], (codes, scales)), "a must have at least 1 dimension"),
        ((a[:, :64], (codes, scales)), "a has K=64, but weight.codes"),
        ((a, codes), "weight must be a Weight"),
        ((a, (codes, scales[:64])), "weight.scales must be"),
        ((a, (codes.to("meta"), scales)), "weight.codes on meta"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mxfp4mm.matmul(*arguments)
