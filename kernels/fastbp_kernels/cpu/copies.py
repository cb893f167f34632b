"""The microkernels that move data: from the user's arrays into tiles, and between layouts."""

from dataclasses import dataclass

from ..plan import DType
from .microkernel import Frame, Microkernel
from .simd import Int, Pointer, Variable, Vector, transposed

ROWS_AHEAD = 12
"""How far ahead of a shuffled copy its rows are prefetched."""


@dataclass(frozen=True)
class Gather(Microkernel):
    """Copies rows of any strides and of dtype `stored`. The total is NaN if one is not finite.

    Operands are the destination, the source and, if `indexed`, the source row for each row.
    With `by_vectors` both have contiguous rows, and the destination's are padded to whole vectors.
    """

    stored: DType
    indexed: bool
    by_vectors: bool

    def emit(self, frame: Frame) -> Vector:
        destination, source, *order = frame.operands(2 + self.indexed)

        def source_row(i: Int) -> Pointer:
            return source.row(order[0].row(i).integer() if order else i)

        lanes = frame.lanes if self.by_vectors else 1
        # x − x is all zero bits if x is finite, and OR keeps a NaN without the latency of a sum.
        probe = Variable(frame.zero(lanes))

        def copy(origin: Pointer, to: Pointer, mask: Vector | None) -> None:
            x = self._converted(frame, origin.load(frame.kind(lanes, self.stored), mask))
            to.store(x)
            probe.value = probe.value.bitwise_or(x - x)

        if self.by_vectors:
            rows = frame.rows()
            with rows.strides(1) as i:
                row, ahead = source_row(i), source_row((i + ROWS_AHEAD).at_most(rows.stop - 1))
                for j, _, mask in frame.columns().vectors(lanes):
                    if self.indexed:
                        (ahead + j * self.stored.itemsize).prefetch()
                    copy(
                        row + j * self.stored.itemsize,
                        destination.row(i) + j * frame.itemsize,
                        mask,
                    )
        else:
            with frame.columns().strides(1) as j, frame.rows().strides(1) as i:
                copy(source_row(i) + j * source.column_stride, destination.at(i, j), None)
        return probe.value

    def _converted(self, frame: Frame, x: Vector) -> Vector:
        builder = frame.builder
        if self.stored.kind == "f":
            convert = builder.fpext if self.stored.itemsize < frame.itemsize else builder.fptrunc
        else:
            convert = builder.sitofp if self.stored.kind == "i" else builder.uitofp
        return x.like(convert(x.raw, frame.kind(x.lanes)))


@dataclass(frozen=True)
class Pack(Microkernel):
    """Copies a source with contiguous rows, or with `transposing` contiguous columns.

    Operands are the destination and the source. The destination has contiguous rows, which may
    be cut into panels as `OuterProducts` reads them.
    """

    transposing: bool
    padded: bool
    """Whether to fill the destination's padding, where stale bits could be slow subnormals."""

    def emit(self, frame: Frame) -> None:
        destination, source = frame.operands(2)
        kind, columns = frame.kind(), frame.columns()
        for j, lanes, edge in columns.vectors(frame.lanes):
            within = j.remainder(frame.target.panel(self.dtype))
            strip = destination.start + (j - within) * destination.column_stride
            strip += within * frame.itemsize
            rows, stored = frame.rows(), None if self.padded else edge
            if not self.transposing:
                with rows.strides(1) as i:
                    x = (source.row(i) + j * frame.itemsize).load(kind, edge)
                    (strip + i * destination.row_stride).store(x, stored)
                continue
            picks = [(j + c).at_most(columns.stop - 1) if edge else j + c for c in range(lanes)]
            lines = [source.start + pick * source.column_stride for pick in picks]
            for i, _, short in rows.vectors(lanes):
                square = transposed([(x + i * frame.itemsize).load(kind, short) for x in lines])
                # Spare rows land on the last real one, which is stored after them.
                for r in reversed(range(lanes)):
                    row = (i + r).at_most(rows.stop - 1) if short else i + r
                    (strip + row * destination.row_stride).store(square[r], stored)
