"""The keywords of `Ensemble.fit` that may differ from member to member."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fastbp_kernels.aliases import Array

from ..settings import FitSettings


class Assignment(NamedTuple):
    """What one member is to do. Its row numbers are as the user gave them, or None."""

    settings: FitSettings
    rows: Any
    validation_rows: Any


def assignments(
    count: int, settings: FitSettings, rows: Any, validation_rows: Any
) -> list[Assignment]:
    """One for each of `count` members. `settings` has the keywords as the user gave them."""
    dropout, validation = settings.dropout, settings.validation
    is_listed = {
        "optimizer": isinstance(settings.optimizer, Iterable),
        "l2": isinstance(settings.l2, Iterable),
        "dropout": isinstance(dropout, Iterable) and not isinstance(dropout, tuple),
        "validation": isinstance(validation, list)
        and all(entry is None or isinstance(entry, tuple) for entry in validation),
    }
    listed = {
        name: _one_each(name, getattr(settings, name), count)
        for name in is_listed
        if is_listed[name]
    }
    rows, validation_rows = (
        [None] * count if given is None else _one_each(name, given, count)
        for name, given in (("rows", rows), ("validation_rows", validation_rows))
    )
    result = []
    for i in range(count):
        changes = {name: each[i] for name, each in listed.items()}
        own = settings._replace(**changes) if changes else settings
        if own.validation is not None and validation_rows[i] is not None:
            raise ValueError("a member takes validation or validation_rows, got both")
        result.append(Assignment(own, rows[i], validation_rows[i]))
    return result


def row_numbers(argument: str, given: Any, count: int) -> Array:
    """From numbers below `count`, or from a boolean for each row."""
    numbers = np.asarray(given)
    if numbers.ndim != 1:
        raise ValueError(f"{argument} must have a list of row numbers for each member")
    if numbers.dtype.kind == "b":
        if len(numbers) != count:
            raise ValueError(f"{argument} must have {count} booleans, got {len(numbers)}")
        numbers = np.flatnonzero(numbers)
    if not len(numbers):
        raise ValueError(f"{argument} must pick at least one row, got none")
    if numbers.dtype.kind not in "iu":
        raise TypeError(f"{argument} must hold integers or booleans, got {numbers.dtype}")
    for extreme in (numbers.min(), numbers.max()):
        if not 0 <= extreme < count:
            raise ValueError(f"{argument} must be from 0 to {count - 1}, got {extreme}")
    # The kernels trust these, so they are a copy that no callback can change.
    return np.array(numbers, np.int64)


def _one_each(argument: str, given: Any, count: int) -> list[Any]:
    entries = list(given) if isinstance(given, Iterable) else [given]
    if len(entries) != count:
        hint = ": a rate for each layer goes in a tuple" if argument == "dropout" else ""
        raise ValueError(
            f"{argument} must have an entry for each of the {count} members, "
            f"got {len(entries)}{hint}"
        )
    return entries
