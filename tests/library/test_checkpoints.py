"""`from_pretrained`."""

import json
import re
import subprocess
import sys
import weakref

import pytest
import torch
from safetensors.torch import load_file

import mxfp4mm
from mxfp4mm import reference
from mxfp4mm.models.checkpoints.layers import Recipe
from mxfp4mm.models.conversion.marker import modes_in

from ..support import makers
from ..support.makers import editing
from ..support.models import assert_near, logits, small, with_rounded


def _assert_comes_back(model, folder):
    model.save_pretrained(folder, max_shard_size="40KB")
    again = mxfp4mm.from_pretrained(folder)
    assert modes_in(again) == modes_in(model)
    assert torch.equal(logits(again), logits(model))


@pytest.mark.parametrize(
    ("write", "bits", "layers"),
    [
        pytest.param(makers.gpt_oss, 16, 2, id="gpt-oss"),
        pytest.param(lambda folder: makers.compressed_tensors(folder, max_shard_size="9KB"), 16, 13, id="ct-sharded"),
        pytest.param(lambda folder: makers.compressed_tensors(folder, dtype=torch.float16), 16, 13, id="ct-fp16"),
        pytest.param(lambda folder: makers.compressed_tensors(folder, "MXFP4"), 4, 13, id="ct-a4"),
        pytest.param(lambda folder: makers.quark(folder, 16), 16, 14, id="quark"),
    ],
)
def test_the_makers_checkpoints_give_the_makers_logits(tmp_path, write, bits, layers):
    expected = write(tmp_path)
    model = mxfp4mm.from_pretrained(tmp_path)
    assert list(modes_in(model).values()) == [bits] * layers
    assert_near(model, expected)
    _assert_comes_back(model, tmp_path / "again")


def test_quarks_4_bit_activations_are_noticed_and_can_be_overridden(tmp_path):
    unrounded = makers.quark(tmp_path, 4)
    assert set(modes_in(mxfp4mm.from_pretrained(tmp_path)).values()) == {4}
    assert_near(mxfp4mm.from_pretrained(tmp_path, activation_bits=16), unrounded)


def test_bytes_arrive_unchanged_whatever_their_type(tmp_path):
    makers.compressed_tensors(tmp_path)
    name = "model.layers.0.self_attn.q_proj"
    with editing(tmp_path) as (_, tensors):
        weight = mxfp4mm.pack(tensors[f"{name}.weight_packed"], tensors[f"{name}.weight_scale"])
        tensors[f"{name}.weight_scale"] = tensors[f"{name}.weight_scale"].view(torch.float8_e8m0fnu)
    layer = mxfp4mm.from_pretrained(tmp_path).get_submodule(name)
    assert torch.equal(layer.codes, weight.codes)
    assert torch.equal(layer.scales, weight.scales)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize(("method", "codes_name"), [("compressed-tensors", "weight_packed"), ("quark", "weight")])
def test_experts_that_are_stored_one_by_one(tmp_path, kind, method, codes_name):
    (makers.compressed_tensors if method != "quark" else lambda folder: makers.quark(folder, 16))(tmp_path / "maker")
    dense = small(kind)
    dense.save_pretrained(tmp_path)
    with editing(tmp_path) as (config, tensors):
        config["quantization_config"] = json.loads((tmp_path / "maker/config.json").read_text())["quantization_config"]
        for key in [key for key in tensors if re.search(r"experts\.\d", key)]:
            stem = key.removesuffix("weight")
            tensors[stem + codes_name], tensors[f"{stem}weight_scale"] = reference.quantize(tensors.pop(key))
    model = mxfp4mm.from_pretrained(tmp_path)
    assert list(modes_in(model)) == [f"model.layers.{layer}.mlp.experts" for layer in range(2)]
    assert_near(model, logits(with_rounded(dense, modes_in(model))))
    _assert_comes_back(model, tmp_path / "again")


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss", "mixtral", "qwen3_moe"])
def test_a_dense_checkpoint_is_quantised_as_it_loads(tmp_path, kind):
    dense = small(kind)
    dense.save_pretrained(tmp_path)
    model = mxfp4mm.from_pretrained(tmp_path, device_map="cpu")
    mxfp4mm.convert(dense)
    assert modes_in(model) == modes_in(dense)
    assert_near(model, logits(dense), 0)
    _assert_comes_back(model, tmp_path / "loaded")
    _assert_comes_back(dense, tmp_path / "converted")


def test_a_dense_checkpoint_is_dense_one_tensor_at_a_time(tmp_path, monkeypatch):
    small("mixtral").save_pretrained(tmp_path)
    seen, still_held, quantize = [], [], Recipe.add

    def watched(self, name, weight):
        still_held.append(sum(earlier() is not None for earlier in seen))
        seen.append(weakref.ref(weight))
        return quantize(self, name, weight)

    monkeypatch.setattr(Recipe, "add", watched)
    mxfp4mm.from_pretrained(tmp_path, experts_only=False)
    assert still_held == [0] * 12


