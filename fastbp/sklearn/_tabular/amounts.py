"""Numbers as people write them. The text around a number is compared, and never interpreted."""

import datetime
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from fastbp_kernels.aliases import Array

from .cells import GAPS, CellError, Column, Kind, best_readings, text_of

MARKS: dict[str, Kind] = {".": "number", ",": "decimal-comma number"}

AMOUNT = re.compile(
    r"(?P<before>\D*?)"
    r"(?P<digits>(?:(?<![a-zA-Z])[.,])?\d(?:[\d.,' ]*\d)?\.?(?:[eE][-+]?\d+)?)"
    r"(?P<after>\D*(?:(?<=[^\W\d])[23])?)"  # A unit may end in a power, as m2 does.
)
THOUSANDS = r"[1-9]\d{0,2}([, '])\d{3}(?:\1\d{3})*|[1-9]\d?(?:,\d\d)+,\d{3}"
"""The second way of grouping digits is India's."""

WITH_POINT = re.compile(rf"(?:\d*|{THOUSANDS})(?:\.\d*)?(?:[eE][-+]?\d+)?")
CLOCK = re.compile(r"(?:(-?\d+) days?,? \+?)?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?([ap]m)?")

PLAIN, DAYS, HOURS, TWO_FIELDS = "#", "#days", "h:mm:ss", "#:##"
"""The affixes of a bare number, a duration, a time of day, and a time such as 54:10."""

PLAIN_CHARACTERS = {
    **{wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)},  # Full-width ASCII.
    **str.maketrans("\u00a0\u202f\u2009\u3000−–’￥", "    --'¥"),
}
SWAPPED_MARKS = str.maketrans(".,", ",.")


class Amount(NamedTuple):
    """A cell taken apart, before its decimal mark is known."""

    number: float | str
    """Its value if that needs no parsing, and otherwise its digits and separators."""
    affix: str = PLAIN
    """The text around it, with # for the number and without spaces, such as "$#/hr"."""
    sign: int = 1

    def value(self, mark: str) -> float | None:
        """With this decimal mark, or None if the separators do not fit it."""
        if not isinstance(self.number, str):
            return self.number
        digits = self.number if mark == "." else self.number.translate(SWAPPED_MARKS)
        if not WITH_POINT.fullmatch(digits):
            return None
        return self.sign * float(re.sub("[, ']", "", digits))

    def has_thousands(self, mark: str) -> bool:
        return isinstance(self.number, str) and mark.translate(SWAPPED_MARKS) in self.number


