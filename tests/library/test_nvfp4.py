"""NVFP4 from tensors to checkpoints, against its definition and against what its two makers write."""

import io
import json
import shutil

import pytest
import safetensors.torch
import torch

import mxfp4mm
from mxfp4mm import Experts, Gate, Linear
from mxfp4mm.cli.main import main
from mxfp4mm.kernels.portable.unpack import unpack

from ..support import makers, nvfp4
from ..support.experts import dense_weights, random_routing
from ..support.models import assert_near, logits, small, transformers
from ..support.modes import ANY_LAYER

NVFP4 = {"weight_format": "nvfp4"}


def _weight(*shape):
    generator = torch.Generator().manual_seed(0)
    return (
        torch.randn(shape, generator=generator) * 2 ** (-12 * torch.rand((*shape[:-1], 1), generator=generator))
    ).bfloat16()


def _formats(model):
    return {module.weight_format for module in model.modules() if isinstance(module, Linear | Experts)}


def test_each_value_goes_to_the_nearest_that_its_scales_allow():
    weight = _weight(3, 40, 48)
    weight[1] *= 1000
    weight[2] = 0
    codes, scales, tensor_scale = mxfp4mm.quantize(weight, **NVFP4)
    assert tensor_scale[:2].tolist() == pytest.approx((weight.float().abs().amax((1, 2))[:2] / 2688).tolist())
    steps = nvfp4.values(torch.full_like(codes, 0x22), scales, tensor_scale)
    least = (weight[..., None] - steps[..., None] * nvfp4.CODES).abs().amin(-1)
    values = nvfp4.values(codes, scales, tensor_scale)
    assert ((values - weight).abs() <= least + 1e-6 * steps).all()
    assert ((values - weight)[:2].norm(dim=2) < 0.2 * weight[:2].float().norm(dim=2)).all()
    assert torch.equal(mxfp4mm.dequantize(codes, scales, tensor_scale), values.float())


@pytest.mark.parametrize("size", [1e-36, 1e37])
def test_the_tensor_scale_reaches_the_ends_of_fp32(size):
    weight = _weight(1, 64).float() / _weight(1, 64).abs().max()
    values = mxfp4mm.dequantize(*mxfp4mm.quantize(weight * size, **NVFP4)) / size
    assert (values - weight).norm() < 0.2 * weight.norm()


@pytest.mark.parametrize("run", ANY_LAYER[:3])
def test_unpacking_gives_the_values(run):
    quantized = nvfp4.drawn(128, 320)
    assert torch.allclose(run(unpack, *mxfp4mm.pack(*quantized)).double(), nvfp4.values(*quantized), 2**-8, 0)


def test_matmul_compiles_and_gives_gradients(device):
    quantized, x = nvfp4.drawn(64, 128), _weight(6, 128).to(device).requires_grad_()
    weight, dense = mxfp4mm.pack(*(part.to(device) for part in quantized)), nvfp4.values(*quantized).to(device)
    output = torch.compile(mxfp4mm.matmul, fullgraph=True, backend="aot_eager")(x, weight)
    (gradient,) = torch.autograd.grad(output, x, torch.ones_like(output))
    for got, wanted in ((output, x.double() @ dense.T), (gradient, dense.sum(0).expand_as(x))):
        assert (got - wanted).norm() <= 0.005 * wanted.norm()


@pytest.mark.parametrize("gated", [True, False])
def test_experts_compile_and_give_gradients(gated):
    up, down = dense_weights(5, 96, 80)[:2]
    layer = Experts.from_dense(up[:, : 80 + 80 * gated], down, gate=Gate("relu2"), gated=gated, **NVFP4)
    x, ids, weights = random_routing(6, 5, 3)
    up, down, exact = *layer.to_dense(torch.float64), x.double().requires_grad_()
    sums = torch.einsum("th,tcih->tci", exact, up[ids])
    activated = sums[..., :80].relu() ** 2 * (sums[..., 80:] if gated else 1)
    torch.einsum("tci,tchi,tc->", activated, down[ids], weights.double()).backward()
    torch.compiler.reset()
    torch.compile(layer, fullgraph=True, backend="aot_eager")(x.requires_grad_(), ids, weights).sum().backward()
    assert (x.grad - exact.grad).norm() <= 0.02 * exact.grad.norm()


