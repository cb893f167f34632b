"""`gradients`, `backward`, `evaluate` and `trace`: the calls that take a loss."""

import math
from collections.abc import Callable
from typing import Any

from fastbp_kernels.aliases import Array
from fastbp_kernels.engine import Bound, Engine, Rows, plain_coefficients
from fastbp_kernels.formulas.losses import UPSTREAM

from .._data.observations import ClassWeight, observe, refuse_bad_rows
from .._ranks import ALONE, Ranks
from .._state.model import Model
from .binding import Call, T, Task
from .diagnosis import bad_row
from .gradients import Gradients, from_flat
from .trace import Trace


def _gradients(
    model: Model,
    call: Call,
    theta: Array,
    rows: Rows,
    X_for_inputs: Any,
    takes_mean: bool = False,
    l2: float = 0.0,
    class_weight: ClassWeight = None,
    ranks: Ranks = ALONE,
) -> Gradients:
    """`X_for_inputs` is the user's own X, if ∂J/∂X is wanted."""
    engine, scale, dX, fault = call.engine, 1.0, None, ""
    plan, backend, sums = engine.plan, engine.backend, call.bound
    if plan.loss is not UPSTREAM:
        observations = observe(plan, backend, rows, class_weight, ranks)
        if observations.rows.weights is not rows.weights:
            rows, sums = observations.rows, engine.sums  # The call was bound to other weights.
        scale = 1 / observations.positive_weight if takes_mean else observations.weight_divisor
    if X_for_inputs is not None:
        dX = backend.empty_beside(rows.X, plan.n_in, plan.dtype)
    if ranks.size > 1:
        ranks.insist_on("settings", (l2, takes_mean, plan.loss.name))
        ranks.copy_first(model.backend, model.theta)
        theta, l2 = backend.asarray(model.theta, plan.dtype), 0 if ranks.rank else l2
    flat, cost = ranks.add_up(backend, *engine.gradients(theta, rows, scale, l2, dX, sums))
    if not math.isfinite(cost):
        refuse_bad_rows(plan, rows)
        fault = bad_row(engine, theta, rows) or ""
    if dX is not None:
        dX = model.progress.columns.unmatched(dX, X_for_inputs)
    flat = backend.beside(rows.X, flat)
    owner = backend if backend.holds(flat) else model.backend
    return from_flat(cost, flat, call.plan, owner, dX, call.gradient_magnitude, fault)


def _evaluate(model: Model, call: Call, theta: Array, rows: Rows) -> Array:
    """Each row's loss, from the graph with no backward pass that validation sums."""
    engine, plan = call.engine, call.engine.plan
    observe(plan, engine.backend, rows)
    losses = engine.backend.empty_beside(rows.X, 1, plan.dtype)
    _, total = call.bound(theta, rows, plain_coefficients(engine, scale=1), losses)
    if not math.isfinite(total):
        refuse_bad_rows(plan, rows)
    return losses[:, 0]


def _trace(model: Model, call: Call, theta: Array, rows: Rows, with_loss: bool) -> Trace:
    engine, backend = call.engine, call.engine.backend
    if with_loss:
        observe(engine.plan, backend, rows)
    refuse_bad_rows(engine.plan, rows)
    groups = engine.trace(theta, rows, with_loss)
    Z, A, D = ([backend.beside(rows.X, array).copy() for array in group] for group in groups)
    return Trace(Z, A, D or None)


def _task(compute: Callable[..., T], has_per_row: bool, is_dense: bool, **changes: Any) -> Task[T]:
    def bind(engine: Engine, rows: Rows) -> Bound:
        return engine.bound_sums(rows, has_per_row)

    return Task(compute, tuple(changes.items()), has_loss=True, makes_dense=is_dense, bind=bind)


EVALUATE = _task(_evaluate, has_per_row=True, is_dense=False, forward_only=True)
# Each of these has the task for False and the task for True. ∂J/∂X is dense, and needs a dense X.
GRADIENTS = [_task(_gradients, inputs, inputs) for inputs in (False, True)]
BACKWARD = [_task(_gradients, inputs, inputs, loss=UPSTREAM) for inputs in (False, True)]
TRACE = [Task(_trace, has_loss=with_loss) for with_loss in (False, True)]
