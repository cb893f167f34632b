"""What happens to the parameters once the gradient sums are in: a list of stages."""

import functools
import operator
from typing import NamedTuple

from . import Formula, Namespace, Quantity

GRADIENT, THETA, STATE = range(3)
"""The flat vectors that stages work on. The optimizer's own are numbered from `STATE` on."""


class Stage(NamedTuple):
    """`formula(xp, *reads, *coefficients)` gives the new values of `writes`.

    With `summed` it also gives terms of the cost. A vector is one row, as a formula sees it.
    """

    formula: Formula
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    coefficients: tuple[str, ...]
    weights_only: bool = False
    summed: bool = False
    slots: frozenset[str] | None = None
    """The names of those that it acts on, if not all."""
    on_matrices: bool = False
    """Whether it is `formula(ops, plan, *coefficients)` instead, with `soap.Matrices` as `ops`."""


def rotates(stages: tuple[Stage, ...]) -> bool:
    """Whether these are SOAP's stages, whose bases the host refreshes between runs of steps."""
    return any(map(operator.attrgetter("on_matrices"), stages))


def state_vectors(stages: tuple[Stage, ...]) -> int:
    return max((i + 1 - STATE for stage in stages for i in stage.reads if i >= STATE), default=0)


@functools.cache
def with_finiteness_check(stage: Stage) -> Stage:
    """The same stage, but it makes the cost NaN if it writes a number that is not finite."""

    def formula(xp: Namespace, *operands: Quantity) -> tuple[Quantity, ...]:
        results = stage.formula(xp, *operands)
        written, terms = results[: len(stage.writes)], results[len(stage.writes) :]
        first, *others = list(terms) + [x - x for x in written]
        return *written, sum(others, first)

    return stage if stage.writes == (GRADIENT,) else stage._replace(formula=formula, summed=True)


def penalise(
    xp: Namespace, gradient: Quantity, w: Quantity, l2: Quantity, penalty_scale: Quantity
) -> tuple[Quantity, Quantity]:
    """The gradient plus λW, and the terms of (λ/2)‖W‖² times `penalty_scale`."""
    pull = l2 * w
    return gradient + pull, (0.5 * penalty_scale) * (pull * w)


def clip(xp: Namespace, gradient: Quantity, limit: Quantity, prescale: Quantity) -> tuple[Quantity]:
    """Limit the gradient's norm. `prescale` keeps its squares from overflowing."""
    small = gradient * prescale
    norm = xp.sqrt(xp.sum(small * small, axis=1, keepdims=True))
    share = xp.minimum(limit * prescale / (norm + 1e-6 * prescale), 1)
    # An infinite norm would give a share of 0, and hide the overflow. This gives NaN instead.
    return (gradient * (share + (norm - norm)),)


def rescale(xp: Namespace, gradient: Quantity, per_magnitude: Quantity) -> tuple[Quantity]:
    return (gradient * per_magnitude,)


def decay(xp: Namespace, w: Quantity, shrinkage: Quantity) -> tuple[Quantity]:
    return (w - shrinkage * w,)


def momentum(
    xp: Namespace,
    theta: Quantity,
    velocity: Quantity,
    gradient: Quantity,
    inertia: Quantity,
    gradient_weight: Quantity,
    velocity_rate: Quantity,
    gradient_rate: Quantity,
) -> tuple[Quantity, Quantity]:
    """SGD with momentum. A `gradient_rate` other than 0 makes it Nesterov's."""
    velocity = inertia * velocity + gradient_weight * gradient
    return theta - (velocity_rate * velocity + gradient_rate * gradient), velocity


def descent(xp: Namespace, theta: Quantity, gradient: Quantity, rate: Quantity) -> tuple[Quantity]:
    return (theta - rate * gradient,)


def adam(
    xp: Namespace,
    theta: Quantity,
    mean: Quantity,
    square: Quantity,
    gradient: Quantity,
    rate: Quantity,
    one_minus_beta1: Quantity,
    one_minus_beta2: Quantity,
    epsilon: Quantity,
) -> tuple[Quantity, ...]:
    """The caller has folded the bias corrections into `rate` and `epsilon`."""
    step, *moments = direction(
        xp, mean, square, gradient, one_minus_beta1, one_minus_beta2, epsilon
    )
    return theta - rate * step, *moments


def direction(
    xp: Namespace,
    mean: Quantity,
    square: Quantity,
    gradient: Quantity,
    one_minus_beta1: Quantity,
    one_minus_beta2: Quantity,
    epsilon: Quantity,
) -> tuple[Quantity, Quantity, Quantity]:
    """Adam's step at a rate of 1, and its new moments."""
    mean = mean + one_minus_beta1 * (gradient - mean)
    square = square + one_minus_beta2 * (gradient * gradient - square)
    return mean / (xp.sqrt(square) + epsilon), mean, square


def average(xp: Namespace, mean: Quantity, theta: Quantity, share: Quantity) -> tuple[Quantity]:
    return (mean + share * (theta - mean),)


def averaging(after: tuple[Stage, ...], slots: frozenset[str]) -> Stage:
    """The stage that keeps a moving average of θ, in one more vector than the others need."""
    vector = STATE + state_vectors(after)
    return Stage(average, (vector, THETA), (vector,), ("average_share",), slots=slots)


PENALTY = Stage(
    penalise,
    (GRADIENT, THETA),
    (GRADIENT,),
    ("l2", "penalty_scale"),
    weights_only=True,
    summed=True,
)
CLIP = Stage(clip, (GRADIENT,), (GRADIENT,), ("limit", "prescale"))
RESCALE = Stage(rescale, (GRADIENT,), (GRADIENT,), ("per_magnitude",))
DECAY = Stage(decay, (THETA,), (THETA,), ("shrinkage",), weights_only=True)
DESCENT = Stage(descent, (THETA, GRADIENT), (THETA,), ("rate",))
MOMENTUM = Stage(
    momentum,
    (THETA, STATE, GRADIENT),
    (THETA, STATE),
    ("inertia", "gradient_weight", "velocity_rate", "gradient_rate"),
)
ADAM = Stage(
    adam,
    (THETA, STATE, STATE + 1, GRADIENT),
    (THETA, STATE, STATE + 1),
    ("rate", "one_minus_beta1", "one_minus_beta2", "epsilon"),
)
DIRECTION = Stage(
    direction, (STATE, STATE + 1, GRADIENT), (GRADIENT, STATE, STATE + 1), ADAM.coefficients[1:]
)
