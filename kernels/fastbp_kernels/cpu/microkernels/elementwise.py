"""The microkernel that runs a formula over a matrix."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...formulas.tracing import ROW_REDUCTIONS, Expression, use_counts
from ..codegen.expressions import lift_constants, with_sigmoids
from ..codegen.simd import Variable, Vector, narrowed
from .microkernel import KernelFrame, Microkernel, NamedFormula
from .row_blocks import BoundFormula, ColumnMajorBlock, RowBlock, RowMajorBlock

FLOAT64 = np.dtype(np.float64)

INTERLEAVING = ((100, 4), (250, 2))
"""Pairs of the most instructions in a formula, and how many vectors it then works on at once. That
hides the latency of a long chain such as tanh's. A large formula has no registers to spare."""


@dataclass(frozen=True)
class Elementwise(Microkernel):
    """Operands are the expression's inputs and then its outputs, all with contiguous rows.

    An output may be stored over an input. A reduction counts its operand once for each element
    of the row, even an operand that is the same all along it.
    """

    expression: Expression
    broadcast: tuple[bool, ...]
    """Which inputs have only one value for each row, which is broadcast along it."""
    summed: bool
    """Whether the last output goes to the total, and has no operand."""
    transposed: bool
    """Whether the formula's rows are the kernel's columns, so that reductions need no shuffles."""

    def roles(self) -> list[str]:
        stored = len(self.expression.outputs) - self.summed
        return [f"x{i}" for i in range(self.expression.arity)] + [f"y{i}" for i in range(stored)]

    def formula(self) -> NamedFormula:
        names, arity = self.roles() + ["terms of the total"] * self.summed, self.expression.arity
        return NamedFormula(self.expression, names[:arity], names[arity:])

    def without_constants(self) -> tuple[Self, list[float]]:
        expression, constants = lift_constants(self.expression)
        return replace(self, expression=expression), constants

    def emit(self, frame: KernelFrame) -> Vector | None:
        expression = with_sigmoids(self.expression)
        operands = list(frame.operands(expression.arity + len(expression.outputs) - self.summed))
        inputs, outputs = operands[: expression.arity], operands[expression.arity :]
        total = Variable(frame.zero(dtype=FLOAT64))
        stages = _stages(expression)
        formula = BoundFormula(frame, expression, inputs, self.broadcast)
        for block in self._row_blocks(formula, reduces=bool(stages)):
            # One sweep along the rows for each stage of reductions.
            for stage in stages:
                block.reduce(stage)
            # A last sweep computes every output, and only then stores them, perhaps over inputs.
            for place, results in block.sweep(expression.outputs):
                for output, result in zip(outputs, results, strict=False):
                    place.store(output, result)
                if self.summed:
                    terms = narrowed(place.masked(results[-1], 0), frame.lanes)
                    total.value += terms.like(frame.builder.fpext(terms.raw, total.value.raw.type))
        return total.value if self.summed else None

    def _row_blocks(self, formula: BoundFormula, reduces: bool) -> Iterator[RowBlock]:
        """Loop over the formula's rows, several at a time while there are enough."""
        frame, size = formula.frame, len(use_counts(self.expression))
        together = next((count for most, count in INTERLEAVING if size <= most), 1)
        widths = sorted({together * frame.lanes, frame.lanes}, reverse=True)
        if self.transposed:
            for j, lanes, mask in frame.columns().vectors(*widths):
                yield ColumnMajorBlock(formula, j, lanes, mask)
            return
        # A reduction ends with a long latency, which only work on other rows can hide.
        heights = sorted({min(together, frame.lanes), 1}, reverse=True) if reduces else [1]
        rows = frame.rows()
        for height in heights:
            with rows.strides(height) as i:
                yield RowMajorBlock(formula, i, height, widths[-1:] if reduces else widths)


def _stages(expression: Expression) -> list[list[int]]:
    """The reductions that the outputs need, in groups that depend only on earlier groups."""
    needed = use_counts(expression)
    stages: dict[int, list[int]] = {}
    sweeps_before: list[int] = []
    for index, instruction in enumerate(expression.instructions):
        count = max((sweeps_before[i] for i in instruction.operands), default=0)
        if instruction.op in ROW_REDUCTIONS and needed[index]:
            stages.setdefault(count, []).append(index)
            count += 1
        sweeps_before.append(count)
    return [stages[count] for count in sorted(stages)]
