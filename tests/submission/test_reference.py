"""The reference against aiter's own bytes, and its verdicts."""

import pytest
import torch

from mxfp4mm import reference, submission
from mxfp4mm.bench import baselines, cases

from ..support.inputs import assert_close, assert_right


def test_quantiser_matches_aiter_bit_for_bit(golden_quantiser):
    codes, scales = reference.quantize(golden_quantiser["x"])
    assert torch.equal(codes, golden_quantiser["codes"])
    assert torch.equal(scales, golden_quantiser["scales"])


def test_layouts_and_product_match_aiter(golden_gemm):
    data = reference.pack_input(golden_gemm["A"], golden_gemm["B"], *reference.quantize(golden_gemm["B"]))
    for name, tensor in zip(["B_q", "B_shuffle", "B_scale_sh"], data[2:], strict=True):
        assert torch.equal(tensor.view(torch.uint8), golden_gemm[name]), name
    assert torch.equal(reference.ref_kernel(data), golden_gemm["C"].bfloat16())


def test_inputs_come_from_one_generator_a_first():
    generator = torch.Generator().manual_seed(7)
    a, b, b_q, b_shuffle, b_scale_sh = reference.generate_input(3, 64, 128, 7, "cpu")
    assert torch.equal(a, torch.randn((3, 128), dtype=torch.bfloat16, generator=generator))
    assert torch.equal(b, torch.randn((64, 128), dtype=torch.bfloat16, generator=generator))
    assert b_q.dtype == b_shuffle.dtype == torch.float4_e2m1fn_x2
    assert (b_scale_sh.dtype, b_scale_sh.shape) == (torch.float8_e8m0fnu, (256, 8))


def test_a_failure_gives_the_count_and_the_worst_element():
    expected = torch.ones(4, 8, dtype=torch.bfloat16)
    output = expected.clone()
    output[0, 0], output[1, 2], output[3, 5] = 1.015625, 1.03125, 3
    assert reference.compare(output, expected) == (
        False,
        "2 of 32 elements differ; the worst is C[3, 5] = 3, expected 1",
    )


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (None, "a tensor"),
        (torch.ones(1, 2, dtype=torch.bfloat16), "shape"),
        (torch.ones(2, 2), "dtype"),
        (torch.full((2, 2), torch.nan, dtype=torch.bfloat16), "4 of 4"),
    ],
)
def test_other_wrong_outputs_fail(output, cause):
    passed, message = reference.compare(output, torch.ones(2, 2, dtype=torch.bfloat16))
    assert not passed
    assert cause in message


def test_a_tie_goes_to_the_even_code():
    x = torch.zeros(1, 32)
    x[0, :2] = torch.tensor([3, -0.625])
    codes, scales = reference.quantize(x)
    assert scales.item() == 126
    assert_close(reference.dequantize(codes, scales)[:, :2], torch.tensor([[3, -0.5]]))


@pytest.mark.gpu
@pytest.mark.parametrize("case", cases.RANKED + cases.TESTED, ids=str)
def test_reference_agrees_with_aiter_itself(case):
    if not (torch.version.hip and submission.load_aiter()):
        pytest.skip("needs AMD's aiter and its GPU")
    data = reference.generate_input(*case)
    assert_right(data, baselines.aiter_reference(data))
