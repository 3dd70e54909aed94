"""The simulator is right on code known to be right, and fails on code made wrong."""

import re

import pytest
import torch
import triton
import triton.language as tl

from mxfp4mm import reference

from ..support.inputs import assert_close, assert_right, varied
from ..support.paths import needs_runner_triton, simulated
from ..support.simulator.assembly import SimulationError
from ..support.simulator.device import SimulatedGpu

pytestmark = needs_runner_triton


@triton.jit
def _plain_scaled_dot(a, a_scales, b, b_scales, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    row, column = tl.arange(0, M)[:, None], tl.arange(0, N)[:, None]
    byte, group = tl.arange(0, K // 2)[None, :], tl.arange(0, K // 32)[None, :]
    product = tl.dot_scaled(
        tl.load(a + row * (K // 2) + byte),
        tl.load(a_scales + row * (K // 32) + group),
        "e2m1",
        tl.load(b + column * (K // 2) + byte).T,
        tl.load(b_scales + column * (K // 32) + group),
        "e2m1",
    )
    tl.store(out + row * N + column.T, product)


@pytest.mark.parametrize(
    ("m", "n", "k", "warps", "mfmas"),
    [(16, 32, 256, 2, 4), (16, 32, 256, 4, 16), (32, 64, 256, 4, 16), (64, 64, 512, 2, 64)],
)
def test_calibration_on_tritons_own_scaled_dot(m, n, k, warps, mfmas):
    generator = torch.Generator().manual_seed(0)

    def operand(rows):
        """No two groups of a row share a scale, nor two rows of an MFMA's 16 in one group."""
        scales = 119 + (5 * torch.arange(rows)[:, None] + 3 * torch.arange(k // 32)) % 17
        return torch.randint(0, 256, (rows, k // 2), dtype=torch.uint8, generator=generator), scales.byte()

    a, b = operand(m), operand(n)
    with SimulatedGpu().running() as gpu:
        out = a[0].new_empty((m, n), dtype=torch.float32)
        _plain_scaled_dot[(1,)](*a, *b, out, m, n, k, num_warps=warps, matrix_instr_nonkdim=16)
    assert gpu.executed[0]["v_mfma_scale_f32_16x16x128_f8f6f4"] == mfmas
    left, right = reference.dequantize(*a).double(), reference.dequantize(*b).double()
    assert ((out - left @ right.T).abs() <= 2**-22 * (left.abs() @ right.abs().T)).all()


def _with_fault(pattern, replacement, shape=(5, 64, 320)):
    """Run the native kernel with every match of `pattern` in its assembly replaced."""

    def edit(launch, lines):
        text, count = re.subn(pattern, replacement, "\n".join(lines))
        assert count, "the fault was not planted"
        return [line for line in text.splitlines() if line]

    data = varied(*shape)
    return simulated(data, SimulatedGpu(edit=edit)), reference.ref_kernel(data)


CONVERT = r"(v_cvt_scalef32_pk_fp4_bf16 v\d+, (v\d+),.*)"
MFMA = r"(v_mfma_scale.*)"


def test_a_harmless_edit_still_passes():
    assert_close(*_with_fault(MFMA, r"s_nop 0\n\1"))


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        pytest.param(CONVERT, r"v_perm_b32 \2, \2, \2, 0x1000302\n\1", id="swapped nibbles"),
        pytest.param(r"(buffer_load_dword v\d+, (v\d+),.*)", r"v_xor_b32_e32 \2, 4, \2\n\1", id="wrong scales"),
        pytest.param(r"(ds_bpermute_b32.*)", r"\1 offset:4", id="codes from the wrong lane"),
        pytest.param(r"(v_mfma_scale.*) op_sel_hi:\[0,0,0\]", r"\1 op_sel_hi:[0,1,0]", id="wrong scale byte selected"),
        pytest.param(r"op_sel:\[0,0,1,0\]", "op_sel:[0,0,0,1]", id="wrong destination byte"),
    ],
)
def test_a_planted_fault_gives_wrong_answers(pattern, replacement):
    output, expected = _with_fault(pattern, replacement)
    with pytest.raises(AssertionError, match="elements differ"):
        assert_close(output, expected)


@pytest.mark.parametrize(
    ("pattern", "replacement", "cause"),
    [
        pytest.param(
            r"v_min_i32_e32 (v\d+), s\d+,", r"v_mov_b32_e32 \1,", "outside the tensors", id="dropped row clamp"
        ),
        pytest.param(
            r"v_cndmask_b32_e\d\d (v\d+), v\d+, (v\d+), .*(?=(\n[^b].*)*\nbuffer_store)",
            r"v_mov_b32_e32 \1, \2",
            "outside the tensors",
            id="dropped store mask",
        ),
        pytest.param(r"buffer_store.*", "", "never written", id="dropped store"),
        pytest.param(r"s_waitcnt vmcnt\(0\)", "s_waitcnt vmcnt(1)", "before the s_waitcnt vmcnt", id="short wait"),
        pytest.param(r"(ds_read.*\n)s_waitcnt.*", r"\1", "before the s_waitcnt lgkmcnt", id="dropped LDS wait"),
        pytest.param("s_barrier", "", "LDS race", id="dropped barrier"),
        pytest.param(CONVERT, r"\1\n\1", "after a partial write", id="partial writes back to back"),
        pytest.param(
            r"(v_mfma.* (v\d+) op_sel)",
            r"v_mov_b32_e32 \2, \2\n\1",
            "a vector write that an MFMA reads",
            id="MFMA too soon",
        ),
        pytest.param("v_pk_max_u16", "v_pk_min_u16", "unknown instruction", id="unknown instruction"),
        pytest.param(" offen", " offen lds", "unknown modifier", id="unknown modifier"),
    ],
)
def test_a_planted_fault_is_an_error(pattern, replacement, cause):
    with pytest.raises(SimulationError, match=cause):
        _with_fault(pattern, replacement, (5, 64, 256))


def test_the_shapes_used_here_pass_unedited():
    for shape in [(5, 64, 256), (5, 64, 320)]:
        data = varied(*shape)
        assert_right(data, simulated(data))
