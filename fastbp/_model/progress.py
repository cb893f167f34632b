"""How far a network has been trained."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from fastbp_kernels.aliases import Array

from .. import _arguments
from .._data.columns import Columns
from .architecture import Frozen

STATE_VECTORS = {None: 0, "descent": 0, "momentum": 1, "adam": 2, "lbfgs": 0, "bfgs": 0}
"""For each kind of optimizer, the rows of `Progress.state`."""

ANY_SCHEDULE = "any"
"""Version 1 had one clock, which whatever schedule comes next takes over."""


class Clock(NamedTuple):
    """How long a schedule has run on a network, and what rates it has given."""

    fingerprint: str
    """Of the schedule when it was first used."""
    latest: str
    """Its fingerprint when it was last used, which differs if a callback has changed it."""
    periods: tuple[tuple[int, int], ...]
    """So many epochs, with so many rates in each. With no rates, they were not recorded."""
    checksum: int = 0
    """Of all the rates that were recorded."""
    definition: str | None = None
    """By which this process knows the schedule with no replay. It is not stored."""

    @classmethod
    def unrecorded(cls, fingerprint: str, epochs: int) -> Self:
        return cls(fingerprint, fingerprint, ((epochs, 0),) if epochs else ())

    @property
    def epochs(self) -> int:
        return sum(epochs for epochs, _ in self.periods)

    def advanced(self, epochs: int, rates_in_each: int, checksum: int) -> Self:
        periods = self.periods
        if periods and periods[-1][1] == rates_in_each:
            periods, epochs = periods[:-1], periods[-1][0] + epochs
        return self._replace(periods=(*periods, (epochs, rates_in_each)), checksum=checksum)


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
    state: Array = None
    """A row for each of its vectors: none, a velocity, or Adam's two moments."""
    steps: int = 0
    """Taken with that state."""
    missed_steps: Mapping[str, int] = {}
    """For each parameter that has been frozen under Adam, how many of the steps it has missed."""
    pairs: tuple[Array, ...] = ()
    """L-BFGS's changes of θ and of the gradient, oldest first. Each is (2, P), on the host."""
    inverse_hessian: InverseHessian | None = None
    average: Average | None = None
    clocks: tuple[Clock, ...] = ()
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
        return self.without_curvature()._replace(
            kind=None, state=None, steps=0, missed_steps={}, average=None
        )

    def without_curvature(self) -> Self:
        return self._replace(pairs=(), inverse_hessian=None)

    def restarted(self) -> Self:
        return self.without_state()._replace(clocks=())

    def moved(self, move: Callable[[Array], Array]) -> Self:
        """With a copy of the state, wherever `move` puts it."""
        if H := self.inverse_hessian:
            return self._replace(inverse_hessian=H._replace(triangle=H.triangle.copy()))
        return self if self.state is None else self._replace(state=move(self.state).copy())

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """A JSON document and tensors, as files and pickles hold them. The state is on the host."""
        document = {
            "random": self.stream,
            "seed": self.seed,
            "drawn_with": self.drawn_with,
            "epochs": self.epochs,
            "optimizer": self.kind,
            "steps": self.steps,
            "missed_steps": self.missed_steps,
            "averaged_steps": self.average.steps if self.average else 0,
            "clocks": [clock[:4] for clock in self.clocks],
            "columns": self.columns._asdict(),
            "frozen": self.frozen,
        }
        tensors = {} if self.state is None else {"optimizer": self.state}
        if self.average:
            tensors["average"] = self.average.vectors
        if H := self.inverse_hessian:
            tensors |= {"inverse_hessian": H.triangle, "inverse_hessian.scale": np.array([H.scale])}
        return document, tensors | ({"pairs": np.stack(self.pairs)} if self.pairs else {})

    @classmethod
    def restored(cls, document: Mapping[str, Any], tensors: Mapping[str, Array]) -> Self:
        """The inverse of `stored`, which checks what it is given."""
        kind, state, pairs = document["optimizer"], tensors.get("optimizer"), tensors.get("pairs")
        if STATE_VECTORS[kind] != (0 if state is None else len(state)):
            raise ValueError(f"the optimizer's state does not suit its kind, {kind!r}")
        columns = {name: names and tuple(names) for name, names in document["columns"].items()}
        frozen = document["frozen"]
        progress = cls(
            stream=document["random"],
            seed=_seed(document["seed"]),
            drawn_with=_seed(document.get("drawn_with")),
            epochs=_count("epochs", document["epochs"]),
            kind=kind,
            state=state,
            steps=_count("steps", document["steps"]),
            missed_steps={k: _count(k, n) for k, n in document.get("missed_steps", {}).items()},
            pairs=() if pairs is None else tuple(np.array(pairs)),
            clocks=_clocks(document["clocks"]),
            columns=Columns(**columns),
            frozen=tuple(frozen) if isinstance(frozen, list | tuple) else frozen,
        )
        if "inverse_hessian" in tensors:
            scale = _arguments.positive(
                "the matrix's scale", tensors["inverse_hessian.scale"].item()
            )
            H = InverseHessian(np.array(tensors["inverse_hessian"]), scale)
            progress = progress._replace(inverse_hessian=H)
        if "average" in tensors:
            steps = _count("averaged_steps", document["averaged_steps"])
            progress = progress._replace(average=Average(tensors["average"], steps))
        # NumPy checks the stream as the generator takes it.
        return progress._replace(stream=progress.random.bit_generator.state)

    @classmethod
    def from_version_1(cls, document: Mapping[str, Any], state: Array) -> Self:
        """That version knew a state by its shape, and could store one that had overflowed."""
        if state is not None and not np.isfinite(state).all():
            state = None
        added = {
            "seed": None,
            "optimizer": None if state is None else ("descent", "momentum", "adam")[len(state)],
            "clocks": {ANY_SCHEDULE: document["epochs"]},
            "columns": {},
            "frozen": 0,
        }
        return cls.restored({**document, **added}, {"optimizer": state})


def _seed(stored: object) -> int | None:
    return None if stored is None else _arguments.whole("seed", stored, 0)


def _count(name: str, stored: object) -> int:
    """It must stay exact as a float, in which steps are numbered."""
    return int(_arguments.non_negative(name, _arguments.whole(name, stored, 0), below=2**53))


def _clocks(stored: Any) -> tuple[Clock, ...]:
    if isinstance(stored, Mapping):  # Before version 3, only the epochs were kept.
        return tuple(Clock.unrecorded(name, _count(name, n)) for name, n in stored.items())
    return tuple(
        Clock(first, latest, tuple((_count(first, a), _count(first, b)) for a, b in periods), total)
        for first, latest, periods, total in stored
    )
