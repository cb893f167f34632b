"""Compiled kernels on disk. Whatever happens to an entry, the worst outcome is a recompile.

Numba's `cache=True` is not used: it misses edits to callees, can mix up variants that are
written at once, and never recovers from a truncated entry.
"""

import contextlib
import functools
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

import platformdirs


def folder() -> Path:
    """Raises RuntimeError for a user who has no home."""
    chosen = os.environ.get("FASTBP_CACHE_DIR") or platformdirs.user_cache_dir("fastbp")
    return Path(chosen).expanduser()


@functools.cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def cached(description: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives. Beyond this package's source, it may depend only on `description`."""
    name = hashlib.sha256(f"{_source_digest()} {description}".encode()).hexdigest()

    def seal(content: bytes) -> bytes:
        return hashlib.sha256(name.encode() + content).digest()

    with contextlib.suppress(OSError, RuntimeError):
        stored = (folder() / name).read_bytes()
        if stored[:32] == seal(stored[32:]):
            return stored[32:]

    content = build()
    with contextlib.suppress(OSError, RuntimeError):
        entry = folder() / name
        draft = entry.with_suffix(f".{uuid.uuid4().hex}")
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            draft.write_bytes(seal(content) + content)
            draft.replace(entry)
        finally:
            draft.unlink(missing_ok=True)
    return content
