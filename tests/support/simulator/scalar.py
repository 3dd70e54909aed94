"""Scalar arithmetic. `decode` returns a function of a wave, or None for another kind of name."""

import operator
import re

from .assembly import EXEC, Registers

_EXEC = Registers(EXEC, 2)
RELATIONS = {
    "eq": operator.eq, "lg": operator.ne, "ne": operator.ne,
    "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge,
}  # fmt: skip


def _signed(value, bits=32):
    value &= (1 << bits) - 1
    return value - (value >> (bits - 1) << bits)


def _field(x, control, signed):
    width = control >> 16 & 0x7F
    field = ((_signed(x) if signed else x) >> (control & 31)) & ((1 << width) - 1)
    return _signed(field, width) if signed and width else field


def _nonzero(result, bits):
    return result % (1 << bits) != 0


def _carry(result, bits):
    return not 0 <= result < 1 << bits


def _overflow(result, bits):
    return result != _signed(result, bits)


# name: (the result from SCC and the sources, how SCC is set from it)
_OPERATIONS = {
    "s_mov_b32": (lambda c, x: x, None),
    "s_mov_b64": (lambda c, x: x, None),
    "s_movk_i32": (lambda c, x: _signed(x, 16), None),
    "s_brev_b32": (lambda c, x: int(f"{x:032b}"[::-1], 2), None),
    "s_not_b32": (lambda c, x: ~x, _nonzero),
    "s_add_u32": (lambda c, x, y: x + y, _carry),
    "s_addc_u32": (lambda c, x, y: x + y + c, _carry),
    "s_add_i32": (lambda c, x, y: _signed(x) + _signed(y), _overflow),
    "s_addk_i32": (lambda c, x, y: _signed(x) + _signed(y, 16), _overflow),
    "s_sub_i32": (lambda c, x, y: _signed(x) - _signed(y), _overflow),
    "s_mul_i32": (lambda c, x, y: x * y, None),
    "s_mulk_i32": (lambda c, x, y: x * _signed(y, 16), None),
    "s_mul_hi_i32": (lambda c, x, y: _signed(x) * _signed(y) >> 32, None),
    "s_mul_hi_u32": (lambda c, x, y: x * y >> 32, None),
    "s_and_b32": (lambda c, x, y: x & y, _nonzero),
    "s_and_b64": (lambda c, x, y: x & y, _nonzero),
    "s_andn2_b32": (lambda c, x, y: x & ~y, _nonzero),
    "s_or_b32": (lambda c, x, y: x | y, _nonzero),
    "s_or_b64": (lambda c, x, y: x | y, _nonzero),
    "s_xor_b64": (lambda c, x, y: x ^ y, _nonzero),
    "s_cselect_b64": (lambda c, x, y: x if c else y, None),
    "s_cselect_b32": (lambda c, x, y: x if c else y, None),
    "s_max_i32": (lambda c, x, y: max(_signed(x), _signed(y)), None),
    "s_lshl_b32": (lambda c, x, y: x << (y & 31), _nonzero),
    "s_lshl_b64": (lambda c, x, y: x << (y & 63), _nonzero),
    "s_lshr_b32": (lambda c, x, y: x >> (y & 31), _nonzero),
    "s_ashr_i32": (lambda c, x, y: _signed(x) >> (y & 31), _nonzero),
    "s_bfe_u32": (lambda c, x, y: _field(x, y, False), _nonzero),
    "s_bfe_i32": (lambda c, x, y: _field(x, y, True), _nonzero),
}


def _compare(match, left, right):
    relation, is_signed = RELATIONS[match[2]], match[3] == "i"

    def execute(wave):
        x, y = wave.read_scalar(left), wave.read_scalar(right)
        wave.scc = relation(_signed(x), _signed(y, 16 if match[1] else 32)) if is_signed else relation(x, y)

    return execute


def _narrow_exec(saved, mask):
    def execute(wave):
        before, wanted = wave.read_scalar(_EXEC, 2), wave.read_scalar(mask, 2)
        wave.write_scalar(saved, before)
        wave.write_scalar(_EXEC, before & wanted)
        wave.scc = before & wanted != 0

    return execute


def decode(name, operands, modifiers):
    if name == "s_and_saveexec_b64":
        return _narrow_exec(*operands)
    if match := re.fullmatch(r"s_cmp(k?)_(\w\w)_([iu])32", name):
        return _compare(match, *operands)
    if name not in _OPERATIONS:
        return None
    operation, condition = _OPERATIONS[name]
    target, *sources = operands
    if name in ("s_addk_i32", "s_mulk_i32"):
        sources.insert(0, target)
    widths = [2, 1] if name == "s_lshl_b64" else [target.count] * len(sources)

    def execute(wave):
        values = list(map(wave.read_scalar, sources, widths))
        result = operation(wave.scc, *values)
        if name == "s_max_i32":
            wave.scc = _signed(values[0]) >= _signed(values[1])
        wave.write_scalar(target, result)
        if condition:
            wave.scc = condition(result, 32 * target.count)

    return execute
