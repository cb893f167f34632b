"""The rows of a sparse matrix, as engines take them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .aliases import AnyArray, Array, DType
from .formulas import Namespace


@dataclass(frozen=True, eq=False)
class SparseRows:
    """CSR with a start and a stop for each row, so that selecting rows copies no nonzeros.

    A row's columns may be in any order, and repeated ones add up. They are not checked here:
    engines check each as they read it. Whatever needs dense rows gets them from `numpy.asarray`.
    """

    values: Array
    columns: Array
    """The column of each value, in int32 or int64. Both arrays are contiguous."""
    starts: Array
    """Where each row begins in `values` and `columns`. This and `stops` are int64, on the host."""
    stops: Array
    width: int
    array_module: Namespace = np
    """The library whose arrays `values` and `columns` are."""

    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.starts), self.width

    @property
    def size(self) -> int:
        return len(self.starts) * self.width

    @property
    def dtype(self) -> DType:
        dtype: DType = self.values.dtype
        return dtype

    @property
    def strides(self) -> tuple[int, int]:
        """The bytes from one nonzero to the next, in `columns` and in `values`."""
        return self.columns.dtype.itemsize, self.values.dtype.itemsize

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> "SparseRows":
        starts, stops = (np.ascontiguousarray(ends[index]) for ends in (self.starts, self.stops))
        return replace(self, starts=starts, stops=stops)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """A row with a column out of range has NaN, so that engines notice it."""
        rows, columns, values = self.entries_on_host()
        dense = np.zeros(self.shape, self.dtype if self.dtype.kind == "f" else np.float64)
        inside = (columns >= 0) & (columns < self.width)
        with np.errstate(all="ignore"):
            places = rows * self.width + np.where(inside, columns, 0)
            np.add.at(dense.ravel(), places, np.where(inside, values, np.nan))
            return np.asarray(dense, dtype)

    def entries(self) -> tuple[AnyArray, AnyArray, AnyArray]:
        """The row, column and value of each nonzero, as arrays of the `array_module`."""
        counts = self.stops - self.starts
        rows = np.repeat(np.arange(len(counts)), counts)
        places = self.array_module.asarray(
            np.arange(len(rows)) + (self.stops - np.cumsum(counts))[rows]
        )
        return self.array_module.asarray(rows), self.columns[places], self.values[places]

    def entries_on_host(self) -> list[Array]:
        return [array if self.array_module is np else array.get() for array in self.entries()]


def stacked(parts: Sequence[SparseRows]) -> SparseRows:
    """A copy of all their rows, on the host."""
    _, columns, values = zip(*(part.entries_on_host() for part in parts), strict=True)
    ends = np.cumsum(np.concatenate([[0], *(part.stops - part.starts for part in parts)]))
    return SparseRows(
        np.concatenate(values), np.concatenate(columns), ends[:-1], ends[1:], parts[0].width
    )
