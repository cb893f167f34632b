"""The threads of one launch: their registers, and the memory that they can reach."""

import functools
import math

import numpy as np

from ..errors import CudaError, Status
from ..memory import garbage
from .parsing import TYPES, literal
from .races import RaceDetector

WARP = 32

WINDOW_BITS = 56
WINDOWS = "global", "shared", "local", "param"
"""The top byte of a generic address says which of these state spaces it is in."""


def reinterpreted(value, dtype):
    """The same bits. A narrower value is extended, with its sign if it has one."""
    if value.itemsize == dtype.itemsize:
        return value.view(dtype)
    if value.dtype.kind == "f":
        value = value.view(f"u{value.itemsize}")
    return value.astype(f"u{dtype.itemsize}").view(dtype)


@functools.lru_cache(maxsize=256)
def _special_registers(grid, block):
    blocks, threads = np.indices((math.prod(grid), math.prod(block)), np.uint32).reshape(2, -1)
    registers = {"%laneid": threads % WARP, "WARP_SZ": np.full_like(threads, WARP)}
    for axis, grid_side, block_side in zip("xyz", grid, block, strict=True):
        blocks, registers[f"%ctaid.{axis}"] = np.divmod(blocks, grid_side)
        threads, registers[f"%tid.{axis}"] = np.divmod(threads, block_side)
        registers[f"%nctaid.{axis}"] = np.full_like(threads, grid_side)
        registers[f"%ntid.{axis}"] = np.full_like(threads, block_side)
    return registers


@functools.lru_cache(maxsize=4096)
def _repeated_literal(text, dtype, count):
    return np.broadcast_to(literal(text, dtype), count)


class Threads:
    """No array in a register is ever changed in place, so registers may share one."""

    def __init__(self, kernel, grid, block, shared_bytes, arguments, memory):
        self.count = math.prod(grid) * math.prod(block)
        self.index = np.arange(self.count)
        self.block, self.place = np.divmod(self.index, math.prod(block))
        """Each thread's block, and its place in that."""
        self.active = None
        """Which threads carry out the current instruction, or None if all do."""
        self.others_are_alive = False
        """Whether the threads that are not active will read their registers again."""
        self.races = RaceDetector()

        self._registers = dict(_special_registers(grid, block))
        self._symbols = kernel.code.offsets | kernel.module.addresses
        self._memory, self._device = memory, kernel.module.device
        self._sizes = dict(kernel.code.sizes)
        self._sizes["shared"] += shared_bytes
        self._pitches = {space: -(-size // 16) * 16 for space, size in self._sizes.items()}
        self._spaces = {
            "param": np.frombuffer(arguments.ljust(self._pitches["param"]), np.uint8),
            "shared": garbage(self._pitches["shared"] * math.prod(grid)),
            "local": garbage(self._pitches["local"] * self.count),
        }

    def read(self, operand, dtype):
        value = self._registers.get(operand)
        if value is not None:
            return value if value.dtype is dtype else reinterpreted(value, dtype)
        if operand[0] in "-0123456789":
            return _repeated_literal(operand, dtype, self.count)
        if operand[0] == "!":
            return ~self.read(operand[1:], dtype)
        if operand in self._symbols:
            return np.full(self.count, self._symbols[operand], dtype)
        # Compilers read a register that nothing has written where its value does not matter.
        return reinterpreted(np.full(self.count, 1 if dtype.kind == "b" else -1), dtype)

    def write(self, register, value):
        if self.others_are_alive and (old := self._registers.get(register)) is not None:
            dtype = value.dtype if value.itemsize >= old.itemsize else old.dtype
            value = np.where(self.active, reinterpreted(value, dtype), reinterpreted(old, dtype))
        self._registers[register] = value

    @property
    def selection(self):
        """The active threads, as an index."""
        return slice(None) if self.active is None else self.active

    def addresses(self, operand):
        """Each thread's value of an `Address`."""
        return self.read(operand.base, TYPES["s64"]) + operand.offset

    def arguments_from(self, operand, dtype):
        """The kernel's arguments as elements, from an `Address` within a named one on."""
        return self._spaces["param"][self._symbols[operand.base] + operand.offset :].view(dtype)

    def access(self, space, operand, size, writes):
        """The memory in which each active thread touches `size` bytes at an `Address`.

        Yields some threads, an array of bytes, and their offsets in it. With no `space`, the
        address is generic.
        """
        threads = self.selection
        addresses = self.addresses(operand)[threads]
        if space is None:
            space = WINDOWS[addresses[0] >> WINDOW_BITS]
            addresses = addresses & (1 << WINDOW_BITS) - 1
        if space in ("global", "const"):
            yield from self._by_allocation(addresses, size, threads)
        else:
            yield threads, *self.locate(space, addresses, size, threads, writes)

    def locate(self, space, addresses, size, threads, writes):
        """The bytes of a space other than the global one, and the addresses' offsets in them.

        `threads` is an index that gives the thread of each address.
        """
        addresses = addresses & 0xFFFF_FFFF
        _check_alignment(addresses, size)
        if addresses.max() + size > self._sizes[space]:
            raise CudaError(Status.ILLEGAL_ADDRESS, f"an address beyond the {space} memory")
        if space == "local":
            addresses = addresses + self.index[threads] * self._pitches[space]
        elif space == "shared":
            addresses = addresses + self.block[threads] * self._pitches[space]
            self.races.note(addresses, size, self.place[threads] // WARP, writes)
        return self._spaces[space], addresses

    def _by_allocation(self, addresses, size, threads):
        """There is only one, unless the threads have chosen among pointers."""
        _check_alignment(addresses, size)
        while True:
            lowest = int(addresses.min())
            allocation = self._memory.find(lowest, self._device)
            inside = addresses <= allocation.stop - size
            if inside.all():
                yield threads, allocation.bytes, addresses - allocation.start
                return
            if not inside.any():
                raise CudaError(Status.ILLEGAL_ADDRESS, f"{size} bytes at {lowest:#x} overrun")
            threads = self.index[threads]
            yield threads[inside], allocation.bytes, addresses[inside] - allocation.start
            threads, addresses = threads[~inside], addresses[~inside]


def _check_alignment(addresses, size):
    if np.bitwise_or.reduce(addresses, None) % size:
        raise CudaError(Status.MISALIGNED_ADDRESS, f"a misaligned address for {size} bytes")
