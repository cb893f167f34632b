"""What happens to the parameters once the gradient sums are in."""

from dataclasses import dataclass

from . import Formula, Namespace, Value


@dataclass(frozen=True, eq=False)
class UpdateRule:
    """`formula(xp, theta, *state, gradient, *coefficients)` gives the new theta and state."""

    name: str
    formula: Formula
    state_vectors: int


def descent(xp: Namespace, theta: Value, gradient: Value, rate: Value) -> tuple[Value]:
    return (theta - rate * gradient,)


def adam(
    xp: Namespace,
    theta: Value,
    mean: Value,
    square: Value,
    gradient: Value,
    rate: Value,
    mean_uptake: Value,
    square_uptake: Value,
    epsilon: Value,
) -> tuple[Value, Value, Value]:
    """An uptake is 1 − β. The bias corrections come folded into `rate` and `epsilon`."""
    mean = mean + mean_uptake * (gradient - mean)
    square = square + square_uptake * (gradient * gradient - square)
    return theta - rate * mean / (xp.sqrt(square) + epsilon), mean, square


def penalise(
    xp: Namespace, gradient: Value, w: Value, l2: Value, mass: Value
) -> tuple[Value, Value]:
    """The gradient with λW added, and the terms of (λ/2)‖W‖², counted `mass` times."""
    pull = l2 * w
    return gradient + pull, (0.5 * mass) * (pull * w)


DESCENT = UpdateRule("sgd", descent, state_vectors=0)
ADAM = UpdateRule("adam", adam, state_vectors=2)
