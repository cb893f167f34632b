import copy
import subprocess
import sys

import numpy as np
import pytest
from sklearn.datasets import load_digits

import fastbp

from ..helpers import Case, assert_close, parameters

CASE = Case()
X, Y = CASE.data()


def test_it_learns_the_digits(backend):
    X, y = load_digits(return_X_y=True)
    network = fastbp.Network([64, 32, 10], "relu", "cross_entropy", seed=0, backend=backend)
    history = network.fit(
        X[::2] / 16, y[::2], epochs=30, batch_size=64, optimizer=fastbp.Adam(0.01)
    )
    assert len(history.loss) == 30
    assert (network.predict(X[1::2] / 16).argmax(1) == y[1::2]).mean() > 0.93


def test_a_full_batch_is_one_step_of_descent(every_route):
    network = CASE.network(every_route)
    g, before = network.gradients(X, Y, l2=0.1), parameters(network)
    history = network.fit(X, Y, epochs=1, batch_size=None, optimizer=fastbp.SGD(0.5), l2=0.1)
    assert_close(parameters(network), before - 0.5 * parameters(g), 1e-6)
    assert_close(history.loss, [g.loss], 1e-6)


@pytest.mark.parametrize("batch_size", [1, 5, 24])
def test_a_shuffled_epoch_takes_each_row_once_with_its_own_target_and_weight(
    every_route, batch_size
):
    network = fastbp.Network.from_arrays([np.zeros((1, 25))], [[0]], backend=every_route, seed=0)
    targets, weights = np.arange(1.0, 26), np.arange(25) % 3 + 1
    history = network.fit(
        np.eye(25),
        targets,
        epochs=1,
        batch_size=batch_size,
        optimizer=fastbp.SGD(0),
        sample_weight=weights,
    )
    assert_close(history.loss, [np.average(targets**2 / 2, weights=weights)], 1e-6)


def test_shuffles_follow_the_seed_and_differ_from_epoch_to_epoch(backend):
    def trained(seed, *epochs):
        start = CASE.reference()
        network = fastbp.Network.from_arrays(
            start.weights, start.biases, backend=backend, seed=seed
        )
        for count in epochs:
            network.fit(X, Y, epochs=count, batch_size=4)
        return parameters(network)

    assert np.array_equal(trained(0, 3), trained(0, 3))
    assert np.array_equal(trained(0, 3), trained(0, 1, 0, 2))
    assert not np.array_equal(trained(0, 3), trained(1, 3))


def test_every_order_is_equally_likely():
    # Descent on a lone bias ends at a mean that weighs each target by its place in the order.
    counts = {}
    network = fastbp.Network([1, 1], backend="numba", seed=0)
    for _ in range(1200):
        network.biases[0] = [0]
        network.fit(
            np.zeros((3, 1)), [1, 10, 100], epochs=1, batch_size=1, optimizer=fastbp.SGD(0.5)
        )
        counts[network.biases[0][0]] = counts.get(network.biases[0][0], 0) + 1
    assert len(counts) == 6
    assert all(150 < count < 250 for count in counts.values())


def test_a_batch_that_weighs_nothing_is_harmless(every_route):
    network, other = CASE.network(every_route), CASE.network(every_route)
    options = {"epochs": 1, "batch_size": 20, "optimizer": fastbp.SGD(0.1), "shuffle": False}
    network.fit(X, Y, sample_weight=np.arange(len(X)) >= 20, **options)
    # The other rows have all of the weight, so each counts for that much more.
    other.fit(X[20:], Y[20:], **options | {"optimizer": fastbp.SGD(0.1 * 37 / 17)})
    assert_close(parameters(network), parameters(other), 1e-6)


