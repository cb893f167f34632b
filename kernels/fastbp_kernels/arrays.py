"""The reference: backpropagation layer by layer, on whole arrays.

With NumPy this is the `numpy` backend. The `cupy` backend's per-layer route is the same code,
with `matmul` sent to cuBLAS and `apply` to fused elementwise kernels.
"""

import platform

import numpy as np

from . import backprop
from .backprop import Parameters
from .engine import GRADIENT_COEFFICIENTS, Engine, Rows, Training
from .formulas import Formula, Namespace
from .formulas.activations import Activation
from .formulas.updates import penalise
from .plan import Array, DType, Plan


class ArrayBackend:
    name = "numpy"
    xp: Namespace = np
    simd_bits: int | None = None
    threads: int | None = None

    def forward(self, A_prev: Array, W: Array, b: Array, f: Activation) -> tuple[Array, Array]:
        Z, A = self.apply(f.shift_and_activate, self.matmul(A_prev, W.T), b)
        return Z, A

    def delta(self, dA: Array, Z: Array, A: Array | None, f: Activation) -> Array:
        if A is None:
            return self.apply(f.delta_from_z, dA, Z)[0]
        return self.apply(f.delta, dA, Z, A)[0]

    def backward(self, D: Array, W: Array) -> Array:
        return self.matmul(D, W)

    def reduce(self, D: Array, A_prev: Array, dW: Array, db: Array) -> None:
        self.matmul(D.T, A_prev, out=dW)
        db[:] = D.sum(axis=0, dtype=np.float64)

    def sums(self, D: Array, A_prev: Array) -> tuple[Array, Array]:
        """What `reduce` gives, in arrays of their own."""
        dW = self.xp.empty((D.shape[1], A_prev.shape[1]), D.dtype)
        db = self.xp.empty(D.shape[1], D.dtype)
        self.reduce(D, A_prev, dW, db)
        return dW, db

    def matmul(self, a: Array, b: Array, out: Array | None = None) -> Array:
        return np.matmul(a, b, out=out)

    def apply(self, formula: Formula, *operands: Array) -> tuple[Array, ...]:
        return formula(np, *operands)

    def asarray(self, array: Array, dtype: DType) -> Array:
        """`array` where this backend computes, contiguous and in `dtype`."""
        return np.ascontiguousarray(array, dtype)

    def adopt(self, argument: str, device_array: object) -> Array:
        raise TypeError(
            f"{argument} is on a GPU, but the backend is {self.name}: use backend='cupy'"
        )

    def to_host(self, array: Array) -> Array:
        return array

    def beside(self, original: Array, result: Array) -> Array:
        """`result`, living where `original` does."""
        return self.to_host(result) if isinstance(original, np.ndarray) else result

    def engine(self, plan: Plan) -> Engine:
        return ArrayEngine(plan, self)

    @property
    def device(self) -> str:
        return f"{platform.machine()} CPU"


class ArrayEngine(Engine):
    chunk_elements = 1 << 21
    """How many activations one chunk may have, over all layers."""

    def __init__(self, plan: Plan, backend: ArrayBackend) -> None:
        super().__init__(plan)
        self.backend, self.xp = backend, backend.xp
        self.chunk_rows = max(1024, self.chunk_elements // sum(plan.widths))
        self.units = self.xp.arange(plan.widths[-1], dtype=plan.dtype)

    @np.errstate(all="ignore")
    def trace(self, theta: Array, rows: Rows) -> tuple[list[Array], list[Array], list[Array]]:
        one = self.plan.dtype.type(1)
        Zs, entering, Ds, _ = self._backpropagate(theta, rows, one, self.xp.empty_like(theta))
        (output,) = self.backend.apply(self.plan.activations[-1].activate, Zs[-1])
        return Zs, [*entering[1:], output], Ds

    def _backpropagate(
        self, theta: Array, rows: Rows, scale: Array, out: Array
    ) -> tuple[list[Array], list[Array], list[Array], Array]:
        """Fill `out`. Returns each layer's Z, entering A and D, and Σ s L."""
        plan, ops = self.plan, self.backend
        X, y = ops.asarray(rows.X, plan.dtype), ops.asarray(rows.y, plan.dtype)
        weight = plan.dtype.type(1)
        if rows.weights is not None:
            weight = ops.asarray(rows.weights, plan.dtype)
        head = plan.head(labels=y.shape[1] != plan.widths[-1])
        totals = [self._nan_unless_finite(X)]

        def output_delta(Z: Array) -> Array:
            D, terms = ops.apply(head, Z, y, self.units, weight, scale)
            totals.append(terms.sum(dtype=np.float64))
            return D

        layers = backprop.backpropagate(
            ops, X, self._split(theta), plan.activations, output_delta, self._split(out)
        )
        return *layers, sum(totals)

    # Overflow is how a sigmoid saturates, and NaN is how bad input is reported: neither warns.
    @np.errstate(all="ignore")
    def _predict(self, theta: Array, X: Array, out: Array) -> Array:
        X = self.backend.asarray(X, self.plan.dtype)
        _, As = backprop.forward(self.backend, X, self._split(theta), self.plan.activations)
        out[:] = As[-1]
        return self._nan_unless_finite(X)

    @np.errstate(all="ignore")
    def _gradient(
        self, theta: Array, rows: Rows, coefficients: Array, penalised: bool, out: Array
    ) -> Array:
        *_, total = self._backpropagate(theta, rows, coefficients[0], out)
        return total + self._penalise(theta, coefficients, out) if penalised else total

    def _penalise(self, theta: Array, coefficients: Array, gradient: Array) -> Array:
        weights, (l2, mass) = slice(self.plan.weight_count), coefficients[1:GRADIENT_COEFFICIENTS]
        gradient[weights], terms = self.backend.apply(
            penalise, gradient[weights], theta[weights], l2, mass
        )
        return terms.sum(dtype=np.float64)

    @np.errstate(all="ignore")
    def _update(self, training: Training, gradient: Array, coefficients: Array) -> None:
        vectors = (training.theta, *training.state)
        own = coefficients[GRADIENT_COEFFICIENTS:]
        updated = self.backend.apply(training.rule.formula, *vectors, gradient, *own)
        for vector, new in zip(vectors, updated, strict=True):
            vector[:] = new

    def _split(self, flat: Array) -> Parameters[Array]:
        return Parameters(self.plan.weights(flat), self.plan.biases(flat))
