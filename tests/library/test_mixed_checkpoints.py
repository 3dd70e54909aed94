"""Checkpoints as they ship: MXFP4 beside FP8, stray tensors, and configs that say too much or too little."""

import json
import re
import warnings

import pytest
import torch

import mxfp4mm
from mxfp4mm import reference, schemes
from mxfp4mm.models.conversion.marker import modes_in

from ..support import makers
from ..support.makers import editing
from ..support.models import assert_near, logits, small, transformers, with_rounded

LAYER, EXPERTS = "model.layers.0.self_attn.q_proj", [f"model.layers.{layer}.mlp.experts" for layer in range(2)]


def _as_fp8(weight, rows, columns):
    """Codes, a power of two for each block, and the values that they stand for."""
    n, k = weight.shape
    powers = torch.arange(-(-n // rows) * -(-k // columns)).view(-(-n // rows), -1) % 3 - 9.0
    spread = powers.exp2().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, powers.exp2(), (codes.float() * spread).bfloat16()


def _declare_as_quark(config):
    config["quantization_config"] = json.loads((makers.DATA / "quark_a16/config.json").read_text())[
        "quantization_config"
    ]


@pytest.mark.parametrize(
    "spec",
    [{"strategy": "tensor"}, {"strategy": "channel"}, {"strategy": "block", "block_structure": [16, 32]}],
    ids=lambda spec: spec["strategy"],
)
def test_compressed_tensors_with_fp8_attention(tmp_path, spec):
    expected = makers.compressed_tensors(tmp_path, attention=spec)
    model = mxfp4mm.from_pretrained(tmp_path)
    assert len(modes_in(model)) == 5
    assert_near(model, expected)


@pytest.mark.parametrize(("name", "layers"), [("quark_mixed", 6), ("quark_gpt_oss", 2)])
def test_quarks_mixes_with_static_activations(name, layers):
    with pytest.warns(UserWarning, match="unrounded"):
        model = mxfp4mm.from_pretrained(makers.DATA / name)
    assert list(modes_in(model).values()) == [16] * layers
    assert_near(model, makers.saved_logits(name))


@pytest.mark.parametrize(("block", "declared"), [((128, 128), False), ((48, 48), True), ((1, 32), False)])
def test_an_excluded_layer_in_fp8_gets_its_values(tmp_path, block, declared):
    makers.quark(tmp_path, 16)
    codes, scales, values = _as_fp8(small("llama").get_submodule(LAYER).weight.data, *block)
    with editing(tmp_path) as (config, tensors):
        del tensors[f"{LAYER}.weight_scale"]
        tensors |= {f"{LAYER}.weight": codes, f"{LAYER}.weight_scale_inv": scales}
        if declared:  # Two blocks of 48 cover 64, as two of 32 would.
            config["quantization_config"]["weight_block_size"] = block
    assert torch.equal(mxfp4mm.from_pretrained(tmp_path).get_submodule(LAYER).weight, values)


def test_deepseek_v4_as_it_ships(tmp_path):
    pytest.importorskip("transformers", "5.20", "an older transformers cannot run its own DeepSeek-V4 in bf16")
    small("deepseek_v4").save_pretrained(tmp_path / "dense")
    with editing(tmp_path / "dense") as (_, dense):
        shipped = {}
        for key, weight in dense.items():
            scale = key.removesuffix("weight") + "scale"
            if re.search(r"experts\.\d", key):
                codes, scales = reference.quantize(weight)
                dense[key] = reference.dequantize(codes, scales).bfloat16()
                shipped |= {key: codes.view(torch.int8), scale: scales.view(torch.float8_e8m0fnu)}
            elif re.search(r"\.(wq_a|wq_b|wo_a|wo_b|w\d)\.weight", key):
                codes, scales, dense[key] = _as_fp8(weight, 128, 128)
                shipped |= {key: codes, scale: scales.to(torch.float8_e8m0fnu)}
    small("deepseek_v4").save_pretrained(tmp_path)
    with editing(tmp_path) as (config, tensors):
        tensors |= shipped
        config["expert_dtype"] = "fp4"
        config["quantization_config"] = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    assert any(tensor.dtype == torch.float8_e4m3fn for tensor in shipped.values())
    model = mxfp4mm.from_pretrained(tmp_path)
    assert list(modes_in(model)) == EXPERTS
    assert_near(model, logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")))
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(mxfp4mm.from_pretrained(tmp_path / "again")), logits(model))


def test_llama_4s_experts_one_by_one(tmp_path):
    dense = small("llama4_text")
    dense.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"left \d+% of the weights dense, most in Llama4TextExperts"):
        mxfp4mm.from_pretrained(tmp_path)
    with editing(tmp_path) as (config, tensors):
        _declare_as_quark(config)
        for owner in [key.removesuffix(".down_proj") for key in tensors if key.endswith("experts.down_proj")]:
            experts = dense.get_submodule(owner)
            del tensors[f"{owner}.gate_up_proj"], tensors[f"{owner}.down_proj"]
            parts = *experts.gate_up_proj.data.mT.chunk(2, 1), experts.down_proj.data.mT
            for name, part in zip(("gate_proj", "up_proj", "down_proj"), parts, strict=True):
                for index, weight in enumerate(part):
                    stem, pair = f"{owner}.{index}.{name}", reference.quantize(weight.contiguous())
                    tensors[f"{stem}.weight"], tensors[f"{stem}.weight_scale"] = pair
                    weight.copy_(reference.dequantize(*pair))
    model = mxfp4mm.from_pretrained(tmp_path)
    assert len(modes_in(model)) == 2 * 4 * 3
    assert_near(model, logits(dense))


def test_a_config_that_wraps_a_text_config(tmp_path):
    text = small("deepseek_v3").config
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model("kimi_k25", text_config=text.to_dict(), vision_config=vision)
    dense = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
    dense.save_pretrained(tmp_path)
    with editing(tmp_path) as (saved, tensors):
        saved["text_config"]["quantization_config"] = schemes.compressed_tensors_config({16: set()}, set())
        for key in [key for key in tensors if re.search(r"experts\.\d", key)]:
            tensors[f"{key}_packed"], tensors[f"{key}_scale"] = reference.quantize(tensors.pop(key))
    model = mxfp4mm.from_pretrained(tmp_path)
    assert list(modes_in(model)) == ["model.language_model.layers.1.mlp.experts"]
    assert_near(model, logits(with_rounded(dense, modes_in(model))))


def test_dense_tensors_under_a_config_that_says_mxfp4(tmp_path):
    small("gpt_oss").save_pretrained(tmp_path)
    with editing(tmp_path) as (config, _):
        config["quantization_config"] = {"quant_method": "mxfp4"}
    with pytest.warns(UserWarning, match="no tensor is packed"):
        assert list(modes_in(mxfp4mm.from_pretrained(tmp_path))) == EXPERTS
    with editing(tmp_path) as (config, _):
        config["quantization_config"] = {"quant_method": "fp8"}
    with pytest.raises(ValueError, match="quantised by fp8"):
        mxfp4mm.from_pretrained(tmp_path)


def _quark_layer(scheme):
    return scheme["global_quant_config"]


def _group(scheme):
    return scheme["config_groups"]["group_0"]


_STATIC_FP8 = {"type": "float", "num_bits": 8, "strategy": "tensor", "dynamic": False}


@pytest.mark.parametrize(
    ("maker", "edit", "warning"),
    [
        ("quark", lambda s, _: _quark_layer(s).update(weight=[_quark_layer(s)["weight"]]), None),
        ("quark", lambda s, _: _quark_layer(s)["input_tensors"].update(scale_calculation_mode="ceil"), "'ceil'"),
        ("quark", lambda s, _: _quark_layer(s).update(output_tensors={"dtype": "fp8_e4m3"}), "output_tensors"),
        ("ct", lambda s, _: s["config_groups"].update(more={"targets": ["re:.*attn$"], "weights": None}), None),
        ("ct", lambda s, _: _group(s).update(input_activations=_STATIC_FP8), "unrounded"),
        ("ct", lambda s, _: _group(s).update(output_activations=_STATIC_FP8), "output_activations"),
        ("ct", lambda s, _: s.update(kv_cache_scheme=_STATIC_FP8), "kv_cache_scheme"),
        ("ct", lambda _, t: t.update({"model.layers.0.self_attn.k_scale": torch.ones(1)}), None),
        ("ct", lambda _, t: t.update({f"{LAYER}.weight_zero_point": torch.zeros(64, 2)}), None),
        ("ct", lambda _, t: t.update({"v_head.summary.weight": torch.ones(1, 64)}), "does not use: v_head"),
    ],
)
def test_what_leaves_the_weights_alone_opens_and_is_named_if_it_matters(tmp_path, maker, edit, warning):
    makers.quark(tmp_path, 4) if maker == "quark" else makers.compressed_tensors(tmp_path)
    clean = logits(mxfp4mm.from_pretrained(tmp_path))
    with editing(tmp_path) as (config, tensors):
        edit(config["quantization_config"], tensors)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        assert torch.equal(logits(mxfp4mm.from_pretrained(tmp_path)), clean)
    assert [warning in str(each.message) for each in caught if each.category is UserWarning] == [True] * bool(warning)


DENSE = "model.layers.1.mlp.down_proj"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t.update({f"{DENSE}.weight_scale_inv": torch.ones(1)}), f"not apply: {DENSE}.weight_scale_inv"),
        (lambda t: t.update({f"{LAYER}.weight_zero_point": torch.ones(64, 2)}), "not apply: .*weight_zero_point"),
        (lambda t: t.update({f"{DENSE}.weight": torch.ones(64, 96).to(torch.float8_e4m3fn)}), f"scales of {DENSE}"),
        (lambda t: t.update({f"{DENSE}.weight": torch.ones(64, 64)}), rf"{DENSE}.weight is \[64, 64\]"),
    ],
)
def test_a_tensor_that_would_change_a_weight_is_never_dropped(tmp_path, edit, cause):
    makers.compressed_tensors(tmp_path)
    with editing(tmp_path) as (_, tensors):
        edit(tensors)
    with pytest.raises(ValueError, match=cause):
        mxfp4mm.from_pretrained(tmp_path)


