"""Traced formulas as lists, numbers and names, which is how files and pickles hold them."""

from typing import Any

from .rows import Reading, RowFormula
from .tracing import ARITHMETIC, COMPARISONS, FUNCTIONS, POWER, Expression, Instruction

OPS = ARITHMETIC | COMPARISONS | FUNCTIONS | {POWER, "input", "constant"}
"""The operations of users' formulas. Any other is refused, since names go into generated source."""


def dump(expression: Expression) -> list[Any]:
    instructions = [[op, list(operands), value] for op, operands, value in expression.instructions]
    return [expression.arity, instructions, list(expression.outputs)]


def load(stored: Any) -> Expression:
    arity, listed, outputs = stored
    instructions = []
    for place, (op, operands, value) in enumerate(listed):
        is_in_order = all(i in range(place) for i in operands) and (op == "input") == (
            place < arity
        )
        if op not in OPS or not is_in_order:
            raise ValueError(f"a formula cannot have {op!r} of {operands} as instruction {place}")
        number = float(value) if op == "constant" else int(value)
        instructions.append(Instruction(op, tuple(operands), number))
    return Expression(arity, tuple(instructions), tuple(outputs), guarded=True)


def dump_row(formula: RowFormula) -> list[Any]:
    return [dump(formula.expression), [[table, *index] for table, index in formula.readings]]


def load_row(stored: Any) -> RowFormula:
    expression, readings = stored
    return RowFormula(load(expression), tuple(Reading(t, tuple(index)) for t, *index in readings))