@dataclass(frozen=True)
class NumberFormat:
    """How one column writes its numbers."""

    mark: str = "."
    has_thousands: bool = False
    """Whether `fit` saw, or was told, that the other mark sets off thousands."""
    gap_words: tuple[str, ...] = ()
    affixes: tuple[str, ...] = (PLAIN,)
    """If there are several, each cell's is a category beside its number."""

    @classmethod
    def settle(cls, column: Column, kind: Kind | None, gap_words: tuple[str, ...]) -> Self:
        """The format that fits all the column's cells, within the `kind` if the user gave one."""
        if column.values.dtype.kind in "biuf" and kind != MARKS[","]:
            return cls(has_thousands=kind is not None)
        cells = dict.fromkeys(column.cells())
        amounts = {cell: amount for cell in cells if (amount := amount_of(cell))}
        mark, *_ = best_readings(column, amounts, MARKS, kind, Amount.value)
        affixes = tuple(sorted({amount.affix for amount in amounts.values()})) or (PLAIN,)
        if TWO_FIELDS in affixes and (HOURS in affixes or DAYS in affixes):
            cell = next(cell for cell in amounts if amounts[cell].affix == TWO_FIELDS)
            raise ValueError(
                f"the column {column.name!r} can be read in two ways, as {cell!r} is hours and "
                "minutes or minutes and seconds, and kinds= cannot say which: write it as h:mm:ss"
            )
        has_thousands = any(amount.has_thousands(mark) for amount in amounts.values())
        if kind == MARKS[","]:  # If all are floats below 1000, `read_csv` may have made 1.200 1.2.
            has_thousands |= all(isinstance(cell, float) and abs(cell) < 1000 for cell in amounts)
        return cls(mark, has_thousands or kind == MARKS["."], gap_words, affixes)

    @property
    def kind(self) -> Kind:
        return MARKS[self.mark]

    @property
    def is_plain(self) -> bool:
        """Whether any int or float is read as itself."""
        return self.mark == "." and self.affixes == (PLAIN,)

    def read(self, column: Column) -> list[Array]:
        """A column of float64 with NaN for a gap, and one of codes if the affixes differ."""
        if self.is_plain and column.values.dtype.kind in "biuf":
            return [column.values.astype(np.float64)[:, None]]
        numbers, codes = np.hsplit(np.array(column.map(self.read_cell)), 2)
        return [numbers, codes.astype(np.int32)] if len(self.affixes) > 1 else [numbers]

    def read_cell(self, cell: Any) -> tuple[float, int]:
        amount = self.amount_in(cell)
        if amount is None and text_of(cell).lower() in GAPS.union(self.gap_words):
            return math.nan, 0
        if amount is None or (value := amount.value(self.mark)) is None:
            raise CellError(f"must hold numbers like 1{self.mark}5, unless kinds= says otherwise")
        if amount.affix not in self.affixes:
            forms = " or ".join(map(repr, self.affixes))
            raise CellError(f"must hold numbers that are written as in fit, like {forms}")
        is_new_separator = amount.has_thousands(self.mark) and not self.has_thousands
        if is_new_separator and None not in map(amount.value, MARKS):
            raise CellError(f"had no thousands in fit, so it may mean {value / 1000} or {value}")
        # A batch with no decimal comma in it comes from `read_csv` as floats, with 1.200 as 1.2.
        is_suspect = isinstance(cell, float) and 1 <= abs(cell) < 1000 and round(cell, 3) == cell
        if is_suspect and self.mark == "," and self.has_thousands:
            raise CellError("writes 1234 as 1.234, so it must be read as text and not as floats")
        return value, self.affixes.index(amount.affix)

    def amount_in(self, cell: Any) -> Amount | None:
        """The formats of older pickles take cells apart in their own ways."""
        return amount_of(cell)


def amount_of(cell: Any) -> Amount | None:
    """None for anything that does not hold exactly one number."""
    if isinstance(cell, datetime.timedelta):
        return Amount(cell / datetime.timedelta(days=1), DAYS)
    if isinstance(cell, float):
        return None if math.isnan(cell) else Amount(cell)
    text = text_of(cell).translate(PLAIN_CHARACTERS)
    if text.lower() in ("true", "false"):
        return Amount(float(text.lower() == "true"))
    if re.fullmatch("[-+]?inf(inity)?", text.lower()):
        return Amount(float(text))
    if clock := CLOCK.fullmatch(text.lower()):
        return _time(*clock.groups(""))
    if text.lower() in GAPS or not (parts := AMOUNT.fullmatch(text)):
        return None
    before, digits, after = parts.groups()
    affix, sign = _without_sign("".join(f"{before}#{after}".split()))
    amount = Amount(digits, affix, sign)
    if not isinstance(cell, str | bytes) and affix == PLAIN:  # An int or a Decimal has no format.
        return Amount(amount.value(".") or 0.0)
    return amount


def _without_sign(affix: str) -> tuple[str, int]:
    """A sign comes first or just before the digits. Accountants write a minus as brackets."""
    if signed := re.fullmatch(r"()([-+])(.*)|(.*)([-+])(#.*)", affix):
        before, sign, after = (part for part in signed.groups() if part is not None)
        return before + after, -1 if sign == "-" else 1
    if re.fullmatch(r"[^()]*\([^()]*#[^()]*\)[^()]*", affix):
        return re.sub("[()]", "", affix), -1
    return affix, 1


def _time(days: str, hours: str, minutes: str, seconds: str, half: str) -> Amount:
    """In the unit of the first field, which is days for a duration such as "3 days 04:00:00"."""
    hour = float(hours) % 12 + 12 * (half == "pm") if half else float(hours)
    time = hour + int(minutes) / 60 + float(seconds or 0) / 3600
    if days:
        return Amount(float(days) + time / 24, DAYS)
    return Amount(time, HOURS if seconds or half else TWO_FIELDS)
