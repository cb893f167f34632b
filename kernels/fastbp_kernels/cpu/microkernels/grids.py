"""The lookup in a multiresolution grid, and its scatter. `graph.indexing.Corners` defines them.

Corners and weights are worked out on vectors of rows, and go to the stack. Their features are then
moved one corner at a time, which is quicker than the CPUs' own gather instructions.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from ...graph.indexing import UNIT
from ..codegen.simd import I32, I64, Cursor, Int, Pointer, Raw, Variable, Vector, splat
from .lookups import Batch, integers, up_to
from .microkernel import KernelFrame, Microkernel, Operand

ROWS = 16
"""How many rows' corners are worked out together."""

LEVEL_FIELDS = 4
"""A level is a row of integers: its resolution, its first row in the table, its rows, whether it
is hashed, and then its multipliers."""

FLOAT64 = np.dtype(np.float64)
WORDS = ir.VectorType(I32, ROWS)


@dataclass(frozen=True)
class GridKernel(Microkernel):
    """The grid has `depth` levels. The points are column-major, and the table is contiguous."""

    features: int
    differentiated: tuple[bool, ...]
    """For each axis, whether the weights are differentiated along it."""
    masks: bool
    """Whether a hashed level's rows are a power of two, so that a mask gives the remainder."""

    @contextmanager
    def each_row(
        self,
        frame: KernelFrame,
        table: Operand,
        points: Operand,
        level: Operand,
        rows: Cursor,
        finiteness: Variable[Vector],
    ) -> Iterator[tuple[Int, list[tuple[Pointer, Vector]]]]:
        """Loop over the rows. Each comes with where its corners' features are, and their weights.

        A point out of range is taken as 0, and makes `finiteness` NaN.
        """
        builder, kind = frame.builder, frame.kind(self.features)
        fields = integers(level, LEVEL_FIELDS + len(self.differentiated))
        row_bytes = self.features * frame.itemsize
        start = table.start + fields[1] * row_bytes
        with rows.strides(ROWS, partial=True) as first:
            count = (rows.stop - first).at_most(ROWS)
            point = [
                _checked(_column(frame, points, first, count, axis), finiteness)
                for axis in range(len(self.differentiated))
            ]
            spilled = [
                (_spill(frame, places), _spill(frame, weights.raw))
                for places, weights in self._corners(frame, point, fields)
            ]
            with up_to(count).strides(1) as r:
                corners = []
                for places, weights in spilled:
                    place = Int(builder, builder.zext((places + r * 4).scalar(I32), I64))
                    weight = (weights + r * frame.itemsize).broadcast(kind)
                    corners.append((start + place * row_bytes, weight))
                yield first + r, corners

    def _corners(
        self, frame: KernelFrame, point: list[Vector], fields: list[Int]
    ) -> Iterator[tuple[Raw, Vector]]:
        """Each corner's places within the level, and its weights."""
        builder, (resolution, _, size, hashed, *multipliers) = frame.builder, fields
        ends_of_axes = [
            _ends(frame, x, resolution, _words(multiplier), differentiated)
            for x, multiplier, differentiated in zip(
                point, multipliers, self.differentiated, strict=True
            )
        ]
        for (first_term, weights), *others in itertools.product(*ends_of_axes):
            place = mixed = first_term
            for term, factor in others:
                place, mixed = builder.add(place, term), builder.xor(mixed, term)
                weights *= factor
            if self.masks:
                mixed = builder.and_(mixed, _words(size - 1))
            else:
                mixed = builder.urem(mixed, _words(size))
            yield builder.select(hashed.compare("!=", 0), mixed, place), weights


@dataclass(frozen=True)
class GridLookup(GridKernel):
    """Interpolates each level's features. The result has contiguous rows."""

    def roles(self) -> list[str]:
        return ["to", "table", "points", "levels"]

    def emit(self, frame: KernelFrame) -> Vector:
        result, table, points, levels = frame.operands(4)
        kind, finiteness = frame.kind(self.features), Variable(frame.zero(ROWS))
        with frame.depths().strides(1) as number:
            level, rows = levels._replace(start=levels.row(number)), frame.rows()
            with self.each_row(frame, table, points, level, rows, finiteness) as (i, corners):
                (cell, weight), *others = corners
                total = weight * cell.load(kind)
                for cell, weight in others:
                    total = weight.multiply_add(cell.load(kind), total)
                (result.row(i) + number * (self.features * frame.itemsize)).store(total)
        return finiteness.value


@dataclass(frozen=True)
class GridScatter(GridKernel):
    """Adds a whole batch's D, times the weights, to the corners.

    The step's column is the number of a thread. Levels are assigned to the threads round-robin, so
    no two threads write to one row, and a level stays in its owner's cache.
    """

    def roles(self) -> list[str]:
        return ["gradient", "points", "D", "levels", "batch", "threads"]

    def emit(self, frame: KernelFrame) -> None:
        gradient, points, D, levels, batch_operand, threads = frame.operands(6)
        builder, kind = frame.builder, frame.kind(self.features)
        batch, unused = Batch(*integers(batch_operand, 3)), Variable(frame.zero(ROWS))
        with frame.depths().strides(1) as number:
            owner = Int(builder, builder.urem(number.raw, threads.start.integer().raw))
            level, rows = levels._replace(start=levels.row(number)), up_to(batch.rows)
            with (
                builder.if_then(owner.compare("==", frame.columns().position)),
                self.each_row(frame, gradient, points, level, rows, unused) as (i, corners),
            ):
                delta = (D.row(i) + number * (self.features * frame.itemsize)).load(kind)
                for cell, weight in corners:
                    cell.store(weight.multiply_add(delta, cell.load(kind)))


def _column(frame: KernelFrame, points: Operand, first: Int, count: Int, axis: int) -> Vector:
    """One coordinate of `count` points, which are column-major. Spare lanes are zero."""
    start = points.row(first) + points.column_stride * axis
    return start.load(frame.kind(ROWS), up_to(count).mask(ROWS))


def _checked(x: Vector, finiteness: Variable[Vector]) -> Vector:
    above, below = x.compare(">=", -UNIT.slack), x.compare("<=", 1 + UNIT.slack)
    is_inside = x.like(x.builder.and_(above.raw, below.raw))
    finiteness.value = x.constant(math.nan).replace(is_inside, finiteness.value)
    return x.constant(0).replace(is_inside, x)


def _ends(
    frame: KernelFrame, x: Vector, resolution: Int, multiplier: Raw, differentiated: bool
) -> list[tuple[Raw, Vector]]:
    """For each end of the cell along one axis, a term of the index and a factor of the weight."""
    builder, doubles = frame.builder, frame.kind(ROWS, FLOAT64)
    cells = x.like(builder.sitofp(_words(resolution), doubles))
    position = x.like(builder.fpext(x.raw, doubles)) * cells
    cell = builder.fptosi(position.at_least(0).at_most(cells - 1).raw, WORDS)
    fraction = position - x.like(builder.sitofp(cell, doubles))
    high = x.like(builder.fptrunc((cells if differentiated else fraction).raw, x.raw.type))
    low, term = -high if differentiated else x.constant(1) - high, builder.mul(cell, multiplier)
    return [(term, low), (builder.add(term, multiplier), high)]


def _words(number: Int) -> Raw:
    return splat(number.builder, number.builder.trunc(number.raw, I32), ROWS)


def _spill(frame: KernelFrame, vector: Raw) -> Pointer:
    with frame.builder.goto_entry_block():
        slot = frame.builder.alloca(vector.type)
    frame.builder.store(vector, slot)
    return Pointer(frame.builder, slot)
