"""Loads and stores: scalar, buffer, global and LDS."""

import re

import numpy as np

from .assembly import SimulationError
from .wave import LANES

_SIZES = {
    "ubyte": 1, "byte": 1, "u8": 1, "b8": 1, "ushort": 2, "short": 2, "u16": 2, "b16": 2, "dword": 4, "b32": 4,
    "dwordx2": 8, "b64": 8, "dwordx4": 16, "b128": 16, "dwordx8": 32,
}  # fmt: skip
_PLAIN_BUFFER_FORMAT = 0x27000
_CACHE_BITS = ("sc0", "sc1", "nt")  # These change no value, while no two workgroups touch the same output.


def _to_registers(data):
    """[lanes, bytes] to [registers, lanes], with zeros above a short load."""
    padded = np.zeros((data.shape[0], max(data.shape[1], 4)), np.uint8)
    padded[:, : data.shape[1]] = data
    return padded.view(np.uint32).T


def _to_bytes(wave, operand, size, first=0):
    return np.ascontiguousarray(wave.read_all(operand, max(size // 4, 1)).T).view(np.uint8)[:, first : first + size]


def _scalar_load(size, target, base, offset):
    def execute(wave):
        address = np.array([wave.read_scalar(base, 2) + wave.read_scalar(offset)])
        wave.issue("lgkmcnt", target, _to_registers(wave.memory.load(address, size)), in_order=False)

    return execute


def _buffer_access(is_load, size, operands, modifiers):
    """A lane whose offset is past the descriptor's end loads zeros and stores nothing."""
    data, lane_offsets, descriptor, scalar_offset = operands
    fixed_offset = modifiers.pop("offset", 0)
    for bit in _CACHE_BITS:
        modifiers.pop(bit, None)
    if not modifiers.pop("offen", False) or scalar_offset != 0:
        raise SimulationError("unknown kind of buffer address")

    def execute(wave):
        words = wave.read_scalar(descriptor, 4)
        base, stride, end = words % 2**48, words >> 48 & 0xFFFF, words >> 64 & 0xFFFFFFFF
        if stride or words >> 96 != _PLAIN_BUFFER_FORMAT:
            raise SimulationError("unknown kind of buffer descriptor")
        offsets = wave.read(lane_offsets).astype(np.int64) + fixed_offset
        inside = (offsets + size <= end) & wave.active
        if is_load:
            loaded = np.zeros((LANES, size), np.uint8)
            if inside.any():
                loaded[inside] = wave.memory.load(base + offsets[inside], size)
            wave.memory.loads.append((base + offsets, inside, size))
            wave.issue("vmcnt", data, _to_registers(loaded))
        else:
            stored = _to_bytes(wave, data, size)
            if inside.any():
                wave.memory.store(base + offsets[inside], stored[inside])
            wave.issue("vmcnt")

    return execute


def _global_load(size, target, addresses, base, modifiers):
    if base != "off":
        raise SimulationError("unknown kind of global address")

    def execute(wave):
        loaded = np.zeros((LANES, size), np.uint8)
        if wave.active.any():
            loaded[wave.active] = wave.memory.load(wave.read_wide(addresses).astype(np.int64)[wave.active], size)
        wave.issue("vmcnt", target, _to_registers(loaded))

    return execute


def _lds_access(is_load, pairing, size, operands, modifiers, first_byte=0):
    if pairing:
        unit = size * (64 if pairing == "2st64" else 1)
        offsets = [unit * modifiers.pop(key, 0) for key in ("offset0", "offset1")]
    else:
        offsets = [modifiers.pop("offset", 0)]

    def load(wave):
        addresses = wave.read(operands[1])
        parts = np.zeros((LANES, len(offsets), size), np.uint8)
        for part, offset in enumerate(offsets if wave.active.any() else ()):
            parts[wave.active, part] = wave.lds.load(
                wave.index, (addresses + offset)[wave.active].astype(np.int64), size
            )
        wave.issue("lgkmcnt", operands[0], _to_registers(parts.reshape(LANES, -1)))

    def store(wave):
        addresses = wave.read(operands[0])
        for offset, data in zip(offsets, operands[1:], strict=True):
            if wave.active.any():
                stored = _to_bytes(wave, data, size, first_byte)[wave.active]
                wave.lds.store(wave.index, (addresses + offset)[wave.active].astype(np.int64), stored)
        wave.issue("lgkmcnt")

    return load if is_load else store


def _gather_lanes(target, addresses, data, modifiers):
    offset = modifiers.pop("offset", 0)
    return lambda wave: wave.issue("lgkmcnt", target, wave.read(data)[(wave.read(addresses) + offset) // 4 % LANES])


def _transposed_read(target, addresses, modifiers):
    """Sixteen lanes read an 8 x 16 matrix of bytes, half a row each, and each receives a column."""
    offset = modifiers.pop("offset", 0)

    def execute(wave):
        rows = wave.lds.load(wave.index, (wave.read(addresses) + offset).astype(np.int64), 8).reshape(4, 8, 16)
        wave.issue("lgkmcnt", target, _to_registers(rows.transpose(0, 2, 1).reshape(LANES, 8)))

    return execute


def decode(name, operands, modifiers):
    if name == "ds_read_b64_tr_b8":
        return _transposed_read(*operands, modifiers)
    if name in ("ds_write_b8_d16_hi", "ds_write_b16_d16_hi"):
        return _lds_access(False, None, _SIZES[name.split("_")[2]], operands, modifiers, first_byte=2)
    kind, _, width = name.rpartition("_")
    if width not in _SIZES:
        return None
    if name == "ds_bpermute_b32":
        return _gather_lanes(*operands, modifiers)
    if kind == "s_load":
        return _scalar_load(_SIZES[width], *operands)
    if kind == "global_load":
        return _global_load(_SIZES[width], *operands, modifiers)
    if kind in ("buffer_load", "buffer_store"):
        return _buffer_access(kind == "buffer_load", _SIZES[width], operands, modifiers)
    if match := re.fullmatch(r"ds_(read|write)(2|2st64)?", kind):
        return _lds_access(match[1] == "read", match[2], _SIZES[width], operands, modifiers)
    return None
