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


def test_a_small_column_learns_beside_a_large_one():
    y = Y * [1e-6, 1]
    net = Network([3, 16, Scaled(y)], "tanh", seed=0)
    net.fit(X, y, epochs=100, batch_size=32, optimizer=fastbp.Adam(0.01))
    assert (np.std(host(net.predict(X)) - y, axis=0) < 0.7 * y.std(axis=0)).all()


def test_float32_refuses_targets_whose_squares_vanish():
    with pytest.raises(ValueError, match=r"spread is .*e-2.*float64"):
        network(1e-20)
    assert_same_but_for_units(fit, 2.0**-70, dtype="float64")
