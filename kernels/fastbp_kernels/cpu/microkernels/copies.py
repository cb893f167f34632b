"""The microkernels that move data: from the user's arrays into tiles, and between layouts."""

from dataclasses import dataclass
from enum import Enum, auto

from ...aliases import DType
from ..codegen import bfloat16
from ..codegen.simd import Int, Pointer, Variable, Vector, joined, transposed
from .microkernel import KernelFrame, Microkernel, Operand

CACHE_LINE = 64

ROWS_AHEAD = 12
"""How far ahead of a shuffled copy its rows are prefetched."""


class Way(Enum):
    """How a `Gather` moves its elements."""

    VECTORS = auto()
    """Between contiguous rows. The destination's are padded to whole vectors."""
    TRANSPOSING = auto()
    """From contiguous rows of at most half a vector, to as many padded, contiguous columns."""
    SCALARS = auto()
    """One by one, with any strides."""


@dataclass(frozen=True)
class Gather(Microkernel):
    """Copies rows of any strides and of dtype `stored`. The total is NaN if one is not finite.

    Operands are the destination, the source and, if `indexed`, the source row for each row.
    """

    stored: DType
    indexed: bool
    way: Way
    checks_finite: bool = True
    """Without the check, the total is always zero."""

    def roles(self) -> list[str]:
        return ["to", "from", *["order"] * self.indexed]

    def emit(self, frame: KernelFrame) -> Vector | None:
        copy = _GatherLoops(self, frame)
        if self.way is Way.VECTORS:
            copy.by_vectors()
        elif self.way is Way.TRANSPOSING:
            copy.transposing()
        else:
            copy.by_scalars()
        return copy.finiteness.value if self.checks_finite else None


class _GatherLoops:
    """A `Gather` that is being emitted, with a method for each way."""

    def __init__(self, kernel: Gather, frame: KernelFrame) -> None:
        self.frame, self.stored = frame, kernel.stored
        self.destination, self.source, *order = frame.operands(2 + kernel.indexed)
        self.order = order[0] if order else None
        self.finiteness = Variable(frame.zero(1 if kernel.way is Way.SCALARS else frame.lanes))

    def by_vectors(self) -> None:
        frame, builder, lanes = self.frame, self.frame.builder, self.frame.lanes
        rows, columns = frame.rows(), frame.columns()
        with rows.strides(1) as i:
            row, to = self._source_row(i), self.destination.row(i)
            ahead = self._source_row((i + ROWS_AHEAD).at_most(rows.stop - 1))

            def move(j: Int, mask: Vector | None = None) -> None:
                if self.order:
                    (ahead + j * self.stored.itemsize).prefetch()
                x = self._read(row + j * self.stored.itemsize, lanes, mask)
                self._write(to + j * frame.itemsize, x)

            # Whole vectors.
            with columns.strides(lanes) as j:
                move(j)

            # The end of the row, by a masked vector only if the row has no whole one.
            with (
                builder.if_then(j.compare("<", columns.stop)),
                builder.if_else(j.compare("==", 0)) as (short, long),
            ):
                with short:
                    move(j, columns.mask(lanes))
                with long:
                    # The last vector overlaps the one before. A masked load could wait for a cache
                    # line that it does not need.
                    (to + j * frame.itemsize).store(frame.zero())
                    move(columns.stop - lanes)

    def transposing(self) -> None:
        frame = self.frame
        half, quarter = frame.lanes // 2, frame.lanes // 4
        if quarter < 4:
            self._transpose(half)
            return
        # Even masked, a load that reaches past a short row may wait for a needless cache line.
        with frame.builder.if_else(frame.columns().stop.compare("<=", quarter)) as branches:
            for branch, width in zip(branches, (quarter, half), strict=True):
                with branch:
                    self._transpose(width)

    def _transpose(self, width: int) -> None:
        """For rows of at most `width` elements."""
        rows, lanes, mask = self.frame.rows(), self.frame.lanes, self.frame.columns().mask(width)
        with rows.strides(lanes, partial=True) as i:
            # Read a vector's worth of rows, as squares side by side. The last row may repeat.
            indices = [(i + r).at_most(rows.stop - 1) for r in range(lanes)]
            parts = [self._read(self._source_row(index), width, mask) for index in indices]
            squares = [joined(parts[r::width]) for r in range(width)]

            # Write them as columns.
            for c, column in enumerate(transposed(squares)):
                self._write(self.destination.row(i) + self.destination.column_stride * c, column)

    def by_scalars(self) -> None:
        with self.frame.columns().strides(1) as j, self.frame.rows().strides(1) as i:
            x = self._read(self._source_row(i) + j * self.source.column_stride, 1, None)
            self._write(self.destination.at(i, j), x)

    def _source_row(self, i: Int) -> Pointer:
        return self.source.row(self.order.row(i).integer() if self.order else i)

    def _read(self, origin: Pointer, lanes: int, mask: Vector | None) -> Vector:
        """Load elements, and convert them to the kernel's dtype."""
        frame, builder = self.frame, self.frame.builder
        x = origin.load(frame.kind(lanes, self.stored), mask)
        if self.stored.kind == "f":
            convert = builder.fpext if self.stored.itemsize < frame.itemsize else builder.fptrunc
        else:
            convert = builder.sitofp if self.stored.kind == "i" else builder.uitofp
        return x.like(convert(x.raw, frame.kind(lanes)))

    def _write(self, to: Pointer, x: Vector) -> None:
        to.store(x)
        # x − x is all zero bits if x is finite, and OR keeps a NaN without the latency of a sum.
        self.finiteness.value = self.finiteness.value.bitwise_or(x - x)


