"""Numbers as people and spreadsheets write them. Babel knows the separators and the currencies."""

import datetime
import functools
import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from babel.numbers import NumberFormatError, list_currencies, parse_decimal

from fastbp_kernels.aliases import Array

from .cells import GAPS, CellError, Column, Kind, ambiguity, is_gap, is_word, text_of

KINDS: dict[str, Kind] = {".": "number", ",": "decimal-comma number"}
LOCALES = {".": ("en_US", "en_IN"), ",": ("de_DE",)}
"""By decimal mark. India groups digits in a way of its own."""

AMOUNT = re.compile(
    r"(?P<before>\D*?)"
    r"(?P<digits>(?:(?<![a-z])[.,])?\d(?:[\d.,' ]*\d)?\.?(?:e[-+]?\d+)?)"
    r"(?P<after>\D*[23]?)"
)
UNIT = re.compile(r"[%‰]|(?:°|[^\W\d_])[\w/.]{0,9}")
SPACED_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:[ ']\d{3})+(?:[.,]\d+)?")
ONE_SEPARATOR = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
"""Such as 1,234, whose separator may be a decimal mark or may set off the thousands."""

CLOCK = re.compile(r"(?:(-?\d+) days?,? \+?)?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?([ap]m)?")
DAYS, HOURS = "days", "h:mm"
"""The units of durations and of times of day."""

POINT_CURRENCIES = frozenset("$£¥₹")
"""Beside these, a lone comma sets off thousands."""

PLAIN_CHARACTERS = {
    **{wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)},  # Full-width ASCII.
    **str.maketrans("\u00a0\u202f\u2009\u3000−–’￥", "    --'¥"),
}


class Amount(NamedTuple):
    """A cell taken apart, before its decimal mark is known."""

    number: float | str
    """Its value if that needs no parsing, and otherwise its digits and separators."""
    unit: str = ""
    sign: int = 1

    def value(self, mark: str) -> float | None:
        """With this decimal mark, or None if the separators do not fit it."""
        if not isinstance(self.number, str):
            return self.number
        # Checking the separators is slow, so it is done once for each pattern of digits.
        pattern = re.sub(r"(?!^0)\d", "1", self.number)
        if (locale := _locale_for(pattern, mark)) is None:
            return None
        if mark == "." and "," not in pattern:
            return self.sign * float(self.number)
        return self.sign * float(parse_decimal(self.number, locale))

    @property
    def digits(self) -> str:
        return self.number if isinstance(self.number, str) else ""

    @property
    def has_one_separator(self) -> bool:
        return bool(ONE_SEPARATOR.fullmatch(self.digits))


