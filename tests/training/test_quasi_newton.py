"""The matrices of L-BFGS and BFGS, against their textbook forms, and what BFGS is for."""

import numpy as np
import pytest

import fastbp
from fastbp.sklearn import MLPRegressor

from ..helpers import Case, assert_close, parameters

CASE = Case((3, 4, 1), rows=60)
X, Y = CASE.data()


def path_of(optimizer, steps):
    """The parameters and the gradient after each iteration, and the network."""
    network, path = CASE.network("numpy", "float64"), []

    def note(history=None):
        path.append((parameters(network), parameters(network.gradients(X, Y))))

    note()
    network.fit(X, Y, epochs=steps, optimizer=optimizer, callback=note)
    return np.array(path), network


def assert_along(step, direction):
    assert_close(step / np.linalg.norm(step), direction / np.linalg.norm(direction), 1e-7)


def test_lbfgs_steps_along_the_product_of_its_last_updates():
    path, _ = path_of(fastbp.LBFGS(memory=3), 14)
    changes, identity = np.diff(path, axis=0), np.eye(path.shape[2])
    for i in range(1, len(changes)):
        s, y = changes[i - 1]
        H = identity * (s @ y) / (y @ y)
        for s, y in changes[max(0, i - 3) : i]:
            V = identity - np.outer(y, s) / (s @ y)
            H = V.T @ H @ V + np.outer(s, s) / (s @ y)
        assert_along(changes[i, 0], -H @ path[i, 1])


def test_bfgs_steps_as_the_self_scaled_broyden_update_of_a_full_matrix_does():
    path, _ = path_of(fastbp.BFGS(), 25)
    changes, n = np.diff(path, axis=0), path.shape[2]
    s, y = changes[0]
    H = np.eye(n) * (s @ y) / (y @ y)
    for (s, y), (_, gradient) in zip(changes, path, strict=False):
        assert_along(s, -H @ gradient)
        b, h = s @ np.linalg.solve(H, s) / (s @ y), y @ H @ y / (s @ y)
        a = b * h - 1
        rho = min(1, h * (1 - np.sqrt(a / (1 + a))))
        theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
        sigma, tau = 1 + theta * a, min(1, 1 / b)
        root = sigma ** (1 / (1 - n))
        tau = min(tau * root, sigma) if theta <= 0 else tau * min(root, 1 / theta)
        Hy = H @ y
        v = s / (s @ y) - Hy / (y @ Hy)
        mixed = (1 - theta) / sigma * (y @ Hy) * np.outer(v, v)
        H = (H - np.outer(Hy, Hy) / (y @ Hy) + mixed) / tau + np.outer(s, s) / (s @ y)


def test_bfgs_gains_digits_that_lbfgs_does_not():
    x = np.linspace(-1, 1, 100)[:, None]
    losses = [
        fastbp.Network([1, 12, 1], "tanh", seed=0, dtype="float64")
        .fit(x, np.sin(3 * x), epochs=500, optimizer=optimizer)
        .loss[-1]
        for optimizer in (fastbp.BFGS(), fastbp.LBFGS(50, tolerance=0))
    ]
    assert losses[0] < min(1e-9, losses[1] / 30)


def test_bfgs_counts_only_what_learns_and_refuses_a_large_network_at_once():
    network, rows = fastbp.Network([5000, 5, 1], "tanh", seed=0), np.ones((2, 5000)) / 5000
    with pytest.raises(ValueError, match=r"at most 20,000 parameters .* got 25,011.* use LBFGS"):
        network.fit(rows, [1, 1], optimizer=fastbp.BFGS())
    network.frozen, before = 1, network.weights[0].copy()
    assert network.fit(rows, [1, 1], optimizer=fastbp.BFGS()).loss[-1] < 1e-10
    assert np.array_equal(network.weights[0], before)


def test_a_copy_has_a_matrix_of_its_own():
    _, network = path_of(fastbp.BFGS(), 3)
    copies = network.to("numpy"), *fastbp.Ensemble([network]).members
    histories = [each.fit(X, Y, epochs=3, optimizer=fastbp.BFGS()) for each in (network, *copies)]
    assert histories[0] == histories[1] == histories[2]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_an_estimator_takes_bfgs():
    options = {"hidden_layer_sizes": [4], "activation": "tanh", "alpha": 0, "random_state": 0}
    model = MLPRegressor(optimizer=fastbp.BFGS(), **options).fit(X.astype("d"), np.tanh(X[:, 0]))
    assert model.score(X, np.tanh(X[:, 0])) > 1 - 1e-8
