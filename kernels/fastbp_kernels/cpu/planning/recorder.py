"""Records a program: picks a microkernel for each piece of work, and how threads may cut it."""

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum

from ...aliases import DType
from ...formulas.tracing import ROW_REDUCTIONS, Expression, Tracer, expression_of
from ..codegen.target import Target
from ..microkernels.copies import CACHE_LINE, Gather, Pack, Prefetch, Round, TransposeBack, Way
from ..microkernels.elementwise import Elementwise
from ..microkernels.microkernel import Microkernel
from ..microkernels.products import CHAINS, InnerProducts, OuterProducts
from ..microkernels.zero_skipping import SparseProducts
from ..runtime import tables
from ..runtime.matrix import TILE_ROWS, Matrix, Size, round_up
from ..runtime.program import KernelCall, Program, Sharing
from . import prefetching
from .memory import Allocator

WHOLE = 1 << 30
"""A grain so large that no thread gets only part of that side."""

LENGTHY = ROW_REDUCTIONS | {"cos", "erf", "exp", "expm1", "log", "log1p", "sin", "tanh"}
"""Functions whose code is too long to repeat for each register of a block."""

MOST_FUSED = 16
"""Instructions, for the same reason."""


def _copy(xp: object, x: float) -> tuple[float]:
    return (x,)


def _nan_unless_finite(xp: object, x: float) -> tuple[float]:
    return (x - x,)


class Section(IntEnum):
    PREPARE = 0
    """Once per batch, split among the threads."""
    TILE = 1
    """Once per tile."""
    SETTLE = 2
    """Once per batch, on the sums that the tiles left in a partition's own memory, or in the shared
    one."""
    FINISH = 3
    """Once per batch, split among the threads."""


