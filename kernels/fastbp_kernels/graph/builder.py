"""Adds nodes to a list, and in the end keeps those that a result or the gradient needs."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from ..formulas import Formula, Quantity
from ..formulas.tracing import COMPARISONS, Symbol, Tracer, ancestors, lowered
from .indexing import Indexing
from .nodes import (
    Apply,
    Basis,
    Count,
    Graph,
    Join,
    Node,
    Parameter,
    Read,
    Reduce,
    Scatter,
    Split,
    Value,
)

LONGEST_FORMULA, PIECE = 1000, 240
"""In instructions. A compiler's time grows faster than a formula does, so a longer one is cut into
pieces. Their length has many divisors, so that the pieces of a sum over outputs are often alike."""


class Builder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._numbers = itertools.count()
        self._known: dict[tuple[Node, int], Value] = {}
        self._reduced: set[str] = set()

    def add(self, node: Node, *widths: int, varies: bool = True) -> tuple[Value, ...]:
        """Add the node, with new outputs of these widths."""
        outputs = tuple(Value(next(self._numbers), width, varies) for width in widths)
        self.nodes.append(replace(node, outputs=outputs))
        return outputs

    def value(self, node: Node, width: int) -> Value:
        """The node's only output. The node is added unless the graph already has an equal one."""
        if (node, width) not in self._known:
            varies = bool(node.inputs) or isinstance(node, Read | Basis)
            (self._known[node, width],) = self.add(node, width, varies=varies)
        return self._known[node, width]

    def number(self, number: float) -> Value:
        return self.value(Count(number), 1)

    def zeros(self, width: int) -> Value:
        return self.value(Basis(None), width)

    def split(self, value: Value, widths: Sequence[int]) -> tuple[Value, ...]:
        return (value,) if len(widths) == 1 else self.add(Split(inputs=(value,)), *widths)

    def join(self, values: Sequence[Value]) -> Value:
        width = sum(value.width for value in values)
        return values[0] if len(values) == 1 else self.value(Join(inputs=tuple(values)), width)

    def columns(self, places: Sequence[tuple[Value, int]]) -> list[Value]:
        """Each (value, column) as a value of its own. A value is split only once."""
        cuts: defaultdict[Value, set[int]] = defaultdict(set)
        for value, column in places:
            cuts[value] |= {0, column, column + 1, value.width}
        pieces: dict[tuple[Value, int], Value] = {}
        for value, unordered in cuts.items():
            edges = sorted(unordered)
            parts = self.split(value, [stop - start for start, stop in itertools.pairwise(edges)])
            pieces |= {(value, start): part for start, part in zip(edges, parts, strict=False)}
        return [pieces[place] for place in places]

    def row_sums(self, formula: Callable[..., Quantity], *operands: Value) -> Value:
        """One column, with the sum along each row of `formula(xp, *operands)`."""
        (sums,) = self.apply(lambda xp, *symbols: (xp.sum(formula(xp, *symbols)),), *operands)
        return self.columns([(sums, 0)])[0]

    def reduce(self, slot: str, *inputs: Value) -> None:
        self.add(Reduce(slot, adds=slot in self._reduced, inputs=inputs))
        self._reduced.add(slot)

    def scatter(self, slot: str, indexing: Indexing, X: Value, D: Value) -> None:
        self.add(Scatter(slot, indexing, adds=slot in self._reduced, inputs=(X, D)))
        self._reduced.add(slot)

    def apply(self, formula: Formula, *operands: Value, summed: bool = False) -> list[Value]:
        """Add a formula, and return its results. With `summed`, the last goes to the cost."""
        xp = Tracer()
        symbols = xp.inputs(len(operands))
        given = list(zip(symbols, operands, strict=True))
        return self.apply_traced(xp, given, formula(xp, *symbols), summed)

    def apply_in_pieces(
        self, formula: Formula, *operands: Value, summed: bool = False
    ) -> list[Value]:
        """As `apply`, for an elementwise formula that may be very long."""
        xp = Tracer()
        symbols = xp.inputs(len(operands))
        given = list(zip(symbols, operands, strict=True))
        results = [xp.number(result) for result in formula(xp, *symbols)]
        for piece in _cuts(xp, len(operands), [result.index for result in results]):
            given += zip(piece, self.apply_traced(xp, given, piece), strict=True)
        return self.apply_traced(xp, given, results, summed)

    def apply_traced(
        self,
        xp: Tracer,
        given: Sequence[tuple[Symbol, Value]],
        results: Sequence[Quantity],
        summed: bool = False,
    ) -> list[Value]:
        """As `apply`, for `results` that `xp` has traced already from the symbols of `given`."""
        width = max(value.width for _, value in given)
        indices = [xp.number(result).index for result in results]
        terms = [indices.pop()] if summed else []
        # A result that merely repeats an operand, or another result, needs no new value.
        values = {symbol.index: value for symbol, value in reversed(given) if _fills(value, width)}
        new = list(dict.fromkeys(index for index in indices if index not in values))
        if new or terms:
            node = _formula_node(xp, given, [*new, *terms], width, summed)
            values.update(zip(new, self.add(node, *[width] * len(new)), strict=True))
        return [values[index] for index in indices]

    def finish(self, results: Mapping[str, Value]) -> Graph:
        needed, kept = set(results.values()), []
        for node in reversed(self.nodes):
            has_effect = isinstance(node, Reduce | Scatter) or (
                isinstance(node, Apply) and node.summed
            )
            if has_effect or needed.intersection(node.outputs):
                kept.append(_only(needed, node) if isinstance(node, Apply) else node)
                needed.update(kept[-1].inputs)
        return Graph(tuple(reversed(kept)), dict(results))

    def parameter(self, slot: str, width: int) -> Value:
        return self.value(Parameter(slot), width)


