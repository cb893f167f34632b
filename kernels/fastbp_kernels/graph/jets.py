"""Forward mode: one walk over the nodes, which carries derivatives by X beside each value.

Each derivative is a stream of values of its own, and costs about one more forward pass.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from ..formulas.derivatives import push_forward
from ..formulas.tracing import Symbol, Tracer
from .builder import Builder
from .indexing import Corners
from .nodes import Apply, Backward, Basis, Forward, Join, Lookup, Node, Split, Value

Stream: TypeAlias = tuple[tuple[int, ...], ...]
"""A sum of derivatives, each given by its one or two columns of X. So ((2,),) is ∂/∂x₂, and
((0, 0), (1, 1)) is the Laplacian of two inputs, which is one stream however many they are."""

Jets: TypeAlias = defaultdict[Value, dict[Stream, Value]]
"""Each value's derivatives. One that is zero whatever the weights are is left out."""


def first(i: int) -> Stream:
    return ((i,),)


def is_first(stream: Stream) -> bool:
    return len(stream[0]) == 1


def jets(graph: Builder, nodes: Sequence[Node], X: Value, wanted: Iterable[Stream]) -> Jets:
    """Add the `wanted` streams of every value, and the first derivatives that they depend on."""
    wanted = list(wanted)
    columns = sorted({i for stream in wanted for term in stream for i in term})
    streams = list(dict.fromkeys([*map(first, columns), *wanted]))
    found: Jets = defaultdict(dict)
    found[X] = {first(i): graph.value(Basis(i), X.width) for i in columns}
    for node in nodes:
        if not any(found[value] for value in node.inputs):
            continue
        if isinstance(node, Apply):
            _through_formula(graph, node, streams, found)
            continue
        if isinstance(node, Lookup):
            found[node.outputs[0]] = _through_lookup(graph, node, streams)
            continue
        for stream in streams:
            if any(stream in found[value] for value in node.inputs):
                inputs = [found[v].get(stream) or graph.zeros(v.width) for v in node.inputs]
                for value, change in zip(node.outputs, _linear(graph, node, inputs), strict=True):
                    found[value][stream] = change
    return found


def _linear(graph: Builder, node: Node, inputs: list[Value]) -> tuple[Value, ...]:
    """A derivative goes through a linear node as a value does, but without the bias."""
    assert isinstance(node, Forward | Backward | Split | Join)
    node = replace(node, b=None) if isinstance(node, Forward) else node
    return graph.add(replace(node, inputs=tuple(inputs)), *(v.width for v in node.outputs))


def _through_lookup(graph: Builder, node: Lookup, streams: list[Stream]) -> dict[Stream, Value]:
    """A lookup reads X itself, so each derivative is a lookup with differentiated weights."""
    if not isinstance(indexing := node.indexing, Corners):
        return {}
    changes = {}
    for stream in streams:
        terms = [
            graph.value(replace(node, indexing=differentiated, outputs=()), node.outputs[0].width)
            for columns in stream
            if (differentiated := indexing.differentiated(*columns))
        ]
        if terms:
            (changes[stream],) = graph.apply(lambda xp, *terms: (sum(terms[1:], terms[0]),), *terms)
    return changes


def _through_formula(graph: Builder, node: Apply, streams: list[Stream], found: Jets) -> None:
    """One formula for all the streams, so that f′ and f″ are computed once."""
    xp = Tracer()
    operands = xp.inputs(len(node.inputs))
    results = node.expression(xp, *operands)
    given = list(zip([*operands, *results], [*node.inputs, *node.outputs], strict=True))

    changes: defaultdict[Stream, list[tuple[Symbol, Symbol]]] = defaultdict(list)
    for operand, value in zip(operands, node.inputs, strict=True):
        for stream, change in found[value].items():
            (symbol,) = xp.inputs(1)
            given.append((symbol, change))
            changes[stream].append((operand, symbol))

    # Every stream has the term f′ dz. A second derivative also has f″ dzᵢ dzⱼ for each (i, j).
    linear = {stream: push_forward(xp, changes[stream], results) for stream in streams}
    totals = {}
    for stream in streams:
        pairs = () if is_first(stream) else stream
        curvatures = [push_forward(xp, changes[first(j)], linear[first(i)]) for i, j in pairs]
        for value, terms in zip(
            node.outputs, zip(linear[stream], *curvatures, strict=True), strict=True
        ):
            if present := [term for term in terms if term is not None]:
                totals[value, stream] = functools.reduce(operator.add, present)

    values = graph.apply_traced(xp, given, list(totals.values()))
    for (value, stream), change in zip(totals, values, strict=True):
        found[value][stream] = change
