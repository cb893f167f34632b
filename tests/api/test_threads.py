"""One network, shared by threads while it trains."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fastbp._calls import predictions

from ..helpers import Case, parameters

CASE = Case((5, 40, 3), rows=300)
X, Y = CASE.data()


def in_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result(timeout=60)


class Interrupted:
    """Rows that let an epoch be committed between the first two reads of them."""

    def __init__(self, network):
        self.shape, self.dtype, self.network, self.reads = X.shape, X.dtype, network, 0

    def __getitem__(self, rows):
        self.reads += 1
        if self.reads == 2:
            in_another_thread(lambda: self.network.fit(X, Y, epochs=1))
        return X[rows]


@pytest.mark.parametrize("into", [None, np.empty((300, 3), np.float32)])
def test_a_prediction_that_an_epoch_interrupts_is_of_one_set_of_weights(monkeypatch, into):
    network = CASE.network("numpy")
    monkeypatch.setattr(network._model.engine, "chunk_rows", 100)
    monkeypatch.setattr(predictions, "WRITTEN_ELEMENTS", 300)
    before, got = network.predict(X), network.predict(Interrupted(network), out=into)
    assert np.array_equal(got, network.predict(X))
    assert not np.array_equal(got, before)


def test_a_second_trainer_waits_and_callbacks_may_use_the_network():
    network, in_turn = CASE.network("numba"), CASE.network("numba")

    def callback(history):
        assert np.array_equal(in_another_thread(network.predict, X), network.predict(X))
        network.assign(network)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: network.fit(X, Y, epochs=5, callback=callback), range(2)))
    in_turn.fit(X, Y, epochs=10)
    assert np.array_equal(parameters(network), parameters(in_turn))


def test_other_threads_predict_with_no_trial_point_but_may_share_the_objective():
    network = CASE.network("numpy")
    accepted = [network.predict(X)]

    def objective():
        assert np.array_equal(in_another_thread(network.predict, X), accepted[-1])
        gradients = in_another_thread(network.gradients, X, Y)
        assert gradients.loss == network.gradients(X, Y).loss
        return gradients

    network.minimize(objective, steps=4, callback=lambda _: accepted.append(network.predict(X)))
    assert len(accepted) == 5


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_or_a_pickle_in_the_middle_of_an_epoch_trains_on_from_the_last():
    network, wanted = CASE.network("numpy"), CASE.network("numpy")
    wanted.fit(X, Y, epochs=1)
    is_within, may_go_on = threading.Event(), threading.Event()

    def chunks():
        is_within.set()
        may_go_on.wait(60)
        yield X, Y

    def trains_as_wanted(copy):
        copy.fit(X, Y, epochs=1)
        return np.array_equal(parameters(copy), parameters(wanted))

    trainer = threading.Thread(target=lambda: network.fit(chunks(), epochs=1))
    trainer.start()
    is_within.wait(60)
    if not (child := os.fork()):
        try:
            os._exit(int(not trains_as_wanted(network)))
        finally:
            os._exit(1)
    stored = pickle.dumps(network)
    may_go_on.set()
    trainer.join()
    assert os.waitpid(child, 0)[1] == 0
    assert trains_as_wanted(pickle.loads(stored))
