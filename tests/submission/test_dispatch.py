"""What `custom_kernel` refuses, what it remembers between calls, and which config it picks."""

import gc
import itertools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from triton.backends.compiler import GPUTarget

from mxfp4mm import submission
from mxfp4mm.bench import cases, offline
from mxfp4mm.kernels import hopper
from mxfp4mm.kernels.common.problem import Problem
from mxfp4mm.kernels.hopper import HopperDirect, HopperFused, HopperStaged
from mxfp4mm.submission import Gfx950, Portable

from ..support.inputs import assert_right, varied
from ..support.paths import card_with, dispatching

SHAPES = [(4, 64, 512), (16, 128, 7168), (200, 256, 1536)]


def _choose_hopper(m, n, k):
    return hopper.choose(Problem(m, n, k, n), alone=True)


def _bytes(*shape, device="cpu"):
    return torch.zeros(shape, dtype=torch.uint8, device=device)


def _bf16(*shape, device="cpu"):
    return torch.zeros(shape, dtype=torch.bfloat16, device=device)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": torch.zeros(2, 128)}, TypeError, "A must be torch.bfloat16, got torch.float32"),
        ({"a": None}, TypeError, "A must be a tensor"),
        ({"a": _bf16(128)}, ValueError, "A must have 2 dimensions"),
        ({"a": _bf16(2, 192)}, ValueError, "A has K=192, but B_shuffle .* K=128"),
        ({"codes": torch.zeros(64, 64, dtype=torch.int8)}, TypeError, "B_shuffle must be"),
        ({"codes": _bytes(64, 4, 16)}, ValueError, "B_shuffle must have 2 dimensions"),
        ({"codes": _bytes(64, 64, device="meta")}, ValueError, "B_shuffle is on meta"),
        ({"codes": _bytes(48, 64)}, ValueError, "B_shuffle has N=48"),
        ({"a": _bf16(2, 96), "codes": _bytes(64, 48)}, ValueError, "K=96; both must be multiples of 64"),
        ({"codes": _bytes(1, 64).expand(2**20, 64)}, ValueError, "below 2"),
        ({"scales": _bytes(64, 4)}, ValueError, r"B_scale_sh must be \[256, 8\], got \[64, 4\]"),
        ({"scales": torch.zeros(256, 8)}, TypeError, "B_scale_sh must be"),
    ],
)
def test_bad_arguments_are_named_before_any_plan(changes, error, message):
    good = {"a": _bf16(2, 128), "codes": _bytes(64, 64), "scales": _bytes(256, 8)}
    submission.multiply(**good)  # A remembered plan must not let the bad call through.
    with mock.patch.object(submission, "_build_plan") as build, pytest.raises(error, match=message):
        submission.multiply(**good | changes)
    build.assert_not_called()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_inputs_changed_in_place_and_results_still_held(device, shape):
    data, other = varied(*shape, seed=1, device=device), varied(*shape, seed=2, device=device)
    first = submission.custom_kernel(data)
    for tensor, new in zip(data, other, strict=True):
        tensor.view(torch.uint8).copy_(new.view(torch.uint8))
    assert_right(other, submission.custom_kernel(data))
    assert_right(varied(*shape, seed=1, device=device), first)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_threads_at_once(device, shape):
    inputs = [varied(*shape, seed=seed, device=device) for seed in range(4)]
    with dispatching(), ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(submission.custom_kernel, inputs * 4))
    for data, output in zip(itertools.cycle(inputs), outputs):
        assert_right(data, output)


@pytest.mark.parametrize(
    ("config", "field"),
    [
        (Gfx950(16, 3, 1, 1), "strips"),
        (Gfx950(8, 1, 1, 1), "block_m"),
        (Gfx950(16, 1, 3, 1), "waves"),
        (Gfx950(16, 1, 1, 0), "depth"),
        (Gfx950(16, 1, 1, 1, 0), "splits"),
        (Portable(16, 96, 128, 4, 1), "block_n"),
        (Portable(16, 64, 16, 4, 1), "block_k"),
        (Portable(16, 64, 128, 4, 0), "splits"),
        (HopperDirect(8, 128, 8), "block_n"),
        (HopperFused(24, 64, 1), "block_m"),
        (HopperFused(16, 256, 1), "block_n"),
        (HopperFused(16, 64, 0), "splits"),
        (HopperStaged(16, 32, 2, 1, 3), "block_n"),
        (HopperStaged(16, 64, 4, 1, 3), "slices"),
        (HopperStaged(16, 192, 2, 1, 3), "slices"),
        (HopperStaged(16, 64, 1, 1, 1), "stages"),
    ],
    ids=str,
)
def test_a_config_refuses_what_it_cannot_serve(config, field):
    with pytest.raises(ValueError, match=f"cannot serve this shape: {field} must be"):
        offline.plan_of(config, (4, 64, 512))


def test_the_fused_kernel_refuses_a_k_that_it_cannot_hold():
    with pytest.raises(ValueError, match="shared memory holds K=4096"):
        offline.plan_of(HopperFused(64, 64, 2), (64, 64, 4096))


def test_the_hopper_choice_follows_the_cards_size():
    def warps(multiprocessors):
        with card_with(multiprocessors):
            config = _choose_hopper(64, 4096, 14336)
        return 64 // config.block_m * 4096 // config.block_n * config.splits * config.warps

    assert warps(78) <= 8 * 78 < warps(132)


def test_both_tables_hold_the_ten_shapes():
    shapes = {case.shape for case in cases.RANKED + cases.TESTED}
    assert submission.GFX950_TABLE.keys() == hopper.HOPPER_TABLE.keys() == shapes


@pytest.mark.parametrize(
    ("target", "path"),
    [
        (offline.HOPPER, str(_choose_hopper(4, 2880, 512))),
        (offline.GFX950, str(submission.GFX950_TABLE[4, 2880, 512])),
        (GPUTarget("cuda", 80, 32), "Portable"),
        (GPUTarget("cuda", 100, 32), "Portable"),
        (GPUTarget("hip", "gfx942", 64), "Portable"),
    ],
    ids=lambda value: str(getattr(value, "arch", "")),
)
def test_the_path_follows_tritons_target(target, path):
    launches = []
    unchecked = dispatching(_gfx950_fault=lambda *_: "", _is_capturing=lambda _: False)
    with unchecked, offline.standing_in(target, launches.append):
        plan, _ = submission._build_plan(torch.device("cuda"), 4, 2880, 512, False)
        plan.run(_bf16(4, 512), _bytes(2880, 256), _bytes(3072, 16))
    assert plan.path.startswith(path)
    assert [launch.metadata.target for launch in launches] == [target]


@pytest.mark.parametrize("choose", [_choose_hopper, submission.native_gfx950, submission.choose_portable])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (2880, 2880), (28672, 4096), (2112, 7168), (64, 64)])
def test_every_m_needs_few_configs(choose, n, k):
    assert len({choose(m, n, k) for m in range(1, 4097)}) <= 10


def test_remembered_plans_are_bounded_and_hold_no_tensors():
    codes, scales = _bytes(64, 32), _bytes(256, 8)
    with dispatching(_MOST_PLANS=16):
        for m in range(100):
            submission.multiply(_bf16(m, 64), codes, scales)
        assert len(submission._plans) == 16
        gc.collect()
        assert not [x for x in gc.get_objects() if type(x) is torch.Tensor and x.shape == (99, 64)]
