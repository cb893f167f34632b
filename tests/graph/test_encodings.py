"""Embeddings, grids, Fourier features and lists of them, against PyTorch in float64."""

import pickle

import numpy as np
import pytest

import fastbp
from fastbp import Embedding, Fourier, HashGrid, Network, RowLoss

from .. import blocks
from ..blocks import BlockOracle, everything, rows
from ..first_layers import (
    MIXED,
    OPTIMIZERS,
    SMALL_GRID,
    check_against_oracle,
    check_first_layer,
    features,
)
from ..helpers import TOLERANCES, assert_close, host
from ..oracle import tensor, torch

FIRST_LAYERS = {
    "embedding": Embedding(11, 70),
    "shared embedding": Embedding(3000, 3),
    "one-wide embedding": Embedding(3, 1),
    "line": HashGrid(1, levels=1, features=1, coarsest=5),
    "plane": SMALL_GRID,
    "space": HashGrid(3, levels=5, features=3, table_size=100, coarsest=1, finest=9),
    "waves": Fourier(3, 9, 0.7),
    "list": MIXED,
}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", FIRST_LAYERS)
def test_gradients_and_predictions(backend, name, dtype):
    for count in (3, 1500):
        check_first_layer(FIRST_LAYERS[name], backend, dtype, count)


@pytest.mark.parametrize("name", ["embedding", "shared embedding", "line", "space", "list"])
def test_under_guard_pages(guards, name):
    for count in (1, 35, 1001):
        check_first_layer(FIRST_LAYERS[name], "numba", "float32", count)


def curved(xp, row):
    slopes = row.da[0, -1] * row.da[1, 3] + row.da[0, 0]
    return (slopes + row.d2a[0, 3, 4] + 0.01 * row.laplacian[1] - row.a[0]) ** 2


def eikonal(xp, row):
    return (sum(slope**2 for slope in row.da[0]) - 1) ** 2


@pytest.mark.parametrize(("function", "order"), [(curved, 2), (eikonal, 1)])
def test_losses_on_derivatives(backend, function, order):
    net = blocks.network(
        [MIXED, 12, 2], "tanh", RowLoss(function), backend=backend, dtype="float64"
    )
    terms = lambda oracle, X: oracle.row_terms(function, X, None, order)  # noqa: E731
    check_against_oracle(net, features(MIXED, 60), None, terms, 1e-11)


@pytest.mark.parametrize("n_out", [2, 4])
def test_jacobian_and_hessian(backend, n_out):
    first = FIRST_LAYERS["space"]
    net = blocks.network([first, 12, n_out], "tanh", backend=backend, dtype="float64")
    X = features(first, 30)
    _, jacobian, hessian = BlockOracle(net).derivatives(tensor(X, requires_grad=True), 2)
    assert_close(net.jacobian(X), np.moveaxis(jacobian.detach().numpy(), -1, 0), 1e-12)
    assert_close(net.hessian(X), np.moveaxis(hessian.detach().numpy(), -1, 0), 1e-12)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_lazily_updated_rows_train_as_if_swept(name):
    """The reference sweeps every table at each step."""
    first, (optimizer, l2) = [Embedding(7001, 20), 2, Embedding(140_001, 1)], OPTIMIZERS[name]
    X, y = features(first, 700), rows(700, 2)
    X[::3, 0] %= 5
    nets = [Network([first, 9, 2], seed=0, dtype="float64", backend=b) for b in ("numba", "numpy")]
    got, wanted = (
        net.fit(X, y, epochs=2, batch_size=150, optimizer=optimizer, l2=l2, shuffle=False)
        for net in nets
    )
    assert_close(got.loss, wanted.loss, 1e-12)
    assert_close(*map(everything, nets), 1e-12)


def test_shuffled_steps_are_the_steps_of_the_shuffled_rows(guards):
    first = [*MIXED, Embedding(9000, 32)]
    X, y = features(first, 2000), rows(2000, 2)
    nets = [Network([first, 9, 2], "tanh", seed=0, backend="numba") for _ in range(2)]

    seed = int(nets[0]._model.progress.random.integers(2**62))
    order = nets[0]._backend.permutation(X, seed)
    nets[0].fit(X, y, epochs=1, batch_size=900)
    nets[1].fit(X[order], y[order], epochs=1, batch_size=900, shuffle=False)
    assert np.array_equal(*map(everything, nets))


def test_training_matches_the_reference_and_keeps_its_bits(backend):
    X, y = features(MIXED, 900), rows(900, 2)
    nets = [Network([MIXED, 9, 2], "tanh", seed=0, backend=b) for b in (backend, backend, "numpy")]
    for net in nets:
        net.fit(X, y, epochs=2, batch_size=400, optimizer=fastbp.SGD(0.1), shuffle=False)
    assert np.array_equal(everything(nets[0]), everything(nets[1]))
    assert_close(everything(nets[0]), everything(nets[2]), 1e-5)


