"""Python operators that record what they do, so that `indexing` can export its own arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


def _operator(op: str, reflected: bool = False) -> Callable[["Term", Any], Any]:
    def method(self: "Term", other: Any) -> "Term":
        return self.xp.apply(op, *((other, self) if reflected else (self, other)))

    return method


@dataclass(frozen=True, eq=False)
class Term:
    """A value in the exported code. A Python number in an operation with it takes its `dtype`."""

    xp: "Arithmetic"
    value: Any
    dtype: type

    __add__, __sub__, __mul__, __mod__ = map(_operator, ("add", "subtract", "multiply", "mod"))
    __lt__, __le__, __ge__ = map(_operator, ("less", "less_equal", "greater_equal"))
    __eq__, __and__, __xor__ = _operator("equal"), _operator("and"), _operator("xor")
    __rsub__ = _operator("subtract", reflected=True)


@dataclass(frozen=True)
class Arithmetic:
    """The `xp` of `Term`s, made of the functions that export an operation and a constant."""

    add_operation: Callable[[str, list[Any], type], Any]
    """It takes the operation's name, its operands, and the dtype that it works in."""
    add_constant: Callable[[Any, type], Any]

    def constant(self, values: Any) -> Term:
        return Term(self, self.add_constant(values, values.dtype.type), values.dtype.type)

    def apply(self, op: str, *operands: Any) -> Term:
        dtype = [operand.dtype for operand in operands if isinstance(operand, Term)][-1]
        terms = [x if isinstance(x, Term) else self.constant(np.array(x, dtype)) for x in operands]
        return Term(self, self.add_operation(op, [term.value for term in terms], dtype), dtype)

    def floor(self, x: Term) -> Term:
        return self.apply("floor", x)

    def minimum(self, x: Term, y: Term) -> Term:
        return self.apply("minimum", x, y)

    def where(self, condition: Term, x: Term, y: Term | float) -> Term:
        return self.apply("where", condition, x, y)

    def to_integers(self, x: Term) -> Term:
        return Term(self, self.add_operation("to_integers", [x.value], np.int64), np.int64)
