"""Training data, as parts that are each in memory while they are stepped through."""

import bisect
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeAlias

import numpy as np

from fastbp_kernels.aliases import Array, DType
from fastbp_kernels.engine import Engine, Rows, spans
from fastbp_kernels.graph.layers import WIDE
from fastbp_kernels.sparse import SparseRows, stacked

from .lazy import is_stored
from .observations import Observations, refuse_bad_rows
from .piles import Deal, Piles
from .sparse import as_sparse

WINDOW_BYTES = 1 << 25
"""Rows that come from a disk or in chunks are shuffled within a window of at most this size."""

FEWEST_WINDOWS = 32
"""Two windows are in memory at once, so a smaller array on disk gets smaller windows."""

PILES_IN_WINDOW = 4
"""With more than one, a row has other company in each epoch."""

BLOCK_BYTES = 1 << 19
"""How much of a pile is read at a time: little enough to stay in cache on its way to a window."""

Part: TypeAlias = tuple[Rows, Array]
"""Rows, and the order in which to take some of them, or None for all as they lie."""


class Dataset:
    """Rows that can be picked in any order."""

    def __init__(self, engine: Engine, observations: Observations, may_copy: bool = False) -> None:
        """It `may_copy` X where rows are picked, unless a callback can edit X between epochs."""
        self.engine, self.given = engine, observations.rows
        self.count: int | None = observations.total
        self.mass, self.indices = observations.positive_mass, observations.indices
        self.rows = engine.for_gathering(self._staged()) if may_copy else self._staged()

    def parts(self, seed: int | None, batch: int) -> Iterator[Part]:
        """All but the last are whole batches. With no seed they are not shuffled."""
        if seed is None:
            yield self.rows, self.indices
        elif self.indices is None:
            yield self.rows, self.engine.permutation(self.rows, seed)
        else:
            yield self.rows, self.indices[self.engine.permutation(Rows(self.indices), seed)]

    def runs(self, seed: int | None, sizes: Iterable[int]) -> Iterator[Rows]:
        """The same rows, already in order, and so many at a time."""
        ((rows, order),) = self.parts(seed, 1)
        for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
            yield rows.select(slice(start, stop) if order is None else order[start:stop])

    def refuse_bad_rows(self, part: Rows) -> None:
        """Raise if bad input is why a part's cost is not finite."""
        refuse_bad_rows(self.engine.plan, self.given)

    def _staged(self) -> Rows:
        return self.engine.stage(self.given) if len(self.given.X) else self.given


