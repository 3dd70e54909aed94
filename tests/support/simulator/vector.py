"""Vector arithmetic. `decode` takes the modifiers that it honours out of `modifiers`."""

import functools
import re

import numpy as np

from .assembly import SimulationError
from .scalar import RELATIONS
from .wave import LANES


def _int(x):
    return x.view(np.int32)


def _float(x):
    return x.view(np.float32)


def _sign_extend(x, bits):
    return (_int(x << (32 - bits)) >> _int(np.uint32(32 - bits))).view(np.uint32)


def _permute_bytes(high, low, selectors):
    pool = np.stack([low, high], 1).view(np.uint8)
    choices = selectors.view(np.uint8).reshape(LANES, 4)
    if ((choices >= 8) & (choices < 12)).any():
        raise SimulationError("unknown selector")
    picked = np.take_along_axis(pool, choices & 7, 1)
    return np.where(choices < 8, picked, np.uint8(255) * (choices > 12)).view(np.uint32)[:, 0]


def _to_bf16(x):
    return np.where(np.isnan(_float(x)), x >> 16 | 0x40, (x + 0x7FFF + (x >> 16 & 1)) >> 16)


def _to_fp16(x):
    return _float(x).astype(np.float16).view(np.uint16).astype(np.uint32)


def _truth_table(table, x, y, z):
    result = np.zeros_like(x)
    for row in range(8):
        if table >> row & 1:
            result |= (x if row & 4 else ~x) & (y if row & 2 else ~y) & (z if row & 1 else ~z)
    return result


# All on uint32 lanes. The old 16-bit operations clear the high half.
_OPERATIONS = {
    "v_mov_b32": lambda x: x,
    "v_accvgpr_read_b32": lambda x: x,
    "v_accvgpr_write_b32": lambda x: x,
    "v_accvgpr_mov_b32": lambda x: x,
    "v_bfrev_b32": lambda x: sum((x >> bit & 1) << (31 - bit) for bit in range(32)),
    "v_and_b32": lambda x, y: x & y,
    "v_or_b32": lambda x, y: x | y,
    "v_xor_b32": lambda x, y: x ^ y,
    "v_or3_b32": lambda x, y, z: x | y | z,
    "v_and_or_b32": lambda x, y, z: x & y | z,
    "v_bfi_b32": lambda x, y, z: x & y | ~x & z,
    "v_bfe_u32": lambda x, y, z: x >> (y & 31) & ((1 << (z & 31)) - 1),
    "v_bfe_i32": lambda x, y, z: _sign_extend(x >> (y & 31), z & 31),
    "v_perm_b32": _permute_bytes,
    "v_lshlrev_b32": lambda x, y: y << (x & 31),
    "v_lshrrev_b32": lambda x, y: y >> (x & 31),
    "v_ashrrev_i32": lambda x, y: _int(y) >> _int(x & 31),
    "v_lshlrev_b16": lambda x, y: y << (x & 15) & 0xFFFF,
    "v_lshrrev_b16": lambda x, y: (y & 0xFFFF) >> (x & 15),
    "v_add_u16": lambda x, y: (x + y) & 0xFFFF,
    "v_add_u32": lambda x, y: x + y,
    "v_sub_u32": lambda x, y: x - y,
    "v_add3_u32": lambda x, y, z: x + y + z,
    "v_xad_u32": lambda x, y, z: (x ^ y) + z,
    "v_add_lshl_u32": lambda x, y, z: (x + y) << (z & 31),
    "v_lshl_add_u32": lambda x, y, z: (x << (y & 31)) + z,
    "v_lshl_or_b32": lambda x, y, z: x << (y & 31) | z,
    "v_mul_lo_u32": lambda x, y: x * y,
    "v_mul_u32_u24": lambda x, y: (x & 0xFFFFFF) * (y & 0xFFFFFF),
    "v_mad_u32_u24": lambda x, y, z: (x & 0xFFFFFF) * (y & 0xFFFFFF) + z,
    "v_mad_i32_i24": lambda x, y, z: _sign_extend(x, 24) * _sign_extend(y, 24) + z,
    "v_max_u32": np.maximum,
    "v_max3_u32": lambda x, y, z: np.maximum(np.maximum(x, y), z),
    "v_max_i32": lambda x, y: np.maximum(_int(x), _int(y)),
    "v_min_i32": lambda x, y: np.minimum(_int(x), _int(y)),
    "v_add_f32": lambda x, y: _float(x) + _float(y),
    "v_mul_f32": lambda x, y: _float(x) * _float(y),
    "v_sub_f32": lambda x, y: _float(x) - _float(y),
    "v_max3_i32": lambda x, y, z: np.maximum(np.maximum(_int(x), _int(y)), _int(z)),
    "v_pack_b32_f16": lambda x, y: x & 0xFFFF | y << 16,
    "v_cvt_f16_f32": lambda x: _to_fp16(x),
    "v_cvt_pk_f16_f32": lambda x, y: _to_fp16(x) | _to_fp16(y) << 16,
    "v_cvt_pk_bf16_f32": lambda x, y: _to_bf16(x) | _to_bf16(y) << 16,
}
# These work on one half at a time: 16 bits of a register, or one register of two.
_PACKED = {
    "v_pk_max_u16": np.maximum,
    "v_pk_lshrrev_b16": lambda x, y: y >> (x & 15),
    "v_pk_add_f32": _OPERATIONS["v_add_f32"],
    "v_pk_mul_f32": _OPERATIONS["v_mul_f32"],
    "v_pk_fma_f32": lambda x, y, z: (_float(x).astype(np.float64) * _float(y) + _float(z)).astype(np.float32),
}
# SDWA's selections, as (first bit, bits).
_SELECTIONS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16)} | {f"BYTE_{i}": (8 * i, 8) for i in range(4)}