@dataclass(frozen=True)
class NumberFormat:
    """How one column writes its numbers."""

    mark: str = "."
    """The decimal mark."""
    unit: str | None = ""
    """Such as "$", "%" or "kg". None lets any unit pass."""
    groups_integers: bool = False
    """Whether the column writes whole numbers with a thousands separator."""
    is_undecided: bool = False
    """Whether every cell was like 1,234. Either mark then gives the same model of such cells."""
    gap_words: tuple[str, ...] | None = ()

    @classmethod
    def settle(cls, column: Column, kind: Kind | None, gap_words: tuple[str, ...]) -> Self:
        """The format that fits all the column's cells, within the `kind` if the user gave one."""
        if column.values.dtype.kind in "biuf" and kind != KINDS[","]:
            return cls(groups_integers=kind is not None)
        cells = Counter(column.cells())
        found = {cell: amount for cell in cells if (amount := amount_of(cell))}
        amounts = list(found.values())
        units = Counter[str]()
        for cell, amount in found.items():
            units[amount.unit] += cells[cell]
        if any(map(is_currency, units)):  # Amounts of money may leave out their currency.
            del units[""]
        unit = max(sorted(units), key=units.__getitem__, default="")

        marks = [mark for mark in KINDS if kind == KINDS[mark]] or _best_marks(amounts, unit)
        if len(marks) > 1 and not all(amount.has_one_separator for amount in amounts):
            cell, amount = next(pair for pair in found.items() if pair[1].has_one_separator)
            raise ambiguity(column, cell, {KINDS[mark]: amount.value(mark) for mark in marks})
        written = [amount.digits for amount in amounts if amount.digits]
        if marks[0] == ".":
            groups_integers = kind is not None or any("," in digits for digits in written)
        elif written:
            has_points = any("." in digits for digits in written)
            groups_integers = has_points and not all("," in digits for digits in written)
        else:  # The user says that these floats were written with a decimal comma.
            groups_integers = not any(abs(x.value(".") or 0) >= 1000 for x in amounts)
        return cls(marks[0], unit, groups_integers, len(marks) > 1, gap_words)

    @property
    def kind(self) -> Kind:
        return KINDS[self.mark]

    @property
    def is_plain(self) -> bool:
        """Whether any int or float is read as itself."""
        return self.mark == "." and not self.is_undecided and self._takes("")

    def read(self, column: Column) -> Array:
        """One column of float64, with NaN for a gap."""
        if self.is_plain and column.values.dtype.kind in "biuf":
            return column.values.astype(np.float64)[:, None]
        return np.array(column.map(self._read_cell))[:, None]

    def _read_cell(self, cell: Any) -> float:
        amount = amount_of(cell)
        if amount is None and is_gap(text_of(cell).lower(), self.gap_words):
            return math.nan
        if amount is None or (value := amount.value(self.mark)) is None:
            mark = "point" if self.mark == "." else "comma"
            raise CellError(
                f"must hold numbers with a decimal {mark}, unless kinds= says otherwise"
            )
        if value != 0 and not self._takes(amount.unit):
            unit = f"in {self.unit!r}" if self.unit else "with no unit"
            raise CellError(f"must hold numbers {unit}, unless kinds= says otherwise")
        self._refuse_ambiguous(cell, amount, value)
        return value

    def _takes(self, unit: str) -> bool:
        if self.unit is None or unit == self.unit:
            return True
        return "" in (unit, self.unit) and is_currency(unit or self.unit)

    def _refuse_ambiguous(self, cell: Any, amount: Amount, value: float) -> None:
        if self.is_undecided:
            is_ambiguous = value != 0 and not amount.has_one_separator
        else:
            is_grouped = amount.has_one_separator and self.mark not in amount.digits
            is_dollars = self.mark == "." and amount.unit in POINT_CURRENCIES
            is_ambiguous = is_grouped and not (self.groups_integers or is_dollars)
        if is_ambiguous:
            raise CellError(
                "did not show in fit whether the separator in 1,234 or 1.234 is a decimal mark, so "
                "it needs kinds= with 'number' or 'decimal-comma number', or clearer cells"
            )
        # A batch with no decimal comma in it comes from `read_csv` as floats, with 1.200 as 1.2.
        may_be_misread = (
            isinstance(cell, float) and 1 <= abs(cell) < 1000 and round(cell, 3) == cell
        )
        if may_be_misread and self.mark == "," and self.groups_integers:
            raise CellError("writes 1234 as 1.234, so it must be read as text and not as floats")


def amount_of(cell: Any) -> Amount | None:
    """None for a gap, and for anything that is not a number."""
    if isinstance(cell, datetime.timedelta):
        return Amount(cell / datetime.timedelta(days=1), DAYS)
    if isinstance(cell, float):
        return None if math.isnan(cell) else Amount(cell)
    text = text_of(cell).translate(PLAIN_CHARACTERS).lower()
    if text in ("true", "false"):
        return Amount(float(text == "true"))
    if text.lstrip("+-") in ("inf", "infinity"):
        return Amount(-math.inf if text.startswith("-") else math.inf)
    if text in GAPS:
        return None
    if is_word(text):  # Accountants write zero as a dash beside the currency.
        unit = text.replace("-", "", 1).strip()
        return Amount(0.0, unit) if "-" in text and is_currency(unit) else None
    if clock := CLOCK.fullmatch(text):
        return _time(*clock.groups(""))
    parts = AMOUNT.fullmatch(text)
    amount = _signed(*parts.groups()) if parts else None
    if amount and not isinstance(cell, str | bytes):  # An int or a Decimal has no format.
        return Amount(amount.value(".") or 0.0, amount.unit)
    return amount


