"""`TabularClassifier` and `TabularRegressor`: scikit-learn's conventions, around the recipe."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_array, check_consistent_length, check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from fastbp_kernels.aliases import Array
from fastbp_kernels.engine import spans

from ... import _arguments
from ..._data.columns import Columns, names_of
from ..._data.inputs import refuse_query
from ..._data.observations import by_label
from . import cells
from .cells import Column, Table
from .features import FEW_ROWS, PIECE_ROWS, Features
from .recipe import Blend, Recipe

SUMMARY_COLUMNS = 8
"""The features see at most so many mixtures of the classes or the targets."""


class _Tabular(BaseEstimator):  # type: ignore[misc]
    effort: float
    random_state: Any
    backend: str
    threads: int | None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.target_tags.multi_output = True
        return tags

    def _start_fit(
        self, X: Any, y: Any, sample_weight: Any
    ) -> tuple[Table, Array, Array, dict[str, Any]]:
        """The table, y and the weights without the rows that weigh 0, and what was learned of X."""
        _arguments.positive("effort", self.effort)
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        names, columns = names_of(X), _columns(X)
        dtype = np.float64 if isinstance(self, RegressorMixin) else None
        if dtype is None and hasattr(y, "iloc"):  # Nullable labels would become floats.
            y = y.to_numpy(object, na_value=np.nan)
        y = check_array(y, dtype=dtype, ensure_2d=False, input_name="y")
        weights = np.ones(len(y))
        if sample_weight is not None:
            weights = check_array(
                sample_weight, dtype=np.float64, ensure_2d=False, input_name="sample_weight"
            )
        check_consistent_length(columns[0].values, y, weights)
        if weights.ndim != 1 or weights.min() < 0:
            raise ValueError("sample_weight must have one number for each row, and none below 0")
        if not (kept := weights > 0).any():
            raise ValueError("sample_weight must have a weight that is not zero, got all zeros")
        columns = [column._replace(values=column.values[kept]) for column in columns]
        kinds = [cells.kind_of(column) for column in columns]
        learned = {"n_features_in_": len(kinds), "column_kinds_": kinds, "_names": names}
        if names and all(isinstance(name, str) for name in names):
            learned["feature_names_in_"] = np.array(names, object)
        return cells.read(columns, kinds), y[kept], weights[kept], learned

    def _end_fit(self, learned: dict[str, Any]) -> Self:
        """Nothing changes before this, so a fit that fails leaves the last one whole."""
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(learned)
        return self

    def _trained(
        self, table: Table, y: Array, weights: Array, outputs: int
    ) -> tuple[Features, Blend]:
        """`y` is as `Recipe` takes it."""
        random = np.random.default_rng(check_random_state(self.random_state).randint(2**31 - 1))
        mixing = np.eye(outputs)
        if outputs > SUMMARY_COLUMNS:
            mixing = random.standard_normal((outputs, SUMMARY_COLUMNS))
        elif y.ndim == 1 and outputs == 2:  # The first class follows from the second.
            mixing = mixing[:, 1:]
        features = Features()
        X = features.fit_transform(table, mixing[y] if y.ndim == 1 else y @ mixing, weights, random)
        recipe = Recipe(
            features=features,
            X=X,
            y=y,
            weights=weights,
            outputs=outputs,
            effort=self.effort,
            random=random,
            placement={"backend": self.backend, "threads": self.threads},
        )
        return features, recipe.run()

    def _pieces(self, X: Any) -> Iterator[Table]:
        check_is_fitted(self)
        columns = _columns(Columns(self._names).matched(X)[0])
        if len(columns) != self.n_features_in_:
            raise ValueError(
                f"X has {len(columns)} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input"
            )
        table = cells.read(columns, self.column_kinds_)
        return map(table.select, spans(len(table.numbers), PIECE_ROWS))


class TabularClassifier(ClassifierMixin, _Tabular):  # type: ignore[misc]
    """A classifier for a raw table, which needs no preparation and no tuning.

    Parameters
    ----------
    effort : float, default 1
        The time that `fit` takes grows about in proportion, and the error falls a little.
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
        How each column was read, such as "number", "date", "category" or "identifier".
    n_features_in_, feature_names_in_
        As in scikit-learn.
    """

    def __init__(
        self,
        *,
        effort: float = 1.0,
        class_weight: Any = None,
        random_state: Any = None,
        backend: str = "auto",
        threads: int | None = None,
    ) -> None:
        self.effort, self.class_weight, self.random_state = effort, class_weight, random_state
        self.backend, self.threads = backend, threads

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train afresh.

        Parameters
        ----------
        X : pandas or Polars frame, or array-like of shape (m, n)
        y : array-like of shape (m,), or (m, k) for several targets
            Labels. Each target gets networks of its own.
        sample_weight : array-like of shape (m,), optional

        Returns
        -------
        self
        """
        table, y, weights, learned = self._start_fit(X, y, sample_weight)
        targets, every_classes, models = list(map(_labels, y.reshape(len(y), -1).T)), [], []
        class_weights = self.class_weight
        if not isinstance(class_weights, list):
            class_weights = [class_weights] * len(targets)
        if len(class_weights) != len(targets):
            raise ValueError(
                f"class_weight must have an entry for each of the {len(targets)} targets"
            )
        for target, class_weight in zip(targets, map(by_label, class_weights), strict=True):
            check_classification_targets(target)
            classes, labels = np.unique(target, return_inverse=True)
            by_class = compute_class_weight(
                class_weight, classes=classes, y=target, sample_weight=weights
            )
            if not (by_class.min() >= 0 and 0 < by_class.max() < np.inf):
                raise ValueError("class_weight must be finite and not negative, and not all zero")
            rows = _merged(table, labels, weights * by_class[labels])
            models.append(self._trained(*rows, outputs=max(2, len(classes))))
            every_classes.append(classes)
        classes_ = every_classes if len(targets) > 1 else every_classes[0]
        return self._end_fit(learned | {"classes_": classes_, "_models": models})

    def predict_proba(self, X: Any) -> Any:
        """The probability of each class.

        Parameters
        ----------
        X : frame or array-like
            A frame's columns are matched by name.

        Returns
        -------
        array of shape (m, classes), or with several targets a list of them
        """
        pieces, results = list(self._pieces(X)), []
        is_single = len(self._models) == 1
        every_classes = [self.classes_] if is_single else self.classes_
        for (features, blend), classes in zip(self._models, every_classes, strict=True):
            each = (blend.ensemble.predict(features.transform(p), each=True) for p in pieces)
            mean = np.concatenate([np.tensordot(blend.shares, every, 1) for every in each])
            results.append(mean if len(classes) > 1 else np.ones((len(mean), 1)))
        return results[0] if is_single else results

    def predict(self, X: Any) -> Array:
        """The likeliest class.

        Parameters
        ----------
        X : frame or array-like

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

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class TabularRegressor(RegressorMixin, _Tabular):  # type: ignore[misc]
    """A regressor for a raw table, which needs no preparation and no tuning.

    Parameters
    ----------
    effort : float, default 1
        The time that `fit` takes grows about in proportion, and the error falls a little.
    random_state : int or RandomState, optional
    backend, threads
        As for `fastbp.Network`.

    Attributes
    ----------
    column_kinds_ : list of str
        How each column was read, such as "number", "date", "category" or "identifier".
    n_features_in_, feature_names_in_
        As in scikit-learn.
    """

    def __init__(
        self,
        *,
        effort: float = 1.0,
        random_state: Any = None,
        backend: str = "auto",
        threads: int | None = None,
    ) -> None:
        self.effort, self.random_state = effort, random_state
        self.backend, self.threads = backend, threads

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train afresh, for the least squared error.

        Parameters
        ----------
        X : pandas or Polars frame, or array-like of shape (m, n)
        y : array-like of shape (m,), or (m, k) for several targets
            At any scale.
        sample_weight : array-like of shape (m,), optional

        Returns
        -------
        self
        """
        table, y, weights, learned = self._start_fit(X, y, sample_weight)
        table, targets, weights = _merged(table, y.reshape(len(y), -1), weights)
        scaler = StandardScaler().set_output(transform="default")
        scaled = scaler.fit_transform(targets, sample_weight=weights)
        learned |= {
            "_model": self._trained(table, scaled, weights, outputs=targets.shape[1]),
            "_mean": scaler.mean_,
            "_spread": np.sqrt(scaler.var_),
            "_row_shape": y.shape[1:],
        }
        return self._end_fit(learned)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The expected targets.

        Parameters
        ----------
        X : frame or array-like
            A frame's columns are matched by name.
        return_std : bool, default False
            Whether to give the standard deviation of each prediction's error too. It has the noise
            in y, and the members' disagreement.

        Returns
        -------
        array of shape (m,) or (m, k), as y was; with `return_std`, two of them
        """
        pieces, means, variances = self._pieces(X), [], []
        features, blend = self._model
        for coded in map(features.transform, pieces):
            each = blend.ensemble.predict(coded, each=True)
            means.append(mean := np.tensordot(blend.shares, each, 1))
            if return_std:
                noise = np.exp(blend.noise.predict(coded))
                variances.append(noise + np.tensordot(blend.shares, (each - mean) ** 2, 1))
        shape = -1, *self._row_shape
        prediction = (np.concatenate(means) * self._spread + self._mean).reshape(shape)
        if not return_std:
            return prediction
        return prediction, (np.sqrt(np.concatenate(variances)) * self._spread).reshape(shape)


def _columns(X: Any) -> list[Column]:
    refuse_query("X", X)
    if names_of(X) is None:
        if isinstance(X, list | tuple):  # NumPy would turn numbers beside text into text.
            X = np.array(X, object)
        elif np.ma.is_masked(X):
            X = np.where(X.mask, None, X.data)
        X = np.asarray(check_array(X, dtype=None, ensure_all_finite=False, input_name="X"))
    elif 0 in X.shape:
        raise ValueError(f"X must not be empty, got shape {X.shape}")
    return cells.columns_of(X)


def _labels(target: Array) -> Array:
    """One column of y. Numbers or booleans among Python objects get their own dtype back."""
    if target.dtype != object or all(isinstance(label, str) for label in target):
        return target
    if (typed := np.array(target.tolist())).dtype.kind not in "biuf":
        raise ValueError("y must have a label in each row, all text or all numbers, got others")
    return typed


def _merged(table: Table, y: Array, weights: Array) -> tuple[Table, Array, Array]:
    """Without rows that weigh 0. If few are distinct, each comes once with its total weight."""
    kept = np.flatnonzero(weights)
    firsts: dict[str, int] = {}
    totals = np.zeros(len(y))
    for row in map(int, kept):
        key = repr([part[row].tolist() for part in (*table, y)])
        totals[firsts.setdefault(key, row)] += weights[row]
        if len(firsts) > FEW_ROWS:
            return table.select(kept), y[kept], weights[kept]
    rows = [firsts[key] for key in sorted(firsts)]
    return table.select(rows), y[rows], totals[rows]
