"""What is particular to the persistent Hopper kernel. `test_modes.py` has its arithmetic."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mxfp4mm
from mxfp4mm import reference
from mxfp4mm.bench import expected
from mxfp4mm.kernels.common.problem import Problem
from mxfp4mm.kernels.hopper import HopperPersistent

from ..support.inputs import PAST_TWO_TO_THE_31, ending_in, varied
from ..support.paths import needs_hopper, room_on_the_gpu

pytestmark = [pytest.mark.gpu, needs_hopper]


def _case(block_m, m, n, k, width=None):
    """A call, and a function that says what is wrong with its result."""
    width, draw = width or n, {"device": "cuda", "generator": torch.Generator("cuda").manual_seed(m)}
    a, bias = (torch.randn(shape, dtype=torch.bfloat16, **draw) for shape in ((m, k), (width,)))
    codes = torch.randint(0, 256, (n, k // 2), dtype=torch.uint8, **draw)
    scales = torch.randint(118, 125, (n, k // 32), dtype=torch.uint8, **draw)
    scales[::37, -1] = 130  # Some warps turn to the general decoder for a step.
    run = HopperPersistent(block_m).plan(Problem(m, n, k, width, a.dtype, 16, bias.dtype)).run
    weight = mxfp4mm.pack(codes, scales)
    return lambda: run(a, *weight, bias), lambda out: expected.fault(out, a, codes[:width], scales[:width], bias, 16)


@pytest.mark.parametrize("block_m", range(16, 257, 16))
def test_every_height_with_a_short_last_tile_and_band(block_m):
    call, fault = _case(block_m, 6 * block_m - 7, 192, 448)
    assert not fault(call())


@pytest.mark.parametrize("k", [64, 128, 192, 256, 320, 2880])
def test_blocks_carry_their_ring_from_tile_to_tile(k):
    call, fault = _case(208, 3000, 4160, k)
    outputs = [call() for _ in range(20)]
    assert not fault(outputs[0])
    assert all(torch.equal(output, outputs[0]) for output in outputs)


@pytest.mark.parametrize("width", [129, 136, 144])
def test_rows_of_c_at_any_alignment(width):
    call, fault = _case(256, 300, 192, 128, width)
    assert not fault(call())


def test_a_thread_that_has_not_used_the_gpu():
    call, fault = _case(256, 300, 192, 128)
    call()
    with ThreadPoolExecutor(1) as pool:
        assert not fault(pool.submit(call).result())


@pytest.mark.parametrize("shape", PAST_TWO_TO_THE_31)
def test_offsets_past_two_to_the_31(shape):
    m, n, k = shape
    with room_on_the_gpu():
        corner = varied(3, 64, k, device="cuda")
        run = HopperPersistent(256).plan(Problem(m, n, k, n, activation_bits=16)).run
        output = run(*ending_in(corner, m, n, torch.zeros))
        assert not expected.fault(output[-3:, -64:], corner[0], *reference.quantize(corner[1]), None, 16)
        assert not output[:3, :64].any()
        del output
