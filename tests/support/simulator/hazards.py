"""The wait states that the hardware does not enforce, checked along a wave's path.

LLVM inserts them for its own instructions, but cannot see into inline assembly.
"""

from .assembly import VGPR, Registers, SimulationError
from .fp4 import CONVERT

_AFTER_PARTIAL_WRITE = 1
_VECTOR_WRITE_TO_MFMA = 2
_AFTER_MFMA = 8  # what LLVM leaves after this four-pass MFMA


def _vector_registers(operands):
    return [number for operand in operands if operand.first >= VGPR for number in operand.numbers]


class Hazards:
    def __init__(self):
        self.clock = 0  # Every instruction is one wait state, and s_nop N is N + 1.
        self.partial_write, self.vector_write, self.mfma_write, self.mfma_addend = {}, {}, {}, {}

    def _require(self, events, registers, wait_states, what):
        for register in registers:
            if register in events and (passed := self.clock - events[register]) < wait_states:
                raise SimulationError(f"hazard: {passed} of {wait_states} wait states after {what}")

    def observe(self, instruction, reads, writes):
        name = instruction.name
        read, written = _vector_registers(reads), _vector_registers(writes)
        if name.startswith("v_mfma"):
            self._require(self.vector_write, read, _VECTOR_WRITE_TO_MFMA, "a vector write that an MFMA reads")
        else:
            self._require(self.mfma_write, read + written, _AFTER_MFMA, "an MFMA's write")
        if name.startswith("v_"):
            self._require(self.partial_write, read + written, _AFTER_PARTIAL_WRITE, "a partial write")
        if name == CONVERT:
            self._require(self.mfma_addend, written, _AFTER_MFMA, "an MFMA's read of its addend")

        self.clock += 1 + (instruction.operands[0] if name == "s_nop" else 0)
        now = dict.fromkeys(written, self.clock)
        if name.startswith("v_mfma"):
            self.mfma_write |= now
            if isinstance(addend := instruction.operands[3], Registers):
                self.mfma_addend |= dict.fromkeys(addend.numbers, self.clock)
        elif name.startswith("v_"):
            self.vector_write |= now
            if name == CONVERT or instruction.modifiers.get("dst_sel", "DWORD") != "DWORD":
                self.partial_write |= now
