"""The gradient is that of the loss that is reported, and the loss is the one in the docs."""

import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st

import fastbp

from .. import strategies
from ..helpers import Case, assert_close, host, parameters

STEP = 1e-7


@settings(max_examples=60)
@given(case=strategies.cases(), reduction=st.sampled_from(["mean", "sum"]))
def test_the_slope_along_each_array(backend, case, reduction):
    (X, y), network = case.data(), case.network(backend, "float64")
    options = {"l2": 0.1, "reduction": reduction, "sample_weight": case.sample_weight()}
    g, start = network.gradients(X, y, **options), case.reference()
    random = np.random.default_rng(0)
    for name in ("weights", "biases"):
        for i, (array, slope) in enumerate(
            zip(getattr(start, name), getattr(g, name), strict=True)
        ):
            direction, losses = random.standard_normal(array.shape), []
            direction /= np.linalg.norm(direction)
            for step in (STEP, -STEP, 0):
                getattr(network, name)[i] = array + step * direction
                losses.append(network.gradients(X, y, **options).loss)
            measured = (losses[0] - losses[1]) / (2 * STEP)
            slack = 1e-6 * (abs(g.loss) + np.linalg.norm(parameters(g)))
            assert abs(measured - np.vdot(slope, direction)) <= slack


@pytest.mark.parametrize(
    ("loss", "row_losses"),
    [
        ("squared_error", lambda z, y: (z - y) ** 2 / 2),
        ("logistic", lambda z, y: np.logaddexp(0, z) - y * z),
        ("cross_entropy", lambda z, y: -y * scipy.special.log_softmax(z, axis=1)),
    ],
)
def test_the_loss(every_route, loss, row_losses):
    case = Case(loss=loss, labels=False)
    (X, y), (W1, W2), (b1, b2) = case.data(), case.reference().weights, case.reference().biases
    mean = row_losses(np.tanh(X @ W1.T + b1) @ W2.T + b2, y).sum(1).mean()
    wanted = mean + 0.1 / 2 * ((W1**2).sum() + (W2**2).sum())
    assert_close(case.network(every_route).gradients(X, y, l2=0.1).loss, wanted, 1e-6)


def test_backward_behind_scaled_targets_is_in_their_units(backend):
    # The mean is 7 and the spread 5.
    net = fastbp.Network([2, fastbp.Scaled([[2], [12]])], backend=backend, dtype="float64")
    X, dA = np.array([[1.0, -2.0]]), np.array([[3.0]])
    got, before = net.backward(X, dA), net.predict(X)
    net.biases[0][0] += 1
    assert host(got.biases[0]) == pytest.approx((dA * (net.predict(X) - before))[0])
    assert got.loss == pytest.approx((dA * before).sum())