def _source(operand, position, modifiers):
    """A function that reads one 32-bit source, after SDWA's selection."""
    first, bits = _SELECTIONS[modifiers.pop(f"src{position}_sel", "DWORD")]
    if bits == 32:
        return lambda wave: wave.read(operand)
    if getattr(operand, "sign_extended", False):
        return lambda wave: _sign_extend(wave.read(operand) >> first, bits)
    return lambda wave: wave.read(operand) >> first & ((1 << bits) - 1)


def _lanewise(operation, target, readers, modifiers):
    first, bits = _SELECTIONS[modifiers.pop("dst_sel", "DWORD")]
    if modifiers.get("dst_unused") == "UNUSED_PAD":
        del modifiers["dst_unused"]

    def execute(wave):
        result = operation(*[reader(wave) for reader in readers]).view(np.uint32)
        wave.write(target, result if bits == 32 else (result & ((1 << bits) - 1)) << first)

    return execute


def _packed(name, target, sources, modifiers):
    low_from, high_from = modifiers.pop("op_sel", (0, 0, 0)), modifiers.pop("op_sel_hi", (1, 1, 1))
    is_wide = target.count == 2
    negated = [modifiers.pop(key, (0, 0, 0)) for key in ("neg_lo", "neg_hi")] if is_wide else [(0, 0, 0)] * 2

    def execute(wave):
        if is_wide:
            halves = [wave.read_all(source, 2) for source in sources]
        else:
            halves = [(x & 0xFFFF, x >> 16) for x in map(wave.read, sources)]
        low, high = (
            _PACKED[name](
                *(pair[i] ^ np.uint32(sign << 31) for pair, i, sign in zip(halves, choices, signs, strict=False))
            ).view(np.uint32)
            for choices, signs in zip((low_from, high_from), negated, strict=True)
        )
        wave.write(target, np.stack([low, high]) if is_wide else low | high << 16)

    return execute


def _compare(relation, kind, target, sources, modifiers):
    dtype = {"u16": np.uint16, "i32": np.int32, "u32": np.uint32, "i64": np.int64}[kind]
    if kind == "i64":
        readers = [lambda wave, source=source: wave.read_wide(source) for source in sources]
    else:
        readers = [_source(source, position, modifiers) for position, source in enumerate(sources)]
    return lambda wave: wave.write_mask(target, relation(*(reader(wave).astype(dtype) for reader in readers)))


def _multiply_add_wide(target, carry, x, y, z):
    def execute(wave):
        addend = wave.read_wide(z)
        total = wave.read(x).astype(np.uint64) * wave.read(y) + addend
        wave.write(target, total.view(np.uint32).reshape(LANES, 2).T)
        wave.write_mask(carry, total < addend)

    return execute


