"""What the cupy backend waits for, keeps alive and gives back: streams, memory and kernels."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import weakref

import numpy as np
import pytest

import fastbp
from fastbp_kernels.cuda import engine, launches, replay, routing
from fastbp_kernels.cuda.codegen import elementwise

from ..conftest import SM_90, backend_name
from ..helpers import Case, assert_close, assert_same_gradients, parameters

CASE = Case(loss="cross_entropy", rows=100)
X, Y = CASE.data()
WANTED = CASE.reference().gradients(X, Y)
ONE_EPOCH = {"epochs": 1, "batch_size": 50, "shuffle": False}


@pytest.fixture
def pool(emulator):
    """CuPy's default pool, with nothing cached."""
    pool = pytest.importorskip("cupy").get_default_memory_pool()
    pool.free_all_blocks()
    return pool


@pytest.fixture(params=["sm_75", SM_90])
def either_route(request, emulator):
    backend_name(request)
    return emulator


CALLS = {
    "fit": lambda net, X: net.fit(X, Y, **ONE_EPOCH),
    "L-BFGS": lambda net, X: net.fit(X, Y, epochs=1, optimizer=fastbp.LBFGS()),
    "an ensemble": lambda net, X: fastbp.Ensemble([net, net]).fit(X, Y, **ONE_EPOCH),
    "gradients": lambda net, X: net.gradients(X, Y, inputs=True),
    "predict": lambda net, X: net.predict(X),
    "trace": lambda net, X: net.trace(X, Y),
    "assignment": lambda net, X: setattr(net, "biases", [X[:9, 0], X[:3, 0]]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_networks_work_is_done_when_its_call_returns(cupy, name):
    network, rows = CASE.network("cupy"), cupy.asarray(X)
    with cupy.cuda.Stream() as stream:
        CALLS[name](network, rows)
        assert stream.done


def test_fit_takes_none_of_cubs_reductions_and_the_user_keeps_them(emulator):
    """With them it fails on the emulator."""
    cupy = pytest.importorskip("cupy")
    setters = cupy._core.set_routine_accelerators, cupy._core.set_reduction_accelerators
    try:
        for set_accelerators in setters:
            set_accelerators(["cub"])
        CASE.network("cupy").fit(X, Y, **ONE_EPOCH)
        kept = cupy._core.get_routine_accelerators(), cupy._core.get_reduction_accelerators()
    finally:
        for set_accelerators in setters:
            set_accelerators([])
    assert kept == ([cupy._core._accelerator.ACCELERATOR_CUB],) * 2


def test_the_single_operations_only_queue_their_work(emulator):
    ops, A = fastbp.get_backend("cupy"), pytest.importorskip("cupy").asarray(X)
    emulator.calls.clear()
    ops.forward(A, A, A[:, 0], "tanh")
    ops.delta(A, A, "tanh")
    ops.backward(A, A[:5])
    ops.reduce(A, A)
    assert emulator.calls["cudaStreamSynchronize"] == 0
    assert not emulator.is_idle


def test_work_on_another_librarys_stream_is_only_queued(emulator):
    cupy, network = pytest.importorskip("cupy"), CASE.network("cupy")
    from fastbp_kernels.cuda.card import foreign_stream

    theirs, rows = cupy.cuda.Stream(), cupy.asarray(X)
    with network._backend.active(), foreign_stream(theirs.ptr):
        A, _ = network._model.engine.predict(network._model.theta, rows)
    assert not theirs.done
    assert_close(A, CASE.reference().predict(X), 1e-5)


def test_an_epoch_waits_for_the_card_once(either_route, monkeypatch):
    monkeypatch.setattr(replay, "MOST_STEPS", 2)
    network, reference, counts = CASE.network("cupy"), CASE.reference(), []
    options = {"batch_size": 21, "shuffle": False, "sample_weight": X[:, 0] ** 2}
    for epochs in (1, 1, 3):
        either_route.calls.clear()
        for each in (network, reference):
            each.fit(X, Y, epochs=epochs, **options)
        counts.append(either_route.calls.copy())
    assert counts[2]["cudaStreamSynchronize"] - counts[1]["cudaStreamSynchronize"] == 2
    assert_close(parameters(network), parameters(reference), 1e-5)
    # Either route is replayed, and later calls find the graphs of the first.
    graphs = [(count["cudaStreamBeginCapture"], count["cudaGraphLaunch"]) for count in counts]
    assert graphs == [(2, 3), (0, 3), (0, 9)]
    launched = "cublasGemmEx", "kernel fastbp_formula", "kernel fused"
    assert [counts[2][name] for name in launched] == [0, 0, 0]


def test_a_reader_on_another_stream_sees_the_epoch_that_was_committed(cupy):
    network, reference, seen = CASE.network("cupy"), CASE.reference(), []

    def read(history):
        with cupy.cuda.Stream(non_blocking=True):
            seen.append(network.predict(X))

    network.fit(X, Y, callback=read, **ONE_EPOCH)
    reference.fit(X, Y, **ONE_EPOCH)
    assert_close(seen[0], reference.predict(X), 1e-5)


def test_a_commit_does_not_overtake_a_readers_copy(cupy):
    model = CASE.network("cupy")._model
    before = model.theta.get()
    with cupy.cuda.Stream(non_blocking=True) as readers:
        copy = model.whole_theta(sees_trials=False)
    model.commit(model.theta + 1, model.progress)
    assert_close(copy.get(readers), before, 0)


def test_fit_keeps_the_stream_that_the_user_has_chosen(cupy, monkeypatch):
    leave = cupy.cuda.Stream.__exit__

    def leave_as_cupy_14_2_does(stream, *error):
        leave(stream, *error)
        cupy.cuda.Stream.null.use()

    monkeypatch.setattr(cupy.cuda.Stream, "__exit__", leave_as_cupy_14_2_does)
    network, reference = CASE.network("cupy"), CASE.reference()
    chosen = cupy.cuda.Stream(non_blocking=True).use()
    try:
        network.fit(X, Y, **ONE_EPOCH)
        assert cupy.cuda.get_current_stream() == chosen
    finally:
        cupy.cuda.Stream.null.use()
    reference.fit(X, Y, **ONE_EPOCH)
    assert_close(parameters(network), parameters(reference), 1e-5)


def test_a_graph_keeps_its_kernels_and_its_memory(either_route):
    cupy, network, reference = pytest.importorskip("cupy"), CASE.network("cupy"), CASE.reference()
    network.fit(X, Y, **ONE_EPOCH)
    # A long search over architectures would push the kernels out of these caches.
    for cache in (launches._load, routing.fused_kernel, routing.fused_update, elementwise._kernel):
        cache.cache_clear()
    gc.collect()
    # These would get any memory that the graph's arrays had given back to the pool.
    others = [cupy.full(size, 7, np.uint8) for size in [512, 1024, 2048] * 20]
    either_route.calls.clear()
    network.fit(X, Y, **ONE_EPOCH)
    assert either_route.calls["cudaStreamBeginCapture"] == 0
    for _ in range(2):
        reference.fit(X, Y, **ONE_EPOCH)
    assert_close(parameters(network), parameters(reference), 1e-5)
    assert all((array.get() == 7).all() for array in others)


@pytest.mark.usefixtures("emulator")
def test_graphs_are_recorded_again_once_cupy_has_unloaded_its_own_kernels():
    network, reference = CASE.network("cupy"), CASE.reference()
    for each in (network, network, reference, reference):
        each.fit(X, Y, **ONE_EPOCH)
        pytest.importorskip("cupy").clear_memo()
    assert_close(parameters(network), parameters(reference), 1e-5)


@pytest.mark.parametrize(("version", "name"), [(120901, "so.12"), (130100, "so.13")])
def test_cublas_is_the_version_that_made_cupys_handle(emulator, monkeypatch, version, name):
    from fastbp_kernels.cuda import card

    monkeypatch.setattr(card.cuda.cublas, "getVersion", lambda handle: version)
    monkeypatch.setattr(card, "CDLL", str)
    assert card._cublas_library.__wrapped__() == f"libcublas.{name}"


@pytest.mark.parametrize(("capability", "mebibytes"), [(89, 4), (90, 32)])
def test_the_workspace_of_cublas_suits_the_card(emulator, capability, mebibytes):
    emulator.capability, cuda = capability, pytest.importorskip("cupy").cuda
    CASE.network("cupy")._backend.card.capture(lambda: None)
    assert emulator[cuda.get_cublas_handle()].workspace_bytes == mebibytes << 20


def test_fit_gives_back_its_copy_of_the_rows(pool):
    """At once, and not when the garbage collector next runs."""
    network, used = CASE.network("cupy"), []
    gc.disable()
    try:
        for _ in range(3):
            network.fit(X, Y, **ONE_EPOCH)
            used.append(pool.used_bytes())
    finally:
        gc.enable()
    assert used[2] == used[1]


def fill_the_card(emulator, pool):
    """Returns blocks that take up even the gaps in the pool, for as long as they are kept."""
    pool.free_all_blocks()
    emulator.capacity, blocks = emulator.used_bytes, []
    for size in 2 ** np.arange(30, 8, -1):
        with contextlib.suppress(MemoryError):
            while pool.free_bytes() >= size:
                blocks.append(pool.malloc(size))
    return blocks


def test_memory_that_cupy_has_cached_is_not_full_memory(emulator, pool):
    network, reference = CASE.network("cupy"), CASE.reference()
    network.gradients(X, Y)
    pool.malloc(1 << 30)
    emulator.capacity = emulator.used_bytes + (1 << 20)
    for each in (network, reference):
        each.fit(X, Y, **ONE_EPOCH)
    assert_close(parameters(network), parameters(reference), 1e-5)


@pytest.mark.parametrize("call", ["gradients", "fit"])
def test_running_out_of_memory_leaves_the_network_whole(emulator, pool, call):
    network = CASE.network("cupy")
    before, blocks = pickle.dumps(network), fill_the_card(emulator, pool)
    with pytest.raises(MemoryError, match=r"GPU 0 \(Emulator\) is out of memory"):
        getattr(network, call)(X, Y)
    blocks.clear()
    emulator.capacity += 1 << 30
    assert pickle.dumps(network) == before
    assert_same_gradients(network.gradients(X, Y), WANTED, 1e-5)


def test_with_no_room_for_a_graph_the_steps_run_uncaptured(emulator, pool):
    network, reference = CASE.network("cupy"), CASE.reference()
    blocks = fill_the_card(emulator, pool)
    emulator.capacity += 1 << 20
    with pytest.warns(RuntimeWarning, match="capturing a CUDA graph failed: OutOfMemoryError"):
        network.fit(X, Y, **ONE_EPOCH)
    blocks.clear()
    reference.fit(X, Y, **ONE_EPOCH)
    assert_close(parameters(network), parameters(reference), 1e-5)


def test_device_memory_does_not_grow_with_host_rows(emulator, pool, monkeypatch):
    monkeypatch.setattr(engine, "UPLOADED_ELEMENTS", 1)
    network, rows, labels = CASE.network("cupy"), np.tile(X, (80, 1)), np.tile(Y, 80)
    blocks = fill_the_card(emulator, pool)
    emulator.capacity += rows.nbytes
    assert_same_gradients(network.gradients(rows, labels), WANTED, 1e-5)
    assert_close(network.predict(rows), CASE.reference().predict(rows), 1e-5)
    blocks.clear()


class Foreign:
    """Another library's array. A view that it lends keeps it alive, as DLPack requires."""

    def __init__(self, array):
        self._array = pytest.importorskip("cupy").asarray(array)
        self.__dlpack_device__ = self._array.__dlpack_device__

    def __dlpack__(self, **options):
        cupy, array = pytest.importorskip("cupy"), self._array
        memory = cupy.cuda.UnownedMemory(array.data.ptr, array.nbytes, owner=self)
        view = cupy.ndarray(array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, 0))
        return view.__dlpack__(**options)


def test_a_foreign_array_is_not_copied_nor_kept_by_a_call_that_has_waited(emulator):
    network, foreign = CASE.network("cupy"), Foreign(X)
    alive = weakref.ref(foreign)
    emulator.calls.clear()
    assert_close(network.predict(foreign), CASE.reference().predict(X), 1e-5)
    assert emulator.calls["upload"] == 0
    del foreign
    assert not alive()


@pytest.mark.usefixtures("emulator")
def test_a_foreign_array_lives_until_queued_work_has_read_it():
    ops, foreign = fastbp.get_backend("cupy"), Foreign(X)
    alive, D = weakref.ref(foreign), ops.delta(foreign, foreign, "tanh")
    del foreign
    assert alive()
    D.get()
    ops.delta(D, D, "tanh")
    assert not alive()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.usefixtures("cupy")
def test_a_forked_child_gets_the_cpu_or_a_clear_error():
    def child():
        assert_same_gradients(CASE.network("auto").gradients(X, Y), WANTED, 1e-5)
        assert_same_gradients(pickle.loads(stored).gradients(X, Y), WANTED, 1e-5)
        for call in (lambda: network.predict(X), lambda: CASE.network("cupy")):
            with pytest.raises(RuntimeError, match=r"CUDA does not survive a fork.*spawn"):
                call()

    network = CASE.network("cupy")
    stored = pickle.dumps(network)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert_same_gradients(network.gradients(X, Y), WANTED, 1e-5)
