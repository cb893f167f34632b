"""Converting older pickles as they open.

Those of 0.2 hold scikit-learn's fitted transformers. Only their attributes are read, since their
methods may not run in another version.
"""

from typing import Any

import numpy as np

from fastbp_kernels.aliases import Array

from .features import Features, ScaledNumbers, ramps_between
from .kinds import Format, Ignored
from .labels import CategoryFormat, WordsFormat
from .old_formats import ExactCategories, LenientDates, LenientNumbers
from .reader import Reader


def converted(state: dict[str, Any]) -> dict[str, Any]:
    """An estimator's attributes, as a fit would now leave them."""
    if "column_kinds_" not in state:  # It is not fitted.
        return state
    state = {"_target_names": None, "_target_forms": (), **state}
    if "_reader" in state:
        formats = [_format(*stored) for stored in state["_reader"]["formats"]]
        return state | {"_reader": state["_reader"] | {"formats": formats}}
    models = state["_models"] if "_models" in state else [state["_model"]]
    reader = _reader(state.pop("_names"), state["column_kinds_"], [old for old, _ in models])
    models = [(_features(old, reader), blend) for old, blend in models]
    state |= {"_models": models} if "_models" in state else {"_model": models[0]}
    return state | {"_reader": reader.stored(), "ignored_columns_": reader.ignored}


def _format(key: str, fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Version 0.3 had the key "number", and stored the formats of 0.2 with no `gap_words`."""
    if fields.get("gap_words", ()) is None:
        return f"lenient {key}", {"orders": fields["orders"]} if key == "date" else {}
    if key != "number":
        return key, fields
    fields = dict(fields)
    return "number in unit", {"has_thousands": fields.pop("groups_integers"), **fields}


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
