"""DeepSeek-V4's experts on two ranks that each have their own tokens, against float64."""

import json

import pytest
import torch
from safetensors.torch import save_file

from benchmarks import random_models
from mxfp4mm.bench import expected

from ..engines.ranks import needs_vllm, reports
from .test_experts import LAYERS

pytestmark = needs_vllm

EXPERTS, HIDDEN, INNER, TOKENS = 6, 128, 64, (5, 9)
PLACEMENTS = [[0, 1, 2, 3, 4, 5, 0, 1], [5, 4, 4, 0, 3, 2, 1, 3]]  # the expert in each rank's four places
_CONFIG, _, _GATE = LAYERS["deepseek_v4_fp8"]


def rank_inputs(rank):
    generator = torch.Generator().manual_seed(rank)
    x = torch.randn((TOKENS[rank], HIDDEN), generator=generator) * 50
    return x.bfloat16(), torch.randint(1000, (TOKENS[rank],), generator=generator)


def routes_of(tokens):
    first = tokens % EXPERTS
    ids = torch.stack([first, (first + 1 + tokens % 5) % EXPERTS], 1)
    return ids.int(), torch.stack([tokens / 1000, 1 - tokens / 1000], 1)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("parallel")
    (root / "config.json").write_text(json.dumps(_CONFIG | {"dtype": "bfloat16"}))
    up, down = (
        random_models.random_mxfp4(EXPERTS, *shape, device="cpu") for shape in ((2 * INNER, HIDDEN), (HIDDEN, INNER))
    )
    tensors = {}
    for expert in range(EXPERTS):
        for kind, of_up, of_down in zip(("weight", "weight_scale"), up, down, strict=True):
            for name, tensor in zip(("gate", "up", "down"), (*of_up[expert].chunk(2), of_down[expert]), strict=True):
                tensors[f"{expert}.{name}_proj.{kind}"] = tensor.clone()
    save_file(tensors, root / "experts.safetensors")

    def fault(output, rank):
        x, tokens = rank_inputs(rank)
        gate = lambda rows: _GATE(*rows.chunk(2, 1))  # noqa: E731
        return expected.experts_fault(output, x, *routes_of(tokens), (*up, None), (*down, None), gate, 16)

    return reports("vllm.parallel_rank", root), fault


@pytest.mark.parametrize("split", ["data", "data and expert"])
def test_each_token_gets_the_experts_of_its_own_id(served, split):
    ranks, fault = served
    assert [fault(report[split], rank) for rank, report in enumerate(ranks)] == ["", ""]
    assert "vllm.models.deepseek_v41.quant_config" in ranks[0]["config"]


def test_the_load_balancer_may_copy_and_move_experts(served):
    ranks, fault = served
    assert [fault(output, rank) for rank, report in enumerate(ranks) for output in report["balanced"]] == [""] * 4


def test_the_ranks_results_in_the_batched_layout_add_up(served):
    ranks, fault = served
    names, outputs = zip(*(report["batched"] for report in ranks), strict=True)
    assert (names, fault(sum(output.double() for output in outputs), 0)) == (("BatchedExperts",) * 2, "")
