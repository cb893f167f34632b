"""Files that earlier releases wrote, whose meaning the present format has to keep."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import fastbp
from fastbp import Huber, Scaled

from ..helpers import assert_close

STORED = Path(__file__).parents[1] / "stored"
X = np.random.default_rng(0).standard_normal((40, 3))
Y = 1000 * np.sin(X[:, :2]) * [1, 0.01]


def network(last, loss="squared_error"):
    return fastbp.Network([3, 4, last], "tanh", loss, seed=0, backend="numpy", dtype="float64")


def test_a_checkpoint_of_version_2_goes_on_in_standardised_units(tmp_path):
    path, y = shutil.copy(STORED / "version2_scaled.safetensors", tmp_path), Y[:, 0]
    stored, before = safetensors.numpy.load_file(path), fastbp.load(path).weights[0]
    net = network(Scaled(y))
    history = net.fit(X, y, epochs=5, validation=(X, y), patience=3, checkpoint=path)
    assert_close(history.validation_loss[:4], stored["history.validation_loss"] / y.var(), 1e-12)
    assert_close(abs(net.weights[0] - before).max(), 1e-3, 1e-3)  # Adam's first step is its rate.


def test_hubers_delta_of_version_2_stays_in_the_units_of_y(tmp_path):
    path = shutil.copy(STORED / "version2_huber.safetensors", tmp_path)
    fastbp.load(path).save(tmp_path / "again")
    net = fastbp.load(tmp_path / "again", "numpy")
    errors = abs(net.predict(X) - Y)
    terms = np.where(errors < 50, errors**2 / 2, 50 * (errors - 25))
    assert_close(net.gradients(X, Y).loss, terms.sum(axis=1).mean(), 1e-12)

    with pytest.raises(ValueError, match="another architecture"):
        network(Scaled(Y), Huber(50)).fit(X, Y, epochs=4, checkpoint=path)
    (net := network(Scaled(Y), Huber(50, standardised=False))).fit(X, Y, epochs=4, checkpoint=path)
    assert_close(net.gradients(X, Y).loss, 23761.676537758987, 1e-12)  # As version 2 went on.


def test_a_matrix_that_overflowed_in_version_3_is_dropped():
    net = fastbp.load(STORED / "version3_overflowed.safetensors")
    assert ((net.predict(X)[:, 0] > 0.5) == (X[:, 0] > 0)).all()
    assert net.fit(X, X[:, 1] > 0, epochs=3, optimizer=fastbp.BFGS()).reason == "epochs"


def test_an_average_that_was_edited_in_version_3_goes_on_as_it_did():
    net = fastbp.load(STORED / "version3_edited_average.safetensors", "numpy")
    history = net.fit(X, Y / 1000, epochs=1, average=0.9, batch_size=8)
    assert_close(history.loss, [0.1762704618351909], 1e-12)


def test_a_checkpoint_from_before_biases_were_drawn_resumes(tmp_path):
    path = shutil.copyfile(STORED / "version3_checkpoint.safetensors", tmp_path / "run")
    X = np.linspace(-1, 1, 24).reshape(8, 3)

    def fit(epochs, zeroes=False, bias=None, **options):
        net = fastbp.Network([3, 4, 1], "tanh", seed=0, dtype="float64")
        net.biases[0] = 0 * net.biases[0] if zeroes else bias or net.biases[0]
        net.fit(X, X.prod(axis=1), epochs=epochs, batch_size=4, shuffle=False, **options)
        return net.predict(X)

    for epochs in (3, 5):  # The second call resumes what the first has saved.
        np.testing.assert_allclose(fit(epochs, checkpoint=path), fit(epochs, zeroes=True), 1e-12)
    with pytest.raises(ValueError, match="other weights"):
        fit(6, bias=[1, 0, 0, 0], checkpoint=path)
