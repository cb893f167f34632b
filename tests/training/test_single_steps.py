"""An epoch of one step is taken out of place on the CPU, and must equal any other."""

import numpy as np
import pytest

import fastbp

from ..helpers import assert_close

X = np.random.default_rng(0).normal(3, 2, (50, 5))
Y = np.sin(X[:, :2])

SETTINGS = {
    "descent": {"optimizer": fastbp.SGD(0.1)},
    "momentum": {"optimizer": fastbp.SGD(0.1, momentum=0.9), "l2": 0.01},
    "decay": {"optimizer": fastbp.AdamW(0.01, clip_norm=0.1)},
    "average": {"optimizer": fastbp.Adam(0.01), "average": 0.5},
}


def partly_frozen(backend="numba"):
    """Its fixed and frozen parameters are ones that a step must copy, and not update."""
    layers = [fastbp.Scaled(X), 9, fastbp.LayerNorm(), 7, 2, fastbp.Scaled(Y)]
    network = fastbp.Network(layers, "tanh", seed=0, backend=backend, dtype="float64")
    network.frozen = ["weights.1"]
    return network


def everything(network):
    return np.concatenate([array.ravel() for array in network.parameters.values()])


@pytest.mark.usefixtures("guards")
@pytest.mark.parametrize("name", SETTINGS)
def test_single_steps_give_the_bits_of_a_run_of_epochs(name):
    single, run, reference = partly_frozen(), partly_frozen(), partly_frozen("numpy")
    settings = SETTINGS[name] | {"batch_size": None}
    for frozen in (["weights.1"], ["biases.0"]):
        single.frozen = run.frozen = reference.frozen = frozen
        losses = [single.fit(X, Y, epochs=1, **settings).loss[0] for _ in range(3)]
        assert losses == run.fit(X, Y, epochs=3, **settings).loss
        reference.fit(X, Y, epochs=3, **settings)
    assert np.array_equal(everything(single), everything(run))
    assert_close(everything(single), everything(reference), 1e-10)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_step_that_overflows_leaves_the_weights_and_the_state(by_hand):
    def step(network, y):
        if by_hand:
            network.step(network.gradients(X, y), fastbp.Adam(0.01))
        else:
            network.fit(X, y, epochs=1, batch_size=None, optimizer=fastbp.Adam(0.01))

    broken, unbroken = (fastbp.Network([5, 9, 2], loss="absolute_error", seed=0) for _ in range(2))
    for network in (broken, unbroken):
        step(network, Y)
    # The loss and the gradient stay finite, and only the gradient's square overflows.
    kept = broken.weights[1].copy()
    broken.weights[1][:] = 1e25
    with pytest.raises(FloatingPointError, match="diverged"):
        step(broken, Y)
    broken.weights[1][:] = kept
    for network in (broken, unbroken):
        step(network, Y)
    assert np.array_equal(everything(broken), everything(unbroken))
