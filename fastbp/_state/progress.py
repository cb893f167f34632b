"""How far a network has been trained."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from fastbp_kernels.aliases import AnyArray, Array

from .._architecture.architecture import Frozen
from .._data.columns import Columns
from .clocks import Clocks


class InverseHessian(NamedTuple):
    """BFGS's matrix is `scale` times a symmetric one."""

    triangle: Array
    """The upper one, column by column, in float64 on the host. Each step changes it in place."""
    scale: float


class Average(NamedTuple):
    """What `fit(average=)` needs to go on, when the network's own parameters are the average."""

    vectors: Array
    """On the host: the average as training left it, and the parameters that the optimizer has."""
    steps: int


class Progress(NamedTuple):
    """What carries over from one call to the next. Each epoch replaces it with a new one."""

    stream: Mapping[str, Any]
    """The state of the PCG64 generator that draws shuffles and dropout."""
    seed: int | None = None
    """What the network was made with."""
    drawn_with: int | None = None
    """If it was made with no seed, the one that was drawn for its first weights."""
    epochs: int = 0
    kind: str | None = None
    """Of the optimizer that `state`, `steps` and `pairs` belong to."""
    state: AnyArray = None
    """A row for each of its vectors: none, a velocity, or Adam's two moments and any of SOAP's."""
    steps: int = 0
    """Taken with that state."""
    missed_steps: Mapping[str, int] = {}
    """For each parameter that has been frozen under Adam, how many of the steps it has missed."""
    pairs: tuple[Array, ...] = ()
    """L-BFGS's changes of θ and of the gradient, oldest first. Each is (2, P), on the host."""
    inverse_hessian: InverseHessian | None = None
    average: Average | None = None
    clocks: Clocks = ()
    """One for each of the last schedules. The latest is last."""
    columns: Columns = Columns()
    """Of the frames that the network was fitted on."""
    frozen: Frozen = 0

    @property
    def random(self) -> np.random.Generator:
        """A new generator, at the stream's place."""
        generator = np.random.default_rng(0)
        generator.bit_generator.state = self.stream
        return generator

    def without_state(self) -> Self:
        """With no memory of any optimizer."""
        return self._replace(
            kind=None, state=None, steps=0, missed_steps={}, average=None
        ).without_curvature()

    def without_curvature(self) -> Self:
        """All of SOAP's state depends on its bases, and so goes with them."""
        if self.kind == "soap":
            return self.without_state()
        return self._replace(pairs=(), inverse_hessian=None)

    def restarted(self) -> Self:
        return self.without_state()._replace(clocks=())

    def moved(self, move: Callable[[Array], Array]) -> Self:
        """With a copy of the state, wherever `move` puts it."""
        if H := self.inverse_hessian:
            return self._replace(inverse_hessian=H._replace(triangle=H.triangle.copy()))
        return self if self.state is None else self._replace(state=move(self.state).copy())
