"""The two estimators: their parameters, their targets and their predictions."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import scipy.sparse
from scipy.special import xlogy
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils import column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import type_of_target, unique_labels

from fastbp_kernels.aliases import AnyArray, Array

from .. import CrossEntropy
from .._adapting import LossLike, by_label, unmasked
from ._base import BaseMLP


@dataclass(eq=False, repr=False)
class MLPClassifier(ClassifierMixin, BaseMLP):  # type: ignore[misc]
    """scikit-learn's `MLPClassifier`, with `backend`, `dropout`, `class_weight` and more.

    It also has every parameter of scikit-learn's, with the same meaning and default. With
    `early_stopping`, `validation_loss_curve_` has the validation loss of each epoch.

    Parameters
    ----------
    hidden_layer_sizes : int or sequence of int, default (100,)
    activation : str or Activation, default "relu"
        Any of scikit-learn's or of fastbp's.
    backend : {"auto", "cupy", "numba", "numpy"}, default "auto"
    dropout : float or sequence of float, default 0
        One rate for all the hidden layers, or one for each.
    class_weight : mapping, Series or "balanced", optional
        A weight for each label, if a row has one label. A batch is then divided by its rows times
        the mean weight of all rows, so that a rare class keeps its weight. `sample_weight` alone
        divides each batch by its own weight, as in scikit-learn.
    optimizer : SGD, Adam, AdamW, SOAP, LBFGS or BFGS, optional
        One of fastbp's, with any schedule, in place of `solver` and its settings.

    Examples
    --------
    >>> model = fastbp.sklearn.MLPClassifier(16, solver="lbfgs", random_state=0)
    >>> model.fit([[0.0], [1.0]], ["no", "yes"]).predict([[0.9]]).tolist()
    ['yes']
    """

    hidden_layer_sizes: Any = (100,)
    activation: Any = "relu"
    _: KW_ONLY
    class_weight: Any = None

    @available_if(BaseMLP._takes_steps)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """One pass over these rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array-like of shape (n_samples,), optional
        classes : array-like, optional
            Every label that will ever come. The first call needs them.

        Returns
        -------
        self
        """

        def fit() -> None:
            if not hasattr(self, "classes_"):
                if classes is None:
                    raise ValueError("classes must be passed on the first call to partial_fit.")
                self._learn_classes(y if type_of_target(y).startswith("multilabel") else classes)
            elif classes is not None and not np.array_equal(self.classes_, unique_labels(classes)):
                raise ValueError(
                    f"`classes={classes!r}` is not the same as on last call to partial_fit, was: "
                    f"{self.classes_!r}"
                )
            self._fit(X, y, sample_weight, None, incremental=True)

        return self._guarded(fit)

    def predict(self, X: Any) -> AnyArray:
        """The most likely label of each row.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,), or (n_samples, n_classes) for several labels to a row
        """
        return self._labels(self._outputs(X))

    def predict_proba(self, X: Any) -> Array:
        """The probability of each class, in the order of `classes_`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
        """
        A = self._outputs(X)
        return np.concatenate([1 - A, A], axis=1) if A.shape[1] == 1 else A

    def decision_function(self, X: Any) -> Array:
        """The logits, which the output's activation turns into probabilities.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            With two classes it has shape (n_samples,), and is positive for the second.
        """
        Z = self._outputs(X, lambda network, X: network.predict(X, logits=True))
        return Z[:, 0] if Z.shape[1] == 1 else Z

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
        """
        return np.log(self.predict_proba(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy, as in scikit-learn, except that masked values are refused."""
        weights = unmasked("sample_weight", sample_weight)
        return float(super().score(X, unmasked("y", y), weights))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _learn_classes(self, y: Any) -> None:
        self._label_binarizer = LabelBinarizer().fit(y)
        self.classes_ = self._label_binarizer.classes_

    def _targets(self, y: Any, learns: bool, incremental: bool) -> tuple[Array, int, LossLike]:
        y = _without_lone_column(y)
        if learns:
            self._learn_classes(y)
        elif not (incremental and self._has_only_known_labels(y)):
            found, known = set(unique_labels(y)), set(self.classes_)
            if not incremental and found != known:
                raise ValueError(
                    "warm_start can only be used where `y` has the same classes as in the previous "
                    f"call to fit. Previously got {self.classes_}, `y` has {unique_labels(y)}"
                )
            if found - known:
                raise ValueError(
                    "`y` has classes not in `self.classes_`. `self.classes_` has "
                    f"{self.classes_}. 'y' has {unique_labels(y)}."
                )
        count = len(self.classes_)
        if self._label_binarizer.y_type_.startswith("multilabel"):
            return _dense(self._label_binarizer.transform(y)), count, "logistic"
        if y.ndim != 1:
            raise ValueError(f"y must have one label for each row, got shape {y.shape}")
        codes = np.searchsorted(self.classes_, y)
        return (codes, count, "cross_entropy") if count > 2 else (codes, 1, "logistic")

    def _has_only_known_labels(self, y: Any) -> bool:
        """A quick yes for a small batch, which scikit-learn's own look at y would outlast."""
        is_plain = y.ndim == 1 and y.dtype == self.classes_.dtype
        return is_plain and set(y.tolist()) <= set(self.classes_.tolist())

    def _labels(self, outputs: Array) -> AnyArray:
        binarizer = self._label_binarizer
        if binarizer.y_type_ == "multiclass" and outputs.shape[1] > 1:
            return binarizer.classes_[outputs.argmax(axis=1)]  # Its own method is slow on a row.
        if binarizer.y_type_ == "binary" and (outputs.shape[1], len(binarizer.classes_)) == (1, 2):
            return binarizer.classes_[(outputs[:, 0] > 0.5).astype(int)]
        return binarizer.inverse_transform(outputs[:, 0] if outputs.shape[1] == 1 else outputs)

    def _is_known(self, y: Array) -> Array | np.bool:
        is_multilabel = self._label_binarizer.y_type_.startswith("multilabel")
        return np.True_ if is_multilabel else np.isin(np.ravel(y), self.classes_)

    def _score(self, outputs: Array, y: Array, weights: Array) -> float:
        return float(accuracy_score(y, self._labels(outputs), sample_weight=weights))

    def _row_weights(self, y: Array, sample_weight: Array | None) -> AnyArray:
        if self.class_weight is None:
            return sample_weight
        if self._label_binarizer.y_type_.startswith("multilabel"):
            raise ValueError("class_weight needs one label for each row, got multilabel y")
        y, sample_weight = np.ravel(y), np.ones(len(y)) if sample_weight is None else sample_weight
        by_class = compute_class_weight(
            by_label(self.class_weight), classes=self.classes_, y=y, sample_weight=sample_weight
        )
        return sample_weight * by_class[np.searchsorted(self.classes_, y)]

    def _strata(self, targets: Array) -> Array | None:
        if self.n_outputs_ == 1:
            return targets
        if targets.ndim > 1:
            return None
        # A split that cannot have every class on both sides is left to chance.
        counts = np.bincount(targets)
        smaller_side = min(self.validation_fraction, 1 - self.validation_fraction)
        return targets if counts.min() > 1 and smaller_side * len(targets) >= len(counts) else None


@dataclass(eq=False, repr=False)
class MLPRegressor(RegressorMixin, BaseMLP):  # type: ignore[misc]
    """scikit-learn's `MLPRegressor`, with `backend`, `dropout`, and more activations and losses.

    It also has every parameter of scikit-learn's, with the same meaning and default.

    Parameters
    ----------
    loss : str, Huber, Quantile or Loss, default "squared_error"
    hidden_layer_sizes : int or sequence of int, default (100,)
    activation : str or Activation, default "relu"
        Any of scikit-learn's or of fastbp's.
    backend : {"auto", "cupy", "numba", "numpy"}, default "auto"
    dropout : float or sequence of float, default 0
        One rate for all the hidden layers, or one for each.
    optimizer : SGD, Adam, AdamW, SOAP, LBFGS or BFGS, optional
        One of fastbp's, with any schedule, in place of `solver` and its settings.

    Examples
    --------
    >>> model = fastbp.sklearn.MLPRegressor(activation="gelu", solver="lbfgs", random_state=0)
    >>> model.fit([[0.0], [1.0]], [2.0, 4.0]).predict([[1.0]]).round().tolist()
    [4.0]
    """

    loss: Any = "squared_error"
    hidden_layer_sizes: Any = (100,)
    activation: Any = "relu"

    @available_if(BaseMLP._takes_steps)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One pass over these rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array-like of shape (n_samples,), optional

        Returns
        -------
        self
        """
        return self._guarded(lambda: self._fit(X, y, sample_weight, None, incremental=True))

    def predict(self, X: Any) -> Array:
        """The targets that the network predicts.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
        """
        A = self._outputs(X)
        return A[:, 0] if A.shape[1] == 1 else A

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², as in scikit-learn, except that masked values are refused."""
        weights = unmasked("sample_weight", sample_weight)
        return float(super().score(X, unmasked("y", y), weights))

    def _targets(self, y: Any, learns: bool, incremental: bool) -> tuple[Array, int, LossLike]:
        if self.loss in ("logistic", "cross_entropy") or isinstance(self.loss, CrossEntropy):
            raise ValueError(f"loss must be one for regression, got {self.loss!r}")
        y = _dense(_without_lone_column(y))
        y = y.reshape(len(y), -1)
        return y.astype(np.float64) if y.dtype == object else y, y.shape[1], self.loss

    def _score(self, outputs: Array, y: Array, weights: Array) -> float:
        return float(r2_score(y, outputs, sample_weight=weights))

    def _loss_divisor(self) -> int:
        return self.n_outputs_ if self.loss == "squared_error" else 1

    def _constant_terms(self, targets: Array) -> Array | None:
        """scikit-learn reports half the Poisson deviance."""
        y = targets.reshape(len(targets), -1)
        return (xlogy(y, y, dtype=np.float64) - y).sum(axis=1) if self.loss == "poisson" else None


def _without_lone_column(y: Array) -> Array:
    return column_or_1d(y, warn=True) if y.ndim == 2 and y.shape[1] == 1 else y


def _dense(y: AnyArray) -> AnyArray:
    return y.toarray() if scipy.sparse.issparse(y) else y
