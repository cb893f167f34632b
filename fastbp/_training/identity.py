"""What decides a run, as plain data, by which a checkpoint knows it again."""

import hashlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastbp_kernels.engine import Rows

from .._data.chunks import Chunks
from .._data.datasets import Dataset
from .._data.fingerprints import fingerprint, whole_digests
from .._model.architecture import initial_parameters
from .._model.description import describe_formula
from .._model.model import Model
from .._model.snapshots import Snapshot
from .._ranks import Ranks
from ..schedules import Schedule
from .clocks import Timer
from .settings import FitSettings


@dataclass
class Identity:
    model: Model
    settings: dict[str, Any]
    """With a fingerprint of each rank's rows."""
    digests: dict[str, dict[str, str]]
    """Of whole arrays, by their role, and then by their name and their rank."""
    chunks: Chunks | None
    schedule: Schedule | None
    start: str | None
    """A digest of the weights from which the run began. Before version 3 it was not kept."""
    rows_vary: bool = False
    """Whether the chunks were found to change in each pass, before this call."""

    def record(self) -> dict[str, Any]:
        """As a checkpoint holds it."""
        return {
            "settings": self.settings,
            "digests": self.digests,
            "start": self.start,
            "chunks": self.chunks and self._chunks_record(self.chunks),
        }

    def difference_from(self, snapshot: Snapshot, is_vouched_for: bool) -> str | None:
        """In words, if the checkpoint is of another run. If it is not, this becomes its identity.

        What cannot be recognised counts as a difference, unless the user has vouched for it.
        """
        stored = snapshot.run
        assert stored is not None
        record, start = stored.record, self.start
        self.start = record.get("start")
        if "settings" not in record:  # Version 1 tells only this much.
            validates = bool(len(stored.validation_loss))
            is_same = validates == bool(self.settings["validation"]) and not self.settings["metric"]
            return None if is_same else "its validation differs"
        is_own = self._is_own_network(snapshot)
        if is_own and self.model.progress.frozen == snapshot.progress.frozen:
            # A callback may have changed this since the run began.
            self.settings["frozen"] = record["settings"].get("frozen")
        if difference := self._other_settings(snapshot) or self._other_arrays(record):
            return difference
        if self.start not in (None, start) and not is_own:
            if self.model.progress.drawn_with is None:
                return "it started from other weights"
            if not is_vouched_for:
                return (
                    "it started from other weights. If that is only because the network has no "
                    "seed, pass resume=True"
                )
        if self.chunks:
            return self._other_chunks(self.chunks, record["chunks"], is_vouched_for)
        return None

    def note_end(self) -> None:
        """However the call has ended, the same network may come back for more epochs."""
        if self.start:
            self.model.left_by_run = self.start, _digest([self.model.snapshot().theta])

    def _is_own_network(self, snapshot: Snapshot) -> bool:
        """Whether the network is as the stored run has left it, at some time."""
        theta, best = self.model.snapshot().theta, snapshot.run and snapshot.run.best
        is_stored = any(np.array_equal(theta, s) for s in (snapshot.theta, best) if s is not None)
        return is_stored or self.model.left_by_run == (self.start, _digest([theta]))

    def _other_settings(self, snapshot: Snapshot) -> str | None:
        assert snapshot.run is not None
        clocks = snapshot.progress.clocks
        for name, value in self.settings.items():
            found = snapshot.run.record["settings"].get(name)
            if name == "learning_rate" and self.schedule and isinstance(found, str):
                clock = Timer(self.schedule, clocks).found
                if len(snapshot.run.loss) and not (clock and clock is clocks[-1]):
                    return "its schedule differs"
            elif found != value:
                is_opaque = name in ("data", "validation", "loss")  # Digests and traced formulas.
                return f"its {name} differs" if is_opaque else f"its {name} is {found}, not {value}"
        return None

    def _other_arrays(self, record: Mapping[str, Any]) -> str | None:
        for role, own in self.digests.items():
            stored = record.get("digests", {}).get(role, {})
            # Version 2 has no digests of arrays on disk, nor of indices.
            if (stored if "start" in record else own | stored) != own:
                return f"its {role} differs"
        return None

    def _other_chunks(self, chunks: Chunks, stored: Any, is_vouched_for: bool) -> str | None:
        if isinstance(stored, str):  # Version 2 knew them by the first eight.
            first = itertools.islice(chunks.checked_chunks(), 8)
            samples = (fingerprint(rows, self.model.plan.dtype).encode() for rows in first)
            return None if _digest(samples) == stored else "its data differs"
        if stored is not None:
            # A second pass shows whether a difference means anything.
            for _ in range(1 if isinstance(chunks.source, Iterator) else 2):
                deque(chunks.checked_chunks(), maxlen=0)
                own = self._chunks_record(chunks)
                if own and all(own.get(name, digest) == digest for name, digest in stored.items()):
                    return None
            if own:
                return "its data differs"
        self.rows_vary = True
        if is_vouched_for:
            return None
        return (
            "its rows cannot be recognised, since the chunks change from one pass to the next. If "
            "they come from the same source, pass resume=True"
        )

    def _chunks_record(self, chunks: Chunks) -> dict[str, int] | None:
        """None if the rows vary. The order counts only for a list that keeps its order."""
        rows, orders = ({d.of_rows for d in chunks.digests}, {d.of_order for d in chunks.digests})
        if self.rows_vary or len(rows) != 1:
            return None
        keeps_order = isinstance(chunks.source, Sequence) and len(orders) == 1
        return {"rows": rows.pop()} | ({"order": orders.pop()} if keeps_order else {})


