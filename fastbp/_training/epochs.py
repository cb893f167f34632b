"""Epochs of SGD or Adam over a data set."""

import functools
import math
import operator
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Self

import numpy as np

from fastbp_kernels.aliases import AnyArray, Array
from fastbp_kernels.engine import KEY, Engine, EpochResults, Training, Validation, row_count, spans
from fastbp_kernels.formulas.dropout import KEYS

from .._architecture.magnitude import gradient_magnitude
from .._calls.diagnosis import divergence
from .._data.datasets import Dataset, Part
from .._state.engines import EngineChoice
from .._state.model import Model
from .objectives import MeanCost
from .optimizers import Optimizer
from .rates import note_changed_rates, refuse_only_zeros
from .settings import FitSettings
from .trainers import Outcome, Trainer
from .updates import Update, stages_for

KEPT_PARAMETERS = 1 << 22
"""With `patience` or a metric, the most that epochs which run together leave copies of."""


class Epochs(Trainer):
    """At a time it takes as many epochs as the engine can run with no Python between them."""

    def __init__(
        self,
        model: Model,
        settings: FitSettings,
        choice: EngineChoice,
        data: Dataset,
        validation: MeanCost | None,
    ) -> None:
        assert isinstance(settings.optimizer, Optimizer)
        self.model, self.settings, self.optimizer = model, settings, settings.optimizer
        self.choice, self.data, self.validation = choice, data, validation
        self.batch_size = settings.batch_size_for(data.count)
        # The number of chunks is unknown, so with them a schedule moves only between epochs.
        self.steps_in_epoch = data.count and -(-data.count // self.batch_size)
        self.shuffles = settings.shuffles(data.count)
        magnitude = gradient_magnitude(choice.engine(model.plan).plan)
        self.update = Update(
            self.optimizer, choice.backend, magnitude, settings.l2, settings.average
        )
        self._has_stepped = self._has_diverged = False

    @classmethod
    def take(cls, group: Sequence[Self], most: int, abandoned: threading.Event) -> list[Outcome]:
        epochs = min(trainer._epochs_at_once(most) for trainer in group)
        passes = [_Pass(trainer, epochs) for trainer in group]
        for parts in zip(*(each.parts() for each in passes), strict=True):
            if abandoned.is_set():
                return [Outcome()] * len(group)
            trainings = [each.training(part) for each, part in zip(passes, parts, strict=True)]
            first, rows = group[0], parts[0].rows
            engine = first.choice.engine(first.model.plan, rows)
            results = first.data.ranks.train(engine, trainings, rows, parts[0].sizes)
            for each, result in zip(passes, results, strict=True):
                each.add(result)
            if not any(each.is_finite for each in passes):
                break
        return [trainer._conclude(each) for trainer, each in zip(group, passes, strict=True)]

    def check(self, epochs: int) -> None:
        refuse_only_zeros(self.model, self.optimizer.learning_rate, epochs, self.steps_in_epoch)

    def after_callback(self) -> None:
        note_changed_rates(self.model, self.optimizer.learning_rate)

    def grouping(self) -> tuple[Hashable, int]:
        if not self.data.is_resident:
            return super().grouping()
        rows, engine = self.data.rows, self._resident_engine()
        stages, _ = stages_for(self.model, self.optimizer, self.update.magnitude, self.settings.l2)
        key = engine.plan, stages, self.data.count, self.data.indices is None, *map(id, rows)
        return key, engine.networks_at_once(rows, self.batch_size, stages)

    def _resident_engine(self) -> Engine:
        return self.choice.engine(self.model.plan, self.data.rows)

    def _epochs_at_once(self, most: int) -> int:
        """After divergence it is one, which finds the last epoch that is finite."""
        data, validation = self.data, self.validation
        if most == 1 or self._has_diverged or not data.is_resident:
            return 1
        if validation and not validation.is_one_piece:
            return 1
        rows = (data.count or 0) + (validation.count if validation else 0)
        steps = self._resident_engine().steps_at_once(self.batch_size)
        most = min(most, steps // -(-rows // self.batch_size))
        if self.settings.looks_at_each_epoch:
            most = min(most, KEPT_PARAMETERS // self.model.plan.size)
        return max(1, most)

    def _conclude(self, done: "_Pass") -> Outcome:
        """Commit the epochs if they are finite."""
        if done.is_finite:
            self.update.commit(self.model, done.epochs, done.stream)
            self._has_stepped = True
            costs, validation_sums, thetas = done.results
            scale = self.validation.scale if self.validation else 0
            losses = [cost / done.rows_in_epoch for cost in costs]
            return Outcome(losses, [total * scale for total in validation_sums], thetas)
        if done.epochs > 1:
            self._has_diverged = True
            return Outcome()
        suspects = self.data.checked_rows(done.last_part)
        # Another rank may have found bad input, which is the better explanation.
        self.data.ranks.wait()
        engine = self.choice.changed(dropout=()).engine(self.model.plan, suspects)
        advice = divergence(self.model, engine, None if self._has_stepped else suspects)
        return Outcome(reason="diverged", advice=advice)


class _Pass:
    """Epochs of one network that are under way. If there are several, the data has one part."""

    last_part: Part

    def __init__(self, trainer: Epochs, epochs: int) -> None:
        model, settings = trainer.model, trainer.settings
        self._trainer, self.epochs = trainer, epochs
        self._start = trainer.update.begin(model)
        self.results = EpochResults([0.0] * epochs, [], [])
        self.rows_in_epoch = self._steps = 0
        self.is_finite = True

        # Each epoch draws the seed of its shuffle, and then the first key of its dropout.
        self._seeds: list[int] = []
        self._keys: list[int] = []
        self.stream = None
        if trainer.shuffles or settings.dropout:
            random = trainer.update.copy.random
            random.bit_generator.state = model.progress.stream
            for _ in range(epochs):
                if trainer.shuffles:
                    self._seeds.append(int(random.integers(2**62)) + trainer.data.ranks.rank)
                if settings.dropout:
                    self._keys.append(int(random.integers(KEYS)))
            self.stream = random.bit_generator.state

    def parts(self) -> Iterator[Part]:
        """The data set's parts, cut where they have more steps than the engine takes at once."""
        trainer, batch_size = self._trainer, self._trainer.batch_size
        for part in trainer.data.parts(self._seeds, batch_size):
            rows, indices = part.rows, part.indices
            engine = trainer.choice.engine(trainer.model.plan, rows)
            most = batch_size * engine.steps_at_once(batch_size)
            if part.sizes is not None or row_count(rows, indices) <= most:
                yield part
                continue
            order = engine.shuffled(rows, indices, part.seeds[0]) if part.seeds else indices
            for span in spans(row_count(rows, indices), most):
                if order is None:
                    yield part._replace(rows=rows.select(span))
                else:
                    yield part._replace(indices=order[span], seeds=())

    def training(self, part: Part) -> Training:
        """What the engine is to do with the next part."""
        trainer, update, counts = self._trainer, self._trainer.update, self._batch_counts(part)
        table = update.table(counts, self.epochs, trainer.steps_in_epoch, part.mean_weight)
        if self._keys:
            table[:, :, KEY] = np.add.outer(self._keys, self._steps + np.arange(len(counts))) % KEYS
        start = update.copy.vectors if self._steps else self._start
        self.last_part = part
        self._steps += len(counts)
        self.rows_in_epoch += int(counts.sum())
        # After a single epoch, the loop can look at the network for itself.
        validation: Validation | None = None
        if self.epochs > 1 and trainer.validation:
            validation = trainer.validation.for_engine()
        return Training(
            start=start,
            working=update.copy.vectors,
            stages=update.stages,
            batch_size=trainer.batch_size,
            table=table,
            indices=part.indices,
            seeds=part.seeds,
            validation=validation,
            keeps_thetas=self.epochs > 1 and trainer.settings.looks_at_each_epoch,
            averages=bool(trainer.settings.average),
            cache=update.copy.cache,
        )

    def add(self, results: EpochResults) -> None:
        costs = [*map(operator.add, self.results.costs, results.costs)]
        self.results = EpochResults(costs, results.validation_sums, results.thetas)
        self.is_finite = math.isfinite(sum(costs) + sum(results.validation_sums))

    def _batch_counts(self, part: Part) -> AnyArray:
        """How many rows each of the part's batches has, on all ranks together."""
        if part.sizes is not None:
            return part.sizes.sum(axis=1, dtype=np.float64)
        return _batch_counts(row_count(part.rows, part.indices), self._trainer.batch_size)


@functools.lru_cache(maxsize=64)
def _batch_counts(rows: int, batch_size: int) -> Array:
    """The same array each time, by which an `Update` knows that an epoch is like the last."""
    return np.minimum(batch_size, np.arange(rows, 0, -batch_size, dtype=np.float64))
