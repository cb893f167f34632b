"""An untaken branch or a zero factor adds nothing to any derivative of a user's formula.

The oracle is PyTorch, on a form of each function that never computes an infinity or a NaN.
"""

import pickle

import numpy as np
import pytest

import fastbp
from fastbp import Activation, Loss, Network, RowLoss

from ..helpers import assert_close, flat
from ..oracle import tensor, torch


def above_zero(function, otherwise=lambda z: 0 * z):
    return lambda z: torch.where(z > 0, function(torch.where(z > 0, z, 1)), otherwise(z))


FUNCTIONS = {
    "a root of a maximum": (
        lambda xp, z: xp.maximum(z, 0) ** 3 * xp.sqrt(xp.maximum(z, 0)),
        above_zero(lambda z: z**3.5),
    ),
    "a root in a branch": (
        lambda xp, z: xp.where(z > 0, xp.sqrt(1 + 9 * z) - 1, z / 2),
        above_zero(lambda z: (1 + 9 * z).sqrt() - 1, lambda z: z / 2),
    ),
    "a logarithm times z": (
        lambda xp, z: xp.where(z > 0, z**3 * xp.log(z), z),
        above_zero(lambda z: z**3 * z.log(), lambda z: z),
    ),
    "a power by way of a logarithm": (
        lambda xp, z: xp.exp(3.5 * xp.log(xp.maximum(z, 0))),
        above_zero(lambda z: z**3.5),
    ),
    "a product of infinities": (
        lambda xp, z: xp.exp(-(xp.log(z * (z > 0)) ** 2)),
        above_zero(lambda z: (-(z.log() ** 2)).exp()),
    ),
    "a quotient by zero": (
        lambda xp, z: z + xp.exp(-1 / xp.where(z > 0, z, 0)),
        above_zero(lambda z: z + (-1 / z).exp(), lambda z: z),
    ),
    "an overflow": (
        lambda xp, z: z / (1 + xp.exp(-1e6 * z)) + z * z,
        lambda z: z * torch.sigmoid(1e6 * z) + z * z,
    ),
    "a factor that only passes through zero": (lambda xp, z: z * z + z**3, lambda z: z * z + z**3),
}
each_function = pytest.mark.parametrize(("function", "safe"), FUNCTIONS.values(), ids=FUNCTIONS)

_random = np.random.default_rng(0)
WEIGHTS = [np.float32(_random.normal(0, 0.5, shape)) for shape in [(5, 2), (4, 5), (1, 4)]]
BIASES = [np.float32(_random.normal(0, 0.3, len(W))) for W in WEIGHTS]
X, Y = np.float32(_random.normal(size=(20, 2))), np.float32(_random.normal(size=(20, 1)))
# One unit of one row is exactly on the guard.
X[0] = BIASES[0][0] = 0


def network(activation, loss="squared_error", **options):
    return Network.from_arrays(WEIGHTS, BIASES, activation, loss, **{"dtype": "float64"} | options)


def one_row(activation, parameters=None):
    """The network in PyTorch, as a function of one row."""
    W0, W1, W2, b0, b1, b2 = parameters or map(tensor, WEIGHTS + BIASES)
    return lambda x: W2 @ activation(W1 @ activation(W0 @ x + b0) + b1) + b2


def wanted_gradient(activation, row_loss):
    def cost(parameters):
        each = torch.vmap(lambda x, y: row_loss(one_row(activation, parameters), x, y))
        return each(tensor(X), tensor(Y)).mean()

    return flat(torch.func.grad(cost)(list(map(tensor, WEIGHTS + BIASES))))


def gradient(net):
    found = net.gradients(X, Y)
    return flat(found.weights, found.biases)


@each_function
def test_derivatives_by_x(backend, function, safe):
    net, oracle = network(Activation(function), backend=backend), one_row(safe)
    assert_close(net.jacobian(X), torch.vmap(torch.func.jacrev(oracle))(tensor(X)), 1e-9)
    assert_close(net.hessian(X), torch.vmap(torch.func.hessian(oracle))(tensor(X)), 1e-9)


@each_function
def test_a_third_derivative_after_pickling(backend, function, safe):
    loss = RowLoss(lambda xp, row: (row.laplacian[0] + row.da[0, 1] - row.y[0]) ** 2)
    net = pickle.loads(pickle.dumps(network(Activation(function), loss, backend=backend)))

    def row_loss(f, x, y):
        return (torch.func.hessian(f)(x)[0].trace() + torch.func.jacrev(f)(x)[0, 1] - y[0]) ** 2

    assert_close(gradient(net), wanted_gradient(safe, row_loss), 1e-9)


@each_function
@pytest.mark.parametrize("kind", [Loss, RowLoss])
def test_in_a_loss(backend, kind, function, safe):
    if kind is Loss:
        loss = Loss(lambda xp, a, y: function(xp, a - y))
    else:
        loss = RowLoss(lambda xp, row: function(xp, row.a[0] - row.y[0]))
    wanted = wanted_gradient(torch.tanh, lambda f, x, y: safe(f(x) - y)[0])
    assert_close(gradient(network("tanh", loss, backend=backend)), wanted, 1e-9)


def test_in_a_fused_kernel(fused_gpu):
    function, safe = FUNCTIONS["a power by way of a logarithm"]
    net = network(Activation(function), backend=fused_gpu, dtype="float32")
    wanted = wanted_gradient(safe, lambda f, x, y: (f(x) - y)[0] ** 2 / 2)
    assert_close(gradient(net), wanted, 1e-4)


@pytest.mark.parametrize(
    "loss", [Loss(lambda xp, a, y: xp.sqrt(a)), RowLoss(lambda xp, row: xp.sqrt(row.a[0]))]
)
def test_the_guard_may_be_a_built_in_activation(backend, loss):
    net = network("tanh", loss, output="relu", backend=backend)
    assert 0 < np.count_nonzero(net.predict(X)) < len(X)
    wanted = wanted_gradient(torch.tanh, lambda f, x, y: above_zero(torch.sqrt)(f(x))[0])
    assert_close(gradient(net), wanted, 1e-9)


@each_function
def test_in_pytorch(function, safe):
    module = fastbp.torch.to_module(network(Activation(function), backend="numpy"))
    forward, reverse = torch.func.jacfwd, torch.func.jacrev
    for first, second in [(forward, forward), (forward, reverse), (reverse, reverse)]:
        got, wanted = (torch.vmap(second(first(f)))(tensor(X)) for f in (module, one_row(safe)))
        assert_close(got.detach(), wanted, 1e-9)


def test_built_in_formulas_have_no_guards():
    loss = RowLoss(lambda xp, row: row.laplacian[0])
    net = Network([2, 5, fastbp.LayerNorm(), 5, 1], ["tanh", "gelu"], loss, backend="numpy")
    assert "== 0" not in net.source("gradients")
    assert "== 0" in network(Activation(lambda xp, z: xp.tanh(z))).source("gradients")
