"""Predictions, in a new array or in a user's own."""

from typing import Any

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.engine import Engine, spans
from fastbp_kernels.graph.plan import Query

from .._data import inputs
from .._data.columns import naming_errors_in
from .._state.engines import EngineChoice
from .._state.model import Model

PIECE_ELEMENTS = 1 << 22


def predict(model: Model, choice: EngineChoice, X: Any, out: Any, logits: bool) -> Any:
    plan, backend = model.plan, choice.backend
    X, _ = model.progress.columns.matched(X)
    with naming_errors_in(X):
        features = inputs.matrix("X", X, backend, plan.n_in)
        choice = choice.changed(query=Query(logits=True)) if logits else choice
        engine = choice.predictor(plan, features)
        if out is None:
            return model.read(backend, lambda theta: checked_prediction(engine, theta, features))
        check_out(out, (len(features), plan.n_out))
        are_arrays = isinstance(features, np.ndarray) and isinstance(out, np.ndarray)
        if are_arrays and np.may_share_memory(features, out):
            raise ValueError("out must not share memory with X")
        model.read(backend, lambda theta: _fill(engine, out, theta, features))
        return out


def checked_prediction(engine: Engine, theta: Array, X: Array, rows: slice | None = None) -> Array:
    """For these rows of X, or for all. An error counts rows from the start of X."""
    out, check = engine.predict(theta, X if rows is None else X[rows])
    if check != 0:
        inputs.refuse_bad_features(engine.plan, X)
    return out


def check_out(out: Any, shape: tuple[int, ...]) -> None:
    if not (hasattr(out, "__setitem__") and isinstance(getattr(out, "dtype", None), np.dtype)):
        raise TypeError(f"out must be an array with a NumPy dtype, got a {type(out).__name__}")
    if tuple(out.shape) != shape or out.dtype.kind != "f":
        raise ValueError(f"out must be floats of shape {shape}, got {out.dtype} of {out.shape}")


def _fill(engine: Engine, out: Any, theta: Array, X: Array) -> None:
    """In pieces, so that `out` may be on disk. Each is checked before it is stored."""
    for span in spans(len(X), max(1, PIECE_ELEMENTS // out.shape[1])):
        out[span] = engine.backend.beside(out, checked_prediction(engine, theta, X, span))
