"""Saving runs after their epochs, and resuming them only if the file is of the same runs."""

import array
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from .._model import files
from .._model.description import describe
from .._model.history import History
from .._model.saving import FileInUseError
from .._model.snapshots import Members, RunRecord, Snapshot
from .identity import Identity
from .runs import Run, Standing
from .settings import FitSettings

EPOCHS_ALL_SAVED = 1 << 14
"""A longer history would outweigh the network, so saves then come further and further apart."""


class Checkpoint:
    """One file, for a network or for all of an ensemble's members."""

    def __init__(
        self,
        path: files.PathLike,
        runs: Sequence[Run],
        identities: Sequence[Identity],
        settings: FitSettings,
        is_ensemble: bool,
    ) -> None:
        self._path, self._runs, self._identities = Path(path), runs, identities
        self._has_callback, self._is_ensemble = settings.callback is not None, is_ensemble
        self._is_vouched_for, self._callback_edits, self._saved_epochs = settings.resume, False, 0
        # These grow with the histories, so that no save has to convert all of them.
        self._curves = [[array.array("d") for _ in run.history._curves()] for run in runs]

    def read(self) -> tuple[list[Standing], bool] | None:
        """Where each run stands, and whether a callback stopped them. None if there is no file."""
        if not self._path.exists():
            self._path.resolve().parent.stat()  # A missing folder should not cost an epoch to find.
            return None
        stored = files.read(self._path, like=self._runs[0].model.architecture)
        if isinstance(stored, Members) != self._is_ensemble:
            raise self._refusal(
                f"it is of {'a single network' if self._is_ensemble else 'an ensemble'}"
            )
        snapshots, diverged = stored if isinstance(stored, Members) else ([stored], [False])
        if len(snapshots) != len(self._runs):
            raise self._refusal(f"it has {len(snapshots)} members, not {len(self._runs)}")
        each = zip(self._runs, self._identities, snapshots, diverged, strict=True)
        standings = [self._standing(*run) for run in each]
        record = snapshots[0].run.record if snapshots[0].run else {}
        self._callback_edits = self._has_callback and record.get("callback_edits", False)
        return standings, record.get("stopped_by_callback", False)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Save an epoch. The block runs the callback, whose edits to a network are part of it.

        The callback finds the file written, unless it is known to edit: a crash between the save
        and the edit would lose the edit.
        """
        is_due = self._is_due()
        if self._callback_edits:
            yield
            if is_due:
                self.save()
            return
        if is_due:
            self.save()
        watched = [run.model for run in self._runs] if self._has_callback else []
        before = [(model, model.theta.copy(), model.progress) for model in watched]
        try:
            yield
        finally:
            if any(m.progress is not was or (m.theta != theta).any() for m, theta, was in before):
                self._callback_edits = True
                self.save()

    def save(self, *, stopped_by_callback: bool = False) -> None:
        snapshots = []
        for run, identity, curves in zip(self._runs, self._identities, self._curves, strict=True):
            history = run.history
            for kept, whole in zip(curves, history._curves().values(), strict=True):
                kept.extend(whole[len(kept) :])
            record = identity.record() | {
                "best_epoch": history.best_epoch,
                "stopped_by_callback": stopped_by_callback,
                "callback_edits": self._callback_edits,
            }
            loss, validation_loss, metric = map(np.array, curves)
            stored = RunRecord(loss, validation_loss, metric, run.best, record)
            snapshots.append(run.model.snapshot()._replace(run=stored))
        members = Members(snapshots, [run.history.diverged for run in self._runs])
        is_first = not self._saved_epochs
        try:
            files.write(self._path, members if self._is_ensemble else snapshots[0], tidy=is_first)
        except FileInUseError as error:
            # On Windows any reader blocks a save. That must not end a run, whose next may succeed.
            if not any(run.is_running for run in self._runs):
                raise
            warnings.warn(f"this epoch's checkpoint was not saved: {error}", stacklevel=2)
        else:
            self._saved_epochs = self._epochs()

    def close(self) -> None:
        for identity in self._identities:
            identity.note_end()

    def _epochs(self) -> int:
        return max(len(run.history.loss) for run in self._runs)

    def _is_due(self) -> bool:
        epochs, size = self._epochs(), self._runs[0].model.plan.size
        is_last = not any(run.is_running for run in self._runs)
        return is_last or epochs - self._saved_epochs > epochs // max(EPOCHS_ALL_SAVED, size)

    def _standing(
        self, run: Run, identity: Identity, snapshot: Snapshot, diverged: bool
    ) -> Standing:
        """Where a stored run stands, under the `patience` of the call that resumes it."""
        if (stored := snapshot.run) is None:
            raise ValueError(
                f"{self._path} is a saved network, not a checkpoint: choose another path"
            )
        if describe(snapshot.architecture) != describe(run.model.architecture):
            raise self._refusal("its architecture differs")
        if difference := identity.difference_from(snapshot, self._is_vouched_for):
            raise self._refusal(difference)
        if (epochs := len(stored.loss)) > run.epochs:
            raise self._refusal(f"it has {epochs} epochs, and this one is to have {run.epochs}")
        history = History(stored.loss.tolist(), stored.validation_loss.tolist())
        history.metric = stored.metric.tolist()
        if run.patience:
            for epoch in range(epochs):
                if history.stopped_early:
                    raise self._refusal(f"with patience={run.patience} it would have ended sooner")
                history._judge(epoch, run.patience)
            if history.best_epoch != stored.record["best_epoch"]:
                raise self._refusal("it had no patience, so it did not keep its best weights")
        if diverged:
            history.diverged, history.reason = True, "diverged"
        # A version 1 file knows no seed, and this network's is the one to hold later calls to.
        progress = snapshot.progress._replace(seed=run.model.progress.seed)
        snapshot = snapshot._replace(progress=progress, run=None)
        return Standing(snapshot, history, stored.best if run.patience else None)

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"{self._path} is the checkpoint of another run: {reason}. Choose another path, delete "
            "the file, or open it with fastbp.load to train on from it"
        )
