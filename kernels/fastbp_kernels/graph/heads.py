"""Where backpropagation starts: a loss adds to the cost, and gives the first gradients."""

from collections.abc import Sequence
from typing import NamedTuple

from ..formulas import Namespace, Quantity
from ..formulas.activations import ActivationFormula
from ..formulas.derivatives import pull_back
from ..formulas.losses import TermwiseLoss
from ..formulas.rows import DERIVATIVES, Reading, RowFormula
from .backprop import backpropagate
from .builder import Builder
from .jets import Stream, first, jets
from .layers import ForwardPass
from .nodes import Basis, Coefficient, Count, Node, Read, Value


class Head(NamedTuple):
    seeds: list[tuple[Value, Value]]
    """Values, each with the cost's gradient by it."""
    terms: Value
    """Along each row they add up to its L, with no weight."""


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
) -> Head:
    """For a loss with a term for each target: D = ∂L/∂A ⊙ f′(Z)."""
    width = Z.width // loss.parts
    parts = graph.split(Z, [width] * loss.parts)

    def head(xp: Namespace, *operands: Quantity) -> tuple[Quantity, ...]:
        *zs, y, unit, mask, weight, scale, loss_scale = operands
        if observed.y_width != width:
            y = xp.maximum(1 - xp.abs(y - unit), 0)  # One-hot, and in the network's dtype.
        if loss.smoothing:
            y = y * (1 - loss.smoothing) + loss.smoothing / width
        terms, *deltas = loss.terms(xp, *(zs if loss.built_in else [output.value(xp, *zs)]), y)
        if observed.masked:
            terms, *deltas = (xp.where(mask, x, 0) for x in (terms, *deltas))
        if not loss.built_in:
            deltas = [*output.delta_from_z(xp, *deltas, *zs)]
        return terms, *(delta * (weight * scale) for delta in deltas), terms * (weight * loss_scale)

    units = graph.value(Count(0), width)
    mask = graph.value(Read("mask"), width) if observed.masked else graph.number(1)
    factors = _factors(graph, observed)
    terms, *deltas = graph.apply(head, *parts, y, units, mask, *factors, summed=True)
    return Head(list(zip(parts, deltas, strict=True)), terms)


def rowwise(network: ForwardPass, A: Value, formula: RowFormula, observed: Observed) -> Head:
    """For a loss that reads single numbers of the row, derivatives among them."""
    graph, X = network.graph, network.X
    places = _derivatives(graph, X, A, formula)
    for reading in formula.readings:
        if reading.table == "y":
            places[reading] = graph.value(Read("y"), observed.y_width), reading.place[0]
        elif reading.table in ("x", "a"):
            places[reading] = X if reading.table == "x" else A, reading.place[0]
        elif reading.table == "constants":
            places[reading] = network.constant(*reading.place), 0
    columns = graph.columns([places[reading] for reading in formula.readings])
    varied = [i for i, reading in enumerate(formula.readings) if reading.table != "y"]
    targets = [i for i, reading in enumerate(formula.readings) if reading.table == "y"]

    def head(xp: Namespace, *operands: Quantity) -> tuple[Quantity, ...]:
        *numbers, weight, scale, loss_scale, _ = operands
        (cost,) = formula.expression(xp, *numbers)
        found = pull_back(xp, [(cost, weight * scale)], [numbers[i] for i in varied])
        deltas = [0 if delta is None else delta for delta in found]
        # A target that is not finite must show in the cost, even if it is only compared.
        finiteness_checks = [numbers[i] - numbers[i] for i in targets]
        return cost, *deltas, sum(finiteness_checks, cost) * (weight * loss_scale)

    # A formula needs an operand with a value for each row, and a loss may read only constants.
    rows = next((column for column in columns if column.varies), None) or graph.columns([(X, 0)])[0]
    factors = _factors(graph, observed)
    cost, *deltas = graph.apply_in_pieces(head, *columns, *factors, rows, summed=True)
    return Head([(columns[i], delta) for i, delta in zip(varied, deltas, strict=True)], cost)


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
        if reading.table in DERIVATIVES[1:]:
            streams[reading] = (reading.place[1:],)
        elif reading.table == "laplacian":
            streams[reading] = tuple((i, i) for i in range(X.width))
    higher = list(streams.values())

    # Forward mode takes a pass for each input, and reverse mode one for each output. A first
    # derivative is free if a higher derivative needs it anyway.
    free = {i for stream in higher for term in stream for i in term}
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
    if order := min((len(stream[0]) for stream in higher if stream not in found), default=0):
        shape = "linear" if order == 2 else "a polynomial of lower degree"
        raise ValueError(
            f"the loss reads derivatives of order {order}, but this network is piecewise {shape}, "
            'so they are zero: use a smooth activation, such as "tanh", "gelu" or "sin"'
        )
    for reading, stream in streams.items():
        places[reading] = found.get(stream) or graph.zeros(A.width), reading.place[0]
    return places
