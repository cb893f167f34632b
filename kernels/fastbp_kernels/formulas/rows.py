"""Losses and blocks on a whole row, which read its inputs, outputs and so on one by one."""

import functools
import numbers
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeAlias

from . import Quantity
from .tracing import Expression, Symbol, Tracer, ancestors

DERIVATIVES = ("da", "d2a", "d3a", "d4a")
"""The names of a row's derivatives by X, from the first order to the highest."""

_LIMIT = f"derivatives go up to order {len(DERIVATIVES)}, which is row.{DERIVATIVES[-1]}"

Shapes: TypeAlias = Mapping[str, tuple[int | None, ...]]
"""Of the arrays of a row, by name. A side of None may have any length."""


class Reading(NamedTuple):
    """One number of a row, such as `row.da[0, 1]`."""

    table: str
    place: tuple[Any, ...]
    """Its indices, or for one of the constants its name."""


@dataclass(frozen=True)
class RowFormula:
    """A row's L, or a block's results, traced for a network's sizes."""

    expression: Expression
    readings: tuple[Reading, ...]
    """What each of the expression's inputs is."""

    def indices(self, table: str) -> list[tuple[int, ...]]:
        return [reading.place for reading in self.readings if reading.table == table]

    @property
    def reads_inputs(self) -> bool:
        """Whether it reads X, or a derivative by X."""
        return any(reading.table not in ("a", "y", "constants") for reading in self.readings)

    @property
    def targets_read(self) -> int:
        """How many columns y must have at least."""
        return max((j + 1 for (j,) in self.indices("y")), default=0)


@dataclass(frozen=True)
class RowwiseLoss:
    name: str
    formula: RowFormula | None
    """The traced loss, or None if it depends on how many columns y has."""
    for_width: Callable[[int], RowFormula] | None = field(default=None, repr=False)
    """If `formula` is None, this traces the loss for a given number of columns."""

    built_in = largest_target = None
    takes_labels = standardises = False

    def traced(self, y_width: int) -> RowFormula:
        if self.formula is None:
            assert self.for_width is not None
            return self.for_width(y_width)
        return self.formula


class OutOfRange(IndexError, ValueError):
    """An index beyond the end of a row's array. Like all bad input, it is also a `ValueError`."""


class Unreadable(AttributeError, ValueError):
    """A row has no array of that name."""


class WidthNeeded(BaseException):
    """The function needs an unknown length. A user's `except Exception` must not catch this."""


class _RowTracer(Tracer):
    """Every value is one number, so `sum` and `max` take a sequence of them."""

    def __init__(self) -> None:
        super().__init__(guarded=True)
        self.readings: dict[Reading, Symbol] = {}

    def read(self, reading: Reading) -> Symbol:
        if reading not in self.readings:
            (self.readings[reading],) = self.inputs(1)
        return self.readings[reading]

    def sum(self, values: Iterable[Quantity]) -> Quantity:
        return functools.reduce(self.add, values)

    def max(self, values: Iterable[Quantity]) -> Quantity:
        return functools.reduce(self.maximum, values)


class _NoArithmetic:
    """NumPy would work element by element, where Python's lists join, repeat or compare whole."""

    def _refuse(self, other: object) -> NoReturn:
        raise TypeError(
            "a row is read one number at a time: give every index, as in row.d2a[0, 0, 0], or "
            "write a loop, such as sum((a - y) ** 2 for a, y in zip(row.a, row.y)), or to join "
            "two slices write [*row.x[:2], *row.a[:2]]"
        )

    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __eq__ = __ne__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __iadd__ = __imul__ = _refuse


class _Slice(_NoArithmetic, list[Any]):
    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return _Slice(part) if isinstance(index, slice) else part


