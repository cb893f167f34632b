"""Compiled kernels on disk. Whatever happens to an entry, the worst outcome is a recompile.

An entry is a file that is named by a hash of all that its content depends on. It starts with a
checksum of its name and content. That shows damage but not forgery, so the cache is used only in a
folder that other users cannot write to.

Numba's `cache=True` is not used: it misses edits to callees, can mix up variants that are
written at once, and never recovers from a truncated entry.
"""

import contextlib
import functools
import hashlib
import os
import re
import stat
import sys
import time
import uuid
import warnings
from collections.abc import Callable
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import numpy as np
import platformdirs

CHECKSUM_BYTES = 32

LIFETIME = 30 * 24 * 3600
"""Seconds after its last use that an entry is deleted. Versions of fastbp that are installed side
by side share the folder, so age is the only sign that an entry is no longer needed."""

ENTRY_NAME = re.compile(r"[0-9a-f]{64}")
UNFINISHED_NAME = re.compile(r"[0-9a-f]{64}\.[0-9a-f]{32}")


def folder() -> Path:
    """Raises RuntimeError for a user who has no home."""
    chosen = os.environ.get("FASTBP_CACHE_DIR") or platformdirs.user_cache_dir("fastbp")
    return Path(chosen).expanduser()


def _source_digest() -> str | None:
    """A hash of this package's source. None if it has none to read, as in a frozen application."""
    with contextlib.suppress(OSError):
        files = sorted(Path(__file__).parent.rglob("*.py"))
        if Path(__file__) in files:
            return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return None


_IMPORTED_SOURCE = _source_digest()


def cached(description: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, from the disk if an earlier call left it there.

    Beyond this package's source, Python and NumPy, it may depend only on `description`.
    """
    place = _private_folder() if _IMPORTED_SOURCE else None
    if place is None:
        return build()
    # NumPy's version counts because it fits the coefficients of the kernels' polynomials.
    environment = f"{sys.implementation.cache_tag} {EXTENSION_SUFFIXES} numpy {np.__version__}"
    key = f"{_IMPORTED_SOURCE} {environment} {description}"
    entry = place / hashlib.sha256(key.encode()).hexdigest()

    if (content := _read(entry)) is not None:
        with contextlib.suppress(OSError):
            os.utime(entry)
        return content

    content = build()
    # After an upgrade under a running process, its modules may be of either version.
    if _source_digest() == _IMPORTED_SOURCE:
        with contextlib.suppress(OSError):
            _prune(place)
            _write(entry, content)
    return content


def _private_folder() -> Path | None:
    """The folder, made if need be. None if that fails, or if others can write to it."""
    try:
        place = folder()
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(place):
            return place
    except (OSError, RuntimeError):
        return None
    warnings.warn(
        f"other users may be able to write to {place}, so fastbp keeps no machine code there and "
        "compiles it at each start: set FASTBP_CACHE_DIR to a private folder in your home",
        stacklevel=1,
    )
    return None


def _is_private(path: Path) -> bool:
    """Whether only this user, or an administrator, can write to the file or folder."""
    if sys.platform == "win32":
        # Python cannot read Windows' permissions. By default, only users' own folders are private.
        homes = Path.home(), platformdirs.user_cache_path()
        return any(path.resolve().is_relative_to(home.resolve()) for home in homes)
    status = path.stat()
    is_writable_by_others = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (os.geteuid(), 0) and not is_writable_by_others


def _checksum(entry: Path, content: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + content).digest()


def _read(entry: Path) -> bytes | None:
    """The entry's content. None if it is missing or damaged, or others can write to it."""
    with contextlib.suppress(OSError):
        if _is_private(entry):
            return _checked_content(entry)
    return None


def _checked_content(entry: Path) -> bytes | None:
    """None if the checksum is wrong."""
    stored = entry.read_bytes()
    checksum, content = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
    return content if checksum == _checksum(entry, content) else None


def _write(entry: Path, content: bytes) -> None:
    """Under another name first, so that no reader sees half of it."""
    unfinished = entry.with_suffix(f".{uuid.uuid4().hex}")
    try:
        unfinished.touch(mode=0o644)
        unfinished.write_bytes(_checksum(entry, content) + content)
        unfinished.replace(entry)
    finally:
        unfinished.unlink(missing_ok=True)


@functools.cache
def _prune(place: Path) -> None:
    """Delete our files that are long unused, once for each process.

    The user may keep other files in the folder. The checksum tells ours from those.
    """
    for file in place.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - file.stat().st_mtime < LIFETIME:
                continue
            is_entry = ENTRY_NAME.fullmatch(file.name) and _checked_content(file) is not None
            if is_entry or UNFINISHED_NAME.fullmatch(file.name):
                file.unlink()
