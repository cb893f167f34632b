"""What an estimator does once it has coefficients, whether from `fit` or from its user."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from fastbp_kernels.aliases import AnyArray, Array

from .. import Network
from .._adapting import unmasked
from ._attributes import Attributes, Served, copying, sharing
from ._settings import Settings

ACCEPTED: dict[str, Any] = {"accept_sparse": "csr", "dtype": (np.float64, np.float32)}

_RENAMED = {"_binarizer": "_label_binarizer", "_random": "_random_state"}
"""What version 0.1 pickled under other names than scikit-learn's."""


class Fitted(Settings, BaseEstimator):  # type: ignore[misc]
    activation: Any
    coefs_: list[Array]
    intercepts_: list[Array]
    out_activation_: Any
    _network: Network
    """The one that was trained, with its optimizer's state."""
    _served: list[Served]
    """The networks that predictions have used: the trained one first, and then any other."""

    @property
    def network_(self) -> Network:
        """A new `fastbp.Network` that computes what the estimator now does."""
        check_is_fitted(self)
        trained = vars(self).get("_network")
        return self._attributes().network(self.backend, trained and trained.loss)

    def hidden_activations(self, X: Any, layer: int = -1) -> Array:
        """What a hidden layer gives for each row.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        layer : int, default -1
            Its place in `hidden_layer_sizes`.

        Returns
        -------
        ndarray of shape (n_samples, n_units)
        """

        def compute(network: Network, X: Array) -> AnyArray:
            count = len(network.layers) - 2
            if not -count <= layer < count:
                raise ValueError(f"layer must be one of the {count} hidden layers, got {layer}")
            return network[: layer % count + 1].predict(X)

        return self._outputs(X, compute)

    def onnx_parser(self) -> Callable[..., Any]:
        """For skl2onnx: the function that declares the estimator's outputs."""
        _skl2onnx().register(type(self))
        return functools.partial(_skl2onnx().declare_outputs, self)

    def onnx_shape_calculator(self) -> Callable[..., None]:
        """For skl2onnx: the function that gives the outputs their shapes."""
        return cast(Callable[..., None], _skl2onnx().keep_shapes)

    def onnx_converter(self) -> Callable[..., None]:
        """For skl2onnx: the function that adds the estimator's nodes."""
        return cast(Callable[..., None], _skl2onnx().convert)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_served"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle holds the coefficients as copies. Unless edited, they become views again."""
        super().__setstate__({_RENAMED.get(k, k): v for k, v in state.items() if k != "_views"})
        self._served = []
        if "_network" in state and "coefs_" in state:
            attributes, network = self._attributes(), self._network
            stored = sharing(network, attributes)._replace(is_shared=False)
            if stored.matches(attributes) and attributes.has_activations_of(network):
                self._publish()

    def _attributes(self) -> Attributes:
        count = getattr(self, "n_layers_", len(self.coefs_) + 1) - 1
        coefs, intercepts = self.coefs_[:count], self.intercepts_[:count]
        return Attributes(coefs, intercepts, self.activation, self.out_activation_)

    def _publish(self) -> None:
        """On a CPU the attributes become views of the network, so edits need no looking for."""
        served = sharing(self._network, self._attributes())
        self.coefs_, self.intercepts_ = list(served.source.coefs), list(served.source.intercepts)
        self._served = [served] if served.is_shared else []

    def _is_as_published(self, attributes: Attributes) -> bool:
        """Whether the attributes are still views of the network that was last trained."""
        shared = (each for each in self.__dict__.get("_served", ()) if each.is_shared)
        return any(each.network is self._network and each.matches(attributes) for each in shared)

    def _serving(self) -> Network:
        attributes = self._attributes()
        known: list[Served] = self.__dict__.setdefault("_served", [])
        for served in known:
            if self.backend in ("auto", served.network.backend) and served.matches(attributes):
                return served.network
        served = copying(attributes, self.backend)
        known[:] = [*(each for each in known if each.is_shared), served]
        return served.network

    def _outputs(
        self, X: Any, compute: Callable[[Network, Array], Array] = Network.predict
    ) -> Array:
        if not hasattr(self, "coefs_"):
            check_is_fitted(self, "coefs_")
        checked = X
        if not self._is_plain(X):
            checked = validate_data(self, unmasked("X", X), reset=False, **ACCEPTED)
        try:
            A = compute(self._serving(), checked)
        except ValueError:
            validate_data(self, X, reset=False, **ACCEPTED)  # Callers know NaN by its words.
            raise
        return A.astype(np.promote_types(checked.dtype, A.dtype), copy=False)

    def _is_plain(self, X: Any) -> bool:
        """Whether the core's own checks are enough. scikit-learn's take longer than a row does."""
        return (
            type(X) is np.ndarray
            and X.dtype.char in "fd"
            and X.ndim == 2
            and X.shape[1] == getattr(self, "n_features_in_", None)
            and not hasattr(self, "feature_names_in_")
        )


def _skl2onnx() -> Any:
    """Only those who export need ONNX."""
    return importlib.import_module("._skl2onnx", __package__)
