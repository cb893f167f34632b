import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import fastbp
from fastbp_kernels.formulas import dropout

from .. import strategies
from ..helpers import (
    ACTIVATIONS,
    DTYPES,
    HEADS,
    TOLERANCES,
    Case,
    assert_close,
    assert_same_gradients,
    parameters,
)
from ..oracle import FUNCTIONS, Oracle, tensor, torch

OPTIONS = {
    "l2": st.sampled_from([0.0, 0.03]),
    "reduction": st.sampled_from(["mean", "sum"]),
    "weighted": st.booleans(),
}


def check(case, backend, dtype, weighted, **options):
    (X, y), network, oracle = case.data(), case.network(backend, dtype), Oracle(case)
    options["sample_weight"] = case.sample_weight() if weighted else None
    got, wanted = network.gradients(X, y, **options), oracle.gradients(X, y, **options)
    assert_same_gradients(got, wanted, TOLERANCES[dtype])
    got = network.gradients(X, y, inputs=True, **options)
    assert_same_gradients(got, wanted, TOLERANCES[dtype])
    assert_close(got.inputs, wanted.inputs, TOLERANCES[dtype])
    assert_close(network.predict(X), oracle.predict(X), TOLERANCES[dtype])
    assert parameters(got).dtype == network.predict(X).dtype == dtype
    return network


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=100)
@given(case=strategies.cases(), **OPTIONS)
def test_gradients_and_predictions(backend, dtype, case, l2, reduction, weighted):
    check(case, backend, dtype, weighted, l2=l2, reduction=reduction)


@settings(max_examples=12)
@given(
    case=strategies.cases(strategies.around(2, 16, 32), strategies.around(2, 32, 96), depth=3),
    **OPTIONS,
)
def test_fused_gpu_kernels_on_drawn_shapes(fused_gpu, case, l2, reduction, weighted):
    check(case, fused_gpu, "float32", weighted, l2=l2, reduction=reduction)


@pytest.mark.parametrize(
    "case",
    [Case(activation=f) for f in ACTIVATIONS]
    + [Case(loss=loss, output=output) for loss, output in HEADS]
    + [Case(loss="cross_entropy", labels=False)],
    ids=lambda case: f"{case.activation}-{case.loss}-{case.output}",
)
def test_each_formula(every_route, case):
    network = check(case, every_route, "float32", weighted=True, l2=0.1)
    assert network.route().name == network.route("predict").name


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "case",
    [Case((300, 700, 530, 33), "relu", "cross_entropy", rows=rows) for rows in (1, 9, 100, 700)]
    + [Case((1100, 20, 1100), rows=1300), Case((4, 32, 16, 4), rows=300_001)],
    ids=lambda case: f"{case.layers}-{case.rows}",
)
def test_large_shapes(backend, dtype, case):
    check(case, backend, dtype, weighted=True, l2=0.01)


@given(case=strategies.cases())
def test_trace(backend, case):
    (X, y), oracle = case.data(), Oracle(case)
    cost = oracle.cost(X, y, reduction="sum")
    trace = case.network(backend, "float64").trace(X, y)
    deltas = torch.autograd.grad(cost, oracle.Z)
    for got, wanted in zip(
        trace.Z + trace.A + trace.D, [*oracle.Z, *oracle.A, *deltas], strict=True
    ):
        assert_close(got, wanted.detach(), 1e-12)


@pytest.mark.parametrize("dtype", DTYPES)
@given(
    m=strategies.ROWS,
    n_in=strategies.WIDTHS,
    n_out=strategies.WIDTHS,
    activation=st.sampled_from([*ACTIVATIONS, "softmax"]),
)
def test_the_four_operations(backend, dtype, m, n_in, n_out, activation):
    ops, random, tolerance = (
        fastbp.get_backend(backend),
        np.random.default_rng(m),
        TOLERANCES[dtype],
    )
    shapes = (m, n_in), (n_out, n_in), (n_out,), (m, n_out)
    A_prev, W, b, dA = (random.normal(0.05, 0.2, shape).astype(dtype) for shape in shapes)

    Z, A = ops.forward(A_prev, W, b, activation)
    assert_close(Z, torch.nn.functional.linear(*map(tensor, (A_prev, W, b))), tolerance)
    exact_Z = tensor(Z, requires_grad=True)
    exact_A = FUNCTIONS[activation](exact_Z)
    assert_close(A, exact_A.detach(), tolerance)
    D = ops.delta(dA, Z, activation)
    assert_close(D, torch.autograd.grad(exact_A, exact_Z, tensor(dA))[0], tolerance)
    assert_close(ops.backward(D, W), tensor(D) @ tensor(W), tolerance)
    dW, db = ops.reduce(D, A_prev)
    assert_close(dW, tensor(D).T @ tensor(A_prev) / m, tolerance)
    assert_close(db, tensor(D).mean(0), tolerance)
    assert {array.dtype.name for array in (Z, A, D, dW, db)} == {dtype}
    assert not np.shares_memory(Z, A)


