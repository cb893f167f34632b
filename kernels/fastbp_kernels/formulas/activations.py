"""Activation functions f and their derivatives f′."""

from collections.abc import Callable
from dataclasses import dataclass

from . import Namespace, Value


@dataclass(frozen=True, eq=False)
class Activation:
    """`value(xp, z)` is f(z). `derivative(xp, z, a)` is f′(z), and may use a = f(z).

    A derivative that needs only `a` spares the fused paths from keeping Z. One of None marks a
    function of the whole row, which can only be the output that a loss is built around.
    The methods are the formulas that backends run.
    """

    name: str
    value: Callable[[Namespace, Value], Value]
    derivative: Callable[[Namespace, Value, Value], Value] | None
    gain: float = 1.0
    """Initial weights have variance 2 gain / (n_in + n_out)."""

    def activate(self, xp: Namespace, z: Value) -> tuple[Value]:
        return (self.value(xp, z),)

    def shift_and_activate(self, xp: Namespace, product: Value, b: Value) -> tuple[Value, Value]:
        z = product + b
        return z, self.value(xp, z)

    def delta(self, xp: Namespace, upstream: Value, z: Value, a: Value) -> tuple[Value]:
        assert self.derivative is not None
        return (upstream * self.derivative(xp, z, a),)

    def delta_from_z(self, xp: Namespace, upstream: Value, z: Value) -> tuple[Value]:
        return self.delta(xp, upstream, z, self.value(xp, z))


def sigmoid(xp: Namespace, z: Value) -> Value:
    return 1 / (1 + xp.exp(-z))


def softmax_parts(xp: Namespace, z: Value) -> tuple[Value, Value, Value]:
    """z less its row's maximum, the exponential of that, and the row's sum of those."""
    shifted = z - xp.max(z, axis=1, keepdims=True)
    odds = xp.exp(shifted)
    return shifted, odds, xp.sum(odds, axis=1, keepdims=True)


def softmax(xp: Namespace, z: Value) -> Value:
    _, odds, total = softmax_parts(xp, z)
    return odds / total


IDENTITY = Activation("identity", lambda xp, z: z, lambda xp, z, a: 1)
SIGMOID = Activation("sigmoid", sigmoid, lambda xp, z, a: a * (1 - a), gain=4)
TANH = Activation("tanh", lambda xp, z: xp.tanh(z), lambda xp, z, a: 1 - a * a)
RELU = Activation("relu", lambda xp, z: xp.maximum(z, 0), lambda xp, z, a: a > 0, gain=2)
SOFTMAX = Activation("softmax", softmax, None)

ELEMENTWISE = {f.name: f for f in (IDENTITY, SIGMOID, TANH, RELU)}
ACTIVATIONS = ELEMENTWISE | {SOFTMAX.name: SOFTMAX}
