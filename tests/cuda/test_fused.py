"""The Triton kernels' numbers, against the numpy backend in float64."""

import dataclasses

import numpy as np
import pytest

import fastbp
from benchmarks.workloads import NARROW
from fastbp_kernels.arrays.engine import NumpyBackend
from fastbp_kernels.cuda import launches, routing
from fastbp_kernels.cuda.codegen import kernels
from fastbp_kernels.engine import Rows, Vectors, coefficient_names, plain_coefficients
from fastbp_kernels.formulas import updates
from fastbp_kernels.graph.heads import Observed
from fastbp_kernels.graph.plan import Query

from ..conftest import GPU, SM_89, SM_90, backend_name
from ..helpers import HEADS, Case, assert_close, assert_same_gradients, host, parameters

TOLERANCES = {"full": 1e-5, "tf32": 5e-3, "bf16": 5e-2}
SCALED = fastbp.Scaled(np.random.default_rng(0).normal(1, 2, (9, 5)))
POISSON = fastbp.RowLoss(lambda xp, row: (row.laplacian[0] - xp.sin(row.x[1])) ** 2)
EIKONAL = fastbp.RowLoss(lambda xp, row: (sum(d * d for d in row.da[0]) - row.y[2] * row.a[1]) ** 2)


@pytest.fixture(params=["sm_75", SM_90, GPU, pytest.param("cublas", marks=pytest.mark.gpu)])
def every_card_route(request, monkeypatch):
    if request.param == "cublas":
        monkeypatch.setattr(routing, "fused_kernel", lambda *_: "the test asks for it")
        return "cupy"
    if request.param != "sm_75":
        request.getfixturevalue("only_fused")
    return backend_name(request)


def engines(backend, layers, loss="squared_error", precision="full", **changes):
    """One on the card and one in float64, and parameters of which none is special."""
    network = fastbp.Network(layers, "tanh", loss, seed=0, backend=backend, precision=precision)
    plan = dataclasses.replace(network._model.plan, **changes)
    theta = host(network._model.theta) + np.random.default_rng(1).normal(0, 0.1, plan.size)
    exact = NumpyBackend().engine(dataclasses.replace(plan, dtype=np.dtype(np.float64)))
    return network._backend.engine(plan), exact, theta.astype(np.float32)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def check_gradients(engine, exact, theta, rows, tolerance=1e-5):
    dX, wanted_dX = np.empty_like(rows.X), np.empty(rows.X.shape)
    got = engine.gradients(engine.xp.asarray(theta), rows, 0.1, 0.01, dX)
    wanted = exact.gradients(theta.astype(np.float64), rows, 0.1, 0.01, wanted_dX)
    for pair in (*zip(got, wanted, strict=True), (dX, wanted_dX)):
        assert_close(*pair, tolerance)


