"""Extreme values."""

import numpy as np
import pytest

import fastbp

from ..helpers import ACTIVATIONS, Case, assert_close, assert_same_gradients, parameters


@pytest.mark.parametrize(("loss", "y"), [("logistic", [[0, 0], [1, 0]]), ("cross_entropy", [1, 1])])
def test_logits_of_ten_thousand(every_route, loss, y):
    network = fastbp.Network.from_arrays([np.eye(2)], [[0, 0]], loss=loss, backend=every_route)
    X = [[1e4, -1e4], [-1e4, 1e4]]
    g = network.gradients(X, y, reduction="sum")
    assert g.loss == {"logistic": 3e4, "cross_entropy": 2e4}[loss]
    assert g.biases[0].tolist() == {"logistic": [0, 1], "cross_entropy": [1, -1]}[loss]
    assert network.predict(X).tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("activation", [f for f in ACTIVATIONS if f != "sin"])
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_tiny_and_huge_inputs(backend, activation, size):
    case = Case(activation=activation, loss="absolute_error")
    (X, y), network, reference = case.data(), case.network(backend), case.reference()
    X = X * np.float32(size)
    got, wanted = network.gradients(X, y), reference.gradients(X, y)
    assert_same_gradients(got, wanted, 1e-5)
    assert_close(got.weights[0], wanted.weights[0], 1e-5)
    assert_close(network.predict(X), reference.predict(X), 1e-5)


def test_float64_has_room_beyond_float32(backend):
    case = Case(activation="relu", loss="absolute_error")
    X, y = (np.float64(array) * 1e100 for array in case.data())
    assert_same_gradients(
        case.network(backend, "float64").gradients(X, y), case.reference().gradients(X, y), 1e-12
    )
    for name, rows in [("X", (X, y / 1e100)), ("y", (X / 1e100, y))]:
        with pytest.raises(ValueError, match=f"{name} must be finite in float32"):
            case.network(backend).gradients(*rows)


@pytest.mark.parametrize("size", [1e-300, 1e-40, 1e40, 1e300])
def test_only_the_ratios_of_sample_weights_matter_to_a_mean(backend, size):
    case = Case()
    network, (X, y), weights = case.network(backend), case.data(), np.float64(case.sample_weight())
    wanted = network.gradients(X, y, sample_weight=weights)
    assert_same_gradients(network.gradients(X, y, sample_weight=size * weights), wanted, 1e-6)


def test_a_sum_over_rows_that_weigh_nothing_is_the_penalty(backend):
    case = Case()
    network = case.network(backend)
    g = network.gradients(*case.data(), sample_weight=np.zeros(37), reduction="sum", l2=2)
    assert_close(g.weights[0], 2 * case.reference().weights[0], 1e-7)
    assert not g.biases[0].any()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_a_float32_gradient_over_a_hundred_million_rows(backend):
    # Overlapping windows of a sequence with a short period give many rows in little memory.
    case, period = Case((2, 4, 1)), np.float32([0.3, 1.7, 0.9, 2.2, 1.1])
    sequence = np.tile(period, 20_000_001)
    X = np.lib.stride_tricks.sliding_window_view(sequence, 2)[:100_000_000]
    y = np.broadcast_to(np.float32(3), len(X))
    assert_same_gradients(
        case.network(backend).gradients(X, y), case.reference().gradients(X[:5], y[:5]), 1e-5
    )


def test_decaying_moments_never_go_subnormal():
    network = fastbp.Network([2, 1], backend="numba", seed=0)
    network.fit(np.ones((1, 2)), [5], epochs=1)
    network.fit(np.zeros((3000, 2)), np.zeros(3000), epochs=1, batch_size=1)
    moments = abs(network._model.progress.state)
    assert moments[0, 0] < 1e-35
    assert not ((moments > 0) & (moments < np.finfo(np.float32).tiny)).any()


def test_the_callers_floating_point_mode_is_kept(backend):
    case, tiny = Case(activation="identity"), np.finfo(np.float32).tiny
    network = case.network(backend)
    with np.errstate(all="raise"):
        network.fit(*Case().data(), epochs=1)
        with pytest.raises(FloatingPointError, match="diverged"):
            network.fit(*Case().data(), epochs=99, optimizer=fastbp.SGD(99))
        assert np.geterr()["over"] == "raise"
    assert tiny / np.float32(4) > 0
    assert np.isfinite(parameters(network)).all()
