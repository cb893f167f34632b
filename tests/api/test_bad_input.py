"""Each error names its cause, and leaves the network as it was."""

import pickle

import numpy as np
import pytest

import fastbp

from ..helpers import Case

CASE = Case(loss="cross_entropy", rows=600)
X, Y = CASE.data()
ONES = np.ones(len(X))


def spoilt(array, value, place=-1):
    array = array.astype(np.result_type(array, np.array(value)))
    array.flat[place] = value
    return array


BAD_ROWS = [
    ({"X": X[:, :4]}, r"X must have shape \(m, 5\), got \(600, 4\)"),
    ({"X": X[0]}, r"X must have shape \(m, 5\), got \(5,\)"),
    ({"X": X[:0], "y": Y[:0]}, "X must not be empty"),
    ({"X": spoilt(X, np.nan)}, "X must be finite in float32, got nan at row 599, column 4"),
    ({"X": spoilt(X, -np.inf, 7)}, "X must be finite in float32, got -inf at row 1, column 2"),
    ({"X": spoilt(X, 1e39)}, r"X must be finite in float32, got 1e\+39"),
    ({"X": X + 0j}, "X must hold real numbers, got complex"),
    ({"X": X.astype(str)}, "X must hold real numbers, got text"),
    ({"X": spoilt(X.astype(object), "1.5")}, "X must hold real numbers, got text"),
    ({"X": spoilt(X.astype(object), None)}, "X must hold real numbers, got NoneType"),
    ({"X": [[1] * 5, [1] * 4]}, "X must have rows of one length"),
    ({"X": np.ma.masked_greater(X, 2)}, "X has masked values"),
    ({"y": Y[1:]}, r"y must have shape \(600, 3\) or \(600,\), got \(599,\)"),
    ({"y": spoilt(Y, 3)}, "y must hold class labels, whole numbers from 0 to 2, got 3 at row 599"),
    ({"y": spoilt(Y, -1)}, "y must hold class labels.* got -1"),
    ({"y": spoilt(Y, 0.5)}, "y must hold class labels.* got 0.5"),
    ({"y": spoilt(Y, np.nan)}, "y must hold class labels.* got nan"),
    ({"y": spoilt(np.eye(3)[Y], 1.5)}, r"y must be in \[0, 1\] for the cross_entropy loss"),
    ({"sample_weight": ONES[1:]}, r"sample_weight must have shape \(600,\)"),
    ({"sample_weight": spoilt(ONES, -1)}, "sample_weight must be finite and not negative"),
    ({"sample_weight": spoilt(ONES, np.inf)}, "sample_weight must be finite"),
    ({"sample_weight": spoilt(ONES, np.nan)}, "sample_weight must be finite"),
    ({"sample_weight": 0 * ONES}, "sample_weight must have a positive sum"),
    ({"l2": -1}, "l2 must be at least 0"),
    ({"l2": np.nan}, "l2 must be at least 0"),
]


def refuses(network, method, message, **arguments):
    before = pickle.dumps(network)
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(network, method)(**arguments)
    assert pickle.dumps(network) == before


@pytest.mark.parametrize(("bad", "message"), BAD_ROWS, ids=[message for _, message in BAD_ROWS])
def test_bad_rows(backend, bad, message):
    network, arguments = CASE.network(backend), {"X": X, "y": Y} | bad
    network.fit(X, Y, epochs=1)
    for method in ("gradients", "fit", *(["trace"] if len(arguments) == 2 else [])):
        refuses(network, method, message, **arguments)
    if "X" in bad:
        refuses(network, "predict", message, X=bad["X"])


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("width", [2, 20])
def test_what_an_activation_or_a_zero_weight_would_hide(every_route, activation, value, width):
    case = Case((width, 3, 2), activation, rows=20)
    network, (X, y), weights = case.network(every_route), case.data(), np.arange(20)
    refuses(network, "predict", "X must be finite", X=spoilt(X, value))
    for method in ("gradients", "fit"):
        refuses(network, method, "X must be", X=spoilt(X, value, 0), y=y, sample_weight=weights)
        refuses(network, method, "y must be", X=X, y=spoilt(y, value, 0), sample_weight=weights)


def test_cross_entropy_needs_two_outputs():
    network = fastbp.Network([5, 1], loss="cross_entropy", backend="numpy")
    for method in ("gradients", "fit", "trace"):
        for y in (Y % 2, Y[:, None] % 2, 0 * Y):
            refuses(network, method, "an output for each class.*loss='logistic'", X=X, y=y)


