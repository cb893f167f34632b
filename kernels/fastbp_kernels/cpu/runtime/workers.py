"""The process's one pool of worker threads.

A worker is a Python thread. While jobs keep coming it stays inside the driver, without the GIL.
A job gets the workers that are free, and its result does not depend on how many those are.
"""

import contextlib
import ctypes
import os
import queue
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar

import numpy as np

from .. import threads
from . import native, tables
from .matrix import round_up

MOST_WORKERS = 1023
"""How many mailboxes there is room for."""

if sys.platform == "win32":
    _yield_thread = ctypes.windll.kernel32.SwitchToThread
else:
    _yield_thread = ctypes.CDLL(None).sched_yield
YIELD_THREAD = ctypes.cast(_yield_thread, ctypes.c_void_p).value or 0
"""The address of the function that gives up a time slice."""

external_pool: ContextVar[Callable[[bytes], float] | None] = ContextVar(
    "external_pool", default=None
)
"""If set, it runs a packed job on another library's threads, and the pool is left asleep."""


class Pool:
    """Workers, each with a mailbox. They start when first needed, and never end."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start with no workers, as a forked child does."""
        memory = np.zeros((MOST_WORKERS + 2) * tables.APART, np.uint8)
        start = native.address_of(memory)
        self.address = round_up(start, tables.APART) - tables.SERIES_COUNT_AT
        """The address of the first mailbox."""
        self._mailboxes = np.ndarray(
            MOST_WORKERS,
            tables.layout(tables.Mailbox),
            memory.data,
            offset=self.address - start,
            strides=tables.APART,
        )
        self._posts = self._mailboxes["post"].data
        self._wake_up_queues: list[queue.SimpleQueue[None]] = []
        self._starting = threading.Lock()

    def alert(self, wanted: int) -> int:
        """Wake up to `wanted` free workers. Returns how many mailboxes to search to find them."""
        most = min(threads.allowed() - 1, MOST_WORKERS)
        for number in range(most):
            if number == len(self._wake_up_queues) and not self._start(number):
                return number
            if self._posts[number] == tables.EMPTY:
                # Signal it even if it is awake, since it may be on its way to sleep.
                if self._wake_up_queues[number].empty():
                    self._wake_up_queues[number].put(None)
                wanted -= 1
                if wanted == 0:
                    return number + 1
        return most

    def _start(self, number: int) -> bool:
        """Start that worker. False if no thread can be started, as while the interpreter exits."""
        with self._starting, contextlib.suppress(RuntimeError):
            if number == len(self._wake_up_queues):
                self._mailboxes[number] = tables.Mailbox(tables.EMPTY, number + 1, YIELD_THREAD)
                wake_up_queue: queue.SimpleQueue[None] = queue.SimpleQueue()
                name = f"fastbp-{number + 1}"
                threading.Thread(
                    None, self._work, name, (number, wake_up_queue), daemon=True
                ).start()
                self._wake_up_queues.append(wake_up_queue)
        return number < len(self._wake_up_queues)

    def _work(self, number: int, wake_up_queue: "queue.SimpleQueue[None]") -> None:
        mailbox = self.address + number * tables.APART
        job = tables.Job(
            program=0, workspace=0, mailboxes=mailbox, mailbox_count=1, rows=0, batch_rows=0
        )
        serve, packed = native.loaded(native.DRIVER), np.array(job, np.int64).tobytes()
        while True:
            wake_up_queue.get()
            serve(packed)


pool = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)
