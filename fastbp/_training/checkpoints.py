"""Saving runs after their epochs, and resuming them only if the file is of the same runs."""

import array
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .._architecture.description import custom_formulas
from .._ranks import Ranks
from .._state.snapshots import Members, RunRecord, Snapshot
from .._storage import files
from .._storage.saving import FileInUseError
from .callbacks import Callbacks
from .history import History
from .identity import Identity, KnownDigests
from .runs import Run, RunState
from .settings import FitSettings

EPOCHS_ALL_SAVED = 1 << 14
"""A longer history would outweigh the network, so saves then come further and further apart."""

FINAL_REASONS = "converged", "no descent", "evaluations"
"""A line search that has ended so does not go on, however many epochs a later call asks for."""


class Checkpoint:
    """One file, for a network or for all of an ensemble's members.

    Every rank makes each call, and the first alone reads and writes.
    """

    def __init__(
        self,
        runs: Sequence[Run],
        identities: Sequence[Identity],
        callbacks: Callbacks | None,
        settings: FitSettings,
        ranks: Ranks,
        has_members: bool,
    ) -> None:
        self._runs, self._identities, self._callbacks = runs, identities, callbacks
        path, self._trusts = ranks.share((settings.checkpoint, settings.resume))
        self._path, self._ranks, self._has_members = Path(path or ""), ranks, has_members
        self._saved_epochs, self._was_edited = 0, False
        self._unsaved_start: Snapshot | Members | None = None
        # These grow with the histories, so that no save has to convert all of them.
        self._curves = [[array.array("d") for _ in run.history._curves()] for run in runs]

    def resume(self) -> None:
        """Bring the runs to where the file has them, if there is one."""
        if (stored := self._ranks.share(self._read() if self._ranks.rank == 0 else None)) is None:
            return
        states = [
            self._state(*each) for each in zip(self._runs, self._identities, *stored, strict=True)
        ]
        records = [snapshot.run.record for snapshot in stored.snapshots if snapshot.run]
        self._was_edited = records[0]["callback_edits"]
        if self._was_edited and not self._callbacks:
            self._doubt("a callback has edited its network, and this call has none")
        if not self._trusts:
            self._check_metrics(states, [record["score"] for record in records])
        for run, state in zip(self._runs, states, strict=True):
            run.adopt(state)
        if records[0]["stopped_by_callback"] and self._callbacks:
            # Only the callback knows whether it ended the run for good, or for want of time.
            self._callbacks.ask_again()

    def note_start(self) -> None:
        """A new run is not saved before its first epoch, which may yet find bad input."""
        if not any(run.history.loss for run in self._runs):
            self._unsaved_start = self._contents([None] * len(self._runs), False)

    def save(self, stopped_by_callback: bool) -> None:
        """After an epoch, if a save is due."""
        callbacks, epochs = self._callbacks, max(len(run.history.loss) for run in self._runs)
        is_last = not any(run.is_running for run in self._runs)
        if callbacks:
            known: KnownDigests = {}
            self._was_edited |= callbacks.has_edited
            for identity in self._identities:
                identity.note_edited_rows(known)
        size = max(EPOCHS_ALL_SAVED, self._runs[0].model.plan.size)
        if not is_last and epochs - self._saved_epochs <= epochs // size:
            return
        scores = [
            self._score(run) if len(run.history.loss) == epochs else None for run in self._runs
        ]
        try:
            self._write(self._contents(scores, stopped_by_callback))
        except FileInUseError as error:
            # On Windows any reader blocks a save. That must not end a run, whose next may succeed.
            if is_last:
                raise
            warnings.warn(f"this epoch's checkpoint was not saved: {error}", stacklevel=2)
        self._saved_epochs = epochs

    def close(self) -> None:
        """If the first epoch was taken but not saved, the same call must know where it began."""
        for identity in self._identities:
            identity.note_end()
        if self._unsaved_start and any(run.has_trained for run in self._runs):
            self._write(self._unsaved_start)

    def _score(self, run: Run) -> float | None:
        """A user's metric is known again by what it gives for the weights that are saved."""
        if not run.has_users_metric:
            return None
        return run.users_score() if self._was_edited else run.history.metric[-1]

    def _read(self) -> Members | None:
        if not self._path.exists():
            self._path.resolve().parent.stat()  # A missing folder should not cost an epoch to find.
            return None
        stored = files.read(self._path, custom_formulas(self._runs[0].model.architecture))
        if isinstance(stored, Members) != self._has_members:
            kind = "a single network" if self._has_members else "an ensemble"
            raise self._refusal(f"it is of {kind}")
        stored = stored if isinstance(stored, Members) else Members([stored], [False])
        if len(stored.snapshots) != len(self._runs):
            raise self._refusal(f"it has {len(stored.snapshots)} members, not {len(self._runs)}")
        return stored

    def _write(self, contents: Snapshot | Members) -> None:
        if self._ranks.rank == 0:
            files.write(self._path, contents, tidy=not self._saved_epochs)
        self._unsaved_start = None

    def _contents(self, scores: Sequence[float | None], was_stopped: bool) -> Snapshot | Members:
        snapshots = []
        each = zip(self._runs, self._identities, self._curves, scores, strict=True)
        for run, identity, curves, score in each:
            for kept, whole in zip(curves, run.history._curves().values(), strict=True):
                kept.extend(whole[len(kept) :])
            record = identity.record() | {
                "best_epoch": run.history.best_epoch,
                "evaluations": run.trainer.evaluations,
                "reason": run.history.reason if run.history.reason in FINAL_REASONS else None,
                "score": score,
                "stopped_by_callback": was_stopped,
                "callback_edits": self._was_edited,
            }
            loss, validation_loss, metric = map(np.array, curves)
            stored = RunRecord(loss, validation_loss, metric, run.best, record)
            snapshots.append(run.model.snapshot()._replace(run=stored))
        diverged = [run.history.diverged for run in self._runs]
        return Members(snapshots, diverged) if self._has_members else snapshots[0]

    def _state(self, run: Run, identity: Identity, snapshot: Snapshot, diverged: bool) -> RunState:
        """Where a stored run stands, under the `patience` of the call that resumes it."""
        if (stored := snapshot.run) is None:
            raise ValueError(
                f"{self._path} is a saved network, not a checkpoint: choose another path"
            )
        difference, doubt = identity.compare(snapshot)
        if difference:
            raise self._refusal(difference)
        if (epochs := len(stored.loss)) > run.epochs:
            raise self._refusal(f"it has {epochs} epochs, and this one is to have {run.epochs}")
        history = History(stored.loss.tolist(), stored.validation_loss.tolist())
        history.metric = stored.metric.tolist()
        if run.patience and epochs:
            for epoch in range(epochs):
                if history.stopped_early:
                    raise self._refusal(f"with patience={run.patience} it would have ended sooner")
                history._judge(epoch, run.patience)
            if stored.best is None:
                raise self._refusal("it had no patience, so it did not keep its best weights")
            history.best_epoch = stored.record["best_epoch"]
        if doubt:
            self._doubt(doubt)
        history.diverged = diverged
        history.reason = "diverged" if diverged else stored.record["reason"] or history.reason
        snapshot = identity.as_own(snapshot)
        best = stored.best if run.patience else None
        return RunState(snapshot, history, best, stored.record["evaluations"])

    def _check_metrics(self, states: Sequence[RunState], scores: Sequence[float | None]) -> None:
        """A user's metric may read the networks, so they have the stored weights for a moment."""
        if all(score is None for score in scores) or not self._runs[0].has_users_metric:
            return
        before = [run.model.snapshot() for run in self._runs]
        try:
            for run, state in zip(self._runs, states, strict=True):
                run.model.restore(state.snapshot)
            found = self._ranks.share([run.users_score() for run in self._runs])
        finally:
            for run, snapshot in zip(self._runs, before, strict=True):
                run.model.restore(snapshot)
        for now, then in zip(found, scores, strict=True):
            if then is not None and not np.isclose(now, then, 1e-5, 0, equal_nan=True):
                self._doubt(f"its metric gave {then:.6g} for its last weights, and this {now:.6g}")

    def _doubt(self, reason: str) -> None:
        if not self._trusts:
            raise self._refusal(f"{reason}. If it is the same run all the same, pass resume=True")

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"{self._path} is the checkpoint of another run: {reason}. Choose another path, delete "
            "the file, or open it with fastbp.load to train on from it"
        )
