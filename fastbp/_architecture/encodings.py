"""First layers that encode X: by fixed waves, by learned tables, or by several of these at once."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastbp_kernels.formulas import Namespace, Quantity
from fastbp_kernels.graph.indexing import Category, Corners, Grid, Interval
from fastbp_kernels.graph.layers import Layer
from fastbp_kernels.graph.nodes import Forward, Value
from fastbp_kernels.graph.slots import Role, normal, uniform

from .. import _arguments
from .blocks import MAX_WIDTH, Block, checked_width

MOST_LEVELS, MOST_FEATURES = 128, 256


@dataclass(frozen=True)
class SideBySide(Block):
    """What a list in `layers` stands for. Each of its blocks takes the next columns of X."""

    parts: tuple[Block, ...]
    places = ("first",)

    @property
    def _n_in(self) -> int:
        return sum(part._n_in for part in self.parts)

    def build(self, layer: Layer, A: Value) -> Value:
        results, column = [], 0
        pieces = layer.graph.split(A, [part._n_in for part in self.parts])
        for number, (part, piece) in enumerate(zip(self.parts, pieces, strict=True)):
            results.append(part.build(layer.part(number, column), piece))
            column += piece.width
        return layer.graph.join(results)


@dataclass(frozen=True)
class Fourier(Block):
    """A first layer of random waves, which lets a small network fit fine detail.

    It gives sin(2π X B) and then cos(2π X B), so twice `frequencies` columns. B is drawn from the
    network's seed, and does not learn.

    Parameters
    ----------
    n_in : int
        How many columns of X it takes.
    frequencies : int, default 64
        How many columns B has.
    scale : float, default 10
        The standard deviation of B's normal entries, in cycles for each unit of X.

    Examples
    --------
    >>> net = fastbp.Network([fastbp.Fourier(2, scale=5), 64, 1])
    """

    n_in: int
    frequencies: int = 64
    scale: float = 10
    places = ("first",)

    def __post_init__(self) -> None:
        vars(self).update(
            n_in=checked_width("Fourier's n_in", self.n_in),
            frequencies=checked_width("Fourier's frequencies", self.frequencies),
            scale=_arguments.positive("Fourier's scale", self.scale),
        )

    @property
    def _n_in(self) -> int:
        return self.n_in

    def build(self, layer: Layer, A: Value) -> Value:
        def waves(xp: Namespace, cycles: Quantity) -> tuple[Quantity, Quantity]:
            return xp.sin(2 * math.pi * cycles), xp.cos(2 * math.pi * cycles)

        shape, graph = (self.frequencies, self.n_in), layer.graph
        B = layer.slot("frequencies", shape, Role.FIXED, normal(self.scale))
        # In bfloat16, a phase of 30 cycles would be wrong by a tenth of a cycle.
        cycles = graph.value(Forward(B, exact=True, inputs=(A,)), self.frequencies)
        return graph.join(graph.apply(waves, cycles))


@dataclass(frozen=True)
class Embedding(Block):
    """A first layer that takes one column of X, and gives a learned row for each number in it.

    The rows start at about unit length. L2 and weight decay act on them.

    Parameters
    ----------
    categories : int
        The column must hold whole numbers from 0 to `categories` − 1. Those past 2²⁴ stay exact if
        X is of integers or of float64.
    width : int
        The length of each row.

    Examples
    --------
    >>> net = fastbp.Network([fastbp.Embedding(50, 4), 16, 1])
    >>> net.parameters["layers.0.table"].shape
    (50, 4)
    """

    categories: int
    width: int
    places = ("first",)

    def __post_init__(self) -> None:
        vars(self).update(
            categories=_arguments.whole("Embedding's categories", self.categories, least=1),
            width=checked_width("Embedding's width", self.width),
        )

    @property
    def _n_in(self) -> int:
        return 1

    def build(self, layer: Layer, A: Value) -> Value:
        shape, bound = (self.categories, self.width), math.sqrt(3 / self.width)
        table = layer.slot("table", shape, Role.PENALISED, uniform(bound))
        return layer.lookup(table, Category(layer.column, self.categories), self.width)


@dataclass(frozen=True)
class HashGrid(Block):
    """A first layer of learned features on grids of many sizes, after Müller et al. 2022.

    Each level interpolates linearly between the corners of the cell that a point is in. The levels'
    features lie side by side, coarsest first. They start within 1e-4 of zero, and have no L2.

    Parameters
    ----------
    n_in : {1, 2, 3}
        How many columns of X it takes.
    levels : int, default 16
        How many grids there are.
    features : int, default 2
        How many numbers each vertex has.
    table_size : int, default 65536
        The most rows that a level has. With more vertices than that, they share rows by a hash.
    coarsest, finest : int, default 16 and 1024
        The cells along each axis in the first level and in the last. They grow geometrically.
    bounds : (low, high), optional
        Where the grid lies, by default from 0 to 1. Each is a number, or has one for each column.
        A coordinate within float32's rounding of a bound is inside, so `MinMaxScaler` may prepare
        X. Derivatives are in X's own units.

    Notes
    -----
    A level of N cells along an axis has a row for each vertex, with the first axis running fastest,
    if (N + 1)^n_in ≤ `table_size`. Otherwise vertex (i, j, k) has the row (i XOR 2,654,435,761 j
    XOR 805,459,861 k) mod `table_size`, in 32-bit arithmetic. The table has the levels' rows in
    turn, coarsest first, and a column for each feature.

    Examples
    --------
    >>> net = fastbp.Network([fastbp.HashGrid(2, levels=8, bounds=(-10, 3)), 64, 1])
    """

    n_in: int
    levels: int = 16
    features: int = 2
    table_size: int = 2**16
    coarsest: int = 16
    finest: int = 1024
    bounds: tuple[Any, Any] | None = None
    places = ("first",)

    def __post_init__(self) -> None:
        limits = {"n_in": 3, "levels": MOST_LEVELS, "features": MOST_FEATURES, "table_size": 2**31}
        for name in ("n_in", "levels", "features", "table_size", "coarsest", "finest"):
            number = _arguments.whole(f"HashGrid's {name}", getattr(self, name), 1)
            if number > (most := limits.get(name, MAX_WIDTH)):
                raise ValueError(f"HashGrid's {name} must be at most {most:,}, got {number:,}")
            vars(self)[name] = number
        if self.finest < self.coarsest:
            raise ValueError(
                f"HashGrid's finest must be at least coarsest, {self.coarsest}, got {self.finest}"
            )
        if self.bounds is not None:
            vars(self)["bounds"] = _checked_bounds(self.bounds, self.n_in)

    @property
    def resolutions(self) -> tuple[int, ...]:
        """For each level, the cells along an axis: ⌊coarsest × growth ** level⌋."""
        last = max(1, self.levels - 1)

        def cells(level: int) -> int:
            # The power is checked in integers, so that a file means the same on every machine.
            exact = self.coarsest ** (last - level) * self.finest**level
            nearest = round(self.coarsest * (self.finest / self.coarsest) ** (level / last))
            return int(nearest if nearest**last <= exact else nearest - 1)

        return tuple(map(cells, range(self.levels)))

    @property
    def _n_in(self) -> int:
        return self.n_in

    def build(self, layer: Layer, A: Value) -> Value:
        grid = Grid(self.n_in, self.resolutions, self.table_size)
        table = layer.slot("table", (sum(grid.sizes), self.features), Role.FREE, uniform(1e-4))
        bounds = tuple(map(Interval, *self.bounds)) if self.bounds else ()
        corners = Corners(layer.column, grid, bounds=bounds)
        points = _in_unit_cube(layer, corners) if bounds else layer.X
        return layer.lookup(table, corners, self.levels * self.features, points)


def _checked_bounds(given: Any, n_in: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The lows and the highs, with one of each for each column."""
    try:
        low, high = (np.broadcast_to(np.asarray(end, np.float64), n_in) for end in given)
    except (TypeError, ValueError):
        raise ValueError(
            f"HashGrid's bounds must be (low, high), each a number or {n_in} of them, got {given!r}"
        ) from None
    if not (np.isfinite([low, high]).all() and (low < high).all()):
        raise ValueError(f"HashGrid's bounds must be finite, with low below high, got {given!r}")
    return tuple(low.tolist()), tuple(high.tolist())


def _in_unit_cube(layer: Layer, corners: Corners) -> Value:
    """X, with the grid's columns moved from their bounds to between 0 and 1."""
    graph, X, columns = layer.graph, layer.X, corners.columns
    widths = [columns.start, *[1] * len(columns), X.width - columns.stop]
    parts = list(graph.split(X, [width for width in widths if width]))
    for place, axis in enumerate(corners.bounds, start=1 if columns.start else 0):
        (parts[place],) = graph.apply(axis.to_unit, parts[place])
    return graph.join(parts)