class Recorder:
    def __init__(self, target: Target, dtype: DType, sharing: Sharing) -> None:
        self.target, self.dtype, self.sharing = target, dtype, sharing
        self.lanes, self.panel, self.itemsize = (
            target.lanes(dtype),
            target.panel(dtype),
            dtype.itemsize,
        )
        self._section = Section.TILE
        self._calls: list[list[KernelCall]] = [[] for _ in Section]
        self._streams: list[Matrix] = []
        self._indexed: list[tuple[Matrix, Matrix]] = []
        self._last_for_each_thread: KernelCall | None = None
        self.memory = Allocator(dtype, self.lanes, sharing)

    @contextmanager
    def during(self, section: Section) -> Iterator[None]:
        outer, self._section = self._section, section
        yield
        self._section = outer

    def program(self, flush_subnormals: bool = False) -> Program:
        self._fuse_sum_of_partitions()
        memory, tile = self.memory, self._calls[Section.TILE]
        prefetching.attach_indexed(tile, self._indexed, self.target)
        prefetching.attach_streams(tile, self._streams, self.target, memory)
        return Program(
            self.target,
            self.sharing,
            self._calls,
            memory.regions,
            (memory.shared_bytes, memory.private_bytes),
            memory.constants,
            flush_subnormals,
        )

    def is_row_major(self, matrix: Matrix) -> bool:
        return matrix.column_stride == self.itemsize

    def _whole_vectors(self, *matrices: Matrix) -> Size:
        """The first one's columns, with the padding if all have it: masked vectors are slower."""
        columns = matrices[0].columns
        if columns.per_row or not all(matrix.padded for matrix in matrices):
            return columns
        return Size(round_up(columns.fixed, self.lanes))

    def gather(
        self,
        to: Matrix,
        source: Matrix,
        stored: DType,
        order: Matrix | None,
        checks_finite: bool = True,
    ) -> None:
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
        self._add(
            kernel, operands, to.rows, to.columns, row_grain=grains[0], column_grain=grains[1]
        )

    def prefetch(self, matrix: Matrix, itemsize: int, order: Matrix | None = None) -> None:
        """Have the rows that `order` picks, or else the next tile's, on their way to the cache."""
        size = matrix.columns.fixed * itemsize
        if self.sharing.splits_steps or not self.sharing.packs or matrix.column_stride != itemsize:
            return
        if order is not None:
            self._indexed.append((matrix, order))
            if size <= 4 * CACHE_LINE:
                self._add(
                    Prefetch(self.dtype, True), [matrix, order], TILE_ROWS, Size(1), Size(size)
                )
        elif matrix.row_stride == size:
            following = matrix._replace(offset=matrix.offset + self.sharing.tile_rows * size)
            if size > CACHE_LINE // 2:
                self._streams.append(following)
            else:
                self._add(Prefetch(self.dtype, False), [following], Size(1), Size(1), Size(0, size))

    def copy(self, to: Matrix, source: Matrix, in_columns: bool = False) -> None:
        if to.columns == Size(1) and to.row_stride == source.row_stride == self.itemsize:
            to, source = to.T, source.T
        narrow = [n for n in (self.lanes // 4, self.lanes // 2) if n >= max(2, to.columns.fixed)]
        is_tile = to.rows == TILE_ROWS and source.padded and not self.is_row_major(source)
        if narrow and is_tile and not to.padded:
            transpose = TransposeBack(self.dtype, narrow[0])
            self._add(
                transpose,
                [to, source],
                to.rows,
                to.columns,
                row_grain=self.lanes,
                column_grain=WHOLE,
            )
            return
        kernel = Pack(self.dtype, not self.is_row_major(source), to.padded, to.paired)
        grain = WHOLE if in_columns else self.lanes * (1 + to.paired)
        self._add(kernel, [to, source], to.rows, to.columns, row_grain=grain)

    def round(self, to: Matrix, source: Matrix) -> None:
        """As `copy`, into pairs of neighbours along a row."""
        self._add(Round(self.dtype), [to, source], to.rows, to.columns)

    def outer_products(
        self,
        C: Matrix,
        A: Matrix,
        B: Matrix,
        addend: Matrix | None = None,
        add: int = tables.NEVER,
    ) -> None:
        operands = [C, A, B, addend or C]
        columns = self._whole_vectors(C, *operands[2:])
        if A.sparse:
            self._add(
                SparseProducts(self.dtype),
                operands,
                C.rows,
                columns,
                B.rows,
                add,
                column_grain=CHAINS * self.lanes,
            )
            return
        height = self.target.blocking.blocks[0][1]
        kernel = OuterProducts(self.dtype, paired=B.paired)
        self._add(kernel, operands, C.rows, columns, B.rows, add, row_grain=height)

    def go_straight_on(self) -> None:
        """Where steps are split, the last needs from the one before only what the same partition
        wrote.

        That holds if the two are cut alike, and then no barrier comes between them.
        """
        *_, before, last = calls = self._calls[self._section]
        are_cut_alike = (before.rows, before.columns) == (last.rows, last.columns)
        if self.sharing.splits_steps and are_cut_alike and before.grains == last.grains:
            calls[-1] = last._replace(waits=False)

    def has_just_multiplied(self, matrix: Matrix) -> bool:
        plain = OuterProducts(self.dtype), OuterProducts(self.dtype, paired=True)
        return any(
            c.kernel in plain and c.operands[0] == matrix for c in self._calls[self._section][-1:]
        )

    def fuse(
        self, expression: Expression, inputs: Sequence[Matrix], outputs: Sequence[Matrix]
    ) -> bool:
        """Apply a short formula in the registers of the product before it, if that can be done."""
        is_short = len(expression.instructions) <= MOST_FUSED and not expression.uses(LENGTHY)
        is_in_place = len(outputs) == 1 and outputs[0] in inputs
        are_all_row_major = all(matrix.padded and self.is_row_major(matrix) for matrix in inputs)
        if not (
            is_short and is_in_place and are_all_row_major and self.has_just_multiplied(outputs[0])
        ):
            return False
        # An epilogue's first operand is the product.
        xp, order = Tracer(), list(dict.fromkeys([outputs[0], *inputs]))
        symbols = dict(zip(order, xp.inputs(len(order)), strict=True))
        results = expression(xp, *(symbols[matrix] for matrix in inputs))
        last = self._calls[self._section].pop()
        epilogue = xp.expression(list(symbols.values()), results)
        kernel = OuterProducts(self.dtype, epilogue, paired=last.operands[1].paired)
        operands = [*last.operands, *order[1:]]
        self._calls[self._section].append(last._replace(kernel=kernel, operands=operands))
        return True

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
        """Outputs lie the same way, and each input does too or is repeated along the lines."""
        operands = [*inputs, *outputs]
        lead = next((m for m in operands[::-1] if m.row_stride and m.column_stride), operands[-1])
        if transposed := not self.is_row_major(lead):
            operands, lead = [matrix.T for matrix in operands], lead.T
        broadcast = tuple(matrix.column_stride == 0 for matrix in operands[: len(inputs)])
        reduces, rows, columns = expression.uses(ROW_REDUCTIONS), lead.rows, lead.columns
        varying = [m for m in operands if m.row_stride or m.column_stride]
        if not (reduces or summed):
            columns = self._whole_vectors(*reversed(varying))
        # Lines that follow one another without a gap are one long line.
        line = (columns.fixed * self.itemsize, self.itemsize)
        has_no_gaps = all((m.row_stride, m.column_stride) == line for m in varying)
        if not (reduces or columns.per_row) and has_no_gaps:
            rows, columns = Size(1), Size(*(columns.fixed * part for part in rows))
        kernel = Elementwise(self.dtype, expression, broadcast, summed, transposed and reduces)
        self._add(
            kernel,
            operands,
            rows,
            columns,
            row_grain=WHOLE if reduces and transposed else 1,
            column_grain=WHOLE if reduces and not transposed else self.panel,
        )

    def _fuse_sum_of_partitions(self) -> None:
        """If only a last formula reads the sum of the partitions' gradients, let it add them
        itself.

        That saves a barrier, and the other partitions' sums arrive while the formula divides.
        """
        calls = self._calls[Section.FINISH]
        if len(calls) < 2 or not isinstance(calls[-2].kernel, OuterProducts):
            return
        (total, _, partitions, _), (kernel, operands, *_) = calls[-2].operands, calls[-1]
        if not isinstance(kernel, Elementwise) or total.region != tables.SHARED:
            return
        formula = kernel.expression
        inputs, outputs = operands[: formula.arity], operands[formula.arity :]
        if total not in inputs or formula.uses(ROW_REDUCTIONS):
            return
        rows = (partitions.row_span(i, i + 1) for i in range(partitions.rows.fixed))
        terms = [row._replace(row_stride=total.row_stride, padded=False) for row in rows]
        xp, order = Tracer(), [*terms, *(matrix for matrix in inputs if matrix != total)]
        symbols = xp.inputs(len(order))
        known = dict(zip(order, symbols, strict=True))
        known[total] = functools.reduce(operator.add, symbols[: len(terms)])
        fused = xp.expression(symbols, formula(xp, *(known[matrix] for matrix in inputs)))
        del calls[-2:]
        with self.during(Section.FINISH):
            self.elementwise(fused, order, outputs, kernel.summed)

    def fill(self, to: Matrix, row: Matrix) -> None:
        self.elementwise(expression_of(_copy, 1), [row], [to])

    def check_finite(self, matrix: Matrix) -> None:
        """Make the program's total NaN unless the matrix is finite."""
        self.elementwise(expression_of(_nan_unless_finite, 1), [matrix], [], summed=True)

    def look_up(
        self, kernel: Microkernel, to: Matrix, table: Matrix, b: Matrix | None, X: Sequence[Matrix]
    ) -> None:
        add = tables.NEVER if b is None else tables.ALWAYS
        self._add(kernel, [to, table, b or to, *X], to.rows, to.columns, table.rows, add, 1, WHOLE)

    def along_rows(
        self, kernel: Microkernel, operands: Sequence[Matrix], depth: Size, row_grain: int
    ) -> None:
        """A kernel that does all the work of each of the tile's rows."""
        self._add(kernel, operands, TILE_ROWS, Size(1), depth, row_grain=row_grain)

    def in_one_piece(self, kernel: Microkernel, operands: Sequence[Matrix], add: int) -> None:
        """A kernel whose depth is the tile's rows, and that is never split among partitions."""
        self._add(kernel, operands, Size(1), Size(1), TILE_ROWS, add)

    def for_each_thread(
        self,
        section: Section,
        kernel: Microkernel,
        operands: Sequence[Matrix],
        depth: Size = Size(),  # noqa: B008
    ) -> None:
        """A kernel that each thread calls with its own number as the one column.

        Threads share no memory in such steps, so one that follows another need not wait for it.
        """
        with self.during(section):
            self._add(kernel, operands, Size(1), Size(self.sharing.threads), depth, column_grain=1)
        *earlier, call = calls = self._calls[section]
        if earlier and earlier[-1] is self._last_for_each_thread:
            calls[-1] = call._replace(waits=section != Section.FINISH)
        self._last_for_each_thread = calls[-1]

    def _add(
        self,
        kernel: Microkernel,
        operands: Sequence[Matrix],
        rows: Size,
        columns: Size,
        depth: Size = Size(),  # noqa: B008
        add: int = tables.NEVER,
        row_grain: int = 1,
        column_grain: int | None = None,
    ) -> None:
        packs_together = self._section is Section.PREPARE and self.sharing.shares_packing
        everyone = self.sharing.splits_steps or self._section is Section.FINISH or packs_together
        split = everyone and self.sharing.partitions > 1
        grains = row_grain, column_grain or self.panel
        waits = self._section is not Section.TILE or self.sharing.shares_packing
        call = KernelCall(kernel, operands, rows, columns, depth, grains, add, split, waits)
        self._calls[self._section].append(call)
