"""The gfx950 code of the ten real shapes: its answers, and how lean it is."""

import collections
import math
import random
import re

import pytest
import torch

from mxfp4mm import reference, submission
from mxfp4mm.harness import cases, offline, resources
from mxfp4mm.submission import GFX950_TABLE, Portable

from .inputs import PAST_TWO_TO_THE_31, assert_close, assert_right, ending_in, varied
from .paths import needs_runner_triton, simulated
from .simulator.device import SimulatedGpu

pytestmark = needs_runner_triton


def _native_tile(workgroup):
    """(row tile, column tile), as the kernel's docstring has it."""
    x, y, _ = workgroup
    return x // 8, 8 * y + x % 8


def _sample(row_tiles, column_tiles):
    draw = random.Random(0)
    chosen = [(draw.randrange(row_tiles), draw.randrange(column_tiles)) for _ in range(4)]
    return {(0, 0), (row_tiles - 1, column_tiles - 1), *chosen}


def _assert_tiles_right(data, output, tiles, block_m, block_n):
    """The tiles hold the right values, and all else is still the NaN that the simulator put there."""
    expected = torch.full_like(output, torch.nan)
    product = reference.ref_kernel(data)
    for row, column in tiles:
        tile = slice(row * block_m, (row + 1) * block_m), slice(column * block_n, (column + 1) * block_n)
        expected[tile] = product[tile]
    assert_close(output, expected)


@pytest.mark.parametrize("case", cases.RANKED + cases.TESTED, ids=str)
def test_first_last_and_random_tiles(case):
    data = varied(*case)
    config = GFX950_TABLE[case.shape]
    column_tiles = case.n // (16 * config.strips)
    tiles = _sample(math.ceil(case.m / config.block_m), column_tiles)

    def with_the_grids_padding(launch, workgroups):
        if "reduce" in launch.name:
            return workgroups
        return [w for w in workgroups if _native_tile(w) in tiles or _native_tile(w)[1] >= column_tiles]

    gpu = SimulatedGpu(with_the_grids_padding)
    _assert_tiles_right(data, simulated(data, gpu), tiles, config.block_m, 16 * config.strips)
    assert gpu.launches[0].name == "_gfx950_kernel"

    config = submission.choose_portable(*case.shape, scaled_dot=True)
    tiles = _sample(math.ceil(case.m / config.block_m), math.ceil(case.n / config.block_n))
    gpu = SimulatedGpu(lambda launch, workgroups: [w for w in workgroups if w[:2] in tiles or "reduce" in launch.name])
    _assert_tiles_right(data, simulated(data, gpu, "forced"), tiles, config.block_m, config.block_n)


