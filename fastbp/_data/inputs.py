"""Users' arrays, checked and viewed as the engines take them. Nothing large is copied.

X is not searched for NaN here. The engines notice it in passing, and only then does
`refuse_bad_features` look for the place.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from fastbp_kernels.aliases import AnyArray, Array, DType
from fastbp_kernels.arrays.engine import NumpyBackend
from fastbp_kernels.backend import ArrayBackend, card_of, on_host
from fastbp_kernels.engine import spans
from fastbp_kernels.graph.indexing import Category, Nonzeros
from fastbp_kernels.graph.plan import Plan
from fastbp_kernels.sparse import SparseRows

from .columns import ElementError, column_at, is_frame, names_of
from .lazy import Lazy, from_store, is_stored, pieces
from .sparse import from_sparse

LARGE_FRAME = 1 << 22
"""Elements. A larger frame or bfloat16 array is converted in pieces, unless NumPy can view it."""

SPARSE_PIECE_ROWS = 1 << 13

_KINDS = {"c": "complex numbers", "M": "dates", "m": "durations"} | dict.fromkeys("UST", "text")


def real_array(argument: str, value: Any, backend: ArrayBackend) -> Array:
    """`value` as an array of real numbers, maybe lazy, in its own dtype and wherever it lives."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    array = _unwrapped(argument, value, backend)
    return array if array.dtype.kind in "biuf" else _made_real(argument, array, value)


def refuse_query(argument: str, value: Any) -> None:
    """Such as Polars's LazyFrame, which has no rows until it is run."""
    if hasattr(value, "collect") and not hasattr(value, "shape"):
        raise TypeError(f"{argument} must have rows, got a {type(value).__name__}: call collect()")


def as_masked(value: Any) -> AnyArray:
    """As a NumPy array, which is a masked one if the container has a mask.

    `numpy.asarray` would give what lies under the mask of a netCDF variable, a Dask array or a row.
    """
    if hasattr(value, "__dask_graph__"):
        value = value.compute()
    if isinstance(value, list | tuple) and value and _is_bfloat16(value[0]):
        value = [_as_float32(row) if _is_bfloat16(row) else row for row in value]
    if isinstance(value, list | tuple) and any(map(np.ma.isMaskedArray, value)):
        return np.ma.stack(value)
    return np.asanyarray(_as_float32(value) if _is_bfloat16(value) else value)


def unmasked(argument: str, value: Any) -> Any:
    """Refuse masked values, which scikit-learn's checks would take for data.

    What had to be read for this is returned as an array, so that it is not read twice.
    """
    is_series_or_frame = hasattr(value, "to_numpy")
    is_plain = type(value) is np.ndarray and value.dtype.kind != "V"
    if value is None or is_plain or is_series_or_frame or hasattr(value, "tocsr"):
        return value
    array = _as_numpy(argument, value)
    return array if hasattr(value, "shape") else value


def _unwrapped(argument: str, value: Any, backend: ArrayBackend) -> AnyArray:
    def read(part: Any) -> Array:
        array = _as_numpy(argument, part)
        return array if array.dtype.kind in "biuf" else _made_real(argument, array, part)

    if is_frame(value):
        is_large = math.prod(value.shape) > LARGE_FRAME
        return _from_large_frame(value, read) if is_large else _as_numpy(argument, value)
    refuse_query(argument, value)
    if hasattr(value, "requires_grad"):
        value = value.detach()
    if card_of(value) is not None and not hasattr(value, "tocsr"):
        return backend.adopt(argument, _as_float32(value) if _is_bfloat16(value) else value)
    if hasattr(value, "tocsr"):
        by_rows = from_sparse(argument, value, backend)
        return Lazy(lambda rows: np.asarray(by_rows[rows]), value.shape, by_rows.dtype)
    if _is_store(value):
        if any(map(math.isnan, value.shape)):
            raise ValueError(
                f"{argument} must have a known length, got shape {value.shape}: for a Dask array, "
                "call compute_chunk_sizes()"
            )
        return from_store(value, read)
    if _is_bfloat16(value) and math.prod(value.shape) > LARGE_FRAME:
        return Lazy(lambda rows: read(value[rows]), tuple(value.shape), np.dtype(np.float32))
    return _as_numpy(argument, value)


