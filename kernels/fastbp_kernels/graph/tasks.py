"""The graphs that engines run: a prediction, a gradient, and a trace."""

import functools

from ..formulas.rows import RowwiseLoss
from .backprop import backpropagate
from .builder import Builder
from .heads import Head, Observed, gradient_by_inputs, rowwise, termwise
from .jets import first, jets
from .layers import ForwardPass, Scaling
from .nodes import Forward, Graph, Read, Reduce, Scatter, Value
from .plan import Plan
from .slots import merged_ranges


@functools.lru_cache(maxsize=256)
def prediction(plan: Plan) -> Graph:
    """The graph of a prediction. Its result "out" has all that the plan's query asks for."""
    network, (logits, reverse, forward) = _forward_pass(plan), plan.query
    graph, X = network.graph, network.X
    A = network.As[-1] if logits else _output(network, plan)
    nodes = list(graph.nodes)
    results = [gradient_by_inputs(graph, nodes, X, A, k) for k in reverse] or [A]
    if forward:
        found = jets(graph, list(graph.nodes), X, map(first, forward))
        results = [found[v].get(first(i)) or graph.zeros(v.width) for v in results for i in forward]
    return graph.finish({"out": graph.join(results)})


@functools.lru_cache(maxsize=256)
def gradient(plan: Plan, observed: Observed, inputs: bool = False) -> Graph:
    """The graph of the cost and its gradient. With `inputs`, its result "dX" is ∂J/∂X.

    If the plan is `forward_only` there is no backward pass, and its result is each row's "L"
    instead.
    """
    network = _forward_pass(plan, plan.dropout)
    graph, (seeds, terms) = network.graph, _head(network, plan, observed)
    if plan.forward_only:
        return graph.finish({"L": graph.row_sums(lambda xp, x: x, terms)} if inputs else {})
    adjoints = backpropagate(graph, list(graph.nodes), seeds, set(plan.learning))
    return graph.finish({"dX": adjoints.of(network.X)} if inputs else {})


@functools.lru_cache(maxsize=16)
def trace(plan: Plan, observed: Observed | None) -> Graph:
    """The graph of each layer's "Z0", "A0" and so on. With `observed` it also gives "D0" and on."""
    network = _forward_pass(plan)
    groups = {"Z": network.Zs[1:], "A": [*network.As[1:-1], _output(network, plan)]}
    if observed is not None:
        seeds, _ = _head(network, plan, observed)
        adjoints = backpropagate(network.graph, list(network.graph.nodes), seeds)
        groups["D"] = list(map(adjoints.of, groups["Z"]))
    results = {f"{name}{i}": v for name, values in groups.items() for i, v in enumerate(values)}
    return network.graph.finish(results)


def usual_rows(plan: Plan) -> Observed:
    """The arrays of a typical call: only y, which has class labels if the loss takes them."""
    if isinstance(loss := plan.loss, RowwiseLoss):
        return Observed(loss.formula.targets_read if loss.formula else plan.n_out)
    return Observed(1 if loss.takes_labels else plan.n_out // loss.parts)


def unreached(plan: Plan, graph: Graph) -> tuple[range, ...]:
    """The parts of the gradient that the graph does not write to, which are zero."""
    written = {node.slot for node in graph.nodes if isinstance(node, Reduce | Scatter)}
    return merged_ranges(slot for name, slot in plan.slots.items() if name not in written)


def needs_only_nonzeros(plan: Plan, observed: Observed | None) -> bool:
    """Whether only one dense layer reads X, in a prediction or with `observed` in a gradient."""
    if plan.query.reverse or plan.query.forward:
        return False
    loss = plan.loss
    if (
        observed is not None
        and isinstance(loss, RowwiseLoss)
        and loss.traced(observed.y_width).reads_inputs
    ):
        return False
    graph = prediction(plan)
    first, *others = graph.readers(graph.reads["X"])
    return not others and isinstance(first, Forward) and plan.slots[first.W] in plan.matrices


def _forward_pass(plan: Plan, rates: tuple[float, ...] = ()) -> ForwardPass:
    return ForwardPass(plan.n_in, plan.entries, rates, plan.sparse, plan.constants)


def _output(network: ForwardPass, plan: Plan) -> Value:
    return network.graph.apply(plan.output.activate, network.As[-1])[0]


def _head(network: ForwardPass, plan: Plan, observed: Observed) -> Head:
    graph, loss = network.graph, plan.loss
    if isinstance(loss, RowwiseLoss):
        return rowwise(network, _output(network, plan), loss.traced(observed.y_width), observed)
    Z, y = network.As[-1], graph.value(Read("y"), observed.y_width)
    if network.scaling and loss.standardises:
        Z, y = network.scaling.Z, _standardised(graph, y, network.scaling)
    return termwise(graph, Z, y, loss, plan.output, observed)


def _standardised(graph: Builder, y: Value, scaling: Scaling) -> Value:
    """A Gaussian loss has two outputs for each target, and the first have the target's scale."""
    parts = scaling.Z.width // y.width
    (repeated,) = graph.apply(
        lambda xp, y, mean, spread: ((y - mean) / spread,),
        graph.join([y] * parts),
        scaling.mean,
        scaling.spread,
    )
    return graph.split(repeated, [y.width] * parts)[0]
