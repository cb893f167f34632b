"""Under "auto", parameters live on the host, and each call goes to the backend that suits it."""

import platform
import sys

import numpy as np
import pytest

import fastbp
from fastbp import _dispatch
from fastbp.sklearn import MLPClassifier

from ..helpers import Case, assert_close, assert_same_gradients, parameters

CASE = Case(loss="cross_entropy", rows=520)
X, Y = CASE.data()
WANTED = CASE.reference().gradients(X, Y)
IN_ORDER = {"epochs": 2, "batch_size": 260, "shuffle": False}


@pytest.fixture
def small_jobs_repay(monkeypatch):
    """A job that really repays a card is too large to emulate."""
    for name in ("LEAST_WORK", "LEAST_WORK_IN_STEP", "WEIGHTS_FOR_A_COLUMN"):
        monkeypatch.setattr(_dispatch, name, 1)


def backend_of(network, task="gradients", **settings):
    return network.route(task, **settings).reason.split(",")[0].removeprefix("on ")


def test_small_jobs_on_host_arrays_touch_no_cuda(emulator):
    network = fastbp.Network([fastbp.Scaled(X), 64, 64, 3], loss="cross_entropy")
    network.step(network.gradients(X, Y), fastbp.Adam())
    network.predict(X[:1]), network.jacobian(X), network.fit([(X, Y)], epochs=1)
    fastbp.Ensemble(network, 2).fit(X, Y, epochs=1)
    fastbp.get_backend().forward(X, network.weights[0])
    assert not emulator.calls
    assert (type(network.weights[0]), network.backend) == (np.ndarray, "numba")


def test_only_work_that_repays_the_trip_goes_to_the_card(emulator):
    wide, narrow = fastbp.Network([100, 1000, 1000, 1]), fastbp.Network([100, 4, 1])
    assert [backend_of(wide, rows=rows) for rows in (1, 600, 2000)] == ["numba", "numba", "cupy"]
    assert backend_of(narrow, rows=10**8) == "numba"
    middling = fastbp.Network([10, 100, 100, 1])
    for batch_size, wanted in ((8, "numba"), (256, "cupy")):
        assert backend_of(middling, "fit", rows=10**6, batch_size=batch_size) == wanted


def test_with_no_card_the_route_says_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delenv("FASTBP_BACKEND", raising=False)
    reason = fastbp.Network([100, 400, 400, 1]).route(rows=10**6).reason
    assert reason.startswith("on numba, since the cupy backend needs CuPy")


@pytest.mark.usefixtures("small_jobs_repay")
def test_a_large_call_computes_on_the_card_and_leaves_the_network_on_the_host(emulator):
    network, reference = CASE.network("auto"), CASE.reference()
    view = network.weights[0]
    assert_same_gradients(network.gradients(X, Y), WANTED, 1e-5)
    assert_close(network.predict(X), reference.predict(X), 1e-5)
    for each in (network, reference):
        each.fit(X, Y, validation=(X, Y), patience=5, **IN_ORDER)
        each.fit(X[:9], Y[:9], epochs=1)  # On the CPU, from the state that the card has left.
        each.fit(X, Y, **IN_ORDER)
    assert emulator.calls["upload"]
    assert_close(view, reference.weights[0], 1e-5)


@pytest.mark.usefixtures("small_jobs_repay")
def test_a_callbacks_edits_reach_the_card(emulator):
    def trained(network):
        rows = X.copy()

        def edit(history):
            rows[:] *= 2
            network.weights[0] *= 0.5

        network.fit(rows, Y, callback=edit, **IN_ORDER)
        return parameters(network)

    assert_close(trained(CASE.network("auto")), trained(CASE.reference()), 1e-5)


@pytest.mark.usefixtures("small_jobs_repay")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_the_estimators_follow_the_same_rule(emulator, solver):
    options = {"max_iter": 2, "random_state": 0, "solver": solver, "batch_size": 260}
    ours, reference = (
        MLPClassifier([4], backend=backend, **options).fit(X, Y) for backend in ("auto", "numpy")
    )
    assert emulator.calls["upload"]
    assert_close(ours.coefs_[0], reference.coefs_[0], 1e-4)


def test_device_arrays_go_to_their_card(cupy, monkeypatch):
    monkeypatch.delenv("FASTBP_BACKEND", raising=False)
    network, rows = CASE.network("auto"), cupy.asarray(X[:20])
    got = network.gradients(rows, Y[:20])
    assert isinstance(got.weights[0], cupy.ndarray)
    assert_same_gradients(got, network.gradients(X[:20], cupy.asarray(Y[:20])), 1e-5)
    assert isinstance(fastbp.Ensemble(network, 2).predict(rows, each=True), cupy.ndarray)
    assert isinstance(fastbp.get_backend().delta(rows, rows, "tanh"), cupy.ndarray)

    before = parameters(network)
    network.step(got, fastbp.SGD(1))
    assert_close(parameters(network), before - parameters(got), 1e-6)
    network.biases[1] = cupy.arange(3)
    assert network.biases[1].tolist() == [0, 1, 2]


@pytest.mark.usefixtures("small_jobs_repay")
@pytest.mark.parametrize("is_open", [False, True])
def test_a_full_card_means_the_cpu(emulator, is_open):
    import cupy

    network, reference, blocks = CASE.network("auto"), CASE.reference(), []
    if is_open:
        network.predict(X)
    cupy.get_default_memory_pool().free_all_blocks()
    emulator.capacity = emulator.used_bytes
    while cupy.get_default_memory_pool().free_bytes():
        blocks.append(cupy.empty(512, "u1"))
    assert_same_gradients(network.gradients(X, Y), WANTED, 1e-5)
    assert_close(network.fit(X, Y, **IN_ORDER).loss, reference.fit(X, Y, **IN_ORDER).loss, 1e-5)
    with pytest.raises(MemoryError):
        CASE.network("cupy").gradients(X, Y)


def test_on_apple_silicon_large_products_go_to_numpy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delenv("FASTBP_BACKEND", raising=False)
    case = Case((1100, 1100, 2), rows=512)
    wide, narrow, (rows, y) = case.network("auto"), CASE.network("auto"), case.data()
    assert backend_of(wide, rows=512) == "numba"

    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(_dispatch, "is_accelerate", lambda: True)
    assert [backend_of(wide, rows=count) for count in (8, 512)] == ["numba", "numpy"]
    assert backend_of(wide, "fit", rows=10**4, batch_size=32) == "numba"
    assert backend_of(narrow, rows=10**6) == "numba"
    on_numpy = case.network("numpy")
    assert wide.fit(rows, y, epochs=1, batch_size=None) == on_numpy.fit(
        rows, y, epochs=1, batch_size=None
    )
    assert np.array_equal(wide.predict(rows), on_numpy.predict(rows))
