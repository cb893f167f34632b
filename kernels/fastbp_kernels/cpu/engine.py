"""A network's engine on the CPU: each call is one run of a recorded program."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

import numpy as np

from ..aliases import AnyArray, Array, Scalar
from ..arrays.engine import ArrayEngine
from ..backend import ArrayBackend
from ..engine import (
    Bound,
    EpochResults,
    Route,
    Rows,
    Stages,
    Training,
    Vectors,
    coefficient_names,
    plain_coefficients,
    row_count,
    spans,
)
from ..formulas.updates import rotates
from ..graph import single_operations, tasks
from ..graph.nodes import Forward, Graph
from ..graph.plan import Plan
from ..sparse import SparseRows
from .codegen.target import Target
from .microkernels import zero_skipping
from .planning import lookups, programs, scheduling
from .planning.programs import Sources
from .planning.sources import Source
from .runtime.program import Program, Sharing, Workspace
from .runtime.series import Series

ROWS_PER_SUM = 1 << 16
"""How many rows one thread adds up in the network's dtype, before the sum moves to float64."""

WORK_PER_CALL = 1 << 33
"""Bytes of weights times rows for one thread: about a tenth of a second, so Ctrl-C is heard."""

SAMPLED_WORK = 1 << 24
"""Multiply-adds in the first layer, beside which a look at some rows of X costs nothing."""

FEWEST_STEPS = 64
"""In one call of a network with tables, each of which may end in a sweep through them all."""

COPIED_BYTES = 1 << 26
"""The largest copy of X that `make_resident` makes."""

READABLE = frozenset(map(np.dtype, "?bBhHiIlLqQfd"))
"""The dtypes that `Gather` converts by itself on any CPU. Most also convert float16."""


ProgramCall: TypeAlias = tuple[Program, list[Workspace], int, int, dict[str, Array]]
"""A program, and the arguments of its `run`."""


