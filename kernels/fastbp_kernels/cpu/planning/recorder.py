"""Records a program, by choosing a microkernel for each piece of work."""

from collections.abc import Sequence

from ...aliases import DType
from ...formulas.tracing import ROW_REDUCTIONS, Expression, expression_of
from ..codegen.target import Target
from ..microkernels.copies import CACHE_LINE, Gather, Pack, Prefetch, Round, TransposeBack, Way
from ..microkernels.elementwise import Elementwise
from ..microkernels.products import CHAINS, InnerProducts, OuterProducts
from ..microkernels.zero_skipping import SparseProducts
from ..runtime import tables
from ..runtime.matrix import TILE_ROWS, Matrix, Size, round_up
from ..runtime.program import Program, Sharing
from . import fusion, prefetching
from .memory import Allocator
from .sections import WHOLE, Section, Sections


def _copy(xp: object, x: float) -> tuple[float]:
    return (x,)


def _nan_unless_finite(xp: object, x: float) -> tuple[float]:
    return (x - x,)


class Recorder:
    def __init__(self, target: Target, dtype: DType, sharing: Sharing) -> None:
        self.target, self.dtype, self.sharing = target, dtype, sharing
        self.lanes, self.panel = target.lanes(dtype), target.panel(dtype)
        self.itemsize = dtype.itemsize
        self.memory = Allocator(dtype, self.lanes, sharing)
        self.sections = Sections(sharing, self.panel)
        self.during, self._add = self.sections.during, self.sections.add
        self._streams: list[Matrix] = []
        self._indexed: list[tuple[Matrix, Matrix]] = []

    def program(self, flush_subnormals: bool = False) -> Program:
        calls, memory = self.sections.calls, self.memory
        if fused := fusion.with_sum_of_partitions(calls[Section.FINISH]):
            later, calls[Section.FINISH] = calls[Section.FINISH][2:], []
            with self.during(Section.FINISH):
                self.elementwise(*fused)
            calls[Section.FINISH] += later
        prefetching.attach_indexed(calls[Section.TILE], self._indexed, self.target)
        prefetching.attach_streams(calls[Section.TILE], self._streams, self.target, memory)
        regions, sizes = memory.regions, (memory.shared_bytes, memory.private_bytes)
        return Program(
            self.target, self.sharing, calls, regions, sizes, memory.constants, flush_subnormals
        )

    def is_row_major(self, matrix: Matrix) -> bool:
        return matrix.column_stride == self.itemsize

    def gather(
        self,
        to: Matrix,
        source: Matrix,
        stored: DType,
        order: Matrix | None,
        checks_finite: bool = True,
    ) -> None:
        """Copy rows of a user's array, whose dtype is `stored`. `order` may give their indices."""
        way, grains = Way.SCALARS, (1, self.panel)
        if not (order or self.is_row_major(to)) and source.row_stride == stored.itemsize:
            to, source = to.T, source.T
        if source.column_stride == stored.itemsize:
            if self.is_row_major(to):
                way = Way.VECTORS
            elif 2 < to.columns.fixed <= self.lanes // 2:
                way, grains = Way.TRANSPOSING, (self.lanes, WHOLE)
        kernel = Gather(self.dtype, stored, order is not None, way, checks_finite)
        operands = [to, source, order] if order else [to, source]
        self._add(kernel, operands, to.rows, to.columns, Size(), tables.NEVER, *grains)

    def prefetch(self, matrix: Matrix, itemsize: int, order: Matrix | None = None) -> None:
        """Prefetch the rows whose indices are in `order`, or else those of the next tile."""
        size = matrix.columns.fixed * itemsize
        if self.sharing.splits_steps or not self.sharing.packs or matrix.column_stride != itemsize:
            return
        if order is not None:
            self._indexed.append((matrix, order))
            if size <= 4 * CACHE_LINE:
                kernel = Prefetch(self.dtype, indexed=True)
                self._add(kernel, [matrix, order], TILE_ROWS, Size(1), Size(size))
        elif matrix.row_stride == size:
            following = matrix._replace(offset=matrix.offset + self.sharing.tile_rows * size)
            if size > CACHE_LINE // 2:
                self._streams.append(following)
            else:
                self._add(Prefetch(self.dtype, False), [following], Size(1), Size(1), Size(0, size))

    def copy(self, to: Matrix, source: Matrix, in_columns: bool = False) -> None:
        """Copy into a row-major matrix. With `in_columns`, partitions divide only its columns."""
        if to.columns == Size(1) and to.row_stride == source.row_stride == self.itemsize:
            to, source = to.T, source.T
        step = [to, source], to.rows, to.columns
        narrow = [n for n in (self.lanes // 4, self.lanes // 2) if n >= max(2, to.columns.fixed)]
        is_tile = to.rows == TILE_ROWS and source.padded and not self.is_row_major(source)
        if narrow and is_tile and not to.padded:
            transpose = TransposeBack(self.dtype, narrow[0])
            self._add(transpose, *step, row_grain=self.lanes, column_grain=WHOLE)
        else:
            pack = Pack(self.dtype, not self.is_row_major(source), to.padded, to.paired)
            self._add(pack, *step, row_grain=WHOLE if in_columns else self.lanes * (1 + to.paired))

    def round(self, to: Matrix, source: Matrix) -> None:
        """Copy to bfloat16, so that each two neighbours in a row share four bytes."""
        self._add(Round(self.dtype), [to, source], to.rows, to.columns)

    def outer_products(
        self, C: Matrix, A: Matrix, B: Matrix, addend: Matrix | None = None, add: int = tables.NEVER
    ) -> None:
        operands = [C, A, B, addend or C]
        step = operands, C.rows, self._whole_vectors(C, *operands[2:]), B.rows, add
        if A.sparse:
            self._add(SparseProducts(self.dtype), *step, column_grain=CHAINS * self.lanes)
        else:
            height = self.target.blocking.blocks[0][1]
            self._add(OuterProducts(self.dtype, paired=B.paired), *step, row_grain=height)

    def inner_products(
        self, C: Matrix, A: Matrix, B: Matrix, addend: Matrix | None = None, add: int = tables.NEVER
    ) -> None:
        self._add(InnerProducts(self.dtype), [C, A, B, addend or C], C.rows, C.columns, B.rows, add)

    def elementwise(
        self,
        expression: Expression,
        inputs: Sequence[Matrix],
        outputs: Sequence[Matrix],
        summed: bool = False,
    ) -> None:
        """All outputs must have one layout. Each input has it too, or is broadcast."""
        operands = [*inputs, *outputs]
        lead = next((m for m in operands[::-1] if m.row_stride and m.column_stride), operands[-1])
        if transposed := not self.is_row_major(lead):
            operands, lead = [matrix.T for matrix in operands], lead.T
        broadcast = tuple(matrix.column_stride == 0 for matrix in operands[: len(inputs)])
        reduces, rows, columns = expression.uses(ROW_REDUCTIONS), lead.rows, lead.columns
        varying = [m for m in operands if m.row_stride or m.column_stride]
        if not (reduces or summed):
            columns = self._whole_vectors(*reversed(varying))

        # Rows that follow one another without a gap are taken as one long row.
        contiguous = (columns.fixed * self.itemsize, self.itemsize)
        has_no_gaps = all((m.row_stride, m.column_stride) == contiguous for m in varying)
        if not (reduces or columns.per_row) and has_no_gaps:
            rows, columns = Size(1), Size(*(columns.fixed * part for part in rows))

        kernel = Elementwise(self.dtype, expression, broadcast, summed, transposed and reduces)
        # The side that is reduced cannot be divided among partitions.
        row_grain = WHOLE if reduces and transposed else 1
        column_grain = WHOLE if reduces and not transposed else self.panel
        self._add(kernel, operands, rows, columns, row_grain=row_grain, column_grain=column_grain)

    def fill(self, to: Matrix, row: Matrix) -> None:
        self.elementwise(expression_of(_copy, 1), [row], [to])

    def zero(self, to: Matrix) -> None:
        self.fill(to, self.memory.constant([0]).element(0))

    def check_finite(self, matrix: Matrix) -> None:
        """Make the program's total NaN unless the matrix is finite."""
        self.elementwise(expression_of(_nan_unless_finite, 1), [matrix], [], summed=True)

    def _whole_vectors(self, *matrices: Matrix) -> Size:
        """The first matrix's columns, rounded up if all are padded, since masks are slow."""
        columns = matrices[0].columns
        if columns.per_row or not all(matrix.padded for matrix in matrices):
            return columns
        return Size(round_up(columns.fixed, self.lanes))