def _is_store(value: Any) -> bool:
    """Whether it is an array that must be read to be seen."""
    is_in_memory = hasattr(value, "__dlpack__") or hasattr(value, "to_numpy")
    # xarray has no public way to say whether a variable has been loaded.
    is_in_memory = getattr(value, "_in_memory", is_in_memory)
    has_dtype = isinstance(getattr(value, "dtype", None), np.dtype)
    return not is_in_memory and has_dtype and bool(value.shape)


def _is_bfloat16(value: Any) -> bool:
    """PyTorch and JAX each have such a dtype of their own, and NumPy has none."""
    return str(getattr(value, "dtype", "")).endswith("bfloat16")


def _as_float32(value: Any) -> Any:
    return value.float() if hasattr(value, "requires_grad") else value.astype(np.float32)


def _from_large_frame(frame: Any, read: Callable[[Any], Array]) -> AnyArray:
    try:
        return np.asarray(frame, copy=False)
    except (ValueError, RuntimeError):
        by_place = getattr(frame, "iloc", frame)
        return Lazy(lambda rows: read(by_place[rows]), frame.shape, np.dtype(np.float64))


def _as_numpy(argument: str, value: Any) -> AnyArray:
    if hasattr(value, "iloc") and value.ndim == 2:
        # pandas would make Python objects of a frame that has both booleans and numbers.
        types = set(value.dtypes.tolist())
        if len(types) > 1 and all(dtype.kind in "biuf" for dtype in types):
            return value.to_numpy(np.float64, na_value=np.nan)
        return value.to_numpy()
    try:
        array = as_masked(value)
    except ValueError as error:
        raise ValueError(f"{argument} must have rows of one length: {error}") from None
    if np.ma.is_masked(array):
        raise ValueError(f"{argument} has masked values: fill them or drop their rows")
    return np.asarray(array)


def _made_real(argument: str, array: Array, original: Any) -> Array:
    """If the `original` is a frame, an error names its first column that is not numbers."""
    try:
        return _as_floats(argument, array)
    except TypeError:
        for place, name in enumerate(names_of(original) or ()):
            try:
                real_array(argument, column_at(original, place), NumpyBackend())
            except TypeError as error:
                raise TypeError(f"{error} (the column {name!r})") from None
        raise


def _as_floats(argument: str, array: Array) -> Array:
    if array.dtype.kind != "O":
        found = _KINDS.get(array.dtype.kind, "records")
        raise TypeError(f"{argument} must hold real numbers, got {found} ({array.dtype})")
    array = np.asarray(array)
    for kind in set(map(type, array.flat)):
        is_text, is_complex = issubclass(kind, str | bytes), issubclass(kind, np.complexfloating)
        if is_text or is_complex or not hasattr(kind, "__float__"):
            raise TypeError(
                f"{argument} must hold real numbers, got {'text' if is_text else kind.__name__}"
            )
    return array.astype(np.float64)


def is_on_disk(arrays: Iterable[Array]) -> bool:
    """Of X and then what goes with it. A mapped y beside an X in memory is read where it lies."""
    features, *others = arrays
    return is_stored(features) or any(isinstance(other, Lazy) and other.on_disk for other in others)


def matrix(
    argument: str, value: object, backend: ArrayBackend, columns: int | None = None, least: int = 1
) -> Array:
    """As `real_array`, but a sparse matrix stays sparse."""
    is_sparse = type(value) is not np.ndarray and not is_frame(value) and hasattr(value, "tocsr")
    array = (from_sparse if is_sparse else real_array)(argument, value, backend)
    shape = array.shape
    if len(shape) != 2 or (columns is not None and shape[1] != columns):
        raise ValueError(f"{argument} must have shape (m, {columns or 'n'}), got {shape}")
    if shape[0] < least or not shape[1]:
        raise ValueError(f"{argument} must not be empty, got shape {shape}")
    return array


def shaped(argument: str, value: object, backend: ArrayBackend, shape: tuple[int, ...]) -> Array:
    array = real_array(argument, value, backend)
    if array.shape != shape:
        raise ValueError(f"{argument} must have shape {shape}, got {array.shape}")
    return array


