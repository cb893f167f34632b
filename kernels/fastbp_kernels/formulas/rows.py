"""Losses on a whole row, which read its inputs, targets, outputs and derivatives one by one."""

import functools
import numbers
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from . import Quantity
from .tracing import Expression, Symbol, Tracer, ancestors


class Reading(NamedTuple):
    """One number of a row, such as `row.da[0, 1]`."""

    table: str
    place: tuple[int, ...]


@dataclass(frozen=True)
class RowFormula:
    """A row's L, traced for a network's sizes."""

    expression: Expression
    readings: tuple[Reading, ...]
    """What each of the expression's inputs is."""

    def indices(self, table: str) -> list[tuple[int, ...]]:
        return [reading.place for reading in self.readings if reading.table == table]

    @property
    def reads_inputs(self) -> bool:
        """Whether it reads X, or a derivative by X."""
        return any(reading.table not in ("a", "y") for reading in self.readings)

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


class WidthNeeded(BaseException):
    """The loss needs the length of `row.y`. A user's `except Exception` must not catch this."""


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


@dataclass(frozen=True)
class RowArray:
    """An array such as `row.da`, or one that the indices in `_chosen` select from it. Its slices
    are lists, and a side of None is y's unknown width."""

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
            raise OutOfRange(f"row.{self.name} takes at most {len(self._sides)} indices")
        if isinstance(first, slice):
            return [self[i, *rest] for i in self._selected(first)]
        chosen = (*self._chosen, self._checked(first))
        if len(chosen) == len(self._sides):
            ordered = (chosen[0], *sorted(chosen[1:]))  # Second derivatives are symmetric.
            return self._xp.read(Reading(self.name, ordered))
        part = RowArray(self._xp, self.name, self._sides, chosen)
        return part[*rest] if rest else part

    def _selected(self, part: slice) -> range:
        """A slice whose ends both count from the front suits a y of any width."""
        step = 1 if part.step is None else part.step
        start = 0 if part.start is None and step > 0 else part.start
        has_both_ends = all(end is not None and end >= 0 for end in (start, part.stop))
        if self._sides[0] is None and has_both_ends:
            return range(start, part.stop, step)
        return range(len(self))[part]

    def _refuse_arithmetic(self, other: object) -> NoReturn:
        raise TypeError(
            f"row.{self.name} is read one number at a time: write a loop, such as "
            "sum((a - y) ** 2 for a, y in zip(row.a, row.y))"
        )

    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = _refuse_arithmetic
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse_arithmetic

    def _checked(self, i: object) -> int:
        if not isinstance(i, numbers.Integral):
            raise TypeError(
                f"an index of row.{self.name} must be a whole number, got a {type(i).__name__}: "
                "to choose by a value, write xp.where(condition, a, b)"
            )
        if self._sides[0] is None and int(i) >= 0:
            return int(i)
        if not -len(self) <= int(i) < len(self):
            raise OutOfRange(
                f"index {i} is out of range for row.{self.name}, whose shape is {self._sides}"
            )
        return int(i) % len(self)


class Row(NamedTuple):
    """What a loss may read. k counts outputs, i and j inputs."""

    x: RowArray
    y: RowArray
    a: RowArray
    da: RowArray
    """[k, i] is ∂a_k/∂x_i."""
    d2a: RowArray
    """[k, i, j] is ∂²a_k/∂x_i∂x_j."""
    laplacian: RowArray
    """[k] is the sum of d2a[k, i, i] over i."""


def trace_row(
    function: Callable[..., Quantity], n_in: int, n_out: int, y_width: int | None
) -> RowFormula:
    """With no `y_width`, a function that needs to know it raises `WidthNeeded`."""
    xp = _RowTracer()
    shapes = (n_in,), (y_width,), (n_out,), (n_out, n_in), (n_out, n_in, n_in), (n_out,)
    row = Row(*(RowArray(xp, name, shape) for name, shape in zip(Row._fields, shapes, strict=True)))
    if not isinstance(cost := function(xp, row), Symbol | numbers.Real):
        raise TypeError(f"a RowLoss must give one number, got a {type(cost).__name__}: add them up")
    needed = set(ancestors(xp.instructions, [xp.number(cost).index]))  # type: ignore[arg-type]
    read = {reading: x for reading, x in sorted(xp.readings.items()) if x.index in needed}
    if all(reading.table in ("x", "y") for reading in read):
        raise ValueError("a RowLoss must depend on row.a or its derivatives, or nothing can learn")
    return RowFormula(xp.expression(list(read.values()), [cost]), tuple(read))
