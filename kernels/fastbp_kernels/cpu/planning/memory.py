"""Hands out a program's memory: the caller's arrays, constants, and scratch."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from ...aliases import Array, DType
from ..microkernels.copies import CACHE_LINE
from ..runtime import tables
from ..runtime.matrix import TILE_ROWS, Matrix, Size, round_up
from ..runtime.program import PAGE, Sharing, address_of

CONFLICTING_PITCH = 1024
"""If rows are a multiple of this many bytes apart, a column's elements share too few cache sets."""


class Follows(IntEnum):
    """Which row of an argument its matrix starts at."""

    NOTHING = 0
    TILE = 1
    NEXT_TILE = 2
    TILE_WITHIN_BATCH = 3


class Allocator:
    def __init__(self, dtype: DType, lanes: int, sharing: Sharing) -> None:
        self._dtype, self._itemsize = dtype, dtype.itemsize
        self._lanes, self._sharing = lanes, sharing
        self.regions: dict[str, tuple[int, ...]] = {}
        self.constants: list[Array] = []
        self._used = dict.fromkeys((tables.SHARED, tables.PRIVATE), 0)

    @property
    def shared_bytes(self) -> int:
        return round_up(self._used[tables.SHARED], PAGE)

    @property
    def private_bytes(self) -> int:
        return round_up(self._used[tables.PRIVATE], PAGE)

    def argument(
        self,
        name: str,
        rows: Size,
        columns: int,
        strides: tuple[int, ...] | None = None,
        batch_step: int = 0,
        follows: Follows = Follows.TILE,
    ) -> Matrix:
        """An array that `Program.run` takes. If it has `TILE_ROWS`, `follows` says where it starts.

        Asking again with the same arguments gives the same matrix.
        """
        row_stride, column_stride = strides or (columns * self._itemsize, self._itemsize)
        moves = (row_stride * rows.per_row * (follows == way) for way in list(Follows)[1:])
        self.regions[name] = batch_step, *moves
        region = tables.FIRST_ARGUMENT + list(self.regions).index(name)
        return Matrix(region, 0, row_stride, column_stride, rows, Size(columns))

    def constant(self, values: Array | Sequence[float]) -> Matrix:
        """One row, repeated for each of the tile's."""
        self.constants.append(np.ascontiguousarray(values, self._dtype))
        address = address_of(self.constants[-1])
        return Matrix(tables.ABSOLUTE, address, 0, self._itemsize, TILE_ROWS, Size(len(values)))

    def integers(self, rows: ArrayLike) -> Matrix:
        """A table of constants in int64."""
        self.constants.append(table := np.array(rows, np.int64, order="C"))
        (row_stride, column_stride), (height, width) = table.strides, table.shape
        address = address_of(table)
        return Matrix(
            tables.ABSOLUTE, address, row_stride, column_stride, Size(height), Size(width)
        )

    def scratch(self, rows: Size, columns: Size, shared: bool = False) -> Matrix:
        """A matrix with contiguous, padded rows. Unless `shared`, it is in private memory."""
        pitch = round_up(self.most(columns), self._lanes) * self._itemsize
        if pitch % CONFLICTING_PITCH == 0 and rows != Size(1):
            pitch += CACHE_LINE
        region = tables.SHARED if shared else tables.PRIVATE
        offset = self._used[region]
        self._used[region] += round_up(self.most(rows) * pitch, CACHE_LINE)
        return Matrix(region, offset, pitch, self._itemsize, rows, columns, padded=True)

    def of_every_partition(self, row: Matrix) -> Matrix:
        """A matrix of all the copies of a private row.

        Its stride is the size of the private region, so no private memory may be allocated later.
        """
        rows = Size(self._sharing.row_shares)
        return row._replace(region=tables.FIRST_SUMS, row_stride=self.private_bytes, rows=rows)

    def most(self, size: Size) -> int:
        """The value of a size in a full tile."""
        return size.fixed + size.per_row * self._sharing.tile_rows
