"""Saving a run after its epochs, and resuming it only if the file is of the same run."""

import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastbp_kernels.aliases import Array

from .._data.fingerprints import WatchedChunks
from .._model import files
from .._model.history import History
from .._model.model import Model
from .._model.snapshots import Members, Run, Snapshot

EPOCHS_ALL_SAVED = 1 << 14
"""A longer history would outweigh the network, so saves then come further and further apart."""


class Resumed(NamedTuple):
    """Where a stored run stands, under the `patience` of the call that resumes it."""

    snapshot: Snapshot
    history: History
    best: Array = None
    was_stopped_by_callback: bool = False


class Checkpoint:
    """`settings` is plain data with all that decides the run, the data's fingerprints included.

    `digests` are of whole arrays, by their role and then their name. Another call may have the
    same values on disk, so only those that both calls have are compared.
    """

    def __init__(
        self,
        path: files.PathLike,
        model: Model,
        *,
        settings: Mapping[str, Any],
        digests: Mapping[str, Mapping[str, str]],
        chunks: WatchedChunks | None,
        has_callback: bool,
    ) -> None:
        self.path, self.model, self.settings, self.chunks = Path(path), model, settings, chunks
        self._has_callback, self._callback_edits = has_callback, False
        self._digests, self._saved_epochs = digests, 0
        # These grow with the history, so that no save converts all of it.
        self._losses = array.array("d"), array.array("d")

    def read(self, *, epochs: int, patience: int | None) -> Resumed | None:
        if (stored := self.contents()) is None:
            return None
        if isinstance(stored, Members):
            raise self.refusal("it is of an ensemble")
        return self.resumed(stored, epochs=epochs, patience=patience)

    def contents(self) -> Snapshot | Members | None:
        if not self.path.exists():
            self.path.resolve().parent.stat()  # A missing folder should not cost an epoch to find.
            return None
        return files.read(self.path, like=self.model.architecture)

    def resumed(self, snapshot: Snapshot, *, epochs: int, patience: int | None) -> Resumed:
        if (run := snapshot.run) is None:
            raise ValueError(
                f"{self.path} is a saved network, not a checkpoint: choose another path"
            )
        self._refuse_another_run(run)
        if len(run.loss) > epochs:
            raise self.refusal(f"it has {len(run.loss)} epochs, and this one is to have {epochs}")
        history = History(run.loss.tolist(), run.validation_loss.tolist())
        for epoch in range(len(history.loss) if patience else 0):
            if history.stopped_early:
                raise self.refusal(f"with patience={patience} it would have ended sooner")
            history._judge(epoch, patience or 0)
        if patience and history.best_epoch != run.record["best_epoch"]:
            raise self.refusal("it had no patience, so it did not keep its best weights")
        self._callback_edits = self._has_callback and run.record.get("callback_edits", False)
        # A version 1 file knows no seed, and this network's is the one to hold later calls to.
        progress = snapshot.progress._replace(seed=self.model.progress.seed)
        return Resumed(
            snapshot=snapshot._replace(progress=progress, run=None),
            history=history,
            best=run.best if patience else None,
            was_stopped_by_callback=run.record.get("stopped_by_callback", False),
        )

    @contextmanager
    def saving(self, history: History, best: Array, *, is_last: bool) -> Iterator[None]:
        """Save an epoch. The block runs the callback, whose edits to the network are part of it.

        The callback finds the file written, unless it is known to edit: a crash between the save
        and the edit would lose the edit.
        """
        model, is_due = self.model, is_last or self.is_due(history)
        if self._callback_edits:
            yield
            if is_due:
                self.save(history, best)
            return
        if is_due:
            self.save(history, best)
        theta, progress = model.theta.copy() if self._has_callback else None, model.progress
        try:
            yield
        finally:
            if theta is not None and (
                model.progress is not progress or (model.theta != theta).any()
            ):
                self._callback_edits = True
                self.save(history, best)

    def is_due(self, history: History) -> bool:
        epochs = len(history.loss)
        return epochs - self._saved_epochs > epochs // max(EPOCHS_ALL_SAVED, self.model.plan.size)

    def save(self, history: History, best: Array, *, stopped_by_callback: bool = False) -> None:
        is_first = not self._saved_epochs
        files.write(self.path, self.to_store(history, best, stopped_by_callback), tidy=is_first)

    def to_store(self, history: History, best: Array, stopped_by_callback: bool) -> Snapshot:
        """What the file is to hold. These epochs then count as saved."""
        for kept, losses in zip(self._losses, (history.loss, history.validation_loss), strict=True):
            kept.extend(losses[len(kept) :])
        run = Run(
            loss=np.array(self._losses[0]),
            validation_loss=np.array(self._losses[1]),
            best=None if best is None else self.model.backend.to_host(best),
            record={
                "settings": self.settings,
                "digests": self._digests,
                "chunks": self.chunks and self.chunks.fingerprint,
                "best_epoch": history.best_epoch,
                "stopped_by_callback": stopped_by_callback,
                "callback_edits": self._callback_edits,
            },
        )
        self._saved_epochs = len(history.loss)
        return self.model.snapshot()._replace(run=run)

    def _refuse_another_run(self, run: Run) -> None:
        if "settings" not in run.record:  # Version 1 tells only this much.
            if bool(len(run.validation_loss)) != bool(self.settings["validation"]):
                raise self.refusal("its validation differs")
            return
        for name, value in self.settings.items():
            if (stored := run.record["settings"].get(name)) != value:
                is_opaque = name in ("data", "validation", "loss")  # Digests and traced formulas.
                raise self.refusal(
                    f"its {name} differs" if is_opaque else f"its {name} is {stored}, not {value}"
                )
        for role, stored_digests in run.record.get("digests", {}).items():
            own = self._digests.get(role, {})
            if any(own.get(name, digest) != digest for name, digest in stored_digests.items()):
                raise self.refusal(f"its {role} differs")
        if self.chunks and not self.chunks.carries_on(run.record["chunks"]):
            raise self.refusal("its data differs")

    def refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"{self.path} is the checkpoint of another run: {reason}. Choose another path, delete "
            "the file, or open it with fastbp.load to train on from it"
        )
