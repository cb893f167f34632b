"""All that the adapters to scikit-learn, PyTorch, ONNX and C may use beyond the public names."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fastbp_kernels.aliases import AnyArray, Array
from fastbp_kernels.backend import on_host
from fastbp_kernels.graph.plan import Plan
from fastbp_kernels.one_row import Member

from ._architecture.architecture import (
    ActivationLike,
    Architecture,
    LayerLike,
    LossLike,
    initial_parameters,
)
from ._backends import Placement, open_backend
from ._calls.gradients import Gradients, from_flat, to_flat
from ._data.columns import Columns, Names, names_of, refuse_misplaced_in_rows
from ._data.inputs import as_masked, refuse_out_of_range, refuse_query, unmasked
from ._data.observations import Given, by_label, weight_divisor
from ._exporting import ForwardOperations
from ._network import Network
from ._public_names import pickle_as_members_of
from ._state.progress import Progress
from ._storage.files import PathLike
from ._storage.saving import write_atomically
from ._training import fit as _fit
from ._training.history import History
from ._training.optimizers import Batches
from ._training.quasi_newton import QuasiNewton
from ._training.settings import FitSettings, dropout_rates
from ._training.threads import QUIET_BLAS

__all__ = [
    "QUIET_BLAS",
    "ActivationLike",
    "Architecture",
    "Batches",
    "Columns",
    "ForwardOperations",
    "Given",
    "LayerLike",
    "LossLike",
    "Names",
    "PathLike",
    "Placement",
    "QuasiNewton",
    "as_masked",
    "by_label",
    "dropout_rates",
    "initial_parameters",
    "names_of",
    "open_backend",
    "pickle_as_members_of",
    "refuse_misplaced_in_rows",
    "refuse_out_of_range",
    "refuse_query",
    "unmasked",
    "weight_divisor",
    "write_atomically",
]
"""What the adapters share with the rest, besides the functions below."""


def plan_of(network: Network) -> Plan:
    return network._model.plan


def parameters_of(network: Network) -> Array:
    """A flat copy on the host, of one whole epoch even while another thread trains."""
    return network._model.snapshot().theta


def members_of(networks: Iterable[Network]) -> list[Member]:
    return [Member(plan_of(network), parameters_of(network)) for network in networks]


def columns_of(network: Network) -> Columns:
    return network._model.progress.columns


def flat_parameters(network: Network) -> AnyArray:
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
    """A function that gives the flat gradient on the host, and J."""

    def evaluate() -> tuple[Array, float]:
        gradients = network.gradients(*given[:2], sample_weight=given[2], loss=loss, l2=l2)
        with network._backend.active():
            return on_host(to_flat(gradients, plan_of(network), network._backend)), gradients.loss

    return evaluate


def as_gradients(network: Network, flat: Array, cost: float) -> Gradients:
    return from_flat(cost, flat, network._model.plan, network._model.backend)
