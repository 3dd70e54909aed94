"""The route through aiter, against a stand-in with the signature and layouts of aiter f3be04a."""

import sys
import types
import warnings
from unittest import mock

import pytest
import torch

from mxfp4mm import ops, reference, submission
from mxfp4mm.bench import offline
from mxfp4mm.submission import Aiter, Gfx950

from ..support.inputs import assert_close, assert_right, varied
from ..support.paths import dispatching, needs_runner_triton
from ..support.simulator.device import SimulatedGpu

DTYPES = types.SimpleNamespace(fp4x2=torch.float4_e2m1fn_x2, fp8_e8m0=torch.float8_e8m0fnu, bf16=torch.bfloat16)


@pytest.fixture(autouse=True)
def _forget_aiter(monkeypatch):
    monkeypatch.delitem(sys.modules, "aiter", raising=False)
    submission.load_aiter.cache_clear()
    yield
    submission.load_aiter.cache_clear()
    sys.modules.pop("aiter", None)


def _install(monkeypatch, gemm=None):
    monkeypatch.setitem(sys.modules, "aiter", types.SimpleNamespace(gemm_a4w4=gemm, dtypes=DTYPES))


@needs_runner_triton
@pytest.mark.parametrize("m", [1, 2, 16, 33])
@pytest.mark.parametrize("as_bytes", [False, True])
def test_an_unknown_shape_reaches_aiter_in_its_layouts(monkeypatch, m, as_bytes):
    data = varied(m, 512, 512)
    weights = [tensor.view(torch.uint8) if as_bytes else tensor for tensor in data[3:]]
    a_codes, a_scales = reference.quantize(data[0])
    shuffled = reference.shuffle_scales(a_scales)

    def gemm_a4w4(A, B, A_scale, B_scale, bias=None, dtype=DTYPES.bf16, alpha=1.0, beta=0.0, bpreshuffle=True):
        assert (bias, dtype, alpha, beta, bpreshuffle) == (None, DTYPES.bf16, 1.0, 0.0, True)
        assert (A.dtype, B.dtype, A_scale.dtype, B_scale.dtype) == (DTYPES.fp4x2,) * 2 + (DTYPES.fp8_e8m0,) * 2
        wanted = (a_codes, data[3], shuffled.masked_fill(shuffled == 0xFF, 0), data[4])
        for given, expected in zip((A, B, A_scale, B_scale), wanted, strict=True):
            assert given.is_contiguous()
            assert torch.equal(given.view(torch.uint8), expected.view(torch.uint8))
        return reference.ref_kernel(data)

    _install(monkeypatch, gemm_a4w4)
    with dispatching(_gfx950_fault=lambda *_: ""), SimulatedGpu().running(submission) as gpu:
        output = submission.custom_kernel((*data[:3], *weights))
    assert [launch.name for launch in gpu.launches] == ["_quantize_kernel"]
    assert_right(data, output)


def _right_gemm(A, B, A_scale, B_scale, dtype, bpreshuffle):
    def values(codes, scales):
        scales = submission.unshuffle_scales(scales.view(torch.uint8), len(codes), 2 * codes.shape[1])
        return reference.dequantize(codes, scales).double()

    weights = values(submission.unshuffle_codes(B.view(torch.uint8)), B_scale)
    return (values(A.view(torch.uint8), A_scale) @ weights.T).to(dtype)


@needs_runner_triton
@pytest.mark.parametrize(
    ("gemm", "fault"),
    [
        (_right_gemm, ""),
        (lambda *args, **options: _right_gemm(*args, **options).roll(1, 0), "differs"),
        (mock.Mock(side_effect=RuntimeError("no such kernel")), "no such kernel"),
    ],
)
def test_aiter_is_checked_and_the_native_kernel_stands_in(monkeypatch, gemm, fault):
    data = varied(3, 64, 256)
    _install(monkeypatch, gemm)
    with dispatching(), SimulatedGpu().running(submission), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_right(data, submission.custom_kernel(data))
        plan = submission.plan_for(data[0], *data[3:])
        messages = [str(item.message) for item in caught]
        assert_close(ops.dense._matmul(data[0], *data[3:], torch.ones(64)), reference.ref_kernel(data) + 1)
    assert plan.path.startswith("Gfx950" if fault else "Aiter")
    assert [fault in message and fault in plan.fallback for message in messages] == ([True] if fault else [])


@pytest.mark.parametrize(("used_before", "kinds"), [((), ["Aiter", "Gfx950"]), ((1,), ["Gfx950", "Aiter"])])
def test_aiter_never_meets_a_second_gpu(monkeypatch, used_before, kinds):
    _install(monkeypatch)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda index: index in used_before)
    with dispatching(_verdict=lambda *_: ""), offline.standing_in(offline.GFX950, print):
        paths = [submission.gfx950_plan(torch.device("cuda", i), (3, 64, 256), True)[0].path for i in range(2)]
    assert [path.partition("(")[0] for path in paths] == kinds
    assert "several GPUs" in paths[kinds.index("Gfx950")]


@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ((48, 4096, 4096), Aiter),
        ((256, 3072, 1536), Gfx950),  # in the table
        ((0, 4096, 4096), Gfx950),
        ((64, 2880, 2880), Gfx950),
        ((64, 512, 1664), Gfx950),
        ((32769, 65536, 256), Gfx950),
        ((2**20, 64, 4096), Gfx950),
        ((1, 2**18, 16384), Gfx950),
    ],
)
def test_what_aiter_mishandles_stays_with_us(monkeypatch, shape, kind):
    _install(monkeypatch)
    assert isinstance(submission.choose_gfx950(*shape), kind)


@pytest.mark.parametrize(
    ("source", "warning"),
    [("def join_aiters(): ...", None), ("import a_missing_library", "fails to import"), ("raise OSError", "OSError")],
)
def test_another_or_a_broken_aiter_is_not_used(monkeypatch, tmp_path, source, warning):
    (tmp_path / "aiter.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert isinstance(submission.choose_gfx950(48, 4096, 4096), Gfx950)
    assert [warning in str(item.message) for item in caught] == ([True] if warning else [])


def test_a_known_shape_does_not_import_aiter(monkeypatch, tmp_path):
    (tmp_path / "aiter.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    submission.choose_gfx950(4, 2880, 512)
    assert "aiter" not in sys.modules