def _shift_add_wide(target, x, shift, y):
    def execute(wave):
        total = (wave.read_wide(x) << np.uint64(shift)) + wave.read_wide(y)
        wave.write(target, total.view(np.uint32).reshape(LANES, 2).T)

    return execute


def _across_rows(operation, target, sources, modifiers):
    """DPP: the first source comes from another lane. A bank is four lanes of a row of 16."""
    lane = np.arange(LANES)
    enabled = modifiers.pop("bank_mask") >> lane % 16 // 4 & modifiers.pop("row_mask") >> lane // 16 & 1 == 1
    if "quad_perm" in modifiers:
        origin = lane // 4 * 4 + np.tile(modifiers.pop("quad_perm"), LANES // 4)
    elif "row_bcast" in modifiers:
        origin = lane // 16 * 16 - 1 if modifiers.pop("row_bcast") == 15 else np.where(lane < 32, -1, 31)
    else:
        origin = lane + modifiers.pop("row_shl", 0) - modifiers.pop("row_shr", 0)
        origin[origin // 16 != lane // 16] = -1
    if not modifiers.pop("bound_ctrl", 0):  # With it, a lane that has no origin reads zero.
        enabled &= origin >= 0

    def execute(wave):
        result = operation(
            np.where(origin >= 0, wave.read(sources[0])[origin], np.uint32(0)), *map(wave.read, sources[1:])
        )
        wave.write(target, np.where(enabled, result.view(np.uint32), wave.registers[target.first]))

    return execute


def _swap_rows(width, first, second):
    """The odd rows of `width` lanes in `first` change places with the even rows in `second`."""
    odd = np.arange(LANES) // width % 2 == 1

    def execute(wave):
        x, y = wave.read(first), wave.read(second)
        x[odd], y[~odd] = y[~odd], x[odd]
        wave.write(first, x)
        wave.write(second, y)

    return execute


def decode(name, operands, modifiers):
    if not name.startswith("v_"):
        return None
    name = re.sub(r"_(e32|e64|sdwa)$", "", name)
    target, *sources = operands
    if name in _PACKED:
        return _packed(name, target, sources, modifiers)
    if match := re.fullmatch(r"v_cmp_(\w\w)_(u16|i32|u32|i64)", name):
        return _compare(RELATIONS[match[1]], match[2], target, sources, modifiers)
    if name == "v_lshl_add_u64":
        return _shift_add_wide(*operands)
    if name == "v_mad_u64_u32":
        return _multiply_add_wide(*operands)
    if match := re.fullmatch(r"v_permlane(16|32)_swap_b32", name):
        return _swap_rows(int(match[1]), *operands)
    if name.endswith("_dpp") and name[:-4] in _OPERATIONS:
        return _across_rows(_OPERATIONS[name[:-4]], target, sources, modifiers)
    if name in ("v_readlane_b32", "v_readfirstlane_b32"):
        return lambda wave: wave.write(target, wave.read(sources[0])[sources[1] if sources[1:] else 0])

    readers = [_source(source, position, modifiers) for position, source in enumerate(sources)]
    if name == "v_cvt_f32_f16":
        kept = 0x7FFF if sources[0].absolute else 0xFFFF
        return _lanewise(
            lambda x: (x & kept).astype(np.uint16).view(np.float16).astype(np.float32), target, readers, modifiers
        )
    if name == "v_cndmask_b32":
        readers[2] = lambda wave: wave.read_mask(sources[2])
        return _lanewise(lambda x, y, mask: np.where(mask, y, x), target, readers, modifiers)
    if name == "v_sub_u32" and modifiers.pop("clamp", False):
        return _lanewise(lambda x, y: np.maximum(x, y) - y, target, readers, modifiers)
    if name == "v_bitop3_b32":
        return _lanewise(functools.partial(_truth_table, modifiers.pop("bitop3")), target, readers, modifiers)
    if name == "v_bitop3_b16":  # Unlike the old 16-bit operations, it keeps the high half.
        table = modifiers.pop("bitop3")
        readers.append(lambda wave: wave.registers[target.first] & 0xFFFF0000)
        return _lanewise(lambda x, y, z, kept: _truth_table(table, x, y, z) & 0xFFFF | kept, target, readers, modifiers)
    return _lanewise(_OPERATIONS[name], target, readers, modifiers) if name in _OPERATIONS else None
