"""Deciding what a column holds, and settling its format."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from fastbp_kernels.aliases import Array

from . import amounts, dates
from .amounts import NumberFormat
from .cells import GAPS, CellError, Column, Kind, is_word, text_of
from .dates import DateFormat
from .labels import CategoryFormat, WordsFormat, folded

FEW_VALUES = 20
"""So many distinct values always make a category, if they are not all numbers or dates."""

STRAYS = 0.05
"""The share of other text in a column that is plainly one of numbers or dates."""

SAMPLE = 300
"""So many distinct cells decide what a column holds. Its format is then settled on all of them."""


@dataclass(frozen=True)
class Ignored:
    """A column that the networks do not get, and that `predict` does not read."""

    kind: Kind


Format: TypeAlias = NumberFormat | DateFormat | CategoryFormat | WordsFormat | Ignored


def settle(column: Column, distinct_rows: Array, kind: Kind | None) -> Format:
    """The column's format, of the `kind` if the user gave one.

    Only the `distinct_rows` are counted, so that oversampling does not change the answer.
    """
    distinct = column.select(distinct_rows)
    if kind is None and column.is_categorical:
        kind = "category"
    if kind is None and (measured := _as_numbers_or_dates(distinct, len(column.values))):
        return Ignored("identifier") if _numbers_the_rows(distinct, measured) else measured
    match kind or _kind_of_text(distinct):
        case "category":
            return CategoryFormat.settle(distinct)
        case "words":
            return WordsFormat.settle(distinct)
        case "identifier":
            return Ignored("identifier")
        case "date" | "day-first date":
            return DateFormat.settle(distinct, kind, _words(_counts(distinct)))
        case _:
            return NumberFormat.settle(distinct, kind, _words(_counts(distinct)))


def _as_numbers_or_dates(column: Column, rows: int) -> NumberFormat | DateFormat | None:
    """None for other text. The table has so many `rows` with its copies."""
    if column.values.dtype.kind == "M":
        return DateFormat()
    counts = _counts(column)
    words = _words(counts)
    has_few_values = len(counts) <= min(FEW_VALUES, rows / 2)
    if sum(counts[word] for word in words) > STRAYS * counts.total() and (
        has_few_values or len(counts) <= 3 * len(words)
    ):
        return None

    texts = sorted(set(counts) - set(words))
    sample = Counter({text: counts[text] for text in texts[:: len(texts) // SAMPLE + 1]})
    settled: NumberFormat | DateFormat
    if _holds_numbers(sample):
        settled = NumberFormat.settle(column, None, words)
    elif _holds_dates(sample):
        settled = DateFormat.settle(column, None, words)
    else:
        return None
    return None if has_few_values and _are_labels(column, settled) else settled


def _are_labels(column: Column, settled: NumberFormat | DateFormat) -> bool:
    """For a column of a few values, such as 3G and 4G, or 1, 2 and 3+."""
    unit = settled.unit if isinstance(settled, NumberFormat) else None
    if unit and unit.isalpha() and unit != amounts.DAYS and not amounts.is_currency(unit):
        return True
    try:
        settled.read(column)
    except CellError:
        return True
    return False


def _counts(column: Column) -> Counter[str]:
    """Of the cells that are not gaps, as lower-case text. Typed numbers need no counting."""
    counts = Counter[str]()
    if column.values.dtype.kind not in "biuf":
        for cell, count in Counter(column.cells()).items():
            if (text := text_of(cell).lower()) not in GAPS:
                counts[text] += count
    return counts


def _words(counts: Counter[str]) -> tuple[str, ...]:
    """The texts with no number in them, such as "unknown"."""
    return tuple(sorted(t for t in counts if is_word(t) and not amounts.amount_of(t)))


def _holds_numbers(counts: Counter[str]) -> bool:
    """Whole numbers may be codes, so nearly all cells must be those. Of amounts, half will do."""
    units, has_amounts = Counter[str](), False
    for text, count in counts.items():
        amount = amounts.amount_of(text)
        if amount and any(amount.value(mark) is not None for mark in amounts.KINDS):
            is_amount = not amount.digits.isdecimal() or amounts.is_currency(amount.unit)
            units["" if is_amount else amount.unit] += count
            has_amounts |= is_amount
    # Whole numbers before all sorts of letters are codes or addresses, so only one unit counts.
    numbers = units.pop("", 0) + max(units.values(), default=0)
    return numbers >= counts.total() * (0.5 if has_amounts else 1 - STRAYS)


def _holds_dates(counts: Counter[str]) -> bool:
    dated = [text for text in counts if any(dates.moments_of(text, dates.ORDERS))]
    return sum(counts[text] for text in dated) >= counts.total() / 2


def _numbers_the_rows(column: Column, settled: NumberFormat | DateFormat) -> bool:
    """Distinct whole numbers may be years or sizes, so it takes a name to make an identifier."""
    name = str(column.name).strip()
    is_named = re.search(r"(^|[ _.])(id|index|rownames)$|^unnamed: 0$", name.lower())
    if not is_named and not (name.endswith(("Id", "ID")) and not name.isupper()):
        return False
    if isinstance(settled, DateFormat):
        return False
    numbers = settled.read(column)
    return len(np.unique(numbers)) == len(numbers) and bool((numbers == numbers.round()).all())


def _kind_of_text(column: Column) -> Kind:
    counts = _counts(column)
    labels = set(map(folded, counts))
    if len(labels) <= max(FEW_VALUES, counts.total() / 2):
        return "category"
    if sum(" " in label for label in labels) > len(labels) / 2:
        return "words"
    return "identifier" if len(labels) > 0.9 * counts.total() else "category"
