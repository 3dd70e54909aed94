"""What only a real GPU can show."""

import random
import re
from unittest import mock

import pytest
import torch
import triton

import mxfp4mm
from mxfp4mm import reference, submission
from mxfp4mm.bench import cases, entry
from mxfp4mm.bench.expected import fault, rounded
from mxfp4mm.bench.offline import plan_of
from mxfp4mm.kernels import hopper
from mxfp4mm.kernels.common.problem import Problem
from mxfp4mm.kernels.common.repacking import repack
from mxfp4mm.kernels.hopper import HopperDirect, HopperFused, HopperPersistent, HopperSkinny, HopperStaged
from mxfp4mm.kernels.hopper.common import launch
from mxfp4mm.kernels.hopper.heuristics.candidates import _BETWEEN

from ..support.inputs import PAST_TWO_TO_THE_31, assert_right, ending_in, replace_a, varied
from ..support.late import written_late
from ..support.paths import dispatching, needs_hopper, room_on_the_gpu

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", cases.RANKED + cases.TESTED, ids=str)
def test_the_leaderboard_shapes(case):
    verdict = entry.judge(submission, case)
    assert verdict.passed, verdict


def _random_shape(draw):
    return draw.randint(1, 2 ** draw.randint(1, 10)), 64 * draw.randint(1, 80), 64 * draw.randint(1, 120)


@pytest.mark.parametrize("seed", range(32))
def test_random_shapes(seed):
    data = varied(*_random_shape(random.Random(seed)), seed, "cuda")
    assert_right(data, submission.custom_kernel(data))


@needs_hopper
@pytest.mark.parametrize("seed", range(100, 132))
def test_random_hopper_candidates(seed):
    draw = random.Random(seed)
    shape = _random_shape(draw)
    config = draw.choice(hopper.ranked(Problem(*shape, shape[1])))
    data = varied(*shape, seed, "cuda")
    assert_right(data, plan_of(config, shape).run(data[0], *data[3:]))