def finite(
    argument: str, value: object, backend: ArrayBackend, shape: tuple[int, ...], dtype: DType
) -> Array:
    """A small array, where the backend computes."""
    array = shaped(argument, value, backend, shape)
    refuse_non_finite(dtype, **{argument: array})
    return backend.asarray(array, dtype)


def check_out(out: Any, shape: tuple[int, ...]) -> None:
    if not (hasattr(out, "__setitem__") and isinstance(getattr(out, "dtype", None), np.dtype)):
        raise TypeError(f"out must be an array with a NumPy dtype, got a {type(out).__name__}")
    if tuple(out.shape) != shape or out.dtype.kind != "f":
        raise ValueError(f"out must be floats of shape {shape}, got {out.dtype} of {out.shape}")


def largest_within(
    argument: str, array: Array, most: float, expected: str, whole: bool = False
) -> float:
    """The largest element, if all are finite and from 0 to `most`."""
    largest = 0.0
    for first_row, piece in pieces(array):
        top = float(piece.max())
        if not (float(piece.min()) >= 0 and top <= most and top < math.inf):
            wrong = ~((piece >= 0) & (piece <= most) & (piece < math.inf))
            _refuse(argument, expected, piece, wrong, first_row)
        if whole and piece.dtype.kind == "f" and (fractions := piece != piece.round()).any():
            _refuse(argument, expected, piece, fractions, first_row)
        largest = max(largest, top)
    return largest


@np.errstate(over="ignore")
def refuse_non_finite(dtype: DType, **arrays: Array) -> None:
    """Raise if any of the arrays holds a value that is not finite in `dtype`."""
    for argument, array in arrays.items():
        for first_row, piece in pieces(array):
            if (wrong := ~(abs(piece.astype(dtype)) < math.inf)).any():
                _refuse(argument, f"be finite in {dtype}", piece, wrong, first_row)


@np.errstate(all="ignore")
def refuse_bad_features(plan: Plan, X: Array, argument: str = "X") -> None:
    """Raise if X has a value that is not finite, or that is out of a lookup's range."""
    if isinstance(X, SparseRows):
        _refuse_bad_nonzeros(argument, X, plan.dtype)
    else:
        refuse_non_finite(plan.dtype, **{argument: X})
    refuse_out_of_range(plan, X, argument)


@np.errstate(all="ignore")
def refuse_out_of_range(plan: Plan, X: Array, argument: str = "X") -> None:
    """Raise if X has a category or a coordinate that the plan's lookups do not take."""
    for indexing in (
        node.indexing for node in plan.lookups if not isinstance(node.indexing, Nonzeros)
    ):
        for first_row, piece in pieces(X):
            piece = on_host(piece)
            read = piece[:, indexing.columns]
            read = read.astype(np.float64 if isinstance(indexing, Category) else plan.dtype)
            if not (is_right := indexing.accepts(np, read)).all():
                row, place = np.argwhere(~is_right)[0].tolist()
                column = indexing.columns[place]
                found, expected = piece[row, column], indexing.requirement(column)
                _refuse_element(argument, expected, found, first_row + row, column)


def _refuse_bad_nonzeros(argument: str, X: SparseRows, dtype: DType) -> None:
    for span in spans(len(X), SPARSE_PIECE_ROWS):
        rows, columns, values = X[span].entries_on_host()
        checks = {
            f"have columns from 0 to {X.width - 1}": (columns >= 0) & (columns < X.width),
            f"be finite in {dtype}": np.isfinite(values.astype(dtype)),
        }
        for expected, is_right in checks.items():
            if not is_right.all():
                k = is_right.argmin()
                _refuse_element(argument, expected, values[k], span.start + rows[k], columns[k])


def _refuse_element(
    argument: str, expected: str, found: object, row: int, column: int | None
) -> NoReturn:
    where = f"row {row}" + ("" if column is None else f", column {column}")
    error = ElementError(f"{argument} must {expected}, got {found} at {where}")
    error.argument, error.column = argument, int(column or 0)
    raise error


def _refuse(argument: str, expected: str, array: Array, wrong: Array, first_row: int) -> NoReturn:
    place = int(wrong.argmax())
    row, column = divmod(place, wrong.size // len(wrong))
    named = column if wrong.size > len(wrong) else None
    _refuse_element(argument, expected, array.ravel()[place], first_row + row, named)