class CpuEngine(ArrayEngine):
    def __init__(
        self,
        plan: Plan,
        backend: ArrayBackend,
        target: Target,
        threads: int,
        spares: list[Workspace],
    ) -> None:
        super().__init__(plan, backend)
        self.target, self.threads = target, threads
        self._readable_dtypes = READABLE | {np.dtype("e")} if target.converts_float16 else READABLE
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
        self._spares = spares

    def route(self, task: str, *, stages: Stages = (), inputs: bool = False) -> Route:
        return Route("fused", "each tile of rows goes through every layer while it is in cache")

    def source(
        self, task: str, stages: Stages, inputs: bool, rows: int, step: int | None = None
    ) -> str:
        program = self._usual_program(task, stages, inputs, rows)
        if step is None:
            return program.listing()
        if step >= (count := sum(map(len, program.sections))):
            raise ValueError(f"step must be below {count}, the program's length, got {step}")
        return program.assembly(step)

    def _usual_program(self, task: str, stages: Stages, inputs: bool, rows: int) -> Program:
        """For a batch of `rows`, from arrays in C order and in the network's dtype."""
        plan, observed = self.plan, tasks.usual_rows(self.plan)
        X, y = (
            source_of(np.empty((1, width), plan.dtype)) for width in (plan.n_in, observed.y_width)
        )
        if task == "predict":
            return programs.prediction(
                self.target, plan, self._sharing(tasks.prediction(plan), rows), X
            )
        graph = tasks.gradient(plan, observed, inputs)
        sources = Sources(X, y if observed.y_width else None)
        if task == "gradients":
            return programs.gradient(self.target, plan, self._sharing(graph, rows), sources, inputs)
        sharing = self._sharing(graph, rows, self.steps_at_once(rows), stages)
        return programs.steps(self.target, plan, sharing, sources, stages, True)

    def make_resident(self, rows: Rows, *, gathers: bool, earlier: Rows | None = None) -> Rows:
        """With a row-major copy of an X of moderate size, if its rows would be slow to gather.

        From an X that is column-major, as a data frame is, each element is a miss of the cache.
        """
        X, dtype = rows.X, self.plan.row_dtype
        is_moderate = scheduling.CACHED_BYTES < X.size * dtype.itemsize <= COPIED_BYTES
        if not (gathers and is_moderate) or type(X) is SparseRows:
            return rows
        if self._reads(X) and (X.shape[1] == 1 or abs(X.strides[1]) <= abs(X.strides[0])):
            return rows
        copied = earlier.X if earlier else np.empty(X.shape, dtype)
        for span in spans(len(X), self._rows_at_once(X)):
            operands, out = {"X": self._readable(X[span])}, {"copy": copied[span]}
            self.backend.compute(single_operations.copy(X.shape[1]), operands, out)
        return rows._replace(X=copied)

    def train(self, trainings: Sequence[Training], rows: Rows) -> list[EpochResults]:
        has_epochs = len(trainings[0].table) > 1
        if not (has_epochs and all(self._is_one_native_call(each, rows) for each in trainings)):
            return super().train(trainings, rows)
        return [self._train_natively(training.in_place(), rows) for training in trainings]

    def _is_one_native_call(self, training: Training, rows: Rows) -> bool:
        """Whether each epoch is one run of a program on these arrays."""
        held_out = training.validation.rows.arrays if training.validation else []
        most_rows = max([training.batch_size, *map(len, held_out)])
        is_readable = all(map(self._reads, rows.arrays + held_out))
        is_one_run = most_rows <= self.chunk_rows and not rotates(training.stages)
        return is_one_run and is_readable

    def _train_natively(self, training: Training, rows: Rows) -> EpochResults:
        theta, epochs, order = training.working.theta, len(training.table), training.indices
        series, table, result = Series(epochs), np.empty_like(training.table[0]), training.result
        thetas = np.empty((epochs * training.keeps_thetas, len(theta)), theta.dtype)

        series.copy(table, training.table)
        if training.seeds:
            items, order, seed = (
                order,
                np.empty(row_count(rows, order), np.int64),
                np.empty(1, np.int64),
            )
            shuffle = programs.shuffle(self.target, len(order), self.threads, items is not None)
            series.copy(seed, np.array(training.seeds, np.int64))
            series.program(
                shuffle, self._spares, 1, 1, {"order": order, "seed": seed, "items": items}
            )
        series.program(*self._steps_call(training, rows, order, table))
        if training.validation:
            engine, held_out = training.validation
            assert isinstance(engine, CpuEngine)
            coefficients, unused = plain_coefficients(engine, scale=1), np.empty_like(theta)
            program = engine._gradient_program(held_out, has_per_row=False)
            series.program(
                *engine._gradient_call(program, result, held_out, coefficients, unused, None)
            )
        if training.keeps_thetas:
            series.copy(thetas, result)

        totals = series.run()[:, bool(training.seeds) :]
        totals[-1, 0] += self._check_finite(*training.working)
        return EpochResults(totals[:, 0].tolist(), totals[:, 1:].ravel().tolist(), list(thetas))

    def _started(self, training: Training, rows: Rows) -> Training:
        """A single step is taken out of place, since a copy first would cost about as much."""
        if training.table.shape[:2] != (1, 1) or training.batch_size > self.chunk_rows:
            return training.in_place()
        plan = self.plan
        is_lazy = plan.lookups and lookups.lazily_updated(
            plan, tasks.gradient(plan, rows.observed, False), training.stages
        )
        is_one_run = self._reads_all(rows) and not rotates(training.stages)
        return training if is_one_run and not is_lazy else training.in_place()

    def update(
        self, stages: Stages, gradient: Array, start: Vectors, to: Vectors, coefficients: Array
    ) -> float:
        if rotates(stages):
            return float(super().update(stages, gradient, start, to, coefficients))
        arrays = {"gradient": gradient, "coefficients": coefficients, **_vectors(start, to)}
        cost = self._run_without_rows(programs.finish, arrays, stages, start is not to)
        return cost + self._check_finite(*to) if start is to else cost

    def _apply_stages(
        self, stages: Stages, gradient: Array, theta: Array, state: AnyArray, coefficients: Array
    ) -> float:
        arrays = {"gradient": gradient, "theta": theta, "coefficients": coefficients}
        arrays["state"] = theta if state is None else state
        return self._run_without_rows(programs.finish, arrays, stages, False)

    def _check_finite(self, theta: Array, state: Array) -> float:
        arrays = {"theta": theta, "state": state}
        return self._run_without_rows(programs.check_finite, arrays, len(state))

    def _run_without_rows(
        self, record: Callable[..., Program], arrays: dict[str, Array], *details: Hashable
    ) -> float:
        """Run a program that goes through the flat vectors."""
        key = record, details
        program = self._programs.get(key) or self._remember(
            key, record, self._sharing(tasks.prediction(self.plan), 1, steps=1), *details
        )
        return program.run(self._spares, 1, 1, arrays)

    def bound_predict(self, X: AnyArray) -> Bound:
        if not self._has_one_program(Rows(X)):
            return self.predict
        run, spares, count = self._prediction_program(X).run, self._spares, len(X)
        shape, dtype = (count, self.plan.prediction_width), self.plan.dtype

        def predict(theta: Array, X: AnyArray) -> tuple[Array, float]:
            out = np.empty(shape, dtype)
            return out, run(spares, count, count, {"theta": theta, "X": X, "out": out})

        return predict

    def bound_sums(self, rows: Rows, has_per_row: bool) -> Bound:
        if not self._has_one_program(rows):
            return self.sums
        program = self._gradient_program(rows, has_per_row)

        def sums(
            theta: Array, rows: Rows, coefficients: Array, per_row: Array | None
        ) -> tuple[Array, float]:
            out = np.empty(len(theta), theta.dtype)
            call = self._gradient_call(program, theta, rows, coefficients, out, per_row)
            return out, Program.run(*call)

        return sums

    def _has_one_program(self, rows: Rows) -> bool:
        """Whether they are one chunk that is read in place, whatever its values are."""
        count = len(rows.X)
        is_plain = all(type(array) is np.ndarray for array in rows.arrays) and self._reads_all(rows)
        return is_plain and 0 < count <= self.chunk_rows and count < self._sampled_rows

    def _predict(self, theta: Array, X: AnyArray, out: Array) -> float:
        X = self._readable(X)
        arrays = {"theta": theta, "X": X, "out": out} | (_nonzeros(X) if self.plan.sparse else {})
        return self._prediction_program(X).run(self._spares, len(X), len(X), arrays)

    def _prediction_program(self, X: AnyArray) -> Program:
        key = "predict", *self._forms(Rows(X), len(X))
        return self._programs.get(key) or self._remember(
            key,
            programs.prediction,
            self._sharing(tasks.prediction(self.plan), len(X)),
            self._entering(X, len(X)),
        )

    def _gradient(
        self, theta: Array, rows: Rows, coefficients: Array, out: Array, per_row: Array | None
    ) -> float:
        rows = rows.map(self._readable)
        program = self._gradient_program(rows, per_row is not None)
        return Program.run(*self._gradient_call(program, theta, rows, coefficients, out, per_row))

    def _steps(self, training: Training, rows: Rows, order: Array | None, table: Array) -> Scalar:
        if training.batch_size > self._rows_at_once(rows.X):
            return super()._steps(training, rows, order, table)
        if not rotates(training.stages):
            return Program.run(*self._steps_call(training, rows, order, table))

        # Each run of steps goes from one refresh of the bases to the next.
        refreshes = table[1:, coefficient_names(training.stages).index("refreshes")]
        total, edges = 0.0, [0, *(np.flatnonzero(refreshes) + 1).tolist(), len(table)]
        for first, last in itertools.pairwise(edges):
            span = slice(first * training.batch_size, last * training.batch_size)
            own, indices = (rows.select(span), None) if order is None else (rows, order[span])
            self._refresh_if_due(training.stages, training.working.state, table[first])
            total += Program.run(*self._steps_call(training, own, indices, table[first:last]))
        return total

    def _gradient_program(self, rows: Rows, has_per_row: bool) -> Program:
        key = has_per_row, *self._forms(rows, len(rows.X))
        return self._programs.get(key) or self._remember(
            key,
            programs.gradient,
            self._sharing(tasks.gradient(self.plan, rows.observed, has_per_row), len(rows.X)),
            self._sources(rows, len(rows.X)),
            has_per_row,
        )

    def _gradient_call(
        self,
        program: Program,
        theta: Array,
        rows: Rows,
        coefficients: Array,
        out: Array,
        per_row: Array | None,
    ) -> ProgramCall:
        count = len(rows.X)
        arrays = self._arrays(
            rows, count, theta=theta, coefficients=coefficients, gradient=out, dX=per_row, L=per_row
        )
        if self._tabled:
            graph = tasks.gradient(self.plan, rows.observed, per_row is not None)
            arrays |= lookups.room_for_scatters(self.plan, graph, count, count)
        return program, self._spares, count, count, arrays

    def _steps_call(
        self, training: Training, rows: Rows, order: Array | None, table: Array
    ) -> ProgramCall:
        rows, count, batch = rows.map(self._readable), row_count(rows, order), training.batch_size
        stages, shuffled = training.stages, order is not None
        out_of_place = training.start is not training.working
        key = stages, shuffled, out_of_place, batch, len(table), *self._forms(rows, batch)
        program = self._programs.get(key) or self._remember(
            key,
            programs.steps,
            self._sharing(
                tasks.gradient(self.plan, rows.observed, False), batch, len(table), stages
            ),
            self._sources(rows, batch),
            stages,
            shuffled,
            out_of_place,
        )
        arrays = self._arrays(rows, batch, **_vectors(training.start, training.working))
        arrays.update(coefficients=table, order=order, next_order=order)
        if self.plan.lookups:
            graph = tasks.gradient(self.plan, rows.observed, False)
            arrays |= lookups.room_for_scatters(self.plan, graph, count, batch)
            arrays |= lookups.last_step_tables(self.plan, graph, stages, program.sharing.threads)
        return program, self._spares, count, batch, arrays

    def steps_at_once(self, batch_size: int) -> int:
        # The update costs about as much as sixteen rows.
        steps = self._rows_per_call // (batch_size + 16)
        if self._tabled:
            work = (batch_size + 16) * self._row_work + 8 * self._tabled
            steps = min(
                steps, max(FEWEST_STEPS, WORK_PER_CALL // (work * self.plan.dtype.itemsize))
            )
        return max(1, min(1 << 14, steps))

    def _reads(self, array: Array) -> bool:
        is_plain = isinstance(array, np.ndarray) or (self.plan.sparse and type(array) is SparseRows)
        return is_plain and array.dtype in self._readable_dtypes

    def _arrays(self, rows: Rows, batch: int, **others: AnyArray) -> dict[str, AnyArray]:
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
        return Sources(*rows.map(source_of))._replace(X=self._entering(rows.X, batch))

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

    def _entering(self, X: AnyArray, batch: int) -> Source:
        """A sample of a large X tells whether to skip its zeros."""
        plan = self.plan
        if len(X) < self._sampled_rows or not self._sharing(tasks.prediction(plan), batch).packs:
            return source_of(X)
        sample = X[:: -(-len(X) // 16)]
        density = np.count_nonzero(sample != 0) / sample.size
        return source_of(X)._replace(
            sparse=zero_skipping.pays(density, plan.matrices[0].shape, self.target, plan.dtype)
        )

    def _sharing(self, graph: Graph, rows: int, steps: int = 0, stages: Stages = ()) -> Sharing:
        demand = scheduling.with_copies(scheduling.demand(self.plan, graph), self.target)
        demand = demand._replace(has_plain_update=not rotates(stages))
        return scheduling.sharing(demand, rows, self.threads, steps)

    def _remember(self, key: Hashable, record: Callable[..., Program], *details: object) -> Program:
        """Keep a program under a key that is quicker to make than its sharing."""
        if len(self._programs) >= 1024:
            self._programs.clear()
        self._programs[key] = program = record(self.target, self.plan, *details)
        return program

    def _readable(self, array: AnyArray) -> AnyArray:
        if self.plan.sparse and type(array) is SparseRows:
            return array
        array = np.asarray(array)
        if array.dtype in self._readable_dtypes:
            return array
        with np.errstate(over="ignore"):  # The kernels report the infinity.
            return array.astype(self.plan.row_dtype)


def source_of(array: Array) -> Source:
    width, (row_stride, column_stride) = array.shape[1], array.strides
    return Source(
        array.dtype, width, (row_stride, column_stride if width > 1 else array.dtype.itemsize)
    )


def _vectors(start: Vectors, to: Vectors) -> dict[str, Array]:
    return {
        "theta": start.theta,
        "state": start.state,
        "new_theta": to.theta,
        "new_state": to.state,
    }


def _nonzeros(X: SparseRows) -> dict[str, Array]:
    """The arguments that take the place of "X"."""
    return {"X": X.values, "columns": X.columns, "starts": X.starts, "stops": X.stops}
