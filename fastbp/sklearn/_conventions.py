"""Where scikit-learn's arithmetic and random numbers differ from the core's."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.optimize

from fastbp_kernels.aliases import AnyArray, Array, DType
from fastbp_kernels.engine import Stages
from fastbp_kernels.formulas import Namespace, Quantity
from fastbp_kernels.formulas.activations import IDENTITY, SIGMOID, ActivationFormula
from fastbp_kernels.formulas.losses import LOSSES, TermwiseLoss
from fastbp_kernels.formulas.updates import ADAM, MOMENTUM

from .. import Network, Optimizer
from .._adapting import QUIET_BLAS, Batches, flat_parameters, set_flat_parameters
from ..schedules import Schedule


@functools.lru_cache(maxsize=64)
def conventional_loss(loss: TermwiseLoss, output: ActivationFormula, dtype: DType) -> TermwiseLoss:
    """The loss as scikit-learn reports and differentiates it behind this output.

    It clips a log loss but not its gradient, and takes δ = a − y whatever the output is.
    """
    if loss not in map(LOSSES.get, ("squared_error", "poisson", "logistic", "cross_entropy")):
        return loss
    epsilon, is_log_loss = float(np.finfo(dtype).eps), loss.largest_target == 1

    def clipped(xp: Namespace, z: Quantity, y: Quantity) -> tuple[Quantity, Quantity]:
        terms, delta = loss.terms(xp, z, y)
        return xp.where(terms > -math.log(epsilon), -math.log(epsilon), terms), delta

    def mismatched(xp: Namespace, z: Quantity, y: Quantity) -> tuple[Quantity, Quantity]:
        a = output.value(xp, z)
        if not is_log_loss:
            return loss.terms(xp, xp.log(a) if loss.built_in else a, y)[0], a - y
        p = xp.minimum(xp.maximum(a, epsilon), 1 - epsilon)
        has_both_sides = output is SIGMOID or loss.built_in is SIGMOID
        return -y * xp.log(p) - ((1 - y) * xp.log(1 - p) if has_both_sides else 0), a - y

    if output is not (loss.built_in or IDENTITY):
        return replace(loss, terms=mismatched, built_in=output)
    return replace(loss, terms=clipped) if is_log_loss else loss


def batch_mean(terms: AnyArray, weights: AnyArray, order: AnyArray, batch: int) -> float:
    """As scikit-learn averages an epoch's loss: by weight within a batch, and by rows between."""
    if terms is None or weights is None:
        return 0.0 if terms is None else float(terms.mean())
    terms, weights, starts = terms[order], weights[order], np.arange(0, len(terms), batch)
    means = np.add.reduceat(terms * weights, starts) / (np.add.reduceat(weights, starts) + 1e-30)
    return float(np.average(means, weights=np.diff(starts, append=len(terms))))


def scipy_lbfgs(
    network: Network, objective: Callable[[], tuple[Array, float]], **options: float
) -> Any:
    """SciPy's L-BFGS-B, which scikit-learn uses, and its result. It trains the network."""
    accepted, has_started = flat_parameters(network).astype(np.float64), False

    def evaluate(x: Array) -> tuple[float, Array]:
        nonlocal has_started
        with np.errstate(over="ignore"):
            set_flat_parameters(network, x)
        gradient, cost = objective()
        if not (math.isfinite(cost) and np.isfinite(gradient).all()):
            if not has_started:
                raise FloatingPointError("the cost is not finite to begin with")
            return 1e30, np.zeros_like(x)  # The line search then tries a shorter step.
        has_started = True
        return cost, gradient.astype(np.float64)

    try:
        with QUIET_BLAS:
            return scipy.optimize.minimize(
                evaluate,
                accepted.copy(),
                method="L-BFGS-B",
                jac=True,
                callback=lambda x: np.copyto(accepted, x),
                options=options,
            )
    finally:
        set_flat_parameters(network, accepted)


class Batching:
    """Each epoch shuffles the last one's order, with the estimator's own random numbers."""

    def __init__(
        self, count: int, size: int, weights: Array, random: np.random.RandomState | None
    ) -> None:
        self.order, self.size = np.arange(count), size
        self._weights, self._random = weights, random
        self._batch_weights: Array | None = None
        self._is_shuffled = False

    def epoch_order(self) -> Array:
        """It stays the same until the epoch ends, since the CPU may repeat a failed card's."""
        assert self._random is not None
        if not self._is_shuffled:
            self._random.shuffle(self.order)
            self._batch_weights, self._is_shuffled = None, True
        return self.order

    def end_epoch(self) -> None:
        self._is_shuffled = False

    def batch_weights(self, steps: Batches) -> Array:
        """The total weight of each of these batches of the epoch at hand."""
        if self._weights is None:
            return steps.counts
        if self._batch_weights is None:
            starts = np.arange(0, len(self.order), self.size)
            self._batch_weights = np.add.reduceat(self._weights[self.order], starts)
        return self._batch_weights[steps.places]


@dataclass(frozen=True)
class Solver(Optimizer):
    """`alpha` is divided by each batch's weight, and each batch's loss counts once for each row.

    Momentum has the learning rate inside the velocity, and Adam adds ε before its correction.
    """

    learning_rate: float | Schedule
    adam: bool
    alpha: float
    outputs: int
    """What the reported loss, but not its gradient, is divided by."""
    momentum: float
    nesterov: bool
    beta1: float
    beta2: float
    epsilon: float
    batching: Batching | None
    """If given, a batch is divided by its own weight. That would undo a rare class's weight."""
    current_rate: Callable[[], float]
    """The estimator may change it between epochs."""
    given: Optimizer | None
    """The user's own, whose rule takes the place of scikit-learn's."""

    @property
    def is_predictable(self) -> bool:
        return False

    def _rule(self) -> Stages:
        if self.given:
            return self.given._rule()
        return (ADAM if self.adam else MOMENTUM,)

    def _coefficients(self, rate: Array | float, steps: Batches) -> dict[str, Array | float]:
        batching = self.batching
        weights = batching.batch_weights(steps) if batching else steps.counts * steps.mean_weight
        # A batch that weighs nothing gets no penalty either.
        per_weight = (weights > 0) / (weights + 1e-30)
        shared = {
            "scale": per_weight,
            "l2": self.alpha * per_weight,
            "loss_scale": steps.counts * per_weight / self.outputs,
        }
        if self.given:
            return shared | self.given._coefficients(rate, steps)
        rate = self.current_rate()
        if self.adam:
            correction = np.sqrt(1 - self.beta2**steps.numbers) / (1 - self.beta1**steps.numbers)
            complements = {"one_minus_beta1": 1 - self.beta1, "one_minus_beta2": 1 - self.beta2}
            return shared | complements | {"rate": rate * correction, "epsilon": self.epsilon}
        return shared | {
            "inertia": self.momentum,
            "gradient_weight": rate,
            "velocity_rate": self.momentum if self.nesterov else 1,
            "gradient_rate": rate if self.nesterov else 0,
        }
