"""Worker threads. A job has its workers to itself, or its barriers would never fill."""

import ctypes
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import TypeAlias

Inbox: TypeAlias = queue.SimpleQueue[Callable[[], object]]

_idle: list[Inbox] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def default_count() -> int:
    """The cores that this process may use, or fewer if `OMP_NUM_THREADS` says so."""
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(_cores(), int(limit)) if limit.isdecimal() and int(limit) > 0 else _cores()


@functools.cache
def _cores() -> int:
    import joblib  # Knows of affinity and container quotas, but is slow to import.

    return int(joblib.cpu_count())


@functools.cache
def yield_function() -> int:
    """The address of the system call that gives up a time slice."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _serve(inbox: Inbox) -> None:
    while True:
        inbox.get()()


def hire() -> Inbox:
    try:
        return _idle.pop()
    except IndexError:
        inbox: Inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="fastbp", daemon=True).start()
        return inbox


def release(workers: list[Inbox]) -> None:
    _idle.extend(reversed(workers))


def wait_for(workers: list[Inbox]) -> None:
    for inbox in workers:
        done = threading.Event()
        inbox.put(done.set)
        done.wait()
