"""What a network asks of a backend: predictions, gradients and steps of training.

The loops over chunks, steps and epochs are here, once. A backend supplies the work on one chunk,
and may replace a loop with one that does not return to Python.

NaN or infinity in X makes the number returned beside each result NaN. Backends notice it while
a chunk is in cache, so that valid input costs no pass of its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import soap
from .aliases import AnyArray, Array, Scalar
from .backend import ArrayBackend
from .formulas import Namespace
from .formulas.updates import PENALTY, Stage, rotates
from .graph.heads import Observed
from .graph.plan import Plan
from .sparse import SparseRows

GRADIENT_COEFFICIENTS = ("scale", "loss_scale", "key", "first")
"""What multiplies the gradient, which is 1/m for a mean; what multiplies the sum of losses; and
for dropout, the step's key and the first row's place in its batch."""
KEY, FIRST = map(GRADIENT_COEFFICIENTS.index, ("key", "first"))

CONVERTED_ELEMENTS = 1 << 21
"""How much of an X that a backend cannot read as it lies is converted at a time."""

FEWEST_IN_CHUNK = 256

Stages: TypeAlias = tuple[Stage, ...]

Bound: TypeAlias = Callable[..., tuple[Array, Scalar]]
"""A method of an engine, which has worked out beforehand what it can for one kind of arrays."""


@cache
def coefficient_names(stages: Stages) -> tuple[str, ...]:
    """The order of the numbers that one step takes."""
    return *GRADIENT_COEFFICIENTS, *(name for stage in stages for name in stage.coefficients)


class Rows(NamedTuple):
    """Observations, in any real dtype and memory order, or in anything that slices into such.

    Every array has a row for each observation, and any but X may be None.
    """

    X: AnyArray
    y: AnyArray = None
    """Targets, or one column of class labels."""
    weights: AnyArray = None
    """One column of sample weights."""
    mask: AnyArray = None
    """Like y, and zero where a target is unknown."""

    @property
    def arrays(self) -> list[Array]:
        return [array for array in self if array is not None]

    @property
    def observed(self) -> Observed:
        y_width = 0 if self.y is None else self.y.shape[1]
        return Observed(y_width, self.weights is not None, self.mask is not None)

    def map(self, function: Callable[[AnyArray], Any]) -> "Rows":
        return Rows(*[None if array is None else function(array) for array in self])

    def refilled(self, arrays: Iterable[AnyArray]) -> "Rows":
        """With others in the places of `self.arrays`."""
        others = iter(arrays)
        return self.map(lambda _: next(others))

    def select(self, index: slice | Array) -> "Rows":
        if isinstance(index, slice):
            return self.map(lambda array: array[index])
        return self.map(lambda array: _gathered(array, index))


def _gathered(array: Array, indices: Array) -> Array:
    # On short rows `take` is several times quicker, but it copies a strided array first.
    takes = isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.aligned
    return array.take(indices, axis=0) if takes else array[indices]


class Route(NamedTuple):
    """How a task runs, and why.

    Attributes
    ----------
    name : {"fused", "per-layer"}
        "fused" takes each tile of rows through all the layers. "per-layer" takes all the rows
        through one operation at a time.
    reason : str

    Examples
    --------
    >>> fastbp.Network([3, 8, 1], backend="numba").route("predict").name
    'fused'
    """

    name: str
    reason: str


class Validation(NamedTuple):
    """Rows whose losses are summed after each epoch, and the engine that does it."""

    engine: "Engine"
    rows: Rows


class Vectors(NamedTuple):
    """All that a step of training changes."""

    theta: Array
    state: Array
    """The optimizer's vectors, one to a row."""

    def assign(self, source: "Vectors") -> None:
        for own, other in zip(self, source, strict=True):
            if own is not other:
                own[:] = other


