"""The two microkernels that carry every matrix product: C = A B, plus an addend if `add`.

Operands are C, A, B and the addend, which may be C itself or a bias with no row stride.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, TypeAlias

from ...formulas.tracing import Expression
from ..codegen import bfloat16
from ..codegen.expressions import evaluator, lift_constants
from ..codegen.simd import Cursor, Int, Pointer, Variable, Vector, lane_sums
from ..codegen.target import Target
from .microkernel import KernelFrame, Microkernel, NamedFormula, Operand

CHAINS = 8
"""Independent sums that keep two FMA units busy."""

PREFETCHING_DEPTH = 128
"""With a greater depth, a block takes long enough to hide the prefetch of its C from memory."""


@dataclass(frozen=True)
class StreamingProducts(Microkernel):
    """A product that can prefetch the next tile's rows while it multiplies.

    With `streams`, those rows are its last operand. Each iteration of the inner loop prefetches one
    address, and advances by that operand's row stride.
    """

    streams: bool = field(default=False, kw_only=True)

    def iterations(self, target: Target, rows: int, columns: int, depth: int) -> int:
        """About how many iterations the loop has, for a product of that size."""
        raise NotImplementedError

    def roles(self) -> list[str]:
        return ["C", "A", "B", "addend", *self._further_roles(), *["prefetched"] * self.streams]

    def _further_roles(self) -> list[str]:
        return []

    def _operands(self, frame: KernelFrame, count: int) -> tuple[list[Operand], Callable[[], None]]:
        """The other operands, and a function that emits one iteration's prefetch."""
        operands = list(frame.operands(count + self.streams))
        if not self.streams:
            return operands, lambda: None
        stream = operands.pop()
        position = Variable(stream.start)

        def prefetch_next() -> None:
            position.value.prefetch()
            position.value += stream.row_stride

        return operands, prefetch_next


class _IndexedRows:
    """Prefetches the rows of a matrix whose indices are in `order`, one column at a time."""

    def __init__(self, matrix: Operand, order: Operand) -> None:
        self.matrix, self.order, self.column = matrix, order, Variable(matrix.start)

    def prefetch(self, k: Int) -> None:
        (self.column.value + self.order.row(k).integer() * self.matrix.row_stride).prefetch()

    def move_on(self) -> None:
        self.column.value += self.matrix.column_stride


Cell: TypeAlias = tuple[int, int]
"""One register of a block: its row, and which vector of that row it is."""


class RegisterBlock(NamedTuple):
    """The part of C that is in registers: `height` rows from i, and `vectors` vectors from j."""

    frame: KernelFrame
    i: Int
    j: Int
    height: int
    vectors: int
    mask: Vector | None
    """Which lanes are inside C, if not all are."""

    @property
    def cells(self) -> list[Cell]:
        return list(itertools.product(range(self.height), range(self.vectors)))

    def address(self, operand: Operand, cell: Cell) -> Pointer:
        """The address of that cell, in an operand that has the layout of C."""
        (row, vector), frame = cell, self.frame
        first = operand.row(self.i + row) + self.j * frame.itemsize
        return first + vector * frame.lanes * frame.itemsize

    def load(self, operand: Operand, cell: Cell) -> Vector:
        return self.address(operand, cell).load(self.frame.kind(), self.mask)


