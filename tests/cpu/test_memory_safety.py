"""The CPU kernels, with every array against a guard page, and scratch memory full of NaN."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastbp

from .. import strategies
from ..helpers import DTYPES, TOLERANCES, Case, assert_close, assert_same_gradients, parameters


@settings(max_examples=80)
@given(
    case=strategies.cases(),
    dtype=st.sampled_from(DTYPES),
    stored=st.sampled_from(["f4", "f8", "i1"]),
    order=st.sampled_from("CF"),
)
def test_networks(guards, case, dtype, stored, order):
    guards.clear()
    (X, y), network, reference = case.data(), case.network("numba", dtype), case.reference()
    X, options = X.astype(stored, order=order), {"sample_weight": case.sample_weight()}
    tolerance = 100 * TOLERANCES[dtype]  # Rounding X to integers can put a row on a kink.
    got, wanted = (
        each.gradients(X, y, inputs=True, l2=0.1, **options) for each in (network, reference)
    )
    assert_same_gradients(got, wanted, tolerance)
    assert_close(got.inputs, wanted.inputs, tolerance)
    assert_close(network.predict(X), reference.predict(X), tolerance)
    still = fastbp.AdamW(0, clip_norm=1)
    history = network.fit(
        X, y, epochs=1, batch_size=case.rows // 3 + 1, optimizer=still, l2=0.1, **options
    )
    assert_close(history.loss, [wanted.loss], tolerance)
    history = network.fit(
        X, y, epochs=3, dropout=[0.1] * len(case.activation), validation=(X, y), patience=5
    )
    assert np.isfinite(history.loss + history.validation_loss).all()
    assert guards >= {"forward", "gradient", "steps", "update", "series"}


@pytest.mark.usefixtures("guards")
@given(m=strategies.ROWS, n_in=strategies.WIDTHS, n_out=strategies.WIDTHS)
def test_single_operations(m, n_in, n_out):
    ops, A, W = fastbp.get_backend("numba"), np.ones((m, n_in), "f"), np.ones((n_out, n_in), "f")
    Z, _ = ops.forward(A, W, W[:, 0], "relu")
    D = ops.delta(Z, Z, "relu")
    assert (ops.backward(D, W) == (n_in + 1) * n_out).all()
    assert all((sums == n_in + 1).all() for sums in ops.reduce(D, A))


@pytest.mark.usefixtures("guards")
def test_skipping_zeros():
    case = Case((131, 150, 3), rows=1001)
    X, y = case.data()
    X *= X > 1.5
    assert_same_gradients(
        case.network("numba").gradients(X, y), case.reference().gradients(X, y), 1e-5
    )
    assert_close(case.network("numba").predict(X), case.reference().predict(X), 1e-5)


@pytest.mark.usefixtures("guards")
def test_nothing_done_to_the_parameter_lists_reaches_the_kernels():
    case = Case()
    network, (X, y) = case.network("numba"), case.data()
    with pytest.raises(ValueError, match="must have shape"):
        network.weights[0] = np.ones((99, 99))
    network.weights.append(np.ones((99, 3)))
    network.weights[0].shape = (5, 9)
    network.layers[0] = 99
    assert_same_gradients(network.gradients(X, y), case.reference().gradients(X, y), 1e-5)
    assert np.array_equal(parameters(network), parameters(case.network("numba")))
