"""The ways in which ModelOpt 0.49 and llm-compressor 0.15 lay out experts that transformers cannot stack by itself."""

import pytest
import torch

import mxfp4mm
from mxfp4mm import reference, schemes
from mxfp4mm.models.conversion.marker import modes_in

from ..support import nvfp4
from ..support.families import outputs, tiny
from ..support.makers import editing
from ..support.models import small

_MODELOPT = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}


def _model(kind, folder):
    if kind == "qwen3_vl_moe":  # transformers transposes its experts unless they have the dense shape.
        return tiny(kind, folder)
    (model := small(kind)).save_pretrained(folder)
    return model


def _rounded(weight, weight_format):
    """The tensors that stand for `weight` [..., N, K], which then holds their values."""
    if weight_format == "mxfp4":
        parts = reference.quantize(weight.contiguous())
        weight.copy_(reference.dequantize(*parts))
    else:  # With a power of two for the tensor, bf16 holds the values.
        codes, scales, _ = mxfp4mm.quantize(weight.flatten(0, -2), weight_format="nvfp4")
        parts = *(x.unflatten(0, weight.shape[:-1]) for x in (codes, scales)), torch.tensor(2.0**-13)
        weight.copy_(nvfp4.values(*parts))
    return parts


def _fused(dense, tensors):
    """Each layer's key and its two weights as [E, N, K], which leave `tensors`."""
    for owner in [key.removesuffix(".down_proj") for key in tensors if key.endswith("experts.down_proj")]:
        experts = dense.get_submodule(owner)
        weights = (getattr(experts, name).data for name in ("gate_up_proj", "down_proj"))
        del tensors[f"{owner}.gate_up_proj"], tensors[f"{owner}.down_proj"]
        yield owner, *(weight.mT if getattr(experts, "is_transposed", True) else weight for weight in weights)


def _gate_and_up(kind, gate_up):
    return (gate_up[:, 0::2], gate_up[:, 1::2]) if kind == "gpt_oss" else gate_up.chunk(2, 1)


def _assert_packed_and_as(dense, folder):
    model, wanted = mxfp4mm.from_pretrained(folder), outputs(dense)
    assert modes_in(model)
    assert not [name for name, weight in model.named_parameters() if "experts" in name and weight.dim() == 3]
    assert (outputs(model) - wanted).norm() <= 0.02 * wanted.norm()


@pytest.mark.parametrize("weight_format", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text", "qwen3_vl_moe"])
def test_one_by_one_with_gate_and_up_apart(tmp_path, kind, weight_format):
    dense = _model(kind, tmp_path)
    with editing(tmp_path) as (config, tensors):
        config["quantization_config"] = schemes.compressed_tensors_config({16: set()}, set(), weight_format)
        for owner, gate_up, down in _fused(dense, tensors):
            weights, biases = (*_gate_and_up(kind, gate_up), down), [()] * 3
            if kind == "gpt_oss":
                biases = (
                    *_gate_and_up(kind, tensors.pop(f"{owner}.gate_up_proj_bias")),
                    tensors.pop(f"{owner}.down_proj_bias"),
                )
            for name, of_experts, bias in zip(("gate_proj", "up_proj", "down_proj"), weights, biases, strict=True):
                tensors |= {f"{owner}.{index}.{name}.bias": row for index, row in enumerate(bias)}
                for index, weight in enumerate(of_experts):
                    stem, (codes, scales, *rest) = f"{owner}.{index}.{name}.weight", _rounded(weight, weight_format)
                    tensors |= {f"{stem}_packed": codes, f"{stem}_scale": scales}
                    tensors |= {f"{stem}_global_scale": 1 / scale[None] for scale in rest}
    _assert_packed_and_as(dense, tmp_path)


def _by_columns(kind, folder):
    dense = _model(kind, folder)
    with editing(folder) as (config, tensors):
        config["quantization_config"] = _MODELOPT
        for owner, *weights in _fused(dense, tensors):
            for key, weight in zip((f"{owner}.gate_up_proj", f"{owner}.down_proj"), weights, strict=True):
                codes, scales, tensors[f"{key}_weight_scale_2"] = _rounded(weight, "nvfp4")
                tensors |= {key: codes.mT, f"{key}_weight_scale": scales.mT}
    return dense


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text"])
def test_all_in_one_tensor_by_columns(tmp_path, kind):
    _assert_packed_and_as(_by_columns(kind, tmp_path), tmp_path)


@pytest.mark.parametrize("lost", ["weight_scale", "weight_scale_2"])
def test_a_scale_that_such_a_tensor_lacks_is_named(tmp_path, lost):
    _by_columns("gpt_oss", tmp_path)
    with editing(tmp_path) as (_, tensors):
        del tensors[key := f"model.layers.1.mlp.experts.down_proj_{lost}"]
    with pytest.raises(ValueError, match=f"lacks tensors: {key}$"):
        mxfp4mm.from_pretrained(tmp_path)
