"""A server's plans are checked while it warms up, and a wrong one is not used."""

import logging
from unittest import mock

import pytest
import torch

from mxfp4mm import Gate
from mxfp4mm.kernels import dispatch
from mxfp4mm.kernels.common.problem import Problem
from mxfp4mm.kernels.moe import dispatch as moe
from mxfp4mm.kernels.moe.problem import Mixture
from mxfp4mm.kernels.moe.router import Routing
from mxfp4mm.serving import trials, warmup
from mxfp4mm.serving.report import Report
from mxfp4mm.serving.rounding import as_served, unrounded_tokens
from mxfp4mm.serving.settings import Switch

from ..library.test_routing import MODELS
from ..support.modes import ANY_LAYER
from ..support.paths import dispatching, needs_hopper

_MIXTURE = Mixture(40, 2, 6, 12, 128, 96, Gate(), False, id_type=torch.int32, down_bias_type=torch.bfloat16)
LAYERS = {
    "linear": (trials.linear_trials, Problem(20, 128, 192, 100, torch.float16, 16, torch.float16)),
    "linear-repacked": (trials.linear_trials, Problem(70, 64, 192, 64, activation_bits=16, layout="repacked")),
    "linear-8": (trials.linear_trials, Problem(20, 128, 192, 128, activation_bits=8)),
    "experts": (trials.experts_trials, _MIXTURE),
    "experts-8": (trials.experts_trials, _MIXTURE._replace(activation_bits=8, layout="spread")),
    "adapted": (trials.experts_trials, _MIXTURE._replace(is_adapted=True, layout="repacked")),
    "batched": (
        trials.experts_trials,
        _MIXTURE._replace(capacity=40, weight_type=None, activation_bits=8, is_fp8=True),
    ),
}


def _verdicts(like, name):
    trials_for, longest = LAYERS[name]
    return torch.stack([trial.is_right() for trial in trials_for(like.device, longest)])


@pytest.mark.parametrize("run", ANY_LAYER)
@pytest.mark.parametrize("name", LAYERS)
def test_sound_plans_pass(run, name):
    assert run(_verdicts, torch.zeros(1), name).all()


@pytest.mark.parametrize(("tokens", "bits"), [(18, {16}), (400, {8, 16})])
def test_8_bits_warm_just_the_plans_that_they_will_serve_with(tokens, bits):
    def kind(mixture, config):
        return mixture.activation_bits, config._replace(handed=0)

    longest = _MIXTURE._replace(tokens=tokens, activation_bits=8)
    served = [as_served(longest._replace(tokens=count)) for count in range(1, tokens + 1)]
    with (
        mock.patch.object(trials, "architecture_of", return_value="cuda:90"),
        mock.patch.object(moe, "architecture_of", return_value="cuda:90"),
        mock.patch.multiple(dispatch, _distrust="", hopper_fault=str),
    ):
        warmed = {kind(*trial.build.args) for trial in trials.experts_trials(torch.device("cpu"), longest)}
        assert warmed == {kind(mixture, moe.choose(mixture, "cuda:90")) for mixture in served}
    assert {of_kind[0] for of_kind in warmed} == bits


@pytest.mark.parametrize(
    ("sizes", "most"),
    [
        ((6, 256, 256, 4096, 512), 11),
        ((6, 256, 256, 4096, 1024), 5),
        ((6, 256, 256, 4096, 64), 192),
        ((2, 8, 8, 6144, 16384), 1),
    ],
    ids=["DeepSeek-V4 over four", "over two", "tiny experts", "two huge experts"],
)
def test_a_larger_layer_rounds_smaller_batches(sizes, most):
    longest = Mixture(8192, *sizes, Gate(), False, activation_bits=8)
    bits = [as_served(longest._replace(tokens=tokens)).activation_bits for tokens in range(1, 400)]
    assert bits == [16] * most + [8] * (399 - most)
    assert unrounded_tokens(longest) == most
    assert unrounded_tokens(longest._replace(tokens=4)) == min(most, 4)
    assert unrounded_tokens(longest._replace(is_fp8=True)) == 0


def _spoiling(plan_for):
    """Its plans lose one row's results."""

    def spoilt(*problem):
        def run(batch, up, down, out, scratch):
            plan_for(*problem)(batch, up, down, out, scratch)
            out.flatten(0, -2)[0] /= 2

        return run

    return spoilt


@pytest.mark.parametrize("name", ["experts", "batched"])
def test_a_plan_with_one_wrong_row_fails(name):
    with mock.patch.object(moe, "plan_for", _spoiling(moe.plan_for)):
        assert not _verdicts(torch.zeros(1), name).any()


def _routers_verdicts(device, dtype, routing, experts, is_biased):
    found = trials.router_trials(torch.device(device), (routing, experts, dtype, torch.float32 if is_biased else None))
    return torch.stack([trial.is_right() for trial in found])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_a_sound_top_k_passes(device, model, dtype):
    assert _routers_verdicts(device, dtype, *MODELS[model]).all()


@pytest.mark.parametrize("spoilt", [0, 1], ids=["id", "weight"])
def test_a_top_k_with_one_wrong_choice_fails(spoilt):
    def route(*arguments, route=trials.route):
        (choices := route(*arguments))[spoilt][-1, -1] += 1
        return choices

    with mock.patch.object(trials, "route", route):
        assert not _routers_verdicts("cpu", torch.float32, Routing(4), 32, False).any()


def test_after_a_wrong_result_no_plan_uses_hoppers_kernels_and_the_log_says_so(caplog):
    def two_trials(*_):
        return [trials.Trial(name, int, lambda name=name: name == "sound") for name in ("sound", "split")]

    def warm(is_strict):
        report = Report(Switch("S", True, is_strict, False, None), "vLLM", logging.getLogger())
        report.warm_up("experts", torch.device("cpu"), two_trials, is_strict)

    with (
        mock.patch.object(warmup, "architecture_of", return_value="cuda:90"),
        mock.patch.multiple(dispatch, _distrust="", hopper_fault=str),
    ):
        assert dispatch.has_hopper_kernels("cuda:90")
        warm(is_strict=False)
        assert not dispatch.has_hopper_kernels("cuda:90")
        dispatch._distrust = ""
        with pytest.raises(RuntimeError, match="split gave wrong results"):
            warm(is_strict=True)
    assert [
        (record.levelname, "portable kernels, since split gave wrong" in record.message) for record in caplog.records
    ] == [("WARNING", True)]


@pytest.mark.gpu
@needs_hopper
def test_a_clusters_launch_that_does_nothing_is_caught():
    device, longest = torch.device("cuda", 0), Problem(64, 1024, 2048, 1024, activation_bits=8)
    with dispatching(), mock.patch.object(dispatch, "_distrust", ""), mock.patch.object(warmup, "_warmed", set()):
        assert not warmup.warm_up(device, trials.linear_trials, longest).fault
        with mock.patch("mxfp4mm.kernels.common.compiling._in_clusters", return_value=mock.Mock()):
            assert "splits=2" in warmup.warm_up(device, trials.linear_trials, longest._replace(m=32)).fault
        assert dispatch.plan_for(device, longest).path.startswith("General")
