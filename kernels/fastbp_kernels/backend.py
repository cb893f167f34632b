"""What every backend has beside its engines: arrays, and the arithmetic on whole ones."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from .aliases import AnyArray, Array, DType
from .formulas import Formula, Namespace, on_numpy
from .formulas.tracing import expression_of
from .graph.plan import Plan
from .graph.single_operations import SingleOperation
from .sparse import SparseRows

NO_CONTEXT = nullcontext()


def on_host(array: AnyArray) -> AnyArray:
    """A copy of an array that is on a card, and any other as it is."""
    return array.get() if hasattr(array, "__cuda_array_interface__") else array


def card_of(value: object) -> int | None:
    """The number of the card that holds an array of any library, or None."""
    kind = type(value)
    if kind is np.ndarray:
        return None
    array: Any = getattr(value, "data", None) if hasattr(kind, "tocsr") else value
    if not hasattr(array, "__dlpack_device__"):
        return None
    device_type, number = array.__dlpack_device__()
    # These are DLPack's numbers for CUDA memory, plain and managed.
    return int(number) if device_type in (2, 13) else None


class ArrayBackend(ABC):
    """Where arrays live, and what computes on whole ones. The methods here are NumPy's."""

    name = "numpy"
    xp: Namespace = np
    simd_bits: int | None = None
    threads: int | None = None
    fetch: Callable[[str, object], Array] | None = None
    """On the host, what copies an array from a card. Without it, such an array is refused."""

    @abstractmethod
    def compute(
        self, operation: SingleOperation, operands: Mapping[str, Array], out: Mapping[str, Array]
    ) -> dict[str, Array]:
        """The graph's results, or if it has none "sums", its flat gradient.

        `operands` are what it reads and its slots, in one dtype and contiguous, unless they are
        only copied. A result may be written to the array of its name in `out`.
        """

    def matmul(self, a: Array, b: Array, out: Array | None = None) -> Array:
        return np.matmul(a, b, out=out)

    def exact_matmul(self, a: Array, b: Array) -> AnyArray:
        """In full precision, whatever `matmul` has."""
        return np.matmul(a, b)

    def column_sums(self, D: Array) -> AnyArray:
        return D.sum(axis=0, dtype=np.float64).astype(D.dtype)

    def sparse_product(
        self, rows: Array, columns: Array, values: Array, B: Array, height: int
    ) -> AnyArray:
        """S B, for the S of `height` rows that has these entries. Repeated ones add up."""
        from scipy import sparse  # Whoever has a sparse matrix has imported it already.

        return sparse.coo_array((values, (rows, columns)), shape=(height, len(B))) @ B

    def apply(self, formula: Formula, *operands: Array) -> tuple[Array, ...]:
        return on_numpy.evaluate(expression_of(formula, len(operands)), *operands)

    def permutation(self, items: Array, seed: int) -> Array:
        """Of the numbers below `len(items)`. It lives where the items do."""
        return np.random.RandomState(seed % 2**32).permutation(len(items))

    def asarray(self, array: Array, dtype: DType) -> Array:
        """`array` where this backend computes, contiguous and in `dtype`."""
        return np.ascontiguousarray(array, dtype)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> AnyArray:
        """A new array that needs no `aligned` copy."""
        return self.xp.empty(shape, dtype)

    def aligned(self, array: Array) -> Array:
        """One of this backend's arrays, or a copy if that would be quicker to read many times."""
        return array

    def adopt(self, argument: str, device_array: object) -> Array:
        """Another library's array that is on a card, as one of this backend's."""
        if self.fetch:
            return self.fetch(argument, device_array)
        raise TypeError(
            f"{argument} is on a GPU, but the backend is {self.name}: use backend='cupy'"
        )

    def holds(self, array: object) -> bool:
        """Whether the array is on this backend's card."""
        return False

    def module_of(self, array: object) -> Namespace:
        """NumPy, or the library of arrays on this backend's card."""
        values = array.values if isinstance(array, SparseRows) else array
        return self.xp if self.holds(values) else np

    def empty_beside(self, X: Array, width: int, dtype: DType) -> Array:
        """A row for each of X's, living where X does."""
        return np.empty((len(X), width), dtype)

    def to_host(self, array: AnyArray) -> AnyArray:
        return array

    def beside(self, original: Array, result: Array) -> Array:
        """`result`, living where `original` does."""
        return result

    def divided(self, jobs: int) -> tuple[int, "ArrayBackend"]:
        """How many of so many independent jobs can run side by side, and the backend for each."""
        return 1, self

    def active(self) -> AbstractContextManager[None]:
        """Whatever touches this backend's arrays does so within this."""
        return NO_CONTEXT

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the work that this thread has queued, so that every other sees its results."""

    def free_cached_memory(self) -> None:  # noqa: B027
        """Give back the card's memory that no array uses."""

    def is_card_error(self, error: Exception) -> bool:
        """Whether CUDA or cuBLAS raised it."""
        return False

    @abstractmethod
    def engine(self, plan: Plan) -> Any:
        """An `Engine` for the plan."""

    @property
    def device(self) -> str:
        return f"{platform.machine()} CPU"
