"""Losses, and the output δ that each gives behind an output activation."""

from collections.abc import Callable
from dataclasses import dataclass

from . import Namespace, Value
from .activations import ELEMENTWISE, SIGMOID, SOFTMAX, Activation, softmax_parts


@dataclass(frozen=True, eq=False)
class Loss:
    """`terms(xp, x, y)` gives each output's term of L, and ∂L/∂x.

    x is the output A, or with `from_logits` it is Z: the loss then has its one output activation
    built in, and stays finite where that saturates.
    """

    name: str
    terms: Callable[[Namespace, Value, Value], tuple[Value, Value]]
    outputs: tuple[Activation, ...]
    """The output activations that make sense. The first is the default."""
    from_logits: bool = False
    targets_are_probabilities: bool = False
    takes_labels: bool = False


def squared_error(xp: Namespace, a: Value, y: Value) -> tuple[Value, Value]:
    error = a - y
    return 0.5 * error * error, error


def logistic(xp: Namespace, z: Value, y: Value) -> tuple[Value, Value]:
    # With both tails in hand, neither L nor δ cancels on a confident, correct row.
    odds = xp.exp(-xp.abs(z))
    tail, positive = odds / (1 + odds), z > 0
    terms = z * xp.where(positive, 1 - y, -y) + xp.log1p(odds)
    return terms, xp.where(positive, (1 - y) - tail, tail - y)


def cross_entropy(xp: Namespace, z: Value, y: Value) -> tuple[Value, Value]:
    shifted, odds, total = softmax_parts(xp, z)
    # Σy is 1 for proper targets. Keeping it makes δ the exact gradient for rounded ones too.
    mass = xp.sum(y, axis=1, keepdims=True)
    return y * (xp.log(total) - shifted), odds * (mass / total) - y


LOSSES = {
    loss.name: loss
    for loss in (
        Loss("squared_error", squared_error, tuple(ELEMENTWISE.values())),
        Loss("logistic", logistic, (SIGMOID,), from_logits=True, targets_are_probabilities=True),
        Loss(
            "cross_entropy",
            cross_entropy,
            (SOFTMAX,),
            from_logits=True,
            targets_are_probabilities=True,
            takes_labels=True,
        ),
    )
}


@dataclass(frozen=True)
class Head:
    """The formula that takes the last layer's Z to its δ and its terms of the loss.

    `weight` is each row's sample weight, `scale` multiplies δ, and `tally` the loss. With
    `labels`, y is each row's class, which is matched against `unit`, each output's index.
    """

    loss: Loss
    output: Activation
    labels: bool

    def __call__(
        self,
        xp: Namespace,
        z: Value,
        y: Value,
        unit: Value,
        weight: Value,
        scale: Value,
        tally: Value,
    ) -> tuple[Value, Value]:
        if self.labels:
            y = xp.maximum(1 - xp.abs(y - unit), 0)  # One-hot, and in the network's dtype.
        if self.loss.from_logits:
            terms, delta = self.loss.terms(xp, z, y)
        else:
            a = self.output.value(xp, z)
            terms, upstream = self.loss.terms(xp, a, y)
            (delta,) = self.output.delta(xp, upstream, z, a)
        return delta * (weight * scale), terms * (weight * tally)
