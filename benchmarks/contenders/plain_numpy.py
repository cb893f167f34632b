"""NumPy as a careful person would write it: in place where it can be, and with no checks."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.engine import spans

from ..workloads import LEARNING_RATE, Workload
from . import Forms, chunk_sizes, named, over_epochs

NAME = "plain NumPy"


def sigmoid(Z: Array, out: Array | None = None) -> Array:
    """By tanh, which takes fewer passes than an exponential and a quotient."""
    A = np.multiply(Z, 0.5, out=out)
    np.tanh(A, out=A)
    A *= 0.5
    A += 0.5
    return A


ACTIVATIONS: dict[str, tuple[Callable[..., Array], Callable[[Array], Array]]] = {
    "relu": (lambda Z, out=None: np.maximum(Z, 0, out=out), lambda A: A > 0),
    "tanh": (np.tanh, lambda A: 1 - A * A),
    "sigmoid": (sigmoid, lambda A: A - A * A),
}
"""Each f, and f′ from its result."""


def product(A: Array, B: Array) -> Array:
    """BLAS is slow at a depth of one."""
    return A * B if A.shape[1] == 1 else A @ B


def column_sums(D: Array) -> Array:
    """A product is several times quicker than `sum` along this axis."""
    return np.ones(len(D), D.dtype) @ D


class Network:
    def __init__(self, workload: Workload) -> None:
        self.workload, (self.f, self.slope) = workload, ACTIVATIONS[workload.activation]
        first = workload.network("numpy")
        self.weights, self.biases = [W.T.copy() for W in first.weights], list(first.biases)
        self.means, self.squares = ([0 * p for p in self.weights + self.biases] for _ in range(2))
        self.steps, self.random = 0, np.random.default_rng(0)

    def forward(self, X: Array) -> list[Array]:
        """X, each hidden layer's A, and the output layer's."""
        As = [X]
        for W, b in zip(self.weights, self.biases, strict=True):
            Z = As[-1] @ W
            Z += b
            As.append(Z if W is self.weights[-1] else self.f(Z, out=Z))
        if self.workload.loss == "logistic":
            sigmoid(Z, out=Z)
        elif self.workload.loss == "cross_entropy":
            Z -= Z.max(axis=1, keepdims=True)
            np.exp(Z, out=Z)
            Z /= column_sums(Z.T)[:, None]
        return As

    def predict(self, X: Array, chunk: int) -> Array:
        if chunk >= len(X):
            return self.forward(X)[-1]
        return np.concatenate([self.forward(X[span])[-1] for span in spans(len(X), chunk)])

    def backward(self, X: Array, y: Array, scale: float) -> tuple[list[Array], float]:
        """The gradients of each Wᵀ and then each b, and the sum of the losses."""
        *As, D = self.forward(X)
        if self.workload.loss == "cross_entropy":
            labelled = np.arange(len(X)), y
            total = -np.log(D[labelled]).sum()
            D[labelled] -= 1
        else:
            D -= y
            is_squared = self.workload.loss == "squared_error"
            total = 0.5 * np.vdot(D, D) if is_squared else -np.log1p(-abs(D)).sum()
        D *= scale

        of_weights, of_biases = [], []
        for W, A in zip(self.weights[::-1], As[::-1], strict=True):
            of_weights.append(A.T @ D)
            of_biases.append(column_sums(D))
            if A is not X:
                D = product(D, W.T)
                D *= self.slope(A)
        return of_weights[::-1] + of_biases[::-1], total

    def gradients(self, X: Array, y: Array, chunk: int) -> list[Array]:
        parts = (self.backward(X[span], y[span], 1 / len(X))[0] for span in spans(len(X), chunk))
        sums = next(parts)
        for part in parts:
            for total, term in zip(sums, part, strict=True):
                total += term
        return [total.T for total in sums]

    def epoch(self, X: Array, y: Array) -> float:
        total, order = 0.0, self.random.permutation(len(X))
        for span in spans(len(X), self.workload.batch):
            rows = order[span]
            gradients, cost = self.backward(X.take(rows, 0), y.take(rows, 0), 1 / len(rows))
            total += cost
            self.adam(gradients)
        return total / len(X)

    def adam(self, gradients: list[Array]) -> None:
        self.steps += 1
        rate = LEARNING_RATE * (1 - 0.999**self.steps) ** 0.5 / (1 - 0.9**self.steps)
        vectors = self.weights + self.biases, self.means, self.squares, gradients
        for theta, mean, square, g in zip(*vectors, strict=True):
            mean *= 0.9
            mean += 0.1 * g
            square *= 0.999
            square += 0.001 * g * g
            theta -= rate * mean / (np.sqrt(square) + 1e-8)


def operation(name: str, activation: str, arrays: list[Array]) -> Callable[[], Any]:
    """One of the single operations, on the arrays that fastbp's takes."""
    f, slope = ACTIVATIONS[activation]

    def forward(A: Array, W: Array, b: Array) -> tuple[Array, Array]:
        Z = A @ W.T
        Z += b
        return Z, f(Z)

    functions: dict[str, Callable[..., Any]] = {
        "forward": forward,
        "delta": lambda dA, Z: dA * slope(Z if activation == "relu" else f(Z)),
        "backward": product,
        "reduce": lambda D, A: (D.T @ A / len(D), column_sums(D) / len(D)),
    }
    return functools.partial(functions[name], *arrays)


def forms_on(workload: Workload, task: str, X: Array, y: Array) -> Forms:
    """For a whole network's task."""
    if task == "epochs":
        return over_epochs(forms_on(workload, "epoch", X, y))
    if task == "epoch":
        return {NAME: functools.partial(Network(workload).epoch, X, y)}
    net = Network(workload)
    call = (
        functools.partial(net.gradients, X, y)
        if task == "gradients"
        else functools.partial(net.predict, X)
    )
    return {named(NAME, n, len(X)): functools.partial(call, n) for n in chunk_sizes(len(X), "cpu")}


def can_do(workload: Workload) -> bool:
    return workload.activation in ACTIVATIONS and not workload.dropout
