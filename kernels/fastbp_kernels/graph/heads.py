"""Where backpropagation starts: a loss adds to the cost, and gives the first gradients."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from ..formulas import Namespace, Quantity
from ..formulas.activations import ActivationFormula
from ..formulas.derivatives import pull_back
from ..formulas.losses import TermwiseLoss
from ..formulas.rows import Reading, RowFormula
from .backprop import backpropagate
from .builder import Builder
from .jets import Stream, first, jets
from .nodes import Basis, Coefficient, Count, Node, Read, Value

Seeds: TypeAlias = list[tuple[Value, Value]]
"""Values, each with the cost's gradient by it."""


class Observed(NamedTuple):
    """Which arrays come with X."""

    y_width: int
    """The columns of y: 1 for class labels, and 0 if there is no y."""
    weighted: bool = False
    masked: bool = False


def termwise(
    graph: Builder,
    Z: Value,
    y: Value,
    loss: TermwiseLoss,
    output: ActivationFormula,
    observed: Observed,
) -> Seeds:
    """For a loss with a term for each target: D = ∂L/∂A ⊙ f′(Z)."""
    width = Z.width // loss.parts
    parts = graph.split(Z, [width] * loss.parts)

    def head(xp: Namespace, *operands: Quantity) -> tuple[Quantity, ...]:
        *zs, y, unit, mask, weight, scale, loss_scale = operands
        if observed.y_width != width:
            y = xp.maximum(1 - xp.abs(y - unit), 0)  # One-hot, and in the network's dtype.
        terms, *deltas = loss.terms(xp, *(zs if loss.built_in else [output.value(xp, *zs)]), y)
        if observed.masked:
            terms, *deltas = (xp.where(mask, x, 0) for x in (terms, *deltas))
        if not loss.built_in:
            deltas = [*output.delta_from_z(xp, *deltas, *zs)]
        return *(delta * (weight * scale) for delta in deltas), terms * (weight * loss_scale)

    units = graph.value(Count(0), width)
    mask = graph.value(Read("mask"), width) if observed.masked else graph.number(1)
    deltas = graph.apply(head, *parts, y, units, mask, *_factors(graph, observed), summed=True)
    return list(zip(parts, deltas, strict=True))


def rowwise(graph: Builder, X: Value, A: Value, formula: RowFormula, observed: Observed) -> Seeds:
    """For a loss that reads single numbers of the row, derivatives among them."""
    places = _derivatives(graph, X, A, formula)
    for reading in formula.readings:
        if reading.table == "y":
            places[reading] = graph.value(Read("y"), observed.y_width), reading.place[0]
        elif reading.table in ("x", "a"):
            places[reading] = X if reading.table == "x" else A, reading.place[0]
    columns = _columns(graph, [places[reading] for reading in formula.readings])
    varied = [i for i, reading in enumerate(formula.readings) if reading.table != "y"]
    targets = [i for i, reading in enumerate(formula.readings) if reading.table == "y"]

    def head(xp: Namespace, *operands: Quantity) -> tuple[Quantity, ...]:
        *numbers, weight, scale, loss_scale = operands
        (cost,) = formula.expression(xp, *numbers)
        found = pull_back(xp, [(cost, weight * scale)], [numbers[i] for i in varied])
        deltas = [0 if delta is None else delta for delta in found]
        # A target that is not finite must show in the cost, even if it is only compared.
        finiteness_checks = [numbers[i] - numbers[i] for i in targets]
        return *deltas, sum(finiteness_checks, cost) * (weight * loss_scale)

    deltas = graph.apply_in_pieces(head, *columns, *_factors(graph, observed))
    return [(columns[i], delta) for i, delta in zip(varied, deltas, strict=True)]


def gradient_by_inputs(graph: Builder, nodes: Sequence[Node], X: Value, A: Value, k: int) -> Value:
    """∂a_k/∂X in reverse mode, which costs one pass however many inputs there are."""
    return backpropagate(graph, nodes, [(A, graph.value(Basis(k), A.width))]).of(X)


def _factors(graph: Builder, observed: Observed) -> list[Value]:
    """Each row's weight, the factor of δ, and the factor of the loss."""
    weight = graph.value(Read("weights"), 1) if observed.weighted else graph.number(1)
    return [weight, graph.value(Coefficient("scale"), 1), graph.value(Coefficient("loss_scale"), 1)]


def _derivatives(
    graph: Builder, X: Value, A: Value, formula: RowFormula
) -> dict[Reading, tuple[Value, int]]:
    """For each derivative that is read, the value that has it and its column there."""
    network, streams = list(graph.nodes), dict[Reading, Stream]()
    for reading in formula.readings:
        if reading.table == "d2a":
            streams[reading] = (reading.place[1:],)
        elif reading.table == "laplacian":
            streams[reading] = tuple((i, i) for i in range(X.width))
    second = list(streams.values())

    # Forward mode takes a pass for each input, and reverse mode one for each output. A first
    # derivative is free if a second derivative needs it anyway.
    free = {i for stream in second for pair in stream for i in pair}
    others = [(k, i) for k, i in formula.indices("da") if i not in free]
    outputs = sorted({k for k, _ in others})
    if len(outputs) >= len({i for _, i in others}):
        outputs = []
    reverse = {k: gradient_by_inputs(graph, network, X, A, k) for k in outputs}
    places = {}
    for k, i in formula.indices("da"):
        if k in reverse:
            places[Reading("da", (k, i))] = reverse[k], i
        else:
            streams[Reading("da", (k, i))] = first(i)

    found = jets(graph, network, X, streams.values())[A]
    if any(stream not in found for stream in second):
        raise ValueError(
            "the loss reads second derivatives, but this network is piecewise linear, so they are "
            'zero: use a smooth activation, such as "tanh", "gelu" or "sin"'
        )
    for reading, stream in streams.items():
        places[reading] = found.get(stream) or graph.zeros(A.width), reading.place[0]
    return places


def _columns(graph: Builder, places: Sequence[tuple[Value, int]]) -> list[Value]:
    """Each (value, column) as a value of its own. One split of a value serves all its columns."""
    cuts: defaultdict[Value, set[int]] = defaultdict(set)
    for value, column in places:
        cuts[value] |= {0, column, column + 1, value.width}
    pieces: dict[tuple[Value, int], Value] = {}
    for value, unordered in cuts.items():
        edges = sorted(unordered)
        parts = graph.split(value, [stop - start for start, stop in pairwise(edges)])
        pieces |= {(value, start): part for start, part in zip(edges, parts, strict=False)}
    return [pieces[place] for place in places]
