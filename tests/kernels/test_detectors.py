"""Each detector of poor code says yes to a kernel that has the fault, and no to its healthy twin."""

from unittest import mock

import pytest
import torch
import triton.language as tl

from mxfp4mm import submission
from mxfp4mm.bench import offline, resources
from mxfp4mm.kernels.common.base import gl, gluon_jit
from mxfp4mm.kernels.common.problem import Problem
from mxfp4mm.kernels.hopper import HopperDirect
from mxfp4mm.kernels.hopper.common import wgmma
from mxfp4mm.kernels.hopper.common.ptx import ptx, thread_number

_MMAS = [wgmma.mma_text("bf16", 8, 0, 8, place) for place in (0, 2)]
_TWO_MMAS = tl.constexpr(wgmma.one_in_flight(wgmma.describe_rows("$12", (0, 2)), _MMAS))


@gluon_jit
def _mma_kernel(out, steps, TOUCHES: tl.constexpr):
    """If it TOUCHES the accumulators of MMAs in flight, ptxas has to wait for each."""
    acc, word = wgmma.zero_accumulators(8), thread_number()
    for step in range(steps):
        acc = wgmma.update(_TWO_MMAS, acc, (word, word, word, word, step))
        if TOUCHES:
            acc = wgmma.biased(acc, (acc[1], acc[2]))
    acc = wgmma.finish_mmas(acc)
    ptx("st.global.b32 [$1], $2;", (out + word, (acc[0] + acc[1] + acc[2] + acc[3]).to(gl.int32)))


@pytest.mark.parametrize("detector", [resources.waits_for_each_mma, resources.serialises_mmas])
@pytest.mark.parametrize("has_fault", [False, True])
def test_mmas_that_do_not_overlap(detector, has_fault):
    launches = []
    with offline.standing_in(offline.HOPPER, launches.append):
        _mma_kernel[(1,)](torch.empty(128, dtype=torch.int32, device="meta"), 7, has_fault)
    assert detector(*launches) == has_fault


@pytest.mark.parametrize(("warps", "has_fault"), [(4, False), (32, True)])
def test_spills_on_hopper(warps, has_fault):
    launches = offline.compile_problem(offline.HOPPER, HopperDirect(16, 64, warps), Problem(64, 64, 16384, 64))
    assert resources.spills(*launches) == has_fault


@pytest.mark.parametrize(("copy", "has_fault"), [("[R5], desc[UR16]", False), ("[R5+UR0], desc[UR1]", True)])
def test_a_misencoded_copy(copy, has_fault):
    """Only some releases of ptxas write one."""
    with mock.patch.object(resources, "_sass", return_value=f"LDGSTS.E.BYPASS.128 {copy}[R2.64] ;"):
        assert resources.misencodes_copies(None) == has_fault


@pytest.mark.parametrize(("place", "has_fault"), [(0, False), (1, True), (2, False)])
def test_a_wide_multiply_before_inside_and_after_a_loaders_step(place, has_fault):
    code = ["BAR.SYNC R2, 0x1e0 ; UIMAD.WIDE UR6, UR7, 0x100, URZ ;", "ARRIVES.LDGSTSBAR.64.ARVCNT [UR9] ;"]
    code.insert(place, "IMAD.WIDE.U32 R4, R9, UR18, R2 ;")
    with mock.patch.object(resources, "_sass", return_value=" ".join(code)):
        assert resources.loaders_multiply_wide(None) == has_fault


def test_spills_on_gfx950():
    shape = 64, 64, 16384
    configs = submission.native_gfx950(*shape), submission.Gfx950(32, 4, 16, 8)
    found = [any(map(resources.spills, offline.compile_launches(offline.GFX950, each, shape))) for each in configs]
    assert found == [False, True]
