"""Categories and free text, which read the same in any letter case and under any dtype."""

import functools
import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, ClassVar, Self

import numpy as np

from fastbp_kernels.aliases import Array

from .cells import GAPS, CellError, Column, Kind, is_rounded, text_of

UNSEEN = -1
"""The code of a category that `fit` did not see. It indexes the last entry of a lookup table."""

MOST_WORDS, FEWEST_USES = 128, 5

PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?")
WORD = re.compile(r"\w\w+")
NEEDLESS_ENDING = re.compile(r"(\.|(?<=\d)\.0|[ t]00:00:00)$")
"""A full stop, or what a whole number or a date gains when it is written from another dtype."""


@dataclass(frozen=True)
class CategoryFormat:
    """One column's categories, which are numbered from 0."""

    spellings: dict[str, int]
    """The code of each text that `fit` saw."""
    kind: ClassVar[Kind] = "category"

    @classmethod
    def settle(cls, column: Column) -> Self:
        cells = set(column.cells())
        labels = {text_of(cell): _label(text_of(cell)) for cell in cells}
        # A large file can come with 007 as text in some rows and as the number 7 in others.
        written = sorted({labels[text_of(cell)] for cell in cells if isinstance(cell, str)})
        by_number = {_number(label): label for label in written}
        for text in set(labels) - {cell.strip() for cell in cells if isinstance(cell, str)}:
            if (number := _number(labels[text])) is not None:
                labels[text] = by_number.get(number, labels[text])
        codes = {label: code for code, label in enumerate(sorted(set(labels.values())))}
        return cls({text: codes[labels[text]] for text in sorted(labels)})

    @property
    def count(self) -> int:
        return max(self.spellings.values()) + 1

    def read(self, column: Column) -> Array:
        """One column of codes."""
        return np.array(column.map(self.code_of), np.int32)[:, None]

    def code_of(self, cell: Any) -> int:
        text, is_text = text_of(cell), isinstance(cell, str | bytes)
        if is_text and text in self.spellings:
            return self.spellings[text]
        label = _label(text)
        if (number := _number(label)) is None or (is_text and label in self._by_label):
            return self._by_label.get(label, UNSEEN)
        # A batch in which all the codes look like numbers comes from `read_csv` as numbers.
        codes = self._by_number.get(number, {UNSEEN})
        if len(codes) > 1 or (is_rounded(cell) and text not in self.spellings):
            raise CellError("has codes that look alike as numbers, so it must be read as text")
        return min(codes)

    @functools.cached_property
    def _by_label(self) -> dict[str, int]:
        codes: dict[str, int] = {}
        for text, code in sorted(self.spellings.items()):
            codes.setdefault(_label(text), code)
        # `read_csv` makes gaps of "NA" and "None", and other sources keep them as text.
        gaps = sorted(GAPS & set(codes))
        return dict.fromkeys(GAPS, codes[gaps[0]]) | codes if gaps else codes

    @functools.cached_property
    def _by_number(self) -> dict[Decimal, set[int]]:
        codes: dict[Decimal, set[int]] = {}
        for label, code in self._by_label.items():
            if (number := _number(label)) is not None:
                codes.setdefault(number, set()).add(code)
        return codes


@dataclass(frozen=True)
class WordsFormat:
    """The commonest words of a column of free text."""

    vocabulary: tuple[str, ...]
    is_folded: bool = True
    """Whether the words went through `folded`. If not, they are only in lower case."""
    kind: ClassVar[Kind] = "words"

    @classmethod
    def settle(cls, column: Column) -> Self:
        from sklearn.feature_extraction.text import CountVectorizer

        vectorizer = CountVectorizer(
            analyzer=cls(())._words_in, binary=True, min_df=FEWEST_USES, max_features=MOST_WORDS
        )
        try:
            vectorizer.fit(map(text_of, column.cells()))
        except ValueError:  # No word is common enough.
            return cls(())
        return cls(tuple(sorted(vectorizer.vocabulary_)))

    def read(self, column: Column) -> Array:
        """For each word, a column that says which rows have it."""
        places = {word: place for place, word in enumerate(self.vocabulary)}
        flags = np.zeros((len(column.values), len(places)), bool)
        for row, cell in zip(flags, column.cells(), strict=True):
            row[[places[word] for word in self._words_in(text_of(cell)) if word in places]] = True
        return flags

    def _words_in(self, text: str) -> list[str]:
        if not self.is_folded:
            return WORD.findall(text.lower())
        return [] if text.lower() in GAPS else WORD.findall(folded(text))


def folded(text: str) -> str:
    """The same for every letter case, spacing and Unicode form of a text."""
    # Going through upper case joins letters that share a capital, such as i and ı.
    text = unicodedata.normalize("NFKC", text).upper().casefold()
    return " ".join(unicodedata.normalize("NFKC", text).split())


def _label(text: str) -> str:
    """What all the spellings of one category have in common."""
    label = NEEDLESS_ENDING.sub("", folded(text))
    return {"true": "1", "false": "0"}.get(label, label)


def _number(label: str) -> Decimal | None:
    return Decimal(label) if PLAIN_NUMBER.fullmatch(label) else None
