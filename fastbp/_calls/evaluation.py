"""`Network.evaluate`: each row's loss, from the forward-only graph that validation sums."""

import math
from typing import Any

from fastbp_kernels.aliases import Array
from fastbp_kernels.engine import plain_coefficients

from .._data.columns import naming_errors_in
from .._data.observations import observe, refuse_bad_rows
from .._state.engines import EngineChoice
from .._state.model import Model


def evaluate(model: Model, choice: EngineChoice, X: Any, y: Any) -> Array:
    choice = choice.changed(forward_only=True)
    backend, plan = choice.backend, choice.engine(model.plan).plan
    X, y = model.progress.columns.matched(X, y)
    with naming_errors_in(X, y):
        rows = observe(plan, backend, X, y).rows
        engine = choice.engine(model.plan, rows)
        losses = backend.empty_beside(rows.X, 1, plan.dtype)
        coefficients = plain_coefficients(engine, scale=1)
        _, total = model.read(
            backend, lambda theta: engine.sums(theta, rows, coefficients, losses), sees_trials=True
        )
        if not math.isfinite(total):
            refuse_bad_rows(plan, rows)
    return losses[:, 0]
