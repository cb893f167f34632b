"""The state of the emulated machine: two cards of one model, and their driver."""

import itertools
import threading
from collections import Counter

from .errors import CudaError, Status
from .memory import DeviceMemory
from .streams import Stream

CARDS = 2

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
"""The most for one block, from the CUDA programming guide's table of compute capabilities."""


class _ThreadState(threading.local):
    device = 0


class Machine:
    """Tests may set what `plug_in` sets, and read the counts.

    The memory and the handles outlast a test, since CuPy keeps pools and kernels for the process.
    """

    def __init__(self):
        self.memory = DeviceMemory()
        self.pinned = {}
        """The buffers of pinned host memory, by address."""
        self.thread = _ThreadState()
        self.process = None
        """The id of the process that first called CUDA."""
        self._objects, self._handles = {}, itertools.count(0x1000, 0x10)
        self._default_streams = [Stream(device, is_blocking=True) for device in range(CARDS)]
        self._streams = list(self._default_streams)
        self.plug_in(None)

    def plug_in(self, capability):
        """Start afresh, with cards of this compute capability, or with None for no card."""
        self.capability = capability
        self.processors = 4
        self.most_threads = 1024
        """In a block. On a card it is less for a kernel that needs many registers."""
        self.capacity = 8 << 30
        self.cuda_version = 13000
        self.calls = Counter()
        """How often each function was called, and under "kernel NAME" each kernel launched."""
        self.compute_types = set()
        """Those that cuBLAS was asked for."""
        self.failing = {}
        """The functions that are to fail, each with its status."""
        self.fault = None
        """The error that has ruined the context. Every later call returns it."""
        for stream in self._streams:
            stream.discard()

    @property
    def shared_limit(self):
        return SHARED_KIB[self.capability] << 10

    @property
    def device(self):
        return self.thread.device

    @property
    def used_bytes(self):
        return self.memory.used_bytes(self.device)

    @property
    def is_idle(self):
        return all(stream.end.has_happened for stream in self._streams)

    def new_handle(self, value):
        handle = next(self._handles)
        self._objects[handle] = value
        return handle

    def __getitem__(self, handle):
        if handle not in self._objects:
            raise CudaError(Status.INVALID_HANDLE, f"the handle {handle:#x} has been destroyed")
        return self._objects[handle]

    def release(self, handle):
        return self._objects.pop(handle)

    def new_stream(self, is_blocking):
        # A stream that has been destroyed still has to finish its work.
        alive = {*self._default_streams, *(x for x in self._objects.values() if type(x) is Stream)}
        self._streams = [s for s in self._streams if s in alive or not s.end.has_happened]
        self._streams.append(Stream(self.device, is_blocking))
        return self.new_handle(self._streams[-1])

    def stream(self, handle):
        """Both 0 and 1 stand for the current card's default stream."""
        return self._default_streams[self.device] if handle in (0, 1) else self[handle]

    def enqueue(self, stream, work, after=()):
        """Queue the work, or during a capture record it."""
        if stream.captured is not None:
            stream.captured.append(work)
            return
        default = self._default_streams[stream.device]
        if stream is default:
            others = [s for s in self._streams if s.is_blocking and s.device == stream.device]
        else:
            others = [default] if stream.is_blocking else []
        stream.enqueue(work, [*after, *(other.end for other in others if other is not stream)])

    def wait(self, event):
        """An error in the work that this runs ruins the context."""
        try:
            event.wait()
        except CudaError as error:
            self.fault = error
            raise

    def wait_for_all(self):
        for stream in self._streams:
            self.wait(stream.end)


MACHINE = Machine()
