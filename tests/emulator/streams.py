"""Queues of work, run in the least convenient order that CUDA allows.

Nothing runs until something waits for it, so a missing wait for a result shows as garbage. Then
the work of other streams runs as early as it may, so a buffer that is refilled too soon shows too.
"""

import itertools
from collections import deque
from typing import NamedTuple

from .errors import CudaError, Status


class Event(NamedTuple):
    """The moment when a stream has finished its first `count` pieces of work."""

    stream: "Stream"
    count: int

    @property
    def has_happened(self):
        return self.stream.finished >= self.count

    def wait(self):
        if not self.has_happened:
            self.stream.run(self.count - self.stream.finished)


class Stream:
    def __init__(self, device, is_blocking):
        self.device = device
        self.is_blocking = is_blocking
        """Whether it takes turns with the default stream."""
        self.captured = None
        """While a graph is being recorded, its work so far."""
        self.finished = 0
        self._pending = deque()

    def enqueue(self, work, after=()):
        """`work` will be called once the events `after` have happened."""
        self._pending.append((work, after))

    def record(self):
        if self.captured is not None:
            raise CudaError(Status.CAPTURE_UNSUPPORTED, "a wait for a stream that is capturing")
        return self.end

    @property
    def end(self):
        return Event(self, self.finished + len(self._pending))

    def run(self, count):
        """Do the next `count` pieces of work."""
        goal = self.finished + count
        for _, events in list(itertools.islice(self._pending, count)):
            for event in events:
                event.wait()
        while self.finished < goal:
            work, _ = self._pending.popleft()
            self.finished += 1
            work()

    def discard(self):
        self.finished += len(self._pending)
        self._pending.clear()
