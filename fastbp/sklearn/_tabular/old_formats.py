"""How the models of earlier versions read their cells. Only `pickles` makes these formats."""

import contextlib
import datetime
import math
import re
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np
from babel.numbers import list_currencies

from fastbp_kernels.aliases import Array

from . import amounts
from .amounts import PLAIN, Amount, NumberFormat, amount_of
from .cells import GAPS, CellError, Column, text_of
from .dates import DateFormat, days_of
from .labels import UNSEEN, CategoryFormat


@dataclass(frozen=True)
class NumbersInUnit(NumberFormat):
    """Version 0.3 knew one unit in any letter case, and let a cell leave out a currency."""

    unit: str = ""
    is_undecided: bool = False
    """Whether every cell was like 1,234, so that only such cells can be read."""

    @property
    def is_plain(self) -> bool:
        return super().is_plain and not self.is_undecided and self._takes("")

    def amount_in(self, cell: Any) -> Amount | None:
        if (amount := amount_of(cell)) is None:  # A dash beside a currency was zero.
            text = text_of(cell).translate(amounts.PLAIN_CHARACTERS).lower()
            is_zero = "-" in text and _is_currency(text.replace("-", "", 1).strip())
            return Amount(0.0) if is_zero else None
        unit = amount.affix.lower().replace("#", " ").strip("- ")
        unit = "h:mm" if amount.affix in (amounts.HOURS, amounts.TWO_FIELDS) else unit
        if value := amount.value(self.mark):
            if not self._takes(unit):
                raise CellError(f"must hold numbers in {self.unit or 'no unit'}")
            if self.is_undecided and amount.value(",") in (None, value):
                raise CellError("had only cells such as 1,234 in fit, and can read no others")
        # A minus could come after the digits, and a comma beside these currencies was never a mark.
        amount = amount._replace(affix=PLAIN, sign=-1 if "-" in amount.affix else amount.sign)
        is_settled = self.is_undecided or (self.mark == "." and unit in ("$", "£", "¥", "₹"))
        return Amount(amount.value(self.mark) or 0.0) if is_settled and value else amount

    def _takes(self, unit: str) -> bool:
        return unit == self.unit or ("" in (unit, self.unit) and _is_currency(unit or self.unit))


def _is_currency(unit: str) -> bool:
    if unit and unicodedata.category(unit[-1]) == "Sc":
        return len(unit) == 1 or (len(unit) <= 3 and unit[:-1].isalpha())
    names = {"KR", "RS", "RP", "ZŁ", "KČ", "円", "元", *list_currencies()}
    return unit.rstrip(".").upper() in names


class LenientNumbers(NumberFormat):
    """Version 0.2 took any cell that it could not read as a gap."""

    def read(self, column: Column) -> list[Array]:
        return _unless_mostly_strays(column, super().read(column))

    def read_cell(self, cell: Any) -> tuple[float, int]:
        if isinstance(cell, datetime.timedelta | datetime.time) and (time := amount_of(cell)):
            return float(time.number), 0
        text = _exact_label(cell).strip("$€£% ")
        if re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d*)?", text):
            text = text.replace(",", "")
        with contextlib.suppress(ValueError):
            return math.nan if "_" in text else float(text), 0
        return math.nan, 0


class LenientDates(DateFormat):
    """Version 0.2 read only dates of numbers with years of four digits, and took others as gaps."""

    def read(self, column: Column) -> list[Array]:
        return _unless_mostly_strays(column, super().read(column))

    def read_cell(self, cell: Any) -> float:
        text = str(cell).strip()
        if date := re.fullmatch(r"(\d{1,4})[-/.](\d{1,2})(?:[-/.](\d{1,4}))?([ T].*)?", text):
            year, month, day, time = date.groups("")
            if len(day) == 4:
                year, month, day = (day, year, month) if self.kind == "date" else (day, month, year)
            text = f"{year}-{month:0>2}-{day or 1:0>2}{time}"
        with contextlib.suppress(ValueError):
            return days_of(datetime.datetime.fromisoformat(text))
        return math.nan


class ExactCategories(CategoryFormat):
    """Version 0.2 took any other spelling as a new category."""

    def code_of(self, cell: Any) -> int:
        return self.spellings.get(_exact_label(cell), UNSEEN)


def _unless_mostly_strays(column: Column, blocks: list[Array]) -> list[Array]:
    unread = column.select(np.isnan(blocks[0][:, 0])).cells()
    strays = [cell for cell in unread if text_of(cell).lower() not in GAPS]
    if len(strays) > max(1, len(column.values) / 2):
        raise CellError(
            f"the column {column.name!r} must hold what it did in fit, got {strays[0]!r}"
        )
    return blocks


def _exact_label(cell: Any) -> str:
    return {"true": "1", "false": "0"}.get(text_of(cell).lower(), text_of(cell))
