"""One network's part in a call of training: its trainer, its history and its best weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.backend import on_host

from .._model.history import History
from .._model.model import Model
from .._model.snapshots import Snapshot
from .binding import Binding
from .metrics import Metric
from .objectives import Objective
from .trainers import Outcome, Trainer


class Standing(NamedTuple):
    """Where a run stands, as a checkpoint or another rank has it. Arrays are on the host."""

    snapshot: Snapshot
    history: History
    best: Array


@dataclass(eq=False)
class Run:
    model: Model
    trainer: Trainer
    epochs: int
    restart: bool = False
    patience: int | None = None
    validation: Objective | None = None
    metric: Metric | None = None
    binding: Binding | None = None
    history: History = field(default_factory=History)
    best: Array = None
    """With `patience`, the parameters of the best epoch, on the host."""
    advice: str = ""
    """If it has diverged, what to tell the user."""

    @property
    def is_running(self) -> bool:
        return self.history.reason is None

    @property
    def assured_epochs(self) -> int:
        """How many more epochs the run will take, whatever their losses."""
        end = self.epochs
        if self.patience is not None:
            end = min(end, (self.history.best_epoch or 0) + self.patience + 1)
        return end - len(self.history.loss)

    @contextmanager
    def started(self) -> Iterator[None]:
        """Epochs are taken within this. If it fails before the first, `restart` is undone."""
        model, before = self.model, self.model.progress
        if not model.plan.learning:
            raise ValueError("every layer is frozen, so nothing would be learned: lower net.frozen")
        try:
            # A run that resumes has had its restart and its check.
            if not self.history.loss:
                model.progress = before.restarted() if self.restart else before
                self.trainer.check(self.epochs)
            self._end_if_complete()
            yield
        except BaseException:
            if model.progress.epochs == before.epochs:
                model.progress = before
            raise

    def record(self, outcome: Outcome) -> None:
        model, history = self.model, self.history
        if outcome.losses and self.binding and model.progress.columns != self.binding.columns:
            model.progress = model.progress._replace(columns=self.binding.columns)
        validation_losses = outcome.validation_losses
        if self.validation and outcome.losses and not validation_losses:
            validation_losses = [self.validation.at()[1]]
        first, thetas = len(history.loss), outcome.thetas or [model.theta] * len(outcome.losses)
        if self.metric:
            history.metric += [self.metric.at(theta) for theta in thetas]
        history.loss += outcome.losses
        history.validation_loss += validation_losses
        if self.patience is not None:
            for epoch in range(first, len(history.loss)):
                history._judge(epoch, self.patience)
            if (best := history.best_epoch) is not None and best >= first:
                self.best = np.array(on_host(thetas[best - first]))
        if outcome.reason:
            history.reason, self.advice = outcome.reason, outcome.advice
            history.diverged = outcome.reason == "diverged"
        self._end_if_complete()

    def stop(self) -> None:
        """At the callback's wish."""
        if self.history.reason in (None, "epochs"):
            self.history.reason, self.history.stopped_early = "callback", True

    def finish(self) -> None:
        if self.best is not None and not self.history.diverged:
            self.model.commit(self.model.to_backend(self.best), self.model.progress)

    def standing(self, since: int = 0) -> Standing:
        """With the losses of the epochs from `since` on."""
        curves: dict[str, Any] = {name: c[since:] for name, c in self.history._curves().items()}
        recent = replace(self.history, **curves)
        return Standing(self.model.snapshot(), recent, self.best)

    def adopt(self, standing: Standing) -> None:
        """Take over from there. Its losses follow those that the run has."""
        self.model.restore(standing.snapshot)
        self.best, history, news = standing.best, self.history, standing.history
        for name, curve in history._curves().items():
            curve += getattr(news, name)
        history.best_epoch, history.reason = news.best_epoch, news.reason
        history.stopped_early, history.diverged = news.stopped_early, news.diverged

    def _end_if_complete(self) -> None:
        if self.is_running and len(self.history.loss) >= self.epochs:
            self.history.reason = "epochs"
