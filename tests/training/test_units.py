"""Behind `Scaled(y)`, training does not depend on y's units."""

import numpy as np
import pytest

import fastbp
from fastbp import Network, RowLoss, Scaled

from ..blocks import rows
from ..helpers import assert_close, host

X = rows(256, 3)
Y = np.sin(X[:, :2]) + X[:, 2:] ** 2
SPREADS = (2.0**-45, 2.0**-10, 2.0**50)
"""Powers of two, so that the problems differ by no rounding."""

SQUARES = RowLoss(lambda xp, row: (row.a[0] - row.y[0]) ** 2 + (row.a[1] - row.y[1]) ** 2)


def network(spread, backend="numba", **options):
    return Network([3, 16, Scaled(spread * Y)], "tanh", seed=0, backend=backend, **options)


def assert_same_but_for_units(train, spread, tolerance=1e-4, **options):
    results = []
    for factor in (1, spread):
        train(net := network(factor, **options), factor * Y)
        results.append(host(net.predict(X))[:, :2] / factor)
    assert abs(results[0] - host(network(1, **options).predict(X))[:, :2]).max() > 0.01
    assert_close(results[1], results[0], tolerance)


def fit(net, y):
    net.fit(X, y, epochs=3, batch_size=32)


@pytest.mark.parametrize("spread", SPREADS)
def test_adam_on_every_route(every_route, spread):
    assert_same_but_for_units(fit, spread, backend=every_route)


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize("loss", ["absolute_error", "quantile", "gaussian"])
def test_losses_that_grow_by_other_powers(loss, spread):
    assert_same_but_for_units(fit, spread, loss=loss)


def test_a_loss_on_the_whole_row():
    assert_same_but_for_units(fit, 2.0**-30, loss=SQUARES)


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize("optimizer", [fastbp.AdamW(0.01), fastbp.LBFGS()], ids=["AdamW", "LBFGS"])
def test_minimize(optimizer, spread):
    def minimize(net, y):
        net.minimize(lambda: net.gradients(X, y), optimizer, steps=8)

    assert_same_but_for_units(minimize, spread)


def test_each_member_of_an_ensemble_has_its_own_unit(backend):
    y, alone = 2.0**-30 * Y, [network(spread, backend) for spread in (2.0**-30, 2.0**-29)]
    fit(ensemble := fastbp.Ensemble(alone), y)
    for member, net in zip(ensemble.members, alone, strict=True):
        fit(net, y)
        assert_close(member.predict(X), net.predict(X), 1e-5)


@pytest.mark.parametrize(
    "optimizer",
    [fastbp.Adam(0.01), fastbp.SGD(0.05, 0.9, clip_norm=1), fastbp.LBFGS()],
    ids=lambda optimizer: type(optimizer).__name__,
)
@pytest.mark.parametrize("loss", ["squared_error", "huber", "gaussian"])
def test_each_column_may_have_its_own_units(optimizer, loss):
    results = []
    for units in (1, np.array([2.0**-70, 2.0**40])):
        net = network(units, loss="gaussian" if loss == "gaussian" else "absolute_error")
        history = net.fit(X, units * Y, loss=loss, epochs=5, optimizer=optimizer, l2=0.01)
        results.append([*history.loss, *(net.predict(X)[:, :2] / units).ravel()])
    assert_close(results[1], results[0], 1e-5)


@pytest.mark.parametrize("optimizer", [fastbp.Adam(0.01), fastbp.LBFGS()], ids=["Adam", "LBFGS"])
@pytest.mark.parametrize(("own", "given"), [("huber", SQUARES), (SQUARES, "squared_error")])
def test_the_unit_follows_the_loss_of_the_call(optimizer, own, given):
    def fit_with_other(net, y):
        net.fit(X, y, loss=given, optimizer=optimizer, epochs=8)

    def minimize_other(net, y):
        net.minimize(lambda: net.gradients(X, y, loss=given) / 2, optimizer, steps=8)

    for train in (fit_with_other, minimize_other):
        assert_same_but_for_units(train, 2.0**-30, loss=own)


def test_the_loss_and_the_last_delta_are_of_the_standardised_targets(backend):
    y = Y * [1e-3, 1e5] + 7
    net = Network([3, 16, Scaled(y)], "tanh", seed=0, backend=backend, dtype="float64")
    errors = (host(net.predict(X)) - y) / y.std(axis=0)
    assert_close(net.gradients(X, y).loss, (errors**2).sum(axis=1).mean() / 2, 1e-10)
    assert_close(net.trace(X, y).D[-1], errors, 1e-10)


