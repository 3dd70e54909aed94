"""The product on every path: golden vectors, awkward shapes, awkward memory, extreme values."""

import hypothesis
import pytest
import torch
from hypothesis import strategies

from mxfp4mm import reference
from mxfp4mm.bench import cases

from ..support.inputs import LAYOUTS, assert_close, assert_right, from_matrices, replace_a, varied
from ..support.paths import PATHS, interpreted


@pytest.mark.parametrize("case", cases.RANKED + cases.TESTED, ids=str)
def test_portable_kernel_on_the_leaderboard_shapes(case):
    data = reference.generate_input(*case, device="cpu")
    assert_right(data, interpreted(data))


def test_golden_product(multiply, golden_gemm):
    data = tuple(golden_gemm[name] for name in ["A", "B", "B_q", "B_shuffle", "B_scale_sh"])
    assert_close(multiply(data), golden_gemm["C"].bfloat16())


def test_golden_quantiser_by_value(multiply, golden_quantiser):
    x = golden_quantiser["x"].reshape(-1, 64)
    expected = reference.dequantize(golden_quantiser["codes"], golden_quantiser["scales"]).reshape(-1, 64)
    assert torch.equal(multiply(from_matrices(x, torch.eye(64))).float(), expected)


def test_every_value_near_a_groups_largest_rounds_as_in_the_reference(multiply):
    magnitudes = torch.arange(0x3DE0, 0x40E0, dtype=torch.int16).view(torch.bfloat16)  # from 0.109 to 6.97
    values = torch.cat([magnitudes, -magnitudes]).view(-1, 16)
    x = torch.cat([values, torch.full_like(values, 6)], 1).view(-1, 64)
    assert torch.equal(multiply(from_matrices(x, torch.eye(64))).float(), reference.dequantize(*reference.quantize(x)))


@pytest.mark.parametrize("m", [0, 1, 3, 17, 1000])
def test_any_m(multiply, m):
    data = varied(m, 64, 64)
    assert_right(data, multiply(data))


@pytest.mark.parametrize(
    "shape",
    [(33, 64, 1664), (2, 64, 2880), (5, 320, 192), (1, 512, 64), (8, 512, 64), (2, 64, 4160)],
    ids=str,
)
def test_shapes_that_fit_no_tile(multiply, shape):
    data = varied(*shape)
    assert (data[4].view(torch.uint8) == 0xFF).any()
    assert_right(data, multiply(data))


@pytest.mark.parametrize("multiply", PATHS)
@hypothesis.settings(max_examples=6)
@hypothesis.given(
    m=strategies.integers(1, 40),
    n=strategies.sampled_from([64, 192]),
    k=strategies.sampled_from([64, 320]),
    seed=strategies.integers(0, 2**32),
)
def test_random_products(multiply, m, n, k, seed):
    data = varied(m, n, k, seed)
    assert_right(data, multiply(data))


@pytest.mark.parametrize("lay_out", LAYOUTS)
def test_any_memory_layout(multiply, lay_out):
    data = varied(5, 64, 320)
    assert_right(data, multiply(tuple(map(lay_out, data))))


def test_a_repeated_row(multiply):
    data = varied(1, 64, 320)
    data = replace_a(data, data[0].expand(3, -1))
    assert_right(data, multiply(data))


def test_only_three_tensors_are_read_and_uint8_will_do(multiply):
    data = varied(3, 64, 320)
    assert_right(data, multiply((data[0], None, None, data[3].view(torch.uint8), data[4].view(torch.uint8))))


def test_zeros_and_outliers(multiply):
    a, b = varied(8, 64, 320)[:2]
    a[0], a[1, 32:64], b[3], b[4, 64:96] = 0, -0.0, 0, 0
    a[3, 7], a[4, 300], b[9, 200] = 3e4, -1e30, 5e3
    data = from_matrices(a, b)
    output = multiply(data)
    assert_right(data, output)
    assert not output[0].any()
    assert not output[:, 3].any()


def test_denormals_count(multiply):
    """The weights are huge, so that a flush to zero lies far outside the tolerance."""
    a, b = varied(2, 64, 320)[:2]
    data = from_matrices(a.clamp(-1.9, 1.9) * 2.0**-127, b * 2.0**124)
    assert (data[0].float().abs() < 2.0**-126).all()
    assert reference.ref_kernel(data).abs().median() > 0.1
    assert_right(data, multiply(data))


def test_every_scale_byte_is_exact(multiply):
    """Row i of A and of B has scale byte i. Where a product fits fp32, its 64 terms add exactly."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(0, 256, (2, 256, 32), dtype=torch.uint8, generator=generator)
    codes[:, :, ::16] = 0x77  # A 6 in every group fixes A's scale.
    row_bytes = torch.arange(256).clamp(max=252)
    scales = row_bytes[:, None].expand(256, 2).to(torch.uint8)
    a = reference.dequantize(codes[0], scales).bfloat16()
    assert torch.equal(reference.quantize(a)[1], scales)
    data = reference.pack_input(a, a, codes[1], scales)
    fits = (row_bytes[:, None] + row_bytes - 254).abs() < 100
    assert torch.equal(multiply(data)[fits], reference.ref_kernel(data)[fits])


@pytest.mark.parametrize("group", [0, 25, 51])
def test_weight_scale_134_is_128_and_255_is_nan(multiply, group):
    a, b = varied(2, 64, 1664)[:2]
    codes, scales = reference.quantize(b)
    scales[5, group], scales[40, group] = 134, 255
    data = reference.pack_input(a, b, codes, scales)
    output = multiply(data)
    assert_right(data, output)
    assert output.isnan().any(0).nonzero().flatten().tolist() == [40]


def test_nan_or_inf_spoils_its_own_row_only(multiply):
    data = varied(17, 64, 320)
    clean = multiply(data)
    a = data[0].clone()
    a[1, 0], a[6, 319], a[16, 101], a[9, 64:96] = torch.nan, torch.inf, -torch.inf, torch.nan
    spoiled = ~a.isfinite().all(1)
    output = multiply(replace_a(data, a))
    assert not output[spoiled].isfinite().any()
    assert torch.equal(output[~spoiled], clean[~spoiled])


def test_the_same_inputs_give_the_same_bits(multiply):
    data = varied(2, 64, 4160)
    assert torch.equal(multiply(data), multiply(data))
