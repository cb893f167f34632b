"""The matrices of L-BFGS and BFGS, against their textbook forms, and what BFGS is for."""

import pickle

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


def matrix_of(network):
    """BFGS's H, from the upper triangle by columns that the file format gives."""
    triangle, scale = network._model.progress.inverse_hessian
    lower = np.zeros((len(parameters(network)),) * 2)
    lower[np.tril_indices_from(lower)] = triangle
    return scale * (lower + np.tril(lower, -1).T)


def test_bfgs_keeps_a_positive_definite_matrix_that_meets_the_secant_equation():
    (path, _), network = path_of(fastbp.BFGS(), 25), CASE.network("numpy", "float64")
    changes = np.diff(path, axis=0)
    for (s, y), (_, gradient), (next_step, _) in zip(changes, path[1:], changes[1:], strict=False):
        network.fit(X, Y, epochs=1, optimizer=fastbp.BFGS())
        H = matrix_of(network)
        assert_close(H @ y, s, 1e-8)
        assert np.linalg.eigvalsh(H).min() > 0
        assert_along(next_step, -H @ gradient)


def test_bfgs_converges_superlinearly_on_a_convex_cost():
    """As the Broyden family does: each error is an ever smaller share of the one before it."""
    network, errors = fastbp.Network([3, 1], dtype="float64", seed=0), []
    rows = np.float64(X) * [1, 10, 0.1]
    best = np.linalg.lstsq(np.column_stack([rows, np.ones(len(X))]), np.float64(Y[:, 0]))[0]

    def note(history):
        errors.append(np.linalg.norm(parameters(network) - best))
        return errors[-1] < 1e-9

    assert network.fit(rows, Y, epochs=30, optimizer=fastbp.BFGS(), callback=note).stopped_early
    assert max(errors[-1] / errors[-2], errors[-2] / errors[-3]) < 0.1


def test_bfgs_on_separable_classes_leaves_a_network_that_opens():
    network = fastbp.Network([3, 4, 1], "tanh", "logistic", dtype="float64", seed=0)
    history = network.fit(X, X[:, 0] > 0, epochs=2000, optimizer=fastbp.BFGS())
    assert history.loss[-1] < 1e-100
    assert np.array_equal(parameters(pickle.loads(pickle.dumps(network))), parameters(network))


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
