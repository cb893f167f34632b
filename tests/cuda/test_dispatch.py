"""Under "auto", parameters live on the host, and each call goes to the backend that suits it."""

import gc
import platform
import sys

import numpy as np
import pytest

import fastbp
from benchmarks.workloads import NAMED
from fastbp import _dispatch
from fastbp.sklearn import MLPClassifier
from fastbp_kernels.cpu import threads

from ..conftest import SM_90
from ..emulator.errors import CudaError, Status
from ..helpers import Case, assert_close, assert_same_gradients, parameters

CASE = Case(loss="cross_entropy", rows=520)
X, Y = CASE.data()
WANTED = CASE.reference().gradients(X, Y)
IN_ORDER = {"epochs": 2, "batch_size": 260, "shuffle": False}


@pytest.fixture
def small_jobs_repay(monkeypatch):
    """A job that really repays a card is too large to emulate."""
    monkeypatch.setattr(_dispatch, "SMALL_CALL", 1)
    monkeypatch.setattr(_dispatch, "_repays_a_card", lambda size, _: (size.rows >= len(X), "so"))


@pytest.fixture
def eight_cores(monkeypatch):
    """Nothing runs on them, but the estimates must not depend on this machine."""
    monkeypatch.setattr(threads, "cores", lambda: 8)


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


@pytest.mark.usefixtures("eight_cores")
@pytest.mark.parametrize("count", [1, 2, 8])
def test_mnists_predict_stays_and_wides_fit_goes_to_the_card(emulator, count):
    mnist, wide = (NAMED[name].network("auto", threads=count) for name in ("mnist", "wide"))
    assert backend_of(mnist, "predict", rows=16_384) == "numba"
    assert not emulator.calls
    assert backend_of(wide, "fit", rows=1_000_000) == "cupy"


@pytest.mark.usefixtures("emulator", "eight_cores")
@pytest.mark.parametrize(
    ("name", "options", "task", "settings", "wanted"),
    [
        ("wide", {}, "gradients", {"rows": 200_000}, "cupy"),
        ("wide", {}, "predict", {"rows": 200_000}, "numba"),
        ("wide", {"threads": 8}, "gradients", {"rows": 200_000}, "numba"),
        ("wide", {}, "fit", {"rows": 8000}, "cupy"),
        ("wide", {}, "fit", {"rows": 2000}, "numba"),
        ("wide", {"dtype": "float64"}, "fit", {"rows": 10**6}, "numba"),
        ("mnist", {}, "predict", {"rows": 10**8}, "numba"),
        ("field", {}, "fit", {"rows": 10**7, "batch_size": 256}, "numba"),
        ("field", {}, "fit", {"rows": 10**7, "batch_size": 65_536}, "cupy"),
    ],
)
def test_the_choice_counts_the_task_threads_dtype_copies_and_launches(
    name, options, task, settings, wanted
):
    network = NAMED[name].network("auto", **{"threads": 2} | options)
    assert backend_of(network, task, **settings) == wanted


@pytest.mark.usefixtures("emulator")
@pytest.mark.parametrize("rows", [1000, 10**6])
def test_the_route_gives_both_estimates(rows):
    network = NAMED["wide"].network("auto", threads=1)
    cpu, card = _dispatch.estimates(_dispatch.CallSize(network._model.plan, "predict", rows), 1)
    wanted = f"a pass should take the CPU {cpu:.3g} s, and a modest GPU {card:.3g} s"
    assert wanted in network.route("predict", rows=rows).reason


def test_an_older_cupy_is_used_only_by_name(emulator, monkeypatch):
    monkeypatch.setattr("cupy.__version__", "14.0.1")
    reason = NAMED["wide"].network("auto", threads=1).route("fit", rows=10**6).reason
    assert reason.startswith("on numba, since CuPy 14.0.1 is older than")
    assert set(emulator.calls) == {"cudaGetDeviceCount"}
    assert_same_gradients(CASE.network("cupy").gradients(X, Y), WANTED, 1e-5)


def test_with_no_card_the_route_says_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delenv("FASTBP_BACKEND", raising=False)
    reason = NAMED["wide"].network("auto", threads=1).route(rows=10**6).reason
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
    with pytest.warns(RuntimeWarning, match="the GPU failed with MemoryError"):
        assert_same_gradients(network.gradients(X, Y), WANTED, 1e-5)
    assert_close(network.fit(X, Y, **IN_ORDER).loss, reference.fit(X, Y, **IN_ORDER).loss, 1e-5)
    with pytest.raises(MemoryError):
        CASE.network("cupy").gradients(X, Y)


