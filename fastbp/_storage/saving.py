"""Replacing a file so that a kill or a full disk leaves the old one whole, and opening one.

Windows refuses to replace a file that any program has open, and to open one that is being replaced.
Virus scanners and sync clients open every new file for a moment, so there both are tried again.
"""

import contextlib
import errno
import hashlib
import os
import shutil
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeVar

T = TypeVar("T")

OPEN_FILES_ARE_LOCKED = sys.platform == "win32"
LONGEST_WAIT = 10.0
"""Seconds that another program may keep a file open before that is an error."""


class FileInUseError(PermissionError):
    """Windows has refused access to a file for longer than `LONGEST_WAIT`."""


def write_atomically(path: Path, content: bytes, *, tidy: bool = True) -> None:
    """Write a hidden temporary file beside the file, and rename it once it is wholly on the disk.

    With `tidy`, those that killed processes left for this file are removed. That lists the folder.
    """
    _refuse_special(path)
    path = path.resolve()
    prefix = f".fastbp-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}-"
    try:
        if path.exists():
            _refuse_read_only(path)
        leftovers = list(path.parent.glob(f"{prefix}*.part")) if tidy else []
        while not _replaced(path, path.with_name(f"{prefix}{uuid.uuid4().hex[:8]}.part"), content):
            pass
    except OSError as error:
        raise _about(path, error) from None
    for leftover in leftovers:
        with contextlib.suppress(OSError):
            leftover.unlink()


def open_for_reading(path: Path) -> BinaryIO:
    """While the result is open, Windows lets no one replace the file."""
    _refuse_special(path)
    return _retried(lambda: path.open("rb"), path)


def _refuse_special(path: Path) -> None:
    if os.path.isdir(path):
        raise _error(errno.EISDIR, path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"{path} must be a regular file, got a pipe, a socket or a device")


def _refuse_read_only(path: Path) -> None:
    """Renaming asks only for the folder's permission, so the file's is asked for here."""
    if not OPEN_FILES_ARE_LOCKED:
        os.close(os.open(path, os.O_WRONLY))
    elif not os.access(path, os.W_OK):
        raise _error(errno.EACCES, path)


def _replaced(path: Path, temporary: Path, content: bytes) -> bool:
    """False if another writer of the same file finished first, and tidied this one's away."""
    file = temporary.open("xb")
    try:
        with file:
            with contextlib.suppress(FileNotFoundError):
                _retried(lambda: shutil.copymode(path, temporary), path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        _retried(lambda: temporary.replace(path), path)
    except FileNotFoundError:
        if temporary.exists():
            raise
        return False
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    return True


def _retried(operation: Callable[[], T], path: Path) -> T:
    """The operation's result, once no other program has the file locked."""
    deadline = time.monotonic() + LONGEST_WAIT
    while True:
        try:
            return operation()
        except PermissionError:
            if not OPEN_FILES_ARE_LOCKED:
                raise
            if time.monotonic() > deadline:
                reason = "Another program has the file open, or you have no access to it"
                raise FileInUseError(errno.EACCES, reason, str(path)) from None
        time.sleep(0.002)


def _about(path: Path, error: OSError) -> OSError:
    """The error, with the user's path in place of the temporary file's."""
    # Windows reports a path that is too long as one that does not exist.
    if sys.platform == "win32" and error.errno == errno.ENOENT and os.path.isdir(path.parent):
        return _error(errno.ENAMETOOLONG, path)
    return type(error)(error.errno, error.strerror, str(path))


def _error(number: int, path: Path) -> OSError:
    return OSError(number, os.strerror(number), str(path))
