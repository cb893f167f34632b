"""Python operators that add ONNX nodes, so that `graph.indexing` can export its own arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto


def _operator(name: str, reflected: bool = False) -> Callable[["Term", Any], Any]:
    def method(self: "Term", other: Any) -> "Term":
        return self.xp.node(name, *((other, self) if reflected else (self, other)))

    return method


@dataclass(frozen=True, eq=False)
class Term:
    """A tensor of the ONNX graph. A Python number in an operation with it takes its `dtype`."""

    xp: "Arithmetic"
    tensor: Any
    dtype: type

    __add__, __sub__, __mul__, __mod__ = map(_operator, ("Add", "Sub", "Mul", "Mod"))
    __lt__, __le__, __ge__ = map(_operator, ("Less", "LessOrEqual", "GreaterOrEqual"))
    __eq__, __and__, __xor__ = _operator("Equal"), _operator("And"), _operator("BitwiseXor")
    __rsub__ = _operator("Sub", reflected=True)


@dataclass(frozen=True)
class Arithmetic:
    """The `xp` of `Term`s, made of the functions that add a node and a constant to a graph."""

    add_node: Callable[..., Any]
    add_constant: Callable[[Any, type], Any]

    def constant(self, values: Any) -> Term:
        return Term(self, self.add_constant(values, values.dtype.type), values.dtype.type)

    def node(self, operator: str, *operands: Any) -> Term:
        dtype = [operand.dtype for operand in operands if isinstance(operand, Term)][-1]
        terms = [x if isinstance(x, Term) else self.constant(np.array(x, dtype)) for x in operands]
        return Term(self, self.add_node(operator, *(term.tensor for term in terms)), dtype)

    def floor(self, x: Term) -> Term:
        return self.node("Floor", x)

    def minimum(self, x: Term, y: Term) -> Term:
        return self.node("Min", x, y)

    def where(self, condition: Term, x: Term, y: Term | float) -> Term:
        return self.node("Where", condition, x, y)

    def to_integers(self, x: Term) -> Term:
        return Term(self, self.add_node("Cast", x.tensor, to=TensorProto.INT64), np.int64)
