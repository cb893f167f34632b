"""The costs that can be evaluated as a whole: the mean over a data set, and a user's own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from fastbp_kernels.aliases import AnyArray, Array
from fastbp_kernels.engine import Validation

from .._architecture.magnitude import gradient_magnitude
from .._calls.diagnosis import bad_row
from .._calls.gradients import Gradients, to_flat
from .._data.datasets import Dataset
from .._state.engines import EngineChoice
from .._state.model import Model


class Objective(ABC):
    magnitude: float
    """That of `gradient_magnitude`, once the objective has been evaluated."""

    @abstractmethod
    def at(self, theta: Array | None = None) -> tuple[AnyArray, float]:
        """The flat gradient, on the host, and the cost. By default, at the network's parameters."""

    @abstractmethod
    def fault(self) -> str:
        """What is wrong, if the network's own parameters have just given no finite result."""


class MeanCost(Objective):
    """J over a data set that is not streamed, with the rows of every rank."""

    def __init__(self, model: Model, choice: EngineChoice, data: Dataset, l2: float = 0) -> None:
        assert data.count is not None
        self._model, self._choice, self._data = model, choice, data
        self._l2, self._ranks, self.count = l2, data.ranks, data.count
        self.magnitude = gradient_magnitude(choice.engine(model.plan).plan)

    @property
    def scale(self) -> float:
        return 1 / self._data.total_weight

    @property
    def is_one_piece(self) -> bool:
        return self._data.indices is None or self.count <= self._data.piece_rows

    def for_engine(self) -> Validation:
        """For an engine that sums the losses by itself. The rows must be one piece."""
        (rows,) = self._data.pieces()
        return Validation(self._choice.engine(self._model.plan, rows), rows)

    def at(self, theta: Array | None = None) -> tuple[AnyArray, float]:
        model, backend = self._model, self._choice.backend
        theta = backend.asarray(model.theta if theta is None else theta, model.plan.dtype)
        gradient: AnyArray = None
        cost, l2 = 0.0, self._l2 if self._ranks.rank == 0 else 0
        for rows in self._data.pieces():
            engine = self._choice.engine(model.plan, rows)
            part, part_cost = engine.gradients(theta, rows, self.scale, l2)
            gradient, cost, l2 = part if gradient is None else gradient + part, cost + part_cost, 0
        gradient, cost = self._ranks.add_up(backend, gradient, cost)
        if not math.isfinite(cost):
            self._data.checked_rows()
            self._ranks.wait()
        return backend.to_host(gradient), cost

    def fault(self) -> str:
        model, rows = self._model, self._data.given
        theta = self._choice.backend.asarray(model.theta, model.plan.dtype)
        found = bad_row(self._choice.engine(model.plan, rows), theta, rows)
        return found or "the cost is not finite"


class UsersCost(Objective):
    """A function of no arguments that gives the `Gradients` at the network's weights."""

    def __init__(self, model: Model, function: Callable[[], Gradients]) -> None:
        self._model, self._function = model, function
        self.magnitude, self._fault = 1.0, ""

    def gradients(self) -> Gradients:
        if not isinstance(gradients := self._function(), Gradients):
            raise TypeError(f"objective must return Gradients, got a {type(gradients).__name__}")
        self._fault = gradients._fault
        if not (self._fault or math.isfinite(gradients.loss)):
            self._fault = f"the objective is {gradients.loss}"
        return gradients

    def at(self, theta: Array | None = None) -> tuple[AnyArray, float]:
        model = self._model
        if theta is None:
            gradients = self.gradients()
        else:
            with model.trying(theta):
                gradients = self.gradients()
        if gradients._lacks_loss:
            raise ValueError(
                "a line search needs the true loss, but the objective is from backward(X, dA), "
                "which knows only its derivative: pass backward(X, dA, loss=value)"
            )
        if not math.isfinite(gradients.loss):
            return None, math.inf  # The line search reads no gradient from such a point.
        self.magnitude = gradients._magnitude or gradient_magnitude(model.plan)
        with model.backend.active():
            flat = to_flat(gradients, model.plan, model.backend)
            return model.backend.to_host(flat), gradients.loss

    def fault(self) -> str:
        return self._fault or "the objective's gradient is not finite"
