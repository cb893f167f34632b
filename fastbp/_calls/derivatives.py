"""A network's Jacobian and Hessian, as predictions of a graph that has been differentiated."""

from collections.abc import Sequence

from fastbp_kernels.aliases import Array
from fastbp_kernels.engine import spans
from fastbp_kernels.graph.plan import Query

from .._data import inputs
from .._data.columns import naming_errors_in
from .._state.engines import EngineChoice
from .._state.model import Model
from .predictions import PIECE_ELEMENTS, checked_prediction

STREAMS = 16
"""The most derivatives that one pass carries. More would not fit a tile's cache."""


def jacobian(model: Model, choice: EngineChoice, X: object) -> Array:
    """Each stream is a row of it, or a column if there are fewer of those."""
    n_in, n_out = model.plan.n_in, model.plan.n_out
    if n_out <= n_in:
        queries = [Query(reverse=outputs) for outputs in _groups(n_out, STREAMS)]
    else:
        queries = [Query(forward=columns) for columns in _groups(n_in, STREAMS)]
    return _assembled(model, choice, X, queries, (n_out, n_in))


def hessian(model: Model, choice: EngineChoice, X: object) -> Array:
    """Forward mode over reverse mode: each stream is one row of one output's matrix."""
    n_in, n_out = model.plan.n_in, model.plan.n_out
    queries = [
        Query(reverse=outputs, forward=columns)
        for outputs in _groups(n_out, max(1, STREAMS // n_in))
        for columns in _groups(n_in, STREAMS)
    ]
    return _assembled(model, choice, X, queries, (n_out, n_in, n_in))


def _groups(count: int, most: int) -> list[range]:
    return [range(span.start, span.stop) for span in spans(count, most)]


def _assembled(
    model: Model, choice: EngineChoice, X: object, queries: Sequence[Query], shape: tuple[int, ...]
) -> Array:
    columns = model.progress.columns
    matched, _ = columns.matched(X)
    with naming_errors_in(matched):
        features = inputs.matrix("X", matched, choice.backend, model.plan.n_in)
        flat = model.read(
            choice.backend, lambda theta: _answers(model, choice, queries, theta, features)
        )
    return columns.unmatched(flat.reshape(len(flat), *shape), X, axes=len(shape) - 1)


def _answers(
    model: Model, choice: EngineChoice, queries: Sequence[Query], theta: Array, X: Array
) -> Array:
    """A row for each of X's, which is its Jacobian or Hessian in C order."""
    engines = [choice.changed(query=query).engine(model.plan) for query in queries]
    n_in = model.plan.n_in
    width, start = sum(engine.plan.prediction_width for engine in engines), 0
    is_one_pass = len(queries) == 1 and (queries[0].reverse or n_in == 1)
    out = None if is_one_pass else choice.backend.empty_beside(X, width, model.plan.dtype)
    for query, engine in zip(queries, engines, strict=True):
        own_width = engine.plan.prediction_width
        for rows in spans(len(X), len(X) if is_one_pass else max(1, PIECE_ELEMENTS // own_width)):
            piece = checked_prediction(engine, theta, X, rows)
            if out is None:
                return piece
            if query.reverse:
                out[rows, start : start + own_width] = piece
            else:
                for i, part in zip(query.forward, spans(own_width, model.plan.n_out), strict=True):
                    out[rows, i::n_in] = piece[:, part]
        start += own_width
    return out
