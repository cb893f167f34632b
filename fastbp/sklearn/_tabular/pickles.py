"""An estimator's attributes as a pickle holds them, and the upgrade of older ones as they open."""

import dataclasses
from typing import Any

import numpy as np

from fastbp_kernels.aliases import Array

from .amounts import NumberFormat
from .dates import DateFormat
from .features import Features, ScaledNumbers, ramps_between
from .kinds import Format, Ignored
from .labels import CategoryFormat, WordsFormat
from .old_formats import ExactCategories, LenientDates, LenientNumbers, NumbersInUnit
from .reader import Reader

STORED_FORMATS: dict[str, type[Format]] = {
    "amount": NumberFormat,
    "date": DateFormat,
    "category": CategoryFormat,
    "words": WordsFormat,
    "ignored": Ignored,
    "number in unit": NumbersInUnit,
    "lenient number": LenientNumbers,
    "lenient date": LenientDates,
    "exact category": ExactCategories,
}
"""Pickles hold these keys and the formats' fields, so those names must stay."""


def stored(reader: Reader) -> dict[str, Any]:
    """Of built-in types alone, so that a pickle names no private module."""
    keys = {kind: key for key, kind in STORED_FORMATS.items()}
    formats = [(keys[type(each)], dataclasses.asdict(each)) for each in reader.formats]
    return {"names": reader.names, "formats": formats, "order": reader.order}


def opened(state: dict[str, Any]) -> dict[str, Any]:
    """A fitted estimator's attributes, as a fit would now leave them."""
    state = {"_target_names": None, "_target_forms": (), **state}
    if "_model" in state:
        state["_models"] = [state.pop("_model")]
    if fields := state.get("_reader"):
        formats = [_format(*each) for each in fields["formats"]]
        return state | {"_reader": Reader(fields["names"], formats, fields["order"])}
    # Version 0.2 held scikit-learn's fitted transformers. Only their attributes are read, since
    # their methods may not run in another version.
    models = state["_models"]
    reader = _reader(state.pop("_names"), state["column_kinds_"], [old for old, _ in models])
    models = [(_features(old, reader), blend) for old, blend in models]
    return state | {"_reader": reader, "_models": models, "ignored_columns_": reader.ignored}


def _format(key: str, fields: dict[str, Any]) -> Format:
    """Version 0.3 had the key "number", and stored the formats of 0.2 with no `gap_words`."""
    if fields.get("gap_words", ()) is None:
        return LenientDates(fields["orders"]) if key == "date" else LenientNumbers()
    if key == "number":
        fields = dict(fields)
        return NumbersInUnit(has_thousands=fields.pop("groups_integers"), **fields)
    return STORED_FORMATS[key](**fields)


def _reader(names: Any, kinds: list[str], every_features: list[Any]) -> Reader:
    """Each target had its own transformers."""
    formats = list[Format]()
    for place, kind in enumerate(kinds):
        i = kinds[:place].count(kind)
        if kind == "number":
            formats.append(LenientNumbers())
        elif kind in ("date", "day-first date"):
            formats.append(LenientDates(("mdy" if kind == "date" else "dmy",)))
        elif kind == "category":
            texts = {text for old in every_features for text in old._one_hot.categories_[i]}
            formats.append(ExactCategories({text: k for k, text in enumerate(sorted(texts))}))
        elif kind == "words":
            words = {word for old in every_features for word in _vocabulary(old, i)}
            formats.append(WordsFormat(tuple(sorted(words)), is_folded=False))
        else:
            formats.append(Ignored("identifier"))
    order = [place for place, kind in enumerate(kinds) if kind != "identifier"]
    return Reader(names, formats, order)


def _features(old: Any, reader: Reader) -> Features:
    categories = [each for each in reader.used if isinstance(each, CategoryFormat)]
    target_means = [
        (i, _lookup(categories[i], texts, means, float(encoder.target_mean_)))
        for encoder in old._encoders
        for i, texts, means in zip(
            old._encoded_columns, encoder.categories_, encoder.encodings_, strict=True
        )
    ]
    numbers = ScaledNumbers(np.empty(0), np.empty(0), np.empty(0, int))
    if old._numbers is not None:
        units, scaler = old._numbers._units, old._numbers._scaler
        flagged = old._numbers._flags.features_
        numbers = ScaledNumbers(scaler.center_ * units, scaler.scale_ * units, flagged)
    levels = [_levels(old._one_hot, i, each) for i, each in enumerate(categories)]

    # The words are the last base columns, and the table now has those of every target.
    first_word = len(numbers.centres) + len(numbers.flagged) + sum(x.max() + 1 for x in levels)
    texts = [each for each in reader.used if isinstance(each, WordsFormat)]
    is_own = [word in _vocabulary(old, i) for i, x in enumerate(texts) for word in x.vocabulary]
    places = np.flatnonzero([True] * first_word + is_own)
    ramps = ramps_between({i: spline.knots[:, 0] for i, spline in old._splines.items()})
    return Features(target_means, numbers, levels, places[old._kept], *ramps)


def _vocabulary(old: Any, i: int) -> dict[str, int]:
    return old._vectorizers[i].vocabulary_ if i in old._vectorizers else {}


def _levels(encoder: Any, i: int, categories: CategoryFormat) -> Array:
    texts, levels = encoder.categories_[i], encoder._default_to_infrequent_mappings[i]
    if levels is None:  # No category was rare.
        return _lookup(categories, texts, np.arange(len(texts)), -1)
    return _lookup(categories, texts, levels, levels.max())


def _lookup(categories: CategoryFormat, texts: Array, values: Array, if_new: float) -> Array:
    lookup = np.full(categories.count + 1, if_new)
    lookup[[categories.spellings[text] for text in texts]] = values
    return lookup
