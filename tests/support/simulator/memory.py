"""Device memory, which is the CPU tensors themselves, and a workgroup's LDS."""

import ctypes

import numpy as np

from .assembly import SimulationError


class Region:
    """The bytes of one contiguous tensor. Only an output may be written."""

    def __init__(self, tensor, address, is_output):
        self.tensor, self.address, self.is_output = tensor, address, is_output
        self.size = tensor.numel() * tensor.itemsize
        self.bytes = np.frombuffer((ctypes.c_uint8 * self.size).from_address(address), np.uint8)
        self.written = np.zeros(self.size, bool) if is_output else None


class Memory:
    def __init__(self, regions):
        self.regions = regions
        self.loads = []  # each vector load's addresses, active lanes and size

    def _locate(self, addresses, size):
        lowest, highest = int(addresses.min()), int(addresses.max()) + size
        for region in self.regions:
            if region.address <= lowest and highest <= region.address + region.size:
                return region, (addresses - region.address)[:, None] + np.arange(size)
        raise SimulationError(f"access outside the tensors, between {lowest:#x} and {highest:#x}")

    def load(self, addresses, size):
        region, index = self._locate(addresses, size)
        return region.bytes[index]

    def store(self, addresses, data):
        region, index = self._locate(addresses, data.shape[1])
        if not region.is_output:
            raise SimulationError("store to an input, outside the tensors that may be written")
        region.bytes[index] = data
        region.written[index] = True


class Lds:
    """Waves run one after another between barriers, so their races are found by bookkeeping."""

    def __init__(self, size):
        self.bytes = np.zeros(size, np.uint8)
        self.defined = np.zeros(size, bool)
        self.writers = np.zeros(size, np.uint16)  # a bit for each wave, since the last barrier
        self.readers = np.zeros(size, np.uint16)

    def barrier(self):
        self.writers[:] = 0
        self.readers[:] = 0

    def _index(self, addresses, size):
        if addresses.max() + size > self.bytes.size:
            raise SimulationError(f"access outside the {self.bytes.size} bytes of LDS")
        return addresses[:, None] + np.arange(size)

    def load(self, wave, addresses, size):
        index, own = self._index(addresses, size), np.uint16(1 << wave)
        if not self.defined[index].all() or (self.writers[index] & ~own).any():
            raise SimulationError("LDS race: a read of bytes that no barrier has made ready")
        self.readers[index] |= own
        return self.bytes[index]

    def store(self, wave, addresses, data):
        index, own = self._index(addresses, data.shape[1]), np.uint16(1 << wave)
        if (((self.readers[index] | self.writers[index]) & ~own != 0) & (self.bytes[index] != data)).any():
            raise SimulationError("LDS race: a write to bytes that another wave uses")
        self.bytes[index] = data
        self.defined[index] = True
        self.writers[index] |= own
