"""The route through aiter, against a stand-in with the signature and layouts of aiter f3be04a."""

import sys
import types
import warnings

import pytest
import torch

from mxfp4mm import reference, submission
from mxfp4mm.submission import Aiter, Gfx950

from .inputs import assert_right, varied
from .paths import dispatching, needs_runner_triton
from .simulator.device import SimulatedGpu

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
    with dispatching(), SimulatedGpu().running(submission) as gpu:
        output = submission.custom_kernel((*data[:3], *weights))
    assert [launch.name for launch in gpu.launches] == ["_quantize_kernel"]
    assert_right(data, output)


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
