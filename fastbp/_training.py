"""The loop over epochs."""

import math
from dataclasses import dataclass, field

import numpy as np

from fastbp_kernels.engine import Engine, Rows, Training
from fastbp_kernels.formulas.updates import PENALTY, state_vectors
from fastbp_kernels.plan import Array

from . import _inputs
from ._optimizers import Optimizer


@dataclass
class History:
    loss: list[float] = field(default_factory=list)
    """For each epoch, the mean of J over its batches, each taken before its step."""


@dataclass
class Progress:
    """What carries over from one call of `fit` to the next."""

    random: np.random.Generator
    kind: str | None = None
    state: Array = None
    steps: int = 0


def train(
    engine: Engine,
    theta: Array,
    progress: Progress,
    rows: Rows,
    mass: float,
    optimizer: Optimizer,
    epochs: int,
    batch_size: int,
    l2: float,
    shuffle: bool,
) -> History:
    """Each epoch runs on copies, and counts only once it has ended with finite numbers.

    So bad input, divergence and Ctrl-C all leave the network as the last whole epoch left it.
    """
    stages = (PENALTY, *optimizer.stages) if l2 else optimizer.stages

    def coefficients(steps: Array, counts: Array, masses: Array) -> dict[str, Array]:
        # A batch that weighs nothing has no gradient from its rows, whatever the scale.
        common = {"scale": 1 / (masses + 1e-30), "tally": 1, "l2": l2, "l2_tally": masses}
        return common | optimizer.coefficients(steps)

    state, steps = engine.xp.zeros((state_vectors(stages), len(theta)), theta.dtype), 0
    if progress.kind == optimizer.kind:
        state, steps = progress.state.copy(), progress.steps
    training = Training(theta.copy(), state, steps, stages, coefficients, batch_size)
    staged = engine.stage(rows)

    history = History()
    for epoch in range(1, epochs + 1):
        stream, order = progress.random.bit_generator.state, None
        try:
            if shuffle and batch_size < len(rows.X):
                order = engine.permutation(staged, int(progress.random.integers(2**63)))
            loss = float(engine.train(training, staged, order)) / mass
            if not math.isfinite(loss):
                _inputs.refuse_non_finite(theta.dtype, X=rows.X, y=rows.y)
                raise FloatingPointError(
                    f"training diverged in epoch {epoch}, and the network is as it was before that "
                    "epoch: lower the learning rate, or standardise X and y"
                )
        except BaseException:
            progress.random.bit_generator.state = stream
            raise
        progress.kind, progress.state, progress.steps = optimizer.kind, state.copy(), training.steps
        theta[:] = training.theta
        history.loss.append(loss)
    return history
