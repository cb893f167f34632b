"""What is measured."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import fastbp
from fastbp_kernels.aliases import Array

TASKS = ("gradients", "epoch", "predict")
EPOCHS = 10
"""In the task "epochs". For fastbp they are one call of `fit`, as users run them."""

LOSSES = ("squared_error", "logistic", "cross_entropy")
LEARNING_RATE = 1e-3
OWN_ROWS = 65_536
"""For a network of the user's own, unless they say otherwise."""


class Problem(NamedTuple):
    X: Array
    y: Array
    weights: list[Array]
    biases: list[Array]


@dataclass(frozen=True)
class Workload:
    name: str
    layers: tuple[int, ...]
    activation: str
    loss: str
    rows: int
    batch: int
    dtype: str = "float32"
    precision: str = "full"
    dropout: float = 0.0
    data: Path | None = None
    """An .npz file whose first rows of `X` and `y` are used instead of random ones."""

    def network(self, backend: str, **options: Any) -> fastbp.Network:
        settings: dict[str, Any] = {"dtype": self.dtype, "precision": self.precision, "seed": 0}
        settings |= options
        return fastbp.Network(self.layers, self.activation, self.loss, backend=backend, **settings)

    def problem(self) -> Problem:
        """The same rows and initial parameters in every process."""
        X, y = self._random_rows() if self.data is None else self._stored_rows(self.data)
        network = self.network("numpy")
        return Problem(X, y, list(network.weights), list(network.biases))

    def _stored_rows(self, path: Path) -> tuple[Array, Array]:
        with np.load(path) as stored:
            X, y = stored["X"][: self.rows], stored["y"][: self.rows]
        if self.loss == "cross_entropy":
            return np.ascontiguousarray(X, self.dtype), y.astype(np.int64, casting="same_kind")
        return np.ascontiguousarray(X, self.dtype), y.reshape(len(y), -1).astype(self.dtype)

    def _random_rows(self) -> tuple[Array, Array]:
        random, n_out = np.random.default_rng(0), self.layers[-1]
        X = random.standard_normal((self.rows, self.layers[0]), np.float32)
        X = X.astype(self.dtype, copy=False)
        y: Array
        if self.loss == "cross_entropy":
            y = random.integers(n_out, size=self.rows)
        elif self.loss == "logistic":
            y = random.integers(2, size=(self.rows, n_out)).astype(self.dtype)
        else:
            y = random.standard_normal((self.rows, n_out)).astype(self.dtype)
        return X, y

    def flops(self, task: str) -> int:
        """The floating-point operations of the products alone. The first layer needs no D W."""
        sizes = [n_in * n_out for n_in, n_out in pairwise(self.layers)]
        if task == "epochs":
            return EPOCHS * self.flops("epoch")
        if task not in TASKS:  # A single operation, on the first layer.
            return 0 if task == "delta" else 2 * self.rows * sizes[0]
        return 2 * self.rows * (sum(sizes) if task == "predict" else 3 * sum(sizes) - sizes[0])

    def describe(self) -> str:
        layers, noun = "-".join(map(str, self.layers)), "row" if self.rows == 1 else "rows"
        return f"{layers} {self.activation} {self.dtype}, {self.rows:,} {noun}"


NARROW = (
    Workload("logistic", (20, 32, 1), "sigmoid", "logistic", 262_144, 256),
    Workload("tiny", (4, 32, 16, 4), "tanh", "squared_error", 262_144, 64),
    Workload("tabular", (54, 64, 64, 7), "relu", "cross_entropy", 131_072, 256),
    Workload("field", (3, 64, 64, 64, 1), "tanh", "squared_error", 131_072, 4096),
)
STANDARD = (
    *NARROW,
    Workload("mnist", (784, 128, 10), "relu", "cross_entropy", 16_384, 128),
    Workload("wide", (512, 1024, 1024, 10), "relu", "cross_entropy", 4096, 512),
)
OPTIONS = (
    replace(NARROW[2], name="tabular-dropout", dropout=0.2),
    replace(NARROW[2], name="tabular-gelu", activation="gelu"),
)
"""Variants that are timed only for an epoch."""
NAMED = {workload.name: workload for workload in STANDARD + OPTIONS}


def drawn(count: int, seed: int) -> list[Workload]:
    """Widths to 2,048 and rows to a million, both log-uniform, and depths to 8.

    Draws of over 200 GFLOP, or whose activations would fill 1 GB in a peer, are drawn again.
    """
    random = np.random.default_rng(seed)

    def log_uniform(most: int) -> int:
        return round(math.exp(random.uniform(0, math.log(most))))

    workloads: list[Workload] = []
    while len(workloads) < count:
        layers = tuple(log_uniform(2048) for _ in range(random.integers(2, 10)))
        losses = list(LOSSES)[: 3 if layers[-1] > 1 else 2]
        activation, loss, dtype = (
            str(random.choice(options))
            for options in (["relu", "tanh", "sigmoid"], losses, ["float32", "float64"])
        )
        rows = log_uniform(1_000_000)
        name = f"random{len(workloads)}"
        workload = Workload(name, layers, activation, loss, rows, min(rows, 256), dtype)
        if workload.flops("gradients") < 2e11 and 8 * rows * sum(layers) < 1e9:
            workloads.append(workload)
    return workloads
