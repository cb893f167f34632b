"""`TabularClassifier` and `TabularRegressor`: scikit-learn's conventions, around the recipe."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from fastbp_kernels.aliases import AnyArray, Array
from fastbp_kernels.engine import spans

from ... import _arguments
from ..._adapting import Columns, by_label, names_of, refuse_misplaced_in_rows, unmasked
from .._base import checked_weights
from . import pickles, targets
from .cells import Kind
from .features import BLOCK_ROWS, Features
from .frames import Frame
from .reader import Reader, Table
from .recipe import Blend, Recipe
from .training_rows import TrainingRows


@dataclass(eq=False, repr=False, kw_only=True)
class _Tabular(BaseEstimator):  # type: ignore[misc]
    effort: float = 1.0
    kinds: Mapping[Any, Kind] | None = None
    random_state: Any = None
    backend: str = "auto"
    threads: int | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train afresh. A fit that fails leaves the last one whole.

        Parameters
        ----------
        X : data frame, list of dicts, or array-like of shape (m, n)
        y : array-like of shape (m,), or (m, k) for several targets
            The classifier takes labels, and trains networks for each target. The regressor takes
            numbers at any scale, and trains for the least squared error.
        sample_weight : array-like of shape (m,), optional
        groups : array-like of shape (m,), optional
            Rows that share a value, such as one patient's, are held out together in validation.

        Returns
        -------
        self
        """
        _arguments.positive("effort", self.effort)
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        frame, target_names, regresses = Frame(X), names_of(y), isinstance(self, RegressorMixin)
        y, target_forms = targets.numbers(y) if regresses else (targets.labels(y), ())
        weights = checked_weights(1 if sample_weight is None else sample_weight, frame)
        check_consistent_length(weights, y, groups)
        if weights.min() < 0 or not weights.any():
            raise ValueError("sample_weight must have a weight above zero, and none below 0")
        kept = np.flatnonzero(weights)
        groups = None if groups is None else targets.group_codes(groups, kept)
        reader, table, notes = Reader.fit(frame, y, weights, self.kinds)
        if regresses:
            notes += targets.far_rows(y[kept], kept)
        for note in notes:
            warnings.warn(note, stacklevel=2)

        self._learn(reader, table, y[kept], weights[kept], groups)
        self._reader, self._target_names, self._target_forms = reader, target_names, target_forms
        self.n_features_in_, self.ignored_columns_ = len(reader.formats), reader.ignored
        self.column_kinds_ = [each.kind for each in reader.formats]
        self.__dict__.pop("feature_names_in_", None)
        if reader.names and all(isinstance(name, str) for name in reader.names):
            self.feature_names_in_ = np.array(reader.names, object)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.target_tags.multi_output = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        return state | {"_reader": pickles.stored(self._reader)} if "_reader" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(pickles.opened(state) if "column_kinds_" in state else state)

    def _learn(self, reader: Reader, table: Table, y: Array, weights: Array, groups: Array) -> None:
        """Train, and only then set the attributes that hold the networks."""
        raise NotImplementedError

    def _trained(self, reader: Reader, rows: TrainingRows, outputs: int) -> tuple[Features, Blend]:
        random = np.random.default_rng(check_random_state(self.random_state).randint(2**31 - 1))
        placement = {"backend": self.backend, "threads": self.threads}
        recipe = Recipe(rows, reader.category_counts, outputs, self.effort, random, placement)
        return recipe.features, recipe.run()

    def _onnx_graph(self) -> Any:
        from .export import table_graph  # It needs the onnx package.

        check_is_fitted(self)
        return table_graph(self)

    def _in_fitted_order(self, y: Any) -> Any:
        return Columns(y=self._target_names).matched(None, y)[1]

    def _row_blocks(self, X: Any) -> Iterator[Table]:
        """X, in blocks that bound the memory which the features take."""
        check_is_fitted(self)
        refuse_misplaced_in_rows("X", X, self._reader.names)
        table = self._reader.read(Frame(X), type(self).__name__)
        return map(table.select, spans(len(table.numbers), BLOCK_ROWS))