def test_groups_along_the_other_axis_are_refused(tmp_path):
    makers.quark(tmp_path, 16)
    with editing(tmp_path) as (config, _):
        _quark_layer(config["quantization_config"])["weight"]["ch_axis"] = 0
    with pytest.raises(ValueError, match="ch_axis=0"):
        mxfp4mm.from_pretrained(tmp_path)


def test_a_missing_expert_is_named(tmp_path):
    mxfp4mm.save(mxfp4mm.convert(small("qwen3_moe"), experts_only=True), tmp_path)
    with editing(tmp_path) as (_, tensors):
        del tensors[f"{EXPERTS[0]}.2.up_proj.weight_packed"], tensors[f"{EXPERTS[0]}.2.up_proj.weight_scale"]
    with pytest.raises(ValueError, match=rf"lacks tensors: {EXPERTS[0]}\.2\.up_proj"):
        mxfp4mm.from_pretrained(tmp_path)


def test_a_cut_off_shard_is_named(tmp_path):
    makers.compressed_tensors(tmp_path, max_shard_size="9KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[2]
    shard.write_bytes(shard.read_bytes()[:-5])
    with pytest.raises(ValueError, match=f"{shard.name} is cut off"):
        mxfp4mm.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda config: config["quantization_config"].pop("format"), "config.json.* lacks format"),
        (lambda config: config["quantization_config"].update(format=3), "needs a newer mxfp4mm"),
        (lambda config: config.update(intermediate_size=80), "gate_proj: .* the padding is not zero"),
        (lambda config: config.update(intermediate_size=192), r"_proj\.codes is \["),
    ],
)
def test_an_edited_folder_of_ours_is_refused(tmp_path, edit, cause):
    mxfp4mm.convert(small("llama"), skip="lm_head", activation_bits=16).save_pretrained(tmp_path)
    with editing(tmp_path) as (config, _):
        edit(config)
    with pytest.raises(ValueError, match=cause):
        mxfp4mm.from_pretrained(tmp_path)


