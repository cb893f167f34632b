"""The kinds of node, and the graph that a list of them makes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..forks import cached_property
from ..formulas.tracing import Expression
from .indexing import Indexing


class Value(NamedTuple):
    """A matrix of `width` units, with a row for each observation."""

    number: int
    width: int
    varies: bool = True
    """Whether its rows can differ. If they cannot, only a formula may read it."""


@dataclass(frozen=True, kw_only=True)
class Node:
    inputs: tuple[Value, ...] = ()
    outputs: tuple[Value, ...] = ()


# The operations of backpropagation


@dataclass(frozen=True)
class Forward(Node):
    """Z = A Wᵀ + b, of the input A. W and b are the names of slots."""

    W: str
    b: str | None = None
    exact: bool = False
    """Whether it keeps full precision under a lower `precision`. Such a product has no bias."""


@dataclass(frozen=True)
class Backward(Node):
    """dA = D W, of the input D."""

    W: str


@dataclass(frozen=True)
class Apply(Node):
    """A formula, such as an activation or its Hadamard δ. An input of one unit is broadcast."""

    expression: Expression
    width: int
    summed: bool = False
    """Whether the expression has one more output, whose elements add up to the cost."""


@dataclass(frozen=True)
class Reduce(Node):
    """Dᵀ A, of the inputs D and A, goes to a slot of the gradient. With no A it is Dᵀ 1."""

    slot: str
    adds: bool
    """Whether an earlier node has written to the slot. If not, this one overwrites it."""


@dataclass(frozen=True)
class Lookup(Node):
    """S T + b, for a table T. The `indexing` makes the sparse matrix S from the input X.

    The table and b are the names of slots. For `Nonzeros` that slot is a W, and T is Wᵀ.
    """

    table: str
    indexing: Indexing
    b: str | None = None


@dataclass(frozen=True)
class Scatter(Node):
    """Sᵀ D, of the inputs X and D, goes to a slot of the gradient, as for `Reduce`."""

    slot: str
    indexing: Indexing
    adds: bool


# Columns


@dataclass(frozen=True)
class Split(Node):
    """The input's columns, shared out in order among the outputs."""


@dataclass(frozen=True)
class Join(Node):
    """The inputs, side by side."""


# Sources


@dataclass(frozen=True)
class Read(Node):
    """The array "X", "y", "weights" or "mask", or "places": the numbers of the rows, from 0."""

    name: str


@dataclass(frozen=True)
class Basis(Node):
    """Every row is 1 at `unit`, and 0 elsewhere. With no unit it is all zero."""

    unit: int | None


@dataclass(frozen=True)
class Parameter(Node):
    """A slot that has one number for each unit."""

    slot: str


@dataclass(frozen=True)
class Coefficient(Node):
    """One of the numbers that change from step to step."""

    name: str


@dataclass(frozen=True)
class Count(Node):
    """`first`, `first` + 1 and so on, along the units. With one unit it is just a number."""

    first: float


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]
    results: Mapping[str, Value] = field(default_factory=dict)
    """What is stored for the caller, such as "out" or "dX"."""

    @cached_property
    def last_uses(self) -> list[list[Value]]:
        """For each node, the values that no later node reads, and that are not results."""
        last = {
            value: place
            for place, node in enumerate(self.nodes)
            for value in (*node.inputs, *node.outputs)
        }
        spent: list[list[Value]] = [[] for _ in self.nodes]
        results = set(self.results.values())
        for value, place in last.items():
            if value not in results:
                spent[place].append(value)
        return spent

    @cached_property
    def live_units(self) -> int:
        """The most units in use at one time for one row, not counting the user's arrays."""
        live, most = set[Value](), 0
        for node, spent in zip(self.nodes, self.last_uses, strict=True):
            if not isinstance(node, Read):
                live.update(value for value in node.outputs if value.varies)
            # A formula's results can take the places of its spent operands.
            during = live.difference(spent) if isinstance(node, Apply) else live
            most = max(most, sum(value.width for value in during))
            live.difference_update(spent)
        return most

    @property
    def reads(self) -> dict[str, Value]:
        return {node.name: node.outputs[0] for node in self.nodes if isinstance(node, Read)}

    def readers(self, value: Value) -> list[Node]:
        return self._readers.get(value, [])

    @cached_property
    def _readers(self) -> dict[Value, list[Node]]:
        readers: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in set(node.inputs):
                readers.setdefault(value, []).append(node)
        return readers
