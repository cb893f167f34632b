"""A network's engine on the CPU: each call is one run of a recorded program."""

from collections.abc import Callable, Hashable

import numpy as np

from ..arrays import ArrayBackend, ArrayEngine
from ..engine import Rows, Training
from ..plan import Array, Plan
from . import passes, scheduling
from .passes import Source, Sources
from .program import Program, Schedule, Workspace, address_of, driver_function
from .target import Target

ROWS_PER_SUM = 1 << 16
"""How many rows one thread adds up in the network's dtype, before the sum moves to float64."""

WORK_PER_CALL = 1 << 32
"""Bytes of weights times rows for one thread: under a tenth of a second, so Ctrl-C is heard."""

READABLE = frozenset(map(np.dtype, "?bBhHiIlLqQfd"))
"""The dtypes that `Gather` converts by itself."""


class CpuEngine(ArrayEngine):
    def __init__(self, plan: Plan, backend: ArrayBackend, target: Target, threads: int) -> None:
        super().__init__(plan, backend)
        self.target, self.threads = target, threads
        self._rows_per_call = WORK_PER_CALL // (plan.size * plan.dtype.itemsize)
        self.chunk_rows = threads * min(ROWS_PER_SUM, max(2048, self._rows_per_call))
        self._programs: dict[Hashable, Program] = {}
        self._spares: list[Workspace] = []

    def stage(self, rows: Rows) -> Rows:
        weights = None if rows.weights is None else self._readable(rows.weights)
        return Rows(self._readable(rows.X), self._readable(rows.y), weights)

    def _predict(self, theta: Array, X: Array, out: Array) -> float:
        X, count = self._readable(X), len(X)
        key = count, X.dtype, X.strides
        program = self._programs.get(key) or self._remember(
            key, passes.prediction, self._schedule(count, scheduling.WAKING), _source(X)
        )
        return program.run(self._spares, count, count, theta, X, out)

    def _gradient(
        self, theta: Array, rows: Rows, coefficients: Array, penalised: bool, out: Array
    ) -> float:
        arrays, count = [self._readable(a) for a in rows if a is not None], len(rows.X)
        key = penalised, *[(a.dtype, a.shape, a.strides) for a in arrays]
        program = self._programs.get(key) or self._remember(
            key,
            passes.gradient,
            self._schedule(count, scheduling.WAKING // 2),
            Sources(*map(_source, arrays)),
            penalised,
        )
        return program.run(self._spares, count, count, theta, coefficients, out, *arrays)

    def _steps(self, training: Training, index: slice | Array, table: Array) -> Array:
        batch = training.batch_size
        if batch > self.chunk_rows:
            return super()._steps(training, index, table)
        if isinstance(index, slice):
            rows, order, count = training.rows.select(index), [], index.stop - index.start
        else:
            rows, order, count = training.rows, [index], len(index)
        arrays = [a for a in rows if a is not None]
        program = passes.steps(
            self.target,
            self.plan,
            self._schedule(batch, max(scheduling.MEETING, scheduling.WAKING // 2 // len(table))),
            Sources(*map(_source, arrays)),
            training.l2 > 0,
            training.rule,
            table.shape[1],
            bool(order),
        )
        vectors = training.theta, training.state
        return program.run(self._spares, count, batch, *vectors, table, *order, *arrays)

    def _steps_at_once(self, batch_size: int) -> int:
        # The update costs about as much as sixteen rows.
        return max(1, min(1 << 14, self._rows_per_call // (batch_size + 16)))

    def _permutation(self, count: int, seed: int) -> Array:
        order = np.empty(count, np.int64)
        driver_function("shuffle")(address_of(order), count, seed)
        return order

    def _schedule(self, rows: int, least: int) -> Schedule:
        return scheduling.schedule(self.plan.widths, self.plan.dtype, rows, self.threads, least)

    def _remember(self, key: Hashable, record: Callable[..., Program], *details: object) -> Program:
        """Keep a program under a key that is quicker to make than its schedule."""
        if len(self._programs) >= 1024:
            self._programs.clear()
        self._programs[key] = program = record(self.target, self.plan, *details)
        return program

    def _readable(self, array: Array) -> Array:
        if array.dtype in READABLE:
            return array
        with np.errstate(over="ignore"):  # The kernels report the infinity.
            return array.astype(self.plan.dtype)


def _source(array: Array) -> Source:
    return Source(array.dtype, array.shape[1], array.strides)
