"""Steps of SGD or Adam that happen wholly or not at all.

They are taken on a working copy of the parameters and the optimizer's state, which is committed
only if it ends up finite. So bad input, divergence and Ctrl-C all leave the last whole epoch.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastbp_kernels import soap
from fastbp_kernels.aliases import AnyArray, Array
from fastbp_kernels.backend import ArrayBackend, on_host
from fastbp_kernels.engine import Stages, Vectors, coefficient_names
from fastbp_kernels.formulas.updates import averaging, state_vectors
from fastbp_kernels.graph.slots import merged_ranges

from .._state.clocks import with_own_clock_last
from .._state.model import Model
from .._state.progress import Average, Progress
from .optimizers import Batches, Optimizer, bias_correction
from .rates import rates_of_steps

STEPS_AHEAD = 256
"""When short epochs come one at a time, the coefficients of so many steps are computed together."""


def stages_for(
    model: Model, optimizer: Optimizer, magnitude: float, l2: float
) -> tuple[Stages, list[int]]:
    """The stages of the next steps, and for each group of parameters the steps that it has missed.

    Adam corrects its bias by the number of steps that a parameter has taken. So if some have been
    frozen for a while, its stage comes once for each group, with coefficients of its own.
    """
    stages, progress = optimizer.stages(l2=l2, magnitude=magnitude), model.progress
    if optimizer.kind == "soap":
        return soap.with_rotations(stages, model.plan), []
    groups: dict[int, set[str]] = {}
    if progress.missed_steps and progress.kind == optimizer.kind:
        for name in model.plan.learning:
            groups.setdefault(progress.missed_steps.get(name, 0), set()).add(name)
    if not any(groups):
        return stages, []
    *others, adam = stages
    for i, names in enumerate(groups.values()):
        coefficients = tuple(f"{name}_{i}" for name in adam.coefficients)
        others.append(adam._replace(slots=frozenset(names), coefficients=coefficients))
    return tuple(others), list(groups)


class Update:
    """An optimizer's work on one network: `begin`, a `table` for each run of steps, and `commit`.

    What it works out holds for as long as nothing else changes the network's progress.
    """

    stages: Stages
    _before: Progress
    """What the steps go on from, with this optimizer's kind of state and its clock last."""
    _state_vectors: int
    _counts: AnyArray
    _mean_weight: float
    _ahead: Array
    """The coefficients of epochs to come, whose batches have these counts and this mean weight."""

    def __init__(
        self,
        optimizer: Optimizer,
        backend: ArrayBackend,
        magnitude: float,
        l2: float = 0,
        average: float = 0,
    ) -> None:
        """`magnitude` is that of `gradient_magnitude`."""
        self.optimizer, self.magnitude, self._backend = optimizer, magnitude, backend
        self._l2, self._decay, self._is_predictable = l2, average, optimizer.is_predictable
        self._committed: Progress | None = None

    def begin(self, model: Model) -> Vectors:
        """What the first step reads. The steps write to `self.copy`."""
        is_unchanged, self._committed = model.progress is self._committed, None
        if not is_unchanged:
            self._work_out(model)
        elif callable(rate := self.optimizer.learning_rate) and not self._is_predictable:
            self._before = self._before._replace(
                clocks=with_own_clock_last(self._before.clocks, rate)
            )
        self._steps, self.copy = 0, model.working_copy(self._backend, self._state_vectors)
        if self._decay:
            return self.copy.start(self._unaveraged(model), self._before.state, average=model.theta)
        return self.copy.start(model.theta, self._before.state)

    @property
    def schedule_epochs(self) -> int:
        """How long a schedule has run for, once the update has begun."""
        return self._before.clocks[-1].epochs if callable(self.optimizer.learning_rate) else 0

    def table(
        self, counts: Array, epochs: int, steps_in_epoch: int | None, mean_weight: float
    ) -> Array:
        """The coefficients of the next steps: for each epoch, a row for each batch of `counts`.

        With no `steps_in_epoch`, the length of an epoch is unknown.
        """
        is_repeated = counts is self._counts and mean_weight == self._mean_weight
        if not is_repeated or len(self._ahead) < epochs:
            looks_ahead = is_repeated and self._is_predictable and len(counts) == steps_in_epoch
            most = max(epochs, looks_ahead * STEPS_AHEAD // len(counts))
            self._counts, self._mean_weight = counts, mean_weight
            self._ahead = self._coefficients(most, steps_in_epoch)
        table, self._ahead = self._ahead[:epochs], self._ahead[epochs:]
        self._steps += epochs * len(counts)
        return table

    def commit(self, model: Model, epochs: int, stream: Mapping[str, Any] | None = None) -> None:
        """`stream` is the random generator's state after these epochs, if they drew from it."""
        before, average = self._before, None
        missed, clocks = before.missed_steps, before.clocks
        if self._missing:
            more = {name: missed.get(name, 0) + self._steps for name in self._missing}
            missed = dict(sorted({**missed, **more}.items()))
        if callable(self.optimizer.learning_rate):
            clocks = *clocks[:-1], clocks[-1]._replace(epochs=clocks[-1].epochs + epochs)
        if self._decay:
            theta, state = self.copy.vectors
            vectors = np.stack([on_host(state[-1]), on_host(theta)])
            average = Average(vectors, self._averaged_steps + self._steps)
        progress = before._replace(
            average=average,
            stream=stream or before.stream,
            epochs=before.epochs + epochs,
            steps=before.steps + self._steps,
            missed_steps=missed,
            clocks=clocks,
        )
        model.commit_copy(self.copy, progress)
        self._before = self._committed = model.progress

    @property
    def _averaged_steps(self) -> int:
        return self._before.average.steps if self._before.average else 0

    def _work_out(self, model: Model) -> None:
        optimizer, before, learning = self.optimizer, model.progress, model.plan.learning
        if before.kind != optimizer.kind:  # Another kind's state is of no use to this one.
            before = before.without_state()._replace(kind=optimizer.kind)
        if callable(rate := optimizer.learning_rate):
            before = before._replace(clocks=with_own_clock_last(before.clocks, rate))
        self._before, self._dtype = before, model.plan.dtype
        self.stages, self._missed = stages_for(model, optimizer, self.magnitude, self._l2)
        if self._decay:
            self.stages += (averaging(self.stages, frozenset(learning)),)
        self._state_vectors = state_vectors(self.stages)
        # These are the parameters that will miss Adam's steps.
        frozen = model.architecture.frozen_names(before.frozen) if before.frozen else []
        self._missing = frozen if optimizer.kind == "adam" else []
        self._counts, self._mean_weight, self._ahead = None, 0.0, np.empty(0)

    def _coefficients(self, epochs: int, steps_in_epoch: int | None) -> Array:
        optimizer, counts, mean_weight = self.optimizer, self._counts, self._mean_weight
        places = np.arange(self._steps, self._steps + len(counts))
        first = self._before.steps + 1
        numbers = places + np.arange(first, first + epochs * len(counts), len(counts))[:, None]
        rates = rates_of_steps(
            optimizer.learning_rate, self.schedule_epochs, epochs, places, steps_in_epoch
        )
        batches = Batches(numbers, places, rates, counts, mean_weight)
        named = {
            # Dividing by the batch's own weight would make a rare heavy row count for too little.
            "scale": 1 / (counts * mean_weight),
            "loss_scale": 1 / mean_weight,
            "l2": self._l2,
            "penalty_scale": counts,
        } | optimizer.coefficients(batches, self._dtype, self.magnitude)
        for i, missed in enumerate(self._missed):
            own = batches._replace(numbers=numbers - missed)
            coefficients = optimizer.coefficients(own, self._dtype, self.magnitude)
            named |= {f"{name}_{i}": value for name, value in coefficients.items()}
        if decay := self._decay:
            # As in Adam, this corrects for the steps before the first, which have no weights.
            averaged = numbers - self._before.steps + self._averaged_steps
            named["average_share"] = (1 - decay) / bias_correction(decay, averaged)
        names = coefficient_names(self.stages)
        table = np.zeros((epochs, len(counts), len(names)), self._dtype)
        for i, name in enumerate(names):
            if name in named:
                table[:, :, i] = named[name]
        return table

    def _unaveraged(self, model: Model) -> AnyArray:
        """The parameters that the optimizer steps from, while the network holds their average."""
        if self._before.average is None:
            return model.theta
        (average, own), theta = self._before.average.vectors, on_host(model.theta).copy()
        for span in merged_ranges(model.plan.learning.values()):
            part = slice(span.start, span.stop)
            if not np.array_equal(theta[part], average[part]):
                raise ValueError(
                    "the weights have been edited since an epoch with average=. That could be "
                    "meant for the average alone, or for the weights that the optimizer steps "
                    "from, which are ahead of it: pass restart=True to train on from the edited "
                    "average, or leave out average="
                )
            theta[part] = own[part]
        return theta
