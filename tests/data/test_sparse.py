"""A sparse X gives what the same matrix gives when it is dense, at the cost of its nonzeros."""

import pickle
import re
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from scipy import sparse

import fastbp
from fastbp import Network, RowLoss
from fastbp_kernels.cpu.codegen import compiler
from fastbp_kernels.cpu.codegen.target import describe
from fastbp_kernels.cpu.planning import scheduling
from fastbp_kernels.cpu.runtime.program import Sharing

from .. import blocks
from ..blocks import BlockOracle, everything, rows
from ..first_layers import MIXED, OPTIMIZERS, check_first_layer
from ..helpers import TOLERANCES, assert_close, host
from ..oracle import tensor
from ..targets import PLATFORMS, TARGETS

WIDE = 4200
"""A first layer's W is then column-major."""


def matrix(count, width, most=12, index=np.int32, dtype=np.float32, seed=0):
    """With repeated and unsorted columns, empty rows, and the last column."""
    random = np.random.default_rng(seed)
    ends = np.cumsum([0, *random.integers(0, most, count - 1), 3])
    columns = (width * random.random(ends[-1]) ** 4).astype(index)
    columns[-3:] = width - 1, 0, width - 1
    X = sparse.csr_array((count, width), dtype=dtype)
    X.data = (random.integers(1, 9, ends[-1]) / (4 if np.dtype(dtype).kind == "f" else 1)).astype(
        dtype
    )
    X.indices, X.indptr = columns, ends.astype(index)
    return X


def check(layers, backend, dtype, X):
    net = blocks.network(layers, "tanh", backend=backend, dtype=dtype)
    oracle, dense, y = BlockOracle(net), X.toarray(), rows(X.shape[0], layers[-1])
    wanted = oracle.gradients(dense, lambda X: (oracle.output(X) - tensor(y)).square().sum(1) / 2)
    for given in (X, dense):
        for inputs in (False, True):
            got = net.gradients(given, y, inputs=inputs)
            assert_close(got.loss, wanted.loss, TOLERANCES[dtype])
            for name, slope in wanted.parameters.items():
                assert_close(got.parameters[name], slope, TOLERANCES[dtype])
        assert_close(got.inputs, wanted.inputs, TOLERANCES[dtype])
        assert_close(net.predict(given), oracle.predict(dense), TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    "layers", [[WIDE, 70, 3], [WIDE, 3, 2], [WIDE, 1], [50, 21, 2], [30, 2], [1, 1]], ids=str
)
def test_gradients_and_predictions(backend, layers, dtype):
    for count in (2, 300):
        check(layers, backend, dtype, matrix(count, layers[0]))


@pytest.mark.parametrize("layers", [[WIDE, 21, 3], [WIDE, 1], [50, 3]], ids=str)
def test_under_guard_pages(guards, layers):
    for count in (1, 301):
        X = matrix(count, layers[0], index=np.int64)
        check(layers, "numba", "float32", X)
    net = Network([20_001, 19, 2], backend="numba")
    assert np.isfinite(net.fit(matrix(500, 20_001), rows(500, 2), epochs=1, l2=0.1).loss).all()


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.int64, np.float64, np.longdouble])
def test_every_format_and_dtype(backend, dtype):
    X, net = matrix(40, 30, dtype=dtype), Network([30, 5, 2], seed=0, backend=backend)
    stored, wanted = pickle.dumps((X.data, X.indices)), net.predict(X.toarray())
    assert_close(net.predict(X), wanted, 1e-6)
    assert pickle.dumps((X.data, X.indices)) == stored
    for name in ("csc", "coo", "lil", "dok", "bsr", "dia"):
        assert_close(net.predict(sparse.csr_matrix(X.toarray()).asformat(name)), wanted, 1e-6)
    assert_close(net.predict(sparse.csr_array((3, 30))), net.predict(np.zeros((3, 30))), 1e-6)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("width", [40, 2 * WIDE])