@dataclass
class Training:
    """One network's share of a call of `Engine.train`."""

    start: Vectors
    """What the first step reads. They are left as they are, unless they are the `working` ones."""
    working: Vectors
    """What the steps write."""
    stages: Stages
    batch_size: int
    table: Array
    """On the host, the coefficients of each step of each epoch."""
    indices: Array | None = None
    """The rows to train on, in order. By default, all of them."""
    seeds: Sequence[int] = ()
    """For each epoch, the seed of a shuffle of those rows. With none they are not shuffled."""
    validation: Validation | None = None
    keeps_thetas: bool = False
    averages: bool = False
    """Whether the last row of the state is a moving average, which is then validated and kept."""
    cache: dict[Any, Any] = field(default_factory=dict)
    """Where an engine may keep what depends on the addresses of the `working` vectors."""

    @property
    def result(self) -> Array:
        return self.working.state[-1] if self.averages else self.working.theta

    def in_place(self) -> "Training":
        """Copy the start to the working vectors, for steps that read and write the same ones."""
        self.working.assign(self.start)
        return replace(self, start=self.working)


class EpochResults(NamedTuple):
    """What a `Training` gives. Each has an entry for each epoch, if it was asked for."""

    costs: list[float]
    """Summed over the steps. The last is NaN if the parameters or the state have overflowed."""
    validation_sums: list[float]
    thetas: list[Array]


