"""The numba backend: engines and single operations that run as programs of microkernels."""

import math
from collections.abc import Hashable, Mapping

import numpy as np

from ..aliases import Array, DType
from ..backend import ArrayBackend
from ..engine import Engine, spans
from ..graph.plan import Plan
from ..graph.single_operations import SingleOperation
from . import threads
from .codegen import bfloat16
from .codegen.target import Target, host
from .engine import ROWS_PER_SUM, CpuEngine, source_of
from .microkernels.copies import CACHE_LINE
from .planning import programs, single_operations
from .runtime.program import Program, Workspace, address_of


class CpuBackend(ArrayBackend):
    name = "numba"
    threads: int

    def __init__(
        self, thread_count: int | None = None, target: Target | None = None, precision: str = "full"
    ) -> None:
        self.target = target or host()
        if precision == "bf16" and bfloat16.pays(self.target):
            self.target = self.target._replace(rounds=True)
        self.threads = min(thread_count or threads.default_count(), threads.cores())
        self.simd_bits = 8 * self.target.blocking.vector_bytes
        self._spares: list[Workspace] = []
        self._programs: dict[Hashable, Program] = {}
        self._with_threads: dict[int, CpuBackend] = {}

    def divided(self, jobs: int) -> tuple[int, ArrayBackend]:
        allowed = min(self.threads, threads.allowed())
        if (count := min(jobs, allowed)) < 2:
            return 1, self
        if allowed // count not in self._with_threads:
            self._with_threads[allowed // count] = CpuBackend(allowed // count, self.target)
        return count, self._with_threads[allowed // count]

    def compute(
        self, operation: SingleOperation, operands: Mapping[str, Array], out: Mapping[str, Array]
    ) -> dict[str, Array]:
        (graph, n_in, n_out), X = operation, operands["X"]
        if graph.results:
            results = {
                name: out[name] if out else np.empty((len(X), value.width), X.dtype)
                for name, value in graph.results.items()
            }
            self._run(operation, {**operands, **results}, next(iter(results.values())).dtype)
            return results
        # Chunks add up in float64, so that the error does not grow with the rows.
        chunks = list(spans(len(X), self.threads * ROWS_PER_SUM))
        sums = np.empty((len(chunks), n_out * (n_in + 1)), X.dtype)
        for span, own in zip(chunks, sums, strict=True):
            self._run(operation, {"X": X[span], "y": operands["y"][span], "sums": own}, X.dtype)
        return {"sums": sums[0] if len(sums) == 1 else sums.sum(0, np.float64).astype(X.dtype)}

    def permutation(self, items: Array, seed: int) -> Array:
        arrays = {"order": np.empty(len(items), np.int64), "seed": np.array([seed], np.int64)}
        programs.shuffle(self.target, len(items), self.threads, False).run(
            self._spares, 1, 1, arrays
        )
        return arrays["order"]

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        memory = np.empty(math.prod(shape) + CACHE_LINE, dtype)
        start = -address_of(memory) % CACHE_LINE // dtype.itemsize
        return memory[start : start + math.prod(shape)].reshape(shape)

    def aligned(self, array: Array) -> Array:
        if address_of(array) % CACHE_LINE == 0:
            return array
        copy = self.empty(array.shape, array.dtype)
        copy[...] = array
        return copy

    def engine(self, plan: Plan) -> Engine:
        return CpuEngine(plan, self, self.target, self.threads, self._spares)

    @property
    def device(self) -> str:
        return f"{super().device} ({self.target.cpu})"

    def _run(self, operation: SingleOperation, arrays: dict[str, Array], dtype: DType) -> None:
        X, y = arrays["X"], arrays.get("y")
        key = operation.graph, dtype, X.dtype, X.shape, X.strides, y is None or y.strides
        if not (program := self._programs.get(key)):
            if len(self._programs) >= 256:
                self._programs.clear()
            sources = source_of(X), None if y is None else source_of(y)
            self._programs[key] = program = single_operations.program(
                self.target, dtype, operation, len(X), self.threads, *sources
            )
        program.run(self._spares, len(X), len(X), arrays)
