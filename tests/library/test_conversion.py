"""`convert`."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune

import mxfp4mm


def _model():
    def block():
        return nn.ModuleDict({"mlp": nn.Sequential(nn.Linear(64, 96), nn.Linear(96, 64)), "gate": nn.Linear(64, 4)})

    return nn.ModuleDict({"layers": nn.ModuleList([block(), block()]), "lm_head": nn.Linear(64, 10)}).bfloat16()


def _left(model):
    return [name for name, module in model.named_modules() if type(module) is nn.Linear]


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


@pytest.mark.filterwarnings("ignore:mxfp4mm.convert left")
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


def _stale(kind):
    """A layer whose `.weight` is not what it multiplies by, and the weight that it does use."""
    layer, weight = nn.Linear(64, 64, bias=False), torch.eye(64) * 3
    if kind == "weight_norm":
        with pytest.warns(FutureWarning):
            nn.utils.weight_norm(layer)
        layer.load_state_dict({"weight_g": torch.full((64, 1), 3.0), "weight_v": torch.eye(64)})
    elif kind == "prune":
        prune.identity(layer, "weight").load_state_dict(
            {"weight_orig": torch.full((64, 64), 3.0), "weight_mask": torch.eye(64)}
        )
    else:
        layer.weight.data = weight
        pytest.importorskip("accelerate").cpu_offload(layer, torch.device("cpu"))
    return layer, weight


@pytest.mark.parametrize("kind", ["weight_norm", "prune", "offloaded"])
def test_the_weights_that_a_hook_supplies_are_the_ones_converted(kind):
    layer, weight = _stale(kind)
    assert torch.equal(mxfp4mm.convert(nn.Sequential(layer))(torch.eye(64).bfloat16()).float(), weight)


def test_hooks_still_run_and_their_handles_still_remove_them():
    model, x = nn.Sequential(nn.Linear(64, 64, bias=False)), torch.ones((1, 64), dtype=torch.bfloat16)
    model[0].weight.data = torch.eye(64)
    handle = model[0].register_forward_pre_hook(lambda _, inputs: 4 * inputs[0])
    model[0].register_forward_hook(lambda _, __, output: output + 1)
    assert mxfp4mm.convert(model)(x).unique().tolist() == [5]
    handle.remove()
    assert model(x).unique().tolist() == [2]


@pytest.mark.parametrize(
    ("attach", "cause"),
    [
        (lambda at: at.register_forward_pre_hook(lambda own, _: own.weight.data.zero_().shape and None), "it dense"),
        (lambda at: at.register_state_dict_pre_hook(print), "state dict would be lost"),
        (lambda at: setattr(at, "forward", lambda x: 2 * nn.Linear.forward(at, x)), "more than multiply"),
    ],
)
def test_a_hook_that_cannot_survive_stops_the_conversion(attach, cause):
    model = nn.Sequential(nn.Linear(64, 64))
    attach(model[0])
    with pytest.raises(ValueError, match=f"0: .*{cause}"):
        mxfp4mm.convert(model)
    assert type(model[0]) is nn.Linear


def test_a_layer_whose_weights_are_unclear_is_refused():
    model = _model()
    model.lm_head.forward = lambda x: x
    with pytest.raises(ValueError, match=r"lm_head: .* multiply 0 times"):
        mxfp4mm.convert(model)
    assert len(_left(model)) == 7
