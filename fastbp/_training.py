"""The loop over epochs."""

import math
from dataclasses import dataclass, field

import numpy as np

from fastbp_kernels.engine import Engine, Rows, Training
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
    rule: str | None = None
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
    rule, xp = optimizer.rule, engine.xp
    resumed = progress.rule == rule.name
    state = (
        progress.state.copy()
        if resumed
        else xp.zeros((rule.state_vectors, len(theta)), theta.dtype)
    )
    steps = progress.steps if resumed else 0
    training = Training(
        theta.copy(), state, rule, optimizer.coefficients, engine.stage(rows), batch_size, l2
    )
    steps_per_epoch = -(-len(rows.X) // batch_size)

    history = History()
    for epoch in range(1, epochs + 1):
        stream = progress.random.bit_generator.state
        seed = int(progress.random.integers(2**63)) if shuffle and steps_per_epoch > 1 else None
        try:
            loss = engine.epoch(training, steps, seed) / mass
            if not math.isfinite(loss):
                _inputs.refuse_non_finite(theta.dtype, X=rows.X, y=rows.y)
                raise FloatingPointError(
                    f"training diverged in epoch {epoch}, and the network is as it was before that "
                    "epoch: lower the learning rate, or standardise X and y"
                )
        except BaseException:
            progress.random.bit_generator.state = stream
            raise
        steps += steps_per_epoch
        theta[:] = training.theta
        progress.rule, progress.state, progress.steps = rule.name, state.copy(), steps
        history.loss.append(loss)
    return history
