"""The cupy backend's side of the host: where arrays live, and how they get to the card."""

import itertools
import pickle
import sys
from collections import Counter

import numpy as np
import pytest
import scipy.stats

import fastbp
from fastbp_kernels.cuda import engine
from fastbp_kernels.engine import Rows

from ..conftest import GPU, SM_90
from ..helpers import Case, assert_close, assert_same_gradients, parameters

CASE = Case(loss="cross_entropy", rows=1000)
X, Y = CASE.data()
WANTED = CASE.reference().gradients(X, Y)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(engine.CudaEngine, "most_in_chunk", 1024)
    monkeypatch.setattr(engine, "UPLOADED_ELEMENTS", 1)


def test_results_live_where_x_does(cupy):
    network, ops = CASE.network("cupy"), fastbp.get_backend("cupy")
    assert isinstance(network.weights[0], cupy.ndarray)
    for rows, kind in [(X, np.ndarray), (cupy.asarray(X), cupy.ndarray)]:
        for labels in (Y, cupy.asarray(Y)):
            g = network.gradients(rows, labels)
            assert_same_gradients(g, WANTED, 1e-5)
            results = [*g.weights, network.predict(rows), *network.trace(rows, labels).D]
            results += [*ops.reduce(rows, rows), ops.delta(rows, rows, "tanh")]
            assert {type(result) for result in results} == {kind}


def test_device_arrays_of_any_dtype_and_order(cupy):
    def trained(rows):
        network = CASE.network("cupy")
        network.fit(rows, cupy.asarray(Y), epochs=2, batch_size=400)
        return parameters(network)

    odd = cupy.asarray(X.T.astype(np.float64).copy()).T
    assert_same_gradients(CASE.network("cupy").gradients(odd, Y), WANTED, 1e-5)
    assert_close(trained(odd), trained(cupy.asarray(X)), 1e-6)


def test_a_cpu_backend_refuses_device_arrays(cupy):
    with pytest.raises(TypeError, match="X is on a GPU, but the backend is numba"):
        CASE.network("numba").predict(cupy.asarray(X))


@pytest.mark.usefixtures("small_chunks")
def test_host_rows_stream_in_chunks(cupy):
    case = CASE._replace(rows=3000)
    (X, y), network, weights = case.data(), case.network("cupy"), case.sample_weight()
    wanted = case.reference().gradients(X, y, sample_weight=weights)
    for rows in (np.asfortranarray(X, ">f8"), cupy.asarray(X)):
        assert_same_gradients(network.gradients(rows, y, sample_weight=weights), wanted, 1e-5)
        assert_close(network.predict(rows), case.reference().predict(X), 1e-5)


@pytest.mark.gpu
def test_pytorch_may_free_what_a_single_operation_reads():
    torch = pytest.importorskip("torch")
    ops = fastbp.get_backend("cupy")
    ops.delta(X, X, "identity")
    with torch.cuda.stream(side := torch.cuda.Stream()):
        rows = torch.tensor(X, device="cuda")
    side.synchronize()
    torch.cuda._sleep(100_000_000)
    D = ops.delta(rows, rows, "tanh")
    with torch.cuda.stream(side):
        del rows
        torch.full(X.shape, np.nan, device="cuda")
    assert_close(D, X / np.cosh(X) ** 2, 1e-5)


@pytest.mark.gpu
def test_pytorch_tensors_on_a_side_stream():
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        rows = torch.zeros(X.shape, device="cuda")
        source = torch.tensor(X, device="cuda")
        torch.cuda._sleep(100_000_000)
        rows += source
        assert_same_gradients(CASE.network("cupy").gradients(rows, Y), WANTED, 1e-5)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("cupy", ["sm_75", SM_90, GPU], indirect=True)
@pytest.mark.parametrize("batch_size", [200, 600])
def test_training_on_more_rows_than_the_card_holds(cupy, monkeypatch, batch_size):
    def trained():
        network = CASE.network("cupy")
        network.fit(X, Y, epochs=1, batch_size=batch_size, sample_weight=CASE.sample_weight())
        return parameters(network)

    wanted = trained()
    monkeypatch.setattr("fastbp_kernels.cuda.card.Card.free_bytes", lambda card: 0)
    assert isinstance(
        CASE.network("cupy")._model.engine.make_resident(Rows(X), gathers=True).X, np.ndarray
    )
    assert_close(trained(), wanted, 1e-5)


def test_the_shuffle_is_even_and_the_same_on_the_card_and_the_host(cupy):
    shuffler = CASE.network("cupy")._backend
    on_card = shuffler.permutation(cupy.asarray(X), seed=2**61)
    assert on_card.get().tolist() == shuffler.permutation(X, seed=2**61).tolist()
    orders = Counter(tuple(shuffler.permutation(X[:4], seed)) for seed in range(2400))
    assert set(orders) == set(itertools.permutations(range(4)))
    assert scipy.stats.chisquare(list(orders.values())).pvalue > 0.01


def test_device_picks_the_card(emulator):
    network = CASE.network("cupy", device=1)
    assert network.weights[0].device.id == 1
    assert_same_gradients(network.gradients(X, Y), WANTED, 1e-5)
    network.fit(X, Y, epochs=1, batch_size=500)
    network.biases[1] = [0, 1, 2]
    assert emulator.device == 0
    with pytest.raises(ValueError, match="X must be on GPU 1, got one on GPU 0"):
        network.predict(sys.modules["cupy"].asarray(X))
    with pytest.raises(ValueError, match="device must be below 2"):
        CASE.network("cupy", device=2)


def test_a_pickle_opens_with_no_gpu(emulator, monkeypatch):
    stored = pickle.dumps(CASE.network("cupy", device=1))
    assert pickle.loads(stored).backend == "cupy"
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_same_gradients(pickle.loads(stored).gradients(X, Y), WANTED, 1e-5)
