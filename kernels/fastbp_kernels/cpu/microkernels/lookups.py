"""The lookup of whole rows of a table, and its scatter, for sparse X and for categories.

No index from X is trusted. One that is out of range selects nothing, and makes the total NaN.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from ...aliases import DType
from ..codegen.simd import I32, I64, Cursor, Int, Pointer, Raw, Variable, Vector, scalar_type, splat
from .copies import CACHE_LINE
from .microkernel import KernelFrame, Microkernel, Operand

WIDTHS = 8, 4, 2, 1
"""How many vectors of a row are added up at once."""


class Batch(NamedTuple):
    """What a step outside the tiles must know of its batch. An operand holds these integers."""

    rows: Int
    number: Int
    """Counted from 0 within this run of the program."""
    is_last: Int


class Shares(NamedTuple):
    """How threads share a table. An operand holds these integers.

    The table's rows are grouped in blocks, which are assigned to the threads round-robin. Only a
    block's owner writes to it, in the order of the batch's rows. So no thread needs a copy, and the
    result never varies.
    """

    rows: Int
    width: Int
    shift: Int
    """A block has 2 to this power of rows."""
    threads: Int

    def owner_and_block(self, row: Int) -> tuple[Int, Int]:
        """The thread that owns the row, and which of that thread's blocks it is in."""
        builder = row.builder
        # Many CPUs divide 32 bits several times faster than 64.
        block = builder.trunc(builder.lshr(row.raw, self.shift.raw), I32)
        threads = builder.trunc(self.threads.raw, I32)
        thread, own_block = builder.urem(block, threads), builder.udiv(block, threads)
        return Int(builder, builder.zext(thread, I64)), Int(builder, builder.zext(own_block, I64))


def integers(operand: Operand, count: int) -> list[Int]:
    return [(operand.start + 8 * i).integer() for i in range(count)]


def up_to(stop: Int) -> Cursor:
    return Cursor(Int(stop.builder, I64(0)), stop)


@dataclass(frozen=True)
class Entries:
    """How a kernel finds the rows of a table that one row of X selects."""

    stored: DType
    """The dtype of X's values."""
    indexed: bool
    """Whether a last operand holds the indices of X's rows."""

    def roles(self) -> list[str]:
        raise NotImplementedError

    @contextmanager
    def of_row(
        self,
        frame: KernelFrame,
        operands: Sequence[Operand],
        i: Int,
        limit: Int,
        finiteness: Variable[Vector],
    ) -> Iterator[tuple[Int, Raw]]:
        """Loop over the table's rows that row i of X selects, each with its weight as a scalar.

        `finiteness`, of one lane, becomes NaN if a row is not below `limit` or a weight is not
        finite.
        """
        builder = frame.builder
        with self._unchecked(frame, operands, self._row_of_X(operands, i)) as (row, weight):
            alone = Vector(builder, splat(builder, weight, 1))
            finiteness.value = finiteness.value.bitwise_or(alone - alone)
            is_inside = builder.icmp_unsigned("<", row.raw, limit.raw)
            with builder.if_else(is_inside, likely=True) as (inside, outside):
                with inside:
                    yield row, weight
                with outside:
                    finiteness.value = alone.constant(math.nan)

    def lookahead(self, operands: Sequence[Operand], i: Int) -> Callable[[], Int] | None:
        """A function that gives row i's next index each time it is called, for prefetching.

        The indices are not checked. None if a row has so few that the CPU looks ahead by itself.
        """
        return None

    def _row_of_X(self, operands: Sequence[Operand], i: Int) -> Int:
        return operands[-1].row(i).integer() if self.indexed else i

    @contextmanager
    def _unchecked(
        self, frame: KernelFrame, operands: Sequence[Operand], i: Int
    ) -> Iterator[tuple[Int, Raw]]:
        raise NotImplementedError

    def _as_float(self, frame: KernelFrame, value: Raw, kind: Raw) -> Raw:
        builder = frame.builder
        if self.stored.kind != "f":
            return (builder.sitofp if self.stored.kind == "i" else builder.uitofp)(value, kind)
        is_narrower = self.stored.itemsize == 2 or kind == ir.DoubleType()
        return (builder.fpext if is_narrower else builder.fptrunc)(value, kind)


