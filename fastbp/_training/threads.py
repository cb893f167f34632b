"""The threads of training: those that take an ensemble's members, and BLAS's, which must rest."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from fastbp_kernels.forks import uninterrupted

T = TypeVar("T")


def for_each(work: Callable[[T, threading.Event], None], items: Iterable[T], threads: int) -> None:
    """`work(item, abandoned)` on so many threads, of which the caller is one.

    The first error, or Ctrl-C, sets `abandoned`, and is raised once every thread has stopped. An
    executor would not do, since it refuses work once the main thread has exited.
    """
    abandoned, waiting, errors = threading.Event(), deque(items), list[BaseException]()

    def take_items() -> None:
        while not abandoned.is_set():
            try:
                item = waiting.popleft()
            except IndexError:
                return
            work(item, abandoned)

    def help_while_holding(lock: threading.Lock) -> None:
        with lock:
            try:
                take_items()
            except BaseException as error:
                errors.append(error)
                abandoned.set()

    def wait_for_helpers() -> None:
        """One that has not yet begun needs no waiting for, since it will find nothing to take."""
        for lock in locks:
            with lock:
                pass

    locks = [threading.Lock() for _ in range(threads - 1)]
    try:
        # An exiting interpreter starts no threads, and then the caller does it all.
        with contextlib.suppress(RuntimeError):
            for lock in locks:
                name = "fastbp-members"
                threading.Thread(None, help_while_holding, name, [lock], daemon=True).start()
        take_items()
        wait_for_helpers()
    except BaseException:
        abandoned.set()
        wait_for_helpers()
        raise
    if errors:
        # An error that stayed in the list would keep its own traceback's frames alive.
        del errors[1:]
        raise errors.pop()


class _QuietBlas:
    """Within this BLAS has one thread: more would spin on the cores that our own threads need.

    The limit is the process's, so the first to enter sets it, and the last to leave lifts it.
    """

    def __init__(self) -> None:
        self._lock, self._entered = threading.Lock(), 0
        self._limits: Any = None

    def __enter__(self) -> None:
        pools = _thread_pools()
        with self._lock:
            if not self._entered:
                self._limits = pools.limit(limits=1, user_api="blas")
            self._entered += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._entered -= 1
            if not self._entered:
                self._limits.restore_original_limits()


QUIET_BLAS = _QuietBlas()


@functools.cache
def _thread_pools() -> Any:
    """Finding the libraries takes milliseconds. SciPy has a BLAS of its own, to be found too."""
    scipy_blas()
    return ThreadpoolController().select(user_api="blas")


@functools.cache
def scipy_blas() -> Any:
    """`scipy.linalg.blas`, which is slow to import."""
    with uninterrupted():
        from scipy.linalg import blas
    return blas
