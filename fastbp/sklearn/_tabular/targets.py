"""Checking y and the groups, and standardising a regressor's targets."""

from typing import Any

import numpy as np
from sklearn.utils import check_array

from fastbp_kernels.aliases import Array

from .amounts import NumberFormat
from .cells import Column, text_of
from .labels import CategoryFormat


@np.errstate(invalid="ignore")  # scikit-learn checks y by its sum, which may overflow.
def numbers(y: Any) -> Array:
    """As float64. Text such as "$1,200" is read as it would be in a column of X."""
    values = np.asarray(y)
    if values.dtype.kind in "OUS" and values.ndim in (1, 2) and values.size:
        columns = [_amounts(column) for column in values.reshape(len(y), -1).T]
        y = values = np.hstack(columns).reshape(values.shape)
    if values.dtype.kind == "f" and values.ndim:
        _refuse_gaps(np.isnan(values))
    return check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")


def _amounts(cells: Array) -> Array:
    column = Column("y", cells, range(len(cells)))
    message = "y must hold numbers, or amounts that are all written in one unambiguous way"
    try:
        settled = NumberFormat.settle(column, None, ())
        values = settled.read(column)
    except ValueError as error:  # Its advice to pass kinds= is for X alone.
        raise ValueError(message) from error
    if settled.is_undecided:
        raise ValueError(f"{message}, got only cells such as {cells[0]!r}")
    return values


def labels(y: Any) -> Array:
    if hasattr(y, "iloc"):  # pandas would turn nullable labels into floats.
        y = y.to_numpy(object, na_value=np.nan)
    if (values := np.asarray(y)).dtype == object and values.ndim:
        is_gap = [not isinstance(label, str) and not text_of(label) for label in values.flat]
        _refuse_gaps(np.reshape(is_gap, values.shape))
    return check_array(y, dtype=None, ensure_2d=False, input_name="y")


def _refuse_gaps(is_gap: Array) -> None:
    if is_gap.any():
        raise ValueError(
            f"y contains NaN in row {np.argwhere(is_gap)[0, 0]}: leave out the rows that have no "
            "target, such as empty rows and totals"
        )


def typed(target: Array) -> Array:
    """One column of labels. Numbers or booleans among Python objects get their own dtype back."""
    if target.dtype != object or all(isinstance(label, str) for label in target):
        return target
    if (values := np.array(target.tolist())).dtype.kind not in "biuf":
        raise ValueError("y must have a label in each row, all text or all numbers, got others")
    return values


def group_codes(groups: Any, rows: Array) -> Array:
    """For these rows, an integer that those of one group share."""
    values = np.asarray(groups, object)
    if values.shape[1:] not in ((), (1,)):
        raise ValueError(f"groups must have one value for each row, got shape {values.shape}")
    column = Column("groups", values.ravel()[rows], rows)
    if "" in (texts := column.map(text_of)):
        raise ValueError(f"groups must have no gaps, got one in row {rows[texts.index('')]}")
    codes = CategoryFormat.settle(column).read(column).ravel()
    if not codes.any():
        raise ValueError("groups must have at least two values, so that one can be held out")
    return codes


def standardised(y: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Columns of mean 0 and variance 1, and y's means and deviations, at any scale in float64."""
    # Scaling by a power of two is exact, and keeps the squares from overflowing or vanishing.
    _, exponents = np.frexp(abs(y).max(axis=0))
    y, weights = np.ldexp(y, -exponents), weights / weights.max()
    # Differences from one of the rows are exact where the targets are large and close together.
    origin = y[weights.argmax()]
    mean = origin + np.average(y - origin, axis=0, weights=weights)
    spread = np.sqrt(np.average((y - mean) ** 2, axis=0, weights=weights))
    scaled = (y - mean) / np.where(spread > 0, spread, 1)
    return scaled, np.ldexp(mean, exponents), np.ldexp(spread, exponents)
