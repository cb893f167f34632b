"""One network's part in a call of training: its trainer, its history and its best weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.backend import on_host

from .._state.model import Model
from .._state.progress import Progress
from .._state.snapshots import Snapshot
from .history import History
from .metrics import Metric
from .objectives import Objective
from .trainers import Outcome, Trainer
from .training_data import TrainingData


class RunState(NamedTuple):
    """A run as a checkpoint or another rank has it. Arrays are on the host."""

    snapshot: Snapshot
    history: History
    best: Array | None
    evaluations: int


@dataclass(eq=False)
class Run:
    model: Model
    trainer: Trainer
    epochs: int
    restart: bool = False
    patience: int | None = None
    validation: Objective | None = None
    metric: Metric | None = None
    training_data: TrainingData | None = None
    history: History = field(default_factory=History)
    best: Array | None = None
    """With `patience`, the parameters of the best epoch, on the host."""
    advice: str = ""
    """If it has diverged, what to tell the user."""
    _before: Progress | None = None
    """The network's, when the run started."""

    @property
    def is_running(self) -> bool:
        return self.history.reason is None

    @property
    def has_trained(self) -> bool:
        """In this call."""
        return self._before is not None and self.model.progress.epochs != self._before.epochs

    @property
    def has_users_metric(self) -> bool:
        return self.metric is not None and self.metric.is_users

    @property
    def assured_epochs(self) -> int:
        """How many more epochs the run will take, whatever their losses."""
        end = self.epochs
        if self.patience is not None:
            end = min(end, (self.history.best_epoch or 0) + self.patience + 1)
        return end - len(self.history.loss)

    def start(self) -> None:
        model, self._before = self.model, self.model.progress
        if not model.plan.learning:
            raise ValueError("every layer is frozen, so nothing would be learned: lower net.frozen")
        # A run that resumes has had its restart and its check.
        if not self.history.loss:
            model.progress = model.progress.restarted() if self.restart else model.progress
            self.trainer.check(self.epochs)
        self._end_if_complete()

    def undo_restart(self) -> None:
        """A call that fails before its first epoch leaves the network as it was."""
        if self._before and not self.has_trained:
            self.model.progress = self._before

    def record(self, outcome: Outcome) -> None:
        """With a metric of the user's there is one epoch, which `record_score` completes."""
        model, history = self.model, self.history
        if (
            outcome.losses
            and self.training_data
            and model.progress.columns != self.training_data.columns
        ):
            model.progress = model.progress._replace(columns=self.training_data.columns)
        validation_losses = outcome.validation_losses
        if self.validation and outcome.losses and not validation_losses:
            validation_losses = [self.validation.at()[1]]
        thetas = outcome.thetas or [model.theta] * len(outcome.losses)
        if self.metric and not self.metric.is_users:
            history.metric += [self.metric.at(theta) for theta in thetas]
        history.loss += outcome.losses
        history.validation_loss += validation_losses
        if self.patience and not self.has_users_metric:
            self._judge(thetas, self.patience)
        if outcome.reason:
            history.reason, self.advice = outcome.reason, outcome.advice
            history.diverged = outcome.reason == "diverged"
        self._end_if_complete()

    def users_score(self) -> float:
        assert self.metric is not None
        return self.metric.at(self.model.theta)

    def record_score(self, score: float) -> None:
        self.history.metric.append(score)
        if self.patience:
            self._judge([self.model.theta], self.patience)

    def keep_if_best(self) -> None:
        """With whatever the user's functions have done to the weights of the last epoch."""
        if self.history.best_epoch == len(self.history.loss) - 1:
            self.best = np.array(on_host(self.model.theta))

    def stop(self) -> None:
        """At the callback's wish."""
        if self.history.reason in (None, "epochs"):
            self.history.reason, self.history.stopped_early = "callback", True

    def finish(self) -> None:
        if self.best is None or self.history.diverged:
            return
        progress, average = self.model.progress, self.model.progress.average
        if average and not np.array_equal(average.vectors[0], self.best):
            # More training goes on from the best weights, and not from the last.
            progress = progress._replace(
                average=average._replace(vectors=np.stack([self.best] * 2))
            )
        self.model.commit(self.model.to_backend(self.best), progress)

    def state(self, since: int) -> RunState:
        """With the losses of the epochs from `since` on."""
        curves: dict[str, Any] = {name: c[since:] for name, c in self.history._curves().items()}
        recent = replace(self.history, **curves)
        return RunState(self.model.snapshot(), recent, self.best, self.trainer.evaluations)

    def adopt(self, state: RunState) -> None:
        """Take over from there. Its losses follow those that the run has."""
        self.model.restore(state.snapshot)
        self.best, self.trainer.evaluations = state.best, state.evaluations
        history, news = self.history, state.history
        for name, curve in history._curves().items():
            curve += getattr(news, name)
        history.best_epoch, history.reason = news.best_epoch, news.reason
        history.stopped_early, history.diverged = news.stopped_early, news.diverged

    def _judge(self, thetas: Sequence[Array], patience: int) -> None:
        """Apply `patience` to the last epochs, which have left these parameters."""
        first = len(self.history.loss) - len(thetas)
        for epoch in range(first, len(self.history.loss)):
            self.history._judge(epoch, patience)
        if (best := self.history.best_epoch) is not None and best >= first:
            self.best = np.array(on_host(thetas[best - first]))

    def _end_if_complete(self) -> None:
        if self.is_running and len(self.history.loss) >= self.epochs:
            self.history.reason = "epochs"
