import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastbp

from . import strategies
from .helpers import (
    ACTIVATIONS,
    DTYPES,
    HEADS,
    TOLERANCES,
    Case,
    assert_close,
    assert_same_gradients,
    parameters,
)
from .oracle import FUNCTIONS, Oracle, tensor, torch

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
    activation=st.sampled_from(ACTIVATIONS),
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


OPTIMIZERS = {
    "sgd": (fastbp.SGD(0.05), lambda o: torch.optim.SGD(o.weights + o.biases, 0.05)),
    "adam": (
        fastbp.Adam(0.01, 0.8, 0.9, 1e-3),
        lambda o: torch.optim.Adam(o.weights + o.biases, 0.01, (0.8, 0.9), 1e-3),
    ),
}


def check_training(case, backend, dtype, name, batch_size):
    (X, y), network, oracle = case.data(), case.network(backend, dtype), Oracle(case)
    ours, theirs = OPTIMIZERS[name]
    weights = case.sample_weight() + 0.25
    options = {"epochs": 2, "batch_size": batch_size, "l2": 0.02, "sample_weight": weights}
    history = network.fit(X, y, optimizer=ours, shuffle=False, **options)
    assert_close(history.loss, oracle.fit(X, y, theirs(oracle), **options), 10 * TOLERANCES[dtype])
    assert_close(parameters(network), oracle.parameters(), 10 * TOLERANCES[dtype])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer(every_route, name):
    check_training(Case(loss="cross_entropy"), every_route, "float32", name, batch_size=16)


@given(
    case=strategies.cases(rows=st.integers(1, 700)),
    name=st.sampled_from(list(OPTIMIZERS)),
    steps=st.integers(1, 5),
)
def test_training(backend, case, name, steps):
    check_training(case, backend, "float64", name, batch_size=case.rows // steps + 1)
