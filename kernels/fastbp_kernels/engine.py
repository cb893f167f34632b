"""What a network asks of a backend: predictions, gradients and steps of training.

The loops over chunks and over steps are here, once. A backend supplies the work on one chunk,
and may run many steps in one go.

NaN or infinity in X makes the number returned beside each result NaN. Backends notice it while
a chunk is in cache, so that valid input costs no pass of its own.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .aliases import Array
from .backend import ArrayBackend
from .formulas import Namespace
from .formulas.updates import PENALTY, Stage
from .graph import tasks
from .graph.heads import Observed
from .graph.plan import Plan
from .sparse import SparseRows

GRADIENT_COEFFICIENTS = ("scale", "loss_scale", "key", "first")
"""What multiplies the gradient, which is 1/m for a mean; what multiplies the sum of losses; and
for dropout, the step's key and the first row's place in its batch."""
FIRST = GRADIENT_COEFFICIENTS.index("first")

CONVERTED_ELEMENTS = 1 << 21
"""How much of an X that a backend cannot read as it lies is converted at a time."""

FEWEST_IN_CHUNK = 256

Stages: TypeAlias = tuple[Stage, ...]


@cache
def coefficient_names(stages: Stages) -> tuple[str, ...]:
    """The order of the numbers that one step takes."""
    return *GRADIENT_COEFFICIENTS, *(name for stage in stages for name in stage.coefficients)


class Rows(NamedTuple):
    """Observations, in any real dtype and memory order, or in anything that slices into such.

    Every array has a row for each observation, and any but X may be None.
    """

    X: Array
    y: Array = None
    """Targets, or one column of class labels."""
    weights: Array = None
    """One column of sample weights."""
    mask: Array = None
    """Like y, and zero where a target is unknown."""

    @property
    def arrays(self) -> list[Array]:
        return [array for array in self if array is not None]

    @property
    def observed(self) -> Observed:
        y_width = 0 if self.y is None else self.y.shape[1]
        return Observed(y_width, self.weights is not None, self.mask is not None)

    def map(self, function: Callable[[Array], Array]) -> "Rows":
        return Rows(*[None if array is None else function(array) for array in self])

    def refilled(self, arrays: Iterable[Array]) -> "Rows":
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
    """How a task runs, "fused" or "per-layer", and why."""

    name: str
    reason: str


class Vectors(NamedTuple):
    """What an update changes."""

    theta: Array
    state: Array


@dataclass
class Training:
    """A run of steps, which change `theta`, `state` and `steps` in place."""

    theta: Array
    state: Array
    """The optimizer's vectors, one to a row."""
    steps: int
    stages: Stages
    coefficients: Callable[[Array, Array, Array], Mapping[str, Array]]
    """From the steps' numbers, counted from 1, and their batches' rows and total weights."""
    batch_size: int
    kept: Any = None
    """For the engine, from one call to the next."""
    stack: Any = None
    """The same, for `train_members` while this is the first of them."""

    @property
    def vectors(self) -> Vectors:
        return Vectors(self.theta, self.state)


class Validation(NamedTuple):
    """Rows whose losses are summed after each epoch, and the engine that does it."""

    engine: "Engine"
    rows: Rows


class EpochResults(NamedTuple):
    """What `Engine.train_epochs` gives. Each has an entry for each epoch, if it was asked for."""

    costs: list[float]
    """As `Engine.train` returns them."""
    validation_sums: list[float]
    thetas: Array