@dataclass(eq=False, repr=False, kw_only=True)
class TabularClassifier(ClassifierMixin, _Tabular):  # type: ignore[misc]
    """A classifier for a raw table, which needs no preparation and no tuning.

    It reads X as `TabularRegressor` does. `fit` refuses two labels that would be one category in X,
    such as "Yes" and a rare "yes". With several targets, it trains networks for each.

    Parameters
    ----------
    effort : float, default 1
        The time that `fit` takes grows about in proportion, and the error falls a little. Its
        square root multiplies both the epochs and the number of networks.
    kinds : dict, optional
        How to read some of the columns, by name or by position, in the words of `column_kinds_`.
    class_weight : dict, Series or "balanced", optional
        A weight for each class, which multiplies `sample_weight`. With several targets, it may be
        a list with one for each.
    random_state : int or RandomState, optional
    backend, threads
        As for `fastbp.Network`.

    Attributes
    ----------
    classes_ : array, or with several targets a list of arrays
    column_kinds_ : list of str
        How each column was read: "number", "decimal-comma number", "date", "day-first date",
        "category", "words" or "identifier".
    ignored_columns_ : list
        The names or positions of the columns that are not used, such as identifiers.
    n_features_in_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> rows = [{"price": f"${10 + i}", "shop": "AB"[i % 2]} for i in range(40)]
    >>> fastbp.sklearn.TabularClassifier().fit(rows, [0] * 20 + [1] * 20).column_kinds_
    ['number', 'category']
    """

    class_weight: Any = None

    def _learn(self, reader: Reader, table: Table, y: Array, weights: Array, groups: Array) -> None:
        columns, every_classes, models = y.reshape(len(y), -1).T, [], []
        class_weights = self.class_weight
        if not isinstance(class_weights, list):
            class_weights = [class_weights] * len(columns)
        if len(class_weights) != len(columns):
            raise ValueError(
                f"class_weight must have an entry for each of the {len(columns)} targets"
            )
        for column, class_weight in zip(columns, map(by_label, class_weights), strict=True):
            target = targets.typed(column)
            check_classification_targets(target)
            classes, labels = np.unique(target, return_inverse=True)
            targets.refuse_near_copies(classes, labels, weights)
            by_class = compute_class_weight(
                class_weight, classes=classes, y=target, sample_weight=weights
            )
            if not (by_class.min() >= 0 and 0 < by_class.max() < np.inf):
                raise ValueError("class_weight must be finite and not negative, and not all zero")
            rows = TrainingRows.merged(table, labels, weights, groups)
            rows = rows.reweighted(by_class[rows.y])
            models.append(self._trained(reader, rows, outputs=max(2, len(classes))))
            every_classes.append(classes)
        self.classes_: Any = every_classes if len(columns) > 1 else every_classes[0]
        self._models = models

    def predict_proba(self, X: Any) -> Any:
        """The probability of each class.

        Parameters
        ----------
        X : data frame, list of dicts, or array-like
            Columns that have names are matched by them.

        Returns
        -------
        array of shape (m, classes), or with several targets a list of them
        """
        blocks, results = list(self._row_blocks(X)), []
        for (features, blend), classes in zip(self._models, self._every_classes, strict=True):
            mean = np.concatenate([blend.predict(features.transform(each))[0] for each in blocks])
            results.append(mean if len(classes) > 1 else np.ones((len(mean), 1)))
        return results[0] if len(results) == 1 else results

    def predict(self, X: Any) -> AnyArray:
        """The likeliest class.

        Parameters
        ----------
        X : data frame, list of dicts, or array-like

        Returns
        -------
        array of shape (m,), or (m, k) for several targets
        """
        if not isinstance(probabilities := self.predict_proba(X), list):
            return self.classes_[probabilities.argmax(axis=1)]
        pairs = zip(self.classes_, probabilities, strict=True)
        labels = [classes[each.argmax(axis=1)] for classes, each in pairs]
        is_mixed = len({each.dtype.kind for each in labels}) > 1
        return np.array(labels, object if is_mixed else None).T

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows whose every label is right. Labels are matched as categories are."""
        y, predicted = targets.labels(self._in_fitted_order(y)), self.predict(X)
        if (len(y), y.size) != (len(predicted), predicted.size):
            raise ValueError(f"y must have shape {predicted.shape}, got {y.shape}")
        columns, is_right = (each.reshape(len(y), -1).T for each in (y, predicted)), True
        for given, got, classes in zip(*columns, self._every_classes, strict=True):
            is_right &= targets.class_places(given, classes) == targets.class_places(got, classes)
        return float(np.average(is_right, weights=unmasked("sample_weight", sample_weight)))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @property
    def _every_classes(self) -> list[Array]:
        return [self.classes_] if len(self._models) == 1 else self.classes_


@dataclass(eq=False, repr=False, kw_only=True)
class TabularRegressor(RegressorMixin, _Tabular):  # type: ignore[misc]
    """A regressor for a raw table, which needs no preparation and no tuning.

    Parameters
    ----------
    effort : float, default 1
        The time that `fit` takes grows about in proportion, and the error falls a little. Its
        square root multiplies both the epochs and the number of networks.
    kinds : dict, optional
        How to read some of the columns, by name or by position, in the words of `column_kinds_`.
    random_state : int or RandomState, optional
    backend, threads
        As for `fastbp.Network`.

    Attributes
    ----------
    column_kinds_ : list of str
        How each column was read: "number", "decimal-comma number", "date", "day-first date",
        "category", "words" or "identifier".
    ignored_columns_ : list
        The names or positions of the columns that are not used, such as identifiers.
    n_features_in_, feature_names_in_
        As in scikit-learn.

    Notes
    -----
    It minimises the squared error, at any scale of y. Several targets share the same networks.
    Amounts in y are read as in X, but refused if they have two readings or if the text around them
    differs. A duration is in days, and text such as "30:00:00" is in hours, in X and in ONNX too.
    `score` takes y as `fit` saw it, or as bare numbers in the unit of `predict`. `fit` warns of a
    target far from all the others, such as a spreadsheet's total, and names its row.

    The cells of X are read by these rules:

    - Text around a number is dropped if every cell has the same. If it differs, as in `900K` and
      `1.2M`, it becomes a category beside the number, with a warning. With over 20 forms, the
      column is text. `predict` refuses a form that `fit` did not see, including a bare number in a
      column of `$` or `%`.
    - Whole numbers after letters, such as `A-17` or `shop 12`, are text, unless they have a space
      and are mostly distinct, as amounts such as `USD 1200` are.
    - `54:10` may be in hours or in minutes, so it cannot share a column with `1:04:51`.
    - Months may be in English, Dutch, French, German, Italian, Portuguese or Spanish. Years of two
      digits cannot be mixed with those of four, in `fit` or `predict`. They are read as 1969 to
      2068, and refused if they then span over 50 years.
    - Zones become UTC. If `fit` saw only times with zones, not all UTC, `predict` needs zones too.
    - A gap is None, NaN, NaT, NA, a masked value, a blank, a spreadsheet's error, or text such as
      `?` or `n/a`. Among numbers or dates, so is a word such as `unknown` if `fit` saw it, with a
      warning. Infinity is an outlier.
    - Categories match in any spacing or Unicode form, and "007" matches 7. A new one counts as a
      rare one, or as none. Letter case separates them only if each spelling has five rows, or half
      as many as its commonest match. A rare or new spelling joins its match if there is only one.
    - `predict` finds columns by their exact names, and each dict needs every key that is used. A
      list of Series or named tuples goes by position, and is refused if its names disagree.
    - A prediction does not depend on its batch, or on the dtypes that pandas guessed. If a guess
      has lost digits, as a float does for an 18-digit code, `predict` asks for text.

    Examples
    --------
    >>> rows = [{"area": f"{30 + i} m²", "district": "AB"[i % 2]} for i in range(40)]
    >>> model = fastbp.sklearn.TabularRegressor().fit(rows, 3000.0 * np.arange(30, 70))
    >>> predicted, std = model.predict(rows[:2], return_std=True)
    """

    def _learn(self, reader: Reader, table: Table, y: Array, weights: Array, groups: Array) -> None:
        rows = TrainingRows.merged(table, y.reshape(len(y), -1), weights, groups)
        standardised, mean, spread = targets.standardised(rows.y, rows.weights)
        self._models = [self._trained(reader, rows._replace(y=standardised), outputs=len(mean))]
        self._mean, self._spread, self._row_shape = mean, spread, y.shape[1:]

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The expected targets.

        Parameters
        ----------
        X : data frame, list of dicts, or array-like
            Columns that have names are matched by them.
        return_std : bool, default False
            Whether to give the standard deviation of each prediction's error too. It has the noise
            in y, and the members' disagreement.

        Returns
        -------
        array of shape (m,) or (m, k), as y was; with `return_std`, two of them
        """
        blocks, means, variances = self._row_blocks(X), [], []
        features, blend = self._models[0]
        for coded in map(features.transform, blocks):
            mean, each = blend.predict(coded)
            means.append(mean)
            if return_std:
                assert blend.noise is not None
                noise = np.exp(blend.noise.predict(coded))
                variances.append(noise + np.tensordot(blend.shares, (each - mean) ** 2, 1))
        shape = -1, *self._row_shape
        prediction = (np.concatenate(means) * self._spread + self._mean).reshape(shape)
        if not return_std:
            return prediction
        return prediction, (np.sqrt(np.concatenate(variances)) * self._spread).reshape(shape)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², with y read as in `fit`."""
        weights = unmasked("sample_weight", sample_weight)
        y, forms = targets.numbers(self._in_fitted_order(y))
        targets.refuse_other_forms(forms, self._target_forms)
        return float(super().score(X, y, weights))