@pytest.mark.parametrize("loss", ["squared_error", "gaussian", SQUARES], ids=str)
def test_a_trace_satisfies_the_textbooks_equations(loss):
    y = np.column_stack([Y * [1e-3, 1e5] + 7, np.ones(len(Y))])
    net = Network([3, 16, Scaled(y)], "tanh", loss, seed=0, dtype="float64")
    trace, gradients = net.trace(X, y), net.gradients(X, y)
    assert_close(trace.Z[1], trace.A[0] @ net.weights[1].T + net.biases[1], 1e-12)
    assert_close(trace.D[1].T @ trace.A[0] / len(X), gradients.weights[1], 1e-12)
    assert_close(trace.A[1], net.predict(X), 1e-12)


@pytest.mark.parametrize("loss", ["squared_error", "gaussian"])
def test_a_constant_column_comes_back_as_that_constant(backend, loss, tmp_path):
    y = np.column_stack([Y[:, 0], np.full(len(Y), 3e-12)])
    net = Network([3, 8, Scaled(y)], "tanh", loss, seed=0, backend=backend)
    net.fit(X, y, epochs=30, optimizer=fastbp.Adam(0.03))
    net.save(tmp_path / "net")
    for each in (net, fastbp.load(tmp_path / "net"), fastbp.Ensemble(net, 1)):
        assert (host(each.predict(X))[:, 1] == np.float32(3e-12)).all()
    assert not host(net.gradients(X, y).weights[1])[1].any()
    y[7, 1] = 4e-12
    with pytest.raises(ValueError, match="4e-12 at row 7, column 1, but the last Scaled"):
        net.fit(X, y)
    assert np.isfinite(net.gradients(X, y, mask=y != 4e-12).loss)


@pytest.mark.parametrize("spread", SPREADS)
def test_a_termwise_loss_of_ones_own_reads_the_targets_as_they_are(spread):
    own = fastbp.Loss(lambda xp, a, y: (a - y) ** 2)
    net, y = network(spread, loss=own), spread * Y
    assert_close(net.gradients(X, y).loss, ((net.predict(X) - y) ** 2).sum(axis=1).mean(), 1e-5)
    assert_same_but_for_units(fit, spread, loss=own)


def test_float32_refuses_a_loss_of_ones_own_whose_squares_vanish():
    with pytest.raises(ValueError, match=r"spread is .*e-2.*float64"):
        fit(network(1e-20, loss=SQUARES), 1e-20 * Y)
    assert_same_but_for_units(fit, 2.0**-70, loss=SQUARES, dtype="float64")


@pytest.mark.parametrize("loss", ["poisson", "squared_error"])
def test_behind_an_exponential_it_multiplies_by_the_mean(backend, loss):
    random = np.random.default_rng(0)
    X = random.standard_normal((60, 3))
    y = random.poisson(np.exp(X[:, :2]) * [5e4, 3]) * 1.0
    options = {"output": "exp", "seed": 0, "dtype": "float64", "backend": backend}
    scaled, plain = (
        fastbp.Network([3, 6, last], "tanh", loss, **options) for last in (fastbp.Scaled(y), 2)
    )
    losses = [
        net.fit(X, own, epochs=3, batch_size=20).loss
        for net, own in ((scaled, y), (plain, y / y.mean(axis=0)))
    ]
    np.testing.assert_allclose(*losses, rtol=1e-10, equal_nan=False)
    np.testing.assert_allclose(
        scaled.predict(X), plain.predict(X) * y.mean(axis=0), rtol=1e-10, equal_nan=False
    )


def test_counts_that_are_constant_or_have_a_negative_mean():
    X, y = np.eye(4), np.c_[np.zeros(4), np.full(4, 7), np.arange(4)]
    net = fastbp.Network([4, fastbp.Scaled(y)], loss="poisson", seed=0)
    net.fit(X, y, epochs=5)
    np.testing.assert_allclose(net.predict(X)[:, :2], y[:, :2], rtol=1e-6, atol=1e-29)
    with pytest.raises(ValueError, match="must not be negative"):
        fastbp.Network([4, fastbp.Scaled(-y)], loss="poisson")


def test_counts_in_tiny_units_train_as_any_others():
    def predictions(unit):
        y = unit * np.exp(X[:, :1].astype(float))
        net = Network([3, 8, Scaled(y)], "tanh", "poisson", seed=0, dtype="float64")
        net.fit(X, y, epochs=3)
        return net.predict(X) / unit

    assert_close(predictions(1e-50), predictions(1), 1e-9)


def test_a_float64_network_takes_its_constant_column_in_float32():
    y = np.column_stack([Y[:, 0], np.full(len(Y), 0.1)])
    net = Network([3, Scaled(y)], seed=0, dtype="float64")
    assert_close(net.gradients(X, y.astype(np.float32)).loss, net.gradients(X, y).loss, 1e-5)
