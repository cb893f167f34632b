"""Finding a backend, and its four operations as users call them."""

import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fastbp_kernels.arrays import ArrayBackend
from fastbp_kernels.formulas.activations import ACTIVATIONS, ELEMENTWISE
from fastbp_kernels.plan import Array

from . import _arguments, _inputs


class BackendUnavailableError(RuntimeError):
    """A backend that was asked for by name cannot run here."""


@dataclass(frozen=True)
class BackendInfo:
    name: str
    usable: bool
    reason: str | None = None
    """Why it is not usable."""
    device: str | None = None
    simd_bits: int | None = None
    threads: int | None = None


def _open_cupy(threads: int | None) -> ArrayBackend:
    if importlib.util.find_spec("cupy") is None:
        raise BackendUnavailableError(
            "the cupy backend needs CuPy, which is not installed: install fastbp with the extra "
            'for your driver, as in pip install ".[cuda12]" or ".[cuda13]"'
        )
    try:
        from fastbp_kernels.cuda.backend import CudaBackend

        return CudaBackend()
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendUnavailableError(
            "the cupy backend needs an NVIDIA GPU, its driver, and the matching extra, cuda12 or "
            f"cuda13. CuPy says: {error}"
        ) from error


def _open_numba(threads: int | None) -> ArrayBackend:
    from fastbp_kernels.cpu.backend import CpuBackend

    return CpuBackend(threads)


_OPENERS: dict[str, Callable[[int | None], ArrayBackend]] = {
    "cupy": _open_cupy,
    "numba": _open_numba,
    "numpy": lambda threads: ArrayBackend(),
}


def _open_best(threads: int | None) -> ArrayBackend:
    try:
        return _open_cupy(threads)
    except BackendUnavailableError:
        return _open_numba(threads)


def open_backend(name: str, threads: int | None) -> ArrayBackend:
    if threads is not None:
        threads = _arguments.whole("threads", threads, least=1)
    argument = "backend"
    if name == "auto":
        argument, name = "FASTBP_BACKEND", os.environ.get("FASTBP_BACKEND") or name
    return _arguments.choice(argument, name, {"auto": _open_best} | _OPENERS)(threads)


def backends() -> dict[str, BackendInfo]:
    """Every backend by name, in the order that "auto" prefers them."""
    found = {}
    for name, opener in _OPENERS.items():
        try:
            backend = opener(None)
        except BackendUnavailableError as error:
            found[name] = BackendInfo(name, usable=False, reason=str(error))
        else:
            details = backend.device, backend.simd_bits, backend.threads
            found[name] = BackendInfo(name, True, None, *details)
    return found


class Backend:
    """The four operations, for one's own loops.

    They compute in float32 if every operand fits it, and otherwise in float64. Like NumPy's,
    they pass NaN on.
    """

    def __init__(self, implementation: ArrayBackend) -> None:
        self.name, self._ops = implementation.name, implementation

    def __repr__(self) -> str:
        return f"fastbp.get_backend({self.name!r})"

    @np.errstate(all="ignore")
    def forward(
        self, A_prev: ArrayLike, W: ArrayLike, b: ArrayLike, activation: str
    ) -> tuple[Array, Array]:
        """Z = A_prev Wᵀ + b, and A = f(Z)."""
        ops, f = self._ops, _arguments.choice("activation", activation, ACTIVATIONS)
        weights = _inputs.matrix("W", W, ops)
        rows = _inputs.matrix("A_prev", A_prev, ops, weights.shape[1])
        bias = _inputs.shaped("b", b, ops, weights.shape[:1])
        Z, A = ops.forward(*self._alike(rows, weights, bias), f)
        return ops.beside(rows, Z), ops.beside(rows, A.copy() if A is Z else A)

    @np.errstate(all="ignore")
    def delta(self, dA: ArrayLike, Z: ArrayLike, activation: str) -> Array:
        """D = dA ⊙ f′(Z)."""
        ops, f = self._ops, _arguments.choice("activation", activation, ELEMENTWISE)
        rows = _inputs.matrix("dA", dA, ops)
        upstream, z = self._alike(rows, _inputs.shaped("Z", Z, ops, rows.shape))
        return ops.beside(rows, ops.delta(upstream, z, None, f))

    @np.errstate(all="ignore")
    def backward(self, D: ArrayLike, W: ArrayLike) -> Array:
        """dA_prev = D W."""
        weights = _inputs.matrix("W", W, self._ops)
        rows = _inputs.matrix("D", D, self._ops, len(weights))
        return self._ops.beside(rows, self._ops.backward(*self._alike(rows, weights)))

    @np.errstate(all="ignore")
    def reduce(self, D: ArrayLike, A_prev: ArrayLike) -> tuple[Array, Array]:
        """dW = (1/m) Dᵀ A_prev, and db = (1/m) Dᵀ 1."""
        ops = self._ops
        rows, entering = _inputs.matrix("D", D, ops), _inputs.matrix("A_prev", A_prev, ops)
        if len(entering) != len(rows):
            raise ValueError(f"A_prev must have {len(rows)} rows, as D has, got {len(entering)}")
        deltas, entering = self._alike(rows, entering)
        dW, db = ops.sums(deltas, entering)
        dW /= len(rows)
        db /= len(rows)
        return ops.beside(rows, dW), ops.beside(rows, db)

    def _alike(self, *arrays: Array) -> list[Array]:
        fits = all(
            array.dtype.itemsize <= (4 if array.dtype.kind == "f" else 2) for array in arrays
        )
        dtype = np.dtype(np.float32 if fits else np.float64)
        return [self._ops.asarray(array, dtype) for array in arrays]


def get_backend(name: str = "auto", threads: int | None = None) -> Backend:
    """The operations of "cupy", "numba" or "numpy", or of the best that works here."""
    return Backend(open_backend(name, threads))
