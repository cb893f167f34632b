"""A traced formula as PyTorch's operations, which autograd then differentiates by its own rules.

Those rules multiply zero by infinity where a user has guarded a root, a logarithm or a quotient.
A custom autograd function could not be scripted or exported. So the parts that must contribute
nothing are cut off by `torch.where`, which selects and does not multiply, in either mode.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from fastbp_kernels.formulas.tracing import ROW_REDUCTIONS, Expression, Instruction

Tensor: TypeAlias = Any

_SPELLINGS = {"equal": "eq", "not_equal": "ne", "subtract": "sub", "multiply": "mul"}
_SPELLINGS |= {"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le"}
_SPELLINGS |= {"divide": "div", "negative": "neg", "max": "amax"}
"""Where PyTorch's name is not NumPy's, or is an alias that some of its exporters lack."""

_MAY_BE_INFINITE = frozenset({"divide", "exp", "expm1", "log", "log1p"})
_BOUNDED = frozenset({"cos", "erf", "sin", "tanh"})


def evaluate(expression: Expression, operands: Sequence[Tensor]) -> list[Tensor]:
    """Run a formula one instruction at a time. Each result has the shape of all the operands."""
    whole = operands[0] if len(operands) == 1 else torch.broadcast_tensors(*operands)[0]
    singular = _singular_instructions(expression) if expression.guarded else set()

    def compute(instruction: Instruction, arguments: list[Tensor]) -> Tensor:
        if instruction.op == "constant":
            return whole.new_full([], instruction.value)
        function = getattr(torch, _SPELLINGS.get(instruction.op, instruction.op))
        if instruction.op in ROW_REDUCTIONS:
            return function(arguments[0].expand_as(whole), [-1], keepdim=True)
        if instruction in singular:
            return _constant_where_singular(function, arguments)
        return function(*arguments)

    def value(index: int, known: dict[int, Tensor]) -> Tensor:
        if index not in known:
            instruction = expression.instructions[index]
            if instruction.op == "where" and expression.guarded:
                condition, if_true, if_false = instruction.operands
                chosen = value(condition, known)
                branches = branch(if_true, chosen, known), branch(if_false, ~chosen, known)
                known[index] = torch.where(chosen, *branches)
            else:
                known[index] = compute(instruction, [value(i, known) for i in instruction.operands])
        return known[index]

    def branch(index: int, taken: Tensor, known: dict[int, Tensor]) -> Tensor:
        """Where it is not taken its derivative may be NaN, which must not reach the operands."""
        if not expression.instructions[index].operands:
            return value(index, known)
        inputs = (known[i] for i in range(expression.arity))
        return value(index, dict(enumerate(torch.where(taken, x, x.detach()) for x in inputs)))

    known = dict(enumerate(operands))
    if not expression.uses(frozenset({"where"})):
        # In order, so that a sum of hundreds of terms does not overflow Python's stack.
        for index in range(len(expression.instructions)):
            value(index, known)
    # Callers may write into a result, so a broadcast one needs memory of its own.
    return [value(index, known).expand_as(whole).contiguous() for index in expression.outputs]


def _singular_instructions(expression: Expression) -> set[Instruction]:
    """Those whose derivative can be infinite for finite inputs of the formula."""
    infinite: set[int] = set()
    singular = set()
    for index, instruction in enumerate(expression.instructions):
        op, operands, _ = instruction
        reads_infinity = not infinite.isdisjoint(operands)
        if op in _MAY_BE_INFINITE or (reads_infinity and op not in _BOUNDED):
            infinite.add(index)
        is_linear = any(expression.instructions[i].op == "constant" for i in operands)
        if op in {*_MAY_BE_INFINITE, "sqrt"} or (
            op == "multiply" and reads_infinity and not is_linear
        ):
            singular.add(instruction)
    return singular


def _constant_where_singular(function: Callable[..., Tensor], arguments: list[Tensor]) -> Tensor:
    """The function's value. Its derivatives are zero where it is not finite, or is a root of 0."""
    result = function(*(x.detach() for x in arguments))
    is_regular = result > 0 if function is torch.sqrt else result.abs() < math.inf
    regular = function(*(torch.where(is_regular, x, x.new_ones([])) for x in arguments))
    return torch.where(is_regular, regular, result)
