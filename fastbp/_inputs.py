"""Users' arrays, checked and viewed as the engines take them. Nothing large is copied.

X is not searched for NaN here. The engines notice it in passing, and only then does
`refuse_non_finite` look for the place.
"""

import math
from typing import NoReturn

import numpy as np

from fastbp_kernels.arrays import ArrayBackend
from fastbp_kernels.engine import Rows, spans
from fastbp_kernels.plan import Array, DType, Plan

SCAN_ELEMENTS = 1 << 18
_KINDS = {
    "c": "complex numbers",
    "U": "text",
    "S": "text",
    "T": "text",
    "M": "dates",
    "m": "durations",
}


def real_array(argument: str, value: object, backend: ArrayBackend) -> Array:
    """`value` as an array of real numbers, in its own dtype and wherever it lives."""
    if type(value) is np.ndarray:
        array = value
    elif np.ma.is_masked(value):
        raise ValueError(f"{argument} has masked values: fill them or drop their rows")
    elif _is_on_gpu(value):
        array = backend.adopt(argument, value)
    elif hasattr(value, "toarray"):
        raise TypeError(f"{argument} must be dense, got a sparse matrix: pass {argument}.toarray()")
    else:
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{argument} must have rows of one length: {error}") from None
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind == "O":
        return _from_objects(argument, array)
    found = _KINDS.get(array.dtype.kind, "records")
    raise TypeError(f"{argument} must hold real numbers, got {found} ({array.dtype})")


def _is_on_gpu(value: object) -> bool:
    locate = getattr(value, "__dlpack_device__", None)
    return locate is not None and locate()[0] in (2, 13)  # DLPack's CUDA and CUDA-managed memory.


def _from_objects(argument: str, array: Array) -> Array:
    """A data frame whose columns differ in type arrives as Python objects."""
    for kind in set(map(type, array.flat)):
        if issubclass(kind, str | bytes | complex | np.complexfloating) or not hasattr(
            kind, "__float__"
        ):
            found = "text" if issubclass(kind, str | bytes) else kind.__name__
            raise TypeError(f"{argument} must hold real numbers, got {found}")
    return array.astype(np.float64)


def matrix(
    argument: str, value: object, backend: ArrayBackend, columns: int | None = None
) -> Array:
    array = real_array(argument, value, backend)
    if array.ndim != 2 or (columns is not None and array.shape[1] != columns):
        raise ValueError(f"{argument} must have shape (m, {columns or 'n'}), got {array.shape}")
    if array.size == 0:
        raise ValueError(f"{argument} must not be empty, got shape {array.shape}")
    return array


def shaped(argument: str, value: object, backend: ArrayBackend, shape: tuple[int, ...]) -> Array:
    array = real_array(argument, value, backend)
    if array.shape != shape:
        raise ValueError(f"{argument} must have shape {shape}, got {array.shape}")
    return array


def observations(
    plan: Plan, backend: ArrayBackend, X: object, y: object, sample_weight: object
) -> tuple[Rows, float, float]:
    """The rows, their total weight, and the factor that was taken out of the sample weights."""
    features = matrix("X", X, backend, plan.widths[0])
    targets = _targets(plan, real_array("y", y, backend), len(features))
    if sample_weight is None:
        return Rows(features, targets, None), len(features), 1.0
    weights = shaped("sample_weight", sample_weight, backend, (len(features),))[:, None]
    heaviest = _largest_within("sample_weight", weights, math.inf, "be finite and not negative")
    # Only ratios matter to the sums, and in float32 extreme weights would lose them.
    factor = 1.0 if heaviest == 0 or 1e-6 < heaviest < 1e6 else heaviest
    if factor != 1:
        weights = weights.astype(np.float64) / factor
    return Rows(features, targets, weights), float(weights.sum(dtype=np.float64)), factor


def _targets(plan: Plan, y: Array, count: int) -> Array:
    width, loss = plan.widths[-1], plan.loss
    is_column = y.shape in ((count,), (count, 1))
    if y.shape != (count, width) and not (is_column and (width == 1 or loss.takes_labels)):
        also = f" or ({count},)" if width == 1 or loss.takes_labels else ""
        raise ValueError(f"y must have shape ({count}, {width}){also}, got {y.shape}")
    labels = loss.takes_labels and y.shape != (count, width)
    y = y[:, None] if y.ndim == 1 else y
    if labels:
        expected = f"hold class labels, whole numbers from 0 to {width - 1}"
        _largest_within("y", y, width - 1, expected)
        if y.dtype.kind == "f" and (fractions := y != y.round()).any():
            _refuse("y", expected, y, fractions)
        # With one class, a column of labels could not be told from one of probabilities.
        return y + 1 if width == 1 else y
    if loss.targets_are_probabilities:
        _largest_within("y", y, 1, f"be in [0, 1] for the {loss.name} loss")
    return y


def _largest_within(argument: str, array: Array, most: float, expected: str) -> float:
    largest = float(array.max())
    if not (float(array.min()) >= 0 and largest <= most and largest < math.inf):
        _refuse(argument, expected, array, ~((array >= 0) & (array <= most) & (array < math.inf)))
    return largest


def refuse_non_finite(dtype: DType, **arrays: Array) -> None:
    """Raise if any of the arrays holds a value that is not finite in `dtype`."""
    for argument, array in arrays.items():
        for span in spans(len(array), max(1, SCAN_ELEMENTS * len(array) // array.size)):
            with np.errstate(over="ignore"):
                wrong = ~(abs(array[span].astype(dtype)) < math.inf)
            if wrong.any():
                _refuse(argument, f"be finite in {dtype}", array[span], wrong, span.start)


def _refuse(
    argument: str, expected: str, array: Array, wrong: Array, first_row: int = 0
) -> NoReturn:
    place = int(wrong.argmax())
    row, column = divmod(place, wrong.size // len(wrong))
    where = f"row {first_row + row}" + (f", column {column}" if wrong.size > len(wrong) else "")
    raise ValueError(f"{argument} must {expected}, got {array.ravel()[place]} at {where}")
