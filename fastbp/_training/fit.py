"""One call of `fit`: its data, its checkpoint, and the optimizer that takes its epochs."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.backend import NO_CONTEXT
from fastbp_kernels.engine import Engine, Rows, Validation
from fastbp_kernels.formulas.rows import RowwiseLoss

from .._data import inputs as _inputs
from .._data.columns import ElementError, naming_errors_in
from .._data.datasets import Chunks, Dataset, OnDisk
from .._data.fingerprints import WatchedChunks, fingerprint, whole_digests
from .._data.observations import Observations, observe, refuse_bad_rows
from .._model.description import describe_formula
from .._model.history import History
from .._model.model import Model
from .._ranks import Ranks
from .checkpoints import Checkpoint, Resumed
from .epochs import Epochs, refuse_all_frozen, refuse_standstill
from .lbfgs import LBFGS, Iterations, quiet_blas
from .monitor import Monitor
from .optimizers import Optimizer
from .settings import FitSettings

PIECE_ELEMENTS = 1 << 20
"""How much of X is copied at a time, for a loss over picked rows."""


class Fit:
    """Making one checks the arguments, and changes nothing. With no y, X may be chunks."""

    def __init__(
        self,
        model: Model,
        ranks: Ranks,
        settings: FitSettings,
        X: Any,
        y: Any,
        sample_weight: Any,
        mask: Any = None,
    ) -> None:
        self.model, self.ranks, self._X = model, ranks, X
        with ranks.together():
            self.settings = settings = settings.checked(len(model.architecture.hidden))
            self._engine = model.engine_for(settings.loss)
            if has_chunks := y is None and not self._is_whole(X):
                settings.check_chunks(
                    X,
                    has_sample_weight=sample_weight is not None,
                    has_mask=mask is not None,
                    has_ranks=ranks.size > 1,
                )
        ranks.insist_on("settings", settings.common_to_ranks())
        self._columns = ranks.share(model.progress.columns.learned(X, y))
        self.seen = None if has_chunks else self._observe_training(X, y, sample_weight, mask)
        self._validation = self._observe_validation()
        self._chunks, self._trainer_plan = X, model.plan
        self._trainer: Epochs | Iterations | None = None
        self._goes_singly = False
        self.monitor = Monitor(
            model=model,
            epochs=settings.epochs,
            ranks=ranks,
            validate=self._validate if self._validation else None,
            patience=settings.patience,
            callback=settings.callback,
            progress_bar=settings.progress_bar,
            checkpoint=self._checkpoint(),
        )

    def run(self) -> History:
        self.resume()
        with self.started():
            return self.monitor.run(self.take, self.take_several)

    @contextmanager
    def started(self) -> Iterator[None]:
        """Epochs are taken within this, after any resuming."""
        optimizer, monitor, model = self.settings.optimizer, self.monitor, self.model
        refuse_all_frozen(model)
        # A checkpoint's run has had its restart, and the check of its schedule.
        is_new = not monitor.history.loss
        try:
            with model.restarting(self.settings.restart and is_new):
                if isinstance(trainer := self.trainer(), Epochs):
                    with self.ranks.together():
                        refuse_standstill(
                            model,
                            trainer.optimizer,
                            epochs=monitor.remaining if is_new else 0,
                            steps_in_epoch=trainer.steps_in_epoch,
                        )
                with quiet_blas(model.backend) if isinstance(optimizer, LBFGS) else NO_CONTEXT:
                    yield
        except ElementError as error:
            self._columns.add_name(error)
            raise

    def take(self) -> float | None:
        """One epoch's loss, or None if L-BFGS has converged."""
        loss = self.trainer().take()
        self._remember_columns()
        return loss

    def take_several(self) -> bool:
        """Take and record epochs with no Python between them, if that can be done."""
        epochs, monitor, held_out = self.trainer(), self.monitor, self._validation
        if self.seen is None or self._goes_singly or not isinstance(epochs, Epochs):
            return False
        if type(epochs.data) is not Dataset or epochs.is_one_large_step:
            return False
        data, batch_size = epochs.data, epochs.training.batch_size
        rows_in_epoch = self.seen.total + (held_out.total if held_out else 0)
        most = data.engine.epochs_at_once(data.rows, rows_in_epoch, batch_size)
        if (count := min(most, monitor.assured)) < 2:
            return False
        validation = None
        if held_out:
            size, engine = self._piece_rows, self._validator
            if held_out.total > size or not engine.epochs_at_once(held_out.rows, 1, held_out.total):
                return False
            validation = Validation(engine, next(held_out.pieces(size)))
        keeps_thetas = monitor.patience is not None
        if (results := epochs.take_several(count, validation, keeps_thetas=keeps_thetas)) is None:
            self._goes_singly = True  # That finds which epoch is the last whole one.
            return False
        self._remember_columns()
        for i, loss in enumerate(results.costs):
            monitor.record(
                loss,
                results.validation_sums[i] * (1 / held_out.mass) if held_out else None,
                results.thetas[i] if keeps_thetas else None,
            )
        return True

    def trainer(self) -> Epochs | Iterations:
        """It is made anew if a callback has frozen or thawed layers."""
        if self._trainer is None or self._trainer_plan is not self.model.plan:
            optimizer, self._trainer_plan = self.settings.optimizer, self.model.plan
            if isinstance(optimizer, LBFGS):
                self._trainer = self._iterations(optimizer)
            else:
                self._trainer = self._epochs(optimizer)
        return self._trainer

    def resume(self) -> None:
        """From the checkpoint if there is one, and on every rank from the first rank's state."""
        ranks, settings, checkpoint = self.ranks, self.settings, self.monitor.checkpoint
        resumed = None
        with ranks.together():
            if ranks.rank == 0 and checkpoint:
                resumed = checkpoint.read(epochs=settings.epochs, patience=settings.patience)
            if ranks.rank == 0 and ranks.size > 1:
                resumed = resumed or Resumed(self.model.snapshot(), History())
        if resumed := ranks.share(resumed):
            self.monitor.resume(resumed)

    def identity(self) -> dict[str, Any]:
        """As plain data, all that decides the run. Every rank's rows go into the fingerprints."""
        model, settings, ranks = self.model, self.settings, self.ranks
        record: dict[str, Any] = {"seed": model.progress.seed, "frozen": model.progress.frozen}
        record["loss"] = describe_formula(settings.loss, model.architecture)
        for name, seen in (("data", self.seen), ("validation", self._validation)):
            with ranks.together():
                own = seen and self._fingerprint(seen)
            record[name] = seen and ranks.gather(own)
        return record | settings.deciding_the_steps()

    @property
    def _piece_rows(self) -> int:
        return max(256, PIECE_ELEMENTS // self.model.plan.n_in)

    def _variant(self, **changes: Any) -> Engine:
        """The engine for this call's loss, and for any other changes to the model's plan."""
        if self.settings.loss is not None:
            changes["loss"] = self._engine.plan.loss
        return self._engine_with(changes)

    def _engine_with(self, changes: dict[str, Any]) -> Engine:
        return self.model.variant(**changes) if changes else self.model.engine

    def _dataset(self, engine: Engine, seen: Observations) -> Dataset:
        if _inputs.is_on_disk(seen.rows.arrays):
            return OnDisk(engine, seen)
        settings = self.settings
        shuffles = settings.shuffle and (settings.batch_size or seen.total) < seen.total
        return Dataset(engine, seen, may_copy=shuffles and settings.callback is None)

    def _epochs(self, optimizer: Optimizer) -> Epochs:
        model, settings, seen = self.model, self.settings, self.seen
        engine = self._variant(dropout=settings.dropout) if settings.dropout else self._variant()
        batch_size = settings.batch_size
        with self.ranks.together():
            if seen is None:
                data: Dataset = Chunks(engine, self._chunks, self._observe_chunk)
            else:
                data = self._dataset(engine, seen)
                batch_size = min(batch_size or seen.total, seen.total)
            assert batch_size is not None
            return Epochs(
                model,
                optimizer,
                data,
                batch_size=batch_size,
                l2=settings.l2,
                shuffle=settings.shuffle,
                ranks=self.ranks,
                rereadable=settings.epochs > 1 or isinstance(self._X, Sequence),
            )

    def _iterations(self, optimizer: LBFGS) -> Iterations:
        model, seen, engine = self.model, self.seen, self._variant()
        assert seen is not None

        def gradient(theta: Array) -> tuple[Array, float]:
            return self._mean_gradient(
                model.theta if theta is None else theta, seen, engine, self.settings.l2
            )

        return Iterations(model, optimizer, gradient)

    def _mean_gradient(
        self, theta: Array, seen: Observations, engine: Engine, l2: float = 0.0
    ) -> tuple[Array, float]:
        scale = 1 / seen.positive_mass
        return self.model.gradient(theta, seen, engine=engine, scale=scale, l2=l2, ranks=self.ranks)

    def _remember_columns(self) -> None:
        if self.model.progress.columns != self._columns:
            self.model.progress = self.model.progress._replace(columns=self._columns)

    def _is_whole(self, X: Any) -> bool:
        """Whether an X that has no y is all the rows, for a loss that may need none."""
        has_tuples = isinstance(X, Sequence) and any(
            isinstance(item, tuple) and np.ndim(item[0]) for item in X[:1]
        )
        is_array = hasattr(X, "shape") or (isinstance(X, Sequence) and not has_tuples)
        return isinstance(self._engine.plan.loss, RowwiseLoss) and is_array

    def _observe(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        mask: Any = None,
        *,
        weighs_classes: bool = True,
    ) -> Observations:
        plan, backend = self._engine.plan, self.model.backend
        class_weight = self.settings.class_weight if weighs_classes else None
        with self.ranks.together():
            mask = self._columns.matched_mask(mask, y)
            X, y = self._columns.matched(X, y)
        with naming_errors_in(X, y):
            return observe(plan, backend, X, y, sample_weight, class_weight, self.ranks, mask)

    def _observe_training(self, *given: Any) -> Observations:
        return self._observe(*given)

    def _observe_chunk(self, X: Any, y: Any = None, *others: Any) -> Observations:
        self._columns = self._columns.learned(X, y)
        return self._observe(X, y, *others)

    def _observe_validation(self) -> Observations | None:
        if (given := self.settings.validation) is None:
            return None
        try:
            seen = self._observe_chunk(*given) if self.seen is None else self._observe(*given)
            seen.positive_mass  # noqa: B018 (It raises if the rows weigh nothing.)
            with self.ranks.together(), self._columns.naming_errors():
                refuse_bad_rows(self.model.plan, seen.rows)
        except (TypeError, ValueError) as error:
            raise type(error)(f"in validation, {error}") from None
        return seen

    @functools.cached_property
    def _validator(self) -> Engine:
        """With every layer frozen, a gradient is only the forward pass and the loss."""
        return self._variant(frozen=len(self.model.plan.entries))

    def _validate(self) -> float:
        assert self._validation is not None
        return self._mean_gradient(self.model.theta, self._validation, self._validator)[1]

    def _fingerprint(self, seen: Observations) -> str:
        backend = self.model.backend
        digest = fingerprint(seen.rows, backend, self.model.plan.dtype)
        if seen.indices is not None:
            digest += fingerprint(Rows(seen.indices[:, None]), backend, seen.indices.dtype)
        return digest

    def _whole_digests(self, seen: Observations) -> dict[str, str]:
        return whole_digests(seen.rows, self.model.backend, self.model.plan.dtype)

    def _every_ranks_digests(self, seen: Observations | None) -> dict[str, str]:
        with self.ranks.together():
            own = self._whole_digests(seen) if seen else {}
        gathered = enumerate(self.ranks.gather(own))
        return {f"{name}.{rank}": each[name] for rank, each in gathered for name in each}

    def _checkpoint(self) -> Checkpoint | None:
        """Only the first rank's is used."""
        settings = self.settings
        if not self.ranks.share(settings.checkpoint is not None):
            return None
        identity, roles = self.identity(), {"data": self.seen, "validation": self._validation}
        digests = {role: self._every_ranks_digests(seen) for role, seen in roles.items()}
        if settings.checkpoint is None:
            return None
        watched = None
        if self.seen is None:
            self._chunks = watched = WatchedChunks(
                self._X, lambda *chunk: self._fingerprint(self._observe_chunk(*chunk))
            )
        return Checkpoint(
            settings.checkpoint,
            self.model,
            settings=identity,
            digests=digests,
            chunks=watched,
            has_callback=settings.callback is not None,
        )