def sgd(*settings, **keywords):
    return lambda oracle: torch.optim.SGD(oracle.weights + oracle.biases, *settings, **keywords)


def adam(*settings, decay=0):
    return lambda oracle: torch.optim.AdamW(
        [
            {"params": oracle.weights, "weight_decay": decay},
            {"params": oracle.biases, "weight_decay": 0},
        ],
        *settings,
    )


def falling(epoch):
    return 0.02 / (1 + epoch)


OPTIMIZERS = {
    "sgd": (fastbp.SGD(0.01), sgd(0.01)),
    "momentum": (fastbp.SGD(falling, 0.8), sgd(0, 0.8)),
    "nesterov": (fastbp.SGD(0.01, 0.8, nesterov=True), sgd(0.01, 0.8, nesterov=True)),
    "clipped": (fastbp.SGD(0.1, clip_norm=0.3), sgd(0.1)),
    "adam": (fastbp.Adam(0.01, 0.8, 0.9, 1e-3), adam(0.01, (0.8, 0.9), 1e-3)),
    "adamw": (
        fastbp.AdamW(falling, epsilon=1e-3, weight_decay=0.5, clip_norm=1),
        adam(0, (0.9, 0.999), 1e-3, decay=0.5),
    ),
}


def check_training(case, backend, dtype, name, batch_size):
    (X, y), network, oracle = case.data(), case.network(backend, dtype), Oracle(case)
    ours, theirs = OPTIMIZERS[name][0], OPTIMIZERS[name][1](oracle)

    def prepare(epochs):
        if ours.clip_norm:
            torch.nn.utils.clip_grad_norm_(oracle.weights + oracle.biases, ours.clip_norm)
        for group in theirs.param_groups if callable(ours.learning_rate) else ():
            group["lr"] = ours.learning_rate(epochs)

    weights = case.sample_weight() + 0.25
    options = {"epochs": 2, "batch_size": batch_size, "l2": 0.02, "sample_weight": weights}
    history = network.fit(X, y, optimizer=ours, shuffle=False, **options)
    assert_close(
        history.loss, oracle.fit(X, y, theirs, prepare=prepare, **options), 10 * TOLERANCES[dtype]
    )
    assert_close(parameters(network), oracle.parameters(), 10 * TOLERANCES[dtype])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer(every_route, name):
    check_training(Case(loss="cross_entropy"), every_route, "float32", name, batch_size=16)


