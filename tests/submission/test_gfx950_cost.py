"""What the gfx950 code asks of the busiest compute unit, counted in the simulator. None of it is a time."""

import collections
import importlib.util
import itertools
import math
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from tabulate import tabulate

from mxfp4mm import submission
from mxfp4mm.bench import cases, offline, resources
from mxfp4mm.submission import GFX950_TABLE, Gfx950

from ..support.paths import needs_runner_triton
from ..support.simulator.device import SimulatedGpu
from ..support.simulator.load_pipe import load_cycles
from ..support.simulator.tiles import piece_of_b, tile_of

pytestmark = needs_runner_triton

COMPUTE_UNITS, XCDS = 256, 8
NATIVE = [case for case in cases.RANKED if isinstance(GFX950_TABLE[case.shape], Gfx950)]


class Cost(NamedTuple):
    workgroups: int
    load_cycles: int
    vector: int
    lds: int
    barriers: int


def _cost(config, case):
    """The first workgroup's work, times the workgroups that a compute unit gets. The reduce is left out."""
    m, n, k = case.shape
    a = torch.zeros(m * k + 256, dtype=torch.bfloat16)
    a = a[-a.data_ptr() % 512 // 2 :][: m * k].view(m, k)  # aligned as the GPU's allocator would
    codes = torch.zeros((n, k // 2), dtype=torch.uint8)
    with SimulatedGpu(lambda launch, workgroups: workgroups[:1]).running() as gpu:
        config.build(m, n, k).run(a, codes, codes.new_zeros(submission.padded_scale_shape(n, k)))
    workgroups = config.workgroups(m, n) if hasattr(config, "workgroups") else math.prod(gpu.launches[0].grid)
    executed = [sum(n for name, n in gpu.executed[0].items() if name.startswith(kind)) for kind in ("v_", "ds_")]
    barriers = gpu.executed[0]["s_barrier"] // gpu.launches[0].metadata.num_warps
    counts = (sum(load_cycles(*load) for load in gpu.loads[0]), *executed, barriers)
    return Cost(workgroups, *(math.ceil(workgroups / COMPUTE_UNITS) * count for count in counts))


@pytest.mark.parametrize(
    ("stride", "size", "cycles"), [(4, 4, 4), (16, 16, 16), (4, 1, 16), (64, 16, 16), (256, 16, 32), (1024, 16, 64)]
)
def test_the_model_on_strided_loads(stride, size, cycles):
    assert load_cycles(stride * np.arange(64), np.ones(64, bool), size) == cycles


def test_the_model_gives_the_figures_worked_out_for_the_first_release(tmp_path):
    shown = subprocess.run(["git", "show", "d3a7caf:submission.py"], cwd=Path(__file__).parent, capture_output=True)
    if shown.returncode:
        pytest.skip("needs the git history")
    (tmp_path / "first.py").write_bytes(shown.stdout)
    spec = importlib.util.spec_from_file_location("first", tmp_path / "first.py")
    spec.loader.exec_module(first := importlib.util.module_from_spec(spec))
    costs = [_cost(first.GFX950_TABLE[case.shape], case) for case in cases.RANKED]
    print(tabulate(costs, "keys"))
    assert [cost.load_cycles for cost in costs] == [576, 3584, 1280, 2304, 7680, 8448]


def test_the_first_candidates_load_cycles():
    rows = []
    for case in cases.RANKED:
        configs = submission.gfx950_candidates(*case.shape)
        rows += [(case, config, _cost(config, case)) for config in configs if config != submission.Aiter()]
    print(tabulate([(str(case), str(config), *cost) for case, config, cost in rows], ["", "", *Cost._fields]))
    assert sum(cost.load_cycles for case, config, cost in rows if config == GFX950_TABLE[case.shape]) <= 9500


@pytest.mark.parametrize("case", NATIVE, ids=str)
def test_wide_loads_all_issued_before_the_first_wait(case):
    config = GFX950_TABLE[case.shape]
    code = "\n".join(resources.gfx950_code(offline.compile_launches(offline.GFX950, config, case.shape)[0]))
    early, _, late = code.partition("s_waitcnt vmcnt")
    loads = collections.Counter(re.findall(r"buffer_load_(\w+)", early))
    assert loads.keys() == {"dwordx4", "dword"}
    assert loads["dwordx4"] == config.depth * (config.block_m // 4 + config.strips)
    assert "buffer_load" not in late
    assert code.count(" sc0 nt") == config.bypass_l1 * config.depth * config.strips
    assert code.count(" sc0 sc1") == code.count("buffer_store")


@pytest.mark.parametrize("case", NATIVE, ids=str)
def test_no_xcd_gets_more_workgroups_than_it_has_units_and_a_piece_of_b_has_one_xcd(case):
    config = GFX950_TABLE[case.shape]
    grid = offline.compile_launches(offline.GFX950, config, case.shape)[0].grid
    in_order = (ids[::-1] for ids in itertools.product(*map(range, grid[::-1])))
    working = [(index % XCDS, w) for index, w in enumerate(in_order) if tile_of(config, case.n, w)]
    assert max(collections.Counter(xcd for xcd, _ in working).values()) <= COMPUTE_UNITS // XCDS
    assert len({(piece_of_b(w), xcd) for xcd, w in working}) == len({piece_of_b(w) for _, w in working})
