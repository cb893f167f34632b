"""The cupy backend's side of the host: where arrays live, what waits, and which route runs."""

import itertools
import pickle
import sys
import weakref
from collections import Counter

import numpy as np
import pytest
import scipy.stats

import fastbp
from fastbp_kernels.cuda import engine, replay
from fastbp_kernels.cuda.codegen import compiler
from fastbp_kernels.engine import Rows

from ..helpers import Case, assert_close, assert_same_gradients, parameters

CASE = Case(loss="cross_entropy", rows=1000)
X, Y = CASE.data()
WANTED = CASE.reference().gradients(X, Y)

offline = pytest.mark.cuda_offline


@pytest.fixture(params=["simulator", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    if request.param == "simulator":
        request.getfixturevalue("simulator")
    return pytest.importorskip("cupy")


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
        network.fit(rows, cupy.asarray(Y), epochs=2)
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


class Foreign:
    """Another library's array. The view that it lends keeps it alive, as with DLPack."""

    def __init__(self, array):
        self.array = sys.modules["cupy"].asarray(array)
        self.__dlpack_device__ = self.array.__dlpack_device__

    def __dlpack__(self):
        view = self.array[...]
        view.lender = self
        return view


def test_foreign_device_arrays_come_in_without_a_copy(simulator):
    foreign = Foreign(X)
    assert_close(CASE.network("cupy").predict(foreign), CASE.reference().predict(X), 1e-5)
    assert simulator.calls["pinned upload"] == 0
    assert foreign.array.data.ptr in simulator.last_use


def test_a_foreign_array_lives_until_queued_work_has_read_it(simulator):
    ops, foreign = fastbp.get_backend("cupy"), Foreign(X)
    alive, D = weakref.ref(foreign), ops.delta(foreign, foreign, "tanh")
    del foreign
    assert alive()
    D.get()
    ops.delta(D, D, "tanh")
    assert not alive()


def test_a_call_that_has_waited_keeps_no_foreign_array(simulator):
    foreign = Foreign(X)
    alive = weakref.ref(foreign)
    CASE.network("cupy").predict(foreign)
    del foreign
    assert not alive()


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
def test_device_memory_does_not_grow_with_host_rows(simulator):
    network, peaks = CASE.network("cupy"), []
    for copies in (2, 20):
        rows, labels = np.tile(X, (copies, 1)), np.tile(Y, copies)
        simulator.capacity = simulator.live_bytes + 200_000 + 4 * copies
        simulator.peak_bytes = 0
        assert_same_gradients(network.gradients(rows, labels), WANTED, 1e-5)
        network.predict(rows)
        peaks.append(simulator.peak_bytes)
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("card", ["simulator", pytest.param("interpreted", marks=offline)])
@pytest.mark.parametrize("batch_size", [100, 600])
def test_training_on_more_rows_than_the_card_holds(request, monkeypatch, card, batch_size):
    gpu = request.getfixturevalue(card)

    def trained():
        network = CASE.network("cupy")
        network.fit(X, Y, epochs=1, batch_size=batch_size, sample_weight=CASE.sample_weight())
        return parameters(network)

    wanted = trained()
    gpu.calls.clear()
    monkeypatch.setattr(sys.modules["fastbp_kernels.cuda.card"].Card, "free_bytes", lambda card: 0)
    assert_close(trained(), wanted, 1e-5)
    assert gpu.calls["pinned upload"] >= 12


def test_the_shuffle_is_even_and_the_same_on_the_card_and_the_host(cupy):
    shuffler = CASE.network("cupy")._model.engine
    on_card = shuffler.permutation(Rows(cupy.asarray(X)), seed=2**61)
    assert on_card.get().tolist() == shuffler.permutation(Rows(X), seed=2**61).tolist()
    orders = Counter(tuple(shuffler.permutation(Rows(X[:4]), seed)) for seed in range(2400))
    assert set(orders) == set(itertools.permutations(range(4)))
    assert scipy.stats.chisquare(list(orders.values())).pvalue > 0.01


@pytest.mark.parametrize("card", ["simulator", pytest.param("interpreted", marks=offline)])
def test_an_epoch_waits_for_the_card_once(request, monkeypatch, card):
    gpu = request.getfixturevalue(card)
    monkeypatch.setattr(replay, "MOST_STEPS", 2)
    network, reference, counts = CASE.network("cupy"), CASE.reference(), []
    for epochs in (1, 1, 3):
        gpu.calls.clear()
        for each in (network, reference):
            options = {"batch_size": 21, "shuffle": False, "sample_weight": X[:100, 0] ** 2}
            each.fit(X[:100], Y[:100], epochs=epochs, **options)
        counts.append(gpu.calls.copy())
    assert counts[2]["synchronise"] - counts[1]["synchronise"] == 2
    assert_close(parameters(network), parameters(reference), 1e-5)
    # Either route is replayed, and later calls find the graphs of the first.
    assert [(count["capture"], count["graph"]) for count in counts] == [(2, 3), (0, 3), (0, 9)]
    assert counts[2]["gemm"] == counts[2]["elementwise"] == counts[2]["fused"] == 0


def test_running_out_of_memory_leaves_the_network_whole(simulator):
    network = CASE.network("cupy")
    before, simulator.capacity = pickle.dumps(network), simulator.live_bytes + 5000
    for call in (network.gradients, network.fit):
        with pytest.raises(MemoryError, match=r"GPU 0 \(Simulator\) is out of memory"):
            call(X, Y)
    assert pickle.dumps(network) == before


def test_device_picks_the_card(simulator):
    network = CASE.network("cupy", device=1)
    assert network.weights[0].device_id == 1
    assert_same_gradients(network.gradients(X, Y), WANTED, 1e-5)
    network.fit(X, Y, epochs=1)
    network.biases[1] = [0, 1, 2]
    assert simulator.device == 0
    with pytest.raises(ValueError, match="X must be on GPU 1, got one on GPU 0"):
        network.predict(sys.modules["cupy"].asarray(X))
    with pytest.raises(ValueError, match="device must be below 2"):
        CASE.network("auto", device=2)


def test_a_pickle_opens_with_no_gpu(simulator, monkeypatch):
    stored = pickle.dumps(CASE.network("cupy", device=1))
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_same_gradients(pickle.loads(stored).gradients(X, Y), WANTED, 1e-5)


@pytest.mark.parametrize(
    ("capability", "precision", "compute"),
    [
        (90, "full", "PEDANTIC"),
        (90, "tf32", "FAST_TF32"),
        (90, "bf16", "FAST_16BF"),
        (75, "bf16", "PEDANTIC"),
    ],
)
def test_cublas_is_told_the_precision(simulator, capability, precision, compute):
    simulator.capability = capability
    network = fastbp.Network([300, 2], backend="cupy", precision=precision)
    simulator.compute_types.clear()
    network.gradients(np.ones((2, 300)), np.ones((2, 2)))
    assert simulator.compute_types == {f"32F_{compute}"}


@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 3e-3), ("bf16", 3e-2)])
def test_lower_precision_is_close_but_not_the_same(fused_gpu, precision, tolerance):
    network = CASE.network(fused_gpu, precision=precision)
    g = network.gradients(X[:100], Y[:100])
    wanted = CASE.reference().gradients(X[:100], Y[:100])
    assert network.route().name == "fused"
    assert_same_gradients(g, wanted, tolerance)
    assert abs(parameters(g) - parameters(wanted)).max() > 1e-6


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_fused_fourier_phases_are_not_rounded(fused_gpu, precision):
    layers, points = [fastbp.Fourier(2, 8, scale=100), 1], X[:40, :2]
    network = fastbp.Network(layers, seed=0, backend=fused_gpu, precision=precision)
    assert_close(network.predict(points), network.to("numpy").predict(points), 1e-3)