@given(
    case=strategies.cases(rows=st.integers(1, 700)).filter(lambda case: case.output != "exp"),
    name=st.sampled_from(list(OPTIMIZERS)),
    steps=st.integers(1, 5),
)
def test_training(backend, case, name, steps):
    check_training(case, backend, "float64", name, batch_size=case.rows // steps + 1)


@pytest.mark.parametrize(
    ("loss", "output"), [("cross_entropy", "softmax"), ("squared_error", "gelu")]
)
def test_backward_from_an_outer_loss(every_route, loss, output):
    case = Case(loss=loss, output=output)
    X, oracle = case.data()[0], Oracle(case)
    dA, rows = np.sin(X[:, :3]), tensor(X, requires_grad=True)
    outer = (oracle.layers(rows)[1][-1] * tensor(dA)).sum()
    dX, *slopes = torch.autograd.grad(outer, [rows, *oracle.weights, *oracle.biases])
    g = case.network(every_route).backward(X, dA)
    assert_close(parameters(g), torch.cat([slope.ravel() for slope in slopes]), 1e-5)
    assert_close(g.inputs, dX, 1e-5)
    assert_close(g.loss, outer.item(), 1e-5)


def test_class_weights(backend):
    case, by_class = Case(loss="cross_entropy"), [0.5, 2, 3]
    (X, y), oracle = case.data(), Oracle(case)
    wanted = torch.nn.functional.cross_entropy(
        oracle.layers(tensor(X))[0][-1], tensor(y), tensor(np.float64(by_class))
    )
    assert_close(
        case.network(backend).gradients(X, y, class_weight=by_class).loss, wanted.item(), 1e-6
    )


@pytest.mark.parametrize("activation", ["tanh", "gelu"])
def test_a_step_with_dropout_follows_the_thinned_networks_gradient(every_route, activation):
    case, rates = Case((5, 20, 3, 7, 2), activation, rows=70), [0.5, 0, 0.2]
    (X, y), network, oracle = case.data(), case.network(every_route), Oracle(case)
    key = copy.deepcopy(network._model.progress.random).integers(dropout.KEYS)
    places, units = np.arange(70.0)[:, None], np.split(np.arange(30.0), [20, 23])
    for layer, rate in enumerate(rates):
        operands = np.ones(1), places, np.zeros(1), units[layer], np.float64([key]), rate
        oracle.masks[layer] = tensor(*dropout.drop(np, *operands))
    wanted, before = oracle.gradients(X, y), parameters(network)
    history = network.fit(X, y, epochs=1, batch_size=None, optimizer=fastbp.SGD(1), dropout=rates)
    assert_close(before - parameters(network), parameters(wanted), 1e-5)
    assert_close(history.loss, [wanted.loss], 1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layers", [(784, 128, 10), (130, 100, 3), (200, 300)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_inputs_that_are_mostly_zero(dtype, layers, order):
    case = Case(layers, loss="cross_entropy", rows=1500)
    (X, y), network, oracle = case.data(), case.network("numba", dtype), Oracle(case)
    X = np.asarray(X * (X > 1.5), order=order)
    assert network._model.engine._entering(X, len(X)).sparse
    assert_same_gradients(network.gradients(X, y), oracle.gradients(X, y), TOLERANCES[dtype])
    assert_close(network.predict(X), oracle.predict(X), TOLERANCES[dtype])
    network.fit(X, y, epochs=1, optimizer=fastbp.SGD(0.1), batch_size=700, shuffle=False)
    oracle.fit(X, y, sgd(0.1)(oracle), 1, 700, np.ones(len(X)), prepare=float)
    assert_close(parameters(network), oracle.parameters(), TOLERANCES[dtype])
    X[-1, -1] = np.nan
    with pytest.raises(ValueError, match="X must be finite"):
        network.predict(X)


def test_adam_counts_the_steps_of_each_layer_that_is_thawed(every_route):
    check_thawing(every_route, np.random.default_rng(0).random((8, 5)))


def test_adam_counts_the_steps_of_a_thawed_table_that_is_updated_lazily():
    check_thawing("numba", scipy.sparse.random_array((8, 70_000), density=1e-4, rng=0).tocsr())


def check_thawing(backend, X):
    y = np.linspace(-1, 1, 8)
    network = fastbp.Network([X.shape[1], 4, 3, 1], "tanh", seed=0, backend=backend)
    module = fastbp.torch.to_module(network.to("numpy")).double()
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    rows = torch.tensor(scipy.sparse.csr_array(X).toarray())
    for frozen, steps in ((2, 9), (1, 3), (0, 2), (1, 2), (0, 2)):
        network.frozen = frozen
        network = pickle.loads(pickle.dumps(network)).to(backend)
        network.fit(X, y, epochs=steps, batch_size=None, optimizer=fastbp.Adam(0.01))
        for i, linear in enumerate(module[::2]):
            linear.requires_grad_(i >= frozen)
        for _ in range(steps):
            optimizer.zero_grad()
            ((module(rows)[:, 0] - torch.tensor(y)) ** 2 / 2).mean().backward()
            optimizer.step()
    assert_close(network.predict(X), module(rows).detach(), 1e-4)
