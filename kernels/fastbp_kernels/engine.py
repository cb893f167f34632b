"""What a network asks of a backend: predictions, gradients and epochs of training.

The loops over chunks and over steps are here, once. A backend supplies the work on one chunk,
and may run many steps in one go.

NaN or infinity in X makes the number returned beside each result NaN. Backends notice it while
a chunk is in cache, so that valid input costs no pass of its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .formulas import Namespace
from .formulas.updates import UpdateRule
from .plan import Array, Plan

GRADIENT_COEFFICIENTS = 3
"""A step's coefficients start with 1/m, λ and m. The update rule's own follow."""


class Rows(NamedTuple):
    """Observations, in any real dtype and memory order.

    y is (m, n_out) targets or (m, 1) class labels. Sample weights are (m, 1), or None.
    """

    X: Array
    y: Array
    weights: Array | None

    def select(self, index: slice | Array) -> "Rows":
        weights = None if self.weights is None else self.weights[index]
        return Rows(self.X[index], self.y[index], weights)


@dataclass
class Training:
    """What stays the same from one epoch to the next. Steps change `theta` and `state` in place."""

    theta: Array
    state: Array
    """The rule's state vectors, one to a row."""
    rule: UpdateRule
    rule_coefficients: Callable[[Array], Array]
    """Step numbers, counted from 1, to a row of coefficients each."""
    rows: Rows
    batch_size: int
    l2: float


def spans(count: int, size: int) -> Iterable[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


class Engine(ABC):
    """One plan on one backend. It holds no parameters, and threads may share it."""

    xp: Namespace = np
    chunk_rows: int

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def predict(self, theta: Array, X: Array) -> tuple[Array, float]:
        """The output layer's A, and 0 or NaN."""
        out = self.xp.empty((len(X), self.plan.widths[-1]), self.plan.dtype)
        if len(X) <= self.chunk_rows:
            return out, float(self._predict(theta, X, out))
        chunks = spans(len(X), self.chunk_rows)
        return out, float(sum(self._predict(theta, X[span], out[span]) for span in chunks))

    def gradients(self, theta: Array, rows: Rows, scale: float, l2: float) -> tuple[Array, float]:
        """The flat gradient of J = scale Σ s L + (λ/2) Σ‖W‖², and J."""
        coefficients = self.xp.array((scale, l2, 1 / scale), self.plan.dtype)
        gradient, total = self._sum_chunks(theta, rows, coefficients, l2 > 0)
        return gradient, float(total) * scale

    def epoch(self, training: Training, steps_done: int, seed: int | None) -> float:
        """Step through the rows once, shuffled unless `seed` is None. Returns Σ m J over steps."""
        count, batch = len(training.rows.X), training.batch_size
        order = None if seed is None else self._permutation(count, seed)
        total = 0.0
        for span in spans(count, batch * self._steps_at_once(batch)):
            first = steps_done + span.start // batch + 1
            steps = np.arange(first, first - (span.start - span.stop) // batch)
            index = span if order is None else order[span]
            total += self._steps(training, index, self._coefficients(training, index, steps))
        # The last step's update is in no loss yet.
        return float(total + self._nan_unless_finite(training.theta))

    def stage(self, rows: Rows) -> Rows:
        """The rows as this engine would like them for many epochs."""
        return rows

    def _coefficients(self, training: Training, index: slice | Array, steps: Array) -> Array:
        xp, batch, weights = self.xp, training.batch_size, training.rows.weights
        if weights is None:
            count = index.stop - index.start if isinstance(index, slice) else len(index)
            mass = xp.minimum(batch, count - batch * xp.arange(len(steps)))
        else:
            chosen = weights[index].ravel()
            padded = xp.zeros(len(steps) * batch, np.float64)
            padded[: len(chosen)] = chosen
            mass = padded.reshape(-1, batch).sum(axis=1)
        own = training.rule_coefficients(steps)
        table = xp.empty((len(steps), GRADIENT_COEFFICIENTS + own.shape[1]), self.plan.dtype)
        # A batch that weighs nothing has no gradient from its rows, whatever the scale.
        table[:, 0] = 1 / xp.maximum(mass, 1e-30)
        table[:, 1] = training.l2
        table[:, 2] = mass
        table[:, GRADIENT_COEFFICIENTS:] = xp.asarray(own)
        return table

    def _steps(self, training: Training, index: slice | Array, table: Array) -> Array:
        """One step for each row of `table`, over the rows that `index` picks."""
        rows = training.rows.select(index) if isinstance(index, slice) else training.rows
        count = len(rows.X) if isinstance(index, slice) else len(index)
        total = 0.0
        for span, coefficients in zip(spans(count, training.batch_size), table, strict=True):
            batch = rows.select(span if isinstance(index, slice) else index[span])
            gradient, cost = self._sum_chunks(training.theta, batch, coefficients, training.l2 > 0)
            self._update(training, gradient, coefficients)
            total += cost
        return total

    def _sum_chunks(
        self, theta: Array, rows: Rows, coefficients: Array, penalised: bool
    ) -> tuple[Array, Array]:
        gradient = self.xp.empty(self.plan.size, self.plan.dtype)
        if len(rows.X) <= self.chunk_rows:
            return gradient, self._gradient(theta, rows, coefficients, penalised, gradient)
        # Chunks add up in float64, so that the error does not grow with the rows.
        exact, total = self.xp.zeros(self.plan.size, np.float64), 0.0
        for i, chunk in enumerate(self._chunks(rows)):
            total += self._gradient(theta, chunk, coefficients, penalised and i == 0, gradient)
            exact += gradient
        gradient[:] = exact
        return gradient, total

    def _nan_unless_finite(self, array: Array) -> Array:
        return self.xp.where(self.xp.isfinite(array).all(), 0.0, np.nan)

    def _chunks(self, rows: Rows) -> Iterable[Rows]:
        return map(rows.select, spans(len(rows.X), self.chunk_rows))

    def _steps_at_once(self, batch_size: int) -> int:
        return max(1, min(4096, self.chunk_rows // batch_size))

    def _permutation(self, count: int, seed: int) -> Array:
        return self.xp.random.RandomState(seed % 2**32).permutation(count)

    @abstractmethod
    def trace(self, theta: Array, rows: Rows) -> tuple[list[Array], list[Array], list[Array]]:
        """Each layer's Z, A and D for all the rows at once."""

    @abstractmethod
    def _predict(self, theta: Array, X: Array, out: Array) -> Array:
        """Fill `out` for one chunk. Returns 0 or NaN."""

    @abstractmethod
    def _gradient(
        self, theta: Array, rows: Rows, coefficients: Array, penalised: bool, out: Array
    ) -> Array:
        """Fill `out` with one chunk's share of the gradient. Returns its share of m J."""

    @abstractmethod
    def _update(self, training: Training, gradient: Array, coefficients: Array) -> None:
        """Apply the update rule once."""