@dataclass(frozen=True)
class SparseEntries(Entries):
    """The nonzeros of a row of `SparseRows`."""

    index_bits: int

    def roles(self) -> list[str]:
        return ["starts", "stops", "columns", "values", *["order"] * self.indexed]

    @contextmanager
    def _unchecked(
        self, frame: KernelFrame, operands: Sequence[Operand], i: Int
    ) -> Iterator[tuple[Int, Raw]]:
        starts, stops, columns, values, *_ = operands
        with Cursor(starts.row(i).integer(), stops.row(i).integer()).strides(1) as k:
            value = (values.start + k * self.stored.itemsize).scalar(scalar_type(self.stored))
            yield self._column(columns, k), self._as_float(frame, value, scalar_type(frame.dtype))

    def lookahead(self, operands: Sequence[Operand], i: Int) -> Callable[[], Int]:
        (starts, stops, columns, *_), i = operands, self._row_of_X(operands, i)
        # If the row is empty and first, this reads nonzero 0, which exists if the loop runs at all.
        stop = stops.row(i).integer()
        place, last = Variable(starts.row(i).integer()), stop - stop.at_most(1)

        def following() -> Int:
            k = place.value
            place.value = k + 1
            return self._column(columns, k.at_most(last))

        return following

    def _column(self, columns: Operand, k: Int) -> Int:
        column = (columns.start + k * (self.index_bits // 8)).scalar(ir.IntType(self.index_bits))
        return Int(k.builder, k.builder.sext(column, I64))


@dataclass(frozen=True)
class CategoryEntries(Entries):
    """One column of X, read as it is stored, so that large numbers stay exact."""

    def roles(self) -> list[str]:
        return ["categories", *["order"] * self.indexed]

    @contextmanager
    def _unchecked(
        self, frame: KernelFrame, operands: Sequence[Operand], i: Int
    ) -> Iterator[tuple[Int, Raw]]:
        builder, double = frame.builder, ir.DoubleType()
        x = self._as_float(frame, operands[0].row(i).scalar(scalar_type(self.stored)), double)
        # Converting NaN or a huge number to an integer is undefined, so they become −1 first.
        is_small = builder.and_(
            builder.fcmp_ordered(">=", x, double(0)), builder.fcmp_ordered("<", x, double(2**32))
        )
        row = builder.fptosi(builder.select(is_small, x, double(-1)), I64)
        is_whole = builder.fcmp_ordered("==", builder.sitofp(row, double), x)
        yield Int(builder, builder.select(is_whole, row, I64(-1))), scalar_type(frame.dtype)(1)


@dataclass(frozen=True)
class RowLookup(Microkernel):
    """Each row of the result is the weighted sum of the selected rows, plus a bias if `add`.

    The table has `depth` contiguous rows.
    """

    entries: Entries

    def roles(self) -> list[str]:
        return ["to", "table", "addend", *self.entries.roles()]

    def emit(self, frame: KernelFrame) -> Vector:
        result, table, bias, *X = frame.operands(len(self.roles()))
        builder, rows, finiteness = frame.builder, frame.rows(), Variable(frame.zero(1))
        with rows.strides(1) as i:
            for j, lanes, mask in frame.columns().vectors(*(n * frame.lanes for n in WIDTHS)):
                kind, offset = frame.kind(lanes), j * frame.itemsize
                upcoming = self.entries.lookahead(X, (i + 1).at_most(rows.stop - 1))
                total = Variable(frame.zero(lanes))
                with self.entries.of_row(frame, X, i, frame.depth, finiteness) as (row, weight):
                    if upcoming:
                        ahead = table.row(upcoming()) + offset
                        for line in range(0, lanes * frame.itemsize, CACHE_LINE):
                            (ahead + line).prefetch()
                    selected = (table.row(row) + offset).load(kind, mask)
                    factor = selected.like(splat(builder, weight, lanes))
                    total.value = selected.multiply_add(factor, total.value)
                with builder.if_then(frame.add.compare("!=", 0)):
                    total.value += (bias.start + offset).load(kind, mask)
                (result.row(i) + offset).store(total.value, mask)
        return finiteness.value


@dataclass(frozen=True)
class RowScatter(Microkernel):
    """Adds each row of a whole batch's D, times its weights, to the rows that it selected.

    The step's column is the number of a thread, and it writes only to the rows that this thread
    owns.
    """

    entries: Entries

    def roles(self) -> list[str]:
        return ["gradient", "D", "batch", "shares", *self.entries.roles()]

    def emit(self, frame: KernelFrame) -> None:
        gradient, D, batch_operand, shares_operand, *X = frame.operands(len(self.roles()))
        batch, shares = Batch(*integers(batch_operand, 3)), Shares(*integers(shares_operand, 4))
        builder, thread, unused = frame.builder, frame.columns().position, Variable(frame.zero(1))
        with (
            up_to(batch.rows).strides(1) as i,
            self.entries.of_row(frame, X, i, shares.rows, unused) as (row, weight),
            builder.if_then(shares.owner_and_block(row)[0].compare("==", thread)),
        ):
            _add_row(frame, gradient.row(row), D.row(i), weight, shares.width)


@dataclass(frozen=True)
class TileScatter(Microkernel):
    """As `RowScatter`, for the `depth` rows of a tile and for every row of a contiguous table.

    Unless `add`, it first zeroes the table.
    """

    entries: Entries

    def roles(self) -> list[str]:
        return ["gradient", "D", "shares", *self.entries.roles()]

    def emit(self, frame: KernelFrame) -> None:
        gradient, D, shares_operand, *X = frame.operands(len(self.roles()))
        shares, unused = Shares(*integers(shares_operand, 4)), Variable(frame.zero(1))
        with frame.builder.if_then(frame.add.compare("==", 0)):
            # Every store is masked, or LLVM would call `memset`, which kernels cannot link to.
            size = shares.rows * shares.width
            with up_to(size).strides(frame.lanes, partial=True) as j:
                mask = Cursor(j, size).mask(frame.lanes)
                (gradient.start + j * frame.itemsize).store(frame.zero(), mask)
        with (
            frame.depths().strides(1) as i,
            self.entries.of_row(frame, X, i, shares.rows, unused) as (row, weight),
        ):
            _add_row(frame, gradient.row(row), D.row(i), weight, shares.width)


def _add_row(frame: KernelFrame, to: Pointer, source: Pointer, weight: Raw, width: Int) -> None:
    """Add `weight` times a row. It avoids masks, as a load that overlaps a masked store stalls."""
    columns = up_to(width)
    for lanes in sorted({4 * frame.lanes, frame.lanes, 4, 1}, reverse=True):
        with columns.strides(lanes) as j:
            kind, cell = frame.kind(lanes), to + j * frame.itemsize
            delta = (source + j * frame.itemsize).load(kind)
            factor = delta.like(splat(frame.builder, weight, lanes))
            cell.store(delta.multiply_add(factor, cell.load(kind)))
