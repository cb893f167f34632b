from typing import NamedTuple

import numpy as np

import fastbp

TOLERANCES = {"float32": 1e-5, "float64": 1e-12}
DTYPES = tuple(TOLERANCES)
ACTIVATIONS = (
    "identity", "sigmoid", "tanh", "relu", "leaky_relu", "elu", "softplus", "silu", "gelu", "sin",
)  # fmt: skip
HEADS = (
    *(("squared_error", output) for output in (*ACTIVATIONS, "exp")),
    ("absolute_error", "identity"),
    ("huber", "softplus"),
    (fastbp.Huber(3.5), "identity"),
    ("quantile", "tanh"),
    (fastbp.Quantile(0.9), "identity"),
    ("poisson", "exp"),
    ("logistic", "sigmoid"),
    ("cross_entropy", "softmax"),
)
"""Losses, with outputs that they take."""


def host(array):
    return array.get() if hasattr(array, "get") else np.asarray(array)


def flat(*groups):
    return np.concatenate([host(array).ravel() for group in groups for array in group])


def parameters(owner):
    """Of a network, or of its gradients."""
    return flat(owner.weights, owner.biases)


def assert_close(got, wanted, tolerance):
    """By the relative error of the whole. A NaN fails."""
    got, wanted = host(got).astype(np.float64), host(wanted).astype(np.float64)
    assert got.shape == wanted.shape
    assert np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted)


def assert_same_gradients(got, wanted, tolerance):
    assert_close(parameters(got), parameters(wanted), tolerance)
    assert_close(got.loss, wanted.loss, tolerance)


class Case(NamedTuple):
    """A network and some rows. Every number is exact in float32, and no row is near a kink."""

    layers: tuple = (5, 9, 3)
    activation: object = "tanh"
    loss: object = "squared_error"
    output: str | None = None
    rows: int = 37
    labels: bool = True
    seed: int = 0

    def network(self, backend, dtype="float32", **options):
        random, shapes = np.random.default_rng(self.seed), zip(self.layers[1:], self.layers)  # noqa: B905
        weights = [np.float32(random.normal(0, shape[1] ** -0.5, shape)) for shape in shapes]
        biases = [np.float32(random.normal(0, 0.3, n)) for n in self.layers[1:]]
        options |= {"output": self.output, "backend": backend, "dtype": dtype, "seed": self.seed}
        return fastbp.Network.from_arrays(weights, biases, self.activation, self.loss, **options)

    def reference(self):
        return self.network("numpy", "float64")

    def data(self):
        random, n_out = np.random.default_rng(self.seed + 1), self.layers[-1]
        X = random.standard_normal((self.rows, self.layers[0]), np.float32)
        y = random.random((self.rows, n_out), np.float32)
        if self.loss == "cross_entropy" and self.labels:
            y = random.integers(n_out, size=self.rows)
        elif self.loss == "logistic":
            y = np.where(y < 0.8, y < 0.4, y)
        elif self.loss != "cross_entropy":
            y = (4 * y + 2) * (1 if self.loss == "poisson" else np.float32(y > 0.3) * 2 - 1)
        for _ in range(20):
            near = np.any([(abs(Z) < 1e-5).any(1) for Z in self.reference().trace(X, y).Z], axis=0)
            if not near.any():
                break
            X[near] = random.standard_normal((near.sum(), X.shape[1]), np.float32)
        return X, y

    def sample_weight(self):
        """The first is never zero, and some of the others are."""
        weights = np.random.default_rng(self.seed + 2).integers(0, 4, self.rows) / np.float32(2)
        weights[0] = 1.5
        return weights
