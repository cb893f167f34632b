"""Keeps a forked child from inheriting a lock that another thread of fastbp's holds.

Only the forking thread lives on in the child, so such a lock would never be released. Three kinds
can be held for long: those of the compilers, Python's lock on each module that is being imported,
and on Python 3.11 the lock of each `functools.cached_property`.
"""

import _imp

# These two register fork hooks when they are imported. That must not happen while a fork waits for
# an import, or the hook for after the fork would run without the one for before it.
import concurrent.futures.thread  # noqa: F401
import functools
import logging  # noqa: F401
import os
import sys
import threading
import time
import traceback
from types import FrameType

LONGEST_WAIT_FOR_IMPORTS = 60.0
"""In seconds. It ends a deadlock in which the import is itself waiting for the forking thread."""

compiler_lock = threading.RLock()
"""Held around every use of LLVM and Numba, which have locks of their own."""


def _before_fork() -> None:
    compiler_lock.acquire()
    # While this thread holds Python's global import lock, no other can start an import.
    deadline = time.monotonic() + LONGEST_WAIT_FOR_IMPORTS
    _imp.acquire_lock()
    while _another_thread_imports() and time.monotonic() < deadline:
        _imp.release_lock()
        time.sleep(0.005)
        _imp.acquire_lock()


def _after_fork() -> None:
    _imp.release_lock()
    compiler_lock.release()


def _after_fork_in_child() -> None:
    _after_fork()
    if sys.version_info < (3, 12):
        _renew_cached_properties()


def _another_thread_imports() -> bool:
    """Whether one is in an import that fastbp caused.

    Stacks are searched, rather than our import statements guarded, because NumPy, SciPy and Numba
    also import parts of themselves on first use.
    """
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(map(_is_in_our_import, frames.values()))


def _is_in_our_import(innermost: FrameType) -> bool:
    is_importing = False
    for frame, _ in traceback.walk_stack(innermost):
        module = str(frame.f_globals.get("__name__"))
        if is_importing and _is_ours(module):
            return True
        is_importing |= module == "importlib._bootstrap"
    return False


def _renew_cached_properties() -> None:
    modules = [module for name, module in list(sys.modules.items()) if module and _is_ours(name)]
    classes = {each for m in modules for each in vars(m).values() if isinstance(each, type)}
    for attribute in (attribute for each in classes for attribute in vars(each).values()):
        if isinstance(attribute, functools.cached_property):
            vars(attribute)["lock"] = threading.RLock()


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] in ("fastbp", "fastbp_kernels")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
