"""Every gfx950 candidate for the ten real shapes gives right answers in the simulator."""

import functools
import math
import random

import pytest
import torch

from mxfp4mm import reference, submission
from mxfp4mm.bench import cases
from mxfp4mm.submission import Gfx950, Portable

from ..support.inputs import PAST_TWO_TO_THE_31, assert_close, assert_right, ending_in, varied
from ..support.paths import needs_runner_triton, simulated
from ..support.simulator.device import SimulatedGpu
from ..support.simulator.tiles import tile_of, tile_shape

pytestmark = needs_runner_triton

CANDIDATES = [
    (case, config)
    for case in cases.RANKED + cases.TESTED
    for config in [*submission.gfx950_candidates(*case.shape), submission.choose_portable(*case.shape, scaled_dot=True)]
    if isinstance(config, Gfx950 | Portable)
]


def _sample(row_tiles, column_tiles):
    draw = random.Random(0)
    chosen = [(draw.randrange(row_tiles), draw.randrange(column_tiles)) for _ in range(2)]
    return {(0, 0), (row_tiles - 1, column_tiles - 1), *chosen}


@functools.lru_cache(1)  # A case's candidates follow each other.
def _inputs_and_product(case):
    data = varied(*case)
    return data, reference.ref_kernel(data)


def _assert_tiles_right(product, output, tiles, block_m, block_n):
    """The tiles hold the right values, and all else is still the NaN that the simulator put there."""
    expected = torch.full_like(output, torch.nan)
    for row, column in tiles:
        tile = slice(row * block_m, (row + 1) * block_m), slice(column * block_n, (column + 1) * block_n)
        expected[tile] = product[tile]
    assert_close(output, expected)


@pytest.mark.parametrize(("case", "config"), CANDIDATES, ids=str)
def test_first_last_and_random_tiles(case, config):
    data, product = _inputs_and_product(case)
    block_m, block_n = tile_shape(config)
    tiles = _sample(math.ceil(case.m / block_m), math.ceil(case.n / block_n))

    def with_the_grids_padding(launch, workgroups):
        return [w for w in workgroups if "reduce" in launch.name or tile_of(config, case.n, w) in {*tiles, None}]

    with SimulatedGpu(with_the_grids_padding).running():
        output = config.build(*case.shape).run(data[0], *data[3:])
    _assert_tiles_right(product, output, tiles, block_m, block_n)


@pytest.mark.parametrize("shape", PAST_TWO_TO_THE_31)
def test_offsets_past_two_to_the_31(shape):
    """Only the last tile runs, so the rest of these gigabytes is never touched."""
    m, n, k = shape
    config = submission.native_gfx950(*shape)
    rows, columns = (m - 1) % config.block_m + 1, 16 * config.strips
    corner = varied(rows, 64, k)
    a, codes, scales = ending_in(corner, m, n, torch.empty)
    last = ((m - 1) // config.block_m, n // columns - 1)
    gpu = SimulatedGpu(lambda launch, workgroups: [w for w in workgroups if tile_of(config, n, w) == last])
    output = simulated((a, None, None, codes, scales), gpu)
    assert_close(output[-rows:, -columns:], reference.ref_kernel(corner)[:, -columns:])


@pytest.mark.parametrize("config", sorted({c for _, c in CANDIDATES if isinstance(c, Gfx950)}, key=str), ids=str)
def test_each_native_config_on_a_whole_ragged_shape(config):
    shape = (
        config.block_m + 3,
        math.lcm(16 * config.strips, 64),
        128 * config.waves * config.depth * min(config.splits, 2) + 64,
    )
    data = varied(*shape)
    with SimulatedGpu().running():
        output = config.build(*shape).run(data[0], *data[3:])
    assert_right(data, output)
