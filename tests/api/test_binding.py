"""A network keeps what it has worked out for a call, and that never changes a result."""

import inspect

import numpy as np
import pytest

from fastbp import Network
from fastbp._calls import binding
from fastbp_kernels.cpu.runtime.program import Program

from ..helpers import Case, assert_close, assert_same_gradients

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((20, 3)), RANDOM.standard_normal(20)


def test_a_repeated_predict_binds_nothing_and_is_six_frames_from_its_kernel(monkeypatch):
    network, stacks, job = Network([3, 8, 1], backend="numba"), [], Program.job
    network.predict(X[:1])

    def recording(*arguments):
        stacks.append([frame.function for frame in inspect.stack(0)[1:]])
        return job(*arguments)

    monkeypatch.setattr(Program, "job", recording)
    monkeypatch.delattr(binding, "_bound")
    network.predict(X[1:2])
    (stack,) = stacks
    between = stack[: stack.index(inspect.currentframe().f_code.co_name)]
    assert len(between) <= 6
    assert "<lambda>" not in between


def test_the_kept_calls_are_bounded(monkeypatch):
    monkeypatch.setattr(binding, "MOST_CALLS", 4)
    network = Network([3, 1], backend="numpy", dtype="float64")
    for count in [*range(1, 20)] * 2:
        assert_close(network.predict(X[:count]), X[:count] @ network.weights[0].T, 1e-12)
        assert len(network._model.calls) <= 4


def test_a_repeated_call_follows_freezing(backend):
    network = Network([3, 8, 1], backend=backend, seed=0)
    for frozen in 0, 1, 0:
        network.frozen = frozen
        assert bool(network.gradients(X, Y).weights[0].any()) == (not frozen)


def test_a_repeated_call_still_checks_its_values(backend):
    network, labels = Network([3, 2], loss="cross_entropy", backend=backend), np.arange(20) % 2
    network.gradients(X, labels)
    with pytest.raises(ValueError, match="class labels"):
        network.gradients(X, labels + 1)
    with pytest.raises(ValueError, match="X must be finite"):
        network.gradients(X + np.inf, labels)


def test_a_repeated_call_follows_the_strides():
    network, wide = Network([3, 8, 1], backend="numba", dtype="float64"), np.hstack([X, X])
    wanted, losses = network.to("numpy").predict(X), network.to("numpy").evaluate(X, Y)
    for same in (X, np.asfortranarray(X), wide[:, 3:], X[::-1].copy()[::-1]) * 2:
        assert_close(network.predict(same), wanted, 1e-12)
        assert_close(network.evaluate(same, np.c_[Y, Y][:, 1]), losses, 1e-12)


@pytest.mark.parametrize("class_weight", [None, [0.5, 2, 3]])
@pytest.mark.parametrize("size", [None, 1, 1e-9, 1e9])
def test_weights_that_a_call_replaces_are_read_as_they_are_then(class_weight, size):
    """Class weights and extreme sample weights give a new array, of another dtype and stride."""
    case = Case(loss="cross_entropy")
    (X, y), net = case.data(), case.network("numba")
    weights = size and (size * np.arange(1, 1 + 3 * len(X), dtype=np.float32))[::3]
    options = {"sample_weight": weights, "class_weight": class_weight}
    wanted = case.network("numpy").gradients(X, y, **options)
    for _ in range(2):
        assert_same_gradients(net.gradients(X, y, **options), wanted, 1e-5)
