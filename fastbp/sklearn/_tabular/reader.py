"""Reading a raw table as arrays, with the formats that `fit` settled for its columns."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, get_args

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.forks import cached_property

from ... import _arguments
from .amounts import NumberFormat
from .cells import Column, Kind, text_of
from .dates import DateFormat
from .frames import Frame, Name, place_of
from .kinds import Format, Ignored, settle
from .labels import CategoryFormat, WordsFormat


class Table(NamedTuple):
    """A table that has been read. Each array has a row for each of its rows."""

    numbers: Array
    """float64, with NaN for a gap. A date gives several columns."""
    categories: Array
    """Integer codes."""
    words: Array
    """Booleans, with a column for each word of each column of free text."""

    def select(self, rows: Any) -> "Table":
        return Table(*(part[rows] for part in self))


@dataclass(frozen=True)
class Reader:
    """What `fit` learned of X's columns."""

    names: tuple[Name, ...] | None
    formats: list[Format]
    """One for each column of X."""
    order: list[int]
    """The places of the columns that are not ignored, in the order that a `Table` has them."""

    @classmethod
    def fit(
        cls, frame: Frame, y: Array, weights: Array, kinds: Mapping[Name, Kind] | None
    ) -> tuple[Self, Table, list[str]]:
        """The reader, a table of the rows that weigh more than 0, and warnings for the user."""
        names = frame.names or range(frame.shape[1])
        given, rows = _kinds_by_place(kinds, frame), np.flatnonzero(weights)
        columns = [frame.column_at(place, name).select(rows) for place, name in enumerate(names)]
        distinct_rows = _distinct_rows(columns, y[rows])

        formats, blocks, unused, notes = list[Format](), {}, [], list[str]()
        for place, column in enumerate(columns):
            settled = settle(column, weights[rows], distinct_rows, given.get(place))
            if isinstance(settled, Ignored):
                if place not in given:
                    unused.append(f"{column.name!r} (an identifier)")
            elif reason := _why_useless(settled, np.hstack(block := settled.read(column))):
                settled = Ignored(settled.kind)
                unused.append(f"{column.name!r} ({reason})")
            else:
                blocks[place] = block
            notes += _notes(column.name, settled)
            formats.append(settled)
        if unused:
            notes.append(f"fit ignores these columns: {', '.join(unused)}")

        # Ordered by their contents, the columns give the same model however X has them.
        order = sorted(blocks, key=lambda place: _signature(blocks[place][0], weights[rows]))
        reader = cls(frame.names, formats, order)
        return reader, reader._table(map(blocks.__getitem__, order), len(rows)), notes

    def read(self, frame: Frame, estimator: str) -> Table:
        """Each row is read alone: nothing depends on the other rows, or on the columns' dtypes."""
        frame.unpack_single_row()
        places, names = self.order, [self.name_at(place) for place in self.order]
        if frame.has_names(self.names):
            places = [place_of(name, frame.names or (), "X") for name in names]
        elif frame.shape[1] != len(self.formats):
            raise ValueError(
                f"X has {frame.shape[1]} features, but {estimator} is expecting "
                f"{len(self.formats)} features as input"
            )
        if self._has_only_plain_numbers and (floats := frame.as_floats()) is not None:
            return self._table([[floats[:, places]]], len(floats))
        columns = map(frame.column_at, places, names)
        blocks = (each.read(column) for each, column in zip(self.used, columns, strict=True))
        return self._table(blocks, frame.shape[0])

    def name_at(self, place: int) -> Name:
        return self.names[place] if self.names else place

    @cached_property
    def used(self) -> list[NumberFormat | DateFormat | CategoryFormat | WordsFormat]:
        """The formats of the columns in `order`."""
        formats = (self.formats[place] for place in self.order)
        return [each for each in formats if not isinstance(each, Ignored)]

    @property
    def category_counts(self) -> list[int]:
        """For each column of a `Table`'s categories."""
        counts = []
        for each in self.used:
            if isinstance(each, CategoryFormat):
                counts.append(each.count)
            elif isinstance(each, NumberFormat) and len(each.affixes) > 1:
                counts.append(len(each.affixes))
        return counts

    @property
    def ignored(self) -> list[Name]:
        return [self.name_at(i) for i, each in enumerate(self.formats) if isinstance(each, Ignored)]

    @cached_property
    def _has_only_plain_numbers(self) -> bool:
        return all(isinstance(each, NumberFormat) and each.is_plain for each in self.used)

    @staticmethod
    def _table(blocks: Iterable[list[Array]], count: int) -> Table:
        """Each block goes to the part of the table that has its dtype."""
        parts = {np.dtype(kind): [np.empty((count, 0), kind)] for kind in (float, np.int32, bool)}
        for block in itertools.chain(*blocks):
            parts[block.dtype].append(block)
        return Table(*(np.concatenate(part, axis=1) for part in parts.values()))


def row_numbers(columns: Iterable[Array], count: int) -> Array:
    """Numbers from 0 that equal rows share, in the rows' sorted order. NaN equals NaN."""
    numbers = np.zeros(count, np.int64)
    for column in columns:
        values, ranks = np.unique(column, return_inverse=True)
        distinct, numbers = np.unique(numbers * len(values) + ranks, return_inverse=True)
        if len(distinct) == count:
            break
    return numbers


def _sortable(values: Array) -> Array:
    """Python objects, which may be of mixed types, become their text."""
    if values.dtype != object:
        return values
    return np.array([text_of(cell) for cell in values], object)


def _distinct_rows(columns: list[Column], y: Array) -> Array:
    """The first of each set of copies."""
    # If a lone column decides y, merging would make it look like an identifier.
    if len(columns) == 1:
        return np.arange(len(y))
    parts = [*y.reshape(len(y), -1).T, *(column.values for column in columns)]
    _, firsts = np.unique(row_numbers(map(_sortable, parts), len(y)), return_index=True)
    return np.sort(firsts)


def _kinds_by_place(kinds: Mapping[Name, Kind] | None, frame: Frame) -> dict[int, Kind]:
    if kinds is None:
        return {}
    if not isinstance(kinds, Mapping):
        raise TypeError(f"kinds must be a dict from columns to kinds, got a {type(kinds).__name__}")
    by_place = {}
    for name, kind in kinds.items():
        _arguments.one_of(f"kinds[{name!r}]", kind, get_args(Kind))
        names = frame.names or ()
        if isinstance(name, int | np.integer) and name not in names:
            names = tuple(range(frame.shape[1]))
        by_place[place_of(name, names, "for kinds, X")] = kind
    return by_place


def _notes(name: Name, settled: Format) -> Iterator[str]:
    if isinstance(settled, NumberFormat | DateFormat) and settled.gap_words:
        words = ", ".join(map(repr, settled.gap_words[:10]))
        yield f"fit takes {words} as missing in the column {name!r}"
    if isinstance(settled, NumberFormat) and len(settled.affixes) > 1:
        forms = ", ".join(map(repr, settled.affixes[:10]))
        yield f"fit takes the forms {forms} as a category beside the number in the column {name!r}"


def _why_useless(settled: Format, block: Array) -> str | None:
    is_gap = np.isnan(block)
    if is_gap.all():
        return "no word is common" if isinstance(settled, WordsFormat) else "empty"
    return "constant" if (block == block[0]).all() else None


def _signature(block: Array, weights: Array) -> tuple[object, ...]:
    """What tells columns apart, whatever the order of the rows and however copies are given."""
    values, ranks = np.unique(block[:, 0], return_inverse=True)
    return len(values), np.bincount(ranks, weights)[:100].tolist(), values[:100].tolist()
