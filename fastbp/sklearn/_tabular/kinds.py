"""Deciding what a column holds, and settling its format."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from fastbp_kernels.aliases import Array

from .amounts import MARKS, PLAIN, NumberFormat, amount_of
from .cells import GAPS, Column, Kind, text_of
from .dates import ORDERS, DateFormat, moment_of
from .labels import CategoryFormat, WordsFormat

FEW_VALUES = 20
"""So many distinct values always make a category, if they are not all numbers or dates."""

STRAYS = 0.05
"""The share of words, such as "unknown", that any column of numbers or dates may have."""

SAMPLE = 300
"""So many distinct cells decide what a column holds. Its format is then settled on all of them."""

CODE = re.compile(r"[^\W\d](?:[^\W\d]|[- ])*\d+")
"""Such as A-17 or shop 12, where the digits may be part of a name."""

MONTH_OR_NUMBER = re.compile(r"(0[1-9]|1[0-2])\.(19|20)\d\d")


@dataclass(frozen=True)
class Ignored:
    """A column that the networks do not get, and that `predict` does not read."""

    kind: Kind


Format: TypeAlias = NumberFormat | DateFormat | CategoryFormat | WordsFormat | Ignored


def settle(column: Column, weights: Array, distinct_rows: Array, kind: Kind | None) -> Format:
    """The column's format, of the `kind` if the user gave one.

    Only the `distinct_rows` are counted, so that oversampling does not change the answer.
    """
    distinct = column.select(distinct_rows)
    is_typed = column.values.dtype.kind in "biufMm"
    texts = [] if is_typed else distinct.map(lambda cell: text_of(cell).lower())
    counts = Counter(text for text in texts if text not in GAPS)
    words = tuple(sorted(t for t in counts if not any(map(str.isnumeric, t)) and not amount_of(t)))
    match kind or _kind_of(column, counts, words):
        case "category":
            return CategoryFormat.settle(column, weights)
        case "words":
            return WordsFormat.settle(distinct)
        case "identifier":
            return Ignored("identifier")
        case "date" | "day-first date":
            return DateFormat.settle(distinct, kind, words)
    settled = NumberFormat.settle(distinct, kind, words)
    return Ignored("identifier") if not kind and _numbers_the_rows(distinct, settled) else settled


def _kind_of(column: Column, counts: Counter[str], words: tuple[str, ...]) -> Kind:
    """From the counts of its texts. Which mark or order it has is left to the format."""
    if column.is_categorical:
        return "category"
    if not counts:
        return "date" if column.values.dtype.kind == "M" else "number"
    as_text = _kind_of_text(counts)
    has_few_values = len(counts) <= min(FEW_VALUES, len(column.values) / 2)
    has_many_words = sum(counts[word] for word in words) > STRAYS * counts.total()
    if has_many_words and (has_few_values or len(counts) <= 3 * len(words)):
        return as_text

    sample = sorted(counts.keys() - words)
    sample = sample[:: len(sample) // SAMPLE + 1]
    # Among many values, the cells that do not fit are mistakes, and the format will name them.
    enough = sum(counts[text] for text in sample) * (1 if has_few_values else 0.5)
    if all(map(MONTH_OR_NUMBER.fullmatch, sample)) and any(text[0] == "0" for text in sample):
        raise ValueError(
            f"the column {column.name!r} can be read in two ways, as {sample[0]!r} is a month with "
            f"kinds={{{column.name!r}: 'date'}} and a number with 'number'"
        )
    amounts = {text: each for text in sample if (each := amount_of(text))}
    affixes = {t: x.affix for t, x in amounts.items() if any(x.value(m) is not None for m in MARKS)}
    dates = [t for t in sample if affixes.get(t) != PLAIN and any(moment_of(t, o) for o in ORDERS)]
    if sum(counts[text] for text in dates) >= enough:
        return "date"
    if sum(counts[text] for text in affixes) < enough or len(set(affixes.values())) > FEW_VALUES:
        return as_text
    # Free text would lose the digits of USD 1200, whereas a category keeps those of shop 12.
    return as_text if all(map(CODE.fullmatch, affixes)) and as_text != "words" else "number"


def _kind_of_text(counts: Counter[str]) -> Kind:
    if len(counts) <= max(FEW_VALUES, counts.total() / 2):
        return "category"
    if sum(len(text.split()) > 1 for text in counts) > len(counts) / 2:
        return "words"
    return "identifier" if len(counts) > 0.9 * counts.total() else "category"


def _numbers_the_rows(column: Column, settled: NumberFormat) -> bool:
    """Distinct whole numbers may be years or sizes, so it takes a name to make an identifier."""
    name = str(column.name).strip()
    is_named = re.search(r"(^|[ _.])(id|index|rownames)$|^unnamed: 0$", name.lower())
    if not is_named and not (name.endswith(("Id", "ID")) and not name.isupper()):
        return False
    numbers = settled.read(column)[0]
    return len(np.unique(numbers)) == len(numbers) and bool((numbers == numbers.round()).all())
