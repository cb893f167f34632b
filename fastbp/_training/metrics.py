"""A score of the predictions after each epoch, for which higher is better."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.backend import on_host
from fastbp_kernels.engine import Rows, spans
from fastbp_kernels.formulas.activations import SIGMOID, SOFTMAX
from fastbp_kernels.graph.plan import Plan

from .. import _arguments
from .._data.datasets import Dataset
from .._data.observations import class_labels
from .._state.engines import EngineChoice

SCORED_ELEMENTS = 1 << 20
"""How many predicted numbers a built-in metric holds at a time."""


class Metric:
    """Over the rows of every rank. `given` is a name, or the user's `f(y, predictions)`."""

    def __init__(
        self,
        given: str | Callable[[Array, Array], float],
        plan: Plan,
        choice: EngineChoice,
        data: Dataset,
    ) -> None:
        if data.count is None:
            raise ValueError("metric needs validation rows when X is chunks, got none")
        self._given, self._data, self.is_users = given, data, callable(given)
        self._engine = choice.predictor(plan, data.rows.X)
        if not callable(given):
            _arguments.one_of("metric", given, ["accuracy", "r2"])
            _check(given, self._engine.plan, data.rows.observed.y_width)

    def at(self, theta: Array) -> float:
        pieces = self._predicted(theta)
        if callable(self._given):
            y, predictions = map(np.concatenate, zip(*self._of_all_ranks(pieces), strict=True))
            return float(self._given(y, predictions))
        if self._given == "r2":
            return _r2(np.array(self._of_all_ranks(pieces, _moments)))
        right, total = np.sum(self._of_all_ranks(pieces, self._weight_of_right), axis=0)
        return float(right / total)

    def _predicted(self, theta: Array) -> Iterator[Rows]:
        """On the host, with the predictions in place of X."""
        engine = self._engine
        theta = engine.backend.asarray(theta, engine.plan.dtype)
        for piece in self._data.pieces():
            for span in spans(len(piece.X), max(1, SCORED_ELEMENTS // engine.plan.n_out)):
                rows = piece.select(span)
                predictions, _ = engine.predict(theta, rows.X)
                yield rows._replace(X=predictions).map(lambda array: np.asarray(on_host(array)))

    def _of_all_ranks(
        self, pieces: Iterable[Rows], summary: Callable[[Rows], Any] | None = None
    ) -> list[Any]:
        own = list(map(summary or self._as_users_have_them, pieces))
        return [each for theirs in self._data.ranks.gather(own) for each in theirs]

    def _as_users_have_them(self, rows: Rows) -> tuple[Array, Array]:
        """One output has y's shape, so that the two do not broadcast to a square."""
        predictions, y = rows.X, np.empty((len(rows.X), 0)) if rows.y is None else rows.y
        if not self._data.observations.y_is_vector:
            return y, predictions
        return y[:, 0], predictions[:, 0] if predictions.shape[1] == 1 else predictions

    def _weight_of_right(self, rows: Rows) -> tuple[float, float]:
        """Of the targets that are predicted rightly, and of all."""
        plan = self._engine.plan
        is_right = class_labels(plan, rows.X) == class_labels(plan, rows.y)
        weights = np.broadcast_to(_weights(rows), is_right.shape)
        return (weights * is_right).sum(), weights.sum()


def _check(name: str, plan: Plan, y_width: int) -> None:
    if name == "accuracy" and plan.output not in (SIGMOID, SOFTMAX):
        raise ValueError(
            f"metric='accuracy' needs a classifier, got the output {plan.output.name!r}"
        )
    has_labels = name == "accuracy" and plan.output is SOFTMAX and y_width == 1
    if not has_labels and y_width * getattr(plan.loss, "parts", 1) != plan.n_out:
        raise ValueError(
            f"metric={name!r} needs a target for each of the {plan.n_out} outputs, got {y_width}"
        )


def _weights(rows: Rows) -> Array:
    """Each known target counts as often as its row does in the loss."""
    weights = np.ones((len(rows.X), 1)) if rows.weights is None else rows.weights.astype(np.float64)
    return weights if rows.mask is None else weights * rows.mask


def _moments(rows: Rows) -> tuple[Array, Array, Array, Array]:
    """By column: the weight, y's mean, its squared deviations from that, and the squared errors."""
    y = (rows.y if rows.mask is None else np.where(rows.mask, rows.y, 0)).astype(np.float64)
    weights = np.broadcast_to(_weights(rows), y.shape)
    total = weights.sum(axis=0)
    mean = (weights * y).sum(axis=0) / np.maximum(total, 1e-300)
    guesses = mean, rows.X[:, : y.shape[1]]
    spreads, errors = ((weights * (y - guess) ** 2).sum(axis=0) for guess in guesses)
    return total, mean, spreads, errors


def _r2(moments: Array) -> float:
    """The mean over the columns, as in scikit-learn. A constant one scores 1 if exact, else 0."""
    totals, means, spreads, errors = moments.swapaxes(0, 1)
    mean = (totals / np.maximum(totals.sum(axis=0), 1e-300) * means).sum(axis=0)
    spreads, errors = (spreads + totals * (means - mean) ** 2).sum(axis=0), errors.sum(axis=0)
    unexplained = np.divide(errors, spreads, out=np.sign(errors), where=spreads > 0)
    return float(1 - unexplained.mean())
