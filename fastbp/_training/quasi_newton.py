"""The iterations that L-BFGS and BFGS share: they differ only in how they keep the curvature.

SciPy's cannot be stopped and carried on, and give up at the first line search that rounding
spoils. The arithmetic here is in float64 on the host, whatever the network's dtype and backend.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.graph.plan import Plan

from .. import _arguments
from .._calls.diagnosis import before_any_step
from .._state.model import InPlace, Model
from .._state.progress import Progress
from .line_search import Point, strong_wolfe
from .objectives import Objective
from .trainers import Outcome, Trainer

FLOAT32_NOISE = 1e-3
"""The share of a float32 cost that may be rounding. A good fit's residuals keep few digits."""


class Curvature(ABC):
    """An estimate H of the inverse Hessian, as a network's `Progress` holds it."""

    @abstractmethod
    def times(self, gradient: Array) -> Array:
        """H times the gradient. With nothing learned yet, H is the identity."""

    @abstractmethod
    def learn(self, progress: Progress, s: Array, y: Array, end: Point) -> tuple[Progress, InPlace]:
        """From a step s that has changed the gradient by y, after a call of `times`."""


class QuasiNewton(ABC):
    """The settings of a method that works on all the rows at once, with a line search."""

    kind: ClassVar[str]
    tolerance: float
    max_evaluations: int | None

    def __post_init__(self) -> None:
        _arguments.non_negative("tolerance", self.tolerance)
        if self.max_evaluations is not None:
            _arguments.whole("max_evaluations", self.max_evaluations, 1)

    @abstractmethod
    def _curvature(self, plan: Plan, progress: Progress) -> Curvature:
        """It raises if the method cannot take this network."""


class Iterations(Trainer):
    def __init__(self, model: Model, method: QuasiNewton, objective: Objective) -> None:
        self._model, self._method, self._objective = model, method, objective
        self._point: Point | None = None
        """At the network's own parameters."""
        self._curvature = method._curvature(model.plan, model.progress.without_state())
        self._curvature_of: Progress | None = None

    @classmethod
    def take(cls, group: Sequence[Self], most: int, abandoned: threading.Event) -> list[Outcome]:
        return [trainer._iterate() for trainer in group]

    def after_callback(self) -> None:
        self._point = None

    def _iterate(self) -> Outcome:
        model, method = self._model, self._method
        if self.evaluations >= (method.max_evaluations or math.inf):
            return Outcome(reason="evaluations")
        start = self._point or self._current()
        if not math.isfinite(start.cost):
            advice = before_any_step(model, self._objective.fault())
            return Outcome(reason="diverged", advice=advice)
        if abs(start.gradient).max() <= method.tolerance * self._objective.magnitude:
            return Outcome(reason="converged")

        before = model.progress
        if before.kind != method.kind:
            before = before.without_state()
        if before is not self._curvature_of:
            self._curvature = method._curvature(model.plan, before)
        self._curvature_of = None
        if (end := self._search(start, is_first=not before.pairs)) is None:
            # The curvature has misled, or the objective has changed: try steepest descent.
            start, before = self._current(), before.without_curvature()
            self._curvature = method._curvature(model.plan, before)
            if (end := self._search(start, is_first=True)) is None:
                return Outcome(reason="no descent")
        self._commit(before, start, end)
        return Outcome([end.cost])

    def _commit(self, before: Progress, start: Point, end: Point) -> None:
        model, s, y = self._model, end.theta - start.theta, end.gradient - start.gradient
        progress = before._replace(
            epochs=before.epochs + 1, kind=self._method.kind, steps=before.steps + 1
        )
        in_place: InPlace = ()
        # Only a step with positive curvature keeps the next direction downhill.
        if s @ y > 1e-10 * math.sqrt((s @ s) * (y @ y)):
            progress, in_place = self._curvature.learn(progress, s, y, end)
        with model.backend.active():
            model.commit(model.to_backend(end.theta), progress, in_place=in_place)
        self._point, self._curvature_of = end, progress

    def _current(self) -> Point:
        with self._model.backend.active():
            theta = self._model.backend.to_host(self._model.theta).astype(np.float64)
        return self._evaluated(theta, *self._objective.at())

    @np.errstate(over="ignore", invalid="ignore")  # A step that is too long is just shortened.
    def _search(self, start: Point, is_first: bool) -> Point | None:
        direction, dtype = -self._curvature.times(start.gradient), self._model.plan.dtype

        def at(length: float) -> Point:
            theta = (start.theta + length * direction).astype(dtype, copy=False)
            if not np.isfinite(theta).all():
                return Point(theta, math.inf, np.zeros_like(direction))
            self.evaluations += 1
            return self._evaluated(theta, *self._objective.at(theta))

        first = (
            1 / max(self._objective.magnitude, math.sqrt(direction @ direction))
            if is_first
            else 1.0
        )
        noise = FLOAT32_NOISE * abs(start.cost) if dtype == np.float32 else 0.0
        end = strong_wolfe(at, start, direction, first_length=first, noise=noise)
        return None if end is None or (end.theta == start.theta).all() else end

    def _evaluated(self, theta: Array, gradient: Array, cost: float) -> Point:
        if math.isfinite(cost) and np.isfinite(gradient).all():
            gradient, cost = gradient.astype(np.float64), float(cost)
        else:
            gradient, cost = np.zeros(len(theta)), math.inf
        return Point(theta.astype(np.float64, copy=False), cost, gradient)
