"""What the chooser can return keeps its values in registers. `--every-form` widens the sample to all forms."""

import dataclasses
import itertools

import pytest
import torch

from mxfp4mm.bench import offline, resources
from mxfp4mm.kernels.common.problem import Problem
from mxfp4mm.kernels.common.repacking import served_layout
from mxfp4mm.kernels.hopper import HopperDirect, HopperFused, HopperPersistent, HopperSkinny, HopperStaged
from mxfp4mm.kernels.hopper.heuristics.candidates import candidates

TYPES = (torch.float16, torch.bfloat16)
WIDTHS = (1024, 2048, 4096, 5120, 8192, 10240, 12288, 16384, 24576, 65536)
STEPS = (8, 4.5, 34, 3, 6.5, 20.5, 7)  # of a direct kernel, which unrolls up to eight


def _depths(config):
    if isinstance(config, HopperFused):  # the longest that it is given, whole and ragged
        longest = max(k for k in range(128, 4097, 128) if config in candidates(Problem(64, 64, k, 64)))
        return longest, longest - 192
    return [int(64 * config.warps * steps) for steps in STEPS] if isinstance(config, HopperDirect) else [4096, 4160]


def _forms(config, bits, only_repacked):
    """Problems that compile to different code. The wide N lets blocks share a multiprocessor, on fewer registers."""
    for is_plain, dtype, k in itertools.product((False, True), TYPES, _depths(config)):
        n = 32768 + 64 * (not is_plain and isinstance(config, HopperDirect))
        sizes = config.block_m, n, k, n - 9 * (not is_plain)
        for weight_format in ("mxfp4", "nvfp4") if bits == 16 else ("mxfp4",):
            for layout in sorted({"nibbles", served_layout(bits, dtype)} - ({"nibbles"} if only_repacked else set())):
                yield Problem(*sizes, dtype, bits, None if is_plain else dtype, weight_format, layout)


def _variants():
    """Each distinct kernel, with its bits, and whether only repacked codes get it."""
    found = {}
    modes = (16, "nibbles"), (8, "nibbles"), (4, "nibbles"), (16, "repacked")
    for (bits, layout), power, n, k in itertools.product(modes, range(2, 11), WIDTHS, (512, 4096)):
        for config in candidates(Problem(2**power, n, k, n, activation_bits=bits, layout=layout)):
            if isinstance(config, HopperStaged):
                kernel = dataclasses.replace(config, splits=1, last_wave=False)
            else:
                kernel = HopperPersistent(256) if isinstance(config, HopperPersistent) else config
            found.setdefault((kernel, bits), layout == "repacked")
    return [(*variant, only_repacked) for variant, only_repacked in found.items()]


def _sample():
    """Every tile once, taking turns through its variants and their forms."""
    by_tile = {}
    for config, bits, only_repacked in _variants():
        if isinstance(config, HopperStaged):
            tile = config.block_m, config.block_n, config.slices, only_repacked
        elif isinstance(config, HopperSkinny):  # Only those that are short of registers could spill.
            tile = (config.block_m, config.block_n) if config.warps * config.ctas >= 16 else "roomy"
        elif isinstance(config, HopperFused):
            tile = "fused", config.block_m, config.splits
        else:
            tile = config
        by_tile.setdefault(tile, []).append((config, bits, only_repacked))
    for turn, variants in enumerate(by_tile.values()):
        variant = variants[turn % len(variants)]
        forms = list(_forms(*variant))
        yield variant[0], forms[5 * turn % len(forms)]


def pytest_generate_tests(metafunc):
    everything = ((variant[0], problem) for variant in _variants() for problem in _forms(*variant))
    cases = list(everything if metafunc.config.getoption("--every-form") else _sample())
    metafunc.parametrize(("config", "problem"), cases, ids=[f"{config}-{tuple(problem)}" for config, problem in cases])


@pytest.mark.shared_out
def test_no_spills_and_mmas_stay_in_flight(config, problem):
    launches = offline.compile_problem(offline.HOPPER, config, problem)
    assert not any(map(resources.spills, launches))
    assert not any(map(resources.waits_for_each_mma, launches))
    assert not any(map(resources.misencodes_copies, launches))
