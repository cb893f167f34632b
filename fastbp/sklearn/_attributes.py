"""An estimator is what its public attributes say, as in scikit-learn. This is their network."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.formulas.losses import LOSSES

from .. import Network
from .._adapting import LossLike, flat_parameters, plan_of


class Attributes(NamedTuple):
    """What defines the network. The names of activations are scikit-learn's."""

    coefs: Sequence[Array]
    intercepts: Sequence[Array]
    activation: Any
    output: Any

    @property
    def arrays(self) -> list[Array]:
        return [*self.coefs, *self.intercepts]

    def has_activations_of(self, network: Network) -> bool:
        hidden, output = map(core_name, (self.activation, self.output))
        return network.output == output and all(f == hidden for f in network.activation)

    def network(self, backend: str, loss: LossLike | None = None) -> Network:
        """A new one. It has `loss` if that goes with the output."""
        hidden, output = map(core_name, (self.activation, self.output))
        built_in = LOSSES[loss].built_in if isinstance(loss, str) and loss in LOSSES else None
        suits = (
            built_in.name == output if built_in else (loss, output) != ("squared_error", "softmax")
        )
        if loss is None or not suits:
            loss = "cross_entropy" if output == "softmax" else "squared_error"
        weights = [np.transpose(W) for W in self.coefs]
        biases = [
            np.broadcast_to(np.ravel(b), len(W)) if np.size(b) == 1 else np.ravel(b)
            for W, b in zip(weights, self.intercepts, strict=True)
        ]
        dtype = "float32" if all(W.dtype == np.float32 for W in weights) else "float64"
        return Network.from_arrays(
            weights, biases, hidden, loss, output=output, backend=backend, dtype=dtype
        )


class Served(NamedTuple):
    """A network, and the attributes that it was made from."""

    network: Network
    source: Attributes
    is_shared: bool
    """Whether those arrays are views of the network, which edits reach. If not they are copies."""

    def matches(self, attributes: Attributes) -> bool:
        own, given = self.source.arrays, attributes.arrays
        if self.source[2:] != attributes[2:] or len(own) != len(given):
            return False
        return all(map(operator.is_ if self.is_shared else _are_equal, own, given))


def sharing(network: Network, attributes: Attributes) -> Served:
    """With the network's parameters in place of the attributes' arrays."""
    plan, theta = plan_of(network), flat_parameters(network)
    coefs, intercepts = [W.T for W in plan.weights(theta)], plan.biases(theta)
    source = attributes._replace(coefs=coefs, intercepts=intercepts)
    return Served(network, source, is_shared=network.backend != "cupy")


def copying(attributes: Attributes, backend: str) -> Served:
    coefs, intercepts = ([np.array(array) for array in arrays] for arrays in attributes[:2])
    copies = attributes._replace(coefs=coefs, intercepts=intercepts)
    return Served(copies.network(backend), copies, is_shared=False)


def core_name(activation: Any) -> Any:
    return "sigmoid" if activation == "logistic" else activation


def _are_equal(first: Array, second: Array) -> bool:
    return first.dtype == np.asarray(second).dtype and np.array_equal(first, second)