def spans(count: int, size: int) -> Iterable[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def nan_unless_finite(xp: Namespace, array: Array) -> Scalar:
    return xp.where(xp.isfinite(array).all(), 0.0, np.nan)


def row_count(rows: Rows, indices: Array | None) -> int:
    return len(rows.X if indices is None else indices)


def plain_coefficients(engine: "Engine", scale: float, l2: float = 0.0) -> AnyArray:
    """For `Engine.sums`, which then returns Σ s L as the cost, and for the penalty."""
    return engine.xp.array((scale, 1, 0, 0, l2, 1), engine.plan.dtype)


class Engine(ABC):
    """One plan on one backend. It holds no parameters, and threads may share it.

    Results live where X does. A cost may be a number on a card, for which nothing has waited yet.
    """

    chunk_rows: int

    def __init__(self, plan: Plan, backend: ArrayBackend) -> None:
        self.plan, self.backend, self.xp = plan, backend, backend.xp

    def predict(self, theta: Array, X: AnyArray) -> tuple[Array, Scalar]:
        """What the plan's query asks for, and 0 or NaN."""
        out = self.backend.empty_beside(X, self.plan.prediction_width, self.plan.dtype)
        if 0 < len(X) <= self.chunk_rows and self._reads(X):
            return out, self._predict(theta, X, out)
        chunks = self._chunks(Rows(X), out)
        return out, sum(self._predict(theta, rows.X, part) for _, rows, part in chunks)

    def bound_predict(self, X: AnyArray) -> Bound:
        """`predict`, for any X of this one's dtype, shape and strides."""
        return self.predict

    def bound_sums(self, rows: Rows, has_per_row: bool) -> Bound:
        """`sums`, for any rows of these ones' dtypes, shapes and strides."""
        return self.sums

    def gradients(
        self,
        theta: Array,
        rows: Rows,
        scale: float,
        l2: float,
        dX: Array | None = None,
        sums: Bound | None = None,
    ) -> tuple[Array, float]:
        """The flat gradient of J = scale Σ s L + (λ/2) Σ‖W‖², and J. `dX` gets ∂J/∂X.

        `sums` may be from `bound_sums`.
        """
        coefficients = plain_coefficients(self, scale, l2)
        gradient, total = (sums or self.sums)(theta, rows, coefficients, dX)
        penalty = self._apply_stages((PENALTY,), gradient, theta, None, coefficients) if l2 else 0
        return gradient, float(total * scale + penalty)

    def sums(
        self, theta: Array, rows: Rows, coefficients: Array, per_row: Array | None = None
    ) -> tuple[Array, Scalar]:
        """The rows' share of the gradient, and of the cost.

        `per_row` gets ∂J/∂X, or each row's L if the plan is `forward_only`.
        """
        if not len(rows.X):
            return self.xp.zeros(self.plan.size, self.plan.dtype), 0.0
        gradient = self.xp.empty(self.plan.size, self.plan.dtype)
        if len(rows.X) <= self.chunk_rows and self._reads_all(rows):
            return gradient, self._gradient(theta, rows, coefficients, gradient, per_row)
        exact, total, own = None, 0.0, coefficients
        for span, chunk, part in self._chunks(rows, per_row):
            if span.start:
                # Chunks add up in float64, so that the error does not grow with the rows.
                exact = self.xp.zeros(len(gradient), np.float64) if exact is None else exact
                exact += gradient
                if self.plan.dropout:
                    own = coefficients.copy()
                    own[FIRST] += span.start
            total += self._gradient(theta, chunk, own, gradient, part)
        if exact is not None:
            exact += gradient
            gradient[:] = exact
        return gradient, total

    def update(
        self, stages: Stages, gradient: Array, start: Vectors, to: Vectors, coefficients: Array
    ) -> Scalar:
        """Apply the stages once. Returns their share of the cost, or NaN on overflow."""
        to.assign(start)
        self._refresh_if_due(stages, to.state, coefficients)
        return self._apply_stages(stages, gradient, *to, coefficients) + self._check_finite(*to)

    def train(self, trainings: Sequence[Training], rows: Rows) -> list[EpochResults]:
        """Take each network through its epochs, within `steps_at_once` and `networks_at_once`.

        The networks have the same stages, batch size, number of rows and number of epochs.
        """
        trainings = [self._started(training, rows) for training in trainings]
        results = [EpochResults([], [], []) for _ in trainings]
        tables = [self.xp.asarray(training.table) for training in trainings]
        for epoch in range(len(tables[0])):
            orders = [
                self.shuffled(rows, each.indices, each.seeds[epoch]) if each.seeds else each.indices
                for each in trainings
            ]
            costs = self._steps_of_each(trainings, rows, orders, [table[epoch] for table in tables])
            for training, cost, result in zip(trainings, costs, results, strict=True):
                result.costs.append(cost)
                if training.validation:
                    engine, held_out = training.validation
                    _, total = engine.sums(training.result, held_out, plain_coefficients(engine, 1))
                    result.validation_sums.append(total)
                if training.keeps_thetas:
                    result.thetas.append(training.result.copy())
        for training, result in zip(trainings, results, strict=True):
            # The last step's update is in no loss yet. One that is out of place checks itself.
            if training.start is training.working:
                result.costs[-1] += self._check_finite(*training.working)
        # Only here does the host wait for a card.
        return [
            EpochResults([*map(float, costs)], [*map(float, sums)], thetas)
            for costs, sums, thetas in results
        ]

    def steps_at_once(self, batch_size: int) -> int:
        """The most steps for one call of `train`, so that it is short and needs little memory."""
        return max(1, min(4096, self.chunk_rows // batch_size))

    def networks_at_once(self, rows: Rows, batch_size: int, stages: Stages) -> int:
        """How many networks `train` takes more quickly together than in turn."""
        return 1

    def make_resident(self, rows: Rows, *, gathers: bool, earlier: Rows | None = None) -> Rows:
        """The rows, or copies that are quicker to read in many epochs.

        `gathers` says whether they will be read by index. `earlier` is the result of an earlier
        call on the same arrays, whose memory is used again.
        """
        # Batches of nonzeros are put together on the host.
        return rows.map(self.backend.to_host) if self.plan.sparse else rows

    def shuffled(self, rows: Rows, indices: Array | None, seed: int) -> Array:
        """The indices, or those of all the rows, in the order that the seed decides."""
        order = self.backend.permutation(rows.X if indices is None else indices, seed)
        return order if indices is None else indices[order]

    @abstractmethod
    def trace(self, theta: Array, rows: Rows, with_loss: bool = True) -> list[list[Array]]:
        """Each layer's Z, its A and `with_loss` its D, for all the rows at once."""

    @abstractmethod
    def route(self, task: str, *, stages: Stages = (), inputs: bool = False) -> Route:
        """For "predict", "gradients" or "fit", with these `stages`, or with ∂J/∂X for `inputs`."""

    @abstractmethod
    def source(
        self, task: str, stages: Stages, inputs: bool, rows: int, step: int | None = None
    ) -> str:
        """What the backend makes of the task for a batch of `rows`, or one step's machine code."""

    @abstractmethod
    def _predict(self, theta: Array, X: AnyArray, out: Array) -> Scalar:
        """Fill `out` for one chunk. Returns 0 or NaN."""

    @abstractmethod
    def _gradient(
        self, theta: Array, rows: Rows, coefficients: Array, out: Array, per_row: Array | None
    ) -> Scalar:
        """Fill `out`, and any `per_row`, for one chunk. Returns its share of the cost."""

    @abstractmethod
    def _apply_stages(
        self, stages: Stages, gradient: Array, theta: Array, state: AnyArray, coefficients: Array
    ) -> Scalar:
        """Returns their share of the cost."""

    def _check_finite(self, theta: Array, state: Array) -> Scalar:
        """0, or NaN unless both are finite."""
        return nan_unless_finite(self.xp, theta) + nan_unless_finite(self.xp, state)

    def _refresh_if_due(self, stages: Stages, state: Array, coefficients: Array) -> None:
        """SOAP's bases, before the step that has these coefficients."""
        if rotates(stages) and coefficients[coefficient_names(stages).index("refreshes")]:
            soap.refresh(self.plan, on_host := self.backend.to_host(state))
            if on_host is not state:
                state[:] = self.xp.asarray(on_host)

    def _started(self, training: Training, rows: Rows) -> Training:
        """Copy the start to the working vectors, unless this engine can step out of place."""
        return training.in_place()

    def _steps_of_each(
        self,
        trainings: Sequence[Training],
        rows: Rows,
        orders: Sequence[Array | None],
        tables: Sequence[Array],
    ) -> Sequence[Scalar]:
        """One epoch of each network. Returns their costs."""
        costs = []
        for training, order, table in zip(trainings, orders, tables, strict=True):
            if self._reads_all(rows):
                costs.append(self._steps(training, rows, order, table))
            else:
                pieces = self._copied_pieces(rows, order, training.batch_size)
                costs.append(sum(self._steps(training, p, None, table[own]) for p, own in pieces))
        return costs

    def _steps(self, training: Training, rows: Rows, order: Array | None, table: Array) -> Scalar:
        """One step for each row of `table`, over the rows in `order`, or over all."""
        (theta, state), total = training.working, 0.0
        batches = spans(row_count(rows, order), training.batch_size)
        for span, coefficients in zip(batches, table, strict=True):
            batch = rows.select(span if order is None else order[span])
            gradient, cost = self.sums(theta, batch, coefficients)
            self._refresh_if_due(training.stages, state, coefficients)
            penalty = self._apply_stages(training.stages, gradient, theta, state, coefficients)
            total += cost + penalty
        return total

    def _copied_pieces(
        self, rows: Rows, order: Array | None, batch_size: int
    ) -> Iterator[tuple[Rows, slice]]:
        """Of rows that cannot be read where they are: whole batches, and which steps those are."""
        steps, count = max(1, self._rows_at_once(rows.X) // batch_size), row_count(rows, order)
        for i, span in enumerate(spans(count, steps * batch_size)):
            yield (
                rows.select(span if order is None else order[span]),
                slice(i * steps, (i + 1) * steps),
            )

    def _chunks(self, rows: Rows, out: AnyArray = None) -> Iterator[tuple[slice, Rows, AnyArray]]:
        """Each chunk's place, its rows, and its part of `out`."""
        for span in spans(len(rows.X), self._rows_at_once(rows.X)):
            yield span, rows.select(span), None if out is None else out[span]

    def _rows_at_once(self, X: AnyArray) -> int:
        if self._reads(X):
            return self.chunk_rows
        if isinstance(X, SparseRows):  # It may be so wide that even a few dense rows are large.
            return min(self.chunk_rows, max(CONVERTED_ELEMENTS, self.plan.size) // X.width or 1)
        return min(self.chunk_rows, max(FEWEST_IN_CHUNK, CONVERTED_ELEMENTS // X.shape[1]))

    def _reads_all(self, rows: Rows) -> bool:
        return all(map(self._reads, rows.arrays))

    def _reads(self, array: Array) -> bool:
        """Whether the engine can read the array where it is, with no conversion."""
        return isinstance(array, np.ndarray) or (self.plan.sparse and type(array) is SparseRows)