class OnDisk(Dataset):
    """Rows that may not fit in memory.

    They are dealt into piles. A shuffled epoch takes the piles in random order, a few to a window,
    and shuffles each window. Rows that fit in one window are loaded, and train as in memory.
    """

    def __init__(self, engine: Engine, observations: Observations) -> None:
        self._row_bytes = _row_bytes(observations.rows, engine.plan.row_dtype)
        size = len(observations.rows.X) * self._row_bytes
        # A sparse X is in memory already, and piles would make it dense.
        self._is_loaded = size <= WINDOW_BYTES or isinstance(observations.rows.X, SparseRows)
        self._window_bytes = min(WINDOW_BYTES, size // FEWEST_WINDOWS)
        self._buffers: list[Rows] = []
        super().__init__(engine, observations)

    def parts(self, seed: int | None, batch: int) -> Iterator[Part]:
        if seed is None or self._is_loaded:
            yield from super().parts(seed, batch)
            return
        size = batch * max(1, self._window_bytes // (self._row_bytes * batch))
        sizes = [span.stop - span.start for span in spans(len(self.rows.X), size)]
        random = np.random.default_rng(seed)
        yield from _shuffled(self.engine, self._windows(random, sizes), random)

    def runs(self, seed: int | None, sizes: Iterable[int]) -> Iterator[Rows]:
        if seed is None or self._is_loaded:
            yield from super().runs(seed, sizes)
            return
        random = np.random.default_rng(seed)
        for window in self._windows(random, list(sizes)):
            yield window.select(random.permutation(len(window.X)))

    def shared_with(self, engine: Engine) -> Self:
        """For another network that trains in turn with this one, on the same piles and windows."""
        twin = copy.copy(self)
        twin.engine, twin._piles = engine, self._piles
        return twin

    def _staged(self) -> Rows:
        if not self._is_loaded:
            return self.given.map(self.engine.backend.to_host)
        loaded = self.given.map(lambda array: np.array(array) if is_stored(array) else array)
        return self.engine.stage(loaded) if len(loaded.X) else loaded

    @functools.cached_property
    def _piles(self) -> Piles:
        deal = Deal(len(self.rows.X), self._row_bytes, self._window_bytes // PILES_IN_WINDOW)
        # A copy is made before the two windows are, so it can have their memory.
        return Piles(self.rows, deal, self.engine.plan.row_dtype, slab_bytes=2 * self._window_bytes)

    def _windows(self, random: np.random.Generator, sizes: list[int]) -> Iterator[Rows]:
        self._piles.prepare()
        # The reader's thread draws from a generator of its own, so that timing decides nothing.
        blocks = self._blocks(random.spawn(1)[0], list(itertools.accumulate(sizes)))
        # Buffers that each epoch allocated anew would fragment the heap.
        if not self._buffers or len(self._buffers[0].X) < max(sizes):
            self._buffers[:] = _window_buffers(self.engine, self.rows, max(sizes))
        windows = _filled(self.engine, blocks, self._buffers, iter(sizes))
        # The next window is read while this one trains.
        with ThreadPoolExecutor(1) as reader:
            following = reader.submit(next, windows, None)
            while (window := following.result()) is not None:
                following = reader.submit(next, windows, None)
                yield window

    def _blocks(self, random: np.random.Generator, window_ends: list[int]) -> Iterator[Rows]:
        piles, deal, start = self._piles, self._piles.deal, 0
        every_round = slice(0, deal.rounds)
        rounds_in_block = max(1, BLOCK_BYTES // (deal.card_rows * self._row_bytes))
        for pile in random.permutation(deal.piles).tolist():
            stop = start + deal.size(pile, every_round)
            if window_ends[bisect.bisect_right(window_ends, start)] < stop:
                # Windows share this pile. Each must get a fair sample of it, and not one end.
                whole = piles.read(pile, every_round)
                yield whole.select(random.permutation(stop - start))
            else:
                for rounds in spans(deal.rounds, rounds_in_block):
                    yield piles.read(pile, rounds)
            start = stop


class Chunks(Dataset):
    """A user's own sequence of (X, y) or (X, y, sample_weight), read afresh in each epoch."""

    def __init__(
        self, engine: Engine, chunks: Iterable[Any], observe: Callable[..., Observations]
    ) -> None:
        self.engine, self._chunks, self._observe = engine, chunks, observe
        self.count, self.mass = None, 0.0

    def parts(self, seed: int | None, batch: int) -> Iterator[Part]:
        blocks = self._blocks()
        if (first := next(blocks, None)) is None:
            raise ValueError(
                "X must give chunks in every epoch, got none: is it a spent generator?"
            )
        blocks = itertools.chain([first], blocks)
        if isinstance(first.X, SparseRows) and first.X.width > WIDE:
            windows = _sparse_windows(self.engine, blocks, batch)
        else:
            size = window_rows(_row_bytes(first, self.engine.plan.row_dtype), batch)
            buffers = _window_buffers(self.engine, first, size)
            windows = _filled(self.engine, blocks, buffers, itertools.repeat(size))
        windows = itertools.takewhile(lambda window: len(window.X), windows)
        yield from _shuffled(
            self.engine, windows, None if seed is None else np.random.default_rng(seed)
        )
        if self.mass == 0:
            raise ValueError("sample_weight must have a positive sum to take a mean, got all zeros")

    def refuse_bad_rows(self, part: Rows) -> None:
        refuse_bad_rows(self.engine.plan, part, ", in a run of its chunks,")

    def _blocks(self) -> Iterator[Rows]:
        self.mass, first = 0.0, None
        for chunk in self._chunks:
            if not isinstance(chunk, tuple | list) or not 1 <= len(chunk) <= 4:
                raise TypeError(
                    "with no y, X must give chunks (X, y), or up to (X, y, sample_weight, mask), "
                    f"got a {type(chunk).__name__}"
                )
            if np.shape(chunk[0])[:1] == (0,):
                continue
            seen = self._observe(*chunk)
            rows, first = seen.rows, first or seen
            if rows.observed != first.rows.observed:
                raise ValueError(
                    "every chunk must have the first one's kind of y and of weights, and a mask if "
                    "that has one"
                )
            if (ratio := seen.factor / first.factor) != 1:
                rows = rows._replace(weights=np.asarray(rows.weights, np.float64) * ratio)
            self.mass += seen.mass * ratio
            yield rows


def _row_bytes(rows: Rows, dtype: DType) -> int:
    return int(sum(array.shape[1] for array in rows.arrays) * dtype.itemsize)


def window_rows(row_bytes: int, batch: int) -> int:
    return -(-max(1, WINDOW_BYTES // row_bytes) // batch) * batch


def _window_buffers(engine: Engine, like: Rows, count: int) -> list[Rows]:
    """Two, so that one can be filled while the other trains."""
    return [
        like.map(lambda a: np.empty((count, a.shape[1]), engine.plan.row_dtype)) for _ in range(2)
    ]


def _filled(
    engine: Engine, blocks: Iterator[Rows], buffers: list[Rows], sizes: Iterator[int]
) -> Iterator[Rows]:
    """The blocks' rows in windows of the given sizes. Each is overwritten by the next but one."""
    block, taken = None, 0
    for size, buffer in zip(sizes, itertools.cycle(buffers)):
        filled = 0
        while filled < size:
            if block is None or taken == len(block.X):
                if (block := next(blocks, None)) is None:
                    break
                taken = 0
            count = min(size - filled, len(block.X) - taken)
            with np.errstate(over="ignore"):  # The kernels report the infinity.
                for to, source in zip(buffer.arrays, block.arrays, strict=True):
                    to[filled : filled + count] = engine.backend.to_host(
                        source[taken : taken + count]
                    )
            filled, taken = filled + count, taken + count
        yield buffer.select(slice(filled))


def _sparse_windows(engine: Engine, blocks: Iterator[Rows], batch: int) -> Iterator[Rows]:
    """As `_filled`, in windows of whole batches that hold only the nonzeros."""

    def joined(parts: list[Rows]) -> Rows:
        features, *others = zip(*(part.arrays for part in parts), strict=True)
        return parts[0].refilled([stacked(features), *map(np.concatenate, others)])

    waiting, size = [], 0
    for block in blocks:
        # Copies, as the user may refill a chunk's arrays for the next.
        X = stacked([as_sparse(engine.backend.to_host(block.X))])
        others = [np.array(engine.backend.to_host(array)) for array in block.arrays[1:]]
        waiting.append(block.refilled([X, *others]))
        size += sum(array.nbytes for array in (X.values, X.columns, X.starts, *others))
        if size >= WINDOW_BYTES and (count := sum(len(part.X) for part in waiting)) >= batch:
            rows, taken = joined(waiting), count // batch * batch
            waiting, size = [rows.select(slice(taken, None))], 0
            yield rows.select(slice(taken))
    yield joined(waiting)


def _shuffled(
    engine: Engine, windows: Iterable[Rows], random: np.random.Generator | None
) -> Iterator[Part]:
    for window in map(engine.stage, windows):
        yield (
            window,
            None if random is None else engine.permutation(window, int(random.integers(2**63))),
        )
