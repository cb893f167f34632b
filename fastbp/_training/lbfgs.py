"""L-BFGS, as in chapter 7 of Nocedal and Wright's "Numerical Optimization".

SciPy's cannot be stopped and carried on, and gives up at the first line search that rounding
spoils. The arithmetic here is in float64 on the host, whatever the network's dtype and backend.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.backend import NO_CONTEXT, ArrayBackend

from .. import _arguments
from .._model.model import Model
from .line_search import Point, strong_wolfe

FLOAT32_NOISE = 1e-3
"""The share of a float32 cost that may be rounding. A good fit's residuals keep few digits."""


@dataclass(frozen=True)
class LBFGS:
    """A quasi-Newton method on all the rows at once. Each epoch is one iteration.

    It ends early at the `tolerance`, or if not even steepest descent can lower the cost. What it
    has learned of the curvature belongs to the network, so a later call carries on.

    Parameters
    ----------
    memory : int, default 10
        How many past steps shape the next. Each takes 16 bytes for each parameter.
    tolerance : float, default 1e-5
        Stop once no element of the gradient is larger. Behind `Scaled(y)` it follows y's spread.
    max_evaluations : int, default 15000
        Start no iteration after so many gradients in one call.
    """

    memory: int = 10
    tolerance: float = 1e-5
    max_evaluations: int = 15_000

    def __post_init__(self) -> None:
        _arguments.whole("memory", self.memory, 1)
        _arguments.non_negative("tolerance", self.tolerance)
        _arguments.whole("max_evaluations", self.max_evaluations, 1)


class Iterations:
    """One call's iterations. `gradient(theta)` gives the flat gradient and the cost there.

    It gets None for the network's own parameters.
    """

    def __init__(
        self, model: Model, settings: LBFGS, gradient: Callable[[Array], tuple[Array, float]]
    ) -> None:
        self.model, self.settings, self._gradient = model, settings, gradient
        self._evaluations = 0
        self._point: Point | None = None

    def take(self) -> float | None:
        """One iteration. Returns the cost after it, or None if there is no more to gain."""
        model, settings = self.model, self.settings
        if self._evaluations >= settings.max_evaluations:
            return None
        start = self._current()
        if abs(start.gradient).max() <= settings.tolerance * model.architecture.gradient_unit:
            return None
        pairs = model.progress.pairs[-settings.memory :]
        end = self._search(start, pairs)
        if end is None:
            # The curvature has misled, or the objective has changed: try steepest descent.
            start, pairs = self._current(afresh=True), ()
            if (end := self._search(start, pairs)) is None:
                return None
        pair = np.stack([end.theta - start.theta, end.gradient - start.gradient])
        # Only a pair with positive curvature keeps the next direction downhill.
        if pair[0] @ pair[1] > 1e-10 * math.sqrt((pair[0] @ pair[0]) * (pair[1] @ pair[1])):
            pairs = (*pairs, pair)[-settings.memory :]
        before = model.progress
        progress = before._replace(
            epochs=before.epochs + 1,
            kind="lbfgs",
            state=None,
            steps=before.steps + 1 if before.kind == "lbfgs" else 1,
            pairs=pairs,
        )
        with model.backend.active():
            model.commit(model.to_backend(end.theta), progress)
        self._point = end
        return end.cost

    def _current(self, afresh: bool = False) -> Point:
        """The network's own point. It is evaluated again if a callback has moved it."""
        with self.model.backend.active():
            theta = self.model.backend.to_host(self.model.theta).astype(np.float64)
        if afresh or self._point is None or not np.array_equal(theta, self._point.theta):
            self._point = self._evaluated(theta, self._gradient(None))
            if not math.isfinite(self._point.cost):
                raise FloatingPointError(
                    "the cost is not finite to begin with: standardise X and y, as Scaled does"
                )
        return self._point

    def _search(self, start: Point, pairs: Sequence[Array]) -> Point | None:
        uphill = _times_inverse_hessian(start.gradient, pairs)
        # Old pairs would move a parameter that has been frozen since.
        uphill[start.gradient == 0] = 0
        model, dtype = self.model, self.model.plan.dtype

        @np.errstate(over="ignore", invalid="ignore")  # A step that is too long is just shortened.
        def at(length: float) -> Point:
            theta = (start.theta - length * uphill).astype(dtype)
            if not np.isfinite(theta).all():
                return Point(theta, math.inf, np.zeros_like(uphill))
            with model.backend.active():
                return self._evaluated(theta, self._gradient(model.to_backend(theta)))

        unit = model.architecture.gradient_unit
        first = 1.0 if pairs else 1 / max(unit, float(np.linalg.norm(uphill)))
        noise = FLOAT32_NOISE * abs(start.cost) if dtype == np.float32 else 0.0
        end = strong_wolfe(at, start, -uphill, first_length=first, noise=noise)
        return None if end is None or np.array_equal(end.theta, start.theta) else end

    def _evaluated(self, theta: Array, result: tuple[Array, float]) -> Point:
        self._evaluations += 1
        with self.model.backend.active():
            gradient = self.model.backend.to_host(result[0]).astype(np.float64)
        cost = float(result[1])
        if not (math.isfinite(cost) and np.isfinite(gradient).all()):
            cost, gradient = math.inf, np.zeros_like(gradient)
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


def quiet_blas(backend: ArrayBackend) -> AbstractContextManager[Any]:
    """Within this BLAS has one thread: more would spin on the cores that our own threads need."""
    if not backend.threads:
        return NO_CONTEXT
    limits: AbstractContextManager[Any] = _thread_pools().limit(limits=1, user_api="blas")
    return limits


@functools.cache
def _thread_pools() -> Any:
    """Finding the libraries takes milliseconds. SciPy has a BLAS of its own, to be found too."""
    import scipy.linalg.blas  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
