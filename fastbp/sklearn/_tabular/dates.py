"""Dates as people and spreadsheets write them. dateutil parses them, once their order is fixed."""

import contextlib
import datetime
import functools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from babel.dates import get_month_names
from dateutil import parser

from fastbp_kernels.aliases import Array

from .cells import CellError, Column, Kind, ambiguity, is_gap, text_of

ORDERS: dict[str, Kind] = {"mdy": "date", "dmy": "day-first date", "ymd": "date"}
"""The orders of month, day and year in a date such as 01/02/03."""

NUMERIC_DATE = re.compile(r"(?<![\d:.+/-])(\d{1,4})([-/.]) ?(\d{1,2})\2 ?(\d{1,4})(?![\d:/-])")
NUMERIC_MONTH = re.compile(r"(\d{4})[-/.](\d{1,2})|(\d{1,2})[-/.](\d{4})")
NAMED_MONTH = re.compile(r"([^\W\d]+)\.?[-'](\d\d)")
"""Such as May-20, which is how spreadsheets write a month."""

LANGUAGES = "en", "de", "es", "fr", "it", "nl", "pt"
ZONES = {"UTC": 0, "GMT": 0, "CET": 1, "CEST": 2, "EST": -5, "EDT": -4, "CST": -6, "CDT": -5}
ZONES |= {"MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
"""In hours from UTC. dateutil would take those that it knows from the machine's own zone."""

EPOCH, DAY = datetime.datetime(1970, 1, 1), datetime.timedelta(days=1)
NO_YEAR = datetime.datetime(4, 1, 1)
"""dateutil fills in what a date lacks from this, so its year shows that the date had none."""

LAST_YEAR, LONGEST_DATE = 2068, 64


@dataclass(frozen=True)
class DateFormat:
    """How one column writes its dates."""

    orders: tuple[str, ...] = tuple(ORDERS)
    """Those that `fit` could not tell apart. A cell is read if all that can read it agree."""
    last_year: int = LAST_YEAR
    """A year of two digits lies in the hundred years that end with this one."""
    gap_words: tuple[str, ...] | None = ()

    @classmethod
    def settle(cls, column: Column, kind: Kind | None, gap_words: tuple[str, ...]) -> Self:
        """The format that fits all the column's cells, within the `kind` if the user gave one."""
        cells = [] if column.values.dtype.kind == "M" else column.cells()
        texts = list(dict.fromkeys(map(text_of, cells)))
        allowed = [order for order in ORDERS if kind in (None, ORDERS[order])]
        by_text = [moments_of(text, allowed) for text in texts]
        readings = {order: [each[i] for each in by_text] for i, order in enumerate(allowed)}
        fewest = min(moments.count(None) for moments in readings.values())
        readings = {order: each for order, each in readings.items() if each.count(None) == fewest}
        first, *others = list(readings)[:1] if kind else _likeliest_orders(readings)
        for other in others:
            for text, one, another in zip(texts, readings[first], readings[other], strict=True):
                if one and another and one != another and ORDERS[first] != ORDERS[other]:
                    raise ambiguity(column, text, {ORDERS[first]: one, ORDERS[other]: another})
        orders = first, *(other for other in others if readings[other] == readings[first])
        pairs = zip(texts, readings[first], strict=True)
        short_years = {
            each.year % 100 for text, each in pairs if each and str(each.year) not in text
        }
        return cls(orders, _last_year(short_years), gap_words)

    @property
    def kind(self) -> Kind:
        return ORDERS[self.orders[0]]

    def read(self, column: Column) -> Array:
        """Four columns: the days since 1970, and the place in the year, the week and the day."""
        if column.values.dtype.kind == "M":
            days = (column.values - np.datetime64(EPOCH)) / np.timedelta64(1, "D")
        else:
            days = np.array(column.map(self._read_cell))
        return np.column_stack([days, days % 365.2425, np.floor(days) % 7, days % 1])

    def _read_cell(self, cell: Any) -> float:
        text = text_of(cell)
        if is_gap(text.lower(), self.gap_words):
            return math.nan
        moments = set(filter(None, moments_of(text, self.orders, self.last_year)))
        if not moments:
            order = {"mdy": "month-first ", "dmy": "day-first "}.get("".join(self.orders), "")
            raise CellError(f"must hold {order}dates, unless kinds= says otherwise")
        if len(moments) > 1:
            raise CellError(
                "did not show in fit whether the day or the month comes first, so it needs kinds= "
                "with 'date' or 'day-first date', or dates such as 2020-01-31"
            )
        return (moments.pop() - EPOCH) / DAY


def moments_of(
    text: str, orders: Iterable[str], last_year: int = LAST_YEAR
) -> list[datetime.datetime | None]:
    """The text in each of the orders, in UTC, or None where it is not a date."""
    text = re.sub("[年月]", "-", " ".join(text.upper().split())).replace("日", " ").strip("- ")
    rewritten = [_in_iso_order(text, order, last_year) for order in orders]
    moments = {}
    for each in set(rewritten):
        with contextlib.suppress(ValueError, OverflowError):
            moment = _parsed(each, last_year)
            moments[each] = moment.replace(tzinfo=None) - (moment.utcoffset() or 0 * DAY)
    return [moments.get(each) for each in rewritten]


def _parsed(text: str, last_year: int) -> datetime.datetime:
    if not 0 < len(text) <= LONGEST_DATE:
        raise ValueError("not as long as a date")
    try:
        return datetime.datetime.fromisoformat(text)
    except ValueError:
        names = _Names.ending_in(last_year)
    # dateutil finds a date in almost any numbers, so the text must show a month.
    words = re.findall(r"[^\W\d]+", text)
    if not re.search(r"\d{4}-\d\d-\d\d", text) and not any(map(names.month, words)):
        raise ValueError("no month")
    # dateutil would take GMT+2 as POSIX does, for two hours behind UTC.
    text = re.sub(r"(GMT|UTC)(?=[-+])", "", text)
    moment: datetime.datetime = parser.parse(text, names, default=NO_YEAR, tzinfos=_zone)
    if moment.year < 1000:
        raise ValueError("no year")
    return moment


def _in_iso_order(text: str, order: str, last_year: int) -> str:
    """With a date of numbers as year-month-day, or empty if it does not fit the order.

    dateutil takes an order only as a preference, and would swap day and month to make one fit.
    """
    if month := NUMERIC_MONTH.fullmatch(text):
        return f"{month[1] or month[4]}-{month[2] or month[3]:0>2}-01"
    if month := NAMED_MONTH.fullmatch(text):
        return f"1 {month[1]} {_full_year(int(month[2]), last_year)}"
    if not (date := NUMERIC_DATE.search(text)):
        return text
    fields = dict(zip("ymd" if len(date[1]) == 4 else order, date.group(1, 3, 4), strict=True))
    if len(fields["y"]) not in (2, 4) or int(fields["m"]) > 12 or int(fields["d"]) > 31:
        return ""
    year = _full_year(int(fields["y"]), last_year) if len(fields["y"]) == 2 else fields["y"]
    return f"{text[: date.start()]}{year}-{fields['m']:0>2}-{fields['d']:0>2}{text[date.end() :]}"


def _likeliest_orders(readings: dict[str, list[datetime.datetime | None]]) -> list[str]:
    """Of orders that read as many cells, those that the dates themselves do not rule out."""
    moments = {order: list(filter(None, each)) for order, each in readings.items()}
    years = {order: len({moment.year for moment in each}) for order, each in moments.items()}
    # The first of each month for years is likelier than 1 to 12 January of each year.
    monthly = [
        order
        for order, each in moments.items()
        if years[order] > 1 and {m.day for m in each} == {1} and len({m.month for m in each}) > 2
    ]
    if monthly:
        return monthly
    # 25/03/20 is also a date with the year first, but days taken for years spread more widely.
    if "ymd" in years and years["ymd"] > min(years.values()):
        return [order for order in readings if order != "ymd"]
    return list(readings)


def _last_year(short_years: set[int]) -> int:
    """Put the turn of the century in the middle of the longest run of years that do not occur."""
    if not short_years:
        return LAST_YEAR
    years = sorted(short_years)
    steps = np.diff(years, append=years[0] + 100)
    latest = _full_year(years[steps.argmax()], last_year=2049)
    return latest + int(steps.max()) // 2


def _full_year(short_year: int, last_year: int) -> int:
    return last_year - (last_year - short_year) % 100


def _zone(name: str | None, offset: int | None) -> int | None:
    """Seconds from UTC, or None for a time with no zone."""
    if name is None or offset is not None:
        return offset
    if name not in ZONES:
        raise ValueError("unknown time zone")
    return 3600 * ZONES[name]


class _Names(parser.parserinfo):  # type: ignore[misc]
    """dateutil's words, with months in several languages and a century that stays as years pass."""

    def __init__(self, last_year: int) -> None:
        tables = [
            get_month_names(width, locale=language)
            for language in LANGUAGES
            for width in ("wide", "abbreviated")
        ]
        self.MONTHS = [
            (*english, *(table[month].rstrip(".") for table in tables))
            for month, english in enumerate(parser.parserinfo.MONTHS, 1)
        ]
        self.JUMP = [*parser.parserinfo.JUMP, "de"]
        self._last_year = last_year
        super().__init__()

    @classmethod
    @functools.cache
    def ending_in(cls, last_year: int) -> Self:
        return cls(last_year)

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        return year if century_specified or year > 99 else _full_year(year, self._last_year)
