"""`Network.gradients`, `backward` and `trace`, from the user's arrays to the results."""

import math
from typing import Any

from fastbp_kernels.aliases import Array
from fastbp_kernels.backend import ArrayBackend
from fastbp_kernels.engine import Rows
from fastbp_kernels.formulas.losses import UPSTREAM

from .._architecture.units import gradient_unit
from .._data import inputs
from .._data.columns import naming_errors_in
from .._data.observations import ClassWeight, Given, observe, refuse_bad_rows
from .._ranks import Ranks
from .._state.engines import EngineChoice
from .._state.model import Model
from .diagnosis import bad_row
from .gradients import Gradients, annotated, from_flat
from .trace import Trace


def gradients(
    model: Model,
    choice: EngineChoice,
    given: Given,
    *,
    l2: float,
    takes_mean: bool,
    class_weight: ClassWeight,
    with_inputs: bool,
    ranks: Ranks,
) -> Gradients:
    backend, columns, plan = choice.backend, model.progress.columns, choice.engine(model.plan).plan
    ranks.insist_on("settings", (l2, takes_mean, class_weight is None, plan.loss.name))
    X, y = columns.matched(given.X, given.y)
    mask = columns.matched_mask(given.mask, given.y)
    with naming_errors_in(X, y):
        observations = observe(plan, backend, X, y, given.sample_weight, class_weight, ranks, mask)
        rows = observations.rows
        scale = 1 / observations.positive_weight if takes_mean else observations.weight_unit
        # ∂J/∂X is dense, so with it a sparse X is made dense too.
        engine = choice.engine(model.plan, None if with_inputs else rows)
        dX = backend.empty_beside(rows.X, plan.n_in, plan.dtype) if with_inputs else None

        def compute(theta: Array) -> tuple[Array, float, str]:
            own = engine.gradients(theta, rows, scale, l2 if ranks.rank == 0 else 0, dX)
            flat, cost = ranks.add_up(backend, *own)
            if math.isfinite(cost):
                return flat, cost, ""
            refuse_bad_rows(plan, rows)
            return flat, cost, bad_row(engine, theta, rows) or ""

        if ranks.size == 1:
            flat, cost, fault = model.read(backend, compute, sees_trials=True)
        else:
            with model.trainer_lock():  # Ranks could not agree to compute a second time.
                ranks.copy_first(model.backend, model.theta)
                flat, cost, fault = compute(backend.asarray(model.theta, plan.dtype))
    dX = columns.unmatched(dX, given.X)
    result = _result(model, backend, cost, backend.beside(rows.X, flat), dX)
    return annotated(result, gradient_unit(plan), fault)


def backward(
    model: Model, choice: EngineChoice, given: Any, dA: Any, with_inputs: bool
) -> Gradients:
    backend, columns, plan = choice.backend, model.progress.columns, model.plan
    X, _ = columns.matched(given)
    with naming_errors_in(X):
        features = inputs.matrix("X", X, backend, plan.n_in)
        rows = Rows(features, inputs.shaped("dA", dA, backend, (len(features), plan.n_out)))
        engine = choice.changed(loss=UPSTREAM).engine(plan, None if with_inputs else rows)
        dX = backend.empty_beside(features, plan.n_in, plan.dtype) if with_inputs else None
        flat, loss = model.read(
            backend, lambda theta: engine.gradients(theta, rows, 1, 0, dX), sees_trials=True
        )
        if not math.isfinite(loss):
            inputs.refuse_bad_features(plan, features)
            inputs.refuse_non_finite(plan.dtype, dA=rows.y)
    dX = columns.unmatched(dX, given)
    result = _result(model, backend, loss, backend.beside(features, flat), dX)
    return annotated(result, gradient_unit(engine.plan), "")


def trace(model: Model, choice: EngineChoice, X: Any, y: Any) -> Trace:
    backend, plan = choice.backend, model.plan
    X, y = model.progress.columns.matched(X, y)
    with naming_errors_in(X, y):
        if y is None:
            rows = Rows(inputs.matrix("X", X, backend, plan.n_in))
            engine = choice.predictor(plan, rows.X)
        else:
            rows = observe(plan, backend, X, y).rows
            engine = choice.engine(plan, rows)
        refuse_bad_rows(plan, rows)
    groups = model.read(backend, lambda theta: engine.trace(theta, rows, with_loss=y is not None))
    Z, A, D = ([backend.beside(rows.X, array).copy() for array in group] for group in groups)
    return Trace(Z, A, D or None)


def _result(model: Model, backend: ArrayBackend, cost: float, flat: Array, dX: Array) -> Gradients:
    return from_flat(cost, flat, model.plan, backend if backend.holds(flat) else model.backend, dX)
