"""The graph's operations, computed on whole arrays."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import cast

import numpy as np

from ..aliases import AnyArray, Array, Scalar
from ..backend import ArrayBackend
from ..engine import GRADIENT_COEFFICIENTS, Rows, nan_unless_finite
from ..forks import cached_property
from ..formulas import Formula
from ..formulas.tracing import Expression
from ..graph.indexing import (
    ArrayLibrary,
    Category,
    Corners,
    Grid,
    Indexing,
    Levels,
    Nonzeros,
    WeightedIndices,
)
from ..graph.operations import Operations
from ..graph.plan import Plan
from ..graph.single_operations import SingleOperation
from ..graph.slots import Slot


class ArrayOperations(Operations[Array]):
    """The operations on one chunk of rows. `cost` adds up the terms of the loss."""

    def __init__(
        self,
        backend: ArrayBackend,
        theta: Array,
        rows: Rows,
        coefficients: AnyArray = None,
        gradient: Array | None = None,
        *,
        plan: Plan | None = None,
        levels: Mapping[Grid, Levels] | None = None,
    ) -> None:
        """Lookups need the `plan`, and each grid's `levels` as the backend's arrays."""
        self.backend, self.xp, self.dtype = backend, backend.xp, theta.dtype
        X, self._levels = rows.X, levels or {}
        self.rows = rows._replace(X=None).map(lambda array: backend.asarray(array, self.dtype))
        if not (plan and plan.sparse):
            self._exact_X = backend.asarray(X, plan.row_dtype if plan else self.dtype)
            X = backend.asarray(self._exact_X, self.dtype)
        self.rows = self.rows._replace(X=X)
        self._theta, self._coefficients, self._gradient = theta, coefficients, gradient
        self.cost: Scalar = 0.0

    def forward(self, A: Array, W: Array, b: Array | None) -> Array:
        Z = self.backend.matmul(A, W.T)
        if b is not None:
            Z += b
        return Z

    def exact_forward(self, A: Array, W: Array) -> AnyArray:
        return self.backend.exact_matmul(A, W.T)

    def apply(
        self, expression: Expression, operands: Sequence[Array], width: int, summed: bool = False
    ) -> Sequence[Array]:
        results = self.backend.apply(cast(Formula, expression), *operands)
        if summed:
            self.cost = self.cost + results[-1].sum(dtype=np.float64)
        return results[: len(results) - summed]

    def backward(self, D: Array, W: Array) -> Array:
        return self.backend.matmul(D, W)

    def reduce(self, D: Array, A: Array | None, into: Array, adds: bool) -> None:
        if A is not None and not into.flags.c_contiguous:
            D, A, into = A, D, into.T
        if A is not None and not adds:
            self.backend.matmul(D.T, A, out=into)
            return
        sums = self.backend.column_sums(D) if A is None else self.backend.matmul(D.T, A)
        into[...] = into + sums if adds else sums

    def lookup(self, X: Array, indexing: Indexing, table: Array, b: Array | None) -> AnyArray:
        if isinstance(indexing, Nonzeros):
            rows, columns, values = self._nonzeros
            self.cost = self.cost + nan_unless_finite(self.xp, values)
            return self.backend.sparse_product(rows, columns, values, table.T, len(X)) + b
        selected = self._weighted_indices(X, indexing)
        self.cost = self.cost + nan_unless_finite(self.xp, selected[0][1])
        total: AnyArray = sum(table[rows] * weights[:, :, None] for rows, weights in selected)
        return total.reshape(len(X), -1)

    def scatter(self, X: Array, D: Array, indexing: Indexing, into: Slot, adds: bool) -> None:
        gradient, product = self.gradient(into), self.backend.sparse_product
        if isinstance(indexing, Nonzeros):
            (rows, columns, values), gradient = self._nonzeros, gradient.T
            sums = product(columns, rows, values, D, len(gradient))
        else:
            # Each level's part of D becomes a row, and the corners are listed one after another.
            selected, deltas = self._weighted_indices(X, indexing), D.reshape(-1, into.shape[1])
            rows, weights = (
                self.xp.concatenate([array.ravel() for array in arrays])
                for arrays in zip(*selected, strict=True)
            )
            sums = product(
                rows, self.xp.arange(len(rows)) % len(deltas), weights, deltas, len(gradient)
            )
        gradient[...] = gradient + sums if adds else sums

    def _weighted_indices(self, X: Array, indexing: Category | Corners) -> list[WeightedIndices]:
        library = ArrayLibrary(
            self.xp, lambda array: array.astype(np.int64), self._levels.__getitem__
        )
        source = self._exact_X if isinstance(indexing, Category) else X
        point = [source[:, i : i + 1].astype(np.float64) for i in indexing.columns]
        return [
            (rows, part.astype(self.dtype))
            for rows, part in indexing.weighted_indices(library, point)
        ]

    @cached_property
    def _nonzeros(self) -> tuple[Array, Array, Array]:
        """The nonzeros' rows, columns and values. One out of range becomes a NaN in column 0."""
        X, xp, asarray = self.rows.X, self.xp, self.backend.asarray
        *places, values = X.entries()
        rows, columns = (asarray(array, np.dtype(np.int64)) for array in places)
        inside = (columns >= 0) & (columns < X.width)
        values = xp.where(inside, asarray(values, self.dtype), self.dtype.type(np.nan))
        return rows, xp.where(inside, columns, 0), values

    def split(self, whole: Array, widths: Sequence[int]) -> Sequence[Array]:
        edges = pairwise(accumulate(widths, initial=0))
        return [self.backend.asarray(whole[:, start:stop], self.dtype) for start, stop in edges]

    def join(self, parts: Sequence[Array]) -> AnyArray:
        edges = list(accumulate((part.shape[1] for part in parts), initial=0))
        whole = self.xp.empty((len(self.rows.X), edges[-1]), self.dtype)
        for part, (start, stop) in zip(parts, pairwise(edges), strict=True):
            whole[:, start:stop] = part
        return whole

    def read(self, name: str, width: int) -> AnyArray:
        if name == "places":
            return self.xp.arange(len(self.rows.X), dtype=self.dtype)[:, None]
        return getattr(self.rows, name)

    def basis(self, unit: int | None, width: int) -> AnyArray:
        rows = self.xp.zeros((len(self.rows.X), width), self.dtype)
        if unit is not None:
            rows[:, unit] = 1
        return rows

    def count(self, first: float, width: int) -> AnyArray:
        if width == 1:
            return self.dtype.type(first)
        return self.xp.arange(first, first + width, dtype=self.dtype)

    def coefficient(self, name: str) -> AnyArray:
        return self._coefficients[GRADIENT_COEFFICIENTS.index(name)]

    def parameter(self, slot: Slot) -> AnyArray:
        return slot.view(self._theta)

    def gradient(self, slot: Slot) -> AnyArray:
        return slot.view(self._gradient)


class _OnOperands(ArrayOperations):
    """For a single operation, whose parameters are arrays of their own."""

    def __init__(self, backend: ArrayBackend, operands: Mapping[str, Array], sums: Array) -> None:
        super().__init__(backend, sums, Rows(operands["X"], operands.get("y")), gradient=sums)
        self._operands = operands

    def parameter(self, slot: Slot) -> Array:
        return self._operands[slot.name]


@np.errstate(all="ignore")
def compute(
    backend: ArrayBackend, operation: SingleOperation, operands: Mapping[str, Array]
) -> dict[str, Array]:
    """`ArrayBackend.compute`, into new arrays."""
    graph, n_in, n_out = operation
    sums = backend.xp.empty(0 if graph.results else n_out * (n_in + 1), operands["X"].dtype)
    return _OnOperands(backend, operands, sums).run(graph, operation.slots) or {"sums": sums}
