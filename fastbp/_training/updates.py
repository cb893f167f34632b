"""Steps of SGD or Adam that happen wholly or not at all.

They are taken on a working copy of the parameters and the optimizer's state, which is committed
only if it ends up finite. So bad input, divergence and Ctrl-C all leave the last whole epoch.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.backend import ArrayBackend, on_host
from fastbp_kernels.engine import Stages, coefficient_names
from fastbp_kernels.formulas.updates import averaging, state_vectors
from fastbp_kernels.graph.slots import merged_ranges

from .._model.model import Model
from .._model.progress import Average
from .clocks import Timer
from .optimizers import Batches, Optimizer


def stages_for(
    model: Model, optimizer: Optimizer, unit: float, l2: float
) -> tuple[Stages, list[int]]:
    """The stages of the next steps, and for each group of parameters the steps that it has missed.

    Adam corrects its bias by the number of steps that a parameter has taken. So if some have been
    frozen for a while, its stage comes once for each group, with coefficients of its own.
    """
    stages, progress = optimizer.stages(l2=l2, unit=unit), model.progress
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
    """Steps from `start` into the working copy. `unit` is that of `gradient_unit`."""

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        backend: ArrayBackend,
        unit: float,
        l2: float = 0,
        average: float = 0,
    ) -> None:
        self._model, self._optimizer, self._unit, self._decay = model, optimizer, unit, average
        before = model.progress
        # The state that another kind of optimizer has left is of no use to this one.
        self._before = before if before.kind == optimizer.kind else before.without_state()
        self._timer = Timer(optimizer.learning_rate, before.clocks)
        self._steps = 0
        self.stages, self._missed = stages_for(model, optimizer, unit, l2)
        if average:
            self.stages += (averaging(self.stages, frozenset(model.plan.learning)),)
        self._averaged_before = self._before.average.steps if self._before.average else 0
        self.copy = model.working_copy(backend, state_vectors(self.stages))
        if average:
            self.start = self.copy.start(
                self._unaveraged(), self._before.state, average=model.theta
            )
        else:
            self.start = self.copy.start(model.theta, self._before.state)

    def table(
        self,
        counts: Array,
        epochs: int,
        steps_in_epoch: int | None,
        mean_weight: float,
        others: Mapping[str, Array],
    ) -> Array:
        """The coefficients of the next steps: for each epoch, a row for each batch of `counts`.

        With no `steps_in_epoch`, the length of an epoch is unknown. `others` are the coefficients
        that do not come from the optimizer.
        """
        places = self._steps + np.arange(len(counts))
        batches = Batches(
            numbers=self._before.steps + 1 + places + len(counts) * np.arange(epochs)[:, None],
            places=places,
            rates=self._timer.rates(epochs, places, steps_in_epoch),
            counts=counts,
            mean_weight=mean_weight,
        )
        dtype, names = self._model.plan.dtype, coefficient_names(self.stages)
        named = {**others, **self._optimizer.coefficients(batches, dtype, self._unit)}
        for i, missed in enumerate(self._missed):
            own = batches._replace(numbers=batches.numbers - missed)
            coefficients = self._optimizer.coefficients(own, dtype, self._unit)
            named |= {f"{name}_{i}": value for name, value in coefficients.items()}
        if decay := self._decay:
            # As in Adam, this corrects for the steps before the first, which have no weights.
            averaged = batches.numbers - self._before.steps + self._averaged_before
            named["average_share"] = (1 - decay) / (1 - np.power(decay, averaged))
        table = np.empty((epochs, len(counts), len(names)), dtype)
        for i, name in enumerate(names):
            table[:, :, i] = named.get(name, 0)
        self._steps += epochs * len(counts)
        return table

    def commit(self, epochs: int, stream: Mapping[str, Any] | None = None) -> None:
        """`stream` is the random generator's state after these epochs, if they drew from it."""
        before, model, missed = self._before, self._model, dict(self._before.missed_steps)
        if before.frozen and self._optimizer.kind == "adam":
            for name in model.architecture.plan.learning.keys() - model.plan.learning.keys():
                missed[name] = missed.get(name, 0) + self._steps
        average = None
        if self._decay:
            theta, state = self.copy.vectors
            vectors = np.stack([on_host(state[-1]), on_host(theta)])
            average = Average(vectors, self._averaged_before + self._steps)
        progress = before._replace(
            average=average,
            stream=stream or before.stream,
            epochs=before.epochs + epochs,
            kind=self._optimizer.kind,
            steps=before.steps + self._steps,
            missed_steps=dict(sorted(missed.items())),
            clocks=self._timer.clocks_after(epochs),
        )
        model.commit_copy(self.copy, progress)

    def _unaveraged(self) -> Array:
        """The optimizer's own parameters, but for any that have been edited or frozen since."""
        model = self._model
        if self._before.average is None:
            return model.theta
        (average, own), theta = self._before.average.vectors, on_host(model.theta).copy()
        for span in merged_ranges(model.plan.learning.values()):
            part = slice(span.start, span.stop)
            np.copyto(theta[part], own[part], where=theta[part] == average[part])
        return theta
