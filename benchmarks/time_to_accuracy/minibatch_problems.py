"""Problems for steps on minibatches, in float32. A seed draws the first weights and the
shuffles."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import fastbp
from fastbp.schedules import Cosine, WarmUp
from fastbp_kernels.aliases import Array

WARM_UP = 0.03
"""The share of a run for which the rate rises. It then falls to zero along a cosine."""


class Problem(NamedTuple):
    layers: list[Any]
    activation: str
    loss: Any
    train: tuple[Array, Array]
    test: tuple[Array, Array]
    batch: int
    epochs: int
    """Of Adam's full run."""

    def network(self, seed: int) -> fastbp.Network:
        return fastbp.Network(self.layers, self.activation, self.loss, seed=seed, backend="numba")

    def fit(self, network: fastbp.Network, kind: Any, rate: float, epochs: int) -> None:
        optimizer = kind(WarmUp(Cosine(rate, epochs), WARM_UP * epochs))
        settings: dict[str, Any] = {"batch_size": self.batch, "progress_bar": False}
        network.fit(*self.train, epochs=epochs, optimizer=optimizer, **settings)

    def error(self, network: fastbp.Network) -> float:
        """On fresh rows: the share that is misclassified, or else relative to the spread of y."""
        predictions, y = network.predict(self.test[0]), self.test[1]
        if self.loss == "cross_entropy":
            return float(np.mean(predictions.argmax(axis=1) != y))
        return float(np.linalg.norm(predictions - y) / np.linalg.norm(y - y.mean(axis=0)))


def cut(X: Array, y: Array, count: int) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    X, y = X.astype(np.float32), y.astype(np.float32) if y.dtype.kind == "f" else y
    return (X[:count], y[:count]), (X[count:], y[count:])


def field() -> Problem:
    """The distance from a rippled torus."""
    X = np.random.default_rng(0).uniform(-1, 1, (150_000, 3))
    torus = np.hypot(np.hypot(X[:, 0], X[:, 1]) - 0.6, X[:, 2]) - 0.25
    y = (torus + 0.05 * np.sin(7 * X).prod(axis=1))[:, None]
    return Problem([3, 64, 64, 64, 1], "tanh", "squared_error", *cut(X, y, 131_072), 4096, 480)


def surrogate() -> Problem:
    """Four smooth functions of ten inputs."""
    random = np.random.default_rng(0)
    X = random.uniform(-1, 1, (80_000, 10))
    a, b, c, d, e, f = (X @ (0.7 * random.standard_normal((10, 6)))).T
    bump, step = np.exp(-c * c) + d * a / 3, np.tanh(3 * X[:, 0] * X[:, 1] + c)
    y = np.column_stack([np.sin(a) * b, bump, np.log1p((e + f) ** 2), step])
    return Problem([10, 64, 64, 64, 4], "gelu", "squared_error", *cut(X, y, 65_536), 1024, 320)


def helmholtz() -> Problem:
    """∇²u + u = q on [−1, 1]², for u = sin πx sin 4πy. The last layer makes u zero on the edge."""
    X = np.random.default_rng(0).uniform(-1, 1, (80_000, 2))
    u = np.sin(np.pi * X * [1, 4]).prod(axis=1, keepdims=True)
    train, test = cut(X, (1 - 17 * np.pi**2) * u, 65_536)[0], cut(X, u, 65_536)[1]
    edge = fastbp.Formula(lambda xp, row: [row.a[0] * (1 - row.x[0] ** 2) * (1 - row.x[1] ** 2)])
    loss = fastbp.RowLoss(
        lambda xp, row: 0.5 * (row.d2a[0, 0, 0] + row.d2a[0, 1, 1] + row.a[0] - row.y[0]) ** 2
    )
    return Problem([2, 96, 96, 96, 96, 1, edge], "tanh", loss, train, test, 1024, 100)


def photograph() -> Problem:
    """The colours of the portrait that comes with Matplotlib, from Fourier features of a place."""
    from matplotlib import cbook, pyplot

    picture = (
        pyplot.imread(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))[::2, ::2]
        / 255
    )
    X = np.indices(picture.shape[:2]).reshape(2, -1).T / len(picture)
    order = np.random.default_rng(0).permutation(len(X))
    rows = cut(X[order], picture.reshape(-1, 3)[order], 65_536)
    return Problem([fastbp.Fourier(2, 64), 128, 128, 3], "relu", "squared_error", *rows, 1024, 100)


def letter(path: Path) -> Problem:
    """David J. Slate's letters, from an .npz file of X and y."""
    with np.load(path) as stored:
        train, test = cut(stored["X"], stored["y"], 16_000)
    layers = [fastbp.Scaled(train[0]), 128, 128, 26]
    return Problem(layers, "relu", "cross_entropy", train, test, 128, 40)


MINIBATCH_PROBLEMS: dict[str, Callable[..., Problem]] = {
    problem.__name__: problem for problem in (field, surrogate, helmholtz, photograph, letter)
}
