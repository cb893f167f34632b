"""Where scikit-learn's arithmetic and random numbers differ from the core's."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.optimize

from fastbp_kernels.aliases import Array, DType
from fastbp_kernels.engine import Engine, Stages
from fastbp_kernels.formulas import Namespace, Quantity
from fastbp_kernels.formulas.activations import IDENTITY, SIGMOID, ActivationFormula
from fastbp_kernels.formulas.losses import LOSSES, TermwiseLoss
from fastbp_kernels.formulas.updates import ADAM, MOMENTUM

from .._data.datasets import Dataset, Part
from .._data.observations import Observations
from .._model.model import Model
from .._training.lbfgs import quiet_blas
from .._training.optimizers import Batches, Optimizer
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


def batch_mean(terms: Array, weights: Array, order: Array, batch: int) -> float:
    """As scikit-learn averages an epoch's loss: by weight within a batch, and by rows between."""
    if terms is None or weights is None:
        return 0.0 if terms is None else float(terms.mean())
    terms, weights, starts = terms[order], weights[order, 0], np.arange(0, len(terms), batch)
    means = np.add.reduceat(terms * weights, starts) / (np.add.reduceat(weights, starts) + 1e-30)
    return float(np.average(means, weights=np.diff(starts, append=len(terms))))


def scipy_lbfgs(
    model: Model, gradient: Callable[[Array], tuple[Array, float]], **options: float
) -> Any:
    """SciPy's L-BFGS-B, which scikit-learn uses, and its result. The model follows each step."""
    backend, has_started = model.backend, False

    def objective(x: Array) -> tuple[float, Array]:
        nonlocal has_started
        with np.errstate(over="ignore"):
            flat, cost = gradient(model.to_backend(x))
        slope = backend.to_host(flat).astype(np.float64)
        if not (math.isfinite(cost) and np.isfinite(slope).all()):
            if not has_started:
                raise FloatingPointError("the cost is not finite to begin with")
            return 1e30, np.zeros_like(slope)  # The line search then tries a shorter step.
        has_started = True
        return cost, slope

    with quiet_blas(backend):
        return scipy.optimize.minimize(
            objective,
            backend.to_host(model.theta).astype(np.float64),
            method="L-BFGS-B",
            jac=True,
            callback=lambda x: model.commit(model.to_backend(x), model.progress),
            options=options,
        )


class Reshuffled(Dataset):
    """Each epoch shuffles the last one's order, with the estimator's own random numbers."""

    def __init__(
        self, engine: Engine, observations: Observations, random: np.random.RandomState | None
    ) -> None:
        super().__init__(engine, observations, may_copy=random is not None)
        self._random, self.order = random, np.arange(observations.total)

    def parts(self, seed: int | None, batch: int) -> Iterator[Part]:
        if self._random is None:
            yield self.rows, None
            return
        self._random.shuffle(self.order)
        on_card = self.engine.backend.holds(self.rows.X)
        yield self.rows, self.engine.xp.asarray(self.order) if on_card else self.order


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
    weighs_each_batch: bool
    """Whether a batch is divided by its own weight, which would undo a rare class's weight."""
    given: Optimizer | None
    """The user's own, whose rule takes the place of scikit-learn's."""

    def _rule(self) -> Stages:
        if self.given:
            return self.given._rule()
        return (ADAM if self.adam else MOMENTUM,)

    def _coefficients(self, rate: Array, steps: Batches) -> dict[str, Array]:
        masses = steps.masses if self.weighs_each_batch else steps.counts * steps.mean_weight
        # A batch that weighs nothing gets no penalty either.
        per_weight = (masses > 0) / (masses + 1e-30)
        shared = {
            "scale": per_weight,
            "l2": self.alpha * per_weight,
            "loss_scale": steps.counts * per_weight / self.outputs,
        }
        if self.given:
            return shared | self.given._coefficients(rate, steps)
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
