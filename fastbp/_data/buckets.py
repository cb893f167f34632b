"""Rows on disk, in shuffle buckets that are each a fair sample of them, however they are sorted.

Which rows a bucket holds depends on their shape alone. So the way in which they are fetched, from
the page cache or from a temporary copy, changes the time that training takes and never its result.
"""

import sys
from pathlib import Path

import numpy as np

from fastbp_kernels.aliases import AnyArray, Array, DType
from fastbp_kernels.engine import Rows, spans

from . import temporary
from .lazy import Lazy, is_mapped, is_stored

BLOCK_BYTES = 1 << 10
"""Short rows are assigned a block at a time, since memory is slow to give a few bytes at a time."""

FEWEST_BLOCKS = 1 << 10
"""Blocks are smaller where a bucket would otherwise have too few to be a fair sample."""

SAMPLED_ROWS = 256
"""How many rows of a mapped file must be found in the page cache for it to be read in place."""


class Assignment:
    """Blocks of rows go to the buckets in turn, so each bucket has some from all over the array.

    Each cycle through the buckets starts at a random one, or rows that repeat with a period could
    stay together.
    """

    def __init__(self, count: int, row_bytes: int, bucket_bytes: int) -> None:
        self.count, self.buckets = count, -(-count // max(1, bucket_bytes // row_bytes))
        self.block_rows = max(1, min(BLOCK_BYTES, bucket_bytes // FEWEST_BLOCKS) // row_bytes)
        self.cycle_rows = self.buckets * self.block_rows
        self.cycles = -(-count // self.cycle_rows)
        # A fixed seed, so that a resumed run has the buckets of the run that it resumes.
        self._shifts = np.random.default_rng(0).integers(self.buckets, size=self.cycles)

    def blocks(self, bucket: int, cycles: slice) -> AnyArray:
        """The numbers of the blocks that a bucket gets in these cycles, in rising order."""
        places = (self._shifts[cycles] + bucket) % self.buckets
        return np.arange(cycles.start, cycles.stop) * self.buckets + places

    def rows(self, bucket: int, cycles: slice) -> AnyArray:
        """The numbers of those blocks' rows."""
        firsts = self.blocks(bucket, cycles) * self.block_rows
        numbers = np.add.outer(firsts, np.arange(self.block_rows)).ravel()
        return numbers[: numbers.searchsorted(self.count)]

    def size(self, bucket: int, cycles: slice) -> int:
        """How many those rows are. Only the last cycle can run out of rows."""
        last = slice(cycles.stop - 1, cycles.stop)
        return int(last.start - cycles.start) * self.block_rows + len(self.rows(bucket, last))


class Buckets:
    """Reads the buckets of some rows. `slab_bytes` is the memory that copying them may use."""

    def __init__(self, rows: Rows, assignment: Assignment, dtype: DType, slab_bytes: int) -> None:
        self.assignment = assignment
        self._rows = rows
        self._dtype = dtype
        self._slab_bytes = slab_bytes
        self._sources: list[AnyArray] = rows.arrays

    def replace(self, rows: Rows, keeps_X: bool) -> None:
        """Read these rows from now on, and drop the copies of those before them."""
        self._rows = rows
        self._sources[keeps_X:] = rows.arrays[keeps_X:]

    def prepare(self) -> None:
        """Copy each array that cannot be read quickly by scattered rows, unless that is done."""
        for i, array in enumerate(self._sources):
            if not is_stored(array) or (is_mapped(array) and _is_cached(array)):
                continue
            dtype = array.dtype if array.dtype.itemsize < self._dtype.itemsize else self._dtype
            try:
                folder = temporary.folder_with_room(array.size * dtype.itemsize)
                self._sources[i] = _Copy(array, self.assignment, dtype, folder, self._slab_bytes)
            except temporary.NoRoomError:
                if not is_mapped(array):  # A mapped file can still be read in place, if slowly.
                    raise

    def read(self, bucket: int, cycles: slice) -> Rows:
        """What a bucket gets in these cycles."""
        count, blocks = self.assignment.size(bucket, cycles), self.assignment.blocks(bucket, cycles)
        block_rows = self.assignment.block_rows

        def fetch(source: AnyArray) -> AnyArray:
            if isinstance(source, _Copy):
                return source.read(bucket, cycles.start, count)
            is_plain = isinstance(source, np.ndarray) and source.flags.c_contiguous
            if is_plain and count == len(blocks) * block_rows:
                # Whole blocks are about twice as quick to take as their rows one by one.
                width = source.shape[1]
                by_block = source[: len(source) - len(source) % block_rows]
                by_block = by_block.reshape(-1, block_rows * width)
                return Rows(by_block).select(blocks).X.reshape(count, width)
            return Rows(source).select(self.assignment.rows(bucket, cycles)).X

        return self._rows.refilled(map(fetch, self._sources))


class _Copy:
    """One array in a temporary file, bucket after bucket. It is read once, from end to end."""

    def __init__(
        self, array: AnyArray, assignment: Assignment, dtype: DType, folder: Path, slab_bytes: int
    ) -> None:
        self._assignment, self._dtype, self._width = assignment, dtype, array.shape[1]
        self._file = temporary.File(folder)
        for span in spans(len(array), _slab_rows(array, slab_bytes)):
            self._write(array[span], span)

    def read(self, bucket: int, first_cycle: int, count: int) -> Array:
        rows = np.empty((count, self._width), self._dtype)
        self._file.read(self._offset(bucket, first_cycle), rows)
        return rows

    def _write(self, slab: Array, span: slice) -> None:
        with np.errstate(over="ignore"):  # The kernels report the infinity.
            slab = np.ascontiguousarray(slab, self._dtype)
        assignment = self._assignment
        cycles = slice(span.start // assignment.cycle_rows, -(-span.stop // assignment.cycle_rows))
        for bucket in range(assignment.buckets):
            # The first and last of these cycles may reach into the neighbouring slabs.
            numbers = assignment.rows(bucket, cycles) - span.start
            first, stop = map(int, numbers.searchsorted([0, len(slab)]))
            piece = slab.take(numbers[first:stop], axis=0)
            self._file.write(self._offset(bucket, cycles.start, first), piece)

    def _offset(self, bucket: int, first_cycle: int, skipped_rows: int = 0) -> int:
        row = (
            bucket * self._assignment.cycles + first_cycle
        ) * self._assignment.block_rows + skipped_rows
        return int(row * self._width * self._dtype.itemsize)


def _slab_rows(array: AnyArray, slab_bytes: int) -> int:
    """How many rows to copy at a time."""
    # Buckets grow in number with the array. So must a slab's rows, or each write would be tiny.
    rows = max(1, slab_bytes // (array.shape[1] * array.dtype.itemsize), len(array) // 2048)
    chunk = array.stored_together if isinstance(array, Lazy) else 1
    if chunk <= rows:
        return int(rows - rows % chunk)
    # A chunk is decompressed whole for any part of it, but it may span too many rows to hold.
    most = max(rows, len(array) // 16)
    return int(-(-chunk // -(-chunk // most)))


def _is_cached(mapped: Array) -> bool:
    """Whether rows drawn at random come without a wait for the disk. Windows does not tell."""
    if sys.platform == "win32":
        return False
    import resource

    def waits() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_majflt

    before = waits()
    for row in np.random.default_rng().integers(len(mapped), size=SAMPLED_ROWS):
        mapped[row].copy()
        if waits() > before:
            return False
    return True
