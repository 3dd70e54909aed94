"""One wave's registers, and the loads that have yet to fill them."""

import collections
import functools

import numpy as np

from .assembly import EXEC, REGISTER_COUNT, VGPR, Registers, SimulationError

LANES = 64
# What a register holds before it is written must not matter.
_GARBAGE = np.random.default_rng(0).integers(0, 2**32, (REGISTER_COUNT, LANES), dtype=np.uint32)
_GARBAGE[:VGPR] = _GARBAGE[:VGPR, :1]


@functools.lru_cache(4096)
def _constant(value, count):
    words = np.repeat(np.array([[value >> 32 * i & 0xFFFFFFFF] for i in range(count)], np.uint32), LANES, 1)
    words.flags.writeable = False
    return words


class Wave:
    """A scalar register repeats in each lane. Lanes that EXEC turns off keep their vector registers."""

    def __init__(self, index, memory, lds):
        self.index, self.memory, self.lds = index, memory, lds
        self.registers = _GARBAGE.copy()
        self.registers[EXEC : EXEC + 2] = 0xFFFFFFFF
        self.active, self.all_active = np.ones(LANES, bool), True
        self.scc = False
        self.in_flight = {"vmcnt": collections.deque(), "lgkmcnt": collections.deque()}
        self.awaited = {}  # register number -> the counter of its load
        self.reads, self.writes = [], []  # of the current instruction, for the hazard check

    def _require_arrived(self, operand, but=None):
        for number in operand.numbers:
            if self.awaited.get(number, but) != but:
                raise SimulationError(f"register used before the s_waitcnt {self.awaited[number]} that covers its load")

    def read_all(self, operand, count):
        """[count, 64] dwords. A constant is sign-extended."""
        if not isinstance(operand, Registers):
            return _constant(operand, count)
        if operand.count != count:
            raise SimulationError(f"expected {count} registers")
        self._require_arrived(operand)
        self.reads.append(operand)
        return self.registers[operand.first : operand.first + count].copy()

    def read(self, operand):
        return self.read_all(operand, 1)[0]

    def read_wide(self, operand):
        low, high = self.read_all(operand, 2).astype(np.uint64)
        return low | high << np.uint64(32)

    def read_scalar(self, operand, count=1):
        return sum(int(word) << 32 * i for i, word in enumerate(self.read_all(operand, count)[:, 0]))

    def write(self, operand, values, but=None):
        self._require_arrived(operand, but)
        self.writes.append(operand)
        held = self.registers[operand.first : operand.first + operand.count]
        held[:] = values if self.all_active or operand.first < VGPR else np.where(self.active, values, held)
        if operand.first == EXEC:
            self.active = self.read_mask(operand)
            self.all_active = self.active.all()

    def write_scalar(self, operand, value):
        self.write(operand, self.read_all(value, operand.count))

    def read_mask(self, operand):
        return self.read_scalar(operand, 2) >> np.arange(LANES, dtype=np.uint64) & 1 == 1

    def write_mask(self, operand, flags):
        self.write_scalar(
            operand, int.from_bytes(np.packbits(flags & self.active, bitorder="little").tobytes(), "little")
        )

    def issue(self, counter, target=None, values=None, in_order=True):
        """Start a memory operation. A load's `target` is off limits until it is waited for."""
        if target:
            self.write(target, values, but=counter if in_order else None)
            self.awaited.update(dict.fromkeys(target.numbers, counter))
        self.in_flight[counter].append((target.numbers if target else (), in_order))

    def wait(self, counter, allowed):
        queue = self.in_flight[counter]
        if allowed and not all(in_order for _, in_order in queue):
            return  # Scalar loads return in any order, so only zero proves anything.
        while len(queue) > allowed:
            queue.popleft()
        self.awaited = {number: kind for number, kind in self.awaited.items() if kind != counter}
        self.awaited.update((number, counter) for numbers, _ in queue for number in numbers)
