"""L-BFGS, as in chapter 7 of Nocedal and Wright's "Numerical Optimization".

SciPy's cannot be stopped and carried on, and gives up at the first line search that rounding
spoils. The arithmetic here is in float64 on the host, whatever the network's dtype and backend.
"""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fastbp_kernels.aliases import Array

from .. import _arguments
from .._model.diagnosis import before_any_step
from .._model.model import Model
from .line_search import Point, strong_wolfe
from .objectives import Objective
from .trainers import Outcome, Trainer

FLOAT32_NOISE = 1e-3
"""The share of a float32 cost that may be rounding. A good fit's residuals keep few digits."""


@dataclass(frozen=True)
class LBFGS:
    """A quasi-Newton method on all the rows at once. Each epoch is one iteration.

    It ends early at the `tolerance`, or if not even steepest descent can lower the cost:
    `History.reason` says which. What it has learned of the curvature belongs to the network, so a
    later call carries on.

    Parameters
    ----------
    memory : int, default 10
        How many past steps shape the next. Each takes 16 bytes for each parameter.
    tolerance : float, default 1e-5
        Stop once no element of the gradient is larger.
    max_evaluations : int, optional
        Start no iteration after so many gradients in one call.
    """

    memory: int = 10
    tolerance: float = 1e-5
    max_evaluations: int | None = None

    def __post_init__(self) -> None:
        _arguments.whole("memory", self.memory, 1)
        _arguments.non_negative("tolerance", self.tolerance)
        if self.max_evaluations is not None:
            _arguments.whole("max_evaluations", self.max_evaluations, 1)


class Iterations(Trainer):
    def __init__(self, model: Model, settings: LBFGS, objective: Objective) -> None:
        self.model, self.settings, self._objective = model, settings, objective
        self._evaluations = 0
        self._point: Point | None = None
        """At the network's own parameters."""

    @classmethod
    def take(cls, group: Sequence[Self], most: int, abandoned: threading.Event) -> list[Outcome]:
        return [trainer._iterate() for trainer in group]

    def after_callback(self) -> None:
        self._point = None

    def _iterate(self) -> Outcome:
        model, settings = self.model, self.settings
        if self._evaluations >= (settings.max_evaluations or math.inf):
            return Outcome(reason="evaluations")
        start = self._point or self._current()
        if not math.isfinite(start.cost):
            advice = before_any_step(model, self._objective.fault())
            return Outcome(reason="diverged", advice=advice)
        if abs(start.gradient).max() <= settings.tolerance * self._objective.unit:
            return Outcome(reason="converged")
        pairs = model.progress.pairs[-settings.memory :]
        end = self._search(start, pairs)
        if end is None:
            # The curvature has misled, or the objective has changed: try steepest descent.
            start, pairs = self._current(), ()
            if (end := self._search(start, pairs)) is None:
                return Outcome(reason="no descent")
        pair = np.stack([end.theta - start.theta, end.gradient - start.gradient])
        # Only a pair with positive curvature keeps the next direction downhill.
        if pair[0] @ pair[1] > 1e-10 * math.sqrt((pair[0] @ pair[0]) * (pair[1] @ pair[1])):
            pairs = (*pairs, pair)[-settings.memory :]
        before = (
            model.progress if model.progress.kind == "lbfgs" else model.progress.without_state()
        )
        progress = before._replace(
            epochs=before.epochs + 1, kind="lbfgs", steps=before.steps + 1, pairs=pairs
        )
        with model.backend.active():
            model.commit(model.to_backend(end.theta), progress)
        self._point = end
        return Outcome([end.cost])

    def _current(self) -> Point:
        with self.model.backend.active():
            theta = self.model.backend.to_host(self.model.theta).astype(np.float64)
        return self._evaluated(theta, *self._objective.at())

    def _search(self, start: Point, pairs: Sequence[Array]) -> Point | None:
        uphill = _times_inverse_hessian(start.gradient, pairs)
        # Old pairs would move a parameter that has been frozen since.
        uphill[start.gradient == 0] = 0
        dtype = self.model.plan.dtype

        @np.errstate(over="ignore", invalid="ignore")  # A step that is too long is just shortened.
        def at(length: float) -> Point:
            theta = (start.theta - length * uphill).astype(dtype)
            if not np.isfinite(theta).all():
                return Point(theta, math.inf, np.zeros_like(uphill))
            return self._evaluated(theta, *self._objective.at(theta))

        unit = self._objective.unit
        first = 1.0 if pairs else 1 / max(unit, float(np.linalg.norm(uphill)))
        noise = FLOAT32_NOISE * abs(start.cost) if dtype == np.float32 else 0.0
        end = strong_wolfe(at, start, -uphill, first_length=first, noise=noise)
        return None if end is None or np.array_equal(end.theta, start.theta) else end

    def _evaluated(self, theta: Array, gradient: Array, cost: float) -> Point:
        self._evaluations += 1
        if math.isfinite(cost) and np.isfinite(gradient).all():
            gradient, cost = gradient.astype(np.float64), float(cost)
        else:
            gradient, cost = np.zeros(len(theta)), math.inf
        return Point(theta.astype(np.float64, copy=False), cost, gradient)


def _times_inverse_hessian(gradient: Array, pairs: Sequence[Array]) -> Array:
    """The two-loop recursion. BLAS is called directly, since NumPy would make temporaries."""
    from scipy.linalg.blas import daxpy, ddot

    result, terms = gradient.copy(), []
    for pair in reversed(pairs):
        s, y = pair[0], pair[1]
        curvature = ddot(s, y)
        alpha = ddot(s, result) / curvature
        result = daxpy(y, result, a=-alpha)
        terms.append((s, y, curvature, alpha))
    if terms:
        _, y, curvature, _ = terms[0]
        result *= curvature / ddot(y, y)
    for s, y, curvature, alpha in reversed(terms):
        result = daxpy(s, result, a=alpha - ddot(y, result) / curvature)
    return result
