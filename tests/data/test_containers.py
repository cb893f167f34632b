"""Arrays as people have them give the clean array's result, with no whole copy."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import fastbp
from fastbp._data import inputs as _inputs

from ..helpers import Case, assert_close, assert_same_gradients, flat, parameters


def unaligned(array):
    moved = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), offset=1)
    moved[...] = array
    return moved


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def frame(array, library):
    """Its columns differ in type."""
    module = pytest.importorskip(library)
    if array.ndim == 1:
        return module.Series(array)
    kinds = [bool, np.int16, np.float32, np.float64]
    return module.DataFrame(
        {f"c{i}": column.astype(kinds[i % 4]) for i, column in enumerate(array.T)}
    )


FORMS = {
    "fortran": np.asfortranarray,
    "strided": lambda a: (
        a.repeat(2, 0).repeat(3, -1)[::2][..., ::3] if a.ndim > 1 else a.repeat(2)[::2]
    ),
    "padded": lambda a: np.hstack([a, a])[:, : a.shape[1]] if a.ndim > 1 else a,
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "upside down": lambda a: a[::-1].copy()[::-1],
    "read-only": read_only,
    "unaligned": unaligned,
    "big-endian": lambda a: a.astype(">f4"),
    **{
        name: lambda a, name=name: a.astype(name)
        for name in ("f2", "f8", "g", "i1", "u2", "i4", "u8", "?")
    },
    "fortran integers": lambda a: np.asfortranarray(a, np.int16),
    "matrix": lambda a: a.view(np.matrix) if a.ndim > 1 else a,
    "nothing masked": np.ma.array,
    "list": np.ndarray.tolist,
    "objects": lambda a: a.astype(object),
    "sparse": lambda a: scipy.sparse.coo_array(a) if a.ndim > 1 else a,
    "pandas": lambda a: frame(a, "pandas"),
    "polars": lambda a: frame(a, "polars"),
    "torch": lambda a: pytest.importorskip("torch").tensor(a, requires_grad=True),
}


def bits(rows, *widths):
    random = np.random.default_rng(0)
    return [random.integers(2, size=(rows, *width)).astype(np.float32) for width in widths]


def everything(network, X, y, weights):
    g, trace = network.gradients(X, y, sample_weight=weights, inputs=True), network.trace(X, y)
    network.fit(X, y, epochs=2, batch_size=64, sample_weight=weights, validation=(X, y))
    results = [g.loss, g.inputs, network.predict(X), network.backward(X, trace.A[-1]).inputs]
    return flat(g.weights, network.weights, results)


@pytest.mark.parametrize("form", FORMS)
def test_every_interface(backend, form, monkeypatch):
    monkeypatch.setattr(_inputs, "LARGE_FRAME", 2000)
    for case in (Case((4, 20, 3)), Case((37, 2, 18)), Case((37, 20, 2), loss="cross_entropy")):
        y_width = () if case.loss == "cross_entropy" else case.layers[-1:]
        clean = bits(300, case.layers[:1], y_width, ())
        given, originals = [FORMS[form](array) for array in clean], flat(clean)
        assert_close(
            everything(case.network(backend), *given),
            everything(case.network(backend), *clean),
            2e-6,
        )
        assert np.array_equal(flat(clean), originals)

    ops, (A, W, b) = fastbp.get_backend(backend), bits(9, (9,), (9,), ())
    odd_A, odd_W, odd_b = map(FORMS[form], (A, W, b))
    assert_close(ops.forward(odd_A, odd_W, odd_b, "relu")[1], A @ W.T + b, 0)
    assert_close(ops.delta(odd_A, odd_W, "relu"), A * W, 0)
    assert_close(ops.backward(odd_A, odd_W), A @ W, 0)
    assert_close(ops.reduce(odd_A, odd_W)[0], A.T @ W / 9, 1e-6)
    assert_close(
        parameters(fastbp.Network.from_arrays([odd_W], [odd_b], backend=backend)), flat([W, b]), 0
    )


@pytest.mark.parametrize("shape", [(1, 20), (50, 1), (1, 1)])
def test_broadcast_views(backend, shape):
    network = Case((20, 20, 20)).network(backend)
    X = np.broadcast_to(np.random.default_rng(0).random(shape, np.float32), (50, 20))
    assert_close(
        everything(network.to(backend), X, X, X[:, 0]),
        everything(network, X.copy(), X.copy(), X[:, 0].copy()),
        1e-6,
    )


def test_labels_as_whole_floats_or_as_a_column(backend):
    case = Case(loss="cross_entropy")
    network, (X, y) = case.network(backend), case.data()
    for labels in (y * 1.0, y[:, None], np.eye(3, dtype=bool)[y]):
        assert_same_gradients(network.gradients(X, labels), network.gradients(X, y), 1e-7)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_fitted_network_matches_frames_by_name(library, tmp_path):
    case, make = Case(), pytest.importorskip(library).DataFrame
    network, plain, (X, y) = case.network("numpy"), case.network("numpy"), case.data()
    rows, targets = (make(dict(zip("abcde", a.T, strict=False))) for a in (X, y))
    network.fit(rows, targets, epochs=1, validation=(rows[list("edcba")], targets))
    network.save(tmp_path / "network")
    network = pickle.loads(pickle.dumps(fastbp.load(tmp_path / "network", "numpy")))

    mixed = make({"id": ["text"] * len(X)} | {name: rows[name] for name in "edcba"})
    network.fit(mixed, targets[list("cab")], epochs=1)
    network.fit([(mixed, targets)], epochs=1)
    plain.fit(X, y, epochs=2)
    plain.fit([(X, y)], epochs=1)
    assert_close(network.predict(mixed), plain.predict(X), 1e-6)
    assert_close(network.trace(mixed, y).D[0], plain.trace(X, y).D[0], 1e-6)
    for call in (lambda n, X: n.gradients(X, y, inputs=True), lambda n, X: n.backward(X, y)):
        got, wanted = call(network, mixed), call(plain, X)
        assert_same_gradients(got, wanted, 1e-6)
        assert_close(got.inputs, np.hstack([0 * X[:, :1], wanted.inputs[:, ::-1]]), 1e-6)

    with pytest.raises(ValueError, match=r"X must have one column 'c'.* got 0"):
        network.predict(mixed[["id", *"abde"]])
    spoilt = make({name: X[:, 0] * (np.nan if name == "d" else 1) for name in "edcba"})
    for call in (network.gradients, network.fit, lambda *chunk: network.fit([chunk])):
        with pytest.raises(ValueError, match=r"must be finite.*the column 'd'"):
            call(spoilt, y)


def test_numbered_columns_are_names_only_among_themselves():
    case, make = Case(), pytest.importorskip("pandas").DataFrame
    network, (X, y) = case.network("numpy"), case.data()
    network.fit(make(X), y, epochs=1)
    for given in (make(X)[[4, 3, 2, 1, 0]], make(X, columns=list("abcde"))):
        assert_close(network.predict(given), network.predict(X), 1e-6)


def test_a_series_of_class_weights_is_read_by_label():
    series, case = pytest.importorskip("pandas").Series, Case(loss="cross_entropy")
    network, (X, y) = case.network("numpy"), case.data()
    wanted = network.gradients(X, y, class_weight=[2, 1, 5])
    assert_same_gradients(network.gradients(X, y, class_weight=series({2: 5, 0: 2})), wanted, 0)
    with pytest.raises(ValueError, match="a repeated label"):
        network.gradients(X, y, class_weight=series([1, 2, 3], index=[0, 1, 1]))


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("large", [False, True])
def test_frames_with_text_or_gaps(library, large, monkeypatch):
    monkeypatch.setattr(_inputs, "LARGE_FRAME", 0 if large else 99)
    frame, network = pytest.importorskip(library).DataFrame, fastbp.Network([2, 1], backend="numba")
    with pytest.raises(TypeError, match=r"X must hold real numbers, got text.*column 'b'"):
        network.predict(frame({"a": [1, 2], "b": ["3", "4"]}))
    with pytest.raises(ValueError, match=r"X must be finite.* at row 1, column 1.*column 'b'"):
        network.predict(frame({"a": [1, 2], "b": [3.5, None]}))


def test_a_column_may_have_the_name_of_another_containers_method():
    names = ["tocsr", "requires_grad", "collect", "dtype"]
    X, network = bits(5, (4,))[0], fastbp.Network([4, 1], backend="numba")
    named = pytest.importorskip("pandas").DataFrame(X, columns=names)
    assert np.array_equal(network.predict(named), network.predict(X))


@pytest.mark.parametrize("form", ["fortran", "fortran integers", "f2", "pandas"])
def test_an_x_that_fit_copies_into_rows(form, monkeypatch):
    monkeypatch.setattr(_inputs, "LARGE_FRAME", 0)
    X, y = bits(10_000, (40,), (1,))
    networks = [fastbp.Network([40, 8, 1], backend="numba", seed=0) for _ in range(2)]
    for network, given in zip(networks, (X, FORMS[form](X)), strict=True):
        network.fit(given, y, epochs=2)
    assert np.array_equal(*map(parameters, networks))
    too_large = np.asfortranarray(X, np.float64)
    too_large[9000, 7] = 1e300
    with pytest.raises(ValueError, match=r"1e\+300 at row 9000, column 7"):
        networks[0].fit(too_large, y)


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: fastbp.Ensemble([net])])
def test_a_callbacks_edits_of_x_are_seen_in_either_order(wrap):
    def result(order):
        X, y = bits(10_000, (40,), (1,))
        X, model = (
            np.asarray(X, order=order),
            wrap(fastbp.Network([40, 8, 1], backend="numba", seed=0)),
        )
        model.fit(X, y, epochs=2, callback=lambda _: X.fill(1))
        return model.predict(X[:1])

    assert np.array_equal(result("C"), result("F"))


def test_a_lazy_frame_is_named():
    query = pytest.importorskip("polars").DataFrame({"a": [1, 2], "b": [3, 4]}).lazy()
    network = fastbp.Network([2, 1], backend="numba")
    for call in (network.predict, fastbp.Scaled, lambda X: network.fit(X, [0, 1])):
        with pytest.raises(TypeError, match=r"LazyFrame: call collect\(\)"):
            call(query)


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("form", ["fortran", "reversed", "big-endian", "f2", "f8", "i1", "pandas"])
def test_a_large_input_is_not_copied(backend, form):
    X, y = bits(300_000, (100,), (1,))
    X, network = FORMS[form](X), fastbp.Network([100, 4, 1], backend=backend)
    tracemalloc.start()
    network.gradients(X, y), network.predict(X), network.fit(X, y, epochs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300_000 * 100 * 4 / 2


@pytest.mark.slow
def test_an_array_past_two_billion_elements():
    X = np.zeros((2**21 + 100, 1024), np.uint8)  # Pages that are only read take no memory.
    X[-1] = 1
    network = fastbp.Network.from_arrays([np.ones((1, 1024))], [[0]], backend="numba")
    assert np.flatnonzero(network.predict(X)).tolist() == [len(X) - 1]
    y = np.zeros(len(X), np.uint8)
    assert network.gradients(X, y, reduction="sum").loss == 1024**2 / 2
    history = network.fit(X, y, epochs=1, batch_size=4096, optimizer=fastbp.SGD(0))
    assert_close(history.loss, [1024**2 / 2 / len(X)], 1e-6)
