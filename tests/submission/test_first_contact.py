"""On gfx950 a native kernel is checked once, and gives way to the portable one if it fails."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch

from mxfp4mm import ops, submission
from mxfp4mm.bench import entry
from mxfp4mm.bench.cases import Case

from ..support.inputs import assert_right, varied
from ..support.paths import HAS_GPU, dispatching, needs_runner_triton
from ..support.simulator.device import SimulatedGpu

pytestmark = needs_runner_triton

NATIVE, PORTABLE = "_gfx950_kernel", "_portable_kernel"


def _launched(gpu, m=3):
    data, before = varied(m, 64, 128), len(gpu.launches)
    assert_right(data, submission.custom_kernel(data))
    return [launch.name for launch in gpu.launches[before:]]


def _wrong_scale_byte(launch, lines):
    return (
        [line.replace("op_sel_hi:[0,0,0]", "op_sel_hi:[0,1,0]") for line in lines] if launch.name == NATIVE else lines
    )


@contextlib.contextmanager
def _broken(cause):
    with dispatching(), SimulatedGpu(edit=_wrong_scale_byte if cause == "differs" else None).running(submission) as gpu:
        failing = mock.Mock(**{"warmup.side_effect": RuntimeError("no such instruction")})
        with mock.patch.object(submission, NATIVE, failing) if cause != "differs" else contextlib.nullcontext():
            yield gpu


def test_one_check_serves_every_m_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    with dispatching(), SimulatedGpu().running(submission) as gpu, warnings.catch_warnings():
        warnings.simplefilter("error")
        assert _launched(gpu) == [PORTABLE, NATIVE, NATIVE]
        assert _launched(gpu) == _launched(gpu, m=1) == [NATIVE]
    assert len({launch.metadata.hash for launch in gpu.launches if launch.name == NATIVE}) == 1
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("cause", ["differs", "does not run: no such instruction"])
def test_a_bad_kernel_warns_once_and_the_portable_one_serves(cause):
    with _broken(cause) as gpu:
        with pytest.warns(UserWarning, match=cause) as caught:
            launches = _launched(gpu)[-1:] + _launched(gpu) + _launched(gpu, m=1)
        assert launches == [PORTABLE] * 3
        assert len(caught) == 1


@pytest.mark.skipif(HAS_GPU, reason="the commands would put their inputs on the real GPU")
def test_check_and_bench_count_a_fallback_as_a_failure():
    with _broken("differs"), pytest.warns(UserWarning, match="differs"):
        verdict = entry.judge(submission, Case(3, 64, 128))
    assert not verdict.passed
    assert verdict.path.startswith("Portable")
    assert verdict.path.endswith("a fallback")
    assert "fell back" in verdict.message


def test_the_kernel_with_a_bias_is_checked_apart():
    data = varied(3, 64, 128)
    with dispatching(), SimulatedGpu().running(submission) as gpu:
        _launched(gpu)
        for _ in range(2):
            ops.dense._matmul(data[0], *data[3:], torch.ones(64))
    assert [launch.name for launch in gpu.launches[3:]] == [PORTABLE, NATIVE, NATIVE, NATIVE]


def test_no_check_runs_during_a_graph_capture():
    capturing = mock.Mock(return_value=True)
    with dispatching(_is_capturing=capturing), SimulatedGpu().running(submission) as gpu:
        assert _launched(gpu) == [PORTABLE]
        capturing.return_value = False
        assert _launched(gpu) == [PORTABLE, NATIVE, NATIVE]
        capturing.return_value = True
        assert _launched(gpu, m=2) == [NATIVE]