def test_a_layer_gives_back_its_bytes_and_survives_a_state_and_a_pickle():
    codes, scales, tensor_scale = quantized = nvfp4.drawn(70, 48)
    scales.view(torch.uint8)[3, 1] = 0x7F
    layer, blank, file = (
        Linear.from_quantized(codes, scales, tensor_scale=tensor_scale),
        Linear(48, 70, False, **NVFP4),
        io.BytesIO(),
    )
    blank.load_state_dict(layer.state_dict())
    torch.save(layer, file)
    for each in (blank, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        pairs = zip(each.to_quantized(), quantized, strict=True)
        assert all(torch.equal(got.view(torch.uint8), wanted.view(torch.uint8)) for got, wanted in pairs)


def test_a_state_of_format_2_loads():
    """The file also holds the row-major tensors that the layers were made of."""
    state = safetensors.torch.load_file(makers.DATA / "nvfp4_format2.safetensors")
    wanted = [nvfp4.values(*(state.pop(f"rows.{name}.{i}") for i in range(3))) for name in ("linear", "up", "down")]
    linear, experts = Linear(144, 70, False, **NVFP4), Experts(2, 32, 48, gate=Gate("relu2"), gated=False, **NVFP4)
    torch.nn.ModuleDict({"linear": linear, "experts": experts}).load_state_dict(state)
    for got, values in zip((linear.to_dense(torch.float32), *experts.to_dense(torch.float32)), wanted, strict=True):
        assert torch.equal(got, values.float())


def test_mistakes_are_named():
    codes, scales, tensor_scale = nvfp4.drawn(64, 64)
    layer, x = Linear.from_quantized(codes, scales, tensor_scale=tensor_scale), _weight(1, 64)
    for call, message in [
        (lambda: mxfp4mm.pack(codes, scales), "need their tensor_scale"),
        (lambda: mxfp4mm.pack(codes, scales, tensor_scale[:2]), "one for each matrix or row"),
        (lambda: mxfp4mm.pack(codes, scales.view(torch.uint8) | 128, tensor_scale), "must not be negative"),
        (
            lambda: mxfp4mm.matmul(x, mxfp4mm.pack(codes, scales, tensor_scale), activation_bits=8),
            "needs activation_bits=16",
        ),
        (lambda: Experts(2, 64, 64, activation_bits=4, **NVFP4), "needs activation_bits=16"),
        (lambda: mxfp4mm.quantize(x, weight_format="int4"), "weight_format must be"),
        (lambda: Linear(64, 64, False).load_state_dict(layer.state_dict()), "weight_format='nvfp4'"),
        (lambda: Experts(2, 64, 64, gate="gpt_oss", gated=False), "no up values"),
        (lambda: Experts(2, 64, 32).load_state_dict(Experts(2, 64, 64, gated=False).state_dict()), "gated=False"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize("attention", [None, {"strategy": "channel"}], ids=["alone", "beside-fp8"])
def test_compressed_tensors_checkpoints_give_their_logits(tmp_path, attention):
    wanted = makers.compressed_tensors(tmp_path, "NVFP4A16", attention=attention)
    model = mxfp4mm.from_pretrained(tmp_path)
    assert _formats(model) == {"nvfp4"}
    assert_near(model, wanted)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("is_old", [False, True], ids=["today", "without-config"])
def test_modelopt_checkpoints_give_its_logits(tmp_path, kind, is_old):
    shutil.copytree(makers.DATA / f"modelopt_{kind}", tmp_path, dirs_exist_ok=True)
    if is_old:
        with makers.editing(tmp_path) as (config, _):
            del config["quantization_config"]
    with pytest.warns(UserWarning, match="static scales for its activations"):
        model = mxfp4mm.from_pretrained(tmp_path)
    assert _formats(model) == {"nvfp4"}
    assert_near(model, makers.saved_logits(f"modelopt_{kind}"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda config, _: config["quantization_config"].update(quant_algo="NVFP4_AWQ"), "NVFP4_AWQ"),
        (lambda _, tensors: tensors.pop("model.layers.0.mlp.up_proj.weight_scale_2"), "up_proj.*tensor_scale"),
        (
            lambda _, tensors: tensors.update({"model.layers.0.mlp.up_proj.pre_quant_scale": torch.ones(64)}),
            "pre_quant",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:the checkpoint has static")
def test_what_cannot_be_read_exactly_is_refused(tmp_path, damage, cause):
    shutil.copytree(makers.DATA / "modelopt_llama", tmp_path, dirs_exist_ok=True)
    with makers.editing(tmp_path) as (config, tensors):
        damage(config, tensors)
    with pytest.raises((TypeError, ValueError), match=cause):
        mxfp4mm.from_pretrained(tmp_path)


def test_what_quantize_writes_opens_in_both_readers_and_fused_layers_share_their_scale(tmp_path):
    pytest.importorskip("compressed_tensors")
    (dense := small("llama")).save_pretrained(tmp_path / "dense")
    assert main(["quantize", str(tmp_path / "dense"), str(tmp_path / "packed"), "--weight-format=nvfp4"]) == 0
    wanted = logits(mxfp4mm.convert(dense, **NVFP4))
    assert torch.equal(logits(mxfp4mm.from_pretrained(tmp_path / "packed")), wanted)
    assert_near(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed"), wanted)
    assert "nvfp4" in json.loads((tmp_path / "packed/config.json").read_text())["quantization_config"]["format"]
    tensors = safetensors.torch.load_file(tmp_path / "packed/model.safetensors")
    gates = [key for key in tensors if key.endswith("gate_proj.weight_global_scale")]
    assert {bool(tensors[key] == tensors[key.replace("gate_proj", "up_proj")]) for key in gates} == {True}


def test_experts_that_transformers_would_misread_are_not_saved(tmp_path):
    with pytest.raises(ValueError, match="leaves out the tensor scales of NVFP4 experts"):
        mxfp4mm.save(mxfp4mm.convert(small("qwen3_moe"), **NVFP4), tmp_path)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt_oss", "gpt2"])
def test_save_pretrained_keeps_the_format(tmp_path, kind):
    (model := mxfp4mm.convert(small(kind), **NVFP4)).save_pretrained(tmp_path)
    assert torch.equal(logits(mxfp4mm.from_pretrained(tmp_path)), logits(model))
