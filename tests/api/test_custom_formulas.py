import math
import pickle

import numpy as np
import pytest

import fastbp

from ..custom_formulas import SQUARED, TANH
from ..helpers import Case, assert_close, assert_same_gradients

X, Y = Case().data()


def test_copies_of_built_in_formulas(every_route):
    network = Case(activation=TANH, loss=SQUARED, output=TANH).network(every_route)
    wanted = Case(output="tanh").reference()
    assert network.route() == Case(output="tanh").network(every_route).route()
    assert_same_gradients(network.gradients(X, Y), wanted.gradients(X, Y), 1e-5)
    assert_close(pickle.loads(pickle.dumps(network)).predict(X), wanted.predict(X), 1e-5)


@pytest.mark.parametrize(
    ("value", "derivative"),
    [
        (lambda xp, z: xp.minimum(xp.maximum(z, -1), 1), lambda xp, z, a: (z >= -1) & (z <= 1)),
        (lambda xp, z: xp.where(z == 0, 1, xp.sin(z) / z), lambda xp, z, a: (xp.cos(z) - a) / z),
        (lambda xp, z: np.log(abs(z)), lambda xp, z, a: np.float32(1) / z),
        (lambda xp, z: np.where((z < 0) | (z != z), 0, z), lambda xp, z, a: xp.where(a, 1, 0)),
        (lambda xp, z: xp.sqrt(1 + z * z), lambda xp, z, a: z / a),
    ],
)
def test_every_operation_on_every_route(every_route, value, derivative):
    W, b = np.array([[0.7], [-0.4], [1.1]]), np.array([0.1, 0.2, 0.3])
    f, x = fastbp.Activation(value, derivative), np.linspace(0.6, 3.3, 20)[:, None]
    network = fastbp.Network.from_arrays([W, np.ones((1, 3))], [b, [0]], f, backend=every_route)
    z = x @ W.T + b
    assert_close(network.predict(x)[:, 0], value(np, z).sum(1), 1e-5)
    slopes = derivative(np, z, value(np, z)) * 1.0
    assert_close(network.backward(x, np.ones((20, 1))).biases[0], slopes.sum(0), 1e-5)


def test_editing_a_function_never_runs_a_stale_kernel(every_route):
    outputs = []
    for slope in (2, 3):
        f = fastbp.Activation(lambda xp, z: slope * z, lambda xp, z, a: slope, "scaled")  # noqa: B023
        outputs.append(fastbp.Network.from_arrays([[[1]]], [[0]], output=f, backend=every_route))
    assert [network.predict([[1]])[0, 0] for network in outputs] == [2, 3]


def test_a_name_stays_text(every_route):
    f = fastbp.Activation(lambda xp, z: z, lambda xp, z, a: 1, "\"'\n); raise SystemExit #")
    assert_close(
        Case(activation=f).network(every_route).predict(X),
        Case(activation="identity").reference().predict(X),
        1e-5,
    )


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda xp, z: z if z > 0 else 0, r"write xp.where\(condition, a, b\)"),
        (lambda xp, z: max(z, 0), "write xp.where"),
        (lambda xp, z: math.tanh(z), "write xp.exp for math.exp"),
        (lambda xp, z: xp.arctan(z), "cannot use arctan: write it with .*xp.tanh"),
        (lambda xp, z: np.round(z), "cannot use round"),
        (lambda xp, z: 2**z, "write xp.exp"),
        (lambda xp, z: z * np.ones(3), "constants must be single numbers"),
        (lambda xp, z: z / xp.sum(z), "must be elementwise"),
        (lambda z: z, r"of the form value\(xp, z\)"),
    ],
)
def test_what_a_formula_cannot_do(value, message):
    with pytest.raises(TypeError, match=message):
        fastbp.Activation(value, lambda xp, z, a: 1)


def test_a_wrong_derivative_is_refused():
    with pytest.raises(
        ValueError, match=r"the derivative of Activation\('f'\) must match .* the slope is"
    ):
        fastbp.Activation(lambda xp, z: xp.tanh(z), lambda xp, z, a: 1 - z * z, "f")
    with pytest.raises(ValueError, match="must match"):
        fastbp.Activation(lambda xp, z: z, lambda xp, z, a: xp.sqrt(z) / xp.sqrt(z))
    with pytest.raises(ValueError, match="must match"):
        fastbp.Loss(lambda xp, a, y: (a - y) ** 2, lambda xp, a, y: a - y)


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (lambda xp, z: xp.maximum(z, 0) + xp.log1p(xp.exp(-xp.abs(z))), "softplus"),
        # The branch that is left aside overflows.
        (lambda xp, z: xp.where(z > 30, z, xp.log(1 + xp.exp(z))), "softplus"),
        (lambda xp, z: z * (1 + xp.erf(z / math.sqrt(2))) / 2, "gelu"),
        (lambda xp, z: xp.maximum(z, 0) + xp.minimum(xp.expm1(xp.minimum(z, 0)), 1), "elu"),
        (lambda xp, z: xp.cos(math.pi / 2 - z), "sin"),
    ],
)
def test_a_derivative_is_derived(backend, value, name):
    ops, Z = fastbp.get_backend(backend), np.array([[-3, -0.2, 0, 0.7, 5, 1000]])
    wanted = fastbp.get_backend("numpy").delta(Z + 1, Z, name)
    np.testing.assert_allclose(ops.delta(Z + 1, Z, fastbp.Activation(value)), wanted, rtol=1e-9)


def test_the_derivative_of_a_loss_is_derived(every_route):
    loss = fastbp.Loss(lambda xp, a, y: xp.sqrt((a - y) ** 4) / 2)
    got = Case(loss=loss).network(every_route).gradients(X, Y)
    assert_same_gradients(got, Case().reference().gradients(X, Y), 1e-5)


@pytest.mark.parametrize("cap", [4, 6.1, 1e7])
def test_a_file_knows_its_formulas_at_every_scale(tmp_path, cap):
    def capped(cap):
        return fastbp.Activation(lambda xp, z: xp.minimum(xp.maximum(z, 0), cap), name="capped")

    stored, path = 6 if cap < 1e6 else 2e7, tmp_path / "net"
    fastbp.Network([2, 3, 1], capped(stored)).save(path)
    with pytest.raises(ValueError, match="the one given has other values"):
        fastbp.load(path, formulas=[capped(cap)])
    rewritten = fastbp.Activation(lambda xp, z: xp.maximum(xp.minimum(z, stored), 0), name="capped")
    assert fastbp.load(path, formulas=[rewritten]).activation == [rewritten]
