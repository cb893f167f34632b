"""Jacobians, Hessians and losses on them, against PyTorch in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastbp
from fastbp import LayerNorm, Network, Residual, RowLoss
from fastbp_kernels.graph import tasks
from fastbp_kernels.graph.heads import Observed
from fastbp_kernels.graph.nodes import Backward, Forward

from .. import blocks
from ..blocks import BlockOracle, everything, rows, scaled
from ..helpers import assert_close
from ..oracle import FUNCTIONS, tensor

TOLERANCES = {"float32": 1e-4, "float64": 1e-10}


def eikonal(xp, row):
    return (xp.sqrt(sum(slope**2 for slope in row.da[0]) + 0.01) - 1) ** 2


def one_input(xp, row):
    return sum((row.da[k, 0] - row.y[0]) ** 2 for k in range(len(row.a)))


def poisson(xp, row):
    return (row.laplacian[0] - xp.sin(row.x[0])) ** 2


def burgers(xp, row):
    return (row.da[0, -1] + row.a[0] * row.da[0, 0] - 0.1 * row.d2a[0, 0, 0] - row.y[0]) ** 2


def crossed(xp, row):
    return (row.d2a[-1, 0, -1] + row.d2a[0, -1, 0] + sum(row.da[-1])) ** 2


ORDERS = {eikonal: 1, one_input: 1, poisson: 2, burgers: 2, crossed: 2}


def check_residual(net, function, m):
    X, y, tolerance = rows(m, net._model.plan.n_in), rows(m, 1, 1), TOLERANCES[net.dtype.name]
    oracle, got = BlockOracle(net), net.gradients(X, y, loss=RowLoss(function), inputs=True)
    wanted = oracle.gradients(X, lambda X: oracle.row_terms(function, X, y, ORDERS[function]))
    assert_close(got.loss, wanted.loss, tolerance)
    assert_close(everything(got), everything(wanted), tolerance)
    assert_close(got.inputs, wanted.inputs, tolerance)


def check_matrices(net, m):
    X, tolerance = rows(m, net._model.plan.n_in), TOLERANCES[net.dtype.name]
    _, slopes, bends = BlockOracle(net).derivatives(tensor(X, requires_grad=True), 2)
    assert_close(net.jacobian(X), slopes.detach().permute(2, 0, 1), tolerance)
    assert_close(net.hessian(X), bends.detach().permute(3, 0, 1, 2), tolerance)


def check_drawn(data, backend):
    n_in, n_out = (data.draw(st.integers(1, most)) for most in (4, 3))
    layers = data.draw(blocks.layers(n_in, n_out, most_hidden=2))
    layers.insert(1, 6)
    dtype, f = (data.draw(st.sampled_from(names)) for names in ([*TOLERANCES], ["tanh", "gelu"]))
    net, m = (
        blocks.network(layers, f, backend=backend, dtype=dtype),
        data.draw(st.sampled_from([3, 250])),
    )
    check_residual(net, data.draw(st.sampled_from(list(ORDERS))), m)
    check_matrices(net, m)


@settings(max_examples=8)
@given(data=st.data())
def test_drawn_networks(backend, data):
    check_drawn(data, backend)


@pytest.mark.slow
@pytest.mark.usefixtures("guards")
@settings(max_examples=15)
@given(data=st.data())
def test_drawn_networks_against_guard_pages(data):
    check_drawn(data, "numba")


@pytest.mark.parametrize("function", [eikonal, burgers])
def test_every_block_on_every_route(every_route, function):
    layers = [scaled(2), 10, Residual(5), LayerNorm(), scaled(2)]
    check_residual(net := blocks.network(layers, "tanh", backend=every_route), function, 20)
    check_matrices(net, 20)


@pytest.mark.parametrize("name", [*blocks.SMOOTH, "elu", "exp"])
def test_every_smooth_activation(name):
    check_residual(blocks.network([2, 5, 5, 1], name, backend="numpy", dtype="float64"), poisson, 9)


@pytest.mark.parametrize("derivative", [None, lambda xp, z, a: (1 - a * a) ** 2 / (1 - a * a) ** 1])
def test_an_activation_of_ones_own(backend, monkeypatch, derivative):
    f = fastbp.Activation(lambda xp, z: 2 / (1 + xp.exp(-2 * z)) - 1, derivative)
    monkeypatch.setitem(FUNCTIONS, f, FUNCTIONS["tanh"])
    check_residual(blocks.network([2, 5, 5, 1], f, backend=backend, dtype="float64"), burgers, 9)


@pytest.mark.parametrize("layers", [[18, 5, 2], [17, 5, 19], [2, 5, 19]])
def test_more_streams_than_one_pass_takes(layers):
    check_matrices(
        blocks.network(layers, "tanh", "cross_entropy", backend="numpy", dtype="float64"), 3
    )


@pytest.mark.parametrize(
    ("function", "n_in", "n_out", "passes"),
    [(eikonal, 50, 1, 2), (one_input, 3, 50, 2), (poisson, 5, 1, 7), (burgers, 2, 1, 4)],
)
def test_only_what_the_loss_reads_is_computed(function, n_in, n_out, passes):
    plan = Network([n_in, 8, 8, 8, n_out], "tanh", RowLoss(function))._model.plan
    products = [
        n for n in tasks.gradient(plan, Observed(1)).nodes if isinstance(n, Forward | Backward)
    ]
    assert sum(node.W == "weights.1" for node in products) == 2 * passes


def test_second_derivatives_of_a_piecewise_linear_network_are_refused(backend):
    net, X = Network([2, 8, 8, 1], ["relu", "leaky_relu"], backend=backend), rows(5, 2)
    with pytest.raises(ValueError, match="piecewise linear, so they are zero"):
        net.fit(X, loss=RowLoss(poisson))
    assert not net.hessian(X).any()
    assert net.gradients(X, loss=RowLoss(eikonal)).loss > 0


def test_derivatives_follow_a_frames_columns():
    frame = pytest.importorskip("pandas").DataFrame(rows(9, 3), columns=[*"abc"])
    net, order = Network([3, 8, 2], "tanh"), [2, 0, 1]
    net.fit(frame, rows(9, 2), epochs=1)
    shuffled = frame.iloc[:, order]
    assert np.array_equal(net.jacobian(shuffled), net.jacobian(frame)[..., order])
    assert np.array_equal(net.hessian(shuffled), net.hessian(frame)[..., order][:, :, order])
    with pytest.raises(ValueError, match=r"X must be finite .* row 0.* 'a'"):
        net.jacobian(frame * np.nan)


def test_a_differential_equation_is_solved():
    """u″ = −u, with u(0) = 0 and u′(0) = 1."""
    net, x = Network([1, 16, 1], "tanh", seed=0), np.linspace(0, 3, 100)[:, None]
    equation = RowLoss(lambda xp, row: (row.laplacian[0] + row.a[0]) ** 2)
    start = RowLoss(lambda xp, row: row.a[0] ** 2 + (row.da[0, 0] - 1) ** 2)
    net.fit(x, loss=equation, epochs=2, batch_size=32)
    net.minimize(
        lambda: net.gradients(x, loss=equation) + net.gradients(x[:1], loss=start), steps=500
    )
    assert_close(net.predict(x), np.sin(x), 0.01)
