"""What the adapters to scikit-learn, PyTorch and ONNX may ask of a network beyond its methods."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.graph.plan import Plan

from ._calls.gradients import Gradients, from_flat
from ._calls.placing import dispatched
from ._data.datasets import Resident
from ._data.observations import Given, observe
from ._network import Network
from ._state.engines import EngineChoice
from ._state.progress import Progress
from ._training import fit as _fit
from ._training.history import History
from ._training.objectives import MeanCost
from ._training.settings import FitSettings


def plan_of(network: Network) -> Plan:
    return network._model.plan


def parameters_of(network: Network) -> Array:
    """A flat copy on the host, of one whole epoch even while another thread trains."""
    return network._model.snapshot().theta


def flat_parameters(network: Network) -> Array:
    """On the host. If that is where they live, this is the network's own vector and no copy."""
    model = network._model
    with model.backend.active():
        return model.backend.to_host(model.theta)


def set_flat_parameters(network: Network, theta: Array) -> None:
    model = network._model
    with model.backend.active():
        model.commit(model.to_backend(theta), model.progress)


def take_over_training(network: Network, source: Network) -> None:
    """Go on from the source's optimizer and random stream. Both have the same layers."""
    model = network._model
    with model.backend.active():
        model.progress = source._model.snapshot().progress.moved(model.to_backend)


def reseed(network: Network, seed: int) -> None:
    """Forget all training, and draw dropout from this seed."""
    network._model.progress = Progress(np.random.PCG64(seed).state)


def fit(network: Network, given: Given, **settings: Any) -> History:
    """`Network.fit`, with any of the fields of `FitSettings`."""
    model, history = network._model, History()
    checked = FitSettings(**settings).checked(len(model.architecture.hidden))
    _fit.fit([model], [checked], given, [history])
    return history


def mean_cost(
    network: Network, given: Given, loss: Any, l2: float
) -> Callable[[], tuple[Array, float]]:
    """A function that gives the flat gradient and J. Its rows are checked and staged once."""
    model = network._model

    def bound(engines: EngineChoice) -> MeanCost:
        choice = engines.with_loss(model.plan, loss)
        observations = observe(choice.engine(model.plan).plan, choice.backend, *given[:3])
        data = Resident(choice.engine(model.plan, observations.rows), observations)
        return MeanCost(model, choice, data, l2)

    with model.backend.active():
        staged = bound(model.engines)

    def evaluate(engines: EngineChoice) -> tuple[Array, float]:
        # A card that was only chosen keeps no rows between calls. Its estimate counts the copies.
        return (staged if engines.backend is model.backend else bound(engines)).at()

    return lambda: dispatched(model, given.X, evaluate, task="fit")


def as_gradients(network: Network, flat: Array, cost: float) -> Gradients:
    return from_flat(cost, flat, network._model.plan, network._model.backend)
