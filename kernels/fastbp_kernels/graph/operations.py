"""The interface between the graph and the backends: an operation for each kind of node.

On arrays these operations compute. The fused backends record them instead, and so get their tile
program or their kernel's source from the same graph.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from ..formulas.tracing import Expression
from .indexing import Indexing
from .nodes import (
    Apply,
    Backward,
    Basis,
    Coefficient,
    Count,
    Forward,
    Graph,
    Join,
    Lookup,
    Node,
    Parameter,
    Read,
    Reduce,
    Scatter,
    Split,
    Value,
)
from .slots import Slot

M = TypeVar("M")
"""A backend's matrix."""


class Operations(ABC, Generic[M]):
    """No operation may change an operand, unless it is among the `spent`."""

    node: Node
    """The node that is being run."""
    _known: Mapping[int, M] = {}
    _spent: Sequence[Value] = ()

    @property
    def spent(self) -> list[M]:
        """The operands of the current node that no later node reads."""
        return [self._known[value.number] for value in self._spent if value.number in self._known]

    @abstractmethod
    def forward(self, A: M, W: M, b: M | None) -> M:
        """Z = A Wᵀ + b."""

    @abstractmethod
    def apply(
        self, expression: Expression, operands: Sequence[M], width: int, summed: bool = False
    ) -> Sequence[M]:
        """A formula, such as A = f(Z) or D = dA ⊙ f′(Z). See `Apply`."""

    @abstractmethod
    def backward(self, D: M, W: M) -> M:
        """dA = D W."""

    @abstractmethod
    def reduce(self, D: M, A: M | None, into: M, adds: bool) -> None:
        """Dᵀ A, or with no A Dᵀ 1, is written to `into`, or with `adds` added to it."""

    def exact_forward(self, A: M, W: M) -> M:
        """Z = A Wᵀ in full precision. A backend that can round its factors overrides this."""
        return self.forward(A, W, None)

    def lookup(self, X: M, indexing: Indexing, table: M, b: M | None) -> M:
        """The weighted sum of the table's rows that each row of X selects. See `Lookup`."""
        raise NotImplementedError

    def scatter(self, X: M, D: M, indexing: Indexing, into: Slot, adds: bool) -> None:
        """The gradient of a lookup's table is written to its slot, or with `adds` added to it."""
        raise NotImplementedError

    @abstractmethod
    def split(self, whole: M, widths: Sequence[int]) -> Sequence[M]: ...

    @abstractmethod
    def join(self, parts: Sequence[M]) -> M: ...

    @abstractmethod
    def read(self, name: str, width: int) -> M: ...

    @abstractmethod
    def basis(self, unit: int | None, width: int) -> M: ...

    @abstractmethod
    def count(self, first: float, width: int) -> M: ...

    @abstractmethod
    def coefficient(self, name: str) -> M: ...

    @abstractmethod
    def parameter(self, slot: Slot) -> M:
        """The slot's part of the parameters. A slot with one axis is a single row."""

    @abstractmethod
    def gradient(self, slot: Slot) -> M:
        """The slot's part of the gradient."""

    def release(self, matrix: M) -> None:
        """Called after the last use of a value, so that its memory can be reused."""

    def run(self, graph: Graph, slots: Mapping[str, Slot]) -> dict[str, M]:
        """Run the nodes in order, and return the graph's results."""
        known: dict[int, M] = {}
        for node, spent in zip(graph.nodes, graph.last_uses, strict=True):
            self.node, self._known, self._spent = node, known, spent
            results = self._run(node, [known[value.number] for value in node.inputs], slots)
            for value, result in zip(node.outputs, results):  # noqa: B905 (A check is slow.)
                known[value.number] = result
            for value in spent:
                self.release(known.pop(value.number))
        return {name: known[value.number] for name, value in graph.results.items()}

    def _run(self, node: Node, inputs: list[M], slots: Mapping[str, Slot]) -> Sequence[M]:
        match node:
            case Forward(W, exact=True):
                return [self.exact_forward(inputs[0], self.parameter(slots[W]))]
            case Forward(W, b):
                bias = None if b is None else self.parameter(slots[b])
                return [self.forward(inputs[0], self.parameter(slots[W]), bias)]
            case Apply(expression, width, summed):
                return self.apply(expression, inputs, width, summed)
            case Backward(W):
                return [self.backward(inputs[0], self.parameter(slots[W]))]
            case Reduce(slot, adds):
                A = inputs[1] if len(inputs) > 1 else None
                self.reduce(inputs[0], A, self.gradient(slots[slot]), adds)
                return []
            case Lookup(table, indexing, b):
                bias = None if b is None else self.parameter(slots[b])
                return [self.lookup(inputs[0], indexing, self.parameter(slots[table]), bias)]
            case Scatter(slot, indexing, adds):
                self.scatter(inputs[0], inputs[1], indexing, slots[slot], adds)
                return []
            case Split():
                return self.split(inputs[0], [value.width for value in node.outputs])
            case Join():
                return [self.join(inputs)]
            case Read(name):
                return [self.read(name, node.outputs[0].width)]
            case Basis(unit):
                return [self.basis(unit, node.outputs[0].width)]
            case Count(first):
                return [self.count(first, node.outputs[0].width)]
            case Coefficient(name):
                return [self.coefficient(name)]
            case Parameter(slot):
                return [self.parameter(slots[slot])]
        raise NotImplementedError(node)
