"""Categories and free text, which read the same in any spacing and under any dtype."""

import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, ClassVar, Self

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.forks import cached_property

from .cells import GAPS, CellError, Column, Kind, is_rounded, text_of

UNSEEN = -1
"""The code of a category that `fit` did not see. It indexes the last entry of a lookup table."""

MOST_WORDS, FEWEST_USES = 128, 5
"""A word or a spelling with fewer uses than the second is rare."""

PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
DURATION = re.compile(r"(?:(-?\d+) days?,? \+?)?(\d\d?)(:\d\d:\d\d(?:\.\d+)?)")
"""Python and pandas write one differently."""

LONG_FRACTION = re.compile(r"-?\d{1,7}\.\d{4,}(e-\d\d)?")
WORD = re.compile(r"\w\w+")
NEEDLESS_ENDING = re.compile(r"(\.|(?<=\d)\.0|[ tT]00:00:00)$")
"""A full stop, or what a whole number or a date gains when it is written from another dtype."""


@dataclass(frozen=True)
class CategoryFormat:
    """One column's categories, which are numbered from 0."""

    spellings: dict[str, int]
    """The code of each text that `fit` saw, with any spaces around it."""
    kind: ClassVar[Kind] = "category"

    @classmethod
    def settle(cls, column: Column, weights: Array) -> Self:
        cells = column.cells()
        texts = {cell: cell if isinstance(cell, str) else text_of(cell) for cell in set(cells)}
        labels = {cell: _label(text) for cell, text in texts.items()}
        # A large file can come with 007 as text in some rows and as the number 7 in others.
        written = {label for cell, label in labels.items() if isinstance(cell, str)}
        by_number = {_number(label): label for label in sorted(written)}
        for cell, label in labels.items():
            if not isinstance(cell, str) and (number := _number(label)) is not None:
                labels[cell] = label if label in written else by_number.get(number, label)
        uses = defaultdict[str, float](float)
        for cell, weight in zip(cells, np.maximum(weights, 1).tolist(), strict=True):
            uses[labels[cell]] += weight
        joined = _joined_by_case(uses)
        ordered = sorted(set(joined.values()), key=lambda label: (folded(label), label))
        codes = {label: code for code, label in enumerate(ordered)}
        return cls(dict(sorted((texts[cell], codes[joined[labels[cell]]]) for cell in texts)))

    @property
    def count(self) -> int:
        return max(self.spellings.values()) + 1

    def read(self, column: Column) -> list[Array]:
        """One column of codes."""
        return [np.array(column.map(self.code_of), np.int32)[:, None]]

    def code_of(self, cell: Any) -> int:
        text, is_text = text_of(cell), isinstance(cell, str | bytes)
        if is_text and text in self.spellings:
            return self.spellings[text]
        label, index = _label(text), self._index
        codes = index.get(("label", label)) or index.get(("folded", folded(label)))
        if (number := _number(label)) is not None and not (is_text and codes):
            # A batch in which all the codes look like numbers comes from `read_csv` as numbers.
            codes = index.get(("number", number), {UNSEEN})
            if len(codes) > 1 or (is_rounded(cell) and text not in self.spellings):
                raise CellError("has codes that look alike as numbers, so it must be read as text")
        if not codes and label.lower() in GAPS:
            # `read_csv` makes gaps of "NA" and "None", and other sources keep them as text.
            codes = next(filter(None, (index.get(("folded", gap)) for gap in sorted(GAPS))), None)
        return min(codes) if codes and len(codes) == 1 else UNSEEN

    @cached_property
    def _index(self) -> dict[tuple[str, object], set[int]]:
        """The codes that each label has: as it is, in any letter case, and as a number."""
        index = defaultdict[tuple[str, object], set[int]](set)
        for text, code in self.spellings.items():
            label = _label(text)
            for key in ("label", label), ("folded", folded(label)), ("number", _number(label)):
                index[key].add(code)
        return index


@dataclass(frozen=True)
class WordsFormat:
    """The commonest words of a column of free text."""

    vocabulary: tuple[str, ...]
    is_folded: bool = True
    """Whether the words went through `folded`. If not, they are only in lower case."""
    kind: ClassVar[Kind] = "words"

    @classmethod
    def settle(cls, column: Column) -> Self:
        uses = Counter(word for cell in column.cells() for word in cls(())._words_in(cell))
        words = sorted(word for word in uses if uses[word] >= FEWEST_USES)
        commonest = np.argsort([-uses[word] for word in words])[:MOST_WORDS]
        return cls(tuple(words[i] for i in sorted(commonest)))

    def read(self, column: Column) -> list[Array]:
        """For each word, a column that says which rows have it."""
        places = {word: place for place, word in enumerate(self.vocabulary)}
        flags = np.zeros((len(column.values), len(places)), bool)
        for row, cell in zip(flags, column.cells(), strict=True):
            row[[places[word] for word in self._words_in(cell) if word in places]] = True
        return [flags]

    def _words_in(self, cell: Any) -> set[str]:
        text = text_of(cell)
        if not self.is_folded:
            return set(WORD.findall(text.lower()))
        return set() if text.lower() in GAPS else set(WORD.findall(folded(text)))


def folded(text: str) -> str:
    """The same for every letter case, spacing and Unicode form of a text."""
    # Going through upper case joins letters that share a capital, such as i and ı.
    text = unicodedata.normalize("NFKC", text).upper().casefold()
    return " ".join(unicodedata.normalize("NFKC", text).split())


def _label(text: str) -> str:
    """What the spellings of one category have in common, but for letter case."""
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    if duration := DURATION.fullmatch(text):
        days, hours, rest = duration.groups("0")
        text = f"{days} days {hours:0>2}{rest}"
    elif LONG_FRACTION.fullmatch(text) and repr(float(single := np.float32(text))) == text:
        text = str(single)  # A float32 of 0.1 becomes 0.10000000149011612 as a Python float.
    label = NEEDLESS_ENDING.sub("", text)
    return {"true": "1", "false": "0"}.get(label.lower(), label)


def _joined_by_case(uses: dict[str, float]) -> dict[str, str]:
    """For each label, the one that it counts as. A rare one joins its only common match."""
    matches, joined = defaultdict[str, list[str]](list), dict[str, str]()
    for label in uses:
        matches[folded(label)].append(label)
    for labels in matches.values():
        fewest = min(FEWEST_USES, max(uses[label] for label in labels) / 2)
        common = [label for label in labels if uses[label] >= fewest]
        joined |= {label: common[0] if len(common) == 1 else label for label in labels}
    return joined


def _number(label: str) -> Decimal | None:
    return Decimal(label) if PLAIN_NUMBER.fullmatch(label) else None