@pytest.mark.parametrize("save", [mxfp4mm.save, lambda model, folder: model.save_pretrained(folder)])
def test_a_tied_head_that_was_packed_opens(tmp_path, save):
    model = mxfp4mm.convert(small("llama"))
    model.lm_head = mxfp4mm.Linear.from_linear(model.lm_head, activation_bits=4)
    save(model, tmp_path)
    assert torch.equal(logits(mxfp4mm.from_pretrained(tmp_path)), logits(model))


def test_options_name_and_generation_config_arrive(tmp_path):
    dense = small("llama")
    dense.generation_config.max_new_tokens = 7
    dense.config.save_pretrained(tmp_path / "inner")
    dense.generation_config.save_pretrained(tmp_path / "inner")
    torch.save(dense.state_dict(), tmp_path / "inner/pytorch_model.half.bin")
    options = {"subfolder": "inner", "variant": "half", "attn_implementation": "eager", "use_cache": False}
    model = mxfp4mm.from_pretrained(tmp_path, dtype=torch.float16, **options)
    assert (model.name_or_path, model.generation_config.max_new_tokens) == (str(tmp_path), 7)
    assert (model.config._attn_implementation, model.config.use_cache, model.dtype) == ("eager", False, torch.float16)
    assert_near(model, logits(with_rounded(dense, modes_in(model))))
