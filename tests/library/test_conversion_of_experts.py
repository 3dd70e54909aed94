"""Every class of experts in transformers."""

import importlib
import inspect
import re
import typing
from pathlib import Path

import pytest
import torch
from torch import nn

from mxfp4mm.models.conversion import dense_experts

from ..support.experts import dense_weights, random_routing
from ..support.models import transformers, with_rounded

MODELS = Path(transformers.__file__).parent / "models"
CLASSES = [
    (file.parent.name, name)
    for file in sorted(MODELS.glob("*/modeling_*.py"))
    for name in re.findall(r"^@use_experts_implementation.*\nclass (\w+)", file.read_text(), re.MULTILINE)
]


def _small_experts(family, name):
    """The class with its config's defaults, and three small experts."""
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    kind = getattr(module, name)
    config_kind = typing.get_type_hints(kind.__init__).get("config") or transformers.CONFIG_MAPPING[family]
    needed = [p for p in list(inspect.signature(kind).parameters.values())[1:] if p.default is p.empty]
    config = config_kind().get_text_config()
    for size in ("num_experts", "n_routed_experts", "moe_intermediate_size"):
        if not isinstance(vars(config).get(size, 0), int):  # Some have no default.
            vars(config)[size] = 3
    with torch.device("meta"):
        experts = kind(config, *[1] * len(needed))
    experts.config._experts_implementation, experts.num_experts = "batched_mm", 3
    for key, weight in zip(
        ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"), dense_weights(3, 64, 32), strict=True
    ):
        if hasattr(experts, key):
            weight = weight.mT if experts.is_transposed and weight.dim() == 3 else weight
            setattr(experts, key, nn.Parameter(weight.float().contiguous(), requires_grad=False))
    if not experts.has_gate:
        experts.up_proj = nn.Parameter(dense_weights(3, 64, 32)[0][:, :32].float(), requires_grad=False)
    return experts


def test_transformers_has_experts_to_try():
    assert {"GptOssExperts", "DeepseekV4Experts"} <= {name for _, name in CLASSES}


@pytest.mark.parametrize(("family", "name"), CLASSES, ids=[name for _, name in CLASSES])
def test_a_class_of_transformers_gives_its_own_results_unless_it_has_a_norm(family, name):
    dense = _small_experts(family, name)
    if getattr(dense, "has_post_expert_norm", False):
        with pytest.raises(ValueError, match="apply a norm"):
            dense_experts.quantize(dense, 16)
        return
    x, ids, weights = random_routing(8, 3, 2, torch.float16, 64)
    x *= 8  # Large enough to be clamped.
    theirs = with_rounded(dense, [""])(x.float(), ids, weights.float())
    assert (dense_experts.quantize(dense, 16)(x, ids, weights) - theirs).norm() <= 0.002 * theirs.norm()
