"""What the single operations have beyond the four products. `test_against_pytorch` has those."""

import numpy as np
import pytest

import fastbp

from ..helpers import HEADS, Case, assert_close, flat, parameters

random = np.random.default_rng(0)
A, W = random.standard_normal((300, 20), np.float32), random.standard_normal((20, 20), np.float32)


@pytest.mark.parametrize(("loss", "output"), HEADS[-9:])
def test_they_make_a_whole_backward_pass(backend, loss, output):
    case, ops = Case(loss=loss, output=output), fastbp.get_backend(backend)
    (X, y), reference = case.data(), case.reference()
    (W0, W1), (b0, b1) = (map(np.float32, each) for each in (reference.weights, reference.biases))
    Z0, A0 = ops.forward(X, W0, b0, "tanh")
    cost, D1 = ops.output_delta(ops.forward(A0, W1, b1)[0], y, loss, output=output)
    D0 = ops.delta(ops.backward(D1, W1), Z0, "tanh")
    wanted = reference.gradients(X, y)
    assert_close(cost, wanted.loss, 1e-5)
    assert_close(
        flat(*zip(ops.reduce(D0, X), ops.reduce(D1, A0), strict=True)), parameters(wanted), 1e-5
    )


@pytest.mark.parametrize(
    "empty",
    [
        lambda shape: np.empty(shape, np.float32),
        lambda shape: np.empty(shape, np.float64, order="F"),
        lambda shape: np.empty((*shape, 2), np.float32)[..., 0],
    ],
)
def test_results_go_into_any_array(backend, empty):
    ops = fastbp.get_backend(backend)
    for call in (
        lambda **out: ops.forward(A, W, None, "relu", **out),
        lambda **out: ops.reduce(A, A, **out),
        lambda **out: ops.delta(A, A, "softmax", **out),
        lambda **out: ops.backward(A, W, **out),
        lambda **out: ops.output_delta(A, A > 0, "logistic", **out)[1],
    ):
        if isinstance(wanted := call(), tuple):
            out = tuple(empty(array.shape) for array in wanted)
            assert all(got is given for got, given in zip(call(out=out), out, strict=True))
        else:
            assert call(out=(out := empty(wanted.shape))) is out
        assert np.array_equal(flat(out), flat(wanted))


def test_out_may_be_an_operand(backend):
    ops, square = fastbp.get_backend(backend), W.copy()
    assert_close(ops.backward(square, square, out=square), W @ W, 1e-6)
    rows = A.copy()
    assert_close(ops.forward(rows, W, out=(rows, np.empty_like(A)))[0], A @ W.T, 1e-6)


def test_a_result_is_never_an_operand(backend):
    ops = fastbp.get_backend(backend)
    assert not np.shares_memory(ops.delta(A, A, "identity"), A)
    assert not np.shares_memory(*ops.forward(A, W))


def test_a_custom_activation(backend):
    cube, ops = fastbp.Activation(lambda xp, z: z**3), fastbp.get_backend(backend)
    assert_close(ops.forward(A, W, activation=cube)[1], (A @ W.T) ** 3, 1e-5)
    assert_close(ops.delta(A, A, cube), 3 * A**3, 1e-6)


def test_repeated_calls_follow_their_values_layouts_and_activations(backend):
    ops = fastbp.get_backend(backend)
    for _ in range(2):
        for lay_out in np.float32, np.float64, np.asfortranarray, lambda a: a[::-1], np.int16:
            X, V = (lay_out(3 * random.standard_normal(shape)) for shape in [(6, 4), (4, 4)])
            x, v = np.float64(X), np.float64(V)
            for b in None, V[0].copy():
                Z, activated = ops.forward(X, V, b, "relu")
                assert_close(Z, x @ v.T + (0 if b is None else v[0]), 1e-5)
                assert np.array_equal(activated, np.maximum(Z, 0))
            assert_close(ops.delta(X, X, "relu"), x * (x > 0), 1e-6)
            assert not np.shares_memory(ops.delta(X, X, "identity"), X)
            assert_close(ops.backward(X, V, out=np.empty((6, 4))), x @ v, 1e-5)
            assert_close(ops.reduce(X, X)[0], x.T @ x / 6, 1e-5)
