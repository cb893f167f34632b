"""The mean and spread of each column of a user's array."""

from typing import NamedTuple

import numpy as np

from fastbp_kernels.aliases import AnyArray, Array

from .._backends import Placement
from .._dispatch import Dispatcher
from . import inputs
from .lazy import as_column, pieces


class Moments(NamedTuple):
    """Each has an element for each column."""

    mean: Array
    spread: Array
    """The standard deviation, or 1 for a constant column."""
    rounding: Array
    """The most that float32 changes a value of a column that varies."""
    varies: Array


def column_moments(argument: str, data: object) -> Moments:
    """In one pass over pieces, and leaving out NaN."""
    backend, _ = Dispatcher(Placement()).choose(data)
    with backend.active():
        array = inputs.real_array(argument, data, backend)
        array = inputs.matrix(argument, as_column(array) if array.ndim == 1 else array, backend)
        count, mean, squares, rounding = np.zeros((4, array.shape[1]))
        least, most = np.full((2, array.shape[1]), np.nan)
        for _, piece in pieces(array):
            # NumPy reduces a contiguous column quickest, and any X then gives the same bits.
            values = np.asarray(backend.to_host(piece), np.float64, order="F")
            least = np.fmin(least, np.fmin.reduce(values))
            most = np.fmax(most, np.fmax.reduce(values))
            count, mean, squares = _merged(count, mean, squares, values)
            if not np.can_cast(piece.dtype, np.float32):
                rounding = np.fmax(rounding, _rounding(values))
    if (unusable := ~(np.isfinite(least) & np.isfinite(most) & np.isfinite(squares))).any():
        column = int(unusable.argmax())
        found = "only NaN" if count[column] == 0 else f"{least[column]} to {most[column]}"
        raise ValueError(f"{argument} must have finite numbers, got {found} in column {column}")
    # Rounding would give a constant column a tiny spread, and a mean that is not quite its value.
    varies = (least < most) & (squares > 0)
    spread = np.where(varies, np.sqrt(squares / count), 1)
    return Moments(np.where(varies, mean, least), spread, np.where(varies, rounding, 0), varies)


@np.errstate(all="ignore")
def _merged(count: Array, mean: Array, squares: Array, values: Array) -> tuple[Array, Array, Array]:
    """`squares` is the sum of squared deviations, which unlike a sum of squares cannot cancel."""
    added, sums = len(values), values.sum(axis=0)
    if has_gaps := np.isnan(sums).any():
        added, sums = (~np.isnan(values)).sum(axis=0), np.nansum(values, axis=0)
    own_mean = sums / np.maximum(added, 1)
    deviations = values - own_mean
    if has_gaps:
        deviations[np.isnan(values)] = 0
    own_squares = np.square(deviations, out=deviations).sum(axis=0)
    shift, share = own_mean - mean, added / np.maximum(count + added, 1)
    return count + added, mean + shift * share, squares + own_squares + shift**2 * count * share


@np.errstate(over="ignore", invalid="ignore")
def _rounding(values: Array) -> AnyArray:
    return np.fmax.reduce(abs(values - values.astype(np.float32)))
