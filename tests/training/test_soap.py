"""SOAP against a plain version from the paper, and with the other options."""

import pickle

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fastbp
from fastbp import SOAP, Embedding, LayerNorm, Network, Residual, Scaled
from fastbp_kernels.cpu.planning import scheduling
from fastbp_kernels.cpu.runtime.program import Sharing

from ..helpers import assert_close, flat
from .plain_soap import PlainSoap

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-1, 1, (96, 3))
Y = np.c_[np.sin(3 * X[:, 0]) * X[:, 1], X.prod(axis=1)]


def everything(net):
    return flat(net.parameters.values())


def check(layers, X, y, optimizer, backend, frozen=0, epochs=4, tolerance=1e-7, **placement):
    net = Network(layers, "tanh", seed=0, dtype="float64", backend=backend, **placement)
    net.frozen = frozen
    plain, soap, start = net.to("numpy"), PlainSoap(), everything(net)
    net.fit(X, y, epochs=epochs, batch_size=20, shuffle=False, optimizer=optimizer, l2=0.01)
    for first in [*range(0, len(y), 20)] * epochs:
        g = plain.gradients(X[first : first + 20], y[first : first + 20], l2=0.01).parameters
        learning = {name: g[name] for name in g if name not in (frozen or ())}
        soap.step(dict(plain.parameters), learning, optimizer, optimizer.learning_rate)
    assert_close(everything(net) - start, everything(plain) - start, tolerance)


@pytest.mark.parametrize("weight_decay", [0, 0.3])
def test_against_the_paper(every_route, weight_decay):
    check([3, 9, 5, 2], X, Y, SOAP(0.02, weight_decay=weight_decay, refresh=6), every_route)


@pytest.mark.usefixtures("guards")
@settings(max_examples=15)
@given(st.lists(st.sampled_from([1, 2, 7, 16, 33, 70]), max_size=3), st.integers(1, 12))
@example([1], 10)
def test_any_widths(hidden, refresh):
    check([3, *hidden, 2], X, Y, SOAP(0.01, refresh=refresh), "numba", epochs=3, tolerance=1e-6)


@pytest.mark.parametrize(
    "sharing", [Sharing(48, 7, False), Sharing(48, 3, True), Sharing(48, 4, True, groups=2)]
)
@pytest.mark.parametrize("limit", [1, 3])
def test_any_number_of_threads(monkeypatch, sharing, limit):
    monkeypatch.setattr(scheduling, "sharing", lambda *_, **__: sharing)
    monkeypatch.setattr("fastbp_kernels.cpu.threads.limit", limit)
    check([3, 70, 130, 2], X, Y, SOAP(0.01, weight_decay=0.1), "numba", tolerance=1e-6)


@pytest.mark.parametrize("frozen", [["weights.1"], ["biases.0"], ["weights.0", "biases.0"]])
def test_only_what_learns_is_rotated(backend, frozen):
    check([3, 6, 5, 2], X, Y, SOAP(0.02), backend, frozen)


@pytest.mark.parametrize("categories", [4, 70_000])
def test_all_but_dense_layers_take_adams_step(categories):
    layers = [[Embedding(categories, 4), 3], 6, LayerNorm(), Residual(5), 2]
    check(layers, np.c_[np.arange(96) % 4, X], Y, SOAP(0.02), "numba", tolerance=1e-6)


def test_a_long_side_is_left_unrotated():
    check([3, 1025, 2], X, Y, SOAP(0.002), "numba", epochs=1, tolerance=1e-6)
    net = Network([3, 1025, 2])
    net.fit(X, Y, epochs=1, optimizer=SOAP())
    assert len(net._model.progress.state) == 3


def test_a_very_wide_first_layer_takes_adams_step():
    sparse = pytest.importorskip("scipy.sparse").random_array((96, 70_000), density=1e-3, rng=0)
    nets = [Network([70_000, 4], seed=0, dtype="float64") for _ in range(2)]
    for net, optimizer in zip(nets, [SOAP(), fastbp.Adam(3e-3, 0.95, 0.95)], strict=True):
        net.fit(sparse, np.tile(Y, 2), epochs=2, batch_size=20, optimizer=optimizer)
    assert_close(*map(everything, nets), 1e-12)