@pytest.mark.usefixtures("small_jobs_repay")
@pytest.mark.parametrize("cupy", ["sm_75", SM_90], indirect=True)
@pytest.mark.parametrize(
    ("function", "status", "is_open"),
    [
        ("cudaMalloc", Status.OUT_OF_MEMORY, True),
        ("cudaHostAlloc", Status.OUT_OF_MEMORY, True),
        ("cuModuleLoadData", Status.OUT_OF_MEMORY, True),
        ("cuModuleLoadData", Status.NO_BINARY_FOR_GPU, False),
        ("cuModuleLoadData", Status.NO_BINARY_FOR_GPU, True),
        ("cudaGraphLaunch", Status.ILLEGAL_ADDRESS, True),
    ],
)
def test_a_fit_whose_card_fails_ends_on_the_cpu_which_keeps_later_calls(
    emulator, cupy, function, status, is_open
):
    network, on_cpu, epochs = CASE.network("auto"), CASE.network("numba"), []
    if is_open:
        CASE.network("cupy")._backend.free_cached_memory()
    if function == "cuModuleLoadData":
        cupy.clear_memo()
    emulator.failing[function] = status
    with pytest.warns(RuntimeWarning) as caught:
        history = network.fit(X, Y, callback=lambda history: epochs.append(len(history.loss)))
    *earlier, last = (str(warning.message) for warning in caught)
    assert "the GPU failed" in last
    # If the card opens, the gradient's and the update's fused kernels each give way first.
    assert len(set(earlier)) == len(earlier) <= (2 if status == Status.NO_BINARY_FOR_GPU else 0)
    assert all(message.endswith("takes the per-layer route") for message in earlier)
    assert history == on_cpu.fit(X, Y)
    assert epochs == list(range(1, 21))
    assert np.array_equal(parameters(network), parameters(on_cpu))

    emulator.failing.clear()
    gc.collect()
    emulator.calls.clear()
    CASE.network("auto").fit(X, Y)
    assert not emulator.calls
    assert network.route(rows=len(X)).reason.startswith("on numba, since the GPU failed with")


@pytest.mark.usefixtures("small_jobs_repay")
def test_a_ruined_context_means_the_cpu(emulator, monkeypatch):
    def ruin(*_):
        emulator.fault = CudaError(Status.ILLEGAL_ADDRESS, "every call now fails")

    network = CASE.network("auto")
    network.predict(X)
    monkeypatch.setattr("fastbp_kernels.cuda.card.Card.multiply", ruin)
    with pytest.warns(RuntimeWarning, match="the GPU failed with CUDARuntimeError"):
        predictions = network.predict(X)
    emulator.fault = None
    assert np.array_equal(predictions, CASE.network("numba").predict(X))


@pytest.mark.usefixtures("small_jobs_repay")
@pytest.mark.parametrize("name", ["auto", "cupy"])
@pytest.mark.parametrize(
    ("function", "status"),
    [
        ("cudaStreamBeginCapture", Status.CAPTURE_UNSUPPORTED),
        ("cudaStreamEndCapture", Status.CAPTURE_UNSUPPORTED),
        ("cudaGraphInstantiate", Status.OUT_OF_MEMORY),
    ],
)
def test_a_fit_whose_capture_fails_runs_uncaptured(emulator, name, function, status):
    network, on_cpu = CASE.network(name), CASE.network("numba")
    emulator.failing[function] = status
    with pytest.warns(RuntimeWarning, match="capturing a CUDA graph failed") as caught:
        history = network.fit(X, Y, epochs=2, shuffle=False)
    assert len(caught) == emulator.calls[function] == 1
    assert emulator.calls["cublasGemmEx"] > 6
    assert not _dispatch.card_failure
    assert_close(history.loss, on_cpu.fit(X, Y, epochs=2, shuffle=False).loss, 1e-5)
    assert_close(parameters(network), parameters(on_cpu), 1e-5)


@pytest.mark.usefixtures("small_jobs_repay")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_an_estimators_lbfgs_ends_on_the_cpu_too(emulator):
    options = {"max_iter": 2, "random_state": 0, "solver": "lbfgs"}
    CASE.network("cupy")
    emulator.failing["cublasGemmEx"] = Status.INVALID_VALUE
    with pytest.warns(RuntimeWarning, match="the GPU failed"):
        ours = MLPClassifier([4], **options).fit(X, Y)
    assert ours.loss_ == MLPClassifier([4], backend="numba", **options).fit(X, Y).loss_


@pytest.mark.usefixtures("small_jobs_repay")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_an_estimator_whose_card_fails_keeps_its_order_of_rows(emulator):
    options = {"max_iter": 3, "random_state": 0, "batch_size": 64}
    emulator.failing["cudaGraphLaunch"] = Status.INVALID_VALUE
    with pytest.warns(RuntimeWarning, match="the GPU failed"):
        ours = MLPClassifier([4], **options).fit(X, Y)
    assert ours.loss_curve_ == MLPClassifier([4], backend="numba", **options).fit(X, Y).loss_curve_


