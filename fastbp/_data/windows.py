"""Windows: buffers that hold so many rows of a data set that does not fit in memory."""

import itertools
from collections.abc import Iterator

import numpy as np

from fastbp_kernels.aliases import DType
from fastbp_kernels.engine import Engine, Rows
from fastbp_kernels.sparse import stacked

from .datasets import Part
from .sparse import as_sparse

WINDOW_BYTES = 1 << 25
"""Rows that come from a disk or in chunks are shuffled within a window of at most this size."""


def window_part(
    engine: Engine, window: Rows, mean_weight: float, random: np.random.Generator | None
) -> Part:
    """With no `random`, its rows are not shuffled."""
    seeds = [] if random is None else [int(random.integers(2**63))]
    return Part(engine.make_resident(window, gathers=False), mean_weight, seeds=seeds)


def bytes_in_row(rows: Rows, dtype: DType) -> int:
    return int(sum(array.shape[1] for array in rows.arrays) * dtype.itemsize)


def window_rows(row_bytes: int, batch: int) -> int:
    return -(-max(1, WINDOW_BYTES // row_bytes) // batch) * batch


def window_buffers(engine: Engine, like: Rows, count: int) -> list[Rows]:
    """Two, so that one can be filled while the other trains."""
    return [
        like.map(lambda a: np.empty((count, a.shape[1]), engine.plan.row_dtype)) for _ in range(2)
    ]


def filled_windows(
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


def sparse_windows(engine: Engine, blocks: Iterator[Rows], batch: int) -> Iterator[Rows]:
    """As `filled_windows`, in windows of whole batches that hold only the nonzeros."""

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
