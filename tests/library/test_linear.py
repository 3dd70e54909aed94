"""The layer, and its stored form."""

import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import mxfp4mm
from mxfp4mm import reference

from ..support.inputs import assert_close

SAVED = Path(__file__).parents[1] / "data" / "linear_70x40_format1.safetensors"
FORMAT_1 = ("codes", "scales", "bias")


def _dense(k, n, bias=True, device="cpu"):
    """Weights from a formula, so that the saved file can be checked on any torch."""
    linear = nn.Linear(k, n, bias, device, torch.bfloat16)
    row, column = torch.arange(n)[:, None], torch.arange(k)
    with torch.no_grad():
        linear.weight.copy_(((row * 37 + column * 11) % 29 - 14) / 16 * 2.0 ** ((row + column // 32) % 4 - 3))
        if bias:
            linear.bias.copy_(torch.arange(n) % 8 - 3.5)
    return linear


def _input(k, device="cpu", dtype=torch.bfloat16):
    return torch.randn((6, k), generator=torch.Generator().manual_seed(0)).to(device, dtype)


def _expected(linear, x, bits=16):
    def rounded(matrix):
        padded = nn.functional.pad(matrix.detach(), (0, -matrix.shape[1] % 32))
        return reference.dequantize(*reference.quantize(padded)).double()[:, : matrix.shape[1]]

    product = (rounded(x) if bits == 4 else x.double()) @ rounded(linear.weight).T
    return (product + (0 if linear.bias is None else linear.bias.detach())).to(x.dtype)


def _assert_same_state(layer, other):
    assert layer.state_dict().keys() == other.state_dict().keys()
    for key, tensor in layer.state_dict().items():
        assert torch.equal(tensor.cpu(), other.state_dict()[key].cpu()), key


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("k", "n"), [(64, 64), (1, 1), (70, 40), (300, 130)])
def test_any_size_with_or_without_bias(device, k, n, bias, dtype):
    linear, x = _dense(k, n, bias, device), _input(k, device, dtype)
    output = mxfp4mm.Linear.from_linear(linear)(x.view(2, 3, k))
    assert output.is_contiguous()
    assert_close(output.view(6, n), _expected(linear, x))


@pytest.mark.parametrize("form", ["rows", "gpt-oss blocks", "slices", "torch's types"])
def test_from_a_checkpoint(form):
    linear = _dense(96, 40)
    codes, scales = reference.quantize(linear.weight.detach())
    if form == "gpt-oss blocks":
        codes = codes.view(40, 3, 16)
    elif form == "slices":
        codes, scales = (nn.functional.pad(x, (1, 2, 3, 4), value=255)[3:-4, 1:-2] for x in (codes, scales))
    elif form == "torch's types":
        codes, scales = codes.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    layer = mxfp4mm.Linear.from_quantized(codes, scales, linear.bias)
    codes.view(torch.uint8).zero_()  # The layer holds a copy.
    assert_close(layer(_input(96)), _expected(linear, _input(96)))


def test_holds_4_25_bits_a_weight_through_moves_and_copies(device):
    layer = mxfp4mm.Linear.from_linear(_dense(512, 256, bias=False))
    moved = copy.deepcopy(layer).to(device).half().float().to(torch.bfloat16)
    assert 8 * sum(tensor.untyped_storage().nbytes() for tensor in moved.buffers()) == 4.25 * 512 * 256
    _assert_same_state(moved, layer)
    assert_close(moved(_input(512, device)).cpu(), layer(_input(512)))


@pytest.mark.parametrize("on_meta", [False, True])
def test_a_state_of_format_1_loads_and_its_tensors_stay_the_same_bytes(on_meta):
    layer = mxfp4mm.Linear(70, 40, device="meta" if on_meta else "cpu", dtype=torch.bfloat16)
    layer.load_state_dict(safetensors.torch.load_file(SAVED), assign=on_meta)
    assert_close(layer(_input(70)), _expected(_dense(70, 40), _input(70)))
    _assert_same_state(layer, mxfp4mm.Linear.from_linear(_dense(70, 40)))
    assert safetensors.torch.save({key: layer.state_dict()[key] for key in FORMAT_1}) == SAVED.read_bytes()


def test_compiles_to_one_graph(device):
    linear, x = _dense(70, 40, device=device), _input(70, device)
    compiled = torch.compile(mxfp4mm.Linear.from_linear(linear), fullgraph=True, dynamic=True)
    assert_close(compiled(x), _expected(linear, x))


def test_follows_autocast(device):
    linear, x = _dense(64, 64, device=device), _input(64, device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        output = mxfp4mm.Linear.from_linear(linear)(x)
    assert_close(output, _expected(linear, x.bfloat16()))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("code_type", "scale_type"),
    [(torch.float4_e2m1fn_x2, torch.float8_e8m0fnu), (torch.int8, torch.int8), (torch.float8_e4m3fn, torch.uint8)],
)
def test_bytes_held_in_another_type_are_the_same_bytes(code_type, scale_type, assign):
    codes, scales = mxfp4mm.quantize(torch.full((64, 64), -0.5))
    weight, x = mxfp4mm.pack(codes, scales), torch.ones((1, 64), dtype=torch.bfloat16)
    state = {"codes": weight.codes.view(code_type), "scales": weight.scales.view(scale_type)}
    layer = mxfp4mm.Linear(64, 64, bias=False)
    layer.load_state_dict(state, assign=assign)
    from_rows, from_blocks = (
        mxfp4mm.Linear.from_quantized(shaped.view(code_type), scales.view(scale_type))
        for shaped in (codes, codes.view(64, 2, 16))
    )
    for output in (layer(x), from_rows(x), from_blocks(x), mxfp4mm.matmul(x, mxfp4mm.Weight(*state.values()))):
        assert (output == -32).all()
    with pytest.raises(TypeError, match="scales must be"):
        layer.load_state_dict(state | {"scales": weight.scales.view(torch.float8_e4m3fn)})


def test_a_layer_and_a_program_saved_by_the_first_release_still_run():
    layer = torch.load(SAVED.with_name("linear_70x40_release1.pt"), weights_only=False)
    program = torch.export.load(SAVED.with_name("linear_70x40_release1.pt2")).module()
    for saved in (layer, program):
        assert_close(saved(_input(70)), _expected(_dense(70, 40, bias=False), _input(70), bits=4))


@pytest.mark.parametrize("bits", [4, 16])
def test_an_exported_program_keeps_its_mode(tmp_path, bits):
    layer = mxfp4mm.Linear.from_linear(_dense(70, 40), activation_bits=bits)
    torch.export.save(torch.export.export(layer, (_input(70),)), tmp_path / "layer.pt2")
    assert torch.equal(torch.export.load(tmp_path / "layer.pt2").module()(_input(70)), layer(_input(70)))


def test_fp32_goes_in_and_comes_out():
    linear, x = _dense(70, 40), _input(70)
    output = mxfp4mm.Linear.from_linear(linear)(x.float())
    assert output.dtype == torch.float32
    assert_close(output.bfloat16(), _expected(linear, x))


def test_a_bias_in_float64_still_serves():
    linear = _dense(70, 40)
    assert_close(mxfp4mm.Linear.from_linear(linear).double()(_input(70)), _expected(linear, _input(70)))


def test_a_bias_can_still_be_trained():
    layer = mxfp4mm.Linear.from_linear(_dense(70, 40)).requires_grad_()
    layer(_input(70)).sum().backward()
    assert (layer.bias.grad == 6).all()


def test_the_weights_come_back_row_major_and_dense(device):
    linear = _dense(70, 40, device=device)
    layer, expected = mxfp4mm.Linear.from_linear(linear), reference.quantize(nn.functional.pad(linear.weight, (0, 26)))
    assert all(map(torch.equal, layer.to_quantized(), expected))
    assert torch.equal(layer.to_dense(torch.float32), reference.dequantize(*expected)[:, :70])


@pytest.mark.parametrize(("k", "n"), [(96, 64), (127, 64), (128, 40)])
def test_the_state_of_a_larger_layer_that_pads_alike_is_refused(k, n):
    with pytest.raises(ValueError, match="the padding is not zero"):
        mxfp4mm.Linear(k, n, False).load_state_dict(mxfp4mm.Linear.from_linear(_dense(128, 64, False)).state_dict())


def test_the_weight_can_be_read_but_not_changed():
    layer = mxfp4mm.Linear.from_linear(_dense(70, 40)).half()
    assert (layer.weight.shape, layer.weight.dtype, layer.weight.is_cpu) == ((40, 70), torch.float16, True)
    assert "weight" not in dict(layer.named_parameters())
    assert torch.equal(layer.weight.T + 1, layer.to_dense(torch.float16).T + 1)
    for use in (lambda w: w.data.zero_(), lambda w: w.T[0].add_(1), lambda w: setattr(w, "data", torch.ones(1))):
        with pytest.raises(RuntimeError, match="no dense weight"):
            use(layer.weight)


def test_bad_arguments_are_named():
    layer = mxfp4mm.Linear(70, 40)
    codes, scales = mxfp4mm.quantize(torch.ones(4, 64))
    for call, message in [
        (lambda: layer(_input(128)), r"x must be \[\.\.\., 70\]"),
        (lambda: layer(_input(70).double()), "x must be torch.bfloat16 or torch.float16"),
        (lambda: mxfp4mm.Linear(4, 4, activation_bits=6), "activation_bits must be 4, 8 or 16"),
        (lambda: mxfp4mm.Linear(0, 4), "in_features"),
        (lambda: mxfp4mm.Linear.from_linear(nn.Conv1d(1, 1, 1)), "linear must be"),
        (lambda: mxfp4mm.Linear.from_quantized(codes, scales[:3]), r"scales \[3, 2\]"),
        (lambda: mxfp4mm.Linear.from_quantized(codes[None], scales[None]), "codes must be"),
        (lambda: mxfp4mm.Linear.from_quantized(codes, scales, torch.ones(5)), r"bias must be \[4\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