def spans(count: int, size: int) -> Iterable[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def nan_unless_finite(xp: Namespace, array: Array) -> Array:
    return xp.where(xp.isfinite(array).all(), 0.0, np.nan)


class Engine(ABC):
    """One plan on one backend. It holds no parameters, and threads may share it.

    Results live where X does.
    """

    chunk_rows: int

    def __init__(self, plan: Plan, backend: ArrayBackend) -> None:
        self.plan, self.backend, self.xp = plan, backend, backend.xp

    def predict(self, theta: Array, X: Array) -> tuple[Array, float]:
        """The output layer's A, and 0 or NaN."""
        if sparse := self._by_nonzeros(Rows(X), predicts=True):
            return sparse.predict(theta, X)
        out = self.empty_beside(X, self.plan.prediction_width)
        chunks = self._chunks(Rows(X), out)
        return out, float(sum(self._predict(theta, rows.X, part) for _, rows, part in chunks))

    def gradients(
        self, theta: Array, rows: Rows, scale: float, l2: float, dX: Array = None
    ) -> tuple[Array, float]:
        """The flat gradient of J = scale Σ s L + (λ/2) Σ‖W‖², and J. `dX` gets ∂J/∂X."""
        coefficients = self.plain_coefficients(scale, l2)
        gradient, total = self.sums(theta, rows, coefficients, dX)
        penalty = self.penalise(gradient, theta, coefficients) if l2 else 0
        return gradient, float(total * scale + penalty)

    def plain_coefficients(self, scale: float, l2: float) -> Array:
        """For `sums`, which then returns Σ s L, and for `penalise`."""
        return self.xp.array((scale, 1, 0, 0, l2, 1), self.plan.dtype)

    def penalise(self, gradient: Array, theta: Array, coefficients: Array) -> Array:
        return self.finish((PENALTY,), gradient, theta, None, coefficients)

    def sums(
        self, theta: Array, rows: Rows, coefficients: Array, dX: Array = None
    ) -> tuple[Array, Array]:
        """The rows' share of the gradient, and of the cost."""
        if dX is None and (sparse := self._by_nonzeros(rows)):
            return sparse.sums(theta, rows, coefficients)
        if not len(rows.X):
            return self.xp.zeros(self.plan.size, self.plan.dtype), 0.0
        gradient = self.xp.empty(self.plan.size, self.plan.dtype)
        exact, total, own = None, 0.0, coefficients
        for span, chunk, part in self._chunks(rows, dX):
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

    def train(self, training: Training, rows: Rows, order: Array) -> Array:
        """Step through the rows once, or those that `order` picks. Returns the scaled cost.

        That is NaN if the parameters or the state overflow. Nothing here waits for a GPU. On the
        host it stops early if the cost is not finite.
        """
        if sparse := self._by_nonzeros(rows):
            return sparse.train(training, rows, order)
        batch, total, count = training.batch_size, 0.0, len(rows.X if order is None else order)
        in_place = all(map(self._reads, rows.arrays))
        at_once = self._steps_at_once(batch)
        if not in_place:
            at_once = min(at_once, max(1, self._rows_at_once(rows.X) // batch))
        for span in spans(count, batch * at_once):
            index = span if order is None else order[span]
            table = self.table(training, *self._batches(rows, index, batch))
            if in_place and order is not None:
                total += self._steps(training, rows, index, table)
            elif in_place and count <= batch * at_once:
                total += self._steps(training, rows, None, table)
            else:
                total += self._steps(training, rows.select(index), None, table)
            training.steps += len(table)
            if isinstance(total, float) and not math.isfinite(total):
                break
        # The last step's update is in no loss yet.
        return total + self.probe(training.vectors)

    def train_one_step(self, training: Training, rows: Rows, start: Vectors) -> Array:
        """As `train` for one batch of all the rows, but from `start`, which it leaves as it is."""
        batch = self._batches(rows, slice(0, len(rows.X)), len(rows.X))
        (coefficients,) = self.table(training, *batch)
        gradient, cost = self.sums(start.theta, rows, coefficients)
        training.steps += 1
        return cost + self.update(training.stages, gradient, start, training.vectors, coefficients)

    def update(
        self, stages: Stages, gradient: Array, start: Vectors, end: Vectors, coefficients: Array
    ) -> Array:
        """As `finish`, from `start` into `end`. The result is NaN unless all of `end` is finite."""
        self.copy(end, start)
        return self.finish(stages, gradient, end.theta, end.state, coefficients) + self.probe(end)

    def copy(self, to: Vectors, source: Vectors) -> None:
        if copy := self.parallel_copy(to, source):
            copy()
        else:
            to.theta[:], to.state[:] = source

    def parallel_copy(self, to: Vectors, source: Vectors) -> Callable[[], object] | None:
        """A call that copies on several threads and compiles nothing, if that is the quicker."""
        return None

    def probe(self, vectors: Vectors) -> Array:
        """0, or NaN unless they are finite."""
        return sum(nan_unless_finite(self.xp, array) for array in vectors)

    def epochs_at_once(self, rows: Rows, count: int, batch_size: int) -> int:
        """How many epochs of `count` of these rows `train_epochs` may take, or 0 if it cannot."""
        return 0

    def train_epochs(
        self,
        training: Training,
        rows: Rows,
        seeds: list[int | None],
        *,
        indices: Array,
        validation: Validation | None,
        keeps_thetas: bool,
    ) -> EpochResults:
        """An epoch for each seed, over the rows or their `indices`, with no Python in between.

        A seed shuffles as in `permutation`, and None does not. No batch's own weight is known.
        """
        raise NotImplementedError

    def members_at_once(self, training: Training, rows: Rows, count: int) -> int:
        """How many runs like this one, each of `count` rows, `train_members` may take."""
        return 1

    def train_members(
        self, trainings: Sequence[Training], rows: Rows, orders: Sequence[Array]
    ) -> list[float]:
        """`train` for several networks of this plan at once, with no batch's own weight known.

        They have the same stages, batch size and number of rows. A cost is NaN after overflow.
        """
        raise NotImplementedError

    def table(self, training: Training, counts: Array, masses: Array) -> Array:
        """A row of coefficients for each of the next steps."""
        first, names, home = (
            training.steps + 1,
            coefficient_names(training.stages),
            self._home(masses),
        )
        if len(counts) == 1 and home is np:
            # Arithmetic on plain numbers is many times quicker than on arrays of one.
            row = training.coefficients(first, counts.item(), masses.item())
            return self.xp.asarray(np.array([[row[name] for name in names]], self.plan.dtype))
        columns = training.coefficients(np.arange(first, first + len(counts)), counts, masses)
        table = home.empty((len(counts), len(names)), self.plan.dtype)
        for i, name in enumerate(names):
            table[:, i] = home.asarray(columns[name])
        return self.xp.asarray(table)

    def empty_beside(self, X: Array, width: int) -> Array:
        home = X.array_module if isinstance(X, SparseRows) else self._home(X)
        return home.empty((len(X), width), self.plan.dtype)

    def stage(self, rows: Rows) -> Rows:
        """The rows as this engine would like them for many epochs."""
        return rows

    def for_gathering(self, rows: Rows) -> Rows:
        """Staged rows, or a copy of them from which a shuffled epoch picks sooner."""
        return rows

    def permutation(self, rows: Rows, seed: int) -> Array:
        return self._home(rows.X).random.RandomState(seed % 2**32).permutation(len(rows.X))

    def _by_nonzeros(self, rows: Rows, predicts: bool = False) -> "Engine | None":
        """The engine that reads only the nonzeros, if X is sparse and nothing needs more of it.

        Otherwise a sparse X is made dense, a chunk at a time.
        """
        if type(rows.X) is not SparseRows or self.plan.sparse:
            return None
        suits = tasks.needs_only_nonzeros(self.plan, None if predicts else rows.observed)
        return self._sparse_engine if suits else None

    @cached_property
    def _sparse_engine(self) -> "Engine":
        engine: Engine = self.backend.engine(replace(self.plan, sparse=True))
        return engine

    def _batches(self, rows: Rows, index: slice | Array, batch: int) -> tuple[Array, Array]:
        """How many rows each batch has, and what they weigh."""
        count = index.stop - index.start if isinstance(index, slice) else len(index)
        counts = np.minimum(batch, np.arange(count, 0, -batch, dtype=np.float64))
        if rows.weights is None:
            return counts, counts
        home = self._home(rows.weights)
        padded = home.zeros(len(counts) * batch, np.float64)
        padded[:count] = home.asarray(rows.weights[index]).ravel()
        return home.asarray(counts), padded.reshape(-1, batch).sum(axis=1)

    def _steps(self, training: Training, rows: Rows, order: Array, table: Array) -> Array:
        """One step for each row of `table`, over the rows that `order` picks, or over all."""
        theta, total = training.theta, 0.0
        batches = spans(len(rows.X if order is None else order), training.batch_size)
        for span, coefficients in zip(batches, table, strict=True):
            batch = rows.select(span if order is None else order[span])
            gradient, cost = self.sums(theta, batch, coefficients)
            total += cost + self.finish(
                training.stages, gradient, theta, training.state, coefficients
            )
        return total

    def _chunks(self, rows: Rows, out: Array = None) -> Iterator[tuple[slice, Rows, Array]]:
        """Each chunk's place, its rows, and its part of `out`."""
        count, size = len(rows.X), self._rows_at_once(rows.X)
        if count <= size and all(map(self._reads, rows.arrays)):
            yield slice(0, count), rows, out
            return
        for span in spans(count, size):
            yield span, rows.select(span), None if out is None else out[span]

    def _rows_at_once(self, X: Array) -> int:
        if self._reads(X):
            return self.chunk_rows
        if isinstance(X, SparseRows):  # It may be so wide that even a few dense rows are large.
            return min(self.chunk_rows, max(CONVERTED_ELEMENTS, self.plan.size) // X.width or 1)
        return min(self.chunk_rows, max(FEWEST_IN_CHUNK, CONVERTED_ELEMENTS // X.shape[1]))

    def _steps_at_once(self, batch_size: int) -> int:
        return max(1, min(4096, self.chunk_rows // batch_size))

    def _reads(self, array: Array) -> bool:
        """Whether rows can be picked from the array as it lies."""
        return isinstance(array, np.ndarray) or (self.plan.sparse and type(array) is SparseRows)

    def _home(self, array: Array) -> Namespace:
        return self.xp if self.backend.holds(array) else np

    @abstractmethod
    def route(
        self,
        task: str,
        *,
        observed: Observed | None = None,
        stages: Stages = (),
        inputs: bool = False,
    ) -> Route:
        """For "predict", "gradients" or "fit", with these `stages`, or with ∂J/∂X for `inputs`.

        By default the rows have no mask, and class labels if the loss takes them.
        """

    @abstractmethod
    def source(self, task: str, *, stages: Stages = (), inputs: bool = False, rows: int = 1) -> str:
        """What the backend makes of the task's graph for a batch of the usual `rows`, as text."""

    @abstractmethod
    def trace(self, theta: Array, rows: Rows, with_loss: bool = True) -> list[list[Array]]:
        """Each layer's Z, its A and `with_loss` its D, for all the rows at once."""

    @abstractmethod
    def finish(
        self, stages: Stages, gradient: Array, theta: Array, state: Array, coefficients: Array
    ) -> Array:
        """Apply the stages once. Returns their share of the cost."""

    @abstractmethod
    def _predict(self, theta: Array, X: Array, out: Array) -> Array:
        """Fill `out` for one chunk. Returns 0 or NaN."""

    @abstractmethod
    def _gradient(
        self, theta: Array, rows: Rows, coefficients: Array, out: Array, dX: Array
    ) -> Array:
        """Fill `out`, and any `dX`, for one chunk. Returns its share of the cost."""
