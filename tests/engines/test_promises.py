"""What both plug-ins promise, through each engine's own loader and blocks on two CPU ranks."""

import shutil

import pytest
import torch

import mxfp4mm
from mxfp4mm import schemes

from ..support import makers
from ..support.models import small
from .ranks import ENGINES, reports, switch_of

pytestmark = pytest.mark.filterwarnings("ignore:the checkpoint has static")

_MIXTURES = ("gpt_oss", "qwen3_moe", "nvfp4_qwen3_moe")
_OTHERS = ("llama", "mixtral", "quark_llama", "modelopt_llama", "modelopt_qwen3_moe")
SERVED = [*((name, "tensor") for name in _MIXTURES + _OTHERS), *((name, "expert") for name in _MIXTURES)]
_LEFT = "mxfp4mm took nothing, and left experts (2) to "
# The switch, the user's back end, and the parts of the log's one line.
CHOICES = {
    "back end": ("force", "marlin", [f"WARNING {_LEFT}", "backend marlin is set; drop that flag"]),
    "strict": ("strict,force", "marlin", [f"ERROR {_LEFT}", "It starts all the same without `strict`"]),
    "device": ("1", "auto", [f"WARNING {_LEFT}", "our tuned kernels cannot run on this device"]),
}


def tokens():
    return torch.randn((9, 64), generator=torch.Generator().manual_seed(0)).bfloat16()


def _nvfp4_mixture(folder):
    """Every tensor has its own scale, also where an engine fuses them. A rank's share of 96 is no multiple of 32."""
    small("qwen3_moe", num_key_value_heads=2).save_pretrained(folder)
    with makers.editing(folder) as (config, tensors):
        dense = {"lm_head", "re:.*gate$"}
        config["quantization_config"] = schemes.compressed_tensors_config({16: set()}, dense, "nvfp4")
        for turn, key in enumerate([key for key in tensors if key.endswith("_proj.weight")]):
            codes, scales, tensor_scale = mxfp4mm.quantize(tensors.pop(key) * (1 + turn % 4 / 2), weight_format="nvfp4")
            tensors |= {f"{key}_packed": codes, f"{key}_scale": scales, f"{key}_global_scale": 1 / tensor_scale[None]}


def _modelopt_mixture(folder):
    """Its attention is FP8, for which no engine has a kernel on this CPU."""
    shutil.copytree(makers.DATA / folder.name, folder, ignore=shutil.ignore_patterns("hf_quant_config.json"))
    with makers.editing(folder) as (config, tensors):
        layers = config["quantization_config"]["quantized_layers"]
        for name in [name for name in layers if "self_attn" in name]:
            del layers[name], tensors[f"{name}.input_scale"]
            scale = tensors.pop(f"{name}.weight_scale")
            tensors[f"{name}.weight"] = (tensors[f"{name}.weight"].float() * scale).bfloat16()


def _quark(folder, source):
    shutil.copytree(source, folder)
    with makers.editing(folder) as (config, tensors), makers.editing(source.with_name("quark")) as (quarks, _):
        config["quantization_config"] = quarks["quantization_config"] | {"exclude": ["lm_head"]}
        for key in [key for key in tensors if key.endswith("_packed")]:
            tensors[key.removesuffix("_packed")] = tensors.pop(key)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Each checkpoint has a newer twin, whose 4-bit tensors differ."""
    root, sizes = tmp_path_factory.mktemp("promises"), {"num_key_value_heads": 2, "intermediate_size": 128}
    small("llama", **sizes).save_pretrained(root / "bf16")
    mxfp4mm.save(mxfp4mm.convert(small("gpt_oss", num_key_value_heads=2)), root / "gpt_oss")  # shares of 64 and 32
    for kind in ("llama", "qwen3_moe", "mixtral"):
        model = small(kind, **sizes, moe_intermediate_size=128)
        mxfp4mm.save(mxfp4mm.convert(model, skip="lm_head", activation_bits=16, experts=True), root / kind)
    makers.quark(root / "quark", 16)
    _quark(root / "quark_llama", root / "llama")
    shutil.copytree(makers.DATA / "modelopt_llama", root / "modelopt_llama")
    _modelopt_mixture(root / "modelopt_qwen3_moe")
    _nvfp4_mixture(root / "nvfp4_qwen3_moe")
    for name in _MIXTURES + _OTHERS:
        with makers.editing(shutil.copytree(root / name, root / f"{name}.new")) as (_, tensors):
            tensors |= {key: x.view(torch.uint8).flip(0).view(x.dtype) for key, x in tensors.items() if x.itemsize == 1}
            tensors |= {key: 2 * x for key, x in tensors.items() if key.endswith(("global_scale", "scale_2"))}
    return root


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def ranks(root, engine):
    (root / "rendezvous").unlink(missing_ok=True)
    return reports("engines.promises_rank", root, engine=engine)


@torch.no_grad()
def _assert_as_in_transformers(folder, outputs_by_rank, mlp_bits=None):
    layer = mxfp4mm.from_pretrained(folder).model.layers[0]
    mlp = mxfp4mm.from_pretrained(folder, activation_bits=mlp_bits).model.layers[0].mlp if mlp_bits else layer.mlp
    block = mlp(tokens()[None])
    for rank, outputs in enumerate(outputs_by_rank):
        heads = [layer.self_attn.get_submodule(f"{letter}_proj")(tokens()).chunk(2, 1)[rank] for letter in "qkv"]
        for output, wanted in zip(outputs, (torch.cat(heads, 1), block[0].view(-1, 64)), strict=True):
            assert (output - wanted).norm() <= 0.02 * wanted.norm()


@pytest.mark.parametrize(("name", "split"), SERVED)
def test_a_checkpoint_gives_what_it_does_in_transformers(root, ranks, name, split):
    _assert_as_in_transformers(root / name, [rank[name, split]["outputs"] for rank in ranks])
    (line,) = ranks[0][name, split]["log"]
    assert line.startswith("INFO mxfp4mm took ")
    assert ("NVFP4's activation scales unused" in line) == name.startswith(("nvfp4", "modelopt"))


@pytest.mark.parametrize(("name", "split"), SERVED)
def test_new_weights_give_their_results_at_the_old_addresses(root, ranks, name, split):
    _assert_as_in_transformers(root / f"{name}.new", [rank[name, split]["updated"] for rank in ranks])
    assert all(rank[name, split]["stayed"] for rank in ranks)


def test_the_spread_codes_of_8_bits_load_and_are_updated(root, ranks):
    """Each rank holds whole experts, and so rounds as one would. Linear layers do not round so few tokens."""
    served = [rank["8 bits"] for rank in ranks]
    assert "experts (2) with 8-bit activations" in served[0]["log"][0]
    _assert_as_in_transformers(root / "qwen3_moe", [each["outputs"] for each in served], 8)
    _assert_as_in_transformers(root / "qwen3_moe.new", [each["updated"] for each in served], 8)


@pytest.mark.parametrize("name", CHOICES)
def test_the_users_choice_wins_and_the_log_says_why(ranks, name):
    (line,) = ranks[0][name]
    assert all(part in line for part in CHOICES[name][2]), line


def test_a_model_that_is_not_for_us_is_told_so(ranks, engine):
    why = f"the checkpoint is not quantised; unset {switch_of(engine)}"
    assert ranks[0]["bf16"] == [f"WARNING mxfp4mm took nothing, since {why}"]


def test_dummy_weights_load(ranks):
    assert all(output.isfinite().all() for output in ranks[0]["dummy"])