@pytest.mark.usefixtures("small_jobs_repay")
def test_no_epoch_is_taken_twice_if_the_card_fails_after_a_commit(emulator, monkeypatch):
    def fail(*_):
        raise RuntimeError("while it validates")

    monkeypatch.setattr("fastbp._training.objectives.MeanCost.at", fail)
    network, reference = CASE.network("auto"), CASE.reference()
    with pytest.raises(RuntimeError, match="while it validates"):
        network.fit(X, Y, validation=(X, Y), **IN_ORDER | {"epochs": 1})
    reference.fit(X, Y, **IN_ORDER | {"epochs": 1})
    assert_close(parameters(network), parameters(reference), 1e-5)


@pytest.mark.usefixtures("small_jobs_repay")
@pytest.mark.parametrize("function", ["cuLaunchKernel", "cublasGemmEx"])
def test_a_card_that_fails_after_an_epoch_is_not_chosen_again(emulator, function):
    def spoil_the_card(_):
        emulator.failing[function] = Status.INVALID_VALUE

    network = CASE.network("auto")
    with pytest.warns(RuntimeWarning, match="the GPU failed"), pytest.raises(RuntimeError):
        network.fit(X, Y, validation=(X, Y), callback=spoil_the_card, **IN_ORDER)
    assert backend_of(network, rows=len(X)) == "numba"


@pytest.mark.usefixtures("small_jobs_repay")
@pytest.mark.filterwarnings("error")
def test_a_warning_that_is_raised_is_no_failure_of_the_card(emulator):
    emulator.failing["cudaGraphInstantiate"] = Status.INVALID_VALUE
    with pytest.raises(RuntimeWarning, match=r"^capturing a CUDA graph failed"):
        CASE.network("auto").fit(X, Y, epochs=2, shuffle=False)
    assert not _dispatch.card_failure


@pytest.mark.usefixtures("small_jobs_repay")
@pytest.mark.parametrize("kind", [RuntimeError, MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["callback", "metric", "chunks"])
def test_the_users_own_error_is_no_failure_of_the_card(emulator, where, kind):
    calls = []

    def fail(*_):
        calls.append(where)
        raise kind("the user's")

    rows = [type("Chunks", (), {"__iter__": fail})()] if where == "chunks" else [X, Y]
    with pytest.raises(kind, match="the user's"):
        CASE.network("auto").fit(*rows, **IN_ORDER, **{} if where == "chunks" else {where: fail})
    assert len(calls) == (2 if where == "chunks" and kind is not KeyboardInterrupt else 1)
    assert emulator.calls["cublasGemmEx"]
    assert not _dispatch.card_failure


@pytest.mark.usefixtures("small_jobs_repay")
def test_bad_input_and_divergence_are_no_failures_of_the_card(emulator, monkeypatch):
    network = CASE._replace(loss="squared_error").network("auto")
    monkeypatch.setattr(network._backend, "engine", lambda plan: pytest.fail("it took the CPU"))
    with pytest.raises(ValueError, match="X"):
        network.predict(X * np.nan)
    with pytest.raises(TypeError, match="out must be an array"):
        network.predict(X, out=[])
    with pytest.raises(FloatingPointError):
        network.fit(X, X[:, :3], optimizer=fastbp.SGD(1e30), **IN_ORDER)
    assert not _dispatch.card_failure


@pytest.mark.usefixtures("small_jobs_repay")
def test_chunks_that_can_be_read_only_once_stay_on_the_cpu(emulator):
    CASE.network("auto").fit(iter([(X, Y)]), epochs=1)
    assert not emulator.calls


@pytest.mark.usefixtures("small_jobs_repay")
@pytest.mark.parametrize("call", ["gradients", "fit"])
def test_a_chosen_card_gets_its_memory_back(emulator, call):
    """At once, and not when the garbage collector next runs."""
    import cupy

    options = IN_ORDER if call == "fit" else {}
    # Kernels stay loaded, so the first call is not counted.
    getattr(CASE.network("auto"), call)(X, Y, **options)
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    network, before = CASE.network("auto"), (emulator.used_bytes, len(emulator.pinned))
    gc.disable()
    try:
        getattr(network, call)(X, Y, **options)
        assert emulator.used_bytes <= before[0]
        assert len(emulator.pinned) <= before[1]
    finally:
        gc.enable()


@pytest.mark.usefixtures("small_jobs_repay")
@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_a_chosen_card_gets_its_memory_back_from_a_fit_that_raises(emulator, kind):
    """A notebook keeps the last traceback, as `caught` does here."""

    def fail(_):
        raise kind

    CASE.network("auto").fit(X, Y, **IN_ORDER)
    before = emulator.used_bytes
    with pytest.raises(kind) as caught:
        CASE.network("auto").fit(X, Y, callback=fail, **IN_ORDER)
    assert caught.tb
    assert emulator.used_bytes <= before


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
