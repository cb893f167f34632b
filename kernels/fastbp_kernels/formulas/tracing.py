"""Run a formula on symbols, to get a graph that a backend can translate."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from . import Formula

T = TypeVar("T")

FUNCTIONS = frozenset({"abs", "exp", "log", "log1p", "maximum", "sqrt", "tanh", "where"})
COMPARISONS = frozenset({"greater", "less"})
ROW_REDUCTIONS = frozenset({"max", "sum"})


class Node(NamedTuple):
    """`input`, `constant`, or the NumPy function named `op` applied to earlier nodes."""

    op: str
    operands: tuple[int, ...] = ()
    value: float = 0


class Graph(NamedTuple):
    """A traced formula. Its first `arity` nodes are the inputs."""

    arity: int
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def evaluate(self, index: int, known: dict[int, T], apply: Callable[[Node, list[T]], T]) -> T:
        """The value of one node, computing and adding to `known` only what it depends on."""
        if index not in known:
            node = self.nodes[index]
            known[index] = apply(node, [self.evaluate(i, known, apply) for i in node.operands])
        return known[index]

    def reads(self, index: int) -> bool:
        return index in self.outputs or any(index in node.operands for node in self.nodes)

    def uses(self, ops: frozenset[str]) -> bool:
        return any(node.op in ops for node in self.nodes)


def _operator(op: str, reflected: bool = False) -> Callable[[Symbol, Symbol | float], Symbol]:
    def method(self: Symbol, other: Symbol | float) -> Symbol:
        return self.tracer.apply(op, *((other, self) if reflected else (self, other)))

    return method


@dataclass(frozen=True, eq=False)
class Symbol:
    tracer: Tracer
    index: int

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("greater")

    def __neg__(self) -> Symbol:
        return self.tracer.apply("negative", self)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a value: write xp.where(condition, a, b)")


class Tracer:
    """The `xp` that a formula sees while it is traced."""

    def __init__(self) -> None:
        self.indices: dict[Node, int] = {}

    def __getattr__(self, name: str) -> Callable[..., Symbol]:
        if name in ROW_REDUCTIONS:
            return lambda operand, *, axis, keepdims: self.apply(name, operand)
        if name in FUNCTIONS:
            return functools.partial(self.apply, name)
        raise AttributeError(f"a formula cannot use xp.{name}, only {', '.join(sorted(FUNCTIONS))}")

    def apply(self, op: str, *operands: Symbol | float) -> Symbol:
        # As in NumPy, a comparison counts as 0 or 1 anywhere but in the condition of `where`.
        indices = [
            operand.index if op == "where" and i == 0 and isinstance(operand, Symbol)
            else self.number(operand).index
            for i, operand in enumerate(operands)
        ]  # fmt: skip
        return self.intern(Node(op, tuple(indices)))

    def number(self, operand: Symbol | float) -> Symbol:
        if not isinstance(operand, Symbol):
            return self.intern(Node("constant", value=float(operand)))
        if list(self.indices)[operand.index].op in COMPARISONS:
            return self.apply("where", operand, 1, 0)
        return operand

    def intern(self, node: Node) -> Symbol:
        return Symbol(self, self.indices.setdefault(node, len(self.indices)))


@functools.lru_cache(maxsize=1024)
def trace(formula: Formula, arity: int) -> Graph:
    tracer = Tracer()
    inputs = [tracer.intern(Node("input", value=i)) for i in range(arity)]
    outputs = tuple(tracer.number(result).index for result in formula(tracer, *inputs))
    return Graph(arity, tuple(tracer.indices), outputs)
