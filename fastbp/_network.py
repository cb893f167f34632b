"""The network."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastbp_kernels.arrays import ArrayBackend
from fastbp_kernels.engine import Route
from fastbp_kernels.plan import Array, Plan

from . import _arguments, _inputs
from ._architecture import initial_parameters, make_plan
from ._backends import Placement, on_backend, open_backend
from ._optimizers import Adam, Optimizer
from ._training import History, Progress, train

_TAKES_MEAN = {"mean": True, "sum": False}


@dataclass(frozen=True, slots=True)
class Gradients:
    """J, and ∂J/∂W and ∂J/∂b for each layer."""

    loss: float
    weights: list[Array]
    biases: list[Array]


@dataclass(frozen=True)
class Trace:
    """Each layer's Z, A and D. A row of D is ∂L/∂Z for that row's own loss, with no 1/m."""

    Z: list[Array]
    A: list[Array]
    D: list[Array]


class _Views(list[Array]):
    """Views of a network's parameters. Assigning to an item writes into the network."""

    def __init__(self, name: str, views: Iterable[Array], backend: ArrayBackend) -> None:
        super().__init__(views)
        self._name, self._backend = name, backend

    @on_backend
    def __setitem__(self, index: Any, value: Any) -> None:
        indices = range(len(self))[index]
        indices, values = (
            ([indices], [value]) if isinstance(indices, int) else (indices, list(value))
        )
        if len(values) != len(indices):
            raise ValueError(f"{self._name} must have {len(indices)} arrays, got {len(values)}")
        # All are checked and copied first: one may be bad, or a view of another.
        copies = [self._checked(i, array) for i, array in zip(indices, values, strict=True)]
        for i, array in zip(indices, copies, strict=True):
            self[i][...] = array

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def _checked(self, i: int, value: object) -> Array:
        name, view = f"{self._name}[{i}]", self[i]
        array = _inputs.shaped(name, value, self._backend, view.shape)
        _inputs.refuse_non_finite(view.dtype, **{name: array})
        return self._backend.asarray(array, view.dtype).copy()


