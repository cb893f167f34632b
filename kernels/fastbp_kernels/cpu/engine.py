"""A network's engine on the CPU: each call is one run of a recorded program."""

import math
from collections.abc import Callable, Hashable
from functools import cached_property, partial

import numpy as np

from ..aliases import Array
from ..arrays.engine import ArrayEngine
from ..backend import ArrayBackend
from ..engine import (
    FEWEST_IN_CHUNK,
    EpochResults,
    Route,
    Rows,
    Stages,
    Training,
    Validation,
    Vectors,
    spans,
)
from ..graph import tasks
from ..graph.heads import Observed
from ..graph.nodes import Forward, Graph
from ..graph.plan import Plan
from ..sparse import SparseRows
from .codegen.target import Target
from .microkernels import zero_skipping
from .planning import lookups, programs, scheduling
from .planning.programs import Sources
from .planning.sources import Source
from .runtime.native import permutation
from .runtime.program import Program, Sharing, Workspace
from .runtime.series import Series

ROWS_PER_SUM = 1 << 16
"""How many rows one thread adds up in the network's dtype, before the sum moves to float64."""

WORK_PER_CALL = 1 << 33
"""Bytes of weights times rows for one thread: about a tenth of a second, so Ctrl-C is heard."""

SAMPLED_WORK = 1 << 24
"""Multiply-adds in the first layer, beside which a look at some rows of X costs nothing."""

KEPT_PARAMETERS = 1 << 22
"""The most that the epochs of one call leave copies of."""

FEWEST_STEPS = 64
"""In one call of a network with tables, each of which may end in a sweep through them all."""

COPIED_BYTES, COPIED_ELEMENTS = 1 << 26, 1 << 17
"""The largest copy of X that `for_gathering` makes, and how much of it at a time."""

READABLE = frozenset(map(np.dtype, "?bBhHiIlLqQfd"))
"""The dtypes that `Gather` converts by itself."""


