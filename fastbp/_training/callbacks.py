"""The user's functions that are called after an epoch: a metric for each run, and the callback.

They see the networks as the epoch left them, and what they change is kept, on every rank.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from .._ranks import Ranks
from .runs import Run


@dataclass
class Callbacks:
    runs: Sequence[Run]
    callback: Callable[[], object]
    ranks: Ranks
    reread_rows: Callable[[], None] | None = None
    looks_for_edits: bool = False
    has_edited: bool = False
    """Whether a network has been changed. That is known only with `looks_for_edits`."""

    def after_epoch(self, trained: Sequence[Run]) -> bool:
        """Returns whether the callback has stopped the runs."""
        if self.looks_for_edits:
            with self._agreeing_on_edits():
                is_stopped = self._call(trained)
        else:
            is_stopped = self._call(trained)
        if self.reread_rows:
            self.reread_rows()
        for run in self.runs:
            run.trainer.after_callback()
        for run in trained:
            run.keep_if_best()
        return is_stopped

    def ask_again(self) -> None:
        """Whether to stop, about the last epoch. Its edits to the networks are made already."""
        if any(run.is_running for run in self.runs):
            snapshots = [run.model.snapshot() for run in self.runs]
            self._call([])
            for run, snapshot in zip(self.runs, snapshots, strict=True):
                run.model.restore(snapshot)

    def _call(self, trained: Sequence[Run]) -> bool:
        if trained and trained[0].has_users_metric:
            scores = self.ranks.share([run.users_score() for run in trained])
            for run, score in zip(trained, scores, strict=True):
                run.record_score(score)
        answer = self.callback()
        # Only True stops a run, of any library. A count that `file.write` returns does not.
        asks = answer is True or ("bool" in str(getattr(answer, "dtype", "")) and bool(answer))
        if is_stopped := any(self.ranks.gather(asks)):
            for run in self.runs:
                run.stop()
        return is_stopped

    @contextmanager
    def _agreeing_on_edits(self) -> Iterator[None]:
        """Every rank takes an edit that any has made. Two that differ cannot both be kept."""
        models = [run.model for run in self.runs]
        before = [(model.theta.copy(), model.progress.frozen) for model in models]
        yield
        own = [
            model.snapshot()
            if model.progress.frozen != frozen or (model.theta != theta).any()
            else None
            for model, (theta, frozen) in zip(models, before, strict=True)
        ]
        for model, *snapshots in zip(models, *self.ranks.gather(own), strict=True):
            if not (edited := [snapshot for snapshot in snapshots if snapshot]):
                continue
            self.has_edited, first = True, edited[0]
            for other in edited[1:]:
                is_alike = np.array_equal(other.theta, first.theta, equal_nan=True)
                if not is_alike or other.progress.frozen != first.progress.frozen:
                    raise ValueError(
                        "callbacks have edited a network differently on different ranks, so it "
                        "could go on from either: edit it on one rank, or alike on all"
                    )
            if snapshots[self.ranks.rank] is None:
                model.restore(first)
