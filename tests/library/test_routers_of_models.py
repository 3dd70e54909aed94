"""transformers' routers, beside experts that we took."""

import copy
import pickle
from unittest import mock

import pytest
import torch

import mxfp4mm
from mxfp4mm.models.conversion import routers

from ..support.models import small

_SOME_OF_MANY = {"num_experts_per_tok": 3, "num_hidden_layers": 1}
# The router's name, the family, and what changes in its config.
TAKEN = [
    ("router", "gpt_oss", {"num_local_experts": 32}),
    ("gate", "qwen3_moe", {"num_experts": 40, "norm_topk_prob": True}),
    ("gate", "qwen3_moe", {"num_experts": 40, "norm_topk_prob": False}),
    ("gate", "mixtral", {"num_local_experts": 8}),
]


def _router(name, kind, changes, **options):
    model = mxfp4mm.convert(small(kind, **_SOME_OF_MANY | changes), **options)
    return getattr(model.model.layers[0].mlp, name)


def _tokens(device="cpu"):
    return 4 * torch.randn((500, 64), generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)


@pytest.fixture
def calls():
    """Those of our top-k, as if a graph were being captured, on the CPU too."""
    is_plain = routers.is_plain_call
    with (
        mock.patch.object(routers, "route", wraps=routers.route) as route,
        mock.patch("torch.cuda.is_current_stream_capturing", return_value=True),
        mock.patch.object(routers, "is_plain_call", lambda x, *rest: not x.is_cuda or is_plain(x, *rest)),
    ):
        yield route


@pytest.mark.parametrize(("name", "kind", "changes"), TAKEN)
@torch.no_grad()
def test_a_softmax_router_gives_what_its_own_code_does(name, kind, changes, device, calls):
    router, x = _router(name, kind, changes).to(device), _tokens(device)
    calls.reset_mock()
    (logits, weights, ids), theirs = router(x), type(router).forward(router, x)
    assert calls.call_count == 1
    torch.testing.assert_close((logits, weights), theirs[:2])
    if logits.is_cuda:  # The CPU's `topk` breaks ties anyhow.
        assert torch.equal(ids.sort().values, theirs[2].sort().values)
    assert torch.equal(logits.gather(1, ids), logits.gather(1, theirs[2]))


@pytest.mark.parametrize("kind", ["deepseek_v3", "deepseek_v4"])
def test_other_routers_stay(kind):
    model = mxfp4mm.convert(small(kind, num_experts_per_tok=2))
    assert "forward" not in vars(model.model.layers[-1].mlp.gate)


def test_so_does_one_beside_dense_experts():
    assert "forward" not in vars(_router(*TAKEN[0], experts=False))


@pytest.mark.parametrize("change", [{"top_k": 2}, {"norm_topk_prob": False}, {"training": True}], ids=str)
@torch.no_grad()
def test_a_router_that_was_changed_runs_its_own_code(change, calls):
    vars(router := _router(*TAKEN[1])).update(change)
    calls.reset_mock()
    torch.testing.assert_close(router(_tokens()), type(router).forward(router, _tokens()))
    assert not calls.called


@torch.no_grad()
def test_outside_a_graph_it_runs_its_own_code_and_loads_our_kernel_once(calls):
    router = _router(*TAKEN[0])
    calls.reset_mock()
    routers._load_kernel.cache_clear()
    with mock.patch("torch.cuda.is_current_stream_capturing", return_value=False):
        outputs = [router(_tokens()) for _ in range(2)]
    torch.testing.assert_close(outputs, [type(router).forward(router, _tokens())] * 2)
    assert [call.args[1].shape for call in calls.call_args_list] == [(1, 32)]


@pytest.mark.gpu
@pytest.mark.usefixtures("calls")
def test_a_router_keeps_its_gradients():
    router = _router(*TAKEN[0]).cuda()
    router(_tokens("cuda"))[1][:, 0].sum().backward()
    assert router.weight.grad.any()


@pytest.mark.gpu
@torch.no_grad()
def test_a_graph_holds_our_top_k():
    router, x, graph = _router(*TAKEN[0]).cuda(), _tokens("cuda"), torch.cuda.CUDAGraph()
    theirs = router(x)
    with mock.patch.object(routers, "route", wraps=routers.route) as route, torch.cuda.graph(graph):
        ours = router(x)
    graph.replay()
    assert route.call_count == 1
    torch.testing.assert_close((ours[1], ours[2].sort().values), (theirs[1], theirs[2].sort().values))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda router: pickle.loads(pickle.dumps(router))])
@torch.no_grad()
def test_a_copy_uses_its_own_weights(copied, calls):
    twin = copied(router := _router(*TAKEN[1]))
    twin.weight.neg_()
    calls.reset_mock()
    assert torch.equal(twin(_tokens())[0], -router(_tokens())[0])
    assert calls.call_count == 2


def test_a_loaded_models_routers_are_taken_too(tmp_path):
    mxfp4mm.save(mxfp4mm.convert(small("gpt_oss")), tmp_path)
    assert mxfp4mm.from_pretrained(tmp_path).model.layers[0].mlp.router.forward.func is routers.forward
