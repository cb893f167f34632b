"""What changes in a network that an earlier release stored, so that it can train on."""

import numpy as np

from fastbp_kernels.formulas import losses, on_numpy
from fastbp_kernels.formulas.tracing import expression_of

from .blocks import Scaled
from .snapshots import Snapshot


def from_version_2(snapshot: Snapshot) -> Snapshot:
    return _with_missed_steps(_in_standardised_units(snapshot))


def _with_missed_steps(snapshot: Snapshot) -> Snapshot:
    """They were not counted. A frozen parameter that Adam has never moved has missed them all."""
    progress, plan = snapshot.progress, snapshot.architecture.plan
    if progress.kind != "adam" or not progress.frozen:
        return snapshot
    frozen = [plan.slots[name] for name in snapshot.architecture.frozen_names(progress.frozen)]
    missed = {
        s.name: progress.steps for s in frozen if not progress.state[1, s.start : s.stop].any()
    }
    return snapshot._replace(progress=progress._replace(missed_steps=missed))


def _in_standardised_units(snapshot: Snapshot) -> Snapshot:
    """Until version 3, a built-in loss behind `Scaled(y)` was in y's own units."""
    architecture, _, progress, run = snapshot
    last, loss = architecture.layers[-1], architecture.plan.loss
    if not (
        isinstance(last, Scaled) and isinstance(loss, losses.TermwiseLoss) and loss.standardises
    ):
        return snapshot
    spread = np.array([last.spread])
    if loss is losses.LOSSES["gaussian"]:
        factor, offset = 1.0, np.log(spread).sum()
    else:
        # The optimizer's state is that of another objective, and would give steps of any size.
        progress = progress.without_state()
        # This is exact for one column of any loss but Huber's, and near enough for `patience`.
        before, now = (
            on_numpy.evaluate(expression_of(loss.terms, 2), errors, 0 * errors)[0].sum()
            for errors in (spread, np.ones_like(spread))
        )
        factor, offset = now / before, 0.0
    if run:
        run = run._replace(
            loss=factor * run.loss - offset, validation_loss=factor * run.validation_loss - offset
        )
    return snapshot._replace(progress=progress, run=run)
