"""The built-in losses. Each gives its terms together with their derivatives."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from . import Namespace, Quantity
from .activations import EXP, IDENTITY, SIGMOID, SOFTMAX, ActivationFormula, softmax_parts


@dataclass(frozen=True, eq=False)
class TermwiseLoss:
    """A loss with a term for each target."""

    name: str
    terms: Callable[..., tuple[Quantity, ...]]
    """`terms(xp, x, y)` gives each target's term of L, and ∂L/∂x. x is the output layer's A."""
    built_in: ActivationFormula | None = None
    """An output activation that is part of the loss. x is then Z, so that L stays finite where the
    activation saturates."""
    largest_target: float | None = None
    """If this is set, every target must be between 0 and this."""
    takes_labels: bool = False
    """Whether y may be one column of class labels."""
    standardises: bool = True
    """Whether, behind a last layer that scales, it is taken on the standardised targets."""
    parts: int = 1
    """How many outputs each target has. `terms` takes an x and gives a derivative for each."""
    smoothing: float = 0.0
    """The share of each row's targets that is spread evenly over all of them."""


def squared_error(xp: Namespace, a: Quantity, y: Quantity) -> tuple[Quantity, Quantity]:
    error = a - y
    return 0.5 * error * error, error


def logistic(xp: Namespace, z: Quantity, y: Quantity) -> tuple[Quantity, Quantity]:
    # Each sign of z has its own form, so that nothing cancels on a confident, correct row.
    odds = xp.exp(-xp.abs(z))
    tail, positive = odds / (1 + odds), z > 0
    terms = z * xp.where(positive, 1 - y, -y) + xp.log1p(odds)
    return terms, xp.where(positive, (1 - y) - tail, tail - y)


def cross_entropy(xp: Namespace, z: Quantity, y: Quantity) -> tuple[Quantity, Quantity]:
    shifted, odds, total = softmax_parts(xp, z)
    # Σy is 1 for proper targets. Keeping it makes δ the exact gradient for rounded ones too.
    y_sum = xp.sum(y, axis=1, keepdims=True)
    return y * (xp.log(total) - shifted), odds * (y_sum / total) - y


def poisson(xp: Namespace, z: Quantity, y: Quantity) -> tuple[Quantity, Quantity]:
    mean = xp.exp(z)
    return mean - y * z, mean - y


def gaussian(
    xp: Namespace, mean: Quantity, log_variance: Quantity, y: Quantity
) -> tuple[Quantity, Quantity, Quantity]:
    derivative = (mean - y) * xp.exp(-log_variance)
    surprise = derivative * (mean - y)
    return 0.5 * (log_variance + surprise), derivative, 0.5 - 0.5 * surprise


def pinball(
    over: float, under: float, xp: Namespace, a: Quantity, y: Quantity
) -> tuple[Quantity, Quantity]:
    """Each unit of error costs `over` above the target, and `under` below it."""
    error = a - y
    derivative = xp.where(error > 0, over, 0) - xp.where(error < 0, under, 0)
    return derivative * error, derivative


@functools.lru_cache
def quantile(level: float) -> TermwiseLoss:
    return TermwiseLoss("quantile", functools.partial(pinball, 1 - level, level))


@functools.lru_cache
def huber(delta: float, standardises: bool) -> TermwiseLoss:
    def terms(xp: Namespace, a: Quantity, y: Quantity) -> tuple[Quantity, Quantity]:
        error = a - y
        derivative = xp.minimum(xp.maximum(error, -delta), delta)
        return derivative * (error - 0.5 * derivative), derivative

    return TermwiseLoss("huber", terms, standardises=standardises)


LOSSES = {
    loss.name: loss
    for loss in (
        TermwiseLoss("squared_error", squared_error),
        TermwiseLoss("absolute_error", functools.partial(pinball, 1, 1)),
        huber(1.0, True),
        quantile(0.5),
        TermwiseLoss("gaussian", gaussian, IDENTITY, parts=2),
        TermwiseLoss("poisson", poisson, EXP, largest_target=math.inf),
        TermwiseLoss("logistic", logistic, SIGMOID, largest_target=1),
        TermwiseLoss("cross_entropy", cross_entropy, SOFTMAX, largest_target=1, takes_labels=True),
    )
}
UPSTREAM = TermwiseLoss("upstream", lambda xp, a, dA: (a * dA, dA), standardises=False)
"""The loss for a backward pass from a given ∂L/∂A, which is passed in place of y."""


@functools.lru_cache
def smoothed_cross_entropy(smoothing: float) -> TermwiseLoss:
    plain = LOSSES["cross_entropy"]
    return replace(plain, smoothing=smoothing) if smoothing else plain
