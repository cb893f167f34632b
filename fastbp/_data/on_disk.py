"""A data set of rows that may not fit in memory."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fastbp_kernels.engine import Engine, Rows, spans
from fastbp_kernels.forks import cached_property
from fastbp_kernels.sparse import SparseRows

from . import windows
from .buckets import Assignment, Buckets
from .datasets import Dataset, Part
from .lazy import is_stored
from .observations import Observations

FEWEST_WINDOWS = 32
"""Two windows are in memory at once, so a smaller array on disk gets smaller windows."""

BUCKETS_IN_WINDOW = 4
"""With more than one, a row shares its window with other rows in each epoch."""

READ_BYTES = 1 << 19
"""How much of a bucket is read at a time: little enough to stay in cache until it is copied."""


def fits_in_window(engine: Engine, rows: Rows) -> bool:
    """A sparse X counts as fitting: it is in memory already, and buckets would make it dense."""
    size = len(rows.X) * windows.bytes_in_row(rows, engine.plan.row_dtype)
    return size <= windows.WINDOW_BYTES or isinstance(rows.X, SparseRows)


def loaded(observations: Observations) -> Observations:
    rows = observations.rows.map(lambda array: np.array(array) if is_stored(array) else array)
    return observations._replace(rows=rows)


def is_read_only(array: object) -> bool:
    """Whether it is on disk and was opened only for reading, as NumPy, h5py or Zarr say it."""
    mode = getattr(getattr(array, "file", array), "mode", None)
    return (isinstance(mode, str) and mode == "r") or getattr(array, "read_only", None) is True


class OnDisk(Dataset):
    """Rows are assigned to shuffle buckets, each of which is a fair sample of them.

    A shuffled epoch takes the buckets in random order, a few to a window, and shuffles each window.
    """

    def __init__(
        self, engine: Engine, observations: Observations, observe: Callable[[], Observations]
    ) -> None:
        self.engine, self.observations, self._observe = engine, observations, observe
        self.rows = observations.rows.map(engine.backend.to_host)
        self._row_bytes = windows.bytes_in_row(self.rows, engine.plan.row_dtype)
        size = len(self.rows.X) * self._row_bytes
        self._window_bytes = min(windows.WINDOW_BYTES, size // FEWEST_WINDOWS)
        self._buffers: list[Rows] = []

    def parts(self, seeds: Sequence[int], batch_size: int) -> Iterator[Part]:
        if not seeds:
            yield Part(self.rows, self.mean_weight)
            return
        size = batch_size * max(1, self._window_bytes // (self._row_bytes * batch_size))
        sizes = [span.stop - span.start for span in spans(len(self.rows.X), size)]
        random = np.random.default_rng(seeds[0])
        for window in self._windows(random, sizes):
            yield windows.window_part(self.engine, window, self.mean_weight, random)

    def in_order(self, seed: int | None, sizes: Iterable[int]) -> Iterator[Rows]:
        if seed is None:
            yield from super().in_order(seed, sizes)
            return
        random = np.random.default_rng(seed)
        for window in self._windows(random, list(sizes)):
            yield window.select(random.permutation(len(window.X)))

    def reread(self) -> None:
        super().reread()
        self.rows = self.given.map(self.engine.backend.to_host)
        self._buckets.replace(self.rows, keeps_X=self.observations.is_read_only)

    @cached_property
    def _buckets(self) -> Buckets:
        bucket_bytes = self._window_bytes // BUCKETS_IN_WINDOW
        assignment = Assignment(len(self.rows.X), self._row_bytes, bucket_bytes)
        # Any temporary copy is made before the two windows are, so it can have their memory.
        return Buckets(self.rows, assignment, self.engine.plan.row_dtype, 2 * self._window_bytes)

    def _windows(self, random: np.random.Generator, sizes: list[int]) -> Iterator[Rows]:
        self._buckets.prepare()
        # The reader's thread draws from a generator of its own, so that timing decides nothing.
        pieces = self._pieces(random.spawn(1)[0], list(itertools.accumulate(sizes)))
        # Buffers that each epoch allocated anew would fragment the heap.
        if not self._buffers or len(self._buffers[0].X) < max(sizes):
            self._buffers = windows.window_buffers(self.engine, self.rows, max(sizes))
        filled = windows.filled_windows(self.engine, pieces, self._buffers, iter(sizes))
        # The next window is read while this one trains.
        with ThreadPoolExecutor(1) as reader:
            following = reader.submit(next, filled, None)
            while (window := following.result()) is not None:
                following = reader.submit(next, filled, None)
                yield window

    def _pieces(self, random: np.random.Generator, window_ends: list[int]) -> Iterator[Rows]:
        buckets, assignment, start = self._buckets, self._buckets.assignment, 0
        every_cycle = slice(0, assignment.cycles)
        cycles_in_piece = max(1, READ_BYTES // (assignment.block_rows * self._row_bytes))
        for bucket in random.permutation(assignment.buckets).tolist():
            stop = start + assignment.size(bucket, every_cycle)
            if window_ends[bisect.bisect_right(window_ends, start)] < stop:
                # Windows share this bucket. Each must get a fair sample of it, and not one end.
                whole = buckets.read(bucket, every_cycle)
                yield whole.select(random.permutation(stop - start))
            else:
                for cycles in spans(assignment.cycles, cycles_in_piece):
                    yield buckets.read(bucket, cycles)
            start = stop
