"""`convert`."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

import mxfp4mm


def _model():
    def block():
        return nn.ModuleDict({"mlp": nn.Sequential(nn.Linear(64, 96), nn.Linear(96, 64)), "gate": nn.Linear(64, 4)})

    return nn.ModuleDict({"layers": nn.ModuleList([block(), block()]), "lm_head": nn.Linear(64, 10)}).bfloat16()


def _left(model):
    return [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ((), []),
        ("lm_head", ["lm_head"]),
        (["gate", "lm_head"], ["layers.0.gate", "layers.1.gate", "lm_head"]),
        ("layers.1", ["layers.1.mlp.0", "layers.1.mlp.1", "layers.1.gate"]),
        ("layers.*.mlp.0", ["layers.0.mlp.0", "layers.1.mlp.0"]),
    ],
)
def test_skip(skip, left):
    model = _model()
    assert mxfp4mm.convert(model, skip=skip) is model
    assert _left(model) == left
    assert sum(isinstance(module, mxfp4mm.Linear) for module in model.modules()) == 7 - len(left)


def test_a_converted_model_survives_safetensors_and_a_second_convert():
    saved = safetensors.torch.save(mxfp4mm.convert(_model()).state_dict())
    with torch.device("meta"):
        loaded = mxfp4mm.convert(_model())
    loaded.load_state_dict(safetensors.torch.load(saved), assign=True)
    assert safetensors.torch.save(mxfp4mm.convert(loaded).state_dict()) == saved


def test_a_shared_layer_stays_shared():
    shared = nn.Linear(64, 64)
    model = mxfp4mm.convert(nn.Sequential(shared, nn.ReLU(), shared))
    assert isinstance(model[0], mxfp4mm.Linear)
    assert model[0] is model[2]


def test_torchs_own_transformer_layer_still_runs():
    encoder = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
    model = nn.Sequential(encoder, nn.Linear(64, 8)).bfloat16().eval()
    x = torch.randn((1, 3, 64), generator=torch.Generator().manual_seed(0)).bfloat16()
    with torch.no_grad():
        expected = mxfp4mm.Linear.from_linear(model[1])(encoder(x))
        assert torch.equal(mxfp4mm.convert(model)(x), expected)


def test_an_error_names_its_cause_and_changes_nothing():
    model = _model()
    with torch.no_grad():
        model.lm_head.weight[0, 0] = torch.inf
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match="'head' matches no module"):
        mxfp4mm.convert(model, skip="head")
    with pytest.raises(ValueError, match=r"lm_head: linear\.weight holds NaN or Inf"):
        mxfp4mm.convert(model)
    assert _left(model) == _left(before)
    with pytest.raises(ValueError, match=r"no torch\.nn\.Linear"):
        mxfp4mm.convert(nn.Sequential(nn.Conv1d(1, 1, 1)))
    with pytest.raises(TypeError, match="from_linear"):
        mxfp4mm.convert(nn.Linear(1, 1))