def test_training_gives_what_dense_training_gives(backend, name, width):
    (optimizer, l2), X, y = OPTIMIZERS[name], matrix(250, width), np.arange(250) % 3
    options = {"epochs": 2, "batch_size": 60, "optimizer": optimizer, "l2": l2, "dropout": 0.2}
    nets = [
        Network([width, 17, 3], "tanh", "cross_entropy", seed=0, dtype="float64", backend=backend)
        for _ in range(2)
    ]
    got, wanted = (
        net.fit(given, y, sample_weight=y + 0.5, **options)
        for net, given in zip(nets, (X, X.toarray()), strict=True)
    )
    assert_close(got.loss, wanted.loss, 1e-12)
    assert_close(*map(everything, nets), 1e-11)


def test_chunks_and_sparse_targets(backend, monkeypatch):
    monkeypatch.setattr("fastbp._data.windows.WINDOW_BYTES", 5000)
    X, y = matrix(300, WIDE), sparse.csr_array(rows(300, 4) > 1)
    chunks = [(X[i : i + 50], y[i : i + 50]) for i in range(0, 300, 50)]
    chunks[2] = tuple(array.toarray() for array in chunks[2])
    nets = [Network([WIDE, 5, 4], loss="logistic", seed=0, backend=backend) for _ in range(3)]
    for net, data in zip(nets, [(chunks,), (X, y), (X.toarray(), y.toarray())], strict=True):
        net.fit(*data, epochs=1, batch_size=32, shuffle=False, optimizer=fastbp.SGD(0.1))
    for net in nets[:2]:
        assert_close(everything(net), everything(nets[2]), 1e-6)


def test_whatever_needs_all_of_x_gets_it(backend):
    X, loss = matrix(30, 6), RowLoss(lambda xp, row: (row.da[0, 1] - row.x[2]) ** 2)
    for first in (6, fastbp.Scaled(X), fastbp.Fourier(6, 4, 0.1), [2, 4]):
        net = Network([first, 5, 2], "tanh", seed=0, backend=backend)
        assert_close(net.jacobian(X), net.jacobian(X.toarray()), 1e-6)
        assert_close(net.trace(X).A[-1], net.predict(X.toarray()), 1e-6)
        got, wanted = (net.gradients(given, loss=loss) for given in (X, X.toarray()))
        assert_close(everything(got), everything(wanted), 1e-6)


@pytest.mark.parametrize("first", [WIDE, [1, WIDE - 1]], ids=["sparse", "made dense"])
@pytest.mark.parametrize(
    ("array", "value", "message"),
    [("data", np.nan, "finite"), ("indices", WIDE, "columns from 0"), ("indices", -1, "columns")],
)
def test_a_bad_nonzero_is_named(backend, first, array, value, message):
    X, net = matrix(90, WIDE), Network([first, 70, 2], backend=backend)
    getattr(X, array)[-2] = value
    for call in (
        net.predict,
        lambda X: net.gradients(X, rows(90, 2)),
        lambda X: net.fit(X, rows(90, 2)),
    ):
        with pytest.raises(ValueError, match=f"{message}.* at row 89, column {X.indices[-2]}"):
            call(X)
    X.indptr[5] = 10**6
    with pytest.raises(ValueError, match="indptr"):
        net.predict(X)


def test_a_matrix_on_the_card(emulator):
    X, y, net = matrix(90, WIDE), rows(90, 2), Network([WIDE, 5, 2], seed=0, backend="cupy")
    xp, twin = net._backend.xp, net.to("cupy")
    parts = {name: xp.asarray(getattr(X, name)) for name in ("data", "indices", "indptr")}
    on_card = SimpleNamespace(ndim=2, shape=X.shape, dtype=X.dtype, tocsr=lambda: on_card, **parts)
    net.fit(on_card, xp.asarray(y), epochs=1, batch_size=32)
    twin.fit(X, y, epochs=1, batch_size=32)
    assert isinstance(net.predict(on_card), xp.ndarray)
    assert np.array_equal(host(net.predict(on_card)), twin.predict(X))
    assert_close(net.jacobian(on_card), twin.jacobian(X), 1e-6)


def test_memory_follows_the_nonzeros():
    X, net = matrix(600, 2**20), Network([2**20, 4, 1], backend="numba")
    net.predict(X)
    tracemalloc.start()
    net.predict(X)
    predicting = tracemalloc.get_traced_memory()[1]
    net.fit(X, rows(600, 1), epochs=1)
    fitting = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert predicting < 100_000
    # The gradient, two moments, and the epoch's draft of those and of the weights.
    assert fitting < 7 * net.weights[0].nbytes


