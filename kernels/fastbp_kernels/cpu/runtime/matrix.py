"""Matrices as a program sees them: offsets and strides, with no data."""

from typing import NamedTuple


class Size(NamedTuple):
    """`fixed + per_row × the current tile's rows`."""

    fixed: int = 0
    per_row: int = 0


TILE_ROWS = Size(per_row=1)


class Matrix(NamedTuple):
    """Offsets and strides are in bytes. A stride of zero repeats one row or column."""

    region: int
    """Which memory it is in: one of the regions of `tables`, or an argument of the program."""
    offset: int
    """From the start of the region to its first element."""
    row_stride: int
    column_stride: int
    rows: Size
    columns: Size
    padded: bool = False
    """Whether its contiguous lines may be read and written up to a whole number of vectors."""
    sparse: bool = False
    """Whether so much of it is zero that products should skip those."""
    paired: bool = False
    """Whether it is a product's factor in bfloat16. Two neighbours along the product's depth then
    share four bytes, and the stride along the depth is half the distance between such pairs."""

    @property
    def T(self) -> "Matrix":
        return self._replace(
            row_stride=self.column_stride,
            column_stride=self.row_stride,
            rows=self.columns,
            columns=self.rows,
        )

    def row_span(self, start: int, stop: int) -> "Matrix":
        return self._replace(offset=self.offset + start * self.row_stride, rows=Size(stop - start))

    def column_span(self, start: int, stop: int) -> "Matrix":
        return self.T.row_span(start, stop).T

    def reshaped(self, start: int, rows: int, columns: int) -> "Matrix":
        """Part of a single row, from column `start` on, as a matrix."""
        size = self.column_stride
        offset = self.offset + start * size
        return Matrix(self.region, offset, columns * size, size, Size(rows), Size(columns))

    def repeat_row(self) -> "Matrix":
        return self._replace(row_stride=0)

    def repeat_column(self) -> "Matrix":
        return self._replace(column_stride=0)

    def element(self, column: int) -> "Matrix":
        """One element of the first row, repeated everywhere."""
        return self.column_span(column, column + 1).repeat_row().repeat_column()


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