def test_several_calls_files_and_pickles_give_the_same_bits(tmp_path):
    options = {"batch_size": 32, "average": 0.9, "dropout": 0.1, "optimizer": SOAP(refresh=4)}
    whole, net = (Network([3, 20, 2], seed=0) for _ in range(2))
    whole.fit(X, Y, epochs=6, **options)
    net.fit(X, Y, epochs=1, **options)
    net.save(tmp_path / "net")
    (net := fastbp.load(tmp_path / "net")).fit(X, Y, epochs=2, **options)
    (net := pickle.loads(pickle.dumps(net))).fit(X, Y, epochs=3, **options)
    assert np.array_equal(everything(net), everything(whole))


def test_steps_of_ones_own_are_those_of_fit(backend):
    nets = [Network([3, 8, 2], "tanh", seed=0, dtype="float64", backend=backend) for _ in range(3)]
    nets[0].fit(X, Y, epochs=12, batch_size=None, optimizer=SOAP())
    nets[1].minimize(lambda: nets[1].gradients(X, Y), SOAP(), steps=12)
    for _ in range(12):
        kept = (g := nets[2].gradients(X, Y)) * 1
        nets[2].step(g, SOAP())
        assert np.array_equal(flat(g.weights), flat(kept.weights))
    for net in nets[1:]:
        assert_close(everything(net), everything(nets[0]), 1e-8)


def test_zero_gradients_and_dead_units_stay_finite():
    net = Network([3, 8, 8, 2], seed=0)
    net.biases[0][:4] = -100
    dead = net.weights[0][:4].copy()
    net.fit(X, Y, epochs=100, batch_size=8, optimizer=SOAP(0.01))
    assert np.isfinite(everything(net)).all()
    np.testing.assert_allclose(net.weights[0][:4], dead, atol=1e-3)

    before = everything(net)
    net.fit(X, net.predict(X), epochs=30, batch_size=None, optimizer=SOAP(), restart=True)
    assert np.array_equal(everything(net), before)


@pytest.mark.parametrize("unit", [1e-9, 1e12])
@pytest.mark.parametrize("loss", ["squared_error", fastbp.Loss(lambda xp, a, y: (a - y) ** 2)])
def test_any_units_behind_scaled(unit, loss):
    Y = np.sin(2 * X[:, :2]) + X[:, 2:] ** 2
    errors, optimizer = [], SOAP(fastbp.schedules.Cosine(0.02, 100))
    for scale in (1, unit):
        net = Network([Scaled(scale * X), 16, 16, 2, Scaled(scale * Y)], "tanh", loss, seed=0)
        net.fit(scale * X, scale * Y, epochs=100, batch_size=32, optimizer=optimizer)
        errors.append(np.linalg.norm(net.predict(scale * X) / scale - Y) / np.linalg.norm(Y))
    assert errors[0] < 0.05
    assert errors[1] == pytest.approx(errors[0], rel=0.1)


def test_divergence_leaves_the_last_whole_epoch():
    before = everything(net := Network([3, 8, 2], seed=0))
    with pytest.raises(FloatingPointError, match="diverged"):
        net.fit(X, Y, batch_size=4, optimizer=SOAP(1e30))
    assert np.array_equal(everything(net), before)


def test_in_an_estimator():
    pytest.importorskip("sklearn")
    losses = []
    for optimizer in (SOAP(0.01), fastbp.Adam(0.01)):
        model = fastbp.sklearn.MLPRegressor(
            hidden_layer_sizes=(16, 16),
            activation="tanh",
            optimizer=optimizer,
            batch_size=32,
            random_state=0,
            alpha=0,
        )
        for _ in range(100):
            model.partial_fit(X, Y)
        losses.append(model.loss_)
    assert losses[0] < losses[1] / 2