@pytest.mark.parametrize("shape", PAST_TWO_TO_THE_31)
def test_offsets_past_two_to_the_31(shape):
    """Only the last tile runs, so the rest of these gigabytes is never touched."""
    m, n, k = shape
    config = submission.native_gfx950(*shape)
    rows, columns = (m - 1) % config.block_m + 1, 16 * config.strips
    corner = varied(rows, 64, k)
    a, codes, scales = ending_in(corner, m, n, torch.empty)
    last = ((m - 1) // config.block_m, n // columns - 1)
    gpu = SimulatedGpu(lambda launch, workgroups: [w for w in workgroups if _native_tile(w) == last])
    output = simulated((a, None, None, codes, scales), gpu)
    assert_close(output[-rows:, -columns:], reference.ref_kernel(corner)[:, -columns:])


@pytest.mark.parametrize("config", sorted(set(GFX950_TABLE.values()), key=str), ids=str)
def test_each_config_on_a_whole_ragged_shape(config):
    shape = (
        config.block_m + 3,
        math.lcm(16 * config.strips, 64),
        128 * config.waves * config.depth * min(config.splits, 2) + 64,
    )
    data = varied(*shape)
    with SimulatedGpu().running():
        output = config.build(*shape).run(data[0], *data[3:])
    assert_right(data, output)


def _work(config, case):
    """The workgroups of `config`, and the vector instructions of all its launches."""
    m, n, k = case.shape
    a, codes = torch.zeros((m, k), dtype=torch.bfloat16), torch.zeros((n, k // 2), dtype=torch.uint8)
    scales = codes.new_zeros(submission.padded_scale_shape(n, k))
    with SimulatedGpu(lambda launch, workgroups: workgroups[:1]).running() as gpu:  # All run the same path.
        config.build(m, n, k).run(a, codes, scales)
    sizes = [math.prod(launch.grid) for launch in gpu.launches]
    if not isinstance(config, Portable):
        sizes[0] = config.workgroups(m, n)
    each = [sum(count for name, count in counts.items() if name.startswith("v_")) for counts in gpu.executed]
    return sizes[0], sum(size * count for size, count in zip(sizes, each, strict=True))


# The tiles that published entries ran on the MI355X, at the MFMA's 16 rows; and for K = 512 the narrowest.
PORTABLE_TILINGS = {
    (4, 2880, 512): [Portable(16, 32, 512, 4, 1, True), Portable(16, 64, 512, 4, 1, True)],
    (16, 2112, 7168): [Portable(16, 128, 256, 8, 14, True)],
    (32, 4096, 512): [Portable(16, width, 512, 4, 1, True) for width in (32, 64, 128)],
    (32, 2880, 512): [Portable(16, width, 512, 4, 1, True) for width in (32, 64, 128)],
    (64, 7168, 2048): [Portable(16, 128, 256, 8, 1, True)],
    (256, 3072, 1536): [Portable(16, 256, 256, 8, 1, True)],
}


@pytest.mark.parametrize("case", cases.RANKED, ids=str)
def test_a_third_of_the_portable_kernels_vector_instructions(case):
    """A wider tile quantises A less often, but one that idles most of the chip is not well tiled."""
    workgroups, native = _work(GFX950_TABLE[case.shape], case)
    tilings = [submission.choose_portable(*case.shape, scaled_dot=True), *PORTABLE_TILINGS[case.shape]]
    portable = [_work(tiling, case) for tiling in tilings]
    print(f"\n{case}: (workgroups, vector instructions) native {workgroups, native}, portable {portable}")
    assert 3 * native <= min(count for size, count in portable if 2 * size >= min(workgroups, 256))


@pytest.mark.parametrize("case", cases.RANKED, ids=str)
def test_wide_loads_all_issued_before_the_first_wait(case):
    config = GFX950_TABLE[case.shape]
    launch = offline.compile_launches(offline.GFX950, config, case.shape)[0]
    early, _, late = "\n".join(resources.gfx950_code(launch)).partition("s_waitcnt vmcnt")
    loads = collections.Counter(re.findall(r"buffer_load_(\w+)", early))
    assert loads.keys() == {"dwordx4", "ubyte"}
    assert loads["dwordx4"] >= config.depth * (config.block_m // 4 + config.strips)
    assert loads["ubyte"] <= config.depth * config.strips + 1, "only scales come a byte at a time"
    assert "buffer_load" not in late


@pytest.mark.parametrize("case", cases.RANKED, ids=str)
def test_workgroups_fill_the_chip_and_share_b_on_one_xcd(case):
    config = GFX950_TABLE[case.shape]
    launch = offline.compile_launches(offline.GFX950, config, case.shape)[0]
    assert config.workgroups(case.m, case.n) >= min(256, math.ceil(case.m / 16) * case.n // 16)
    # test_first_last_and_random_tiles shows that the code maps workgroups to tiles in this way.
    xcds = collections.defaultdict(set)
    for index in range(math.prod(launch.grid)):
        xcds[_native_tile((index % launch.grid[0], index // launch.grid[0] % launch.grid[1], 0))[1]].add(index % 8)
    assert {len(users) for users in xcds.values()} == {1}
