"""What decides a run, as plain data, by which a checkpoint knows it again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fastbp_kernels.engine import Rows

from .._data.chunks import Chunks
from .._data.datasets import Dataset
from .._data.fingerprints import WatchedChunks, fingerprint, whole_digests
from .._model.description import describe_formula
from .._model.model import Model
from .._model.progress import Progress
from .._model.snapshots import RunRecord
from .._ranks import Ranks
from ..schedules import Schedule
from .clocks import Timer
from .settings import FitSettings


class Identity(NamedTuple):
    settings: dict[str, Any]
    """With a fingerprint of each rank's rows."""
    digests: dict[str, dict[str, str]]
    """Of whole arrays, by their role, and then by their name and their rank."""
    chunks: WatchedChunks | None
    schedule: Schedule | None

    def difference_from(self, stored: RunRecord, progress: Progress) -> str | None:
        """In words, if the stored run is another."""
        record = stored.record
        if "settings" not in record:  # Version 1 tells only this much.
            validates = bool(len(stored.validation_loss))
            return (
                None if validates == bool(self.settings["validation"]) else "its validation differs"
            )
        for name, value in self.settings.items():
            found = record["settings"].get(name)
            if name == "learning_rate" and self.schedule and isinstance(found, str):
                clock = Timer(self.schedule, progress.clocks).found
                if len(stored.loss) and not (clock and clock is progress.clocks[-1]):
                    return "its schedule differs"
            elif found != value:
                is_opaque = name in ("data", "validation", "loss")  # Digests and traced formulas.
                return f"its {name} differs" if is_opaque else f"its {name} is {found}, not {value}"
        for role, digests in record.get("digests", {}).items():
            own = self.digests.get(role, {})
            if any(own.get(name, digest) != digest for name, digest in digests.items()):
                return f"its {role} differs"
        if self.chunks and not self.chunks.carries_on(record["chunks"]):
            return "its data differs"
        return None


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
        record: dict[str, Any] = {"seed": model.progress.seed, "frozen": model.progress.frozen}
        record["loss"] = describe_formula(settings.loss, model.architecture)
        digests: dict[str, dict[str, str]] = {}
        for role, data in zip(("data", "validation"), datasets, strict=True):
            record[role], digests[role] = None, {}
            if data and not isinstance(data, Chunks):
                record[role] = self._ranks.gather(self._fingerprint(data))
                for rank, own in enumerate(self._ranks.gather(self._whole_digests(data))):
                    digests[role] |= {f"{name}.{rank}": digest for name, digest in own.items()}
        chunks = None
        if isinstance(data := datasets[0], Chunks):
            chunks = data.watched(self._dtype)
        rate = getattr(settings.optimizer, "learning_rate", None)
        schedule = rate if callable(rate) else None
        return Identity(record | settings.deciding_the_steps(), digests, chunks, schedule)

    def _fingerprint(self, data: Dataset) -> str:
        digest = fingerprint(data.given, self._dtype)
        if (indices := data.observations.indices) is not None:
            digest += fingerprint(Rows(indices[:, None]), indices.dtype)
        return digest

    def _whole_digests(self, data: Dataset) -> dict[str, str]:
        if (key := tuple(map(id, data.given))) not in self._digests:
            self._digests[key] = whole_digests(data.given, self._dtype)
        return self._digests[key]
