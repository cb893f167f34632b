"""Which rows of a table a row of X selects, and what weight it gives to each.

The arithmetic here serves NumPy, CuPy, PyTorch, ONNX and the functions of one row. The CPU's
kernels do the same in code of their own.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from ..formulas import Namespace, Quantity

PRIMES = 1, 2_654_435_761, 805_459_861
"""The multipliers of the spatial hash in Müller et al. 2022."""

WeightedIndices: TypeAlias = tuple[Quantity, Quantity]
"""Indices of the table's rows, and their weights. Both have a row for each row of X, and a column
for each level of a grid, or else just one. A weight is NaN where X is out of range."""


class ArrayLibrary(NamedTuple):
    """What the arithmetic needs of an array library, beside its arrays' operators."""

    xp: Namespace
    """It has `floor`, `minimum` and `where`."""
    to_integers: Callable[[Quantity], Quantity]
    """Converts whole numbers to int64."""
    levels: Callable[["Grid"], "Levels"]
    """Gives a grid's constants as the library's arrays."""


@dataclass(frozen=True)
class Nonzeros:
    """Each nonzero of a sparse X selects the row with its column's index, so the lookup is X Wᵀ."""


@dataclass(frozen=True)
class Category:
    """One column of X holds the index of a row."""

    column: int
    count: int

    @property
    def columns(self) -> range:
        return range(self.column, self.column + 1)

    def requirement(self, column: int) -> str:
        return f"hold an Embedding's categories, whole numbers from 0 to {self.count - 1}"

    def accepts(self, xp: Namespace, x: Quantity) -> Quantity:
        return (x >= 0) & (x < self.count) & (x == xp.floor(x))

    def weighted_indices(
        self, library: ArrayLibrary, point: Sequence[Quantity]
    ) -> list[WeightedIndices]:
        """`point` is that column, in float64."""
        (xp, to_integers, _), (x,) = library, point
        is_accepted = self.accepts(xp, x)
        rows = to_integers(xp.where(is_accepted, x, 0))
        return [(rows, xp.where(is_accepted, x * 0 + 1, math.nan))]


class Levels(NamedTuple):
    """A grid's constants. Each array has an element for each level."""

    resolutions: Any
    """Cells along each axis, in float64."""
    firsts: Any
    """Where the level's rows start in the table."""
    hashed: Any
    """Whether it has more vertices than rows."""
    multipliers: tuple[Any, ...]
    """The factor of a vertex's coordinate on each axis: a stride, or a prime if it is hashed."""

    def map(self, function: Callable[[Any], Any]) -> "Levels":
        *others, multipliers = self
        return Levels._make([*map(function, others), tuple(map(function, multipliers))])


@dataclass(frozen=True)
class Grid:
    """The multiresolution grid of Müller et al. 2022, over the unit cube."""

    n_in: int
    resolutions: tuple[int, ...]
    table_size: int
    """The most rows that a level has."""

    @property
    def sizes(self) -> list[int]:
        """How many rows each level has."""
        return [min((cells + 1) ** self.n_in, self.table_size) for cells in self.resolutions]

    @property
    def levels(self) -> Levels:
        sides = np.array(self.resolutions, np.int64) + 1
        hashed = sides.astype(np.float64) ** self.n_in > self.table_size
        return Levels(
            resolutions=np.array(self.resolutions, np.float64),
            firsts=np.cumsum([0, *self.sizes[:-1]], dtype=np.int64),
            hashed=hashed,
            multipliers=tuple(np.where(hashed, PRIMES[k], sides**k) for k in range(self.n_in)),
        )


class Interval(NamedTuple):
    """A grid's bounds along one axis."""

    low: float
    high: float

    @property
    def slack(self) -> float:
        """A coordinate within float32's rounding of a bound is inside."""
        return min(2**-22 * max(abs(self.low), abs(self.high)), 2**-10 * (self.high - self.low))

    def contains(self, x: Quantity) -> Quantity:
        return (x >= self.low - self.slack) & (x <= self.high + self.slack)

    def to_unit(self, xp: Namespace, x: Quantity) -> tuple[Quantity]:
        """From 0 to 1 inside, and −1 outside."""
        extent = self.high - self.low
        unit, shift = (x - self.low) / extent, 2 * self.slack / extent
        # A point just beyond a bound is shifted in, since clamping would zero its derivative.
        unit = xp.where(unit < 0, unit + shift, xp.where(unit > 1, unit - shift, unit))
        unit = xp.where(unit < 0, 0, xp.where(unit > 1, 1, unit))
        return (xp.where(self.contains(x), unit, -1),)


UNIT = Interval(0, 1)
"""What a lookup takes along each axis. Its first and last cells reach out over the slack."""


@dataclass(frozen=True)
class Corners:
    """Some columns of X are a point, which selects its cell's corners at each level of a grid.

    The weights interpolate linearly along each axis. The levels' results lie side by side.
    """

    column: int
    grid: Grid
    by: frozenset[int] = frozenset()
    """The weights are differentiated once by each of these columns of X."""
    bounds: tuple[Interval, ...] = ()
    """If there are any, the lookup's input is X with those columns moved into the unit cube."""

    @property
    def columns(self) -> range:
        return range(self.column, self.column + self.grid.n_in)

    def requirement(self, column: int) -> str:
        low, high = self.bounds[column - self.column] if self.bounds else UNIT
        return f"hold a HashGrid's coordinates, from {low:.9g} to {high:.9g}"

    def extent(self, column: int) -> float:
        """The grid's length along a column of X."""
        low, high = self.bounds[column - self.column] if self.bounds else UNIT
        return high - low

    def differentiated(self, *columns: int) -> Self | None:
        """The derivative by these columns. None if it is zero, as it is twice by one column."""
        by = self.by.union(columns)
        is_zero = len(by) < len(self.by) + len(columns) or not by.issubset(self.columns)
        return None if is_zero else replace(self, by=by)

    def accepts(self, xp: Namespace, x: Quantity) -> Quantity:
        """For its columns of X itself."""
        if not self.bounds:
            return UNIT.contains(x)
        return xp.stack([axis.contains(x[:, i]) for i, axis in enumerate(self.bounds)], axis=1)

    def weighted_indices(
        self, library: ArrayLibrary, point: Sequence[Quantity]
    ) -> list[WeightedIndices]:
        """An entry for each corner. `point` is in float64, where x times a resolution is exact."""
        xp, levels, ends_of_axes = library.xp, library.levels(self.grid), []
        for column, x, multiplier in zip(self.columns, point, levels.multipliers, strict=True):
            is_accepted = UNIT.contains(x)
            position = xp.where(is_accepted, x, 0) * levels.resolutions
            cell = xp.minimum(xp.floor(xp.where(position < 0, 0, position)), levels.resolutions - 1)
            high = xp.where(is_accepted, position - cell, math.nan)
            term = library.to_integers(cell) * multiplier
            if column in self.by:
                low, high = high * 0 - levels.resolutions, high * 0 + levels.resolutions
            else:
                low = 1 - high
            ends_of_axes.append([(term, low), (term + multiplier, high)])

        corners = []
        for (first_term, weights), *others in itertools.product(*ends_of_axes):
            place = mixed = first_term
            for term, factor in others:
                place, mixed, weights = place + term, mixed ^ term, weights * factor
            rows = xp.where(levels.hashed, mixed % 2**32 % self.grid.table_size, place)
            corners.append((levels.firsts + rows, weights))
        return corners


Indexing: TypeAlias = Nonzeros | Category | Corners
