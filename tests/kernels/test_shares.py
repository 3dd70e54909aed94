"""The division of a multiply into whole tiles and splits of K."""

import dataclasses

import pytest
import torch

import mxfp4mm
from mxfp4mm.bench import expected, offline
from mxfp4mm.kernels.common.problem import Problem
from mxfp4mm.kernels.hopper import HopperPersistent, HopperStaged

from ..support.paths import needs_hopper


@pytest.mark.parametrize(
    ("config", "shape", "whole_tiles", "work_tiles"),
    [
        (HopperPersistent(256, 2), (2048, 5120, 17408), 264, 376),
        (HopperPersistent(256, 2), (256, 132 * 128, 4096), 132, 132),
        (HopperPersistent(256, 8), (256, 128, 320), 0, 3),
        (HopperStaged(16, 64, 1, 8, 3, last_wave=True), (16, 34816, 5120), 528, 656),
        (HopperStaged(16, 64, 1, 8, 3), (16, 34816, 5120), 0, 4352),
        (HopperStaged(16, 64, 2, 3, 3), (16, 64, 256), 1, 1),
    ],
    ids=str,
)
def test_only_the_last_wave_is_split_and_no_split_is_empty(config, shape, whole_tiles, work_tiles, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # An H100's size then stands in.
    work = config.work(Problem(*shape, shape[1], activation_bits=16))
    assert (work.whole_tiles, work.work_tiles) == (whole_tiles, work_tiles)


@pytest.mark.runner_triton
@pytest.mark.parametrize(
    ("config", "n", "clusters", "adds"),
    [
        (HopperStaged(16, 64, 1, 1, 3), 640, 10, False),
        (HopperStaged(16, 64, 1, 2, 3), 640, 10, False),
        (HopperStaged(16, 64, 1, 4, 3), 640, 40, True),
        (HopperStaged(16, 64, 1, 2, 3, last_wave=True), 142 * 64, 76, False),
        (HopperPersistent(16, 2), 198 * 128, 66, False),
        (HopperPersistent(16, 2), 199 * 128, 132, True),  # Some blocks would have two split shares.
    ],
    ids=str,
)
def test_two_splits_run_as_a_pair_and_need_no_launch_to_add_them(config, n, clusters, adds, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    launches = offline.compile_problem(
        offline.HOPPER, config, Problem(16, n, 1024, n, torch.float16, 16, torch.float16)
    )
    assert (launches[-1].name == "add_partials_kernel") == adds
    assert launches[-1 - adds].grid == (clusters, 1, 1)


def _check_repeated_calls(config, problem):
    (m, n, k), width = problem.shape, problem.width
    draw = {"device": "cuda", "generator": torch.Generator("cuda").manual_seed(m)}
    a, bias = (torch.randn(shape, dtype=problem.dtype, **draw) for shape in ((m, k), (width,)))
    codes = torch.randint(0, 256, (n, k // 2), dtype=torch.uint8, **draw)
    scales = torch.randint(118, 123, (n, k // 32), dtype=torch.uint8, **draw)
    scales[::293, -1] = 135  # Some shares turn to the general decoder, and keep their partners waiting.
    run, weight = config.plan(problem._replace(bias_type=bias.dtype)).run, mxfp4mm.pack(codes, scales)
    run(-a, *weight, bias)  # Stale partials would then be wrong.
    outputs = [run(a, *weight, bias) for _ in range(20)]
    assert not expected.fault(outputs[0], a, codes[:width], scales[:width], bias, problem.activation_bits)
    assert all(torch.equal(output, outputs[0]) for output in outputs)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("splits", [2, 11])
@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 576), (torch.float16, 571)], ids=["bf16", "fp16"])
@pytest.mark.parametrize(
    "config",
    [
        *(HopperStaged(*tile, 1, 2) for tile in [(8, 64, 2), (16, 512, 1), (40, 64, 2), (64, 256, 1), (128, 128, 2)]),
        HopperStaged(104, 192, 1, 1, 2),
        *map(HopperPersistent, (16, 144, 192, 208, 256)),
    ],
    ids=str,
)
def test_every_kind_of_tile_adds_its_splits(config, dtype, width, splits):
    problem = Problem(2 * config.block_m - 5, 576, 2752, width, dtype, 16)
    _check_repeated_calls(dataclasses.replace(config, splits=splits), problem)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(("k", "width"), [(448, 4160), (1344, 4153), (2880, 4104)])
@pytest.mark.parametrize(
    ("config", "m", "bits"),
    [
        (HopperPersistent(208, 2), 1000, 16),
        (HopperPersistent(256, 7), 1290, 16),
        (HopperStaged(256, 128, 1, 2, 4, last_wave=True), 1290, 8),
        (HopperStaged(160, 192, 1, 2, 4, last_wave=True), 1000, 16),
        (HopperStaged(64, 64, 1, 6, 3, last_wave=True), 130, 16),
        (HopperStaged(8, 64, 2, 3, 4, last_wave=True), 17, 8),
    ],
    ids=str,
)
def test_whole_and_split_tiles_together_give_the_same_right_bits_each_time(config, m, bits, k, width):
    problem = Problem(m, 4160, k, width, activation_bits=bits)
    assert config.work(problem).whole_tiles > 0
    assert config.work(problem).split_tiles > 0
    _check_repeated_calls(config, problem)