def is_currency(unit: str) -> bool:
    """Such as "$", "r$", "usd" or "kr"."""
    if unit and unicodedata.category(unit[-1]) == "Sc":
        return len(unit) == 1 or (len(unit) <= 3 and unit[:-1].isalpha())
    return bool(unit) and unit.rstrip(".") in _currency_names()


@functools.cache
def _currency_names() -> set[str]:
    return {code.lower() for code in list_currencies()} | {"kr", "rs", "rp", "zł", "kč", "円", "元"}


def _signed(before: str, digits: str, after: str) -> Amount | None:
    """From the digits and the text around them, which may have one sign and one unit."""
    signs = "".join(re.findall(r"[-+()]", before + after))
    prefix, suffix = before.strip("-+() "), after.strip("-() ")
    if signs not in ("", "+", "-", "()") or (prefix and suffix):
        return None
    unit = prefix or suffix
    # Letters that are joined on in front, or by a hyphen, make a code such as TOP12 or 12-A.
    is_joined = (prefix.isalpha() and " " not in before) or (suffix.isalpha() and after[0] == "-")
    is_code = is_joined and digits.isdecimal()
    if unit and (is_code or not (is_currency(unit) or UNIT.fullmatch(suffix))):
        return None
    if SPACED_THOUSANDS.fullmatch(digits):
        digits = re.sub("[ ']", "", digits)
    if re.search("[ ']", digits):
        return None
    return Amount(digits, unit, -1 if signs in ("-", "()") else 1)


def _time(days: str, hours: str, minutes: str, seconds: str, half: str) -> Amount:
    """A time of day in hours, or in days a duration such as "3 days 04:00:00"."""
    hour = float(hours) % 12 + 12 * (half == "pm") if half else float(hours)
    time = hour + int(minutes) / 60 + float(seconds or 0) / 3600
    return Amount(float(days) + time / 24, DAYS) if days else Amount(time, HOURS)


@functools.lru_cache(maxsize=1024)
def _locale_for(digits: str, mark: str) -> str | None:
    """The locale with this decimal mark in which the separators are rightly placed."""
    for locale in LOCALES[mark]:
        try:
            parse_decimal(digits, locale, strict=True)
        except (NumberFormatError, ArithmeticError):
            continue
        return locale
    return None


def _best_marks(amounts: list[Amount], unit: str) -> list[str]:
    """The decimal marks that read the most cells. There are two only if nothing tells which."""
    counts = {mark: sum(amount.value(mark) is not None for amount in amounts) for mark in KINDS}
    if counts["."] != counts[","]:
        return [max(counts, key=counts.__getitem__)]
    separated = [amount.digits for amount in amounts if amount.has_one_separator]
    if not separated or counts["."] < len(amounts):
        return ["."]
    has_commas = any("," in digits for digits in separated)
    if has_commas and unit in POINT_CURRENCIES:
        return ["."]
    # Three decimals in every cell, as in 1.234 and 2.500, is how programs write floats.
    if not has_commas and len(separated) == len(amounts) and unit in {"", *POINT_CURRENCIES}:
        return ["."]
    # Whoever writes 950 with no decimals would write 1,2 and not 1,200. So 1,200 is thousands.
    has_integers = any(amount.digits.isdecimal() and amount.value(".") for amount in amounts)
    if has_integers and any(digits.endswith("0") for digits in separated):
        return ["." if has_commas else ","]
    return [".", ","]