def test_a_wide_matrix_is_a_view_and_is_stored_by_rows(tmp_path):
    X, y, net = matrix(90, WIDE), rows(90, 2), Network([WIDE, 3, 2], seed=0)
    bound = np.sqrt(12 / (WIDE + 3))
    assert_close(net.weights[0], np.random.default_rng(0).uniform(-bound, bound, (3, WIDE)), 1e-6)
    net.weights[0][1] = 0
    assert (net.trace(X).Z[0][:, 1] == net.biases[0][1]).all()

    net.weights[0][1] = 0.1
    slope = net.gradients(X, y).weights[0]
    net.fit(X, y, epochs=1, optimizer=fastbp.SGD(0.1, 0.9))
    net.save(tmp_path / "net")
    stored = safetensors.numpy.load_file(tmp_path / "net")
    assert np.array_equal(stored["weights.0"], net.weights[0])
    assert_close(stored["optimizer"][0, : slope.size], slope.ravel(), 1e-6)
    assert np.array_equal(net.__getstate__()["theta"][: slope.size], net.weights[0].ravel())
    nets = [net, fastbp.load(tmp_path / "net"), pickle.loads(pickle.dumps(net))]
    for each in nets:
        each.fit(X, y, epochs=1, optimizer=fastbp.SGD(0.1, 0.9))
        assert np.array_equal(everything(each), everything(net))


def test_a_wide_matrix_in_pytorch():
    net, X = Network([WIDE, 3, 2], seed=0, dtype="float64"), tensor(rows(200, WIDE))
    assert_close(fastbp.torch.to_module(net)(X).detach(), net.predict(X), 1e-12)
    module = fastbp.torch.MLP([WIDE, 3, 2]).double()
    net.weights, net.biases = list(module.weights), list(module.biases)
    (A := module(X)).sum().backward()
    assert_close(A.detach(), net.predict(X), 1e-12)
    assert_close(module.weights[0].grad, net.backward(X, np.ones((200, 2))).weights[0], 1e-12)


def check_every_lookup():
    """In a gradient, and in steps that update rows lazily."""
    check_first_layer([*MIXED, fastbp.Embedding(3000, 5)], "numba", "float64", 301)
    for width in (50, WIDE):
        check([width, 21, 3], "numba", "float64", matrix(301, width))
    X, y = matrix(301, 2 * WIDE), rows(301, 2)
    nets = [
        Network([2 * WIDE, 19, 2], seed=0, dtype="float64", backend=b) for b in ("numba", "numpy")
    ]
    for net in nets:
        net.fit(X, y, epochs=1, batch_size=110, shuffle=False)
    assert_close(*map(everything, nets), 1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_each_blocking(monkeypatch, name):
    monkeypatch.setattr("fastbp_kernels.cpu.backend.host", lambda: TARGETS[name])
    check_every_lookup()


@pytest.mark.parametrize(
    "sharing",
    [
        Sharing(48, 7, False),
        Sharing(48, 3, False, partitions_per_thread=3),
        Sharing(96, 5, True),
        Sharing(48, 6, True, groups=3),
        Sharing(6, 3, True, packs=False, partitions_per_thread=3),
    ],
    ids=["own rows", "more partitions", "split steps", "groups", "unpacked"],
)
def test_any_number_of_threads(monkeypatch, sharing):
    monkeypatch.setattr(scheduling, "sharing", lambda *_, **__: sharing)
    check_every_lookup()


@pytest.mark.slow
@pytest.mark.parametrize("platform", PLATFORMS, ids=lambda platform: platform[0])
def test_the_kernels_link_to_nothing(platform):
    """LLVM aborts the process on an object that needs a library's function."""
    net = Network([[*MIXED, fastbp.Embedding(9000, 32), fastbp.HashGrid(3)], 2], backend="numba")
    program = net._model.engine._usual_program("fit", fastbp.Adam().stages(), False, 256)
    kernels = {call.kernel for section in program.sections for call in section}
    ours = [kernel for kernel in kernels if hasattr(kernel, "entries") or hasattr(kernel, "masks")]
    assert len({type(kernel) for kernel in ours}) == 6
    for kernel in ours:
        assert not re.search(r"\t(callq?|blr?)\s", compiler.assembly(kernel, describe(*platform)))
