"""From a traced formula to vector instructions."""

import functools
import math
from collections.abc import Callable

from llvmlite import ir

from ...formulas.tracing import Expression, Instruction
from .simd import I32, Pointer, Vector
from .vector_math import FUNCTIONS

FOLDED = frozenset({0, 0.5, -0.5, 1, -1, 2, -2, math.inf, -math.inf})
"""Constants that stay in the code, because LLVM can simplify arithmetic with them."""

WORD_INSTRUCTIONS = {
    "word_add": "add",
    "word_multiply": "mul",
    "word_xor": "xor",
    "word_shift": "lshr",
}


def lift_constants(expression: Expression) -> tuple[Expression, list[float]]:
    """The formula with its constants in a table, and that table.

    Formulas that differ only in their constants then share their code. A `table_entry`
    instruction stands for each, and its value is the place in the table.
    """
    instructions, table = list(expression.instructions), list[float]()
    for index, instruction in enumerate(instructions):
        if instruction.op == "constant" and instruction.value not in FOLDED:
            instructions[index] = Instruction("table_entry", value=len(table))
            table.append(instruction.value)
    return Expression(expression.arity, tuple(instructions), expression.outputs), table


def with_sigmoids(expression: Expression) -> Expression:
    """The formula with each 1 / (1 + exp(−x)) as one instruction, which is cheaper."""
    instructions, one = list(expression.instructions), Instruction("constant", value=1)

    def inside(index: int | None, op: str) -> int | None:
        """The index of x if the instruction at `index` is op(x) or op(1, x), and otherwise None."""
        if index is None or instructions[index].op != op:
            return None
        *others, last = instructions[index].operands
        return last if all(instructions[other] == one for other in others) else None

    for index in range(len(instructions)):
        x = functools.reduce(inside, ("add", "exp", "negative"), inside(index, "divide"))
        if x is not None:
            instructions[index] = Instruction("sigmoid", (x,))
    return Expression(expression.arity, tuple(instructions), expression.outputs)


def evaluator(zero: Vector, table: Pointer) -> Callable[[Instruction, list[Vector]], Vector]:
    """The callback for `Expression.evaluate` that emits instructions on vectors like `zero`."""

    def apply(instruction: Instruction, operands: list[Vector]) -> Vector:
        if instruction.op == "constant":
            return zero.constant(instruction.value)
        if instruction.op == "table_entry":
            return (table + int(instruction.value) * zero.bits // 8).broadcast(zero.raw.type)
        if instruction.op in FUNCTIONS:
            return FUNCTIONS[instruction.op](*operands)
        builder, words = zero.builder, ir.VectorType(I32, zero.lanes)
        values = [operand.raw for operand in operands]
        if instruction.op == "word":
            return zero.like(words([instruction.value] * zero.lanes))
        # Only words below 2³¹ are converted, and signed conversions are the quick ones.
        if instruction.op == "to_word":
            return zero.like(builder.fptosi(*values, words))
        if instruction.op == "from_word":
            return zero.like(builder.sitofp(*values, zero.raw.type))
        return zero.like(getattr(builder, WORD_INSTRUCTIONS[instruction.op])(*values))

    return apply
