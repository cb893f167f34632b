"""The operations of backpropagation one by one, each as a graph of its own.

A graph reads the arrays that have a row for each observation as "X" and "y".
"""

import functools
from typing import NamedTuple

from ..formulas.activations import ActivationFormula
from .builder import Builder
from .nodes import Backward, Forward, Graph, Read
from .slots import Role, Slot, constant, laid_out


class SingleOperation(NamedTuple):
    graph: Graph
    n_in: int
    n_out: int

    @property
    def slots(self) -> dict[str, Slot]:
        return _slots(self.n_in, self.n_out)


@functools.lru_cache(maxsize=64)
def forward(n_in: int, n_out: int, f: ActivationFormula) -> SingleOperation:
    """Z = X Wᵀ + b, and A = f(Z)."""
    graph = Builder()
    Z = graph.value(Forward("W", "b", inputs=(graph.value(Read("X"), n_in),)), n_out)
    (A,) = graph.apply(f.activate, Z)
    return SingleOperation(graph.finish({"Z": Z, "A": A}), n_in, n_out)


@functools.lru_cache(maxsize=64)
def delta(width: int, f: ActivationFormula) -> SingleOperation:
    """D = dA ⊙ f′(Z), where dA is X and Z is y."""
    graph = Builder()
    (D,) = graph.apply(f.delta_from_z, graph.value(Read("X"), width), graph.value(Read("y"), width))
    return SingleOperation(graph.finish({"D": D}), 1, width)


@functools.lru_cache(maxsize=64)
def backward(n_in: int, n_out: int) -> SingleOperation:
    """dA = D W, where D is X."""
    graph = Builder()
    dA = graph.value(Backward("W", inputs=(graph.value(Read("X"), n_out),)), n_in)
    return SingleOperation(graph.finish({"dA": dA}), n_in, n_out)


@functools.lru_cache(maxsize=64)
def reduce(n_in: int, n_out: int) -> SingleOperation:
    """Dᵀ A and Dᵀ 1 go to the gradient, where D is X and A is y."""
    graph = Builder()
    D, A = graph.value(Read("X"), n_out), graph.value(Read("y"), n_in)
    graph.reduce("W", D, A)
    graph.reduce("b", D)
    return SingleOperation(graph.finish({}), n_in, n_out)


@functools.lru_cache(maxsize=64)
def copy(width: int) -> SingleOperation:
    """Its result "copy" is X."""
    graph = Builder()
    return SingleOperation(graph.finish({"copy": graph.value(Read("X"), width)}), 1, width)


@functools.lru_cache(maxsize=64)
def _slots(n_in: int, n_out: int) -> dict[str, Slot]:
    shapes = {"W": (n_out, n_in), "b": (n_out,)}
    return laid_out(Slot(name, shape, Role.FREE, 0, constant(0)) for name, shape in shapes.items())
