"""A column of raw cells, and what all formats agree on: a cell's text, gaps, and two readings."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from fastbp_kernels.aliases import Array

T = TypeVar("T")

Kind: TypeAlias = Literal[
    "number", "decimal-comma number", "date", "day-first date", "category", "words", "identifier"
]

SPREADSHEET_ERRORS = frozenset(
    ["#na", "#n/a", "#n/a n/a", "#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"]
)
GAPS = SPREADSHEET_ERRORS.union(
    ["", "?", "-", "–", "—", ".", "na", "n/a", "nan", "-nan", "nat", "none", "null", "<na>"]
)
"""Text that stands for a missing value, in lower case."""


class CellError(ValueError):
    """A cell that its column's format cannot read."""


class Column(NamedTuple):
    """One column, as it came."""

    name: str | int
    values: Array
    rows: Sequence[int] | Array
    """Each value's position in the caller's X, for error messages."""
    is_categorical: bool = False
    """Whether the frame's dtype says so."""
    zone: str | None = None
    """That of a frame's dtype for times. The values are then in UTC."""

    def select(self, rows: Array) -> Self:
        return self._replace(values=self.values[rows], rows=np.asarray(self.rows)[rows])

    def cells(self) -> list[Any]:
        """The values as Python objects. One that cannot be hashed, such as a list, becomes text."""
        values = self.values
        if values.dtype.kind in "Mm":  # Python has no dates or durations in nanoseconds.
            values = values.astype(f"{values.dtype.kind}8[us]")
        cells = values.tolist()
        if np.timedelta64 in set(map(type, cells)):
            cells = [c.astype("m8[us]").item() if type(c) is np.timedelta64 else c for c in cells]
        return [text_of(cell) if cell.__hash__ is None else cell for cell in cells]

    def map(self, read: Callable[[Any], T]) -> list[T]:
        """Read each distinct cell once, and add the row and the column to any `CellError`."""
        cells, results = self.cells(), {}
        for cell in dict.fromkeys(cells):
            try:
                results[cell] = read(cell)
            except CellError as error:
                row = self.rows[next(i for i, other in enumerate(cells) if other is cell)]
                raise CellError(
                    f"the column {self.name!r} {error}, got {cell!r:.80} in row {row}"
                ) from None
        return [results[cell] for cell in cells]


def text_of(cell: Any) -> str:
    """The same for 3, 3.0 and " 3", and empty for None, NaN, NaT, NA and what is masked."""
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, bytes):
        return cell.decode(errors="replace").strip()
    if not isinstance(cell, np.timedelta64) and isinstance(cell, int | np.integer | np.bool_):
        return str(int(cell))
    if isinstance(cell, float | np.floating) and cell.is_integer() and not is_rounded(cell):
        return str(int(cell))
    return "" if cell is np.ma.masked or str(cell).lower() in GAPS else str(cell)


def is_rounded(cell: Any) -> bool:
    """Whether it is a float that is too large to hold every digit of a whole number."""
    return isinstance(cell, float | np.floating) and 2**53 <= abs(float(cell)) < math.inf


def best_readings(
    column: Column,
    cells: dict[Any, T],
    kinds: dict[str, Kind],
    kind: Kind | None,
    read: Callable[[T, str], object],
) -> list[str]:
    """Of the readings in `kinds`, those that read the most cells.

    They must agree on every cell, unless the user has chosen a `kind`, whose first reading wins.
    `cells` maps each cell to what `read` takes, and `read` gives None where a reading does not fit.
    """
    readings = [reading for reading in kinds if kind in (None, kinds[reading])]
    rows = {cell: {each: read(cells[cell], each) for each in readings} for cell in cells}
    misfits = {reading: sum(row[reading] is None for row in rows.values()) for reading in readings}
    first, *others = (reading for reading in readings if misfits[reading] == min(misfits.values()))
    for other, (cell, row) in itertools.product([] if kind else others, rows.items()):
        if row[first] != row[other] and None not in (row[first], row[other]):
            raise ValueError(
                f"the column {column.name!r} can be read in two ways, as {cell!r} is "
                f"{row[first]} with kinds={{{column.name!r}: {kinds[first]!r}}} and "
                f"{row[other]} with kinds={{{column.name!r}: {kinds[other]!r}}}"
            )
    return [first, *(each for each in others if all(r[each] == r[first] for r in rows.values()))]
