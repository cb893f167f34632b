"""One rank's share of the rows that several ranks train one network on."""

from collections.abc import Iterator, Sequence

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.engine import row_count, spans

from .datasets import Dataset, Part
from .windows import window_rows

STEPS_IN_PART = 1024
"""The most steps that ranks take before they compare notes on errors and on the cost."""


class Shard(Dataset):
    """Each step takes the same share of every rank's rows, so that all run out together."""

    def __init__(self, own: Dataset) -> None:
        self._own, self.engine, self.indices = own, own.engine, own.indices
        self.ranks = ranks = own.ranks
        self.reread()
        self._counts = np.array(ranks.gather(row_count(own.rows, own.indices)))
        self._columns = max(ranks.gather(sum(array.shape[1] for array in own.given.arrays)))

    def parts(self, seeds: Sequence[int], batch_size: int) -> Iterator[Part]:
        steps = -(-self.observations.total // batch_size)
        row_bytes = self._columns * self.engine.plan.dtype.itemsize
        at_once = min(window_rows(row_bytes, batch_size) // batch_size, STEPS_IN_PART)
        groups = list(spans(steps, at_once))

        def used_before(step: Array) -> Array:
            """For each of these steps, how many rows each rank has used before it."""
            return np.floor(np.outer(step / steps, self._counts) + 0.5).astype(np.int64)

        edges = used_before(np.array([0, *(group.stop for group in groups)]))[:, self.ranks.rank]
        own_rows = self._own.in_order(seeds[0] if seeds else None, np.diff(edges).tolist())
        for group, rows in zip(groups, own_rows, strict=True):
            sizes = np.diff(used_before(np.arange(group.start, group.stop + 1)), axis=0)
            yield Part(rows, self.mean_weight, sizes=sizes)

    def reread(self) -> None:
        self.observations, self.rows = self._own.observations, self._own.rows
