"""`Routing`, against a plain ranking in float64."""

import functools

import pytest
import torch

import mxfp4mm
from mxfp4mm.kernels.moe.router import Routing, route

from ..support.modes import ANY_LAYER

everywhere = pytest.mark.parametrize("run", ANY_LAYER)
MODELS = {
    "gpt-oss": (Routing(4), 32, False),
    "qwen3": (Routing(8, renormalize=False), 128, False),
    "deepseek-v4": (Routing(6, scoring="sqrtsoftplus", scale=1.5), 384, True),
    "kimi-k3": (Routing(16, scoring="sigmoid", groups=1), 896, True),
    "deepseek-v3": (Routing(8, scoring="sigmoid", scale=2.5, groups=8, top_groups=4), 256, True),
    "awkward": (Routing(3, groups=3, top_groups=2), 15, False),
    "one": (Routing(1, scoring="sigmoid"), 3, False),
}


def _both(routing, *arguments):
    return torch.stack([x.double() for x in route(routing, *arguments)])


def _wanted(routing, logits, bias):
    scores = {
        "softmax": logits.softmax(0),
        "sigmoid": logits.sigmoid(),
        "sqrtsoftplus": logits.exp().log1p().sqrt(),
    }[routing.scoring].tolist()
    merits = [score + (0 if bias is None else bias[expert].item()) for expert, score in enumerate(scores)]
    groups = torch.arange(len(scores)).view(routing.groups or 1, -1).tolist()
    groups.sort(key=lambda group: -sum(sorted(merits[expert] for expert in group)[-1 if bias is None else -2 :]))
    eligible = sorted(expert for group in groups[: routing.top_groups] for expert in group)
    ids = sorted(eligible, key=lambda expert: -merits[expert])[: routing.top_k]
    total = sum(scores[expert] for expert in ids) if routing.renormalize else 1
    return ids, [scores[expert] / total * routing.scale for expert in ids]


@everywhere
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_best_experts_in_order_and_of_equals_the_first(run, model, dtype):
    (routing, experts, is_biased), generator = MODELS[model], torch.Generator().manual_seed(0)
    logits = (torch.randn((3, experts), generator=generator) * 4).round().div(2).to(dtype)
    logits[2] = 1
    bias = torch.randint(-3, 1, (experts,), generator=generator) * 0.37 if is_biased else None
    ids, weights = run(functools.partial(_both, routing), logits, bias)
    wanted = [_wanted(routing, row, bias) for row in logits.double()]
    assert ids.tolist() == [each[0] for each in wanted]
    torch.testing.assert_close(weights, torch.tensor([each[1] for each in wanted]).double(), rtol=1e-5, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("experts", "top_k"), [(129, 1), (256, 6), (512, 10), (896, 16), (2048, 8), (4096, 8)])
def test_many_experts_whose_best_tie_crowd_or_lie_anywhere(experts, top_k):
    """On Hopper these rows have from `top_k` candidates to far more than a list holds."""
    generator, routing, rows = torch.Generator().manual_seed(0), Routing(top_k, scoring="sigmoid"), []
    for levels in (2, 16, 256, 2048):
        rows.append(torch.randint(levels, (16, experts), generator=generator) / levels - 2)
    for columns in range(1, 9):
        rows.append(rows[3] + 2 * (torch.arange(experts) % 32 < columns))
    for ties in range(28, 37):
        rows.append(rows[3].where(torch.rand((16, experts), generator=generator).argsort(1) >= ties, 1))
    logits, bias = torch.cat(rows), torch.full((experts,), -0.25)  # Merits of both signs.
    ids, weights = route(routing, logits.cuda(), bias.cuda())
    wanted = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    assert torch.equal(ids.cpu().long(), wanted)
    scores = logits.sigmoid().gather(1, wanted)
    torch.testing.assert_close(weights.cpu(), scores / scores.sum(1, keepdim=True), rtol=1e-5, atol=0)


@everywhere
@pytest.mark.parametrize("experts", [32, 256])
def test_padding_chooses_nothing_and_nan_chooses_distinct_experts(run, experts):
    logits, is_padding = torch.full((2, experts), torch.nan), torch.tensor([True, False])
    ids, weights = run(functools.partial(_both, Routing(4)), logits, None, is_padding)
    assert (ids.tolist(), weights.count_nonzero()) == ([[-1] * 4, [0, 1, 2, 3]], 0)


def test_the_public_function_compiles_gives_gradients_and_names_mistakes(device):
    logits = torch.randn((2, 3, 8), generator=torch.Generator().manual_seed(0)).to(device)
    best = logits.topk(2)
    for function in (mxfp4mm.route, torch.compile(mxfp4mm.route, fullgraph=True, backend="aot_eager")):
        ids, weights = function(logits, 2)
        assert torch.equal(ids, best.indices)
        assert torch.allclose(weights, best.values.softmax(2))
    logits.requires_grad_()
    results = mxfp4mm.route(logits, 2)[1], logits.topk(2).values.softmax(2)
    assert torch.allclose(*(torch.autograd.grad(each[..., 0].sum(), logits)[0] for each in results), atol=1e-6)
    with pytest.raises(ValueError, match="top_k=9 is more than"):
        mxfp4mm.route(logits, 9)
    with pytest.raises(ValueError, match=r"bias must be \[8\]"):
        mxfp4mm.route(logits, 2, bias=logits[0])
