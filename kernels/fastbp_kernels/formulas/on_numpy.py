"""Traced formulas on NumPy's arrays."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..aliases import Array, DType
from ..forks import uninterrupted
from .tracing import ROW_REDUCTIONS, Expression, Instruction, ancestors, lowered


@functools.cache
def _scipys_erf() -> Any:
    with uninterrupted():
        from scipy.special import erf  # SciPy is slow to import.
    return erf


_SPELLINGS: dict[str, Callable[..., Any]] = {
    "erf": lambda x: _scipys_erf()(x),
    "to_word": lambda x: np.asarray(x).astype(np.uint32),
    "word_add": np.add,
    "word_multiply": np.multiply,
    "word_xor": np.bitwise_xor,
    "word_shift": np.right_shift,
}


class _NumpyCall(NamedTuple):
    """One instruction as a call. Values are known by the indices of their instructions."""

    result: int
    function: Callable[..., Array]
    operands: tuple[int, ...]
    spent: list[int]
    """The values that no later call reads. NumPy can reuse their memory while it is in cache."""


def evaluate(expression: Expression, *operands: Array) -> tuple[Array, ...]:
    """Every result has the shape that the operands broadcast to, and the first one's dtype."""
    dtype, shape = operands[0].dtype, _broadcast(*[operand.shape for operand in operands])
    constants, calls, outputs = _prepared(expression, dtype, shape)
    known = constants.copy()
    known[: len(operands)] = operands
    for result, function, places, spent in calls:
        known[result] = function(*[known[i] for i in places])
        for i in spent:
            known[i] = None
    results = [known[index] for index in outputs]
    return tuple([x if x.shape == shape else np.full(shape, x, dtype) for x in results])


_broadcast = functools.lru_cache(maxsize=256)(np.broadcast_shapes)


@functools.lru_cache(maxsize=256)
def _prepared(
    expression: Expression, dtype: DType, shape: tuple[int, ...]
) -> tuple[list[Any], list[_NumpyCall], tuple[int, ...]]:
    """Each constant instruction's value, the calls that compute the others, and the outputs."""
    expression = lowered(expression)
    instructions, calls = expression.instructions, list[_NumpyCall]()
    constants = [_constant(instruction, dtype) for instruction in instructions]
    for index in ancestors(instructions, expression.outputs, range(expression.arity)):
        op, places, _ = instructions[index]
        if op == "where" and [constants[i] for i in places[1:]] == [1, 0]:
            op, places = "from_word", places[:1]  # A cast is several times quicker than `np.where`.
        if places:
            calls.append(_NumpyCall(index, _function(op, dtype, shape), places, spent=[]))
    last_readers = {i: call for call in calls for i in call.operands}
    for i in last_readers.keys() - expression.outputs:
        last_readers[i].spent.append(i)
    return constants, calls, expression.outputs


def _constant(instruction: Instruction, dtype: DType) -> Any:
    kind = {"constant": dtype.type, "word": np.uint32}.get(instruction.op)
    return kind and kind(instruction.value)


def _function(op: str, dtype: DType, shape: tuple[int, ...]) -> Callable[..., Array]:
    if op == "from_word":
        return lambda x: x.astype(dtype)
    if op in ROW_REDUCTIONS:
        reduce = getattr(np, op)
        return lambda x: reduce(np.broadcast_to(x, shape), axis=1, keepdims=True)
    return _SPELLINGS.get(op) or getattr(np, op)
