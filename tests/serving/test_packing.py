"""Codes in a server's layouts hold the same values, and come back whole."""

import pytest
import torch

import mxfp4mm
from mxfp4mm.bench.expected import fault
from mxfp4mm.kernels.common import repacking
from mxfp4mm.serving.linear import packed_linear
from mxfp4mm.serving.packing import pack_weights, unpack_weights

from ..support.modes import ANY_LAYER


@pytest.mark.parametrize("layout", ["repacked", "spread"])
def test_each_bit_has_its_own_place(monkeypatch, layout):
    monkeypatch.setattr(repacking, "_PIECE", 20)
    one_bit_each = torch.kron(torch.eye(16, dtype=torch.int32), 1 << torch.arange(8)[:, None]).byte()  # of a group
    moved = repacking.repack(one_bit_each, layout)
    assert sorted(moved.tolist()) == sorted(one_bit_each.tolist())
    assert not torch.equal(moved, one_bit_each)
    assert torch.equal(repacking.restore(moved, layout), one_bit_each)


@pytest.mark.parametrize("shape", [(70, 96), (3, 40, 160)])
@pytest.mark.parametrize("layout", ["nibbles", "repacked", "spread"])
def test_an_engine_gets_back_what_it_loaded(shape, layout):
    quantized = mxfp4mm.quantize(torch.randn(shape))
    assert all(map(torch.equal, unpack_weights(layout, *pack_weights(layout, *quantized), *shape[-2:]), quantized))


def _multiplied(a, codes, scales):
    return packed_linear(a, *pack_weights("repacked", codes, scales), None, 16, len(codes), "repacked")


@pytest.mark.parametrize("run", ANY_LAYER)
@pytest.mark.parametrize("m", [3, 70])
def test_every_code_in_every_place(run, m):
    a, codes = torch.randn(m, 192).bfloat16(), torch.randint(256, (70, 96), dtype=torch.uint8)
    scales = torch.randint(120, 136, (70, 6), dtype=torch.uint8)
    assert not fault(run(_multiplied, a, codes, scales), a, codes, scales, None, 16, a.dtype)


@pytest.mark.parametrize(("rows", "bits", "served_bits"), [((2, 8), 8, 16), ((17,), 8, 8), ((1,), 4, 4)])
def test_8_bits_spare_few_rows(rows, bits, served_bits):
    a, quantized = torch.randn(*rows, 192).bfloat16(), mxfp4mm.quantize(torch.randn(64, 192))
    out = packed_linear(a, *pack_weights("nibbles", *quantized), None, bits, 64, "nibbles")
    assert torch.equal(out, mxfp4mm.matmul(a, mxfp4mm.pack(*quantized), activation_bits=served_bits))


def test_fp16_is_refused():
    with pytest.raises(TypeError, match=r"a must be .*bfloat16"):
        _multiplied(torch.zeros(1, 64).half(), *mxfp4mm.quantize(torch.zeros(64, 64)))


@pytest.mark.parametrize(("bits", "layout"), [(8, "repacked"), (4, "repacked"), (8, "spread"), (16, "packed")])
def test_a_layout_that_no_linear_kernel_reads_is_refused(bits, layout):
    a, packed = torch.zeros(32, 64).bfloat16(), pack_weights("nibbles", *mxfp4mm.quantize(torch.zeros(64, 64)))
    with pytest.raises(ValueError, match=f"cannot be '{layout}' with activation_bits={bits}"):
        packed_linear(a, *packed, None, bits, 64, layout)
