"""How a formula is swept along a few of its rows at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ...formulas.tracing import ROW_REDUCTIONS, Expression, Instruction, use_counts
from ..codegen.expressions import evaluator
from ..codegen.simd import Int, Variable, Vector, folded_rows, joined
from .microkernel import KernelFrame, Operand

REDUCERS: dict[str, tuple[float, Callable[[Vector, Vector], Vector]]] = {
    "max": (-math.inf, Vector.at_least),
    "sum": (0, Vector.__add__),
}
"""The value that each reduction starts from, and how it takes in another."""


class BoundFormula(NamedTuple):
    """A formula inside the kernel that is being emitted."""

    frame: KernelFrame
    expression: Expression
    inputs: list[Operand]
    broadcast: tuple[bool, ...]
    """Which inputs have one value for each of the kernel's rows."""


class Place(NamedTuple):
    """The same columns of `height` rows from row `i` on. One long vector holds them, row by row."""

    i: Int
    height: int
    offset: Int
    """The offset of the first column, in bytes."""
    zero: Vector
    """A vector of zeros, as long as one row's part."""
    mask: Vector | None
    """Which of a part's lanes are inside the matrix, if not all are."""

    def load(self, operand: Operand, broadcast: bool) -> Vector:
        kind, rows = self.zero.raw.type, [operand.row(self.i + r) for r in range(self.height)]
        if broadcast:
            return joined([row.broadcast(kind) for row in rows])
        return joined([(row + self.offset).load(kind, self.mask) for row in rows])

    def store(self, operand: Operand, x: Vector) -> None:
        for r, part in enumerate(x.split(self.height)):
            (operand.row(self.i + r) + self.offset).store(part, self.mask)

    def masked(self, x: Vector, neutral: float) -> Vector:
        """x, with `neutral` in the lanes that are outside the matrix."""
        if self.mask is None:
            return x
        return x.constant(neutral).replace(joined([self.mask] * self.height), x)


class RowBlock:
    """Some of the formula's rows, which are swept together.

    Values that are constant along a row are computed before a sweep, and kept in `per_row`. One
    vector holds such a value for all the block's rows: lane k is for row k modulo their number.
    """

    def __init__(self, formula: BoundFormula, height: int, lanes: int) -> None:
        """`height` is that of each `Place`, and `lanes` the length of a vector in `per_row`."""
        self.formula, self.frame, self.height, self.lanes = formula, formula.frame, height, lanes
        self.per_row: dict[int, Vector] = {}

    def places(self) -> Iterator[Place]:
        """Loop along the rows."""
        raise NotImplementedError

    def fold(self, partial: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        """Combine the lanes of a reduction at the end of a sweep, to get its value for each row."""
        raise NotImplementedError

    def reduce(self, stage: Sequence[int]) -> None:
        """Sweep once, for all of these reductions."""
        instructions = [self.formula.expression.instructions[index] for index in stage]
        reducers = [REDUCERS[instruction.op] for instruction in instructions]
        zero = self.frame.zero(self.height * self.lanes)
        partials = [Variable(zero.constant(neutral)) for neutral, _ in reducers]
        for place, values in self.sweep([instruction.operands[0] for instruction in instructions]):
            for partial, x, (neutral, combine) in zip(partials, values, reducers, strict=True):
                partial.value = combine(place.masked(x, neutral), partial.value)
        for index, partial, (_, combine) in zip(stage, partials, reducers, strict=True):
            self.per_row[index] = self.fold(partial.value, combine)

    def sweep(self, wanted: Sequence[int]) -> Iterator[tuple[Place, list[Vector]]]:
        """Loop along the rows, giving the values of the `wanted` instructions at each place."""
        self._compute_per_row()
        for place in self.places():
            yield place, self._evaluate(place, wanted)

    def _compute_per_row(self) -> None:
        """Add to `per_row` every value that depends only on those that it has, and on constants."""
        expression, known = self.formula.expression, self.per_row
        needed = use_counts(expression)
        apply = evaluator(self.frame.zero(self.lanes), self.frame.constants)
        constant: set[int] = set()
        for index, instruction in enumerate(expression.instructions):
            if index < expression.arity or instruction.op in ROW_REDUCTIONS or not needed[index]:
                continue
            varying = set(instruction.operands) - constant
            if not varying:
                constant.add(index)
            elif varying <= known.keys():
                # The copy keeps constants out of `per_row`, so that LLVM can still fold them in a
                # sweep.
                known[index] = expression.evaluate(index, dict(known), apply)

    def _evaluate(self, place: Place, wanted: Iterable[int]) -> list[Vector]:
        lanes = place.zero.lanes
        compute = evaluator(self.frame.zero(place.height * lanes), self.frame.constants)

        def apply(instruction: Instruction, operands: list[Vector]) -> Vector:
            # Each input is loaded where it is first used, which keeps few of them in registers.
            if instruction.op == "input":
                index = int(instruction.value)
                return place.load(self.formula.inputs[index], self.formula.broadcast[index])
            return compute(instruction, operands)

        # Each row's value goes to all lanes of its part, from the nearest lane that has it.
        nearest = [k % self.lanes // place.height * place.height for k in range(lanes)]
        indices = [lane + r for r in range(place.height) for lane in nearest]
        known = {index: x.shuffle(x, indices) for index, x in self.per_row.items()}
        return [self.formula.expression.evaluate(index, known, apply) for index in wanted]


class RowMajorBlock(RowBlock):
    """`height` of the kernel's rows from row `i` on, swept by vectors of each of `widths`."""

    def __init__(self, formula: BoundFormula, i: Int, height: int, widths: list[int]) -> None:
        frame = formula.frame
        super().__init__(formula, height, frame.lanes)
        self.i, self.widths = i, widths
        indices = [k % height for k in range(frame.lanes)]
        for index, operand in enumerate(formula.inputs):
            if formula.broadcast[index]:
                x = joined([operand.row(i + r).load(frame.kind(1)) for r in range(height)])
                self.per_row[index] = x.shuffle(x, indices)

    def places(self) -> Iterator[Place]:
        frame = self.frame
        for j, lanes, mask in frame.columns().vectors(*self.widths):
            yield Place(self.i, self.height, j * frame.itemsize, frame.zero(lanes), mask)

    def fold(self, partial: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        return folded_rows(partial.split(self.height), combine)


class ColumnMajorBlock(RowBlock):
    """`lanes` of the kernel's columns from column `j` on. Each lane is a row of the formula."""

    def __init__(self, formula: BoundFormula, j: Int, lanes: int, mask: Vector | None) -> None:
        super().__init__(formula, 1, lanes)
        self.offset, self.mask = j * self.frame.itemsize, mask

    def places(self) -> Iterator[Place]:
        with self.frame.rows().strides(1) as i:
            yield Place(i, 1, self.offset, self.frame.zero(self.lanes), self.mask)

    def fold(self, partial: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        return partial
