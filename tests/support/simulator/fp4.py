"""The scaled conversions to and from FP4, and the MFMAs."""

from functools import partial

import numpy as np
import torch

from .assembly import Registers, SimulationError

CONVERT = "v_cvt_scalef32_pk_fp4_bf16"
MFMA = "v_mfma_scale_f32_16x16x128_f8f6f4"

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_EVEN_FIRST = np.array([0, 2, 4, 6, 1, 3, 5, 7])
_FP4_FORMAT = 4


def _nearest_code(bf16_bits, exponent):
    """Ties go to the even code, and all beyond 6 to 6."""
    values = (bf16_bits << 16).view(np.float32).astype(np.float64)
    scaled = np.fmin(np.abs(values) / 2.0 ** (exponent.astype(np.int64) - 127), 6)
    nearest = np.abs(scaled[:, None] - _MAGNITUDES[_EVEN_FIRST]).argmin(1)
    return _EVEN_FIRST[nearest].astype(np.uint32) | (bf16_bits >> 15) << 3


def _convert(target, source, scale, modifiers):
    selection = modifiers.pop("op_sel", (0, 0, 0, 0))
    if any(selection[:2]):
        raise SimulationError("unknown op_sel")
    shift = 8 * (selection[2] + 2 * selection[3])

    def execute(wave):
        pair, exponent = wave.read(source), wave.read(scale) >> 23 & 0xFF
        byte = _nearest_code(pair & 0xFFFF, exponent) | _nearest_code(pair >> 16, exponent) << 4
        wave.write(target, wave.read(target) & ~np.uint32(0xFF << shift) | byte << shift)

    return execute


def _matrix(wave, codes, scales, byte):
    """[16 rows, 128]: lane 16 g + r holds group g of row r, lowest nibble first, and its scale."""
    if not isinstance(scales, Registers):
        raise SimulationError("unknown kind of scale")
    nibbles = wave.read_all(codes, 4).T[:, :, None] >> np.arange(0, 32, 4, dtype=np.uint32) & 15
    exponents = (wave.read(scales) >> 8 * byte & 0xFF).astype(np.int64)
    factors = np.where(exponents == 255, np.nan, 2.0 ** (exponents - 127))
    groups = _VALUES[nibbles].reshape(4, 16, 32) * factors.reshape(4, 16, 1)
    return groups.transpose(1, 0, 2).reshape(16, 128)


def _accumulate(wave, target, left, right, addend):
    """Element (i, j) is in register i % 4 of lane 16 (i // 4) + j."""
    product = (left @ right.T).reshape(4, 4, 16).transpose(1, 0, 2).reshape(4, 64)
    wave.write(target, (product + wave.read_all(addend, 4).view(np.float32)).astype(np.float32).view(np.uint32))


def _mfma(target, a, b, addend, a_scale, b_scale, modifiers):
    if (modifiers.pop("cbsz", 0), modifiers.pop("blgp", 0)) != (_FP4_FORMAT, _FP4_FORMAT):
        raise SimulationError("unknown operand format")
    if not isinstance(addend, Registers) and addend != 0:
        raise SimulationError("unknown constant")
    low, high = modifiers.pop("op_sel", (0, 0, 0)), modifiers.pop("op_sel_hi")

    def execute(wave):
        left = _matrix(wave, a, a_scale, low[0] + 2 * high[0])
        right = _matrix(wave, b, b_scale, low[1] + 2 * high[1])
        _accumulate(wave, target, left, right, addend)

    return execute


def _widen(dtype, target, source, scale, modifiers):
    selection = modifiers.pop("op_sel", (0, 0, 0))
    if selection[2]:
        raise SimulationError("unknown op_sel")

    def execute(wave):
        byte = wave.read(source) >> 8 * (selection[0] + 2 * selection[1])
        exponents = (wave.read(scale) >> 23 & 0xFF).astype(np.int64)[:, None]
        values = _VALUES[np.stack([byte & 15, byte >> 4 & 15], 1)] * np.where(
            exponents == 255, np.nan, 2.0 ** (exponents - 127)
        )
        wave.write(target, torch.from_numpy(values).to(dtype).view(torch.int32).numpy().view(np.uint32)[:, 0])

    return execute


def _wide_mfma(dtype, target, a, b, addend, modifiers):
    if not isinstance(addend, Registers) and addend != 0:
        raise SimulationError("unknown constant")

    def matrix(wave, operand):
        """[16 rows, 32]: lane 16 g + r holds values 8 g to 8 g + 7 of row r."""
        values = torch.from_numpy(wave.read_all(operand, 4).T.copy().view(np.int32)).view(dtype).double().numpy()
        return values.reshape(4, 16, 8).transpose(1, 0, 2).reshape(16, 32)

    return lambda wave: _accumulate(wave, target, matrix(wave, a), matrix(wave, b), addend)


_BUILDERS = {
    CONVERT: _convert,
    MFMA: _mfma,
    "v_cvt_scalef32_pk_bf16_fp4": partial(_widen, torch.bfloat16),
    "v_cvt_scalef32_pk_f16_fp4": partial(_widen, torch.float16),
    "v_mfma_f32_16x16x32_bf16": partial(_wide_mfma, torch.bfloat16),
    "v_mfma_f32_16x16x32_f16": partial(_wide_mfma, torch.float16),
}


def decode(name, operands, modifiers):
    build = _BUILDERS.get(name)
    return build and build(*operands, modifiers)
