"""One member's part in a fit: a `Fit` on rows that it shares, which takes epochs when told to."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.engine import Engine

from ..._data.columns import ElementError
from ..._data.datasets import Dataset
from ..._data.inputs import is_on_disk
from ..._data.observations import Observations, picked, refuse_bad_rows
from ..._model.history import History
from ..._model.model import Model
from ..._model.progress import Progress
from ..._ranks import ALONE
from ..epochs import Epochs
from ..fit import Fit
from .arguments import Assignment, row_numbers
from .shared import Shared


class Standing(NamedTuple):
    """Where a member's run stands, as one rank tells the others. Arrays are on the host."""

    theta: Array
    progress: Progress
    best: Array
    history: History
    """With only the losses that the others lack."""
    has_converged: bool


class Member(Fit):
    def __init__(
        self, model: Model, assignment: Assignment, shared: Shared, given: tuple[Any, ...]
    ) -> None:
        """`given` is X, y, the sample weights and the mask."""
        self._assignment, self._shared = assignment, shared
        self._has_indices = assignment.rows is not None or assignment.validation_rows is not None
        self._held_out: Observations | None = None
        self.has_converged, self._epochs_told = False, 0
        super().__init__(model, ALONE, assignment.settings, *given)
        if self.seen is None and self._has_indices:
            raise ValueError("rows and validation_rows need arrays X and y, got chunks")

    @property
    def is_running(self) -> bool:
        monitor = self.monitor
        return monitor.remaining > 0 and not (self.has_converged or monitor.history.diverged)

    @functools.cached_property
    def is_streamed(self) -> bool:
        """Whether its rows come a window at a time, so that members must take turns."""
        return self.seen is None or (not self._has_indices and is_on_disk(self.seen.rows.arrays))

    @property
    def epochs(self) -> Epochs:
        """Its trainer, where that is known not to be L-BFGS."""
        trainer = self.trainer()
        assert isinstance(trainer, Epochs)
        return trainer

    def advance(self, *, singly: bool) -> None:
        """Take an epoch. Unless `singly`, take as many as the engine can without Python."""
        if singly or not self.take_several():
            self.record(self.take)

    def record(self, take: Callable[[], float | None]) -> None:
        """`take` commits an epoch and returns its loss, as `Fit.take` does."""
        monitor = self.monitor
        try:
            loss = take()
        except FloatingPointError:
            monitor.history.diverged = True
            return
        if loss is None:
            self.has_converged = True
            return
        self._remember_columns()
        monitor.record(loss, monitor.validate() if monitor.validate else None, self.model.theta)

    def standing(self) -> Standing:
        monitor, told = self.monitor, self._epochs_told
        history, snapshot = monitor.history, self.model.snapshot()
        self._epochs_told = len(history.loss)
        return Standing(
            theta=snapshot.theta,
            progress=snapshot.progress,
            best=None if monitor.best is None else self.model.backend.to_host(monitor.best),
            history=replace(
                history, loss=history.loss[told:], validation_loss=history.validation_loss[told:]
            ),
            has_converged=self.has_converged,
        )

    def adopt(self, standing: Standing) -> None:
        """Take over what another rank has done."""
        monitor, model, news = self.monitor, self.model, standing.history
        model.restore(model.snapshot()._replace(theta=standing.theta, progress=standing.progress))
        monitor.best = None if standing.best is None else model.to_backend(standing.best)
        history = monitor.history
        history.loss += news.loss
        history.validation_loss += news.validation_loss
        history.best_epoch, history.stopped_early = news.best_epoch, news.stopped_early
        history.diverged, self.has_converged = news.diverged, standing.has_converged
        self._epochs_told = len(history.loss)

    def _engine_with(self, changes: dict[str, Any]) -> Engine:
        if self.model.backend.name == "cupy":  # An engine keeps the graphs of only a few runs.
            return super()._engine_with(changes)
        return self._shared.engine(self.model, changes, in_turn=self.is_streamed)

    def _dataset(self, engine: Engine, seen: Observations) -> Dataset:
        return self._shared.on_disk(engine, seen) if self.is_streamed else Dataset(engine, seen)

    def _observe_training(self, *given: Any) -> Observations:
        # Classes are balanced among a member's own rows.
        balances = self._has_indices and isinstance(self.settings.class_weight, str)

        def observe() -> Observations:
            seen = self._observe(*given)
            if balances:  # That call has checked `class_weight`.
                seen = self._observe(*given, weighs_classes=False)
            return self._shared.staged(self._engine, seen)

        whole: Observations = self._shared.once(("rows", self._columns, balances), observe)
        if not self._has_indices:
            return whole
        whole = self._shared.reachable(whole)

        def part(argument: str, numbers: Any) -> Observations:
            backend = self.model.backend
            numbers = backend.to_host(numbers) if backend.holds(numbers) else numbers
            indices = row_numbers(argument, numbers, whole.total)
            seen = picked(self._engine.plan, backend, whole, indices, balanced=balances)
            if seen.mass == 0:
                raise ValueError(f"{argument} must pick some weight, got only rows that weigh 0")
            return seen

        _, rows, validation_rows = self._assignment
        if validation_rows is not None:
            self._held_out = part("validation_rows", validation_rows)
            if rows is None:
                rows = np.ones(whole.total, bool)
                rows[self.model.backend.to_host(self._held_out.indices)] = False
        return part("rows", rows)

    def _observe_validation(self) -> Observations | None:
        if (given := self.settings.validation) is None:
            return self._held_out
        observe = super()._observe_validation
        if self.seen is None:  # The names of columns may first come with these rows.
            return observe()
        seen: Observations = self._shared.once((self._columns, *map(id, given)), observe)
        return seen

    def _whole_digests(self, seen: Observations) -> dict[str, str]:
        digests, key = super()._whole_digests, ("digests", *map(id, seen.rows))
        found: dict[str, str] = self._shared.once(key, lambda: digests(seen))
        return found

    def _mean_gradient(
        self, theta: Array, seen: Observations, engine: Engine, l2: float = 0.0
    ) -> tuple[Array, float]:
        if seen.indices is None:
            return super()._mean_gradient(theta, seen, engine, l2)
        gradient, cost = 0, 0.0
        for i, rows in enumerate(seen.pieces(self._piece_rows)):
            part, part_cost = engine.gradients(theta, rows, 1 / seen.mass, 0 if i else l2)
            if not math.isfinite(part_cost):
                try:
                    refuse_bad_rows(engine.plan, rows)
                except ElementError:
                    # This error has the row's number in X, and not in the piece.
                    refuse_bad_rows(engine.plan, seen.rows)
            gradient, cost = gradient + part, cost + part_cost
        return gradient, cost