def test_frozen_tables_stay(backend):
    net, X = Network([MIXED, 9, 2], seed=0, backend=backend), features(MIXED, 900)
    net.frozen, table = 1, host(net.parameters["layers.0.0.table"]).copy()
    for optimizer in (fastbp.AdamW(), fastbp.Adam(clip_norm=1)):
        net.fit(X, rows(900, 2), epochs=1, batch_size=450, optimizer=optimizer)
    assert np.array_equal(host(net.parameters["layers.0.0.table"]), table)
    assert not host(net.gradients(X, rows(900, 2)).parameters["layers.0.2.table"]).any()


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (0, 7, "from 0 to 6"),
        (0, -1, "from 0 to 6"),
        (5, 2.5, "whole numbers"),
        (5, 1e30, "from 0 to 39"),
        (5, np.nan, "finite"),
        (4, 1.001, "from 0 to 1"),
        (3, -1e30, "from 0 to 1"),
        (3, np.inf, "finite"),
    ],
)
def test_out_of_range_is_named(backend, column, value, message):
    net, X = Network([MIXED, 9, 2], seed=0, backend=backend), features(MIXED, 300)
    before, X[217, column] = everything(net), value
    for call in (
        net.predict,
        net.jacobian,
        lambda X: net.gradients(X, X[:, 1:3]),
        lambda X: net.fit(X, X[:, 1:3]),
    ):
        with pytest.raises(ValueError, match=f"{message}.* at row 217, column {column}"):
            call(X)
    assert np.array_equal(everything(net), before)


@pytest.mark.parametrize("dtype", [np.int64, np.uint32, np.float64, ">i4"])
def test_large_categories_stay_exact(backend, dtype):
    net = Network([Embedding(2**24 + 4, 1), 1], seed=0, backend=backend)
    X = (2**24 + np.arange(4)[:, None]).astype(dtype)
    wanted = host(net.parameters["layers.0.table"][2**24 :]) * host(net.weights[0])
    assert_close(net.predict(X), wanted, 1e-6)


@pytest.mark.slow
def test_large_categories_stay_exact_in_training(backend):
    net = Network([Embedding(2**24 + 4, 1), 1], seed=0, backend=backend)
    X, y = np.array([[2**24 + 1]]), np.ones(1)
    before = host(net.parameters["layers.0.table"]).copy()
    net.fit(X, y, epochs=1, optimizer=fastbp.SGD(0.1))
    net.fit([(X, y)], epochs=1, optimizer=fastbp.SGD(0.1))
    assert np.flatnonzero(host(net.parameters["layers.0.table"]) != before).tolist() == [2**24 + 1]


def test_files_and_pickles(tmp_path):
    net, X = Network([MIXED, 9, 2], seed=0), features(MIXED, 50)
    net.fit(X, rows(50, 2), epochs=1)
    net.save(tmp_path / "net")
    for copy in (fastbp.load(tmp_path / "net"), pickle.loads(pickle.dumps(net))):
        assert copy.layers == [MIXED, 9, 2]
        assert np.array_equal(copy.predict(X), net.predict(X))
    assert_close(net[1:].predict(net[:1].predict(X)), net.predict(X), 1e-6)


