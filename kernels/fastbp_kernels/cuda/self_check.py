"""Before its first use on a card, each Triton kernel must agree with NumPy on the host.

The check draws its own numbers, since a user's may be zero or not finite.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ..aliases import AnyArray, Array
from ..arrays.engine import ArrayEngine, NumpyBackend
from ..engine import Rows, Vectors, coefficient_names
from ..formulas import Namespace
from ..formulas.losses import TermwiseLoss
from ..formulas.updates import THETA, state_vectors
from .codegen import updates
from .codegen.kernels import FusedJob
from .launches import FusedKernel, FusedUpdate
from .rounding import RoundingBackend

TOLERANCES = {"bf16x6": 1e-5, "ieee": 1e-5, "tf32": 2e-3, "bf16": 5e-3}
"""The relative error that each kind of product may have, against a reference that rounds the
factors in the same way. Below full precision, most of it is for the hardware's rough tanh."""

PROGRAMS, TILES = 2, 4
"""With one ragged tile after these, a program runs its loop three times, whatever the card."""

COEFFICIENTS = np.array([0.3, 0.7, 12345, 7], np.float32)
"""Arbitrary values for `GRADIENT_COEFFICIENTS`."""


def kernel_agrees(fused: FusedKernel) -> bool:
    """One of two samples is enough, since rounding can take a number across a kink like ReLU's."""
    few = fused._replace(launcher=fused.launcher._replace(resident=PROGRAMS))
    return _agrees_on_sample(few, lowest=-1) or _agrees_on_sample(few, lowest=0.1)


def update_agrees(update: FusedUpdate, xp: Namespace) -> bool:
    plan, stages, random = update.plan, update.stages, np.random.default_rng(0)

    def draw(*shape: int) -> AnyArray:
        # The numbers are small, or a clipped gradient would vanish beside the other vectors.
        return (0.1 + random.random(shape, np.float32)) * (4 / plan.size**0.5)

    programs = updates.PROGRAMS_AT_ONCE + 3 if update.summing else 1
    partials = draw(programs, plan.size + update.summing) / programs
    theta, state = draw(plan.size), draw(state_vectors(stages), plan.size)
    coefficients = random.uniform(0.1, 0.9, len(coefficient_names(stages))).astype(np.float32)

    vectors = {"theta": xp.array(theta), "state": xp.array(state), "gradient": xp.array(theta)}
    totals = update.new_totals()
    update.run(xp.array(partials), xp.array(coefficients), totals, **vectors)

    sums = partials.sum(axis=0)
    gradient, cost = sums[: plan.size], sums[plan.size :].sum()
    reference, on_host = ArrayEngine(plan, NumpyBackend()), Vectors(theta, state)
    cost += reference.update(stages, gradient, on_host, on_host, coefficients)
    wanted = {"theta": theta, "state": state}
    if not any(THETA in stage.writes for stage in stages):
        wanted["gradient"] = gradient
    got = [*(vectors[name].get() for name in wanted), totals.get().sum()]
    return _is_close(got, [*wanted.values(), cost], TOLERANCES["ieee"])


def _agrees_on_sample(fused: FusedKernel, lowest: float) -> bool:
    job, xp, products = fused.job, fused.card.xp, fused.tuning.products
    theta, rows = _sample(job, TILES * fused.tuning.tile_rows + 5, lowest)
    wanted = _reference(job, theta, rows, np.float64, RoundingBackend(products))

    out = xp.zeros(wanted[-1].shape, np.float32)
    partials = fused.run(xp.array(theta), rows.map(xp.array), xp.array(COEFFICIENTS), out)
    sums = partials.get().sum(axis=0, dtype=np.float64)
    got = sums[:-1], sums[-1], out.get()
    tolerance = TOLERANCES[products]
    if _is_close(got, wanted, tolerance):
        return True
    # Some networks magnify rounding so much that no kernel could be within the tolerance. Then
    # the error may be a few times that of a reference whose arithmetic is as rough as the kernel's.
    rough = _reference(job, theta, rows, np.float32, RoundingBackend(products, rough_tanh=True))
    return all(
        _is_close([ours], [exact], tolerance) or _distance(ours, exact) < 4 * _distance(own, exact)
        for ours, own, exact in zip(got, rough, wanted, strict=True)
    )


def _sample(job: FusedJob, count: int, lowest: float) -> tuple[Array, Rows]:
    """Parameters, and rows whose X runs from `lowest` to 1."""
    plan, observed, random = job.plan, job.observed, np.random.default_rng(0)
    theta = random.uniform(0.1, 1, plan.size).astype(np.float32)
    for slot in plan.slots.values():
        if len(slot.shape) == 2:
            slot.view(theta)[:] = random.normal(0, slot.shape[1] ** -0.5, slot.shape)
    rows = Rows(random.uniform(lowest, 1, (count, plan.n_in)))
    if observed is not None:
        y: AnyArray = random.uniform(0.1, 1, (count, observed.y_width))
        if (
            isinstance(plan.loss, TermwiseLoss)
            and plan.loss.takes_labels
            and observed.y_width < plan.n_out
        ):
            y = random.integers(plan.n_out, size=y.shape)
        mask = random.random(y.shape) < 0.7 if observed.masked else None
        rows = Rows(
            rows.X, y if observed.y_width else None, random.uniform(0.1, 1, (count, 1)), mask
        )
    return theta, rows.map(lambda array: array.astype(np.float32))


def _reference(
    job: FusedJob, theta: Array, rows: Rows, dtype: type, backend: NumpyBackend
) -> tuple[Array, Array, Array]:
    """The gradient's sums, the cost, and what the kernel gives for each row."""
    engine = ArrayEngine(dataclasses.replace(job.plan, dtype=np.dtype(dtype)), backend)
    if job.observed is None:
        out, finiteness = engine.predict(theta.astype(dtype), rows.X)
        return np.zeros(0), finiteness, out
    per_row: Array = np.zeros((len(rows.X), 1 if job.plan.forward_only else job.plan.n_in), dtype)
    coefficients: Array = COEFFICIENTS.astype(dtype)
    return *engine.sums(
        theta.astype(dtype), rows, coefficients, per_row if job.inputs else None
    ), per_row


def _distance(got: Array, wanted: Array) -> float:
    return float(np.linalg.norm(got - wanted))


def _is_close(got: Sequence[Array], wanted: Sequence[Array], tolerance: float) -> bool:
    """Whether each array's relative error is within the tolerance. A NaN fails."""
    pairs = zip(got, wanted, strict=True)
    return all(_distance(a, b) <= tolerance * np.linalg.norm(b) for a, b in pairs)
