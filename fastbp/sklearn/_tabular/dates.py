"""Dates as people and spreadsheets write them. dateutil parses them, once their order is fixed."""

import contextlib
import datetime
import functools
import math
import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from babel.dates import get_month_names
from dateutil import parser

from fastbp_kernels.aliases import Array

from .cells import GAPS, CellError, Column, Kind, best_readings, text_of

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

LAST_YEAR = 2068
"""As in POSIX, a year of two digits is taken to lie in the hundred years that end with this one."""


@dataclass(frozen=True)
class DateFormat:
    """How one column writes its dates."""

    orders: tuple[str, ...] = tuple(ORDERS)
    """Those that `fit` could not tell apart. A cell is read if all that can read it agree."""
    gap_words: tuple[str, ...] = ()
    has_century: bool | None = None
    """Whether years have four digits. The century of the others is unknown, so the two are never
    mixed, except by older pickles, which have None and their own `last_year`."""
    last_year: int = LAST_YEAR
    needs_zone: bool = False
    """Whether all times had a zone, and not only UTC. A bare one may then be local or in UTC."""

    @classmethod
    def settle(cls, column: Column, kind: Kind | None, gap_words: tuple[str, ...]) -> Self:
        """The format that fits all the column's cells, within the `kind` if the user gave one."""
        cells = [] if column.values.dtype.kind == "M" else column.map(text_of)
        texts = {text: text for text in cells}
        orders = best_readings(column, texts, ORDERS, kind, moment_of)
        moments = {text: moment for text in texts if (moment := moment_of(text, orders[0]))}
        years = {text: moment.year for text, moment in moments.items()}
        offsets = {moment.utcoffset() for moment in moments.values()}
        needs_zone = column.zone not in (None, "UTC") or (any(offsets) and None not in offsets)
        short = [year for text, year in years.items() if str(year) not in text]
        if short and max(short) - min(short) > 50:
            raise ValueError(
                f"the column {column.name!r} can be read in two ways, as {max(short) % 100:02} may "
                f"come before or after {min(short) % 100:02}: write its years with four digits"
            )
        return cls(tuple(orders), gap_words, 2 * len(short) <= len(years), needs_zone=needs_zone)

    @property
    def kind(self) -> Kind:
        return ORDERS[self.orders[0]]

    def read(self, column: Column) -> list[Array]:
        """Four columns: the days since 1970, and the place in the year, the week and the day."""
        is_complete = self.has_century is not False and (column.zone or not self.needs_zone)
        if column.values.dtype.kind == "M" and is_complete:
            days = (column.values - np.datetime64(EPOCH)) / np.timedelta64(1, "D")
        else:
            days = np.array(column.map(self.read_cell))
        return [np.column_stack([days, days % 365.2425, np.floor(days) % 7, days % 1])]

    def read_cell(self, cell: Any) -> float:
        text = text_of(cell)
        if text.lower() in GAPS or text.lower() in self.gap_words:
            return math.nan
        moments = set(filter(None, (moment_of(text, each, self.last_year) for each in self.orders)))
        if not moments:
            order = {"mdy": "month-first ", "dmy": "day-first "}.get("".join(self.orders), "")
            raise CellError(f"must hold {order}dates, unless kinds= says otherwise")
        if len(moments) > 1:
            raise CellError(f"needs kinds= to choose between {min(moments)} and {max(moments)}")
        (moment,) = moments
        if self.has_century not in (None, str(moment.year) in text):
            raise CellError(f"must write every year with {4 if self.has_century else 2} digits")
        if self.needs_zone and moment.tzinfo is None:
            raise CellError("had zones in fit, so a time with none may be local or in UTC")
        return days_of(moment)


def days_of(moment: datetime.datetime) -> float:
    """Since 1970, in UTC."""
    return (moment.replace(tzinfo=None) - EPOCH - (moment.utcoffset() or 0 * DAY)) / DAY


def moment_of(text: str, order: str, last_year: int = LAST_YEAR) -> datetime.datetime | None:
    """None if the text is not a date in this order."""
    text = re.sub("[年月]", "-", " ".join(text.upper().split())).replace("日", " ").strip("- ")
    with contextlib.suppress(ValueError, OverflowError):
        moment = _parsed(_in_iso_order(text, order))
        if str(moment.year) in text:
            return moment
        return moment.replace(year=last_year - (last_year - moment.year) % 100)
    return None


@functools.lru_cache(maxsize=len(ORDERS))  # The orders often leave a cell the same text.
def _parsed(text: str) -> datetime.datetime:
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(text)
    # dateutil finds a date in almost any numbers, so the text must be short and show a month.
    has_month = any(map(_names().month, re.findall(r"[^\W\d]+", text)))
    if len(text) > 64 or not (has_month or re.search(r"\d{4}-\d\d-\d\d", text)):
        raise ValueError("no month")
    # dateutil would take GMT+2 as POSIX does, for two hours behind UTC.
    text = re.sub(r"(GMT|UTC)(?=[-+])", "", text)
    moment: datetime.datetime = parser.parse(text, _names(), default=NO_YEAR, tzinfos=_zone)
    if moment.year < 1000:
        raise ValueError("no year")
    return moment


def _in_iso_order(text: str, order: str) -> str:
    """With a date of numbers as year-month-day, and with 20 before a year of two digits.

    dateutil takes an order only as a preference, and would swap day and month to make one fit.
    """
    if month := NUMERIC_MONTH.fullmatch(text):
        return f"{month[1] or month[4]}-{month[2] or month[3]:0>2}-01"
    if month := NAMED_MONTH.fullmatch(text):
        return f"1 {month[1]} 20{month[2]}"
    if not (date := NUMERIC_DATE.search(text)):
        return text
    fields = dict(zip("ymd" if len(date[1]) == 4 else order, date.group(1, 3, 4), strict=True))
    if len(fields["y"]) not in (2, 4) or int(fields["m"]) > 12 or int(fields["d"]) > 31:
        raise ValueError("another order")
    year = ("20" + fields["y"])[-4:]
    return f"{text[: date.start()]}{year}-{fields['m']:0>2}-{fields['d']:0>2}{text[date.end() :]}"


def _zone(name: str | None, offset: int | None) -> int | None:
    """Seconds from UTC, or None for a time with no zone."""
    if name is None or offset is not None:
        return offset
    if name not in ZONES:
        raise ValueError("unknown time zone")
    return 3600 * ZONES[name]


@functools.cache
def _names() -> Any:
    """dateutil's words, with the months in several languages."""
    tables = [get_month_names("wide", locale=language) for language in LANGUAGES]
    tables += [get_month_names("abbreviated", locale=language) for language in LANGUAGES]

    class Names(parser.parserinfo):  # type: ignore[misc]
        JUMP = (*parser.parserinfo.JUMP, "de")
        MONTHS = tuple(
            (*english, *(table[month].rstrip(".") for table in tables))
            for month, english in enumerate(parser.parserinfo.MONTHS, 1)
        )

    return Names()
