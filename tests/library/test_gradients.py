"""Backward passes, against float64 autograd on the weights' values."""

import functools
from unittest import mock

import pytest
import torch
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

import mxfp4mm
from mxfp4mm import Experts, Linear, reference
from mxfp4mm.bench import expected
from mxfp4mm.kernels.moe import backward
from mxfp4mm.kernels.portable.unpack import unpack

from ..support.experts import NAMED_GATES, dense_weights, random_routing
from ..support.modes import ANY_LAYER, MODES
from .test_gates import FORMULAS


def _values(weight):
    padded = pad(weight, (0, -weight.shape[-1] % 32)).flatten(0, -2)
    return reference.dequantize(*reference.quantize(padded))[:, : weight.shape[-1]].double().view(weight.shape)


def _rounded(x, bits, dtype):
    """Its gradient is 1."""
    rounded = expected.rounded(pad(x.detach().to(dtype), (0, -x.shape[1] % 32)), bits)[:, : x.shape[1]]
    return x + (rounded - x.detach())


def _sums(x, weight, bias, device):
    """A GPU's backward pass has them in bf16, and a sum that rounds across a clamp has another slope."""
    sums = x @ weight.T + bias
    if device == "cpu":
        return sums
    return sums + (((x.bfloat16().double() @ weight.T).bfloat16() + bias.bfloat16()).double() - sums).detach()


def _gradients(function, *leaves):
    output = function(*leaves)
    pull = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(output)
    return [gradient.cpu().double() for gradient in torch.autograd.grad(output, leaves, pull)]


def _assert_near(ours, exact, share):
    for place, (got, wanted) in enumerate(zip(ours, exact, strict=True)):
        assert (got - wanted).norm() <= share * wanted.norm(), place


def _leaves(*tensors, **to):
    return [tensor.detach().to(**to).requires_grad_() for tensor in tensors]


@pytest.mark.parametrize("run", ANY_LAYER[:3])
def test_unpacking_gives_the_exact_values(run):
    generator = torch.Generator().manual_seed(0)
    codes, scales = (torch.randint(top, (128, n), generator=generator).byte() for top, n in ((256, 160), (253, 10)))
    assert torch.equal(run(unpack, *mxfp4mm.pack(codes, scales)).float(), reference.dequantize(codes, scales))


@pytest.mark.parametrize("mode", MODES)
def test_a_linear_layer(device, mode):
    weight, _, bias, _ = (tensor[0] for tensor in dense_weights(1, 70, 20))
    x = random_routing(6, 1, 1, mode[1], 70)[0].view(2, 3, 70)
    layer = Linear._from_dense(weight, bias, mode[0]).to(device).requires_grad_()
    exact = _gradients(lambda x, bias: x @ _values(weight).T + bias, *_leaves(x, bias, dtype=torch.float64))
    _assert_near(_gradients(lambda x, _: layer(x), *_leaves(x, device=device), layer.bias), exact, 0.004)


def test_matmul(device):
    weight, x = dense_weights(1, 128, 32)[0][0], random_routing(6, 1, 1, hidden=128)[0]
    packed = mxfp4mm.pack(*mxfp4mm.quantize(weight.to(device)))
    exact = _gradients(lambda x: x @ _values(weight).T, *_leaves(x, dtype=torch.float64))
    _assert_near(_gradients(lambda x: mxfp4mm.matmul(x, packed), *_leaves(x, device=device)), exact, 0.004)


def _check_experts(device, formula, dtype=torch.float16, bits=16, wrap=lambda layer: layer, **options):
    up, down, *biases = dense_weights(5, 96, 72)
    x, ids, weights = random_routing(12, 5, 3, dtype)
    ids[0, 0], ids[1, 1], ids[ids == 2] = -1, 5, 3  # outside the experts, and one that is idle
    x = x.sign() if bits == 8 else x  # which the 8-bit tensor cores add exactly

    def exactly(x, weights, up_bias, down_bias):
        out = torch.zeros_like(x)
        for expert in range(5):
            token, place = torch.where(ids == expert)
            gated = formula(_sums(_rounded(x, bits, dtype)[token], _values(up[expert]), up_bias[expert], device))
            rows = _rounded(gated, bits, dtype) @ _values(down[expert]).T + down_bias[expert] if len(token) else x[:0]
            out = out.index_add(0, token, weights[token, place, None] * rows)
        return out

    layer = Experts.from_dense(up, down, *biases, activation_bits=bits, **options).to(device).requires_grad_()
    ours = _gradients(
        lambda x, weights, *_: wrap(layer)(x, ids.to(device), weights),
        *_leaves(x, weights, device=device),
        *layer.parameters(),
    )
    exact = _gradients(exactly, *_leaves(x, weights, *biases, dtype=torch.float64))
    _assert_near(ours, exact, 0.03 if bits == 16 else 0.06)
    assert ours[1][0, 0] == ours[1][1, 1] == 0


@pytest.mark.parametrize("gate", FORMULAS, ids=str)
def test_experts_with_every_gate(device, gate):
    _check_experts(device, lambda rows: FORMULAS[gate](*rows.chunk(2, 1)), gate=gate)


@pytest.mark.parametrize("mode", MODES)
def test_experts_in_every_mode_and_a_few_at_a_time(device, mode):
    with mock.patch.object(backward, "UNPACKED_VALUES", 100_000):
        _check_experts(device, NAMED_GATES["gpt_oss"], mode[1], mode[0], gate="gpt_oss")


def _autocast(layer):
    def run(x, *others):
        with torch.autocast(x.device.type, torch.bfloat16):
            return layer(x.float(), *others)

    return run


WRAPPERS = {
    "checkpoint": lambda layer: functools.partial(checkpoint, layer, use_reentrant=False),
    "autocast": _autocast,
    "compile": functools.partial(torch.compile, fullgraph=True),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_inside_torchs_wrappers(device, wrap):
    torch.compiler.reset()
    _check_experts(device, NAMED_GATES["silu"], torch.bfloat16, wrap=wrap)
    layer = Linear._from_dense(dense_weights(1, 96, 20)[0][0], None, 16).to(device)
    x = _leaves(random_routing(6, 1, 1)[0], device=device)
    assert torch.equal(*_gradients(wrap(layer), *x), *_gradients(layer, *x))


def test_only_packed_weights_wait_for_the_backward_pass():
    layer, experts = Linear(256, 256, activation_bits=16), Experts(2, 256, 256)
    (x, ids, weights), saved = random_routing(2, 2, 2, hidden=256), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda kept: kept):
        experts(layer(x.requires_grad_()), ids, weights)
    assert max(tensor.numel() for tensor in saved if tensor.is_floating_point()) == x.numel()