def test_y_never_broadcasts(backend):
    network = Case((5, 3)).network(backend)
    for y in (np.ones(600), np.ones((600, 1)), np.ones((1, 3)), np.ones(3)):
        refuses(network, "gradients", r"y must have shape \(600, 3\), got", X=X, y=y)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layers": [3]}, "an input and an output width"),
        ({"layers": 3}, "layers must be a list"),
        ({"layers": [3, 0]}, "at least 1"),
        ({"layers": [3, 2.5]}, "must be an integer"),
        ({"layers": [3, 2**25]}, "at most 16,777,216"),
        ({"layers": [10**6, 10**6]}, "at most 2,147,483,648 parameters"),
        ({"activation": "swish"}, "activation must be one of 'identity'"),
        ({"activation": "softmax"}, "activation must be one of"),
        ({"activation": ["relu", "relu"]}, "one for each of the 1 hidden layers"),
        ({"loss": "hinge"}, "loss must be one of"),
        ({"loss": "logistic", "output": "tanh"}, "output for the logistic loss must be one of"),
        ({"output": "softmax"}, "output for the squared_error loss"),
        ({"layers": [1] * 2000}, "at most 1,024 widths"),
        ({"backend": "tpu"}, "backend must be one of"),
        ({"dtype": "float16"}, "dtype must be one of"),
        ({"precision": "fp8"}, "precision must be one of"),
        ({"threads": 0}, "threads must be at least 1"),
        ({"seed": -1}, "seed must be at least 0"),
    ],
)
def test_bad_architectures(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fastbp.Network(**{"layers": [3, 4, 2]} | arguments)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("gradients", {"reduction": "max"}, "reduction must be one of"),
        ("fit", {"epochs": -1}, "epochs must be at least 0"),
        ("fit", {"batch_size": 0}, "batch_size must be at least 1"),
        ("fit", {"optimizer": "adam"}, "optimizer must be"),
        (
            "fit",
            {"optimizer": fastbp.SGD(lambda epoch: -1)},
            "a schedule's rate must be at least 0",
        ),
        ("fit", {"dropout": 1}, "dropout must be at least 0 and below 1"),
        ("fit", {"dropout": [0.1, 0.1]}, "one for each of the 1 hidden layers"),
        ("fit", {"dropout": 0.1, "optimizer": fastbp.LBFGS()}, "dropout must be 0 for LBFGS"),
        ("fit", {"patience": 0}, "patience must be at least 1"),
        ("fit", {"callback": 3}, "callback must be a function"),
        ("fit", {"validation": X}, r"validation must be \(X, y\)"),
        ("fit", {"validation": (X, Y[1:])}, "in validation, y must have shape"),
        ("fit", {"validation": (spoilt(X, np.nan), Y)}, "in validation, X must be finite"),
        ("fit", {"class_weight": {3: 1}}, "class_weight must have labels from 0 to 2, got 3"),
        ("fit", {"class_weight": [1, -1, 1]}, "class_weight must be finite and not negative"),
        ("fit", {"class_weight": "even"}, "class_weight must be one of 'balanced'"),
    ],
)
def test_bad_options(method, arguments, message):
    refuses(CASE.network("numpy"), method, message, X=X, y=Y, **arguments)


def test_bad_parameters(backend):
    network = CASE.network(backend)
    before, first = pickle.dumps(network), np.zeros((9, 5))
    for weights, message in [
        ([first], "weights must have 2 arrays"),
        ([first, np.zeros((9, 3))], r"weights\[1\] must have shape \(3, 9\)"),
        ([first, np.zeros((1, 9))], r"weights\[1\] must have shape \(3, 9\)"),
        ([first, np.full((3, 9), np.nan)], r"weights\[1\] must be finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            network.weights = weights
    assert pickle.dumps(network) == before


def test_bad_operands(backend):
    ops, A = fastbp.get_backend(backend), np.ones((4, 3))
    for call, message in [
        (lambda: ops.forward(A, A.T, np.ones(3), "relu"), r"W must have .* \(4, 3\) .* transpose"),
        (lambda: ops.forward(A, np.ones((2, 5))), r"A_prev must have shape \(m, 5\)"),
        (lambda: ops.forward(A, A, np.ones(1), "relu"), r"b must have shape \(4,\)"),
        (lambda: ops.delta(A, A[:1], "relu"), r"Z must have shape \(4, 3\)"),
        (lambda: ops.delta(A, A, "softmin"), "activation must be one of"),
        (lambda: ops.backward(A, A), "W must have .* transpose"),
        (lambda: ops.backward(A, np.ones((5, 2))), r"D must have shape \(m, 5\)"),
        (lambda: ops.backward(A, A.T, out=A), r"out must be floats of shape \(4, 4\)"),
        (lambda: ops.output_delta(A, [0, 1, 2, 3], "cross_entropy"), "labels, .* from 0 to 2"),
        (lambda: ops.reduce(A, A.T), "A_prev must have 4 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("biases", [None, [None]])
def test_missing_biases_are_named(biases):
    with pytest.raises(TypeError, match=r"biases must be a list .* needs zeros"):
        fastbp.Network.from_arrays([np.ones((1, 2))], biases)


def test_a_generator_function_is_named():
    def chunks():
        yield np.ones((4, 2)), np.ones(4)

    with pytest.raises(TypeError, match="got a function: call it"):
        fastbp.Network([2, 1]).fit(chunks)


def test_a_keyword_that_can_have_no_effect_is_refused():
    network, rows = fastbp.Network([2, 1]), np.ones((300, 2))
    for call in (
        lambda: network.fit(rows, rows[:, 0], dropout=0.1),
        lambda: network.fit(rows, rows[:, 0], batch_size=256, optimizer=fastbp.LBFGS()),
        lambda: network.route("predict", loss="huber"),
        lambda: network.source("fit", inputs=True),
    ):
        with pytest.raises((TypeError, ValueError), match="no effect"):
            call()
    for options in ({}, {"batch_size": None}, {"batch_size": 300}):
        assert network.fit(rows, rows[:, 0], optimizer=fastbp.BFGS(), **options).reason


@pytest.mark.parametrize(("layers", "task"), [([5, 1], "jacobian"), ([5, 4, 1], "hessian")])
def test_a_derivative_that_is_constant_still_refuses_nan(backend, layers, task):
    with pytest.raises(ValueError, match="X must be finite"):
        getattr(fastbp.Network(layers, backend=backend), task)(spoilt(X, np.nan))
