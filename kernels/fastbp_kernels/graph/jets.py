"""Forward mode: one walk over the nodes, which carries derivatives by X beside each value.

Each derivative is a stream of values of its own, and costs about one more forward pass.
"""

import functools
import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from ..formulas.derivatives import push_forward
from ..formulas.tracing import Symbol, Tracer
from .builder import Builder
from .indexing import Corners
from .nodes import Apply, Backward, Basis, Forward, Join, Lookup, Node, Split, Value

Stream: TypeAlias = tuple[tuple[int, ...], ...]
"""A sum of derivatives, each given by its columns of X, in order. So ((2,),) is ∂/∂x₂, and
((0, 0), (1, 1)) is the Laplacian of two inputs, which is one stream however many they are."""

Jets: TypeAlias = defaultdict[Value, dict[Stream, Value]]
"""Each value's derivatives. One that is zero whatever the weights are is left out."""


def first(i: int) -> Stream:
    return ((i,),)


def jets(graph: Builder, nodes: Sequence[Node], X: Value, wanted: Iterable[Stream]) -> Jets:
    """Add the `wanted` streams of every value, and the lower derivatives that they depend on."""
    wanted = list(wanted)
    columns = sorted({i for stream in wanted for term in stream for i in term})
    lower = sorted({part for stream in wanted for parts in _terms(stream) for part in parts})
    streams = list(dict.fromkeys([*map(first, columns), *lower, *wanted]))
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
    """Each derivative is a lookup with differentiated weights.

    A lookup reads X itself, or a grid's columns of it moved from their bounds into the unit cube.
    """
    if not isinstance(indexing := node.indexing, Corners):
        return {}
    changes, width = {}, node.outputs[0].width
    for stream in streams:
        terms = {
            graph.value(replace(node, indexing=differentiated, outputs=()), width): columns
            for columns in stream
            if (differentiated := indexing.differentiated(*columns))
        }
        if terms:
            factors = [1 / math.prod(map(indexing.extent, columns)) for columns in terms.values()]
            (changes[stream],) = graph.apply(functools.partial(_weighted_sum, factors), *terms)
    return changes


def _weighted_sum(factors: Sequence[float], xp: Tracer, *terms: Symbol) -> tuple[Symbol]:
    return (functools.reduce(operator.add, map(operator.mul, terms, factors)),)


def _through_formula(graph: Builder, node: Apply, streams: list[Stream], found: Jets) -> None:
    """One formula for all the streams, so that f′, f″ and so on are computed once."""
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

    @functools.cache
    def along(directions: tuple[Stream, ...]) -> Sequence[Symbol | None]:
        """The results, differentiated once along each of these derivatives of the operands."""
        if not directions:
            return results
        return push_forward(xp, changes[directions[-1]], along(directions[:-1]))

    totals: dict[tuple[Value, Stream], Symbol] = {}
    for stream in streams:
        for directions, count in _terms(stream).items():
            for value, term in zip(node.outputs, along(directions), strict=True):
                if term is not None:
                    total = totals.get((value, stream))
                    totals[value, stream] = term * count if total is None else total + term * count

    values = graph.apply_traced(xp, given, list(totals.values()))
    for (value, stream), change in zip(totals, values, strict=True):
        found[value][stream] = change


def _terms(stream: Stream) -> Counter[tuple[Stream, ...]]:
    """The terms of Faà di Bruno's formula for a stream of f(z), and how often each occurs.

    A term lists the streams of z that multiply one derivative of f. So the second derivative
    f′ zᵢⱼ + f″ zᵢ zⱼ has the terms (zᵢⱼ,) and (zᵢ, zⱼ). A sum of derivatives has one term with f′.
    """
    terms = Counter[tuple[Stream, ...]]([(stream,)])
    for parts in itertools.chain.from_iterable(map(_partitions, stream)):
        if len(parts) > 1:
            # With the lowest orders first, terms share the most work.
            terms[tuple((part,) for part in sorted(parts, key=lambda part: (len(part), part)))] += 1
    return terms


def _partitions(columns: tuple[int, ...]) -> Iterator[list[tuple[int, ...]]]:
    """Every way to divide the columns into groups, each of which keeps their order."""
    if not columns:
        yield []
        return
    for groups in _partitions(columns[:-1]):
        yield [*groups, columns[-1:]]
        for i, group in enumerate(groups):
            yield [*groups[:i], group + columns[-1:], *groups[i + 1 :]]
