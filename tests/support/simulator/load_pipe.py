"""A model of the one path from a compute unit's four SIMDs to its L1. It counts cycles; it measures nothing."""

import numpy as np

_LINE_BYTES, _TAG_BANKS, _LANES_A_CYCLE = 128, 4, 4
_ADJACENT_DWORDS_CYCLES = 4


def load_cycles(addresses, active, size):
    """What one wave's load of `size` bytes a lane costs. A load with no active lane is free."""
    if not active.any():
        return 0
    if size == 4 and (np.diff(addresses[active]) == 4 * np.diff(active.nonzero()[0])).all():
        return _ADJACENT_DWORDS_CYCLES
    cycles = 0
    for quad, wanted in zip(addresses.reshape(-1, _LANES_A_CYCLE), active.reshape(-1, _LANES_A_CYCLE), strict=True):
        lines = {int(address) // _LINE_BYTES for address in quad[wanted]}
        banks = [line % _TAG_BANKS for line in lines]
        cycles += max(map(banks.count, banks), default=1)  # Different lines in one bank take turns.
    return cycles