GRAPHS = {
    "blocks": ([SCALED, 12, fastbp.Residual(9), fastbp.LayerNorm(), SCALED], "squared_error", 5),
    "vectors": ([1, 20, 1, 1, 3], "squared_error", 3),
    "gaussian": ([5, 9, 6], "gaussian", 3),
    "laplacian": ([2, 17, 1], POISSON, 0),
    "slopes": ([3, 9, fastbp.LayerNorm(), 2], EIKONAL, 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GRAPHS)
def test_each_kind_of_graph(every_card_route, name):
    layers, loss, y_width = GRAPHS[name]
    engine, exact, theta = engines(every_card_route, layers, loss)
    y = normal(70, y_width) if y_width else None
    check_gradients(engine, exact, theta, Rows(normal(70, engine.plan.n_in), y, normal(70, 1) ** 2))


@pytest.mark.slow
def test_masked_targets_and_frozen_layers(every_card_route):
    known = normal(40, 3) > 0
    rows = Rows(normal(40, 5), np.where(known, normal(3, 40).T, np.nan), mask=known)
    check_gradients(*engines(every_card_route, [5, 20, 9, 3], frozen=2), rows)


@pytest.mark.slow
def test_hessians(every_card_route):
    query = Query(reverse=range(2), forward=range(3))
    engine, exact, theta = engines(every_card_route, [3, 20, 2], query=query)
    got, _ = engine.predict(engine.xp.asarray(theta), normal(40, 3))
    assert_close(got, exact.predict(theta.astype(np.float64), normal(40, 3))[0], 1e-5)


WIDE_CASES = [
    *(pytest.param("sm_90", 2, each, marks=SM_90.marks) for each in TOLERANCES),
    pytest.param("sm_89", 2, "bf16", marks=SM_89.marks),
    pytest.param("sm_120", 2, "tf32", marks=SM_89.marks),
    *(pytest.param("cupy", i, each, marks=GPU.marks) for i in (2, 3) for each in TOLERANCES),
]


@pytest.mark.slow
@pytest.mark.parametrize(("fused_gpu", "narrow", "precision"), WIDE_CASES, indirect=["fused_gpu"])
def test_layers_that_several_warps_share(request, fused_gpu, narrow, precision):
    """On sm_90 these are the kernels with `wgmma`."""
    rows = 20_000 if request.node.get_closest_marker("gpu") else 150
    case = Case(NARROW[narrow].layers, "tanh", NARROW[narrow].loss, rows=rows)
    (X, y), network = case.data(), case.network(fused_gpu, precision=precision)
    wanted = case.reference().gradients(X, y)
    assert_same_gradients(network.gradients(X, y), wanted, TOLERANCES[precision])
    assert_close(network.predict(X), case.reference().predict(X), TOLERANCES[precision])


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "output"), HEADS, ids=str)
def test_each_loss_and_activation(fused_gpu, loss, output):
    """With one input there is no product on tensor cores, so the kernel compiles quickly."""
    case = Case((1, 3), loss=loss, output=output)
    X, y = case.data()
    wanted = case.reference().gradients(X, y)
    assert_same_gradients(case.network(fused_gpu).gradients(X, y), wanted, 1e-5)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_split_products_have_the_range_of_float32(fused_gpu, scale):
    case = Case((20, 20), rows=40)
    network, reference = case.network(fused_gpu), case.reference()
    network.biases = reference.biases = [np.zeros(20)]
    X = case.data()[0] * np.float32(scale)
    assert_close(network.predict(X), reference.predict(X), 1e-6)