@dataclass(frozen=True)
class Prefetch(Microkernel):
    """Prefetches rows of `depth` bytes, so that they arrive while other steps compute.

    Operands are the matrix and, if `indexed`, the indices of the rows.
    """

    indexed: bool

    def roles(self) -> list[str]:
        return ["from", *["order"] * self.indexed]

    def emit(self, frame: KernelFrame) -> None:
        matrix, *order = frame.operands(1 + self.indexed)
        with frame.rows().strides(1) as i:
            row = matrix.row(order[0].row(i).integer() if order else i)
            with frame.depths().strides(CACHE_LINE, partial=True) as offset:
                (row + offset).prefetch()
            # A row that starts inside a cache line may reach into one more.
            (row + frame.depth + -1).prefetch()


@dataclass(frozen=True)
class Pack(Microkernel):
    """Copies a source with contiguous rows, or with `transposing` contiguous columns.

    Operands are the destination and the source. The destination has contiguous rows, which may
    be cut into panels as `OuterProducts` reads them.
    """

    transposing: bool
    padded: bool
    """Whether to write the destination's padding too. Stale bits there could be slow subnormals."""
    paired: bool = False
    """Whether each two rows become one of bfloat16 pairs. An odd last row is paired with zeros."""

    def roles(self) -> list[str]:
        return ["to", "from"]

    def emit(self, frame: KernelFrame) -> None:
        if self.transposing:
            self._by_squares(frame, *frame.operands(2))
        else:
            self._by_rows(frame, *frame.operands(2))

    def _by_rows(self, frame: KernelFrame, destination: Operand, source: Operand) -> None:
        rows, kind = frame.rows(), frame.kind()
        with rows.strides(1 + self.paired, partial=True) as i:
            for j, _, edge in frame.columns().vectors(frame.lanes):
                x = (source.row(i) + j * frame.itemsize).load(kind, edge)
                if self.paired:
                    second = Variable(frame.zero())
                    with frame.builder.if_then((i + 1).compare("<", rows.stop), likely=True):
                        second.value = (source.row(i + 1) + j * frame.itemsize).load(kind, edge)
                    x = bfloat16.interleaved(x, second.value, frame.target)
                _strip(frame, destination, j).row(i).store(x, None if self.padded else edge)

    def _by_squares(self, frame: KernelFrame, destination: Operand, source: Operand) -> None:
        columns, together = frame.columns(), 1 + self.paired
        for j, lanes, edge in columns.vectors(frame.lanes):
            # At the edge, the last column repeats.
            indices = [(j + c).at_most(columns.stop - 1) if edge else j + c for c in range(lanes)]
            lines = [source.start + index * source.column_stride for index in indices]
            rows, strip = frame.rows(), _strip(frame, destination, j)
            last = rows.stop - 1 - (rows.stop - 1).remainder(together)
            for i, height, short in rows.vectors(together * lanes):
                parts = [(x + i * frame.itemsize).load(frame.kind(height), short) for x in lines]
                if self.paired:
                    parts = [bfloat16.paired(part, frame.target) for part in parts]
                # Spare rows land on the last real one, which is stored after them.
                for r, x in reversed(list(enumerate(transposed(parts)))):
                    row = (i + together * r).at_most(last) if short else i + together * r
                    strip.row(row).store(x, None if self.padded else edge)


def _strip(frame: KernelFrame, panels: Operand, j: Int) -> Operand:
    """The vector of columns from j on, of a matrix that may be cut into panels."""
    within = j.remainder(frame.target.panel(frame.dtype))
    start = panels.start + (j - within) * panels.column_stride + within * frame.itemsize
    return panels._replace(start=start)


@dataclass(frozen=True)
class TransposeBack(Microkernel):
    """Copies at most `width` contiguous, padded columns to contiguous rows.

    It undoes a transposing `Gather`, with a fraction of the shuffles that `Pack` would take.
    """

    width: int
    """A half or a quarter of a vector."""

    def roles(self) -> list[str]:
        return ["to", "from"]

    def emit(self, frame: KernelFrame) -> None:
        destination, source = frame.operands(2)
        rows, columns, width = frame.rows(), frame.columns(), self.width
        indices = [(columns.position + c).at_most(columns.stop - 1) for c in range(width)]
        inside = columns.mask(width)
        for i, lanes, short in rows.vectors(frame.lanes):
            # The result is squares side by side, so vector r has rows r, r + width and so on.
            squares = transposed([source.at(i, index).load(frame.kind()) for index in indices])
            parts = [square.split(lanes // width) for square in squares]
            # Spare rows land on the last real one, which is stored after them.
            for r in reversed(range(lanes)):
                row = (i + r).at_most(rows.stop - 1) if short else i + r
                destination.row(row).store(parts[r % width][r // width], inside)


@dataclass(frozen=True)
class Round(Microkernel):
    """Copies contiguous rows to contiguous rows of bfloat16, padded with zeros to whole vectors."""

    def roles(self) -> list[str]:
        return ["to", "from"]

    def emit(self, frame: KernelFrame) -> None:
        destination, source = frame.operands(2)
        with frame.rows().strides(1) as i:
            for j, lanes, edge in frame.columns().vectors(2 * frame.lanes):
                x = (source.row(i) + j * frame.itemsize).load(frame.kind(lanes), edge)
                (destination.row(i) + j * 2).store(bfloat16.paired(x, frame.target))
