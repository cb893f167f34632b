"""A score of the predictions after each epoch, for which higher is better."""

from collections.abc import Callable

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.backend import on_host
from fastbp_kernels.formulas.activations import SIGMOID, SOFTMAX
from fastbp_kernels.graph.plan import Plan

from .. import _arguments
from .._data.datasets import Dataset
from .._data.observations import class_labels
from .._model.engines import EngineChoice
from .._ranks import Ranks


class Metric:
    """Over the rows of every rank. `given` is a name, or the user's `f(y, predictions)`."""

    def __init__(
        self,
        given: str | Callable[[Array, Array], float],
        plan: Plan,
        choice: EngineChoice,
        data: Dataset,
        ranks: Ranks,
    ) -> None:
        if data.count is None:
            raise ValueError("metric needs validation rows when X is chunks, got none")
        self._given, self._data, self._ranks = given, data, ranks
        self._engine = choice.predictor(plan, data.rows.X)
        if not callable(given):
            _arguments.one_of("metric", given, ["accuracy", "r2"])
            _check(given, self._engine.plan, data.rows.observed.y_width)

    def at(self, theta: Array) -> float:
        engine, pieces = self._engine, []
        theta = engine.backend.asarray(theta, engine.plan.dtype)
        for rows in self._data.pieces():
            predictions, _ = engine.predict(theta, rows.X)
            pieces.append(rows._replace(X=predictions).map(lambda a: np.asarray(on_host(a))))
        pieces = [piece for own in self._ranks.gather(pieces) for piece in own]
        arrays = zip(*(piece.arrays for piece in pieces), strict=True)
        predictions, y, weights, mask = pieces[0].refilled(map(np.concatenate, arrays))
        if callable(self._given):
            return float(
                self._given(y[:, 0] if self._data.observations.y_is_vector else y, predictions)
            )
        # Each known target counts as often as its row does in the loss.
        weights = np.ones((len(y), 1)) if weights is None else weights.astype(np.float64)
        if mask is not None:
            weights, y = weights * mask, np.where(mask, y, 0)
        if self._given == "r2":
            return _r2(y, predictions[:, : y.shape[1]], weights)
        is_right = class_labels(engine.plan, predictions) == class_labels(engine.plan, y)
        return float(np.average(is_right, weights=np.broadcast_to(weights, is_right.shape)))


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


def _r2(y: Array, predictions: Array, weights: Array) -> float:
    """The mean over the columns, as in scikit-learn. A constant one scores 1 if exact, else 0."""
    y, weights = y.astype(np.float64), np.broadcast_to(weights, y.shape)
    mean = (weights * y).sum(axis=0) / np.maximum(weights.sum(axis=0), 1e-300)
    errors, spreads = ((weights * (y - guess) ** 2).sum(axis=0) for guess in (predictions, mean))
    unexplained = np.divide(errors, spreads, out=np.sign(errors), where=spreads > 0)
    return float(1 - unexplained.mean())
