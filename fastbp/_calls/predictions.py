"""`predict`, and the Jacobian and the Hessian, which are predictions of a differentiated graph."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastbp_kernels.aliases import AnyArray, Array
from fastbp_kernels.engine import Engine, Rows, spans
from fastbp_kernels.graph import tasks
from fastbp_kernels.graph.plan import Query

from .._data import inputs
from .._state.model import Model
from .binding import Call, Task

WRITTEN_ELEMENTS = 1 << 22
"""How much of a result is computed at a time, where it has to be copied to its place."""

STREAMS = 16
"""The most derivatives that one pass carries. More would not fit a tile's cache."""


def _predict(model: Model, call: Call, theta: Array, rows: Rows, out: Any) -> Any:
    engine, X = call.engine, rows.X
    if out is None:
        result, check = call.bound(theta, X)
        if check != 0:
            inputs.refuse_bad_features(engine.plan, X)
        return result
    inputs.check_out(out, (len(X), call.plan.n_out))
    if isinstance(X, np.ndarray) and isinstance(out, np.ndarray) and np.may_share_memory(X, out):
        raise ValueError("out must not share memory with X")
    # In pieces, so that `out` may be on disk. Each is checked before it is stored.
    for span in spans(len(X), max(1, WRITTEN_ELEMENTS // out.shape[1])):
        out[span] = engine.backend.beside(out, _piece(engine, theta, X, span))
    return out


def _jacobian(model: Model, call: Call, theta: Array, rows: Rows, given: Any) -> AnyArray:
    """Each stream is a row of it, or a column if there are fewer of those."""
    n_in, n_out = call.plan.n_in, call.plan.n_out
    if n_out <= n_in:
        queries = [Query(reverse=outputs) for outputs in _groups(n_out, STREAMS)]
    else:
        queries = [Query(forward=columns) for columns in _groups(n_in, STREAMS)]
    flat = _answers(call, queries, theta, rows.X)
    return model.progress.columns.unmatched(flat.reshape(-1, n_out, n_in), given)


def _hessian(model: Model, call: Call, theta: Array, rows: Rows, given: Any) -> AnyArray:
    """Forward mode over reverse mode: each stream is one row of one output's matrix."""
    n_in, n_out = call.plan.n_in, call.plan.n_out
    queries = [
        Query(reverse=outputs, forward=columns)
        for outputs in _groups(n_out, max(1, STREAMS // n_in))
        for columns in _groups(n_in, STREAMS)
    ]
    flat = _answers(call, queries, theta, rows.X)
    return model.progress.columns.unmatched(flat.reshape(-1, n_out, n_in, n_in), given, axes=2)


PREDICT: Task[Array] = Task(_predict, bind=lambda engine, rows: engine.bound_predict(rows.X))
LOGITS = replace(PREDICT, changes=(("query", Query(logits=True)),))
JACOBIAN: Task[Array] = Task(_jacobian, makes_dense=True)
HESSIAN: Task[Array] = Task(_hessian, makes_dense=True)


def _piece(engine: Engine, theta: Array, X: Array, rows: slice) -> Array:
    """An error counts rows from the start of X."""
    out, check = engine.predict(theta, X[rows])
    if check != 0:
        inputs.refuse_bad_features(engine.plan, X)
    return out


def _groups(count: int, most: int) -> list[range]:
    return [range(span.start, span.stop) for span in spans(count, most)]


def _answers(call: Call, queries: Sequence[Query], theta: Array, X: Array) -> Array:
    """A row for each of X's, which is its Jacobian or Hessian in C order."""
    plan, start = call.plan, 0
    engines = [call.choice.changed(query=query).engine(plan) for query in queries]
    if not any("X" in tasks.prediction(engine.plan).reads for engine in engines):
        inputs.refuse_bad_features(plan, X)  # The derivative is constant, so no kernel checks X.
    if len(queries) == 1 and (queries[0].reverse or plan.n_in == 1):
        return _piece(engines[0], theta, X, slice(0, len(X)))
    widths = [engine.plan.prediction_width for engine in engines]
    out = call.engine.backend.empty_beside(X, sum(widths), plan.dtype)
    for query, engine, width in zip(queries, engines, widths, strict=True):
        for rows in spans(len(X), max(1, WRITTEN_ELEMENTS // width)):
            piece = _piece(engine, theta, X, rows)
            if query.reverse:
                out[rows, start : start + width] = piece
            else:
                for i, part in zip(query.forward, spans(width, plan.n_out), strict=True):
                    out[rows, i :: plan.n_in] = piece[:, part]
        start += width
    return out
