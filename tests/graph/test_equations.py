"""Constants, formula blocks, bounded grids and derivatives up to the fourth, against PyTorch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastbp import Embedding, Formula, HashGrid, Network, Residual, RowLoss
from fastbp_kernels.graph import tasks
from fastbp_kernels.graph.heads import Observed
from fastbp_kernels.graph.nodes import Backward, Forward, Reduce

from .. import blocks
from ..blocks import BlockOracle, everything, rows, scaled
from ..helpers import assert_close
from ..oracle import F, tensor

TOLERANCES = {"float32": 2e-4, "float64": 1e-10}
CONSTANTS = {"nu": 0.1, "k": 2.0, "unread": 1.0}


def periodic(xp, row):
    return [xp.sin(row.constants["k"] * row.x[0]), xp.cos(row.x[0]), row.x[-1], 1.5]


def gated(xp, row):
    return [row.a[0] * xp.tanh(row.a[-1]), row.a[1], row.a[1], row.x[0] + row.constants["nu"]]


def exact_at_start(xp, row):
    return [xp.cos(row.x[0]) + row.constants["nu"] * row.x[-1] * a for a in row.a]


def dot(xp, row):
    half = len(row.a) // 2
    return [sum(u * v for u, v in zip(row.a[:half], row.a[half:], strict=True))]


def burgers(xp, row):
    nu = row.constants["nu"]
    return (row.da[0, -1] + row.a[0] * row.da[0, 0] - nu * row.d2a[0, 0, 0] - row.y[0]) ** 2


def korteweg_de_vries(xp, row):
    return (row.da[0, -1] + 6 * row.a[0] * row.da[0, 0] + row.d3a[0, 0, 0, 0]) ** 2


def vorticity(xp, row):
    return (row.d3a[-1, 0, -1, 0] + row.d3a[0, -1, -1, 0] + row.laplacian[0] - row.y[0]) ** 2


def beam(xp, row):
    return (row.constants["k"] * row.d4a[0, 0, 0, 0, 0] - row.y[0]) ** 2


def twisted(xp, row):
    return (row.d4a[-1, -1, 0, -1, 0] + row.d4a[0, 0, -1, 0, 0] + row.da[0, 0]) ** 2


def prior(xp, row):
    return (row.constants["k"] - 3) ** 2 + 0 * row.x[0]


ORDERS = {burgers: 2, korteweg_de_vries: 1, vorticity: 2, beam: 0, twisted: 1, prior: 0}


def network(layers, *arguments, **options):
    return blocks.network(layers, "tanh", *arguments, constants=CONSTANTS, **options)


def grid(n_in):
    bounds = [-6, -5, -7][:n_in], 6.5
    return HashGrid(n_in, levels=2, table_size=64, coarsest=2, finest=5, bounds=bounds)


def check(net, function, m):
    X, y, tolerance = rows(m, net._model.plan.n_in), rows(m, 1, 1), TOLERANCES[net.dtype.name]
    oracle, loss, weights = BlockOracle(net), RowLoss(function), 1 + np.arange(m) % 3

    found = []

    def terms(X):
        found.append(oracle.row_terms(function, X, y, ORDERS[function]))
        return found[0]

    got = net.gradients(X, y, loss=loss, sample_weight=weights, l2=0.01, inputs=True)
    wanted = oracle.gradients(X, terms, weights, l2=0.01)
    assert_close(got.loss, wanted.loss, tolerance)
    assert_close(everything(got), everything(wanted), tolerance)
    assert_close(got.inputs, wanted.inputs, tolerance)
    constants = [
        [g.parameters[f"constants.{name}"].item() for name in CONSTANTS] for g in (got, wanted)
    ]
    assert_close(*constants, 10 * tolerance)
    assert_close(net.evaluate(X, y, loss), found[0].detach(), tolerance)


def check_matrices(net, m):
    X, tolerance = rows(m, net._model.plan.n_in), TOLERANCES[net.dtype.name]
    a, da, d2a = (
        d.detach() for d in BlockOracle(net).derivatives(tensor(X, requires_grad=True), 2)
    )
    assert_close(net.predict(X), a.T, tolerance)
    assert_close(net.jacobian(X), da.permute(2, 0, 1), tolerance)
    assert_close(net.hessian(X), d2a.permute(3, 0, 1, 2), tolerance)


def check_drawn(data, backend):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    n_in, width = draw(2, 1), draw(7, 4, 20)
    first = draw(Formula(periodic, n_in), grid(n_in), scaled(n_in), [Formula(periodic, 1), grid(1)])
    middle = draw([Formula(gated), width], [], [Residual(5)])
    last = draw([1, Formula(exact_at_start)], [2], [Formula(gated), 4, Formula(dot)])
    net = network([first, width, *middle, *last], backend=backend, dtype=draw(*TOLERANCES))
    check(net, draw(*ORDERS), m := draw(3, 250))
    check_matrices(net, m)


@settings(max_examples=3)
@given(data=st.data())
def test_drawn_networks(backend, data):
    check_drawn(data, backend)


@pytest.mark.slow
@pytest.mark.usefixtures("guards")
@settings(max_examples=10)
@given(data=st.data())
def test_drawn_networks_against_guard_pages(data):
    check_drawn(data, "numba")


def test_formulas_and_constants_on_every_route(every_route):
    layers = [Formula(periodic, 2), 5, 1, Formula(exact_at_start)]
    check(network(layers, backend=every_route), korteweg_de_vries, 20)


@pytest.mark.parametrize("function", ORDERS)
def test_every_equation_through_every_block(function):
    first = [Formula(periodic, 1), grid(2)]
    layers = [first, 6, Residual(5), Formula(gated), 5, 2, Formula(exact_at_start)]
    check(network(layers, backend="numpy", dtype="float64"), function, 5)


@pytest.mark.parametrize("name", [*blocks.SMOOTH, "elu", "exp"])
def test_fourth_derivatives_of_every_smooth_activation(name):
    options = {"constants": CONSTANTS, "backend": "numpy", "dtype": "float64"}
    check(blocks.network([2, 5, 1], name, **options), twisted, 9)


def test_a_loss_may_read_nothing_but_constants(backend):
    net = Network([2, 4, 1], constants={"k": 1.0}, backend=backend)
    got = net.gradients(rows(9, 2), loss=RowLoss(lambda xp, row: (row.constants["k"] - 3) ** 2))
    assert_close([got.loss, got.parameters["constants.k"].item()], [4, -4], 1e-6)


def test_the_dot_product_of_two_embeddings_as_logits(backend):
    width = 600 if backend == "numpy" else 3  # A formula so long is cut into pieces.
    layers = [[Embedding(5, width), Embedding(7, width)], Formula(dot)]
    net = blocks.network(layers, "tanh", "logistic", backend=backend, dtype="float64")
    random, oracle = np.random.default_rng(0), BlockOracle(net)
    X, y = random.integers([5, 7], size=(40, 2)) * 1.0, random.integers(2, size=40)

    def terms(_):
        logits = oracle.logits(tensor(X))[:, 0]
        return F.binary_cross_entropy_with_logits(logits, tensor(y * 1.0), reduction="none")

    assert_close(everything(net.gradients(X, y)), everything(oracle.gradients(X, terms)), 1e-10)
    assert_close(net.evaluate(X, y), terms(X).detach(), 1e-10)
    assert_close(net.predict(X), oracle.predict(X), 1e-10)


@pytest.mark.parametrize(
    ("function", "streams"), [(korteweg_de_vries, 4), (beam, 4), (twisted, 10)]
)
def test_only_the_streams_that_the_loss_needs_are_computed(function, streams):
    plan = Network([5, 8, 8, 1], "tanh", RowLoss(function), constants=CONSTANTS)._model.plan
    products = [n for n in tasks.gradient(plan, Observed(1)).nodes if isinstance(n, Forward)]
    assert sum(node.W == "weights.1" for node in products) == 1 + streams


@pytest.mark.parametrize(
    "read", [lambda row: row.d5a[0, 0, 0, 0, 0, 0], lambda row: row.d4a[0, 0, 0, 0, 0, 0]]
)
def test_a_fifth_derivative_is_refused_with_the_limit(read):
    with pytest.raises(ValueError, match=r"derivatives go up to order 4, which is row\.d4a"):
        Network([1, 4, 1], "tanh", RowLoss(lambda xp, row: read(row)))


def test_third_derivatives_of_a_piecewise_linear_network_are_refused():
    with pytest.raises(ValueError, match=r"order 3, but this network is piecewise .* are zero"):
        Network([2, 4, 1]).gradients(rows(3, 2), loss=RowLoss(korteweg_de_vries))


def test_evaluating_and_validating_have_no_backward_pass():
    net, X = network([Formula(periodic, 2), 8, 8, 1], RowLoss(burgers)), rows(50, 2)
    history = net.fit(X, X[:, 0], validation=(X[:20], X[:20, 1]), epochs=3)
    assert_close(history.validation_loss[-1], net.evaluate(X[:20], X[:20, 1]).mean(), 1e-5)
    (plan,) = {e.plan for e in net._model.engines.known.values() if e.plan.forward_only}
    for keeps_rows in (False, True):
        nodes = tasks.gradient(plan, Observed(1), keeps_rows).nodes
        assert not any(isinstance(node, Backward | Reduce) for node in nodes)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_coordinate_within_rounding_of_a_bound_is_inside(backend, dtype):
    low, high = np.array([-10, 0.1]), np.array([3, 0.7])
    layers = [[1, HashGrid(2, levels=2, coarsest=2, finest=5, bounds=(low, high))], 4, 1]
    net = blocks.network(layers, "tanh", backend=backend, dtype=dtype)
    edges = np.c_[[9, 9, 9, 9], [low, high, low - 1e-7 * abs(low), high * (1 + 1e-7)]]
    near = np.c_[[9, 9, 9, 9], [low + 1e-6, high - 1e-6] * 2]
    assert_close(net.predict(edges), net.predict(near), 1e-4)
    assert_close(net.jacobian(edges), net.jacobian(near), 1e-3)
    with pytest.raises(ValueError, match=r"from 0\.1 to 0\.7, got 0\.7001 at row 1, column 2"):
        net.predict([[9, 0, 0.5], [9, 0, 0.7001]])


@pytest.mark.parametrize("bounds", [(1, 1), (0, np.inf), (0, [1, 2, 3]), 5, (0, 1, 2), "ab"])
def test_bad_bounds_are_refused(bounds):
    with pytest.raises(ValueError, match="HashGrid's bounds must be"):
        HashGrid(2, bounds=bounds)
