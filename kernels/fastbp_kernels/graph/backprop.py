"""Backpropagation: one walk back over the nodes, which adds at each fan-out.

It adds nodes of the same kinds as it reads, so it can be applied to its own result. It works out
every gradient, and `Builder.finish` drops those that nothing needs.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from ..formulas import Namespace, Quantity
from ..formulas.derivatives import pull_back
from ..formulas.tracing import Tracer
from .builder import Builder
from .indexing import Corners
from .nodes import Apply, Backward, Forward, Join, Lookup, Node, Parameter, Split, Value


class Adjoints:
    """The cost's gradient by each value. A value that several nodes read has a term from each."""

    def __init__(self, graph: Builder) -> None:
        self.graph = graph
        self.terms: defaultdict[Value, list[Value]] = defaultdict(list)

    def of(self, value: Value) -> Value:
        terms = self.terms[value] or [self.graph.zeros(value.width)]
        self.terms[value] = self.graph.apply(_add_up, *terms)
        return self.terms[value][0]


def backpropagate(
    graph: Builder,
    nodes: Sequence[Node],
    seeds: Iterable[tuple[Value, Value]],
    learning: Container[str] = (),
) -> Adjoints:
    """Add the backward pass of `nodes`, which also writes the gradients of the `learning` slots.

    Each seed is a value, and the cost's gradient by that value.
    """
    adjoints = Adjoints(graph)
    for value, adjoint in seeds:
        adjoints.terms[value].append(adjoint)

    def reduce(slot: str | None, *operands: Value) -> None:
        if slot is not None and slot in learning:
            graph.reduce(slot, *operands)

    for node in reversed(nodes):
        if not any(adjoints.terms[value] for value in node.outputs):
            continue
        match node:
            case Forward(W, b, inputs=(A,), outputs=(Z,)):
                D = adjoints.of(Z)
                reduce(W, D, A)
                reduce(b, D)
                adjoints.terms[A].append(graph.value(Backward(W, inputs=(D,)), A.width))
            case Backward(W, inputs=(D,), outputs=(dA,)):
                adjoint = adjoints.of(dA)
                reduce(W, D, adjoint)
                adjoints.terms[D].append(graph.value(Forward(W, inputs=(adjoint,)), D.width))
            case Lookup(table, indexing, b, inputs=(X,), outputs=(looked_up,)):
                D = adjoints.of(looked_up)
                if table in learning:
                    graph.scatter(table, indexing, X, D)
                reduce(b, D)
                if isinstance(indexing, Corners):
                    adjoints.terms[X].append(_through_grid(graph, node, indexing, D))
            case Apply():
                _through_formula(adjoints, node)
            case Split(inputs=(whole,), outputs=parts):
                adjoints.terms[whole].append(graph.join([adjoints.of(part) for part in parts]))
            case Join(inputs=parts, outputs=(whole,)):
                pieces = graph.split(adjoints.of(whole), [part.width for part in parts])
                for part, piece in zip(parts, pieces, strict=True):
                    adjoints.terms[part].append(piece)
            case Parameter(slot, outputs=(parameter,)):
                reduce(slot, adjoints.of(parameter))
    return adjoints


def _through_grid(graph: Builder, node: Lookup, indexing: Corners, D: Value) -> Value:
    """The gradient by X. Its column for a coordinate is D times the lookup's derivative by it."""
    columns = []
    for column in indexing.columns:
        if (differentiated := indexing.differentiated(column)) is None:
            columns.append(graph.zeros(1))
            continue
        change = graph.value(replace(node, indexing=differentiated, outputs=()), D.width)
        columns.append(graph.row_sums(lambda xp, d, change: d * change, D, change))
    before, after = indexing.columns.start, node.inputs[0].width - indexing.columns.stop
    parts = [graph.zeros(before), *columns, graph.zeros(after)]
    return graph.join([part for part in parts if part.width])


def _through_formula(adjoints: Adjoints, node: Apply) -> None:
    """The Hadamard δ: one formula that adds up the outputs' terms, and applies the chain rule."""
    xp = Tracer()
    operands = xp.inputs(len(node.inputs))
    results = node.expression(xp, *operands)
    # The forward results are operands here, so f′ reads a = f(z) instead of computing it again.
    given = list(zip([*operands, *results], [*node.inputs, *node.outputs], strict=True))
    seeds = []
    for result, value in zip(results, node.outputs, strict=True):
        terms = xp.inputs(len(adjoints.terms[value]))
        given = [*zip(terms, adjoints.terms[value], strict=True), *given]
        seeds += [(result, term) for term in terms]

    # An operand of one unit is broadcast along the row, so its gradient is a sum along it.
    found = [
        (value, adjoint if value.width == node.width else xp.sum(adjoint))
        for value, adjoint in zip(node.inputs, pull_back(xp, seeds, operands), strict=True)
        if adjoint is not None
    ]
    deltas = adjoints.graph.apply_traced(xp, given, [adjoint for _, adjoint in found])
    for (value, _), delta in zip(found, deltas, strict=True):
        if value.width != node.width:
            delta, _ = adjoints.graph.split(delta, [1, node.width - 1])
        adjoints.terms[value].append(delta)


def _add_up(xp: Namespace, *terms: Quantity) -> tuple[Quantity]:
    return (functools.reduce(operator.add, terms),)
