"""`fit(average=)` against a weighted mean of every step's weights, taken by hand."""

import pickle

import numpy as np
import pytest
import scipy.sparse

import fastbp

from ..helpers import Case, assert_close, parameters

CASE = Case(rows=24)
X, Y = CASE.data()
IN_ORDER = {"batch_size": 8, "shuffle": False, "optimizer": fastbp.AdamW(0.05, clip_norm=1)}


def averaged_by_hand(network, X, y, epochs, optimizer, decay):
    visited = []
    for start in [*range(0, len(y), 8)] * epochs:
        network.step(network.gradients(X[start : start + 8], y[start : start + 8]), optimizer)
        visited.append(parameters(network))
    return np.average(visited, axis=0, weights=decay ** np.arange(len(visited))[::-1])


@pytest.mark.parametrize("optimizer", [IN_ORDER["optimizer"], fastbp.SGD(0.1)], ids=["Adam", "SGD"])
def test_the_network_ends_on_the_average_which_is_what_is_validated(every_route, optimizer):
    network, options = CASE.network(every_route), IN_ORDER | {"optimizer": optimizer}
    history = network.fit(X, Y, epochs=3, average=0.8, validation=(X, Y), **options)
    wanted = averaged_by_hand(CASE.reference(), X, Y, 3, optimizer, 0.8)
    assert_close(parameters(network), wanted, 1e-5)
    assert_close(history.validation_loss[-1], network.gradients(X, Y).loss, 1e-5)


@pytest.mark.parametrize("optimizer", [fastbp.Adam(0.05), fastbp.SGD(0.1)], ids=["Adam", "SGD"])
def test_a_table_that_is_updated_lazily(optimizer):
    rows = scipy.sparse.random_array((24, 70_000), density=1e-4, rng=0).tocsr()
    network, reference = (
        fastbp.Network([70_000, 4, 3], seed=0, backend=b) for b in ("numba", "numpy")
    )
    before = parameters(network)
    network.fit(rows, Y, epochs=2, average=0.8, **IN_ORDER | {"optimizer": optimizer})
    wanted = averaged_by_hand(reference, rows, Y, 2, optimizer, 0.8)
    assert_close(parameters(network) - before, wanted - before, 1e-4)


def test_it_carries_on_through_calls_files_and_checkpoints(tmp_path):
    options = {"batch_size": 8, "average": 0.9, "validation": (X, Y)}
    unbroken, network = CASE.network("numba"), CASE.network("numba")
    wanted = unbroken.fit(X, Y, epochs=6, **options)
    network.fit(X, Y, epochs=1, **options)
    network = pickle.loads(pickle.dumps(network))
    network.fit(X, Y, epochs=2, checkpoint=tmp_path / "run", **options)
    network = fastbp.load(tmp_path / "run", "numba")
    assert network.fit(X, Y, epochs=3, **options).validation_loss == wanted.validation_loss[3:]
    assert np.array_equal(parameters(network), parameters(unbroken))
    with pytest.raises(ValueError, match=r"its average is 0\.9, not None"):
        CASE.network("numba").fit(X, Y, checkpoint=tmp_path / "run", **options | {"average": 0})


def test_patience_keeps_the_best_average_in_an_ensemble_too():
    options = IN_ORDER | {"average": 0.5, "validation": (X[:9], Y[9:18]), "patience": 3}
    ensemble = fastbp.Ensemble([CASE.network("numba")] * 2)
    _, history = ensemble.fit(X, Y, epochs=50, **options)
    assert history.reason == "patience"
    wanted = averaged_by_hand(
        CASE.reference(), X, Y, history.best_epoch + 1, options["optimizer"], 0.5
    )
    assert_close(parameters(ensemble.members[1]), wanted, 1e-5)


def test_what_is_frozen_is_what_training_uses_and_an_edit_of_the_rest_is_refused():
    network, options = CASE.network("numba"), {"epochs": 1, "average": 0.9}
    network.fit(X, Y, epochs=2, average=0.9, **IN_ORDER)
    network.frozen, network.weights[0] = 1, np.ones((9, 5))
    network.fit(X, Y, **options)
    assert (network.weights[0] == 1).all()

    network.weights[1] *= 0.999
    wanted, before = network.gradients(X, Y).loss, parameters(network)
    with pytest.raises(ValueError, match=r"edited since an epoch with average=.*restart=True"):
        network.fit(X, Y, **options)
    history = network.fit(X, Y, optimizer=fastbp.Adam(0), restart=True, **options)
    assert_close(history.loss, [wanted], 1e-6)
    assert np.array_equal(parameters(network), before)


def test_what_cannot_be_averaged():
    with pytest.raises(ValueError, match="average needs SGD, Adam or SOAP"):
        CASE.network("numpy").fit(X, Y, average=0.9, optimizer=fastbp.BFGS())
    with pytest.raises(ValueError, match="average must be at least 0 and below 1"):
        CASE.network("numpy").fit(X, Y, average=True)
