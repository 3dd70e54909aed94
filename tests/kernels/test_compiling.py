"""What is compiled side by side is what serving later asks for."""

import gc
import time
from functools import partial

import pytest
import torch
import triton
import triton.language as tl

from mxfp4mm import Gate, submission
from mxfp4mm.bench import offline
from mxfp4mm.kernels import hopper
from mxfp4mm.kernels.common import compiling
from mxfp4mm.kernels.common.problem import Problem
from mxfp4mm.kernels.moe import plan
from mxfp4mm.kernels.moe.problem import Mixture


@pytest.fixture
def compiled(monkeypatch):
    """The names of the kernels that Triton lacks when asked, on a Hopper that is not here."""
    names = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda src, **_: names.append(src.name))
    monkeypatch.setattr(submission, "hopper_fault", lambda: "")
    return names


def test_linear_layers_compile_nothing_afterwards(compiled):
    """Layers of all sizes share their kernels, but no other test has these types."""
    problems = [Problem(m, 192, 448, 192, torch.float16, 16, torch.float64) for m in (1, 2, 16)]
    with offline.standing_in(offline.HOPPER, print):
        compiling.compile_together(partial(hopper.choose(problem).plan, problem) for problem in problems)
    ahead = list(compiled)
    for problem in problems:
        assert offline.compile_problem(offline.HOPPER, hopper.choose(problem), problem)
    assert compiled == ahead != []


def test_experts_compile_nothing_afterwards(compiled):
    mixtures = [Mixture(tokens, 2, 6, 6, 192, 448, Gate("silu"), False) for tokens in (1, 40)]
    with offline.standing_in(offline.HOPPER, print):
        compiling.compile_together(partial(plan.build, each, hopper.choose_experts(each)) for each in mixtures)
    ahead = list(compiled)
    for mixture in mixtures:
        assert offline.compile_experts(offline.HOPPER, mixture)
    assert compiled == ahead != []


def test_a_finalizer_that_lets_other_threads_run_fails_no_compile(compiled, monkeypatch):
    def let_others_run(*_):
        time.sleep(1e-3)

    monkeypatch.setattr(triton.knobs.compilation, "always_compile", True)
    problems = [Problem(1, 192, k, 192) for k in (576, 704)]
    gc.callbacks.append(let_others_run)
    try:
        with offline.standing_in(offline.HOPPER, print):
            compiling.compile_together((partial(hopper.choose(each).plan, each) for each in problems), cores=2)
    finally:
        gc.callbacks.remove(let_others_run)
    assert len(compiled) == len(problems)


def test_hoppers_kernels_keep_their_fmas_whatever_tritons_default(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    problem = Problem(1, 192, 832, 192)
    (launch,) = offline.compile_problem(offline.HOPPER, hopper.choose(problem), problem)
    assert launch.metadata.enable_fp_fusion


def test_a_failure_leaves_later_plans_able_to_run():
    problem = Problem(1, 192, 320, 192, activation_bits=16)
    with pytest.raises(ZeroDivisionError):
        compiling.compile_together([lambda: 1 / 0])
    assert gc.isenabled()
    assert offline.compile_problem(offline.HOPPER, hopper.choose(problem), problem)


@triton.jit
def _broken_kernel():
    tl.static_assert(False, "this kernel cannot compile")


def test_a_kernel_that_fails_to_compile_does_not_stop_the_next():
    problem = Problem(1, 192, 320, 192, activation_bits=16)
    with offline.standing_in(offline.HOPPER, print):
        with pytest.raises(triton.CompilationError, match="cannot compile"):
            compiling.compile_together([lambda: compiling.compile_launcher(_broken_kernel, (1, 1, 1), (), ())])
        compiling.compile_together([lambda: hopper.choose(problem).plan(problem)])
    assert offline.compile_problem(offline.HOPPER, hopper.choose(problem), problem)