@dataclass(frozen=True, eq=False)
class RowArray(_NoArithmetic):
    """An array such as `row.da`, or one that the indices in `_chosen` select from it."""

    _xp: _RowTracer = field(repr=False)
    name: str
    _sides: tuple[int | None, ...]
    _chosen: tuple[int, ...] = ()

    def __len__(self) -> int:
        if (side := self._sides[len(self._chosen)]) is None:
            raise WidthNeeded
        return side

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) else (index,)
        if len(self._chosen) + len(rest) >= len(self._sides):
            note = f": {_LIMIT}" if self.name == DERIVATIVES[-1] else ""
            raise OutOfRange(f"row.{self.name} takes at most {len(self._sides)} indices{note}")
        if isinstance(first, slice):
            return _Slice(self[i, *rest] for i in self._selected(first))
        chosen = (*self._chosen, self._checked(first))
        if len(chosen) == len(self._sides):
            ordered = (chosen[0], *sorted(chosen[1:]))  # Derivatives commute.
            return self._xp.read(Reading(self.name, ordered))
        part = RowArray(self._xp, self.name, self._sides, chosen)
        return part[*rest] if rest else part

    def _selected(self, part: slice) -> range:
        """A slice whose ends both count from the front suits a y of any width."""
        step = 1 if part.step is None else part.step
        start = 0 if part.start is None and step > 0 else part.start
        has_both_ends = all(end is not None and end >= 0 for end in (start, part.stop))
        if self.name == "y" and self._sides[0] is None and has_both_ends:
            return range(start, part.stop, step)
        return range(len(self))[part]

    def _checked(self, i: object) -> int:
        if not isinstance(i, numbers.Integral):
            raise TypeError(
                f"an index of row.{self.name} must be a whole number, got a {type(i).__name__}: "
                "to choose by a value, write xp.where(condition, a, b)"
            )
        if self._sides[len(self._chosen)] is None and int(i) >= 0:
            return int(i)
        if not -len(self) <= int(i) < len(self):
            raise OutOfRange(
                f"index {i} is out of range for row.{self.name}, whose shape is {self._sides}"
            )
        return int(i) % len(self)


@dataclass(frozen=True)
class Constants:
    """`row.constants`. Whether a network has each name is checked when its graph is built."""

    _xp: _RowTracer = field(repr=False)

    def __getitem__(self, name: object) -> Symbol:
        if not isinstance(name, str):
            raise TypeError(f'row.constants is read by name, as in row.constants["nu"], got {name}')
        return self._xp.read(Reading("constants", (name,)))


class Row:
    """What a user's function may read: an array for each of the `shapes`, and the constants."""

    def __init__(self, xp: _RowTracer, shapes: Shapes) -> None:
        vars(self).update({name: RowArray(xp, name, shape) for name, shape in shapes.items()})
        self.constants = Constants(xp)

    def __getattr__(self, name: str) -> NoReturn:
        if re.fullmatch(r"d\d+a", name) and DERIVATIVES[-1] in vars(self):
            raise Unreadable(f"there is no row.{name}: {_LIMIT}")
        raise Unreadable(f"there is no row.{name} here, only row.{', row.'.join(vars(self))}")


def loss_shapes(n_in: int | None, n_out: int | None, y_width: int | None) -> Shapes:
    derivatives = {name: (n_out, *[n_in] * order) for order, name in enumerate(DERIVATIVES, 1)}
    return {"x": (n_in,), "y": (y_width,), "a": (n_out,), **derivatives, "laplacian": (n_out,)}


def within(formula: RowFormula, shapes: Shapes) -> RowFormula:
    """The formula, if a row of these shapes has all that it reads. Otherwise the row raises."""
    row = Row(_RowTracer(), shapes)
    for table, place in formula.readings:
        if table != "constants":
            getattr(row, table)[place]
    return formula


def trace_loss(function: Callable[..., Quantity], shapes: Shapes) -> RowFormula:
    """A function that needs a length that is unknown raises `WidthNeeded`."""
    xp = _RowTracer()
    if not _is_number(cost := function(xp, Row(xp, shapes))):
        raise TypeError(f"a RowLoss must give one number, got a {type(cost).__name__}: add them up")
    formula = _formula(xp, [cost])
    if all(reading.table in ("x", "y") for reading in formula.readings):
        raise ValueError(
            "a RowLoss must depend on row.a, its derivatives or row.constants, or nothing can learn"
        )
    return formula


def trace_block(function: Callable[..., Quantity], shapes: Shapes) -> RowFormula:
    xp = _RowTracer()
    given = function(xp, Row(xp, shapes))
    results = list(given) if isinstance(given, Iterable) else []
    if not (results and all(map(_is_number, results))):
        raise TypeError(
            "a Formula must give a flat list of one or more numbers, such as [row.x[0] * row.a[0]]"
        )
    return _formula(xp, results)


def _is_number(value: object) -> bool:
    return isinstance(value, Symbol | numbers.Real)


def _formula(xp: _RowTracer, results: Sequence[Quantity]) -> RowFormula:
    """With only those readings that the results depend on."""
    needed = set(ancestors(xp.instructions, [xp.number(result).index for result in results]))
    read = {reading: x for reading, x in sorted(xp.readings.items()) if x.index in needed}
    return RowFormula(xp.expression(list(read.values()), results), tuple(read))
