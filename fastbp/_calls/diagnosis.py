"""What to tell a user whose cost is not finite, although the input is."""

import math

from fastbp_kernels.aliases import Array
from fastbp_kernels.engine import Engine, Rows
from fastbp_kernels.graph.plan import Plan

from .._architecture.blocks import Scaled
from .._state.model import Model


def divergence(model: Model, engine: Engine, rows: Rows | None) -> str:
    """For an epoch that was not finite. With `rows`, it may have been so before its first step."""
    if rows and (
        fault := bad_row(engine, engine.backend.asarray(model.theta, engine.plan.dtype), rows)
    ):
        return before_any_step(model, fault)
    return (
        f"training diverged in epoch {model.progress.epochs + 1}, and the network is as it was "
        f"before that epoch: lower the learning rate, set clip_norm, or {_units(engine.plan)}"
    )


def before_any_step(model: Model, fault: str) -> str:
    earlier = ", unless earlier training has diverged" if model.progress.epochs else ""
    return (
        f"{fault}, before any step. The learning rate is not the cause{earlier}: guard each root, "
        f"logarithm or quotient in a formula of your own with xp.where, or {_units(model.plan)}"
    )


def bad_row(engine: Engine, theta: Array, rows: Rows) -> str | None:
    """Names the first row whose loss or gradient is not finite, if there is one."""

    def fault_in(start: int, stop: int) -> str | None:
        gradient, cost = engine.gradients(theta, rows.select(slice(start, stop)), 1, 0)
        if not math.isfinite(cost):
            return f"is {cost}"
        return None if engine.xp.isfinite(gradient).all() else "has a gradient that is not finite"

    start, stop = 0, len(rows.X)
    if not fault_in(start, stop):
        return None
    while stop - start > 1:
        middle = (start + stop) // 2
        start, stop = (start, middle) if fault_in(start, middle) else (middle, stop)
    fault = fault_in(start, stop)
    return fault and f"the loss {engine.plan.loss.name!r} {fault} at row {start}"


def _units(plan: Plan) -> str:
    if isinstance(last := plan.entries[-1].block, Scaled) and not plan.loss.standardises:
        return (
            "give y in larger units. Behind Scaled(y) a loss of your own and its gradient are in "
            f"y's own units, and its spread is {max(last.spread):.3g}"
        )
    return "standardise X and y by making Scaled(X) the first of the layers and Scaled(y) the last"
