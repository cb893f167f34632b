"""Epochs and single steps of an optimizer, each of which happens wholly or not at all.

They work on a draft of the parameters and the state, which is committed only if it ends up finite.
So bad input, divergence and Ctrl-C all leave the network as the last whole epoch left it.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.engine import (
    Engine,
    EpochResults,
    Training,
    Validation,
    Vectors,
    coefficient_names,
)
from fastbp_kernels.formulas.dropout import KEYS
from fastbp_kernels.formulas.updates import GRADIENT, state_vectors

from .._data.datasets import Dataset
from .._model.blocks import Scaled
from .._model.model import Model
from .._ranks import ALONE, Ranks
from .optimizers import Batches, Optimizer
from .sweeps import sweep_alone, sweep_together
from .weighing import Weighing

RATES_TRIED = 4096
"""The most steps at which a schedule is asked whether it will give any rate above 0."""

LARGE = 1 << 17
"""Parameters, from which on an epoch of one step works on no copy of them."""


class Update:
    """What an epoch and a single step share: the draft, its beginning and its commit."""

    def __init__(self, model: Model, optimizer: Optimizer, engine: Engine, l2: float = 0.0) -> None:
        self.model, self.optimizer, self._unit = model, optimizer, model.architecture.gradient_unit
        self.stages = optimizer.stages(l2=l2, unit=self._unit)
        self.draft = model.draft(state_vectors(self.stages))
        self._engine, self._steps_before, self._clock = engine, 0, 0

    def begin(self) -> None:
        """Fill the draft."""
        start, draft = self.begin_in_passing(), self.draft
        self._engine.copy(Vectors(draft.theta, draft.state), start)

    def begin_in_passing(self) -> Vectors:
        """What to start from, for one step that fills the draft as it goes.

        A state that another kind of optimizer left is not used.
        """
        draft, progress = self.draft, self.model.progress
        resumes = progress.kind == self.optimizer.kind
        self._steps_before = progress.steps if resumes else 0
        self._clock = progress.clock(self.optimizer.schedule)
        if resumes and len(draft.state):
            return Vectors(self.model.theta, progress.state)
        if len(draft.state):
            draft.state[:] = 0
        return Vectors(self.model.theta, draft.state)

    def commit(
        self,
        steps: int,
        is_finite: bool,
        stream: Mapping[str, Any] | None = None,
        epochs: int = 1,
    ) -> None:
        """`is_finite` says so of the cost, the parameters and the state."""
        model, draft, before = self.model, self.draft, self.model.progress
        xp, has_state = model.backend.xp, len(draft.state) > 0
        if not is_finite:
            raise FloatingPointError(
                f"training diverged in epoch {before.epochs + 1}, and the network is as it was "
                "before that epoch: lower the learning rate, set clip_norm, or "
                + _advice_on_units(model)
            )
        state = before.state if before.kind == self.optimizer.kind else None
        if has_state and state is None:
            state = model.backend.empty(draft.state.shape, draft.state.dtype)
        # On the host the network takes the draft's state instead of a copy, and leaves its own.
        # A card's recorded steps rely on the draft's addresses.
        swaps = has_state and xp is np
        progress = before._replace(
            stream=stream or before.stream,
            epochs=before.epochs + epochs,
            kind=self.optimizer.kind,
            state=draft.state if swaps else state,
            steps=steps,
            pairs=(),
            clocks=before.clocks_after(epochs, self.optimizer.schedule),
        )
        if swaps:
            # The draft lets go first, so that Ctrl-C cannot leave the two with one array.
            draft.state = none = draft.state[:0]
            copy = self._engine.parallel_copy(
                Vectors(model.theta, none), Vectors(draft.theta, none)
            )
            model.commit(draft.theta, progress, quick_copy=copy)
            draft.state = state
        else:
            model.commit(draft.theta, progress, draft.state if has_state else None)


class SingleStep(Update):
    """One update from a gradient that is given. It counts as an epoch."""

    def __init__(self, model: Model, optimizer: Optimizer) -> None:
        super().__init__(model, optimizer, model.engine)

    def take(self, gradient: Array) -> None:
        model, draft, stages = self.model, self.draft, self.stages
        start = self.begin_in_passing()
        number, dtype = self._steps_before + 1, model.plan.dtype
        batch = Batches(numbers=number, epochs=self._clock, counts=1, masses=1, mean_weight=1)
        named = self.optimizer.coefficients(batch, dtype, self._unit)
        # With no rows, the coefficients of the gradient's pass go unread.
        coefficients = [named.get(name, 0) for name in coefficient_names(stages)]
        if any(GRADIENT in stage.writes for stage in stages):
            gradient = gradient.copy()
        row = model.backend.asarray(coefficients, dtype)
        probe = model.engine.update(stages, gradient, start, Vectors(draft.theta, draft.state), row)
        self.commit(number, math.isfinite(probe))


class Epochs(Update):
    """An optimizer's passes over a data set. `optimizer` may change between them, within a kind."""

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        data: Dataset,
        *,
        batch_size: int,
        l2: float = 0.0,
        shuffle: bool = False,
        ranks: Ranks = ALONE,
        rereadable: bool = True,
    ) -> None:
        """`rereadable` says whether chunks can be read once more, to weigh them."""
        super().__init__(model, optimizer, data.engine, l2)
        self.data, self.l2, self.ranks = data, l2, ranks
        self.shuffle = shuffle and (data.count is None or batch_size < data.count)
        self.training = Training(
            theta=self.draft.theta,
            state=self.draft.state,
            steps=0,
            stages=self.stages,
            coefficients=self._coefficients,
            batch_size=batch_size,
        )
        self._weighing = Weighing(data, rereadable)
        # The number of chunks is unknown, so with them a schedule moves only between epochs.
        self.steps_in_epoch = math.inf if data.count is None else -(-data.count // batch_size)
        is_whole = type(data) is Dataset and data.indices is None and self.steps_in_epoch == 1
        is_large = model.plan.size >= LARGE and model.backend.xp is np
        self.is_one_large_step = is_whole and is_large and ranks is ALONE
        """If so, copying the parameters and the state would take as long as the step itself."""
        self.before_steps: Callable[[], None] = lambda: None
        """Called before each run of steps, so several times a second. It may raise to give up."""
        # For each epoch under way, dropout's key; and the stream after those epochs' draws.
        self._keys: list[int] = []
        self._stream: Mapping[str, Any] | None = None

    def take(self) -> float:
        """One epoch. Returns the mean of J over its batches, each taken before its step."""
        if self.is_one_large_step:
            return self._take_one_step()
        training, (seed,) = self.training, self.start()
        if self.ranks is ALONE:
            parts = self._weighing.parts(seed, training.batch_size)
            return self.conclude(sweep_alone(training, self.data, parts))
        return self.conclude(sweep_together(training, self.data, seed, self.ranks))

    def take_several(
        self, count: int, validation: Validation | None, *, keeps_thetas: bool
    ) -> EpochResults | None:
        """Epochs in one call of the engine, with each cost as `take` gives it.

        If any is not finite, this returns None, and none of them has happened.
        """
        training, data = self.training, self.data
        results = data.engine.train_epochs(
            training,
            data.rows,
            self.start(count),
            indices=data.indices,
            validation=validation,
            keeps_thetas=keeps_thetas,
        )
        total = sum(results.costs) + sum(results.validation_sums)
        if not math.isfinite(total + data.engine.probe(training.vectors)):
            return None
        self.commit(training.steps, True, self._stream, epochs=count)
        return results._replace(costs=[cost / self._weighing.count for cost in results.costs])

    def start(self, count: int = 1) -> list[int | None]:
        """Get `training` ready for so many epochs. Returns the seed of each one's shuffle."""
        self.begin()
        return self._draw(count)

    def _take_one_step(self) -> float:
        start, data = self.begin_in_passing(), self.data
        self._draw(1)
        total = float(data.engine.train_one_step(self.training, data.rows, start))
        if not math.isfinite(total):
            data.refuse_bad_rows(data.rows)
        self.commit(self.training.steps, math.isfinite(total), self._stream)
        return total / self._weighing.count

    def _draw(self, count: int) -> list[int | None]:
        self.training.steps, self.training.state = self._steps_before, self.draft.state
        random, has_dropout = self.draft.random, bool(self.data.engine.plan.dropout)
        seeds: list[int | None] = [None] * count
        self._keys, self._stream = [], None
        if self.shuffle or has_dropout:
            random.bit_generator.state = self.model.progress.stream
            for epoch in range(count):
                if self.shuffle:
                    seeds[epoch] = int(random.integers(2**62)) + self.ranks.rank
                if has_dropout:
                    self._keys.append(int(random.integers(KEYS)))
            self._stream = random.bit_generator.state
        return seeds

    def conclude(self, total: float) -> float:
        """Commit the one epoch that was started, whose scaled cost this is. Returns its mean."""
        self.commit(self.training.steps, math.isfinite(total), self._stream)
        return total / self._weighing.count

    def _step_keys(self, within: Array) -> Array:
        """Dropout's key for each of these steps, which count from the start."""
        if len(self._keys) == 1:
            return (self._keys[0] + within) % KEYS
        epochs, steps = np.divmod(within, self.steps_in_epoch)
        return (np.array(self._keys)[epochs] + steps) % KEYS

    def _coefficients(self, numbers: Array, counts: Array, masses: Array) -> dict[str, Array]:
        self.before_steps()
        within, mean_weight = numbers - (self._steps_before + 1), self._weighing.mean_weight
        batches = Batches(
            numbers=numbers,
            epochs=self._clock + within / self.steps_in_epoch if self.optimizer.schedule else 0,
            counts=counts,
            masses=masses,
            mean_weight=mean_weight,
        )
        return {
            # Dividing by the batch's own weight would make a rare heavy row count for too little.
            "scale": 1 / (counts * mean_weight),
            "loss_scale": 1 / mean_weight,
            "key": self._step_keys(within) if self._keys else 0,
            "first": 0,
            "l2": self.l2,
            "penalty_scale": counts,
        } | self.optimizer.coefficients(batches, self.model.plan.dtype, self._unit)


def refuse_all_frozen(model: Model) -> None:
    if not model.plan.learning:
        raise ValueError("every layer is frozen, so nothing would be learned: lower net.frozen")


def refuse_standstill(
    model: Model, optimizer: Optimizer, *, epochs: int, steps_in_epoch: float
) -> None:
    """Raise if a schedule would give every step of so many epochs a rate of 0."""
    schedule = optimizer.learning_rate
    if not (callable(schedule) and epochs):
        return
    clock, on_chunks = model.progress.clock(optimizer.schedule), steps_in_epoch == math.inf
    per_epoch = 1 if on_chunks else int(steps_in_epoch)
    steps = range(0, epochs * per_epoch, -(-epochs * per_epoch // RATES_TRIED))
    if any(schedule(clock + step / per_epoch) for step in steps):
        return
    # One step at the very start of a warm-up is no mistake: it moves the clock on.
    if clock == 0 and len(steps) == 1 and not on_chunks and schedule(0.5):
        return
    note = " (on chunks it moves only between epochs)" if on_chunks else ""
    raise ValueError(
        f"the schedule gives a rate of 0 from its epoch {clock} until {clock + epochs}{note}, so "
        "nothing would be learned: pass restart=True to begin it again, or another schedule"
    )


def _advice_on_units(model: Model) -> str:
    if (
        isinstance(last := model.architecture.layers[-1], Scaled)
        and not model.plan.loss.standardises
    ):
        return (
            "give y in larger units. Behind Scaled(y) the loss and its gradient are still in y's "
            f"own units, and its spread is {max(last.spread):.3g}"
        )
    return "standardise X and y by making Scaled(X) the first of the layers and Scaled(y) the last"
