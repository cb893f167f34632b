"""Work that neither a fork nor Ctrl-C may cut in two: late imports, and the compilers'.

Only the forking thread lives on in a child, so a lock that another holds is never released there.
And a library whose import is interrupted may stay half made, so that every later import fails.
"""

# These two register fork hooks when they are imported. That must not happen while a fork waits for
# the lock, or the hook for after the fork would run without the one for before it.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A fork and Ctrl-C both wait for the end of this block. One thread is in it at a time."""
    with _lock, ExitStack() as stack:
        handler, presses = signal.getsignal(signal.SIGINT), list[Any]()
        if threading.current_thread() is threading.main_thread() and callable(handler):
            stack.callback(lambda: presses and handler(*presses[0]))
            stack.callback(signal.signal, signal.SIGINT, handler)
            signal.signal(signal.SIGINT, lambda *press: presses.append(press))
        yield


class cached_property(Generic[T]):
    """That of `functools`, without the lock that it has in Python 3.11."""

    def __init__(self, method: Callable[[Any], T]) -> None:
        self._method, self.__doc__ = method, method.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._method.__name__, self._method(instance))
        return value
