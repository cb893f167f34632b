"""What decides the result of a run, as plain data, by which a checkpoint knows it again."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._architecture.architecture import initial_parameters
from .._architecture.description import describe, describe_formula
from .._data.chunks import Chunks
from .._data.datasets import Dataset
from .._data.digests import whole_digests
from .._state.clocks import Clock, with_own_clock_last
from .._state.drawing import without_drawn_biases
from .._state.model import Model
from .._state.snapshots import Snapshot
from .._storage.documents import encoded_progress
from .settings import FitSettings

KnownDigests: TypeAlias = dict[tuple[int, ...], dict[str, str]]
"""By the ids of some arrays, so that those which several networks share are read once."""


class Identity:
    """Of one network's run. Making one, and each method, needs every rank that shares its rows."""

    def __init__(
        self,
        model: Model,
        settings: FitSettings,
        datasets: tuple[Dataset, Dataset | None],
        known: KnownDigests,
    ) -> None:
        self._model, self._datasets = model, datasets
        self._rate = getattr(settings.optimizer, "learning_rate", None)
        self._chunks = datasets[0] if isinstance(datasets[0], Chunks) else None
        if self._chunks:
            self._chunks.passes_to_digest = 2
        frozen = model.progress.frozen
        self.settings = settings.deciding_the_result() | {
            "seed": model.progress.seed,
            "frozen": frozen if isinstance(frozen, int) else list(frozen),
            "loss": describe_formula(settings.loss, model.architecture),
            "validation": datasets[1] is not None,
            "precision": model.placement.precision,
        }
        self.digests = self._digests(known)
        self._restarts = settings.restart
        self._start = _start(model.snapshot(training=not settings.restart))
        self._rows_vary = False

    def record(self) -> dict[str, Any]:
        """As a checkpoint holds it."""
        chunks = self._chunks and self._chunks.record()
        varies = self._rows_vary or bool(self._chunks and chunks is None)
        own = {"settings": self.settings, "digests": self.digests}
        return own | self._start | {"chunks": chunks, "rows_vary": varies}

    def note_edited_rows(self, known: KnownDigests) -> None:
        """After a user's function. A program that starts again would not have its edits."""
        if self._rows_vary:
            return
        if self._chunks and isinstance(self._chunks.source, Sequence):
            self._chunks.digest_a_pass()
        now = self._digests(known, only_writable=True)
        self._rows_vary = any(own | now[role] != own for role, own in self.digests.items())

    def note_end(self) -> None:
        """However the call has ended, the same network may come back for more epochs."""
        self._model.left_by_run = self._start["start"], _digest([self._model.snapshot().theta])

    def compare(self, snapshot: Snapshot) -> tuple[str | None, str | None]:
        """In words, how a stored run differs from this one, and why that may be impossible to tell.

        It then goes on as the stored run's identity.
        """
        assert snapshot.run is not None
        record, own_start = snapshot.run.record, self._start
        if record.get("drew_no_biases"):
            now = self._model.snapshot(training=not self._restarts)
            own_start = _start(without_drawn_biases(now)) | {"drew_no_biases": True}
        self._start = {name: record[name] for name in own_start}
        self._rows_vary, doubts = record["rows_vary"], []
        if describe(snapshot.architecture) != describe(self._model.architecture):
            return f"it is of another architecture, {describe(snapshot.architecture)}", None
        is_own = self._is_own_network(snapshot)
        if is_own and self._model.progress.frozen == snapshot.progress.frozen:
            # A callback may have changed this since the run began.
            self.settings["frozen"] = record["settings"].get("frozen")

        settings = dict(record["settings"])
        if callable(self._rate) and isinstance(settings.get("learning_rate"), str):
            is_as_at_start = settings.pop("learning_rate") == self.settings["learning_rate"]
            self.settings["learning_rate"] = record["settings"]["learning_rate"]
            has_run = len(snapshot.run.loss)
            if not (self._owns_last_clock(snapshot) if has_run else is_as_at_start):
                if not (is_as_at_start and snapshot.progress.clocks[-1].fine is None):
                    return "its schedule differs", None
                doubts.append(
                    "its schedule was changed while it ran, and is now as at the start (change it "
                    "again first, since no file holds what it reads)"
                )
        if difference := self._other_settings(settings) or self._other_rows(record):
            return difference, None
        for name, what in (
            ("start", "other weights"),
            ("start_state", "another state of training"),
        ):
            if record[name] not in (None, own_start[name]) and not is_own:
                if self._model.progress.drawn_with is None:
                    return f"it started from {what}", None
                doubts.append(f"it started from {what}, as a network with no seed may")
        if self._rows_vary:
            doubts.append("its rows cannot be recognised, since they change from epoch to epoch")
        return None, next(iter(doubts), None)

    def as_own(self, snapshot: Snapshot) -> Snapshot:
        """A stored run's network, to be trained on with this call's seed and schedule."""
        progress = snapshot.progress._replace(seed=self._model.progress.seed)
        if callable(self._rate) and snapshot.run and len(snapshot.run.loss):
            *others, last = progress.clocks
            own = with_own_clock_last((Clock(last.epochs, None, None),), self._rate)
            progress = progress._replace(clocks=(*others, *own))
        return snapshot._replace(progress=progress, run=None)

    def _is_own_network(self, snapshot: Snapshot) -> bool:
        """Whether the network is as the stored run has left it, at some time."""
        theta, best = self._model.snapshot().theta, snapshot.run and snapshot.run.best
        is_stored = any(np.array_equal(theta, s) for s in (snapshot.theta, best) if s is not None)
        return is_stored or self._model.left_by_run == (self._start["start"], _digest([theta]))

    def _owns_last_clock(self, snapshot: Snapshot) -> bool:
        assert callable(self._rate)
        try:
            return len(with_own_clock_last(snapshot.progress.clocks[-1:], self._rate)) == 1
        except ValueError:  # Their rates are nearly the same.
            return False

    def _other_settings(self, stored: Mapping[str, Any]) -> str | None:
        for name, value in self.settings.items():
            if (found := stored.get(name, value)) != value:
                is_opaque = name in ("validation", "loss")
                return f"its {name} differs" if is_opaque else f"its {name} is {found}, not {value}"
        return None

    def _other_rows(self, record: Mapping[str, Any]) -> str | None:
        if self._rows_vary or record["digests"] is None:
            return None
        for role, own in self.digests.items():
            if record["digests"][role] != own:
                return f"its {role} differs"
        if self._chunks is None or self._chunks.matches(record["chunks"]):
            return None
        self._rows_vary = self._chunks.record() is None
        return None if self._rows_vary else "its data differs"

    def _digests(self, known: KnownDigests, only_writable: bool = False) -> dict[str, Any]:
        """Of whole arrays, by their role, and then by their name and their rank."""
        digests: dict[str, dict[str, str]] = {"data": {}, "validation": {}}
        for role, data in zip(digests, self._datasets, strict=True):
            if data is None or data is self._chunks:
                continue
            rows, indices = data.given, data.observations.indices
            if only_writable and data.observations.is_read_only:
                rows = rows._replace(X=None)
            if (key := tuple(map(id, rows))) not in known:
                known[key] = whole_digests(rows, self._model.plan.dtype)
            own = known[key] | ({} if indices is None else {"indices": _digest([indices])})
            for rank, theirs in enumerate(data.ranks.gather(own)):
                digests[role] |= {f"{name}.{rank}": digest for name, digest in theirs.items()}
        return digests


def _start(snapshot: Snapshot) -> dict[str, Any]:
    """Digests of the weights and of the state of training, less what was drawn with no seed."""
    (architecture, theta, progress, _), plan = snapshot, snapshot.architecture.plan
    slots, (state, tensors) = list(plan.slots.values()), encoded_progress(progress)
    names = ["optimizer", "steps", "missed_steps", "averaged_steps", "clocks"]
    if progress.drawn_with is None:
        names.append("random")
    else:
        drawn = initial_parameters(architecture.plan, np.random.default_rng(progress.drawn_with))
        slots = [slot for slot in slots if not np.array_equal(slot.view(theta), slot.view(drawn))]
    text = json.dumps([state[name] for name in names]).encode()
    return {
        "start": _digest(p for s in slots for p in (s.name.encode(), theta[s.start : s.stop])),
        "start_state": _digest([text, *map(np.ascontiguousarray, tensors.values())]),
    }


def _digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:32]
