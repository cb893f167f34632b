"""The cards' memory. Its addresses mean nothing on the host, and none is ever used twice."""

import bisect
import functools

import numpy as np

from .errors import CudaError, Status

FIRST_ADDRESS, ALIGNMENT = 1 << 48, 512
"""No host pointer is so high."""


def garbage(size):
    """Bytes that nothing has written. They read as NaN, or as -1."""
    return np.full(size, 0xFF, np.uint8)


class Allocation:
    def __init__(self, start, size, device):
        self.start, self.stop, self.device = start, start + size, device

    @functools.cached_property
    def bytes(self):
        """Rounded up, so that they can be viewed as any type."""
        return garbage(-(-(self.stop - self.start) // 16) * 16)


class DeviceMemory:
    def __init__(self):
        self._allocations = []
        self._next_address = FIRST_ADDRESS

    def used_bytes(self, device):
        return sum(each.stop - each.start for each in self._allocations if each.device == device)

    def allocate(self, size, device):
        allocation = Allocation(self._next_address, size, device)
        self._allocations.append(allocation)
        # The gap makes a small overrun illegal.
        self._next_address += (size // ALIGNMENT + 2) * ALIGNMENT
        return allocation.start

    def free(self, address):
        self._allocations.remove(self.find(address))

    def find(self, address, device=None):
        """The allocation that holds an address. With a `device`, it must be on that one."""
        place = bisect.bisect(self._allocations, address, key=lambda each: each.start)
        if not place or address >= self._allocations[place - 1].stop:
            raise CudaError(Status.ILLEGAL_ADDRESS, f"nothing is allocated at {address:#x}")
        allocation = self._allocations[place - 1]
        if device not in (None, allocation.device):
            raise CudaError(Status.ILLEGAL_ADDRESS, f"{address:#x} is on another card")
        return allocation

    def view(self, address, size, device=None):
        """`size` bytes from an address on, as an array that can be written."""
        allocation = self.find(address, device)
        if address + size > allocation.stop:
            raise CudaError(Status.ILLEGAL_ADDRESS, f"{size} bytes at {address:#x} overrun")
        return allocation.bytes[address - allocation.start :][:size]


def is_on_a_card(address):
    return address >= FIRST_ADDRESS
