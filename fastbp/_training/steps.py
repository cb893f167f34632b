"""Steps of SGD or Adam on gradients that the user computes. Each counts as an epoch."""

import math
import threading
from collections.abc import Sequence
from typing import Self

import numpy as np

from fastbp_kernels.formulas.updates import GRADIENT

from .._architecture.magnitude import gradient_magnitude
from .._calls.diagnosis import before_any_step, divergence
from .._calls.gradients import Gradients, packed, to_flat
from .._state.model import Model
from .objectives import UsersCost
from .optimizers import Optimizer
from .rates import note_changed_rates, refuse_ended, refuse_only_zeros
from .trainers import Outcome, Trainer
from .updates import Update

ONE_BATCH = np.ones(1)


def step(model: Model, gradients: Gradients, optimizer: Optimizer, is_alone: bool = True) -> None:
    """A step that `is_alone` is a whole call, and so is refused if its schedule has ended."""
    backend, plan, engine = model.backend, model.plan, model.engine
    with backend.active():
        gradient, update = to_flat(gradients, plan, backend), model.last_update
        magnitude = gradients._magnitude or gradient_magnitude(plan)
        if not (
            update and update.magnitude == magnitude and optimizer.is_same_as(update.optimizer)
        ):
            update = model.last_update = Update(optimizer, backend, magnitude)
        start = update.begin(model)
        if is_alone and callable(optimizer.learning_rate):
            refuse_ended(optimizer.learning_rate, update.schedule_epochs)
        # With no rows, the coefficients of the gradient's pass go unread.
        coefficients = backend.xp.asarray(update.table(ONE_BATCH, 1, 1, 1)[0, 0])
        if GRADIENT in update.stages[0].writes:  # Any such stage comes first.
            gradient = gradient.copy()
        cost = engine.update(update.stages, gradient, start, update.copy.vectors, coefficients)
        if math.isfinite(cost):
            update.commit(model, epochs=1)
            return
        packed(gradients, plan, backend)  # It names any array that is not finite.
        raise FloatingPointError(divergence(model, engine, rows=None))


class Steps(Trainer):
    def __init__(self, model: Model, optimizer: Optimizer, objective: UsersCost) -> None:
        self._model, self._optimizer, self._objective = model, optimizer, objective
        self._taken = 0

    @classmethod
    def take(cls, group: Sequence[Self], most: int, abandoned: threading.Event) -> list[Outcome]:
        return [trainer._step() for trainer in group]

    def check(self, epochs: int) -> None:
        refuse_only_zeros(self._model, self._optimizer.learning_rate, epochs, steps_in_epoch=1)

    def after_callback(self) -> None:
        note_changed_rates(self._model, self._optimizer.learning_rate)

    def _step(self) -> Outcome:
        gradients = self._objective.gradients()
        if math.isfinite(gradients.loss):
            step(self._model, gradients, self._optimizer, is_alone=False)
            self._taken += 1
            return Outcome([float(gradients.loss)])
        fault = self._objective.fault()
        if not self._taken:
            return Outcome(reason="diverged", advice=before_any_step(self._model, fault))
        advice = f"{fault} after {self._taken} steps: lower the learning rate, or set clip_norm"
        return Outcome(reason="diverged", advice=advice)