def _fills(value: Value, width: int) -> bool:
    return value.varies and value.width == width


def _cuts(xp: Tracer, arity: int, results: list[int]) -> Iterator[list[Symbol]]:
    """For each piece of a long formula but the last, the values that it hands to later pieces."""
    order = ancestors(xp.instructions, results, range(arity))
    if len(order) <= LONGEST_FORMULA:
        return
    # Constants and comparisons are not stored. Each piece that reads one computes it again.
    repeated = {i for i in order if xp.instructions[i].op in {"constant", *COMPARISONS}}
    last_reader = dict.fromkeys(results, len(xp.instructions))
    for index in reversed(order):
        reader = last_reader[index] if index in repeated else index
        for operand in xp.instructions[index].operands:
            last_reader[operand] = max(reader, last_reader.get(operand, 0))
    for stop in range(PIECE, len(order), PIECE):
        piece = order[stop - PIECE : stop]
        yield [Symbol(xp, i) for i in piece if last_reader[i] > piece[-1] and i not in repeated]


def _formula_node(
    xp: Tracer, given: Sequence[tuple[Symbol, Value]], wanted: list[int], width: int, summed: bool
) -> Apply:
    """A node with only the operands that it reads, and at least one of the result's shape."""
    values = {symbol.index: value for symbol, value in reversed(given)}
    read = set(wanted).union(
        *(xp.instructions[i].operands for i in ancestors(xp.instructions, wanted, values))
    )
    places = [i for i in dict.fromkeys(symbol.index for symbol, _ in given) if i in read]
    if not any(_fills(values[i], width) for i in places):
        places.insert(0, next(i for i, value in values.items() if _fills(value, width)))
    expression = xp.expression([Symbol(xp, i) for i in places], [Symbol(xp, i) for i in wanted])
    return Apply(expression, width, summed, inputs=tuple(values[i] for i in places))


def _only(needed: set[Value], node: Apply) -> Apply:
    """The node with its formula lowered for the backends, and only the outputs that are needed."""
    xp = Tracer()
    symbols = xp.inputs(len(node.inputs))
    results = [symbol.index for symbol in lowered(node.expression)(xp, *symbols)]
    kept = {value: i for value, i in zip(node.outputs, results, strict=False) if value in needed}
    wanted = [*kept.values(), *results[len(node.outputs) :]]
    given = list(zip(symbols, node.inputs, strict=True))
    return replace(_formula_node(xp, given, wanted, node.width, node.summed), outputs=tuple(kept))
