"""Checking y and the groups, and standardising a regressor's targets."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.utils import check_array

from fastbp_kernels.aliases import AnyArray, Array

from ..._adapting import unmasked
from .amounts import PLAIN, NumberFormat
from .cells import SPREADSHEET_ERRORS, Column, text_of
from .labels import CategoryFormat

FAR = 5
"""A target is far from the others if the gap to them is so many times their whole range."""

DOUBTFUL_MINUS = re.compile(r"^[^\W\d]+-\d|\d[.,]?-$")
"""As in A-30, May-31 and 30,50-."""


@np.errstate(invalid="ignore")  # scikit-learn checks y by its sum, which may overflow.
def numbers(y: Any) -> tuple[Array, tuple[str, ...]]:
    """As float64, and each column's affix. Text and durations are read as they would be in X."""
    values, forms = np.asarray(y := unmasked("y", y)), ()
    if values.dtype.kind in "OUSMm" and values.ndim in (1, 2) and values.size:
        columns, forms = zip(*map(_amounts, values.reshape(len(y), -1).T), strict=True)
        y = values = np.hstack(columns).reshape(values.shape)
    if values.dtype.kind == "f" and values.ndim:
        _refuse_gaps(np.isnan(values))
    y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
    return y, forms or (PLAIN,) * y[0].size


def refuse_other_forms(forms: tuple[str, ...], fitted: tuple[str, ...]) -> None:
    """Bare numbers are in the unit that `predict` gives, whatever `fit` saw."""
    for form, known in zip(forms, fitted, strict=False):
        if form not in (PLAIN, known):
            raise ValueError(
                f"y must be bare numbers or written as in fit, like {known!r}, got {form!r}"
            )


def _amounts(cells: Array) -> tuple[Array, str]:
    column = Column("y", cells, range(len(cells)))
    message = "y must hold numbers, or amounts that are all written in one unambiguous way"
    try:
        settled = NumberFormat.settle(column, None, ())
        values, *codes = settled.read(column)
    except ValueError as error:
        raise ValueError(f"{message} (kinds= is for X alone): {error}") from None
    if codes:
        raise ValueError(f"{message}, got the forms {', '.join(map(repr, settled.affixes[:10]))}")
    (form,) = settled.affixes
    if form != PLAIN:
        for cell in filter(DOUBTFUL_MINUS.search, column.map(text_of)):
            raise ValueError(f"{message}, got {cell!r}, where the - may or may not be a sign")
    return values, form


def far_rows(y: Array, rows: Array) -> Iterator[str]:
    """Warnings of a lone target that would outweigh all the others in the squared error."""
    # Among a few rows a wide gap is no surprise. Halved, any two finite numbers can be subtracted.
    for column in y.reshape(len(y), -1).T / 2 if len(y) >= 10 else ():
        for values in (column, -column):
            lowest, *_, second, highest = np.sort(values).tolist()
            if (highest - second) / FAR > second - lowest:
                yield (
                    f"the target in row {rows[values.argmax()]} lies far from all the others: "
                    "leave it out if it is a total or a mistake"
                )


def labels(y: Any) -> AnyArray:
    y = unmasked("y", y)
    if hasattr(y, "iloc"):  # pandas would turn nullable labels into floats.
        y = y.to_numpy(object, na_value=np.nan)
    # NumPy would turn a NaN beside text into the text "nan".
    values = np.asarray(y, object if isinstance(y, list | tuple) else None)
    if values.dtype.kind in "OUSMm" and values.ndim:
        cells = Column("y", values.ravel(), range(values.size)).cells()
        gaps = SPREADSHEET_ERRORS | {""}  # Other words for a gap, such as "None", may be classes.
        _refuse_gaps(np.reshape([text_of(cell).lower() in gaps for cell in cells], values.shape))
    return check_array(y, dtype=None, ensure_2d=False, input_name="y")


def _refuse_gaps(is_gap: Array) -> None:
    if is_gap.any():
        raise ValueError(
            f"y contains NaN or a blank in row {np.argwhere(is_gap)[0, 0]}: leave out the rows "
            "that have no target, such as empty rows and totals"
        )


def refuse_near_copies(classes: Array, labels: Array, weights: Array) -> None:
    """Labels that would be one category in X, such as "Yes" and "Yes ", may be one class or two."""
    column = Column("y", classes, range(len(classes)))
    settled = CategoryFormat.settle(column, np.bincount(labels, np.maximum(weights, 1)))
    first: dict[int, str] = {}
    for text, code in settled.spellings.items():
        if first.setdefault(code, text) != text:
            raise ValueError(
                f"y has the labels {first[code]!r} and {text!r}, which may be one class or two: "
                "spell them alike, or give them names that differ more"
            )


def class_places(target: Array, classes: Array) -> Array:
    """Where each label is among the classes, matched as a category is in X, or else -1."""
    known = CategoryFormat({text_of(label): place for place, label in enumerate(classes.tolist())})
    return known.read(Column("y", target, range(len(target))))[0].ravel()


def typed(target: Array) -> Array:
    """One column of labels. Numbers or booleans among Python objects get their own dtype back."""
    if target.dtype != object or all(isinstance(label, str) for label in target):
        return target
    if (values := np.array(target.tolist())).dtype.kind not in "biuf":
        raise ValueError("y must have a label in each row, all text or all numbers, got others")
    return values


def group_codes(groups: Any, rows: Array) -> Array:
    """For these rows, an integer that those of one group share."""
    values = np.asarray(unmasked("groups", groups), object)
    if values.shape[1:] not in ((), (1,)):
        raise ValueError(f"groups must have one value for each row, got shape {values.shape}")
    column = Column("groups", values.ravel()[rows], rows)
    if "" in (texts := column.map(text_of)):
        raise ValueError(f"groups must have no gaps, got one in row {rows[texts.index('')]}")
    codes = CategoryFormat.settle(column, np.ones(len(rows))).read(column)[0].ravel()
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
