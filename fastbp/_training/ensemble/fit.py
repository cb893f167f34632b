"""One call of `Ensemble.fit`: rounds of epochs, with one bar, one callback and one checkpoint.

Every rank has every member, but trains only its own. After each round they tell each other.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..._model import files
from ..._model.description import describe
from ..._model.history import History
from ..._model.model import Model
from ..._model.snapshots import Members
from ..._ranks import Ranks
from ..checkpoints import Checkpoint
from ..monitor import ProgressBar, is_yes
from .arguments import Assignment
from .member import Member
from .rounds import take_round
from .shared import Shared


class EnsembleFit:
    """Making one checks the arguments, and changes nothing."""

    def __init__(
        self,
        models: Sequence[Model],
        assignments: Sequence[Assignment],
        given: tuple[Any, ...],
        *,
        ranks: Ranks,
        callback: Callable[[list[History]], object] | None,
        progress_bar: bool | None,
    ) -> None:
        """`given` is X, y, the sample weights and the mask."""
        self._ranks, self._callback = ranks, callback
        own = len(models[ranks.rank :: ranks.size])
        self._shared = Shared(models[0], own, has_callback=callback is not None)
        with ranks.together():
            if not (callback is None or callable(callback)):
                raise TypeError(f"callback must be a function of the histories, got {callback!r}")
            if isinstance(given[0], Iterator) and len(models) > 1:
                raise TypeError(
                    "X must give its chunks to each member, got an iterator, which is spent after "
                    "one: pass a list, or an object whose __iter__ starts afresh"
                )
            self.members = [
                Member(model, assignment, self._shared, given)
                for model, assignment in zip(models, assignments, strict=True)
            ]
        settings = self.members[0].settings
        self._bar = ProgressBar(settings.epochs, progress_bar if ranks.rank == 0 else False)
        checkpoints = (member.monitor.checkpoint for member in self.members)
        self._checkpoints: list[Checkpoint] = [c for c in checkpoints if c and ranks.rank == 0]
        self._has_saved = self._was_stopped = False
        self._sees_each_epoch = any(ranks.gather(bool(callback or self._checkpoints)))
        if ranks.size > 1:
            self._insist_on_one_run()

    @property
    def histories(self) -> list[History]:
        return [member.monitor.history for member in self.members]

    def run(self) -> list[History]:
        ranks, members = self._ranks, self.members
        self._resume()
        with contextlib.ExitStack() as stack:
            stack.callback(self._bar.close)
            with ranks.together():
                for member in members:
                    stack.enter_context(member.started())
            while any(member.is_running for member in members):
                mine = [i for i in self._own_numbers() if members[i].is_running]
                with ranks.together():
                    running = [members[i] for i in mine]
                    take_round(running, self._shared.threads, singly=self._sees_each_epoch)
                self._exchange(mine)
                self._show()
                if self._sees_each_epoch:
                    self._after_epoch()
        for member in members:
            if not member.monitor.history.diverged:
                member.monitor.finish()
        return self.histories

    def _own_numbers(self) -> range:
        return range(self._ranks.rank, len(self.members), self._ranks.size)

    def _insist_on_one_run(self) -> None:
        ranks = self._ranks
        with ranks.together():
            identities = [member.identity() for member in self.members]
        for member, identity in zip(self.members, identities, strict=True):
            fingerprints = identity.pop("data"), identity.pop("validation")
            ranks.insist_on("rows, since an ensemble shares out its members", fingerprints)
            # The first rank's networks replace the others', seeds and all.
            del identity["seed"], identity["frozen"]
            ranks.insist_on("settings", member.settings.common_to_ranks() | identity)

    def _exchange(self, numbers: Sequence[int]) -> None:
        """Tell the other ranks of these members, and hear of theirs."""
        ranks = self._ranks
        if ranks.size > 1:
            news = ranks.gather({i: self.members[i].standing() for i in numbers})
            for standings in news[: ranks.rank] + news[ranks.rank + 1 :]:
                for i, standing in standings.items():
                    self.members[i].adopt(standing)

    def _resume(self) -> None:
        """From the checkpoint if there is one, and on every rank from the first rank's state."""
        ranks = self._ranks
        with ranks.together():
            if self._checkpoints:
                self._read_checkpoint()
        self._exchange(range(len(self.members) if ranks.rank == 0 else 0))
        if ranks.share(self._was_stopped):
            # Only the callback knows whether it ended the run for good, or for want of time.
            snapshots = [member.model.snapshot() for member in self.members]
            with ranks.together():
                asked = self._asks_to_stop()
            if any(ranks.gather(asked)):
                self._stop()
            for member, snapshot in zip(self.members, snapshots, strict=True):
                member.model.restore(snapshot)  # Any edits of the callback's were already in.

    def _read_checkpoint(self) -> None:
        first, members = self._checkpoints[0], self.members
        if (stored := first.contents()) is None:
            return
        if not isinstance(stored, Members):
            raise first.refusal("it is of a single network")
        if len(stored.snapshots) != len(members):
            raise first.refusal(f"it has {len(stored.snapshots)} members, not {len(members)}")
        epochs, patience = members[0].settings.epochs, members[0].settings.patience
        runs = []
        for checkpoint, snapshot in zip(self._checkpoints, stored.snapshots, strict=True):
            if describe(snapshot.architecture) != describe(checkpoint.model.architecture):
                raise first.refusal("its architecture differs")
            runs.append(checkpoint.resumed(snapshot, epochs=epochs, patience=patience))
        # No member changes until all are known to fit.
        self._was_stopped = runs[0].was_stopped_by_callback
        for member, run, diverged in zip(members, runs, stored.diverged, strict=True):
            run.history.diverged = diverged
            member.monitor.resume(run._replace(was_stopped_by_callback=False))

    def _after_epoch(self) -> None:
        """The save comes after the callback, whose edits are part of the epoch."""
        ranks = self._ranks
        with ranks.together():
            try:
                asked = self._asks_to_stop()
            finally:
                self._save(stopped_by_callback=False)
        if any(ranks.gather(asked)):
            self._stop()
            with ranks.together():
                self._save(stopped_by_callback=True)

    def _asks_to_stop(self) -> bool:
        return self._callback is not None and is_yes(self._callback(self.histories))

    def _stop(self) -> None:
        for member in self.members:
            member.monitor.history.stopped_early |= member.is_running

    def _save(self, *, stopped_by_callback: bool) -> None:
        if not self._checkpoints:
            return
        pairs = list(zip(self._checkpoints, self.members, strict=True))
        due = [c.is_due(member.monitor.history) for c, member in pairs if member.is_running]
        if any(due) or not due:
            snapshots = [
                checkpoint.to_store(
                    member.monitor.history, member.monitor.best, stopped_by_callback
                )
                for checkpoint, member in pairs
            ]
            stored = Members(snapshots, [history.diverged for history in self.histories])
            files.write(self._checkpoints[0].path, stored, tidy=not self._has_saved)
            self._has_saved = True

    def _show(self) -> None:
        """The members' mean. One that has stopped counts as having done all its epochs."""
        epochs, sound = (
            self.members[0].settings.epochs,
            [h for h in self.histories if not h.diverged],
        )
        done = sum(len(m.monitor.history.loss) if m.is_running else epochs for m in self.members)
        self._bar.show(
            done // len(self.members),
            _mean_of_last([history.loss for history in sound]),
            _mean_of_last([history.validation_loss for history in sound]),
        )


def _mean_of_last(lists: list[list[float]]) -> list[float]:
    """As a list of one, or of none."""
    last = [losses[-1] for losses in lists if losses]
    return [sum(last) / len(last)] if last else []