@pytest.mark.parametrize("form", ["balanced", "sample_weight", "chunks", "one pass"])
def test_rows_too_rare_for_every_batch_count_as_often_as_their_weight(backend, form):
    # At so small a rate, an epoch adds up its batches' gradients.
    y = np.arange(1000) % 200 == 0
    rows, weights = np.zeros((1000, 1)), np.where(y, 199, 1)
    arguments = {
        "balanced": {"X": rows, "y": y, "class_weight": "balanced"},
        "sample_weight": {"X": rows, "y": y, "sample_weight": weights},
        "chunks": {"X": [(rows[y], y[y], weights[y]), (rows[~y], y[~y], weights[~y])]},
        "one pass": {"X": iter([(rows, y, weights)])},
    }[form]
    network = fastbp.Network.from_arrays(
        [[[0]]], [[np.log(1 / 3)]], loss="logistic", backend=backend, dtype="float64"
    )
    history = network.fit(epochs=1, batch_size=50, optimizer=fastbp.SGD(1e-9), **arguments)
    assert_close(network.biases[0] - np.log(1 / 3), [20 * 1e-9 * (0.5 - 0.25)], 1e-5)
    assert_close(history.loss, [-np.log(0.25 * 0.75) / 2], 1e-6)


def test_divergence_leaves_finite_weights(backend):
    network = Case(activation="identity").network(backend)
    with pytest.raises(
        FloatingPointError, match=r"diverged in epoch \d+.* lower the learning rate"
    ):
        network.fit(X, Y, epochs=100, batch_size=None, optimizer=fastbp.SGD(10))
    assert np.isfinite(parameters(network)).all()


@pytest.mark.parametrize("batch_size", [None, 10])
def test_epochs_that_nothing_watches_give_the_same_bits(batch_size):
    X, y = Case().data()
    options = {"epochs": 300, "batch_size": batch_size, "dropout": 0.1, "patience": 100}
    options |= {"validation": (X[:9], y[:9]), "sample_weight": Case().sample_weight()}
    options["optimizer"] = fastbp.Adam(fastbp.schedules.Cosine(0.01, 300))
    watched, unwatched = (Case().network("numba", "float64") for _ in range(2))
    assert unwatched.fit(X, y, **options) == watched.fit(
        X, y, callback=lambda history: None, **options
    )
    assert np.array_equal(parameters(unwatched), parameters(watched))


LARGE_CASE = Case((400, 700, 3), rows=20)
"""It has enough parameters for threads to share the check that they are finite."""


@pytest.mark.parametrize("place", [0, -1])
def test_overflow_anywhere_in_a_large_state_is_noticed(place):
    network, (X, y) = LARGE_CASE.network("numba"), LARGE_CASE.data()
    network.fit(X, y, epochs=1, batch_size=10)
    network = copy.copy(network)
    network._model.progress.state[1, place] = np.inf
    before = parameters(network)
    with pytest.raises(FloatingPointError):
        network.fit(X, y, epochs=1, batch_size=10)
    assert np.array_equal(parameters(network), before)


def test_a_large_network_trains_as_the_reference_does_over_several_calls():
    network, reference = LARGE_CASE.network("numba"), LARGE_CASE.reference()
    (X, y), options = LARGE_CASE.data(), {"epochs": 1, "batch_size": 10, "shuffle": False}
    options["optimizer"] = fastbp.SGD(0.001, momentum=0.9)
    for _ in range(3):
        network.fit(X, y, **options)
        # What a failed epoch leaves in the working copy must not reach the next one.
        with pytest.raises(ValueError, match="X must be finite"):
            network.fit(X * np.nan, y, **options)
    reference.fit(X, y, **options | {"epochs": 3})
    assert_close(parameters(network), parameters(reference), 1e-6)


NOTEBOOK = """
import sys, types, fastbp
from fastbp._training import progress_bar
kernel = types.SimpleNamespace(config={"IPKernelApp": {}})
sys.modules["IPython"] = types.SimpleNamespace(get_ipython=lambda: kernel)
sys.modules["ipykernel"], sys.modules["ipywidgets"], progress_bar.QUIET_SECONDS = kernel, None, 0
fastbp.Network([1, 1], backend="numpy").fit([[1]], [1], epochs=3)
"""


def test_a_notebook_without_widgets_gets_a_text_bar_and_no_warning():
    result = subprocess.run([sys.executable, "-c", NOTEBOOK], capture_output=True, text=True)
    assert "3/3" in result.stderr
    assert "Warning" not in result.stderr
