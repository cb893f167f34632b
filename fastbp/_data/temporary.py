"""Large temporary files, which must be on a disk and must leave nothing behind."""

import errno
import os
import shutil
import tempfile
import weakref
from pathlib import Path

import numpy as np

from fastbp_kernels.aliases import Array

from .lazy import pieces

SPARE_FOLDER = Path("/var/tmp")
"""Where Unix keeps large temporary files. It is on a disk even where /tmp is in memory."""


class NoRoomError(OSError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"shuffling an array on disk needs room for a temporary copy of it, but {reason}: "
            "set TMPDIR to a folder on a disk with room, load the array into memory, or pass "
            "shuffle=False if its rows are in random order"
        )


def folder_with_room(size: int) -> Path:
    """The temporary folder, or else the spare one. A tenth of the free space is left to others."""
    folders = [Path(tempfile.gettempdir()), SPARE_FOLDER]
    for folder in folders:
        usable = os.access(folder, os.W_OK) and not _is_in_memory(folder)
        if usable and size <= 0.9 * shutil.disk_usage(folder).free:
            return folder
    raise NoRoomError(f"no disk has {size / 1e6:,.0f} MB to spare at {folders[0]} or {folders[1]}")


def _is_in_memory(folder: Path) -> bool:
    mounts = Path("/proc/self/mountinfo")
    if not mounts.exists():
        return False
    device = folder.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}".encode()
    return any(
        mount.split()[2] == number and b" - tmpfs " in mount
        for mount in mounts.read_bytes().splitlines()
    )


def mapped_copy(array: Array) -> Array:
    """A copy in a temporary file, any row of which is quick to reach."""
    file = File(folder_with_room(array.size * array.dtype.itemsize))
    for first_row, piece in pieces(array):
        piece = np.ascontiguousarray(piece, array.dtype)
        file.write(first_row * piece[0].nbytes, piece)
    # The mapping outlasts the file's descriptor.
    return np.asarray(np.memmap(file._file, array.dtype, "r", shape=array.shape))


class File:
    """Holds C-contiguous arrays at offsets in bytes. It goes with the process, even if killed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, offset: int, array: Array) -> None:
        self._file.seek(offset)
        left = array.reshape(-1).view("u1").data
        try:
            while len(left):
                left = left[self._file.write(left) :]
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise NoRoomError(f"{self._folder} filled up") from error
            raise

    def read(self, offset: int, out: Array) -> None:
        self._file.seek(offset)
        if self._file.readinto(out.reshape(-1).view("u1").data) != out.nbytes:
            raise OSError(f"a temporary file in {self._folder} was cut short")
