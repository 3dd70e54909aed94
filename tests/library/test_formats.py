"""The library's formats, against aiter's bytes and as properties."""

import collections

import pytest
import torch
from hypothesis import given, strategies
from hypothesis.extra import numpy as arrays

import mxfp4mm
from mxfp4mm import formats, reference

# Any bf16 value that the quantiser's rule covers: below 1.75 * 2^127.
_bf16_bits = strategies.builds(
    lambda size, sign: size | sign << 15, strategies.integers(0, 0x7F5F), strategies.integers(0, 1)
)
matrices = arrays.arrays("uint16", strategies.sampled_from([(1, 32), (3, 64)]), elements=_bf16_bits).map(
    lambda bits: torch.from_numpy(bits).view(torch.bfloat16)
)


def _random_bytes(seed, *shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def test_quantize_matches_aiter(golden_quantiser, device):
    codes, scales = mxfp4mm.quantize(golden_quantiser["x"].to(device))
    assert torch.equal(codes.cpu(), golden_quantiser["codes"])
    assert torch.equal(scales.cpu(), golden_quantiser["scales"])


def test_shuffles_match_aiter(golden_gemm):
    codes, scales = mxfp4mm.quantize(golden_gemm["B"])
    weight = mxfp4mm.pack(codes, scales)
    assert torch.equal(weight.codes, golden_gemm["B_shuffle"])
    assert torch.equal(weight.scales, golden_gemm["B_scale_sh"].masked_fill(golden_gemm["B_scale_sh"] == 0xFF, 0))
    assert torch.equal(mxfp4mm.unshuffle_codes(golden_gemm["B_shuffle"]), golden_gemm["B_q"])
    assert torch.equal(mxfp4mm.unshuffle_scales(golden_gemm["B_scale_sh"], *golden_gemm["B"].shape), scales)


def test_quantising_and_back_compiles_to_one_graph():
    x = torch.randn((4, 64), generator=torch.Generator().manual_seed(0))
    rounded = torch.compile(lambda x: mxfp4mm.dequantize(*mxfp4mm.quantize(x)), backend="eager", fullgraph=True)
    assert torch.equal(rounded(x), reference.dequantize(*reference.quantize(x)))


def test_gpt_oss_blocks_are_taken_wherever_row_major_codes_are():
    codes, scales = _random_bytes(0, 64, 64), _random_bytes(1, 64, 4).clamp(max=252)
    blocks = codes.view(64, 4, 16)
    assert torch.equal(mxfp4mm.dequantize(blocks, scales), reference.dequantize(codes, scales))
    assert torch.equal(mxfp4mm.pack(blocks, scales).codes, reference.shuffle_codes(codes))
    assert torch.equal(mxfp4mm.shuffle_codes(blocks), reference.shuffle_codes(codes))


@pytest.mark.parametrize("work", ["quantize", "dequantize", "matmul"])
def test_temporaries_do_not_grow_with_the_rows(work):
    def largest_temporary(rows):
        x = torch.ones((rows, 1024), dtype=torch.bfloat16)
        quantized = mxfp4mm.quantize(x)
        weight = mxfp4mm.pack(*(tensor[:64] for tensor in quantized))
        arguments = {"quantize": [x], "dequantize": quantized, "matmul": [x, weight]}[work]
        with torch.profiler.profile(profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            results = getattr(mxfp4mm, work)(*arguments)
        sizes = collections.Counter(event.self_cpu_memory_usage for event in profile.events())
        return max(sizes - collections.Counter(x.nbytes for x in (results if work == "quantize" else [results])))

    assert largest_temporary(5120) == largest_temporary(512)


@given(matrices)
def test_quantize_and_dequantize_match_the_reference(x):
    (codes, scales), expected = mxfp4mm.quantize(x), reference.quantize(x)
    assert torch.equal(codes, expected[0])
    assert torch.equal(scales, expected[1])
    assert torch.equal(mxfp4mm.dequantize(codes, scales), reference.dequantize(*expected))


@given(matrices)
def test_quantising_twice_changes_nothing_and_errs_by_at_most_a_scale(x):
    codes, scales = mxfp4mm.quantize(x)
    values = mxfp4mm.dequantize(codes, scales)
    assert torch.equal(mxfp4mm.dequantize(*mxfp4mm.quantize(values)), values)
    assert ((values.double() - x.double()).abs() <= 2.0 ** (scales.double() - 127).repeat_interleave(32, 1)).all()


@given(strategies.integers(1, 40), strategies.integers(1, 20), strategies.integers(0, 2**32))
def test_codes_round_trip(strips, groups, seed):
    codes = _random_bytes(seed, 16 * strips, 16 * groups)
    assert torch.equal(mxfp4mm.unshuffle_codes(mxfp4mm.shuffle_codes(codes)), codes)


@given(strategies.integers(1, 600), strategies.integers(1, 20), strategies.integers(0, 2**32))
def test_scales_round_trip_and_lie_where_the_reference_puts_them(n, groups, seed):
    scales = _random_bytes(seed, n, groups).clamp(1, 254)
    shuffled = mxfp4mm.shuffle_scales(scales)
    assert torch.equal(shuffled.masked_fill(shuffled == 0, 0xFF), reference.shuffle_scales(scales))
    assert torch.equal(mxfp4mm.unshuffle_scales(shuffled, n, 32 * groups), scales)


@pytest.mark.parametrize("shape", [(64,), (0, 64), (2, 3, 96)])
@pytest.mark.parametrize("dtype", formats.FLOAT_TYPES)
def test_any_leading_dimensions_in_pieces(shape, dtype, monkeypatch):
    monkeypatch.setattr(formats, "_CPU_PIECE", 128)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = reference.dequantize(*reference.quantize(x.reshape(-1, shape[-1]))).reshape(shape)
    assert torch.equal(mxfp4mm.dequantize(*mxfp4mm.quantize(x)), expected)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_group_that_is_not_finite_becomes_nan(value):
    x = torch.ones(64)
    x[40] = value
    assert mxfp4mm.dequantize(*mxfp4mm.quantize(x)).isnan().tolist() == [False] * 32 + [True] * 32


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (mxfp4mm.quantize, [torch.zeros(2, 48)], "last dimension of x"),
        (mxfp4mm.quantize, [torch.zeros(2, 32, dtype=torch.int32)], "x must be"),
        (mxfp4mm.dequantize, [_random_bytes(0, 2, 32), _random_bytes(0, 2, 1)], r"scales \[2, 1\]"),
        (mxfp4mm.shuffle_codes, [_random_bytes(0, 8, 16)], "codes must be a matrix"),
        (mxfp4mm.shuffle_scales, [torch.zeros(4, 4)], "scales must be"),
        (mxfp4mm.unshuffle_scales, [_random_bytes(0, 256, 8), 512, 64], "n=512"),
        (mxfp4mm.pack, [_random_bytes(0, 32, 32), _random_bytes(0, 32, 2)], "multiples of 64"),
    ],
)
def test_bad_arguments_are_named(function, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(*arguments)
