"""The four operations one by one, on the microkernels that the fused pass uses."""

import functools
import math
from collections.abc import Callable

import numpy as np

from ..aliases import Array, DType
from ..backend import ArrayBackend
from ..engine import Engine, spans
from ..formulas.activations import ActivationFormula
from ..formulas.tracing import ROW_REDUCTIONS, expression_of
from ..graph.plan import Plan
from . import threads
from .codegen import bfloat16
from .codegen.target import Target, host
from .engine import ROWS_PER_SUM, CpuEngine
from .microkernels.copies import CACHE_LINE
from .planning import scheduling
from .planning.recorder import Recorder
from .planning.sources import Source
from .planning.tiles import ProgramOperations
from .runtime.matrix import TILE_ROWS, Matrix, Size
from .runtime.native import permutation
from .runtime.program import Program, Sharing, Workspace, address_of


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
        self._with_threads: dict[int, CpuBackend] = {}

    def divided(self, jobs: int) -> tuple[int, ArrayBackend]:
        allowed = min(self.threads, threads.allowed())
        if (count := min(jobs, allowed)) < 2:
            return 1, self
        if allowed // count not in self._with_threads:
            self._with_threads[allowed // count] = CpuBackend(allowed // count, self.target)
        return count, self._with_threads[allowed // count]

    def forward(
        self, A_prev: Array, W: Array, b: Array, f: ActivationFormula, out: Array = None
    ) -> tuple[Array, Array]:
        Z, A = out or (np.empty((len(A_prev), len(W)), W.dtype) for _ in range(2))
        self._run(_forward, W.shape, f, A_prev=A_prev, Z=Z, A=A, W=W, b=b)
        return Z, A

    def delta(self, dA: Array, Z: Array, f: ActivationFormula, out: Array = None) -> Array:
        D = np.empty(Z.shape, Z.dtype) if out is None else out
        # An elementwise formula need not know where a row ends.
        width = Z.shape[1] if expression_of(f.delta_from_z, 2).uses(ROW_REDUCTIONS) else 1
        self._run(_delta, (width, 1), f, dA=dA.reshape(-1, width), Z=Z, D=D)
        return D

    def backward(self, D: Array, W: Array, out: Array = None) -> Array:
        dA = np.empty((len(D), W.shape[1]), W.dtype) if out is None else out
        self._run(_backward, W.shape, None, D=D, dA=dA, W=W)
        return dA

    def reduced(self, D: Array, A_prev: Array) -> tuple[Array, Array]:
        n_out, n_in = D.shape[1], A_prev.shape[1]
        chunks = list(spans(len(D), self.threads * ROWS_PER_SUM))
        parts = np.empty((len(chunks), n_out * (n_in + 1)), D.dtype)
        for span, part in zip(chunks, parts, strict=True):
            self._run(_reduce, (n_out, n_in), None, D=D[span], A_prev=A_prev[span], sums=part)
        sums = parts[0] if len(parts) == 1 else parts.sum(0, np.float64).astype(D.dtype)
        return sums[:-n_out].reshape(n_out, n_in), sums[-n_out:]

    def permutation(self, items: Array, seed: int) -> Array:
        return permutation(len(items), seed)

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

    def _run(
        self,
        record: "Recording",
        shape: tuple[int, int],
        f: ActivationFormula | None,
        **arrays: Array,
    ) -> None:
        """`shape` is that of W, and the arrays are contiguous and of one dtype."""
        first = next(iter(arrays.values()))
        rows, dtype = len(first), first.dtype
        demand = scheduling.Demand(dtype, shape[1], (shape,), live_units=sum(shape))
        sharing = scheduling.sharing(demand, rows, self.threads)
        if record is _delta:
            sharing = Sharing(-(-(1 << 14) // shape[0]), sharing.threads, splits_steps=False)
        program = _program(self.target, dtype, sharing, record, shape, f)
        program.run(self._spares, rows, rows, arrays)


Recording = Callable[..., None]


@functools.lru_cache(maxsize=256)
def _program(
    target: Target,
    dtype: DType,
    sharing: Sharing,
    record: Recording,
    shape: tuple[int, int],
    f: ActivationFormula | None,
) -> Program:
    recorder = Recorder(target, dtype, sharing)
    record(ProgramOperations(recorder), *shape, *([f] if f else []))
    return recorder.program()


def _source(ops: ProgramOperations, width: int) -> Source:
    itemsize = ops.recorder.itemsize
    return Source(ops.recorder.dtype, width, (width * itemsize, itemsize))


def _store(ops: ProgramOperations, name: str, result: Matrix) -> None:
    out = ops.memory.argument(name, TILE_ROWS, result.columns.fixed)
    ops.recorder.prefetch(out, ops.recorder.itemsize)
    ops.recorder.copy(out, result)


def _forward(ops: ProgramOperations, n_out: int, n_in: int, f: ActivationFormula) -> None:
    A_prev = ops.reader.for_product("A_prev", _source(ops, n_in), n_out, reduced=False)
    W, b = ops.memory.argument("W", Size(n_out), n_in), ops.memory.argument("b", Size(1), n_out)
    Z = ops.forward(A_prev, W, b)
    _store(ops, "Z", Z)
    _store(ops, "A", *ops.apply(expression_of(f.activate, 1), [Z], n_out))


def _delta(ops: ProgramOperations, n_out: int, n_in: int, f: ActivationFormula) -> None:
    dA, Z, D = (ops.memory.argument(name, TILE_ROWS, n_out) for name in ("dA", "Z", "D"))
    ops.recorder.elementwise(expression_of(f.delta_from_z, 2), [dA, Z], [D])


def _backward(ops: ProgramOperations, n_out: int, n_in: int) -> None:
    D = ops.reader.for_product("D", _source(ops, n_out), n_in, reduced=False)
    _store(ops, "dA", ops.backward(D, ops.memory.argument("W", Size(n_out), n_in)))


def _reduce(ops: ProgramOperations, n_out: int, n_in: int) -> None:
    D = ops.reader.load("D", _source(ops, n_out))
    A_prev = ops.reader.load("A_prev", _source(ops, n_in))
    with ops.summing_into(ops.memory.argument("sums", Size(1), n_out * (n_in + 1))):
        ops.reduce(D, A_prev, ops.sums.reshaped(0, n_out, n_in), adds=False)
        ops.reduce(D, None, ops.sums.reshaped(n_out * n_in, 1, n_out), adds=False)
