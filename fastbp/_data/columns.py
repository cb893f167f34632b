"""The names of data frames' columns: remembering them, matching by them, and errors with them."""

import itertools
import numbers
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from fastbp_kernels.aliases import AnyArray

Name: TypeAlias = str | int | None
"""None is for a column that a list of first layers takes, and has no name for."""

Names: TypeAlias = tuple[Name, ...] | None
"""Of a frame's columns, or None for anything but a frame."""


class ElementError(ValueError):
    """A bad element of an array, whose column a caller may know by name."""

    argument, column = "", 0


class Columns(NamedTuple):
    """The names of X's columns and of y's."""

    X: Names = None
    y: Names = None

    @classmethod
    def of(cls, X: Any, y: Any = None) -> Self:
        return cls(names_of(X), names_of(y))

    def learned(self, X: Any, y: Any) -> Self:
        """With the names of these frames, where there were none."""
        _refuse_misplaced(self.X, names_of(X))
        return self._replace(X=_kept(self.X, names_of(X)), y=_kept(self.y, names_of(y)))

    def matched(self, X: Any, y: Any = None) -> tuple[Any, Any]:
        """With the columns of frames in the remembered order. X loses any that are not needed."""
        refuse_misplaced_in_rows("X", X, self.X)
        refuse_misplaced_in_rows("y", y, self.y)
        if (places := self._places_in(X)) is not None:
            X = _selected(X, places)
        given = names_of(y)
        # Targets by other names may be a new task, so only their order is put right.
        if self.y and given and given != self.y and _is_permutation(given, self.y):
            y = _selected(y, [given.index(name) for name in self.y])
        return X, y

    def matched_mask(self, mask: Any, y: Any) -> Any:
        """With its columns in the order that `matched` gives to those of the caller's `y`."""
        if mask is None or (given := names_of(y)) is None:
            return mask
        wanted = self.y if self.y and _is_permutation(given, self.y) else given
        own = names_of(mask) or ()
        own = own if _is_permutation(own, wanted) else given
        if own == wanted or np.shape(mask) != y.shape:
            return mask
        places = [own.index(name) for name in wanted]
        return _selected(mask if names_of(mask) else np.asarray(mask), places)

    def unmatched(self, dX: AnyArray, X: Any, axes: int = 1) -> AnyArray:
        """Derivatives by the matched frame, with their last `axes` like the caller's own `X`."""
        if dX is None or (places := self._places_in(X)) is None:
            return dX
        laid_out: AnyArray = np.zeros(dX.shape[:-axes] + X.shape[1:] * axes, dX.dtype)
        laid_out[..., *np.ix_(*[places] * axes)] = dX
        return laid_out

    def add_name(self, error: ElementError) -> None:
        names = self._asdict().get(error.argument.partition(",")[0])
        if names and error.column < len(names):
            error.args, error.argument = (f"{error} (the column {names[error.column]!r})",), ""

    def _places_in(self, X: Any) -> list[int] | None:
        """Where each remembered column lies in X, or None if X is to be taken as it is."""
        if self.X is None or (given := names_of(X)) is None or given == self.X:
            return None
        if None in self.X:
            _refuse_misplaced(self.X, given)
            return None
        if (_is_numbered(self.X) or _is_numbered(given)) and not _is_permutation(given, self.X):
            return None
        unused = Counter(given)
        for name in self.X:
            if (count := unused.pop(name, 0)) != 1:
                raise ValueError(
                    f"X must have one column {name!r}, as the frame that the network was fitted on "
                    f"did, got {count}: to go by position, pass X.to_numpy()"
                )
        place_of = {name: place for place, name in enumerate(given)}
        return [place_of[name] for name in self.X]


def is_frame(value: Any) -> bool:
    """It asks the class: pandas is slow to give `dtypes`, and gives columns as attributes."""
    kind = type(value)
    return hasattr(kind, "columns") and hasattr(kind, "dtypes") and hasattr(kind, "shape")


def names_of(value: Any) -> Names:
    if value is None or type(value) is np.ndarray or not is_frame(value):
        return None
    names = value.columns.tolist() if hasattr(value.columns, "tolist") else value.columns
    return tuple([name if type(name) is str else _plain(name) for name in names])


def _plain(name: object) -> Name:
    return int(name) if isinstance(name, numbers.Integral) else str(name)


def names_side_by_side(parts: Iterable[tuple[Names, int]]) -> Names:
    """From each part's names and its number of columns."""
    names: list[Name] = []
    for known, count in parts:
        names += known if known and not _is_numbered(known) else [None] * count
    # A name that comes twice does not say where its column lies.
    counts = Counter(names)
    names = [name if counts[name] == 1 else None for name in names]
    return None if set(names) == {None} else tuple(names)


def refuse_other_features(members: Iterable[Columns]) -> None:
    """Where X goes by position, a position must mean one thing to all of an ensemble."""
    known = [X for X in dict.fromkeys(each.X for each in members) if X and not _is_numbered(X)]
    if len(known) > 1:
        raise ValueError(
            f"one member knows the columns of X as {list(known[0])}, and another as "
            f"{list(known[1])}: only a frame can serve both, and not an array or an export"
        )


def refuse_reordered_targets(members: Iterable[Columns]) -> None:
    """A mean would add one member's output to another's for a different target."""
    known = filter(None, dict.fromkeys(each.y for each in members))
    for first, second in itertools.combinations(known, 2):
        if _is_permutation(first, second):
            raise ValueError(
                f"one member knows the columns of y as {list(first)}, and another as "
                f"{list(second)}, so they have no mean: use predict(each=True)"
            )


def refuse_misplaced_in_rows(argument: str, rows: Any, known: Names) -> None:
    """A list of rows goes by position, so Series or named tuples in it must not say otherwise."""
    if not (known and isinstance(rows, list | tuple)):
        return
    named = (row for row in rows if hasattr(row, "_fields") or hasattr(row, "iloc"))
    for names in {tuple(row.index if hasattr(row, "iloc") else row._fields) for row in named}:
        for place, name in enumerate(names):
            if name in known and known[place : place + 1] != (name,):
                raise ValueError(
                    f"{argument} has rows with {name!r} as column {place}, but it was column "
                    f"{known.index(name)} in fit: pass a frame to go by name, or plain lists to go "
                    "by position"
                )


def column_at(frame: Any, place: int) -> Any:
    return getattr(frame, "iloc", frame)[:, place]


def _selected(frame: Any, places: list[int]) -> Any:
    return getattr(frame, "iloc", frame)[:, places]


def _refuse_misplaced(known: Names, given: Names) -> None:
    """While only some names are known, a frame goes by position, and must agree with those."""
    if not known or None not in known or not given or _is_numbered(given):
        return
    for place, name in enumerate(known):
        if name is not None and name in given and given[place : place + 1] != (name,):
            raise ValueError(
                f"X must have {name!r} as column {place}, where the Scaled that was made from it "
                f"reads, got it as column {given.index(name)}: put X's columns in layers[0]'s order"
            )


def _kept(known: Names, given: Names) -> Names:
    """Real names stay for good. Default numbers, or some of the names, only until a frame comes."""
    if known and given and None in known and not _is_numbered(given):
        return given
    if known and given and _is_numbered(known) and not _is_permutation(given, known):
        return given
    return known or given


def _is_numbered(names: tuple[Name, ...]) -> bool:
    return names == tuple(range(len(names)))


def _is_permutation(names: tuple[Name, ...], others: tuple[Name, ...]) -> bool:
    return len(names) == len(others) == len(set(names)) and set(names) == set(others)
