"""A data set that the user gives as an iterable of chunks."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fastbp_kernels.engine import Engine, Rows
from fastbp_kernels.graph.layers import WIDE
from fastbp_kernels.sparse import SparseRows

from . import windows
from .datasets import Dataset, Part
from .digests import PassDigest
from .observations import Observations, refuse_bad_rows, total_weight


class Chunks(Dataset):
    """Each chunk is (X, y), or up to (X, y, sample_weight, mask). Each epoch reads them afresh.

    A batch's cost is divided by the mean weight of all the rows, so weighted chunks are read once
    more before the first epoch. If they cannot be, the mean is of the rows that have come so far.
    """

    count = None

    def __init__(
        self,
        source: Iterable[Any],
        read: Callable[..., Observations],
        engine_for: Callable[[Rows], Engine],
        is_rereadable: bool,
    ) -> None:
        self.source, self._read, self._engine_for = source, read, engine_for
        self._is_rereadable = is_rereadable
        self._exact_mean_weight: float | None = None
        self.passes_to_digest = 0
        """For a checkpoint. Two digests show whether the rows vary."""
        self._digests: set[tuple[int, int]] = set()

    def parts(self, seeds: Sequence[int], batch_size: int) -> Iterator[Part]:
        chunks = self.checked_chunks()
        if (first := next(chunks, None)) is None:
            raise ValueError(
                "X must give chunks in every epoch, got none: is it a spent generator?"
            )
        chunks, self.engine = itertools.chain([first], chunks), self._engine_for(first)
        if first.weights is not None and self._is_rereadable and self._exact_mean_weight is None:
            count, weight = np.sum([(len(rows.X), _weight(rows)) for rows in chunks], axis=0)
            self._exact_mean_weight, chunks = float(weight / count), self.checked_chunks()

        random = np.random.default_rng(seeds[0]) if seeds else None
        count, weight = 0, 0.0
        for window in self._windows(first, chunks, batch_size):
            if not len(window.X):
                break
            count, weight = count + len(window.X), weight + _weight(window)
            # Rows that weigh nothing have no gradient, whatever it is divided by.
            mean_weight = self._exact_mean_weight or weight / count or 1.0
            yield windows.window_part(self._engine_for(window), window, mean_weight, random)
        if weight == 0:
            raise ValueError("sample_weight must have a positive sum to take a mean, got all zeros")

    def reread(self) -> None:
        self._exact_mean_weight = None

    def digest_a_pass(self) -> None:
        self.passes_to_digest += 1
        deque(self.checked_chunks(), maxlen=0)

    def record(self) -> dict[str, int] | None:
        """The digests so far, or None if the rows vary. The order counts if a list keeps it."""
        if not self._digests:
            return {}
        (rows, order), *others = self._digests
        if any(other != rows for other, _ in others):
            return None
        keeps_order = isinstance(self.source, Sequence) and not others
        return {"rows": rows} | ({"order": order} if keeps_order else {})

    def matches(self, stored: dict[str, int]) -> bool:
        """Whether these are the rows of an earlier `record`."""
        # A second pass shows whether a difference means anything.
        for _ in range(0 if not stored else 1 if isinstance(self.source, Iterator) else 2):
            self.digest_a_pass()
            own = self.record()
            if own and all(own.get(name, digest) == digest for name, digest in stored.items()):
                return True
        return not stored

    def checked_rows(self, part: Part | None = None) -> Rows:
        assert part is not None
        refuse_bad_rows(self.engine.plan, part.rows, ", in a run of its chunks,")
        return part.rows

    def checked_chunks(self) -> Iterator[Rows]:
        """One pass over them. All have their weights over the first one's divisor."""
        first, digest = None, None
        for chunk in self.source:
            if not isinstance(chunk, tuple | list) or not 1 <= len(chunk) <= 4:
                raise TypeError(
                    "with no y, X must give chunks (X, y), or up to (X, y, sample_weight, mask), "
                    f"got a {type(chunk).__name__}"
                )
            if np.shape(chunk[0])[:1] == (0,):
                continue
            observations = self._read(*chunk)
            rows, first = observations.rows, first or observations
            if rows.observed != first.rows.observed:
                raise ValueError(
                    "every chunk must have the first one's kind of y and of weights, and a mask if "
                    "that has one"
                )
            if (ratio := observations.weight_divisor / first.weight_divisor) != 1:
                rows = rows._replace(weights=np.asarray(rows.weights, np.float64) * ratio)
            if self.passes_to_digest:
                digest = digest or PassDigest(self._engine_for(rows).plan.row_dtype)
                digest.add(rows)
            yield rows
        if digest:
            self.passes_to_digest -= 1
            self._digests.add((digest.of_rows, digest.of_order))

    def _windows(self, first: Rows, chunks: Iterator[Rows], batch_size: int) -> Iterator[Rows]:
        engine = self.engine
        if isinstance(first.X, SparseRows) and first.X.width > WIDE:
            return windows.sparse_windows(engine, chunks, batch_size)
        size = windows.window_rows(windows.bytes_in_row(first, engine.plan.row_dtype), batch_size)
        buffers = windows.window_buffers(engine, first, size)
        return windows.filled_windows(engine, chunks, buffers, itertools.repeat(size))


def _weight(rows: Rows) -> float:
    return len(rows.X) if rows.weights is None else total_weight(rows.weights)