@dataclass(frozen=True)
class OuterProducts(StreamingProducts):
    """Sums broadcast elements of A times rows of B, in a block of registers.

    Rows of B and C are contiguous, and A may have any strides. B may be packed in panels, and then
    the column stride finds only the first column of each panel.

    The `epilogue` is a formula that is applied to each finished vector before it is stored. Any
    further inputs that it has are operands with the layout of C.
    """

    epilogue: Expression | None = None
    paired: bool = False
    """Whether A and B are pairs of bfloat16, so that each multiply-add takes two k."""
    fetches_indexed: bool = False
    """Whether it prefetches shuffled rows. Two more operands are then a matrix, and its indices.

    For each k, a block prefetches one place in row `indices[k]`. The next block's place is one
    column stride further on.
    """

    def formula(self) -> NamedFormula | None:
        if self.epilogue is None:
            return None
        return NamedFormula(self.epilogue, ["C", *self._further_roles()], ["C"])

    def without_constants(self) -> tuple[Self, list[float]]:
        if self.epilogue is None:
            return self, []
        epilogue, constants = lift_constants(self.epilogue)
        return replace(self, epilogue=epilogue), constants

    def _further_roles(self) -> list[str]:
        inputs = [f"x{i}" for i in range(1, self.epilogue.arity)] if self.epilogue else []
        return inputs + ["prefetched", "order"] * self.fetches_indexed

    def blocks(self, target: Target, rows: int, columns: int) -> int:
        """How many register blocks a C of that size takes."""
        count, vectors = 0, -(-columns // target.lanes(self.dtype))
        for width, height in target.blocking.blocks:
            strips, vectors = divmod(vectors, width)
            count += strips * (rows // height + (rows % height).bit_count())
        return count

    def iterations(self, target: Target, rows: int, columns: int, depth: int) -> int:
        blocks, vectors = target.blocking.blocks, columns // target.lanes(self.dtype)
        width, height = next((block for block in blocks if block[0] <= vectors), blocks[-1])
        return rows // height * max(1, vectors // width) * depth // (1 + self.paired)

    def emit(self, frame: KernelFrame) -> None:
        operands, prefetch_next = self._operands(frame, 4 + len(self._further_roles()))
        indexed = _IndexedRows(*operands[-2:]) if self.fetches_indexed else None
        operands = operands[:-2] if indexed else operands
        (widest, height), *narrower = frame.target.blocking.blocks
        (_, _, B, *_), columns = operands, frame.columns()

        def strip(
            j: Int, panel: Pointer, vectors: int, tallest: int, mask: Vector | None = None
        ) -> None:
            """Compute these columns for every row, in the tallest blocks that fit."""
            rows = frame.rows()
            for height in (tallest, *(h for h in (4, 2, 1) if h < tallest)):
                with rows.strides(height) as i:
                    block = RegisterBlock(frame, i, j, height, vectors, mask)
                    self._block(block, operands, panel, prefetch_next, indexed, height == tallest)

        # Whole panels, with the widest block.
        with columns.strides(widest * frame.lanes) as j:
            strip(j, B.start + j * B.column_stride, widest, height)

        # What is left is part of one panel: narrower blocks, and last a masked vector.
        last_panel = B.start + columns.position * (B.column_stride - frame.itemsize)
        for vectors, height in narrower[:-1]:
            with columns.strides(vectors * frame.lanes) as j:
                strip(j, last_panel + j * frame.itemsize, vectors, height)
        for j, _, mask in columns.vectors(frame.lanes):
            strip(j, last_panel + j * frame.itemsize, *narrower[-1], mask)

    def _block(
        self,
        block: RegisterBlock,
        operands: list[Operand],
        panel: Pointer,
        prefetch_next: Callable[[], None],
        indexed: _IndexedRows | None,
        prefetches: bool,
    ) -> None:
        """One block of C, from start to finish. `panel` is where its columns start in B."""
        (C, A, B, addend, *further), frame = operands, block.frame

        # Ask for the memory that the end of the block needs.
        if prefetches:
            with frame.builder.if_then(frame.depth.compare(">", PREFETCHING_DEPTH)):
                for operand, cell in itertools.product((C, *further[-1:]), block.cells):
                    block.address(operand, cell).prefetch()

        # Sum over the depth. A block too small to hide an FMA's latency takes several k at once,
        # each into sums of its own.
        ways, each = CHAINS // len(block.cells) if block.height == 1 else 1, 1 + self.paired
        depths = frame.depths()
        runs = [{cell: Variable(frame.zero()) for cell in block.cells} for _ in range(ways)]
        for stride in sorted({ways, 1}, reverse=True):
            with depths.strides(stride * each, partial=stride == 1) as first:
                prefetch_next()
                for way in range(stride):
                    k = first + way * each
                    self._accumulate(block, runs[way], A, k, panel + k * B.row_stride)
                    if indexed:
                        indexed.prefetch(k)
                        if self.paired:
                            indexed.prefetch((k + 1).at_most(frame.depth - 1))
        if indexed:
            indexed.move_on()
        sums, *other_runs = runs
        for run, cell in itertools.product(other_runs, block.cells):
            sums[cell].value += run[cell].value

        # Add the bias, or what C has so far.
        with frame.builder.if_then(frame.add.compare("!=", 0)):
            for cell, total in sums.items():
                total.value += block.load(addend, cell)

        # Apply the epilogue while the sums are in registers, and store them.
        for cell, total in sums.items():
            inputs = [total.value, *(block.load(operand, cell) for operand in further)]
            block.address(C, cell).store(self._finish(frame, inputs), block.mask)

    def _accumulate(
        self,
        block: RegisterBlock,
        sums: dict[Cell, Variable[Vector]],
        A: Operand,
        k: Int,
        row_of_B: Pointer,
    ) -> None:
        """Add one outer product: column k of A, times row k of B."""
        frame = block.frame
        kind, vector_bytes = frame.kind(), frame.lanes * frame.itemsize
        b = [(row_of_B + v * vector_bytes).load(kind, block.mask) for v in range(block.vectors)]
        for r in range(block.height):
            a = (A.at(block.i, k) + A.row_stride * r).broadcast(kind)
            for v in range(block.vectors):
                total = sums[r, v]
                if self.paired:
                    total.value = bfloat16.dot_add(b[v], a, total.value, frame.target)
                else:
                    total.value = a.multiply_add(b[v], total.value)

    def _finish(self, frame: KernelFrame, inputs: list[Vector]) -> Vector:
        if self.epilogue is None:
            return inputs[0]
        (output,) = self.epilogue.outputs
        apply = evaluator(frame.zero(), frame.constants)
        return self.epilogue.evaluate(output, dict(enumerate(inputs)), apply)


@dataclass(frozen=True)
class InnerProducts(StreamingProducts):
    """Takes dot products of a row of A with a vector's worth of columns of B, all contiguous.

    It needs no packing, and wastes no lanes on a narrow C.
    """

    def iterations(self, target: Target, rows: int, columns: int, depth: int) -> int:
        return columns * -(-depth // target.lanes(self.dtype))

    def emit(self, frame: KernelFrame) -> None:
        operands, prefetch_next = self._operands(frame, 4)
        columns, lanes, few = frame.columns(), frame.lanes, min(4, frame.lanes)

        def prefetch(group: int) -> None:
            with frame.depths().strides(lanes, partial=True):
                for _ in range(group):
                    prefetch_next()

        # Take a vector's worth of columns at a time. Each block of rows reads them from the cache
        # again, so blocks are as tall as the registers allow. A row needs one register for A, and
        # one for each sum.
        if lanes > few:
            with columns.strides(lanes) as j:
                prefetch(lanes)
                rows = frame.rows()
                for height in range((frame.target.blocking.registers - 1) // (few + 1), 0, -1):
                    part, width = Cursor(j, j + lanes), lanes // height if height <= 2 else few
                    with rows.strides(height) as i, part.strides(width) as first:
                        self._block(frame, operands, i, height, Cursor(first, part.stop), width)

        # The other columns, a few at a time.
        with columns.strides(few, partial=True) as j:
            prefetch(few)
            with frame.rows().strides(1) as i:
                self._block(frame, operands, i, 1, Cursor(j, columns.stop), few, ragged=True)

    def _block(
        self,
        frame: KernelFrame,
        operands: list[Operand],
        i: Int,
        height: int,
        columns: Cursor,
        width: int,
        ragged: bool = False,
    ) -> None:
        """One block of C. If `ragged`, spare lanes repeat the last column, and are not stored."""
        (C, A, B, addend), kind, j = operands, frame.kind(), columns.position
        edge = columns.mask(width) if ragged else None
        indices = [(j + c).at_most(columns.stop - 1) if ragged else j + c for c in range(width)]
        lines = [B.start + index * B.column_stride for index in indices]

        # Each element of C gets a whole vector of partial sums.
        sums = [[Variable(frame.zero()) for _ in lines] for _ in range(height)]
        for k, _, mask in frame.depths().vectors(frame.lanes):
            a = [(A.row(i + r) + k * frame.itemsize).load(kind, mask) for r in range(height)]
            for c, line in enumerate(lines):
                b = (line + k * frame.itemsize).load(kind, mask)
                for r in range(height):
                    sums[r][c].value = a[r].multiply_add(b, sums[r][c].value)

        for r, row in enumerate(_folded([[total.value for total in row] for row in sums])):
            result = Variable(row)
            with frame.builder.if_then(frame.add.compare("!=", 0)):
                place = addend.row(i + r) + j * frame.itemsize
                result.value += place.load(frame.kind(width), edge)
            (C.row(i + r) + j * frame.itemsize).store(result.value, edge)


def _folded(sums: list[list[Vector]]) -> Iterator[Vector]:
    """For each row, a vector of its sums' totals. As many rows as fit are folded as one."""
    count = sums[0][0].lanes // len(sums[0])
    while sums:
        while count > len(sums):
            count //= 2
        together, sums = sums[:count], sums[count:]
        yield from lane_sums([total for row in together for total in row]).split(count)
