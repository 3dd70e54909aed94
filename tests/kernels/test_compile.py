"""Everything compiles for its own target, on whichever Triton runs the tests."""

import collections
import subprocess
import sys

import pytest
import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget

from mxfp4mm import submission
from mxfp4mm.bench import offline, resources
from mxfp4mm.cli import tune
from mxfp4mm.kernels import hopper
from mxfp4mm.kernels.common.problem import Problem
from mxfp4mm.kernels.hopper import HOPPER_TABLE, HopperDirect, HopperStaged
from mxfp4mm.kernels.portable.linear import choose_general
from mxfp4mm.submission import GFX950_TABLE, Aiter

AMPERE, MI300 = GPUTarget("cuda", 80, 32), GPUTarget("hip", "gfx942", 64)
OTHER_SHAPES = [(1, 2880, 2880), (48, 4096, 14336), (4096, 4096, 4096)]
CONFIGS = [
    *((offline.HOPPER, shape, config) for shape, config in HOPPER_TABLE.items()),
    *(
        (offline.GFX950, shape, config)
        for shape in GFX950_TABLE
        for config in submission.gfx950_candidates(*shape)
        if config != Aiter()
    ),
    *((offline.HOPPER, shape, hopper.choose(Problem(*shape, shape[1]), alone=True)) for shape in OTHER_SHAPES),
    *((offline.GFX950, shape, submission.native_gfx950(*shape)) for shape in OTHER_SHAPES),
    *((offline.GFX950, shape, submission.choose_portable(*shape, scaled_dot=True)) for shape in OTHER_SHAPES),
    (offline.HOPPER, OTHER_SHAPES[0], submission.choose_portable(*OTHER_SHAPES[0])),
    (offline.HOPPER, (16, 320, 2880), HopperStaged(16, 128, 2, 3, 3)),
    (offline.HOPPER, (300, 320, 2880), HopperStaged(256, 128, 1, 2, 3)),
]


@pytest.mark.parametrize(
    ("target", "shape", "config"), CONFIGS, ids=[f"{t.arch}-{shape}-{type(c).__name__}" for t, shape, c in CONFIGS]
)
@pytest.mark.shared_out
def test_compiles_without_spills(target, shape, config):
    launches = offline.compile_launches(target, config, shape)
    assert {launch.metadata.target for launch in launches} == {target}
    adds_third = isinstance(config, hopper.HopperStaged) and launches[-1].name == "add_partials_kernel"
    assert len(launches) <= 2 + adds_third  # Each costs the host about 8 us.
    assert not any(map(resources.spills, launches))
    assert target != offline.HOPPER or not any(map(resources.waits_for_each_mma, launches))


@pytest.mark.parametrize(
    ("target", "config", "fault"),
    [
        (offline.GFX950, submission.Gfx950(32, 4, 16, 8), "spills"),
        (offline.HOPPER, HopperDirect(16, 64, 32), "spills"),
        (offline.HOPPER, HopperDirect(24, 16, 8), "does not compile"),
    ],
)
def test_the_tuner_drops_what_spills_or_fails(target, config, fault):
    assert tune.compile_fault(target, (64, 64, 16384), config).startswith(fault)


@pytest.mark.parametrize(
    "problem",
    [
        Problem(1, 4096, 4096, 4096, torch.bfloat16, 16, torch.bfloat16),
        Problem(16, 2880, 2880, 2871, torch.float16, 16, torch.float32),
        Problem(64, 4096, 14336, 4096, torch.float16, 4, torch.float16),
        Problem(2048, 4096, 4096, 4096, torch.float16, 8),
        Problem(16, 2880, 2880, 2871, torch.float16, 16, torch.float16, "nvfp4"),
    ],
    ids=lambda problem: f"{problem.format}-{problem.shape}-{problem.activation_bits}",
)
@pytest.mark.parametrize("target", [offline.HOPPER, offline.GFX950, AMPERE, MI300], ids=lambda target: str(target.arch))
@pytest.mark.shared_out
def test_the_library_compiles_and_a_bias_fp16_or_padding_adds_no_launch(target, problem):
    def launches(problem):
        config = (
            hopper.choose(problem) if target == offline.HOPPER else choose_general(problem, target == offline.GFX950)
        )
        return offline.compile_problem(target, config, problem)

    plain = Problem(*problem.shape, problem.n, activation_bits=problem.activation_bits, format=problem.format)
    assert [launch.name for launch in launches(problem)] == [launch.name for launch in launches(plain)]
    assert target in (offline.HOPPER, offline.GFX950) or launches(problem)[-1].metadata.shared <= 64 * 1024


def test_one_persistent_kernel_serves_all_prefills_with_its_mmas_in_flight():
    shapes = [(1000, 4096, 4096), (4096, 28672, 4096), (2048, 2880, 2880)]
    problems = [Problem(m, n, k, n, torch.float16, 16, torch.float16) for m, n, k in shapes]
    launches = [offline.compile_problem(offline.HOPPER, hopper.choose(problem), problem) for problem in problems]
    assert [call[0].name for call in launches] == ["persistent_kernel"] * 3
    assert max(map(len, launches)) == 2  # The second adds the partials of a split.
    assert len({call[0].metadata.hash for call in launches}) == 1
    assert not resources.spills(launches[0][0])
    assert not resources.waits_for_each_mma(launches[0][0])


def test_the_small_launches_around_a_multiply_start_all_their_loads_soon_after_their_wait():
    problem = Problem(128, 2048, 4096, 2048, activation_bits=8)
    rounding, _, adding = offline.compile_problem(offline.HOPPER, HopperStaged(128, 64, 1, 4, 4), problem)
    assert len(resources.between_wait_and_loads(rounding)) < 24
    assert len(resources.between_wait_and_loads(adding)) < 72
    assert "FADD" not in resources.between_wait_and_loads(adding)


def test_the_tuners_processes_agree_on_cache_keys():
    script = (
        "import pkgutil, sys; from mxfp4mm.cli import tune; tune.settle_cache_keys(); "
        "print(sorted(pkgutil.resolve_name('mxfp4mm.kernels.hopper.' + name).cache_key for name in sys.argv[1:]))"
    )
    kernels = [
        "direct.kernel:direct_kernel",
        "fused.kernel:fused_kernel",
        "skinny.kernel:skinny_kernel",
        "staged.kernel:staged_kernel",
        "staged.atoms:atom_kernel",
        "staged.e4m3_atoms:e4m3_atom_kernel",
        "persistent.kernel:persistent_kernel",
        "grouped.kernel:grouped_kernel",
    ]
    keys = [subprocess.check_output([sys.executable, "-c", script, *order]) for order in (kernels, kernels[::-1])]
    assert keys[0] == keys[1]


@pytest.mark.parametrize("folder", ["direct", "fused", "skinny", "staged", "persistent", "grouped"])
def test_a_kernels_constants_have_names_of_their_own(folder):
    """Triton's cache key orders those of one name by address, so a restarted server could compile again."""
    folders = tuple(f"mxfp4mm.kernels.{name}." for name in ("common", "moe", "hopper.common", f"hopper.{folder}"))
    values = collections.defaultdict(set)
    for module in [module for name, module in sys.modules.items() if name.startswith(folders)]:
        for name, constant in vars(module).items():
            if isinstance(constant, tl.constexpr):
                values[name].add(constant.value)
    assert {name for name in values if len(values[name]) > 1} == set()