def test_mixed_modes_and_parts_come_back_in_a_new_process(tmp_path):
    model = small("llama")
    mxfp4mm.convert(model.model.layers[0].self_attn, activation_bits=8)
    mxfp4mm.convert(model.model.layers[1].mlp, activation_bits=16)
    model.save_pretrained(tmp_path)
    script = (
        "import sys, torch, mxfp4mm; from tests.support.models import logits; "
        "torch.save(logits(mxfp4mm.from_pretrained(sys.argv[1])), sys.argv[2])"
    )
    subprocess.check_call([sys.executable, "-c", script, tmp_path, tmp_path / "logits"], cwd=makers.DATA.parents[1])
    assert torch.equal(torch.load(tmp_path / "logits"), logits(model))


def test_a_folder_of_the_first_release_has_no_marker_and_4_bits(tmp_path):
    model = mxfp4mm.convert(small("llama"), skip="o_proj", activation_bits=4)
    model.save_pretrained(tmp_path)
    with editing(tmp_path) as (config, tensors):
        del config["quantization_config"]
        for name in modes_in(model):
            del tensors[f"{name}.weight"], tensors[f"{name}._extra_state"]
    assert torch.equal(logits(mxfp4mm.from_pretrained(tmp_path)), logits(model))
    assert set(modes_in(mxfp4mm.from_pretrained(tmp_path, activation_bits=16)).values()) == {16}


@pytest.mark.parametrize("form", ["save", "save_pretrained"])
def test_what_release_0_2_saved_opens_with_its_bits_and_takes_its_adapter(form):
    folder = makers.DATA / "release_0.2"
    model, wanted = mxfp4mm.from_pretrained(folder / form), load_file(folder / "logits.safetensors")
    assert {name.rpartition(".")[2]: bits for name, bits in modes_in(model).items()} == {
        "experts": 8, "q_proj": 4, "k_proj": 4, "v_proj": 4, "o_proj": 4,
    }  # fmt: skip
    assert_near(model, wanted["model"].float())
    adapted = pytest.importorskip("peft").PeftModel.from_pretrained(model, folder / "adapter")
    assert_near(adapted, wanted["adapted"].float())


@pytest.mark.parametrize(("activations", "bits"), [({}, 16), ({"act_bits": 4, "act_data_type": "mx_fp_rceil"}, 4)])
def test_auto_rounds_mxfp4(tmp_path, activations, bits):
    expected = makers.compressed_tensors(tmp_path)
    with editing(tmp_path) as (config, _):
        config["quantization_config"] = makers.AUTO_ROUND | activations
    assert set(modes_in(mxfp4mm.from_pretrained(tmp_path)).values()) == {bits}
    assert_near(mxfp4mm.from_pretrained(tmp_path, activation_bits=16), expected)


LAYER = "model.layers.0.mlp.up_proj"
ROTATION = {"config_groups": {"v": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}}}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda scheme, _: scheme.update(quant_method="gptq"), "quantised by gptq"),
        (
            lambda scheme, _: scheme["config_groups"]["group_0"]["weights"].update(
                strategy="tensor_group", group_size=64
            ),
            "not MXFP4 or NVFP4",
        ),
        (lambda scheme, _: scheme.update(transform_config=ROTATION), "rotations"),
        (lambda _, tensors: tensors.pop(f"{LAYER}.weight_packed"), f"lacks tensors: {LAYER}.weight"),
        (lambda _, tensors: tensors.pop(f"{LAYER}.weight_scale"), f"lacks tensors: {LAYER}.weight_scale"),
        (lambda _, tensors: tensors.pop("model.norm.weight"), "lacks tensors: model.norm.weight"),
        (
            lambda _, tensors: tensors.update({f"{LAYER}.weight_scale": torch.ones(96, 4).byte()}),
            rf"{LAYER}: .* scales \[96, 4\]",
        ),
        (lambda _, tensors: tensors.update({f"{LAYER}.weight_scale": torch.ones(96, 2)}), f"{LAYER}: scales must be"),
        (
            lambda _, tensors: tensors.update({f"{LAYER}.weight_global_scale": torch.ones(1)}),
            "up_proj: .* need scales .*K/16",
        ),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, spoil, cause):
    makers.compressed_tensors(tmp_path)
    with editing(tmp_path) as (config, tensors):
        spoil(config["quantization_config"], tensors)
    with pytest.raises((TypeError, ValueError), match=cause):
        mxfp4mm.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("weight", "cause"),
    [(None, "lacks tensors"), (torch.ones(64, 64), r"\[64, 64\]"), (torch.full((96, 64), torch.nan), "NaN")],
)
def test_a_bad_dense_weight_is_named(tmp_path, weight, cause):
    small("llama").save_pretrained(tmp_path)
    with editing(tmp_path) as (_, tensors):
        del tensors[f"{LAYER}.weight"]
        tensors |= {} if weight is None else {f"{LAYER}.weight": weight}
    with pytest.raises(ValueError, match=f"(?=.*{LAYER})(?=.*{cause})"):
        mxfp4mm.from_pretrained(tmp_path)