class CpuEngine(ArrayEngine):
    def __init__(self, plan: Plan, backend: ArrayBackend, target: Target, threads: int) -> None:
        super().__init__(plan, backend)
        self.target, self.threads = target, threads
        units = (0 if plan.sparse else plan.n_in) + sum(W.shape[0] for W in plan.matrices)
        self._tabled = sum(slot.size for slot in plan.tables)
        self._row_work = (
            plan.size - self._tabled + 64 * units + scheduling.LOOKUP_COST * plan.looked_up
        )
        self._rows_per_call = WORK_PER_CALL // (self._row_work * plan.dtype.itemsize)
        self.chunk_rows = threads * min(ROWS_PER_SUM, max(2048, self._rows_per_call))
        if plan.lookups:
            self.chunk_rows = min(self.chunk_rows, lookups.KEPT_ROWS)
        self._sampled_rows = self._fewest_sampled()
        self._programs: dict[Hashable, Program] = {}
        self._spares: list[Workspace] = []

    def predict(self, theta: Array, X: Array) -> tuple[Array, float]:
        # A shape that has been seen before goes straight to its program, for one row's sake.
        program = type(X) is np.ndarray and self._programs.get((len(X), X.dtype, X.strides))
        if not program:
            return super().predict(theta, X)
        out = np.empty((len(X), self.plan.prediction_width), self.plan.dtype)
        return out, program.run(self._spares, len(X), len(X), {"theta": theta, "X": X, "out": out})

    def sums(
        self, theta: Array, rows: Rows, coefficients: Array, dX: Array = None
    ) -> tuple[Array, Array]:
        # So few rows are one chunk whatever they are, and a small batch would notice the loop.
        if not 0 < len(rows.X) <= FEWEST_IN_CHUNK or type(rows.X) is SparseRows:
            return super().sums(theta, rows, coefficients, dX)
        gradient = np.empty(self.plan.size, self.plan.dtype)
        return gradient, self._gradient(theta, rows, coefficients, gradient, dX)

    def route(
        self,
        task: str,
        *,
        observed: Observed | None = None,
        stages: Stages = (),
        inputs: bool = False,
    ) -> Route:
        return Route("fused", "each tile of rows goes through every layer while it is in cache")

    def source(self, task: str, *, stages: Stages = (), inputs: bool = False, rows: int = 1) -> str:
        return self.usual_program(task, stages, inputs, rows).listing()

    def usual_program(self, task: str, stages: Stages, inputs: bool, rows: int) -> Program:
        """For a batch of `rows`, from arrays in C order and in the network's dtype."""
        plan, observed = self.plan, tasks.usual_rows(self.plan)
        X, y = (
            _source(np.empty((1, width), plan.dtype)) for width in (plan.n_in, observed.y_width)
        )
        if task == "predict":
            return programs.prediction(
                self.target, plan, self._sharing(tasks.prediction(plan), rows), X
            )
        graph, sources = (
            tasks.gradient(plan, observed, inputs),
            Sources(X, y if observed.y_width else None),
        )
        if task == "gradients":
            return programs.gradient(self.target, plan, self._sharing(graph, rows), sources, inputs)
        sharing = self._sharing(graph, rows, self._steps_at_once(rows))
        return programs.steps(self.target, plan, sharing, sources, stages, True)

    def for_gathering(self, rows: Rows) -> Rows:
        """With a copy of an X of moderate size, if its rows would be slow to pick.

        From an X that is column-major, as a data frame is, each element is a miss of the cache.
        """
        X, dtype = rows.X, self.plan.row_dtype
        is_moderate = scheduling.CACHED_BYTES < X.size * dtype.itemsize <= COPIED_BYTES
        if not is_moderate or type(X) is SparseRows:
            return rows
        if self._reads(X) and (X.shape[1] == 1 or abs(X.strides[1]) <= abs(X.strides[0])):
            return rows
        copied = np.empty(X.shape, dtype)
        with np.errstate(over="ignore"):  # The kernels report the infinity.
            for span in spans(len(X), max(FEWEST_IN_CHUNK, COPIED_ELEMENTS // X.shape[1])):
                copied[span] = X[span]
        return rows._replace(X=copied)

    def permutation(self, rows: Rows, seed: int) -> Array:
        return permutation(len(rows.X), seed)

    def epochs_at_once(self, rows: Rows, count: int, batch_size: int) -> int:
        if batch_size > self.chunk_rows or not all(map(self._reads, rows.arrays)):
            return 0
        steps = -(-count // batch_size)
        return min(self._steps_at_once(batch_size) // steps, KEPT_PARAMETERS // self.plan.size)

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
        theta, series, order = training.theta, Series(len(seeds)), indices
        count = len(rows.X if indices is None else indices)
        counts, _ = self._batches(Rows(rows.X), slice(0, count), training.batch_size)
        every_count = np.concatenate([counts] * len(seeds))
        tables = self.table(training, every_count, every_count)
        table = np.empty_like(tables[: len(counts)])
        thetas = np.empty((len(seeds) * keeps_thetas, len(theta)), theta.dtype)

        series.copy(table, tables)
        if shuffles := [seed for seed in seeds if seed is not None]:
            series.shuffle(order := np.empty(count, np.int64), shuffles, indices)
        self._steps(training, rows, order, table, series.program)
        if validation:
            engine, unused = validation.engine, np.empty_like(theta)
            assert isinstance(engine, CpuEngine)
            coefficients = self.plain_coefficients(scale=1, l2=0)
            engine._gradient(theta, validation.rows, coefficients, unused, None, series.program)
        if keeps_thetas:
            series.copy(thetas, theta)

        totals = series.run()
        training.steps += len(tables)
        return EpochResults(totals[:, 0].tolist(), totals[:, 1:].ravel().tolist(), thetas)

    def finish(
        self, stages: Stages, gradient: Array, theta: Array, state: Array, coefficients: Array
    ) -> float:
        arrays = {"gradient": gradient, "theta": theta, "coefficients": coefficients}
        arrays["state"] = theta if state is None else state
        return self._sweep(programs.finish, stages).run(self._spares, 1, 1, arrays)

    def update(
        self, stages: Stages, gradient: Array, start: Vectors, end: Vectors, coefficients: Array
    ) -> float:
        arrays = {"gradient": gradient, "coefficients": coefficients}
        arrays["theta"], arrays["state"], arrays["new_theta"], arrays["new_state"] = start + end
        return self._sweep(programs.update, stages).run(self._spares, 1, 1, arrays)

    def parallel_copy(self, to: Vectors, source: Vectors) -> Callable[[], object] | None:
        if self._sweep_sharing.threads == 1:
            return None
        # Each thread copies the part that it updates, which then stays in its core's cache.
        arrays = dict(zip(("theta", "state", "new_theta", "new_state"), source + to, strict=True))
        return partial(self._sweep(programs.copy, len(to.state)).run, self._spares, 1, 1, arrays)

    def probe(self, vectors: Vectors) -> float:
        arrays = {"theta": vectors.theta, "state": vectors.state}
        return self._sweep(programs.check_finite, len(vectors.state)).run(
            self._spares, 1, 1, arrays
        )

    def _sweep(self, record: Callable[..., Program], detail: Hashable) -> Program:
        """A program that goes through the flat vectors, and takes no rows."""
        key = record, detail
        return self._programs.get(key) or self._remember(key, record, self._sweep_sharing, detail)

    @cached_property
    def _sweep_sharing(self) -> Sharing:
        return self._sharing(tasks.prediction(self.plan), 1, steps=1)

    def _predict(self, theta: Array, X: Array, out: Array) -> float:
        X, count = self._readable(X), len(X)
        source = self._entering(X, count)
        key = (count, X.dtype, X.strides) if count < self._sampled_rows else (count, source)
        program = self._programs.get(key) or self._remember(
            key, programs.prediction, self._sharing(tasks.prediction(self.plan), count), source
        )
        arrays = {"theta": theta, "X": X, "out": out}
        if self.plan.sparse:
            arrays |= _nonzeros(X)
        return program.run(self._spares, count, count, arrays)

    def _gradient(
        self,
        theta: Array,
        rows: Rows,
        coefficients: Array,
        out: Array,
        dX: Array,
        run: Callable[..., float] | None = None,
    ) -> float:
        rows, count, inputs = rows.map(self._readable), len(rows.X), dX is not None
        key = inputs, *self._forms(rows, count)
        program = self._programs.get(key) or self._remember(
            key,
            programs.gradient,
            self._sharing(tasks.gradient(self.plan, rows.observed, inputs), count),
            self._sources(rows, count),
            inputs,
        )
        arrays = self._arrays(
            rows, count, theta=theta, coefficients=coefficients, gradient=out, dX=dX
        )
        if self.plan.lookups:
            graph = tasks.gradient(self.plan, rows.observed, inputs)
            arrays |= lookups.room_for_scatters(self.plan, graph, count, count)
        return (run or Program.run)(program, self._spares, count, count, arrays)

    def _steps(
        self,
        training: Training,
        rows: Rows,
        order: Array,
        table: Array,
        run: Callable[..., float] | None = None,
    ) -> Array:
        batch = training.batch_size
        if batch > self._rows_at_once(rows.X):
            return super()._steps(training, rows, order, table)
        rows, count = rows.map(self._readable), len(rows.X if order is None else order)
        stages, shuffled = training.stages, order is not None
        key = stages, shuffled, batch, len(table), *self._forms(rows, batch)
        program = self._programs.get(key) or self._remember(
            key,
            programs.steps,
            self._sharing(tasks.gradient(self.plan, rows.observed, False), batch, len(table)),
            self._sources(rows, batch),
            stages,
            shuffled,
        )
        arrays = self._arrays(rows, batch, theta=training.theta, state=training.state)
        arrays.update(coefficients=table, order=order, next_order=order)
        if self.plan.lookups:
            graph = tasks.gradient(self.plan, rows.observed, False)
            arrays |= lookups.room_for_scatters(self.plan, graph, count, batch)
            arrays |= lookups.last_step_tables(self.plan, graph, stages, program.sharing.threads)
        return (run or Program.run)(program, self._spares, count, batch, arrays)

    def _steps_at_once(self, batch_size: int) -> int:
        # The update costs about as much as sixteen rows.
        steps = self._rows_per_call // (batch_size + 16)
        if self._tabled:
            work = (batch_size + 16) * self._row_work + 8 * self._tabled
            steps = min(
                steps, max(FEWEST_STEPS, WORK_PER_CALL // (work * self.plan.dtype.itemsize))
            )
        return max(1, min(1 << 14, steps))

    def _reads(self, array: Array) -> bool:
        return super()._reads(array) and array.dtype in READABLE

    def _arrays(self, rows: Rows, batch: int, **others: Array) -> dict[str, Array]:
        """A program's arguments."""
        others["X"], others["y"], others["weights"], others["mask"] = rows
        if self.plan.sparse:
            others |= _nonzeros(rows.X)
        if self.plan.dropout:
            others["places"] = np.arange(batch, dtype=self.plan.dtype)
        return others

    def _forms(self, rows: Rows, batch: int) -> list[Hashable]:
        """All that decides `_sources`, and quicker to find."""
        sampled = self._entering(rows.X, batch) if len(rows.X) >= self._sampled_rows else None
        return [sampled, *[a if a is None else (a.dtype, a.shape, a.strides) for a in rows]]

    def _sources(self, rows: Rows, batch: int) -> Sources:
        return Sources(*rows.map(_source))._replace(X=self._entering(rows.X, batch))

    def _fewest_sampled(self) -> float:
        """From how many rows on it is worth looking whether X is mostly zero."""
        graph = tasks.prediction(self.plan)
        first = next(iter(graph.readers(graph.reads["X"])), None) if graph.reads else None
        if not isinstance(first, Forward) or scheduling.is_large(self.plan):
            return math.inf
        n_out, n_in = self.plan.slots[first.W].shape
        pays = zero_skipping.pays(0, (n_out, n_in), self.target, self.plan.dtype)
        if n_in < zero_skipping.BLOCK or not pays:
            return math.inf
        return max(32, SAMPLED_WORK / (n_in * n_out))

    def _entering(self, X: Array, batch: int) -> Source:
        """A sample of a large X tells whether to skip its zeros."""
        plan = self.plan
        if len(X) < self._sampled_rows or not self._sharing(tasks.prediction(plan), batch).packs:
            return _source(X)
        sample = X[:: -(-len(X) // 16)]
        density = np.count_nonzero(sample != 0) / sample.size
        return _source(X)._replace(
            sparse=zero_skipping.pays(density, plan.matrices[0].shape, self.target, plan.dtype)
        )

    def _sharing(self, graph: Graph, rows: int, steps: int = 0) -> Sharing:
        demand = scheduling.with_rounding(scheduling.demand(self.plan, graph), self.target)
        return scheduling.sharing(demand, rows, self.threads, steps)

    def _remember(self, key: Hashable, record: Callable[..., Program], *details: object) -> Program:
        """Keep a program under a key that is quicker to make than its sharing."""
        if len(self._programs) >= 1024:
            self._programs.clear()
        self._programs[key] = program = record(self.target, self.plan, *details)
        return program

    def _readable(self, array: Array) -> Array:
        if self.plan.sparse and type(array) is SparseRows:
            return array
        array = np.asarray(array)
        if array.dtype in READABLE:
            return array
        with np.errstate(over="ignore"):  # The kernels report the infinity.
            return array.astype(self.plan.row_dtype)


def _source(array: Array) -> Source:
    width, (row_stride, column_stride) = array.shape[1], array.strides
    return Source(
        array.dtype, width, (row_stride, column_stride if width > 1 else array.dtype.itemsize)
    )


def _nonzeros(X: SparseRows) -> dict[str, Array]:
    """The arguments that take the place of "X"."""
    return {"X": X.values, "columns": X.columns, "starts": X.starts, "stops": X.stops}