def test_cublas_computes_fourier_phases_in_full(simulator):
    simulator.capability = 90
    network = fastbp.Network([fastbp.Fourier(2, 300), 2], backend="cupy", precision="bf16")
    simulator.compute_types.clear()
    network.predict(np.ones((2, 2)))
    assert simulator.compute_types == {"32F_PEDANTIC", "32F_FAST_16BF"}


def test_a_cpu_computes_in_full_precision():
    assert_same_gradients(CASE.network("numba", precision="bf16").gradients(X, Y), WANTED, 1e-5)


def test_fused_sums_are_deterministic(fused_gpu):
    network = CASE.network(fused_gpu)
    assert [network.route(task).name for task in ("gradients", "predict", "fit")] == ["fused"] * 3
    assert_same_gradients(network.gradients(X, Y), network.gradients(X, Y), 0)


@offline
def test_reasons_for_the_per_layer_route(interpreted, monkeypatch):
    def reason(layers, **options):
        route = fastbp.Network(layers, backend="cupy", **options).route()
        assert route.name == "per-layer"
        return route.reason

    assert "not float64" in reason([4, 4], dtype="float64")
    assert "too many to keep on chip" in reason([784, 128, 10])
    monkeypatch.setattr(compiler, "build", lambda *_: compiler.Binary(b"", 300_000, 0))
    assert "300,000 bytes of shared memory, of 232,448" in reason([4, 5])
    monkeypatch.setattr(compiler, "build", lambda *_: compiler.Binary(b"", 0, 2000))
    assert "spills 2,000 bytes" in reason([4, 6])
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "Triton is not installed" in reason([4, 7])


def test_an_older_card_takes_the_per_layer_route(simulator):
    assert CASE.network("auto").route() == (
        "per-layer",
        "the fused kernels need sm_80 or later, not sm_75",
    )


@offline
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tile_math.tanh", "tl.exp", "disagrees with the reference"),
        ("tile_math.tanh", "float('nan') * tl.exp", "disagrees with the reference"),
        ("tile_math.split_dot", "tl.no_such_thing", "the fused kernel failed"),
    ],
)
def test_a_kernel_that_fails_its_first_use_is_not_used(interpreted, old, new, message):
    interpreted.sabotage = lambda source: source.replace(old, new)
    network = CASE.network("cupy")
    with pytest.warns(RuntimeWarning, match=message):
        assert_same_gradients(network.gradients(X, Y), WANTED, 1e-5)
    with pytest.warns(RuntimeWarning, match=message):
        assert_close(network.predict(X), CASE.reference().predict(X), 1e-5)
    assert message in network.route().reason
    interpreted.calls.clear()
    CASE.network("cupy").gradients(X, Y)
    assert interpreted.calls["fused"] == 0
