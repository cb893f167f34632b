"""The cupy backend: the reference's arithmetic, with cuBLAS and fused elementwise kernels."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from ..aliases import AnyArray, Array, DType
from ..arrays.engine import ArrayEngine
from ..arrays.operations import compute
from ..backend import ArrayBackend
from ..engine import Engine
from ..formulas import Formula
from ..formulas.dropout import scramble
from ..formulas.tracing import expression_of
from ..graph.plan import Plan
from ..graph.single_operations import SingleOperation
from .codegen import elementwise
from .engine import CudaEngine
from .routing import TENSOR_CORES

if TYPE_CHECKING:
    from .card import Card


class CudaBackend(ArrayBackend):
    name = "cupy"

    def __init__(self, card: Card, precision: str = "full") -> None:
        self.card, self.xp = card, card.xp
        self.precision = precision if card.target.capability >= TENSOR_CORES else "full"

    def compute(
        self, operation: SingleOperation, operands: Mapping[str, Array], out: Mapping[str, Array]
    ) -> dict[str, Array]:
        """It returns as soon as its work is queued, as CuPy's own functions do."""
        self.card.leave_queued()
        return compute(self, operation, operands)

    def permutation(self, items: Array, seed: int) -> AnyArray:
        """By sorting hashes, which never tie, so that the card and the host give one order."""
        xp = self.xp if self.holds(items) else np
        low, high = np.random.SeedSequence(seed).generate_state(2)
        return xp.argsort(scramble(scramble(xp.arange(len(items), dtype=np.uint32) ^ low) + high))

    def column_sums(self, D: Array) -> AnyArray:
        # This is a product, since CuPy's own sums are tuned for the contiguous axis.
        return self.matmul(self.xp.ones((1, len(D)), D.dtype), D)[0]

    def matmul(self, a: Array, b: Array, out: Array | None = None) -> Array:
        if out is None:
            out = self.xp.empty((len(a), b.shape[1]), a.dtype)
        self.card.multiply(a, b, out, self.precision)
        return out

    def exact_matmul(self, a: Array, b: Array) -> AnyArray:
        self.card.multiply(a, b, out := self.xp.empty((len(a), b.shape[1]), a.dtype), "full")
        return out

    def sparse_product(
        self, rows: Array, columns: Array, values: Array, B: Array, height: int
    ) -> AnyArray:
        """Computed by atomic additions that are all exact, so that their order changes no bit.

        CuPy's cuSPARSE would need a column-major copy of B, and cannot be recorded in a graph.
        """
        xp, terms = self.xp, (B[columns] * values[:, None]).astype(np.float64)
        total = xp.zeros((height, B.shape[1]), np.float64)
        for _ in range(2 if len(rows) else 0):
            # Adding `large` rounds the terms so coarsely that any sum of them is exact in float64.
            # The second pass adds up what that rounding has left over.
            large = abs(terms).max() * (4 * len(terms))
            leading, sums = (terms + large) - large, xp.zeros_like(total)
            xp.add.at(sums, rows, leading)
            total, terms = total + sums, terms - leading
        return total.astype(B.dtype)

    def apply(self, formula: Formula, *operands: Array) -> tuple[Array, ...]:
        return elementwise.run(self.card, expression_of(formula, len(operands)), operands)

    def asarray(self, array: Array, dtype: DType) -> AnyArray:
        if not self.holds(array):
            # CuPy reads pinned memory in place, and its owner is free to change it afterwards.
            return self.xp.asarray(super().asarray(array, dtype), blocking=True)
        return self.xp.ascontiguousarray(array, dtype)

    def adopt(self, argument: str, device_array: Any) -> AnyArray:
        if (index := device_array.__dlpack_device__()[1]) != self.card.index:
            raise ValueError(f"{argument} must be on GPU {self.card.index}, got one on GPU {index}")
        if self.holds(device_array):
            return device_array
        return self.card.borrow(device_array)

    def holds(self, array: object) -> bool:
        return isinstance(array, self.xp.ndarray)

    def to_host(self, array: AnyArray) -> AnyArray:
        return array.get() if self.holds(array) else array

    def empty_beside(self, X: Array, width: int, dtype: DType) -> AnyArray:
        return self.module_of(X).empty((len(X), width), dtype)

    def beside(self, original: Array, result: Array) -> AnyArray:
        return self.to_host(result) if self.module_of(original) is np else self.xp.asarray(result)

    def active(self) -> AbstractContextManager[None]:
        return self.card.active()

    def synchronize(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()

    def free_cached_memory(self) -> None:
        self.card.free_cached_memory()

    def is_card_error(self, error: Exception) -> bool:
        return self.card.is_card_error(error)

    def engine(self, plan: Plan) -> Engine:
        if plan.sparse:  # Each batch has a size of its own, so its steps cannot be replayed.
            return ArrayEngine(plan, self)
        return CudaEngine(plan, self, self.card, self.precision)

    @property
    def device(self) -> str:
        return f"{self.card.name} (sm_{self.card.target.capability})"


shared_backend = functools.cache(CudaBackend)
"""One for each card and precision, so that what is checked for one network serves the next."""