@pytest.mark.gpu
def test_a_hundred_million_rows():
    cupy, case = pytest.importorskip("cupy"), Case((4, 32, 16, 4), rows=64)
    (X, y), network = case.data(), case.network("cupy")
    # Every tile adds the same numbers, which is the worst case for rounding.
    tiled = (cupy.tile(cupy.asarray(array), (100_000_000 // 64, 1)) for array in (X, y))
    assert_same_gradients(network.gradients(*tiled), case.reference().gradients(X, y), 1e-5)


@pytest.mark.slow
@pytest.mark.cuda_offline
def test_no_program_adds_up_many_tiles_and_device_rows_are_not_cut(fused_emulator, monkeypatch):
    case = Case(loss="cross_entropy", rows=1500)
    (X, y), network = case.data(), case.network("cupy")
    engine, wanted = network._model.engine, case.reference().gradients(X, y)
    fused = routing.fused_kernel(
        engine.card, "full", kernels.gradient_job(engine.plan, Observed(1))
    )
    programs, trips = fused._grid(100_000_000)
    assert trips <= launches.MOST_TRIPS
    assert 0 <= programs * trips * fused.tuning.tile_rows - 100_000_000 < 1_000_000

    assert network.route().name == network.route("predict").name == "fused"
    monkeypatch.setattr(launches, "MOST_TRIPS", 2)
    engine.chunk_rows, X, y = 100, engine.xp.asarray(X), engine.xp.asarray(y)
    fused_emulator.calls.clear()
    assert_same_gradients(network.gradients(X, y), wanted, 1e-5)
    network.predict(X)
    assert fused_emulator.calls["kernel fused"] == 3


def test_the_fused_update_leaves_frozen_and_fixed_parameters_alone(fused_gpu):
    engine, exact, theta = engines(fused_gpu, [SCALED, 300, fastbp.LayerNorm(), 9, 2], frozen=2)
    stages = updates.PENALTY, updates.CLIP, updates.DECAY, updates.ADAM
    vectors = normal(len(theta)), theta, normal(2, len(theta)) ** 2
    coefficients = np.linspace(0.1, 0.9, len(coefficient_names(stages)), dtype=np.float32)
    ours, theirs = (
        [convert(array) for array in (*vectors, coefficients)]
        for convert in (engine.xp.array, np.float64)
    )
    assert isinstance(
        routing.fused_update(engine.card, engine.plan, stages, False), launches.FusedUpdate
    )

    def in_place(engine, gradient, theta, state, coefficients):
        own = Vectors(theta, state)
        return engine.update(stages, gradient, own, own, coefficients)

    assert_close(in_place(engine, *ours), in_place(exact, *theirs), 1e-5)
    assert_close(host(ours[1]) - theta, theirs[1] - theta, 1e-5)
    assert_close(ours[2], theirs[2], 1e-5)
    assert np.array_equal(host(ours[1]) == theta, theirs[1] == theta)


@pytest.mark.cuda_offline
def test_per_layer_steps_are_replayed_with_the_fused_update(fused_emulator):
    case = Case((300, 7, 3), loss="cross_entropy", rows=50)
    (X, y), network, reference = case.data(), case.network("cupy"), case.reference()
    options = {"batch_size": 16, "shuffle": False, "l2": 0.01, "dropout": 0.2}
    options["optimizer"] = fastbp.SGD(0.1, 0.5, clip_norm=1)
    for rows in (X, -X):
        fused_emulator.calls.clear()
        losses = [each.fit(rows, y, epochs=1, **options).loss for each in (network, reference)]
        assert_close(*losses, 1e-5)
    assert_close(parameters(network), parameters(reference), 1e-5)
    assert network.route("fit").name == "per-layer"
    names = "cudaGraphLaunch", "cudaStreamBeginCapture", "cublasGemmEx", "kernel fastbp_formula"
    assert [fused_emulator.calls[name] for name in names] == [1, 0, 0, 0]


@pytest.mark.slow
@pytest.mark.cuda_offline
def test_route_and_source_describe_the_call_that_will_run(fused_emulator):
    engine, _, _ = engines("cupy", [5, 9, 3], dropout=(0.5,))
    plain = engine.source("fit", (updates.DESCENT,), False, 1)
    assert plain.count("def fused(") == 2
    assert "tl.uint32" in plain
    assert "sqrt" not in plain
    assert "sqrt" in engine.source("fit", (updates.ADAM,), False, 1)
    assert "tl.store(out" not in engine.source("gradients", (), False, 1)
    assert "tl.store(out" in engine.source("gradients", (), True, 1)
    assert "bf16x6 products" in engine.route("fit", stages=(updates.ADAM,)).reason


@pytest.mark.slow
@pytest.mark.cuda_offline
def test_predictions_and_sums_can_be_queued_without_waiting(fused_emulator):
    for layers in ([5, 9, 3], [300, 3]):
        engine, _, theta = engines("cupy", layers)
        theta, X, y = map(engine.xp.asarray, (theta, normal(9, layers[0]), normal(9, 3)))
        for _ in range(2):
            fused_emulator.calls.clear()
            engine.predict(theta, X)
            engine.sums(theta, Rows(X, y), plain_coefficients(engine, 1), engine.xp.empty_like(X))
        assert fused_emulator.calls["cudaStreamSynchronize"] == 0


@pytest.mark.slow
@pytest.mark.usefixtures("only_fused")
@pytest.mark.parametrize("cupy", [SM_89, SM_90, GPU], indirect=True)
def test_digits_train_as_they_do_in_numpy(cupy):
    """On sm_90 the kernels use `wgmma`. The emulator looks for races all the while."""
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    X, y, case = digits.data / 16, digits.target, Case((64, 64, 10), "tanh", "cross_entropy")
    network, reference = case.network("cupy"), case.reference()
    options = {"epochs": 3, "batch_size": 128, "shuffle": False, "optimizer": fastbp.Adam(0.02)}
    got, wanted = (each.fit(X[:1536], y[:1536], **options) for each in (network, reference))
    assert_close(got.loss, wanted.loss, 1e-5)
    assert_close(parameters(network), parameters(reference), 1e-5)
    assert np.mean(network.predict(X[1536:]).argmax(axis=1) == y[1536:]) > 0.85


@pytest.mark.parametrize("cupy", [SM_90, GPU], indirect=True)
def test_a_ragged_tile_stays_within_its_arrays(cupy, only_fused):
    """Without a pool, no array has anything of ours beside it."""
    case = Case(loss="cross_entropy")
    (X, y), network = case.data(), case.network("cupy")
    with cupy.cuda.using_allocator(None):
        assert_same_gradients(network.gradients(X, y), case.reference().gradients(X, y), 1e-5)
        assert_close(network.predict(X), case.reference().predict(X), 1e-5)


def test_fused_sums_are_deterministic(fused_gpu):
    case = Case(loss="cross_entropy", rows=300)
    (X, y), network = case.data(), case.network(fused_gpu)
    assert [network.route(task).name for task in ("gradients", "predict", "fit")] == ["fused"] * 3
    assert_same_gradients(network.gradients(X, y), network.gradients(X, y), 0)
