"""All that a call takes is released when it returns, with no help from the collector."""

import gc
import weakref

import numpy as np
import psutil
import pytest

import fastbp
from fastbp.schedules import Cosine
from fastbp.sklearn import MLPRegressor

from ..on_disk import Recorded

LAYERS = [64, 4, 1]


def network():
    return fastbp.Network(LAYERS, seed=0, backend="numba")


def failing(X, y, path):
    def interrupt(history):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fastbp.Ensemble(network(), 2).fit(X, y, callback=interrupt)


CALLS = {
    "fit": lambda X, y, path: network().fit(X, y, epochs=3, validation=(X, y), patience=2),
    "checkpoint": lambda X, y, path: network().fit(
        X, y, epochs=2, checkpoint=path, optimizer=fastbp.Adam(Cosine(0.1, 2))
    ),
    "chunks": lambda X, y, path: network().fit([(X, y, y * y)], epochs=2, checkpoint=path),
    "L-BFGS": lambda X, y, path: network().fit(X, y, epochs=2, optimizer=fastbp.LBFGS()),
    "ensemble": lambda X, y, path: fastbp.Ensemble(network(), 2).fit(
        X, y, epochs=2, validation_rows=[[0], [1]], callback=lambda histories: None
    ),
    "estimator": lambda X, y, path: MLPRegressor(hidden_layer_sizes=[4]).partial_fit(X, y),
    "failure": failing,
}


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("name", CALLS)
def test_the_rows_are_let_go(name, tmp_path):
    X = np.random.default_rng(0).random((5000, 64), np.float32).copy(order="F")
    reference = weakref.ref(X)
    CALLS[name](X, X[:, 0].copy(), tmp_path / "checkpoint")
    del X
    assert reference() is None


@pytest.mark.usefixtures("no_collector")
@pytest.mark.skipif(not psutil.POSIX, reason="counts file descriptors")
def test_a_temporary_copy_is_closed():
    X, net = Recorded(np.ones((140_000, 64), np.float32)), network()
    net.fit(X.array[:9], np.ones(9), epochs=1)
    before = psutil.Process().num_fds()
    net.fit(X, np.ones(140_000), epochs=1, batch_size=4096)
    assert psutil.Process().num_fds() == before
