"""An engine that takes each chunk of rows through the graph one node at a time."""

from collections.abc import Mapping

import numpy as np

from ..aliases import AnyArray, Array, Scalar
from ..backend import ArrayBackend
from ..engine import (
    GRADIENT_COEFFICIENTS,
    Engine,
    Route,
    Rows,
    Stages,
    coefficient_names,
    nan_unless_finite,
)
from ..graph import tasks
from ..graph.indexing import Corners
from ..graph.plan import Plan
from ..graph.single_operations import SingleOperation
from ..soap import ArrayMatrices
from .operations import ArrayOperations, compute


class ArrayEngine(Engine):
    chunk_elements = 1 << 21
    """How many activations one chunk may have, over all layers."""
    most_in_chunk = 1 << 11
    """BLAS may add up a narrow product's rows one after another, so its error grows with them."""

    def __init__(self, plan: Plan, backend: ArrayBackend) -> None:
        super().__init__(plan, backend)
        units = plan.prediction_width + sum(W.shape[0] for W in plan.matrices[:-1])
        units += plan.looked_up + (0 if plan.sparse else plan.n_in)
        rows = self.chunk_elements // units
        # Products are slow on few rows, but a chunk should not outgrow the parameters either.
        self.chunk_rows = min(max(rows, min(1024, plan.size // units + 1)), self.most_in_chunk)
        # They go to a card now, as a step that is being recorded cannot copy them.
        grids = [node.indexing.grid for node in plan.lookups if isinstance(node.indexing, Corners)]
        self._levels = {grid: grid.levels.map(self.xp.asarray) for grid in grids}

    def route(self, task: str, *, stages: Stages = (), inputs: bool = False) -> Route:
        return Route("per-layer", "the reference takes one operation at a time")

    def source(
        self, task: str, stages: Stages, inputs: bool, rows: int, step: int | None = None
    ) -> str:
        if step is not None:
            raise ValueError(f"step needs the numba backend, got {self.backend.name}")
        return self._listing(task, stages, inputs)

    def _listing(self, task: str, stages: Stages, inputs: bool) -> str:
        return "NumPy computes each node in turn."

    @np.errstate(all="ignore")
    def trace(self, theta: Array, rows: Rows, with_loss: bool = True) -> list[list[Array]]:
        ones = self.xp.ones(len(GRADIENT_COEFFICIENTS), self.plan.dtype)
        graph = tasks.trace(self.plan, rows.observed if with_loss else None)
        results = self._operations(theta, rows, ones).run(graph, self.plan.slots)
        return [[results[name] for name in results if name[0] == letter] for letter in "ZAD"]

    @np.errstate(all="ignore")
    def _apply_stages(
        self, stages: Stages, gradient: Array, theta: Array, state: AnyArray, coefficients: Array
    ) -> Scalar:
        vectors, total = [gradient, theta, *(() if state is None else state)], 0.0
        numbers = dict(zip(coefficient_names(stages), coefficients, strict=False))
        for stage in stages:
            own = [numbers[name] for name in stage.coefficients]
            if stage.on_matrices:
                ops = ArrayMatrices(self.xp, self.backend.exact_matmul, gradient, state)
                stage.formula(ops, self.plan, *own)
                continue
            for span in self.plan.ranges(stage):
                part = None, slice(span.start, span.stop)
                operands = [vectors[i][part] for i in stage.reads]
                results = self.backend.apply(stage.formula, *operands, *own)
                for i, result in zip(stage.writes, results, strict=False):
                    vectors[i][part] = result
                if stage.summed:
                    total += results[-1].sum(dtype=np.float64)
        return total

    # Overflow is how a sigmoid saturates, and NaN is how bad input is reported: neither warns.
    @np.errstate(all="ignore")
    def _predict(self, theta: Array, X: AnyArray, out: Array) -> Scalar:
        ops = self._operations(theta, Rows(X))
        A = ops.run(tasks.prediction(self.plan), self.plan.slots)["out"]
        out[:] = self.backend.beside(out, A)
        return ops.cost + self._check_rows(ops.rows.X)

    @np.errstate(all="ignore")
    def _gradient(
        self, theta: Array, rows: Rows, coefficients: Array, out: Array, per_row: Array | None
    ) -> Scalar:
        graph = tasks.gradient(self.plan, rows.observed, per_row is not None)
        ops = self._operations(theta, rows, coefficients, out)
        results = ops.run(graph, self.plan.slots)
        for span in tasks.unreached(self.plan, graph):
            out[span.start : span.stop] = 0
        if per_row is not None:
            per_row[:] = self.backend.beside(per_row, *results.values())
        return ops.cost + self._check_rows(ops.rows.X)

    def _operations(self, theta: Array, rows: Rows, *others: Array) -> ArrayOperations:
        plan, levels = self.plan, self._levels
        return ArrayOperations(self.backend, theta, rows, *others, plan=plan, levels=levels)

    def _check_rows(self, X: AnyArray) -> Scalar:
        """The lookup has looked at a sparse X already."""
        return 0.0 if self.plan.sparse else nan_unless_finite(self.xp, X)


class NumpyBackend(ArrayBackend):
    def compute(
        self, operation: SingleOperation, operands: Mapping[str, Array], out: Mapping[str, Array]
    ) -> dict[str, Array]:
        return compute(self, operation, operands)

    def engine(self, plan: Plan) -> Engine:
        return ArrayEngine(plan, self)