class Network:
    """A dense network. `layers` gives every width, from the input's to the output's.

    `activation` is one name, or one for each hidden layer. `output` defaults to the activation
    that suits `loss`. `threads` limits the numba backend. On the cupy backend, `device` picks the
    card, and a `precision` of "tf32" or "bf16" asks for tensor cores.
    """

    def __init__(
        self,
        layers: Sequence[int],
        activation: str | Sequence[str] = "relu",
        loss: str = "squared_error",
        *,
        output: str | None = None,
        seed: int | None = None,
        backend: str = "auto",
        dtype: DTypeLike = "float32",
        threads: int | None = None,
        device: int | None = None,
        precision: str = "full",
    ) -> None:
        plan = make_plan(layers, activation, loss, output, dtype)
        random = np.random.default_rng(seed if seed is None else _arguments.whole("seed", seed, 0))
        placement = Placement(backend, threads, device, precision)
        self._settle(plan, initial_parameters(plan, random), Progress(random), placement)

    @classmethod
    def from_arrays(
        cls,
        weights: Sequence[ArrayLike],
        biases: Sequence[ArrayLike],
        activation: str | Sequence[str] = "relu",
        loss: str = "squared_error",
        **options: Any,
    ) -> Self:
        """A network with copies of these W (n_out, n_in) and b. Keywords are as for `Network`."""
        backend = open_backend(
            Placement(options.get("backend", "auto"), device=options.get("device"))
        )
        matrices = [_inputs.matrix(f"weights[{i}]", W, backend) for i, W in enumerate(weights)]
        if not matrices:
            raise ValueError("weights must have at least one array, got none")
        network = cls([matrices[0].shape[1], *map(len, matrices)], activation, loss, **options)
        network.weights, network.biases = matrices, biases
        return network

    def to(self, backend: str, **placement: Any) -> Self:
        """A copy on another backend, with the state of its training.

        It keeps `threads`, `device` and `precision`, unless they are given.
        """
        other = object.__new__(type(self))
        changed = self._placement._replace(backend=backend, **placement)
        other._settle(self._plan, *self._on_host(), changed)
        return other

    @property
    def layers(self) -> list[int]:
        return list(self._plan.widths)

    @property
    def backend(self) -> str:
        return self._backend.name

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._plan.dtype

    @property
    def weights(self) -> list[Array]:
        """Each layer's W, of shape (n_out, n_in). Writing into them changes the network."""
        return _Views("weights", self._plan.weights(self._theta), self._backend)

    @weights.setter
    def weights(self, arrays: Sequence[ArrayLike]) -> None:
        self.weights[:] = arrays

    @property
    def biases(self) -> list[Array]:
        """Each layer's b, of shape (n_out,). Writing into them changes the network."""
        return _Views("biases", self._plan.biases(self._theta), self._backend)

    @biases.setter
    def biases(self, arrays: Sequence[ArrayLike]) -> None:
        self.biases[:] = arrays

    @on_backend
    def route(self, task: str = "gradients") -> Route:
        """Whether "gradients", "predict" or "fit" runs "fused" or "per-layer", and why."""
        tasks = {name: name for name in ("gradients", "predict", "fit")}
        return self._engine.route(_arguments.choice("task", task, tasks))

    @on_backend
    def predict(self, X: ArrayLike) -> Array:
        """The output layer's A, of shape (m, n_out)."""
        features = _inputs.matrix("X", X, self._backend, self._plan.widths[0])
        out, probe = self._engine.predict(self._theta, features)
        if probe != 0:
            _inputs.refuse_non_finite(self.dtype, X=features)
        return out

    @on_backend
    def gradients(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        l2: float = 0.0,
        reduction: str = "mean",
        sample_weight: ArrayLike | None = None,
    ) -> Gradients:
        """The cost J and its gradient. `reduction="sum"` drops the 1/m, and nothing else."""
        l2 = _arguments.non_negative("l2", l2)
        takes_mean = _arguments.choice("reduction", reduction, _TAKES_MEAN)
        plan = self._plan
        rows, mass, factor = _inputs.observations(plan, self._backend, X, y, sample_weight)
        scale = 1 / _some(mass) if takes_mean else factor
        flat, loss = self._engine.gradients(self._theta, rows, scale, l2)
        if not math.isfinite(loss):
            _inputs.refuse_non_finite(plan.dtype, X=rows.X, y=rows.y)
        flat = self._backend.beside(rows.X, flat)
        return Gradients(loss, plan.weights(flat), plan.biases(flat))

    @on_backend
    def trace(self, X: ArrayLike, y: ArrayLike) -> Trace:
        """Every intermediate of backpropagation, computed one operation at a time."""
        rows, _, _ = _inputs.observations(self._plan, self._backend, X, y, None)
        _inputs.refuse_non_finite(self.dtype, X=rows.X, y=rows.y)
        groups = self._engine.trace(self._theta, rows)
        return Trace(*([self._backend.beside(rows.X, a).copy() for a in group] for group in groups))

    @on_backend
    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        epochs: int = 20,
        batch_size: int | None = 256,
        optimizer: Optimizer = Adam(),  # noqa: B008
        l2: float = 0.0,
        shuffle: bool = True,
        sample_weight: ArrayLike | None = None,
    ) -> History:
        """Train in place. `batch_size=None` takes one step an epoch, on all the rows.

        A later call carries on from this one, unless it has another kind of optimizer.
        """
        epochs, l2 = _arguments.whole("epochs", epochs, 0), _arguments.non_negative("l2", l2)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be a fastbp.SGD or a fastbp.Adam, got {optimizer!r}")
        rows, mass, _ = _inputs.observations(self._plan, self._backend, X, y, sample_weight)
        batch = len(rows.X)
        if batch_size is not None:
            batch = min(batch, _arguments.whole("batch_size", batch_size, 1))
        settings = optimizer, epochs, batch, l2, shuffle
        return train(self._engine, self._theta, self._progress, rows, _some(mass), *settings)

    def __repr__(self) -> str:
        *hidden, output = (f.name for f in self._plan.activations)
        return (
            f"Network({self.layers}, activation={hidden}, loss={self._plan.loss.name!r}, "
            f"output={output!r}, backend={self.backend!r}, dtype={self.dtype.name!r})"
        )

    def __getstate__(self) -> dict[str, Any]:
        """Names and host arrays only, so that it opens on any machine and in later releases."""
        *hidden, output = (f.name for f in self._plan.activations)
        theta, progress = self._on_host()
        backend = "auto" if self.backend == "cupy" else self._placement.backend
        return {
            "architecture": (self.layers, hidden, self._plan.loss.name, output, self.dtype.name),
            "theta": theta,
            "progress": vars(progress),
            "placement": tuple(self._placement._replace(backend=backend, device=None)),
        }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        plan, progress = make_plan(*stored["architecture"]), Progress(**stored["progress"])
        self._settle(plan, stored["theta"], progress, Placement(*stored["placement"]))

    def _settle(self, plan: Plan, theta: Array, progress: Progress, placement: Placement) -> None:
        self._plan, self._progress, self._placement = plan, progress, placement
        self._backend = open_backend(placement)
        with self._backend.active():
            self._engine = self._backend.engine(plan)
            self._theta = self._backend.asarray(theta, plan.dtype).copy()
            if progress.state is not None:
                progress.state = self._backend.asarray(progress.state, plan.dtype)

    @on_backend
    def _on_host(self) -> tuple[Array, Progress]:
        progress, to_host = self._progress, self._backend.to_host
        state = None if progress.state is None else to_host(progress.state)
        copied = Progress(copy.deepcopy(progress.random), progress.kind, state, progress.steps)
        return to_host(self._theta), copied


def _some(mass: float) -> float:
    if mass == 0:
        raise ValueError("sample_weight must have a positive sum to take a mean, got all zeros")
    return mass