class Identities:
    """Of the runs of one call. Rows that several of them share are read once."""

    def __init__(
        self,
        models: Sequence[Model],
        settings: Sequence[FitSettings],
        datasets: Sequence[tuple[Dataset, Dataset | None]],
        ranks: Ranks,
    ) -> None:
        self._ranks, self._dtype = ranks, models[0].plan.dtype
        self._digests: dict[tuple[int, ...], dict[str, str]] = {}
        self.each = [self._of(*run) for run in zip(models, settings, datasets, strict=True)]

    def insist_on_one_run(self, ranks: Ranks) -> None:
        """For ranks that share out an ensemble's members, and so must all have all the rows."""
        for identity in self.each:
            settings = dict(identity.settings)
            rows = settings.pop("data"), settings.pop("validation"), identity.digests
            ranks.insist_on("rows, since an ensemble shares out its members", rows)
            # The first rank's networks replace the others', seeds and all.
            del settings["seed"], settings["frozen"]
            ranks.insist_on("settings", settings)

    def _of(
        self, model: Model, settings: FitSettings, datasets: tuple[Dataset, Dataset | None]
    ) -> Identity:
        frozen = model.progress.frozen
        record: dict[str, Any] = {"seed": model.progress.seed}
        record["frozen"] = frozen if isinstance(frozen, int) else list(frozen)
        record["loss"] = describe_formula(settings.loss, model.architecture)
        digests: dict[str, dict[str, str]] = {}
        for role, data in zip(("data", "validation"), datasets, strict=True):
            record[role], digests[role] = None, {}
            if data and not isinstance(data, Chunks):
                record[role] = self._ranks.gather(self._fingerprint(data))
                for rank, own in enumerate(self._ranks.gather(self._whole_digests(data))):
                    digests[role] |= {f"{name}.{rank}": digest for name, digest in own.items()}
        if chunks := datasets[0] if isinstance(datasets[0], Chunks) else None:
            chunks.digest_passes(model.plan.row_dtype)
        rate = getattr(settings.optimizer, "learning_rate", None)
        schedule = rate if callable(rate) else None
        record |= settings.deciding_the_steps()
        return Identity(model, record, digests, chunks, schedule, _start(model))

    def _fingerprint(self, data: Dataset) -> str:
        digest = fingerprint(data.given, data.engine.plan.dtype)
        if (indices := data.observations.indices) is not None:
            digest += fingerprint(Rows(indices[:, None]), indices.dtype)
        return digest

    def _whole_digests(self, data: Dataset) -> dict[str, str]:
        if (key := tuple(map(id, data.given))) not in self._digests:
            self._digests[key] = whole_digests(data.given, self._dtype)
        if (indices := data.observations.indices) is None:
            return self._digests[key]
        return self._digests[key] | {"indices": _digest([indices])}


def _start(model: Model) -> str:
    """A digest of the weights, less any that were drawn with no seed and are still as drawn."""
    _, theta, progress, _ = model.snapshot()
    slots = list(model.plan.slots.values())
    if progress.drawn_with is not None:
        drawn = initial_parameters(model.plan, np.random.default_rng(progress.drawn_with))
        slots = [slot for slot in slots if not np.array_equal(slot.view(theta), slot.view(drawn))]
    return _digest(part for s in slots for part in (s.name.encode(), theta[s.start : s.stop]))


def _digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:32]
