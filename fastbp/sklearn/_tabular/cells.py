"""A column of raw cells, and what all formats agree on: a cell's text, and which cells are gaps."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from fastbp_kernels.aliases import Array

T = TypeVar("T")

Kind: TypeAlias = Literal[
    "number", "decimal-comma number", "date", "day-first date", "category", "words", "identifier"
]

GAPS = frozenset(
    ["", "?", "-", "–", "—", ".", "na", "n/a", "nan", "-nan", "nat", "none", "null", "<na>"]
) | {"#na", "#n/a", "#n/a n/a", "#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"}
"""Text that stands for a missing value, in lower case. The second set is from spreadsheets."""

EXACT_INTEGERS = 2**53
"""Beyond this, a float does not keep a whole number's last digits."""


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

    def select(self, rows: Array) -> Self:
        return self._replace(values=self.values[rows], rows=np.asarray(self.rows)[rows])

    def cells(self) -> list[Any]:
        """The values as Python objects. One that cannot be hashed, such as a list, becomes text."""
        values = self.values
        if values.dtype.kind == "M":
            values = values.astype("datetime64[us]")
        elif values.dtype.kind == "m":
            values = values.astype("timedelta64[us]")
        return [str(cell) if cell.__hash__ is None else cell for cell in values.tolist()]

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
    """The same for 3, 3.0 and " 3", and empty for None, NaN, NaT and NA."""
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, bytes):
        return cell.decode(errors="replace").strip()
    if isinstance(cell, int | np.integer | np.bool_):
        return str(int(cell))
    if isinstance(cell, float | np.floating) and cell.is_integer() and not is_rounded(cell):
        return str(int(cell))
    return "" if str(cell).lower() in GAPS else str(cell)


def is_rounded(cell: Any) -> bool:
    """Whether it is a float that is too large to hold every digit of a whole number."""
    return isinstance(cell, float | np.floating) and EXACT_INTEGERS <= abs(float(cell)) < math.inf


def is_word(text: str) -> bool:
    """Whether lower-case text surely holds no number and no date."""
    if text in ("true", "false") or text.lstrip("+-") in ("inf", "infinity"):
        return False
    return not any(map(str.isnumeric, text))


def is_gap(text: str, gap_words: Sequence[str] | None) -> bool:
    """For lower-case text among numbers or dates. With no list of `gap_words`, any word is one."""
    return text in GAPS or (is_word(text) if gap_words is None else text in gap_words)


def ambiguity(column: Column, cell: Any, readings: dict[Kind, object]) -> ValueError:
    """The error for a column that two formats fit equally well."""
    meanings = " or ".join(f"{value} as a {kind!r}" for kind, value in readings.items())
    choices = " or ".join(f"kinds={ ({column.name: kind})!r}" for kind in readings)
    return ValueError(
        f"the column {column.name!r} can be read in two ways, as {cell!r} is {meanings}: "
        f"pass {choices}"
    )