def test_the_levels_of_a_grid():
    assert HashGrid(2, levels=7).resolutions == (16, 32, 64, 128, 256, 512, 1024)
    assert HashGrid(2).resolutions[:6] == (16, 21, 27, 36, 48, 64)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: HashGrid(4), "n_in must be at most 3"),
        (lambda: HashGrid(2, coarsest=64, finest=8), "finest must be at least"),
        (lambda: Embedding(0, 3), "categories must be at least 1"),
        (lambda: Fourier(2, scale=0), "scale"),
        (lambda: Network([3, Embedding(4, 2), 1]), "must be a first layer"),
        (lambda: Network([[2, fastbp.LayerNorm()], 1]), "must be a hidden layer"),
        (lambda: Network([[], 1]), "empty list"),
        (lambda: Network([3, [2, 2], 1]), r"only layers\[0\]"),
        (lambda: Network([Embedding(2**40, 3), 1]), "at most 2,147,483,648 parameters"),
    ],
)
def test_bad_blocks(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", FIRST_LAYERS)
def test_onnx(name, dtype, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    net = blocks.network([FIRST_LAYERS[name], 12, 3], "tanh", "cross_entropy", dtype=dtype)
    X = features(FIRST_LAYERS[name], 40).astype(dtype)
    fastbp.onnx.export(net, tmp_path / "net.onnx")
    session = runtime.InferenceSession(tmp_path / "net.onnx")
    assert_close(session.run(None, {"X": X})[0], BlockOracle(net).predict(X), TOLERANCES[dtype])
    if name != "waves":
        X[5] = -1
        assert np.isnan(session.run(None, {"X": X})[0][5]).all()


def test_onnx_keeps_large_categories_exact(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    net, X = Network([[Embedding(2**24 + 4, 1), 1], 1]), np.array([[2.0**24 + 1, 0.5]])
    fastbp.onnx.export(net, tmp_path / "net.onnx")
    (got,) = runtime.InferenceSession(tmp_path / "net.onnx").run(None, {"X": X})
    assert_close(got, net.predict(X), 1e-6)


@pytest.mark.parametrize("name", FIRST_LAYERS)
def test_to_module(name):
    net = blocks.network([FIRST_LAYERS[name], 12, 3], "tanh", dtype="float64")
    X, module = (
        features(FIRST_LAYERS[name], 40),
        pickle.loads(pickle.dumps(fastbp.torch.to_module(net))),
    )
    A = module(tensor(X))
    assert_close(A.detach(), BlockOracle(net).predict(X), 1e-12)
    A.sum().backward()
    slopes = net.backward(X, np.ones((40, 3))).parameters.values()
    got = sorted(
        parameter.grad.norm().item() for parameter in module.parameters() if parameter.requires_grad
    )
    assert_close(got, sorted(map(np.linalg.norm, slopes)), 1e-12)


def test_an_ensemble_trains_its_tables_as_each_member_would():
    first = [*MIXED, Embedding(9000, 32)]
    X, y = features(first, 200), rows(200, 2)
    ensemble = fastbp.Ensemble([Network([first, 9, 2], "tanh", seed=seed) for seed in (0, 1)])
    ensemble.fit(X, y, epochs=3, batch_size=64)
    (alone := Network([first, 9, 2], "tanh", seed=1)).fit(X, y, epochs=3, batch_size=64)
    assert_close(everything(ensemble.members[1]), everything(alone), 1e-6)


@pytest.mark.parametrize("count", [3, 3000])
def test_as_a_pytorch_module(count):
    module, X = fastbp.torch.MLP([MIXED, 12, 3], "tanh").double(), tensor(features(MIXED, count))
    parameters = list(module.parameters())
    fused, plain = module(X), torch.func.vmap(module)(X)
    assert_close(fused.detach(), plain.detach(), 1e-12)
    for got, wanted in zip(
        *(torch.autograd.grad(A.sum(), parameters) for A in (fused, plain)), strict=True
    ):
        assert_close(got, wanted, 1e-12)
    X[2, 5] = 40
    with pytest.raises(ValueError, match=r"got 40\.0 at row 2, column 5"):
        module(X)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_grid_with_no_bounds_takes_coordinates_within_rounding(backend, dtype):
    net = blocks.network([HashGrid(2, 3, 2, 64, 2, 9), 5, 1], "tanh", dtype=dtype).to(backend)
    exact = np.array([[0, 1], [1, 0], [0, 0.3], [1, 1]], dtype)
    rounded = np.where(exact == 0, -1e-7, np.where(exact == 1, 1 + 2e-7, exact)).astype(dtype)
    assert_close(net.predict(rounded), net.predict(exact), 1e-5)
    assert_close(net.jacobian(rounded), net.jacobian(exact), 1e-5)
    got, wanted = (net.gradients(X, np.ones(4)).parameters for X in (rounded, exact))
    assert_close(got["layers.0.table"], wanted["layers.0.table"], 1e-5)
    for outside in (-1e-6, 1 + 1e-6):
        with pytest.raises(ValueError, match=r"from 0 to 1, got .* at row 0, column 1"):
            net.predict([[0.5, outside]])


@pytest.mark.parametrize("first", [Fourier(2, 8), [1, Fourier(1, 8)]])
def test_parameters_bring_their_frequencies_to_another_network(first):
    X = np.random.default_rng(0).random((20, 2))
    encoder = Network([first, 6, 4, 1], "tanh", seed=0)[:2]
    net = Network([*encoder.layers, 3], "tanh", seed=1)
    net.parameters.update(encoder.parameters)
    np.testing.assert_array_equal(net[:2].predict(X), encoder.predict(X))


def test_parameters_whose_frequencies_do_not_fit_change_nothing():
    net, other = (Network([Fourier(n_in, 8), 1], seed=n_in) for n_in in (2, 3))
    before = net.predict([[0.1, 0.2]])
    with pytest.raises(ValueError, match="frequencies"):
        net.parameters.update(other.parameters)
    np.testing.assert_array_equal(net.predict([[0.1, 0.2]]), before)


@pytest.mark.parametrize("frozen", [1, ["weights.0", "biases.0"]])
def test_new_members_keep_the_frequencies_under_frozen_weights(frozen):
    X = np.random.default_rng(0).random((20, 2))
    net = Network([Fourier(2, 8), 6, 1], "tanh", seed=0)
    net.frozen = frozen
    for member in fastbp.Ensemble(net, 2).members:
        np.testing.assert_array_equal(member[:1].predict(X), net[:1].predict(X))