@needs_hopper
@pytest.mark.parametrize("seed", range(32))
@pytest.mark.parametrize(
    ("kind", "powers"), [(HopperSkinny, (1, 6)), (HopperStaged, (5, 8)), (HopperPersistent, (8, 10))]
)
def test_random_candidates_for_repacked_codes(kind, powers, seed):
    draw = random.Random(seed)
    most = 2 ** draw.randint(*powers)
    m, n, k = draw.randint(most // 2 + 1, most), *(64 * draw.randint(1, 2 ** draw.randint(2, 8)) for _ in "nk")
    m = max(m, 161) if kind is HopperPersistent else m  # It is no candidate for fewer rows.
    a, b = varied(m, n, k, seed, "cuda")[:2]
    codes, scales = reference.quantize(b)
    scales[draw.randrange(n), draw.randrange(k // 32)] = 134
    problem, bias = Problem(m, n, k, n - 9, a.dtype, 16, a.dtype, layout="repacked"), b[: n - 9, 0].contiguous()
    config = draw.choice([config for config in hopper.ranked(problem) if isinstance(config, kind)])
    weight = mxfp4mm.pack(codes, scales)
    output = config.plan(problem).run(a, repack(weight.codes, problem.layout), weight.scales, bias)
    assert not fault(output, a, codes[: n - 9], scales[: n - 9], bias, 16, a.dtype), config


@needs_hopper
@pytest.mark.parametrize(("m", "n", "k", "splits"), [(17, 17088, 1216, 1), (25, 17088, 1216, 2), (32, 18432, 1024, 4)])
@pytest.mark.parametrize("weight_format", ["mxfp4", "nvfp4"])
def test_a_wide_layers_short_tiles(m, n, k, splits, weight_format):
    a, b = varied(m, n, k, device="cuda")[:2]
    quantized = mxfp4mm.quantize(b, weight_format=weight_format)
    problem, weight = Problem(m, n, k, n, a.dtype, 16, None, weight_format, "repacked"), mxfp4mm.pack(*quantized)
    run = HopperStaged(32, 128, 1, splits, 4, last_wave=splits > 1).plan(problem).run
    wanted = a.double() @ mxfp4mm.dequantize(*quantized).double().T
    error = run(a, repack(weight.codes, problem.layout), weight.scales) - wanted
    assert (error.norm(dim=0) <= 2**-8 * wanted.norm(dim=0)).all()


def _tiles_between():
    for bits, layout in ((16, "repacked"), (16, "nibbles"), (8, "nibbles")):
        for rows, variants in _BETWEEN[bits].items():
            yield from ((bits, layout, (rows, *variant)) for variant in variants)


@needs_hopper
@pytest.mark.parametrize(("bits", "layout", "tile"), list(_tiles_between()), ids=str)
@pytest.mark.parametrize(("row_tiles", "splits"), [(3, 1), (1, 2), (2, 3)])
def test_tiles_that_are_no_power_of_two(bits, layout, tile, row_tiles, splits):
    """One tile has a large scale, and a row of NaN leaves its neighbours alone."""
    config, m = HopperStaged(*tile[:3], splits, tile[3]), row_tiles * (tile[0] - 7)
    a, b = varied(m, 5056, 1216, device="cuda")[:2]
    codes, scales = reference.quantize(b)
    scales[300, 7], a[m - 2, 900] = 134, torch.nan
    problem, bias = Problem(m, 5056, 1216, 5047, a.dtype, bits, a.dtype, layout=layout), b[:5047, 0].contiguous()
    weight = mxfp4mm.pack(codes, scales)
    output = config.plan(problem).run(a, repack(weight.codes, layout), weight.scales, bias)
    finite = torch.arange(m, device="cuda") != m - 2
    assert output[m - 2].isnan().all()
    assert not fault(output[finite], a[finite], codes[:5047], scales[:5047], bias, bits, a.dtype)


@needs_hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("k", [64, 2112, 4160, 12288, 14400, 20480, 20544, 40960, 41024, 70016])
def test_a_row_of_any_length_is_rounded_to_8_bits_by_its_largest_value(k, dtype):
    """Row i has that value at the place which column i picks. The last row ends in NaN."""
    places, a = torch.linspace(0, k - 1, 64).long(), torch.randn(65, k)
    a[range(64), places], a[64, -1] = 1000 * (-1) ** torch.arange(64.0), torch.nan
    a, picks = a.to("cuda", dtype), torch.nn.functional.one_hot(places, k).to("cuda", dtype)
    output = mxfp4mm.matmul(a, mxfp4mm.pack(*mxfp4mm.quantize(picks)), activation_bits=8)
    assert torch.equal(output[:64].double(), rounded(a[:64], 8)[:, places])
    assert output[64].isnan().all()


@needs_hopper
def test_a_direct_step_shorter_than_a_run_of_scales():
    data = varied(3, 64, 1216, device="cuda")
    assert_right(data, plan_of(HopperDirect(8, 32, 2), (3, 64, 1216)).run(data[0], *data[3:]))


@needs_hopper
@pytest.mark.parametrize("config", [HopperDirect(8, 32, 2), HopperDirect(16, 48, 2)], ids=str)
def test_a_large_scale_where_the_direct_kernel_loops(config):
    a, b = varied(3, 128, 1216, device="cuda")[:2]
    codes, scales = reference.quantize(b)
    scales[40, 37] = 134
    output = config.plan(Problem(3, 128, 1216, 128)).run(a, *mxfp4mm.pack(codes, scales))
    assert not fault(output, a, codes, scales, None, 4, a.dtype)


@needs_hopper
@pytest.mark.parametrize("seed", range(36))
def test_random_fused_tiles(seed):
    """Every third has a large scale, and every third a large value, which each start one tile again."""
    draw = random.Random(seed)
    config = HopperFused(16 << seed // 3 % 3, draw.choice((64, 128, 192)), 1 + seed % 2)
    m, n, k = draw.randint(1, 200), 64 * draw.randint(1, 12), 64 * draw.randint(1, 16 * config.splits)
    width, dtype = n - draw.randrange(64), torch.bfloat16
    a, b = varied(m, n, k, seed, "cuda")[:2]
    codes, scales = reference.quantize(b / 64)
    if seed % 3 == 1:
        scales[draw.randrange(width), -1] = 134
    if seed % 3 == 2:
        a[-1, draw.randrange(k)] = 2.0**123
    weight, bias = (reference.shuffle_codes(codes), reference.shuffle_scales(scales)), b[:width, 0].contiguous()
    output = config.plan(Problem(m, n, k, width, dtype, 4, dtype)).run(a, *weight, bias)
    assert not fault(output, a, codes[:width], scales[:width], bias, 4, dtype), config


def _check_on_two_streams(multiply, shape):
    """Each stream changes its input from call to call, so that stale scratch memory would show."""
    inputs = [reference.generate_input(*shape, seed) for seed in range(3)]
    expected = [multiply(data) for data in inputs]
    streams, outputs = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # Both queues fill before either starts.
    for turn in range(120):
        with torch.cuda.stream(streams[turn % 2]):
            outputs.append(multiply(inputs[turn % 3]))
    torch.cuda.synchronize()
    assert_right(inputs[0], expected[0])
    assert all(torch.equal(output, expected[turn % 3]) for turn, output in enumerate(outputs))


@pytest.mark.parametrize("case", cases.RANKED, ids=str)
def test_two_streams_at_once(case):
    _check_on_two_streams(submission.custom_kernel, case.shape)


@needs_hopper
@pytest.mark.parametrize(
    ("shape", "tiles"),
    [
        pytest.param((64, 4096, 7168), (64, 128, 2, 4), id="all blocks at once"),
        pytest.param((29, 1600, 7168), (32, 64, 2, 5), id="ragged"),
        pytest.param((300, 4160, 2048), (256, 128, 1, 2), id="pairs"),
        pytest.param((5, 32768, 896), (8, 64, 1, 7), id="many waves"),
    ],
)
def test_splits_add_to_the_same_bits_whichever_ends_first(shape, tiles):
    run = plan_of(HopperStaged(*tiles, stages=3), shape).run
    _check_on_two_streams(lambda data: run(data[0], *data[3:]), shape)


@needs_hopper
@pytest.mark.parametrize("late", [0, 3, 4], ids=["A", "codes", "scales"])
@pytest.mark.parametrize(
    "config",
    [
        HopperStaged(64, 64, 2, 1, 3),
        HopperStaged(16, 64, 1, 2, 3),
        HopperStaged(16, 64, 1, 4, 3),
        HopperDirect(16, 32, 8, 2, True),
        HopperFused(64, 128, 2, True),
        HopperSkinny(16, 48, 4, 2),
        HopperSkinny(32, 32, 2, 2, 2),
        HopperPersistent(64),
        HopperPersistent(64, 2),
    ],
    ids=str,
)
def test_an_input_that_the_launch_before_is_still_writing(config, late):
    shape = (64, 256, 1024)
    run = config.plan(
        Problem(*shape, 256, activation_bits=16 if isinstance(config, HopperPersistent | HopperSkinny) else 4)
    ).run
    data = varied(*shape, device="cuda")
    data[0].copy_(reference.dequantize(*reference.quantize(data[0])))  # Both widths then give one product.
    for _ in written_late(data[late]):
        output = run(data[0], *data[3:])
        assert_right(data, output)


@needs_hopper
def test_a_torch_without_the_quick_allocator():
    data = varied(64, 4096, 7168, device="cuda")
    with dispatching(), mock.patch.object(launch, "_empty_strided_cuda", None):
        assert_right(data, submission.custom_kernel(data))


def test_a_remembered_plan_does_not_serve_weights_on_the_cpu():
    data = varied(2, 64, 128, device="cuda")
    submission.custom_kernel(data)
    with pytest.raises(ValueError, match="B_shuffle is on cpu"):
        submission.multiply(data[0], data[3].cpu(), data[4])


def test_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    data = varied(16, 2112, 7168, device="cuda:1")
    with torch.cuda.device(0):
        assert_right(data, submission.custom_kernel(data))
        assert torch.cuda.current_device() == 0


def test_a_capture_is_noticed():
    device = torch.device("cuda", torch.cuda.current_device())
    assert not submission._is_capturing(device)
    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device=device)
    with torch.cuda.graph(graph):
        assert submission._is_capturing(device)
        counter += 1
    graph.replay()
    assert counter.item() == 1


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("shape", PAST_TWO_TO_THE_31)
def test_offsets_past_two_to_the_31(shape, portable):
    m, n, k = shape
    with room_on_the_gpu(), dispatching(**{"architecture_of": lambda _: "other"} if portable else {}):
        # Only the last rows of A and B are real, so an offset that wraps finds zeros.
        corner = varied(3, 64, k, device="cuda")
        output = submission.multiply(*ending_in(corner, m, n, torch.zeros))
        assert_right(corner, output[-3:, -64:])
        assert not output[:3, :64].any()
        del output


@pytest.mark.parametrize("bits", [None, 8, 16], ids=["custom_kernel", "8", "16"])
def test_a_server_compiles_few_kernels_and_its_memory_does_not_grow(bits):
    data = varied(4096, 1088, 2176, device="cuda")
    before, loaded = torch.cuda.memory_allocated(), []

    def record(module, function, name, *_):
        loaded.append(name)

    triton.knobs.runtime.kernel_load_end_hook.add(record)
    try:
        for m in range(1, 4097):
            a = data[0][:m]
            mxfp4mm.matmul(a, mxfp4mm.Weight(*data[3:]), activation_bits=bits) if bits else submission.custom_kernel(
                replace_a(data, a)
            )
    finally:
        triton.knobs.runtime.kernel_load_end_hook.remove(record)
    assert 1 <= len(loaded) <= (20 if bits == 16 else 12), loaded
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("shape", [(4, 8192, 8192), (16, 2112, 7168), (512, 4096, 4096)], ids=str)
def test_scratch_is_at_most_the_partials_and_a(shape):
    m, n, k = shape
    data = reference.generate_input(*shape, 0)
    submission.custom_kernel(data)
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    submission.custom_kernel(data)
    scratch = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - 2 * m * n
    path = submission.plan_for(data[0], *data[3:], race=True).path
    splits = int(found[1]) if (found := re.search(r"splits=(\d+)", path)) else 1
    if path.startswith("Aiter"):  # It pads C to 32 rows, and A's scales to 256.
        assert scratch <= m * k // 2 + (m + 255) * k // 32 + 2 * 31 * n
    else:
        assert scratch <= 2 * max(m, 8) * 2 * k + (splits * 4 * max(m, 8) * n if splits > 1 else 0)
