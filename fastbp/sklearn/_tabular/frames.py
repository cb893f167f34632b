"""Taking X apart into columns, from a frame, an array, a list of rows or a list of dicts."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import narwhals.stable.v2 as narwhals
import numpy as np
from sklearn.utils import check_array

from fastbp_kernels.aliases import Array

from ..._adapting import as_masked, refuse_query
from .cells import Column

Name: TypeAlias = str | int


class Frame:
    """X, whatever it came as. Only the columns that are asked for are converted."""

    names: tuple[Name, ...] | None
    """None for an array or a list of rows."""
    shape: tuple[int, int]

    def __init__(self, X: Any) -> None:
        refuse_query("X", X)
        self._records: Sequence[Mapping[Any, Any]] = ()
        self._frame = self._array = None
        if isinstance(X, Mapping) and not hasattr(X, "shape"):  # A sparse matrix can be a dict.
            raise TypeError("X must be a table, got one dict: for a single row, pass [row]")
        if isinstance(X, list | tuple) and X and all(isinstance(row, Mapping) for row in X):
            self._records = X
            self.names = _plain(dict.fromkeys(key for row in X for key in row))
            self.shape = len(X), len(self.names)
        elif not isinstance(X, np.ndarray) and narwhals.dependencies.is_into_dataframe(X):
            self._frame, names = _wrapped(X)
            self.names, self.shape = _plain(names), self._frame.shape
        else:
            self._array = _as_array(X)
            self.names, self.shape = None, self._array.shape
        if 0 in self.shape:
            raise ValueError(f"X must not be empty, got shape {self.shape}")

    def unpack_single_row(self) -> None:
        """Taking a frame's one row is many times quicker than taking each of its columns."""
        if self._frame is None or self.shape[0] != 1:
            return
        native = self._frame.to_native()
        if narwhals.dependencies.is_pandas_dataframe(native):  # Its rows would turn ints to floats.
            self._array = native.to_numpy(object)
        else:
            self._array = _objects(self._frame.row(0))[None]

    def as_floats(self) -> Array | None:
        """All of X at once, if it is at hand as one array of nothing but ints and floats."""
        array = self._array
        if array is None or (array.dtype == object and self.shape[0] > 1):
            return None
        if array.dtype.kind in "biuf" or set(map(type, array[0])) <= {float, int}:
            return array.astype(np.float64, copy=False)
        return None

    def has_names(self, fitted: tuple[Name, ...] | None) -> bool:
        """Whether columns must be looked up by the `fitted` names, and not taken by position.

        The numbers that pandas gives to columns with no names count only if both sides have them.
        """
        if fitted is None and self._records:
            raise ValueError("X must not be a list of dicts, as the columns had no names in fit")
        if fitted is None or self.names is None or self.names == fitted:
            return False
        is_numbered = any(names == tuple(range(len(names))) for names in (fitted, self.names))
        return bool(self._records) or not is_numbered or set(self.names) == set(fitted)

    def column_at(self, place: int, name: Name) -> Column:
        rows = range(self.shape[0])
        if self._array is not None:
            return Column(name, self._array[:, place], rows)
        if self._frame is None:
            for i, row in enumerate(self._records):
                if name not in row:
                    raise ValueError(f"row {i} of X must have one column {name!r}, got 0")
            return Column(name, _objects([row[name] for row in self._records]), rows)
        series = self._frame.get_column(self._frame.columns[place])
        values, dtype = series.to_numpy(), series.dtype
        # NumPy would round long whole numbers that have a gap among them, and make arrays of lists.
        if (values.dtype.kind == "f" and not dtype.is_float()) or dtype.is_nested():
            values = _objects(series.to_list())
        is_categorical = isinstance(dtype, narwhals.Categorical | narwhals.Enum)
        return Column(name, values, rows, is_categorical, getattr(dtype, "time_zone", None))


def place_of(name: Name, names: Sequence[Any], owner: str) -> int:
    if names.count(name) != 1:
        raise ValueError(f"{owner} must have one column {name!r}, got {names.count(name)}")
    return names.index(name)


def _plain(names: Iterable[object]) -> tuple[Name, ...]:
    return tuple(int(name) if isinstance(name, numbers.Integral) else str(name) for name in names)


def _wrapped(X: Any) -> tuple[narwhals.DataFrame[Any], list[Any]]:
    """The frame and its columns' names, which narwhals would not let repeat."""
    if narwhals.dependencies.is_pandas_dataframe(X) and not X.columns.is_unique:
        return narwhals.from_native(X.set_axis(range(X.shape[1]), axis=1)), list(X.columns)
    frame = narwhals.from_native(X, eager_only=True)
    return frame, frame.columns


def _as_array(X: Any) -> Array:
    if type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind == "f" and X.size:
        return X  # Checking it would take a tenth of the time of predicting one row.
    if isinstance(X, list | tuple):  # NumPy would turn numbers beside text into text.
        X = np.array([row.tolist() if np.ma.is_masked(row) else row for row in X], object)
    elif not hasattr(X, "tocsr") and np.ma.is_masked(X := as_masked(X)):
        gap = np.array(None, X.dtype if X.dtype.kind in "fMm" else object)  # NaN, NaT or None.
        X = np.where(X.mask, gap, X.data)
    return np.asarray(check_array(X, dtype=None, ensure_all_finite=False, input_name="X"))


def _objects(cells: Sequence[Any]) -> Array:
    """One dimension, even if the cells are lists."""
    return np.fromiter(cells, object, len(cells))
