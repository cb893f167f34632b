"""The problems. A seed draws only the first weights, so a peer compiles once for all seeds."""

import runpy
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import qmc

import fastbp
from fastbp_kernels.aliases import Array

from ..jobs import derivatives
from ..jobs.derivatives import DerivativeLoss


class Term(NamedTuple):
    """`weight` times the mean over some rows of a residual's loss, or else of the squared error."""

    X: Array
    y: Array
    weight: float = 1
    residual: DerivativeLoss | None = None


class Problem(NamedTuple):
    hidden: tuple[int, ...]
    terms: list[Term]
    test: tuple[Array, Array]
    """Other points, and the exact values there."""
    goal: float
    """The relative L2 error to reach."""
    limit: float
    """The seconds after which a run is given up."""

    def network(self, seed: int) -> fastbp.Network:
        layers: list[int | fastbp.Scaled] = [fastbp.Scaled(self.terms[0].X), *self.hidden, 1]
        return fastbp.Network(layers, "tanh", seed=seed, dtype="float64", backend="numba")

    def error(self, network: fastbp.Network) -> float:
        X, exact = self.test
        return float(np.linalg.norm(network.predict(X)[:, 0] - exact) / np.linalg.norm(exact))


def poisson() -> Problem:
    """∇²u = −2π² sin πx sin πy on the unit square, with u = 0 on its edge."""
    random = np.random.default_rng(0)
    inside, test, along = random.random((1000, 2)), random.random((5000, 2)), random.random(100)
    sides = np.vstack([np.column_stack([along, np.full(100, end)]) for end in (0, 1)])
    source = -2 * np.pi**2 * np.sin(np.pi * inside).prod(axis=1, keepdims=True)
    terms = [
        Term(inside, source, residual=derivatives.PROBLEMS["poisson"]),
        Term(np.vstack([sides, sides[:, ::-1]]), np.zeros((400, 1)), weight=100),
    ]
    return Problem((24, 24), terms, (test, np.sin(np.pi * test).prod(axis=1)), 1e-6, limit=12)


def burgers() -> Problem:
    """The equation of `examples/burgers.py` from x = −1 to 1, with 100 points where u is known."""
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "burgers.py"))
    inside = qmc.scale(qmc.LatinHypercube(2, rng=0).random(10_000), [-1, 0], [1, 1])
    start = np.column_stack([np.linspace(-1, 1, 50), np.zeros(50)])
    walls = np.column_stack([np.repeat([-1, 1], 25), np.tile(np.linspace(0.04, 1, 25), 2)])
    edge = np.vstack([start, walls])
    terms = [
        Term(inside, np.zeros((len(inside), 1)), residual=derivatives.PROBLEMS["burgers"]),
        Term(edge, -np.sin(np.pi * edge[:, :1]), weight=2),
    ]
    x, t = (
        grid.ravel() for grid in np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 0.99, 100))
    )
    test = np.column_stack([x, t]), example["exact"](x, t)
    return Problem((20,) * 4, terms, test, 1e-5, limit=50)


def borehole() -> Problem:
    """The flow of water through a borehole."""
    low = [0.05, 100, 63_070, 990, 63.1, 700, 1120, 9855]
    high = [0.15, 50_000, 115_600, 1110, 116, 820, 1680, 12_045]
    X = np.random.default_rng(0).uniform(low, high, (7000, 8))
    r_w, r, T_u, H_u, T_l, H_l, L, K_w = X.T
    log = np.log(r / r_w)
    flow = 2 * np.pi * T_u * (H_u - H_l) / (log * (1 + T_u / T_l) + 2 * L * T_u / (r_w**2 * K_w))
    flow /= flow.std()
    terms = [Term(X[:2000], flow[:2000, None])]
    return Problem((16, 16), terms, (X[2000:], flow[2000:]), 1e-4, limit=12)


PROBLEMS = {problem.__name__: problem for problem in (poisson, burgers, borehole)}
