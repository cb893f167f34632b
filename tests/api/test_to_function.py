"""How the function is called. None of this needs PyTorch, so it runs on every platform."""

import copy
import ctypes
import gc
import os
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import fastbp

from ..helpers import Case, assert_close

X = np.random.default_rng(0).standard_normal((6, 3), np.float32)


@pytest.fixture
def net():
    return Case((3, 20, 3)).network("numpy")


def run(program, folder, **variables):
    """From a file, which Numba's cache needs, and with its threads in a process of their own."""
    if not (path := folder / "program.py").exists():
        path.write_text(program)
    command, environment = [sys.executable, path], os.environ | variables
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert result.returncode == 0, result.stderr
    return result


@numba.njit
def call(f, x):
    return f(x)


@numba.njit
def call_into(f, x, out):
    f(x, out=out)


def test_a_category_past_float32s_whole_numbers():
    net = fastbp.Network([[fastbp.Embedding(2**24 + 2, 1), 1], 1], seed=0, backend="numpy")
    X = np.array([[2**24, 2], [2**24 + 1, 2]])
    assert_close(np.array(list(map(net.to_function(), X))), net.predict(X), 1e-6)


def test_how_it_was_trained_and_where_it_lives_change_nothing(backend):
    net = Case((3, 40, 40, 3)).network(backend, precision="bf16")
    net.frozen = 1
    net.fit(X, X, epochs=1, dropout=0.5)
    assert_close(net.to_function()(X[0]), net.to("numpy", precision="full").predict(X)[0], 1e-5)


def test_it_keeps_the_weights_as_they_were(net):
    f, wanted = net.to_function(), net.predict(X)[0]
    net.weights[0] *= 2
    for each in (f, copy.copy(f), copy.deepcopy(f), pickle.loads(pickle.dumps(f))):
        assert_close(each(X[0]), wanted, 1e-5)
    assert_close(net.to_function()(X[0]), net.predict(X)[0], 1e-5)


def test_any_real_row(net):
    f, x = net.to_function(), np.array([1, 0, 1], np.float32)
    read_only = np.frombuffer(x.tobytes(), np.float32)
    arrays = [x.astype("f8"), x.astype("i2"), x.repeat(2)[::2], x[::-1], read_only]
    for row in [*arrays, [1, 0, 1], (1.0, 0, True), x.astype(">f4"), x.astype("f2")]:
        assert_close(f(row), net.predict([x])[0], 1e-5)
    for row in arrays:
        assert_close(call(f, row), f(x), 0)


@pytest.mark.parametrize("caller", [call_into, call_into.py_func])
def test_out_may_overlap_x(net, caller):
    for f in map(net.to_function, ("predict", "jacobian")):
        out = np.zeros_like(wanted := f(X[0]))
        out.flat[:3] = X[0]
        caller(f, out.ravel()[:3], out)
        assert_close(out, wanted, 0)


@pytest.mark.parametrize("caller", [call_into, call_into.py_func])
@pytest.mark.parametrize(
    ("x", "out", "message"),
    [
        (np.ones(2), np.ones(3, "f"), "x must have length 3"),
        (np.ones(4), np.ones(3, "f"), "x must have length 3"),
        (np.ones((1, 3)), np.ones(3, "f"), "x must .* one axis"),
        (np.ones(3, complex), np.ones(3, "f"), "x must .* real numbers"),
        (np.ones(3), np.ones(2, "f"), r"out must .* shape \(3,\)"),
        (np.ones(3), np.ones((3, 1), "f"), r"out must .* shape \(3,\)"),
        (np.ones(3), np.ones(6, "f")[::2], "out must be C-contiguous"),
        (np.ones(3), np.ones(3), "out must .* float32"),
        (np.ones(3), np.ones(3, "i4"), "out must .* float32"),
        (np.ones(3), np.frombuffer(np.ones(3, "f").tobytes(), "f"), "out must be a writeable"),
    ],
)
def test_bad_arrays(net, caller, x, out, message):
    (f := net.to_function())(np.ones(3))
    with pytest.raises((TypeError, ValueError, numba.TypingError), match=message):
        caller(f, x, out)
    assert (out == 1).all()


def test_other_refusals(net):
    with pytest.raises(TypeError, match="x must be a NumPy array"):
        net.to_function()(np.ma.masked_equal([1.0, 2, 3], 2))
    with pytest.raises(TypeError, match="lambda t, y"):
        solve_ivp(net.to_function(), (0, 1), X[0])
    with pytest.raises(ValueError, match="task must be one of"):
        net.to_function("hessian")
    net.biases[0][0] = np.inf
    with pytest.raises(ValueError, match="must be finite"):
        net.to_function()


def test_a_stiff_solver():
    W = np.array([[-1000.0, 1], [0, -1]])
    net = fastbp.Network.from_arrays([W], [np.zeros(2)], dtype="float64")
    f, J = net.to_function(), net.to_function("jacobian")
    found = solve_ivp(lambda t, y: f(y), (0, 1), [1, 1], "Radau", jac=lambda t, y: J(y), rtol=1e-9)
    assert_close(found.y[:, -1], expm(W) @ [1, 1], 1e-5)


def test_it_lives_as_long_as_code_that_needs_it_and_no_longer(net):
    def compiled_against(f):
        """Only the machine code is kept, as when a C library has been given its address."""
        compiled = numba.cfunc("f8(f8)")(lambda x: f(f(np.full(3, x)))[0])
        return ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(compiled.address)

    functions = [net.to_function() for _ in range(3)]
    twice, held = compiled_against(functions[0]), numba.typed.List(functions[1:2])
    call(functions[2], X[0])
    references = list(map(weakref.ref, functions))
    del functions
    gc.collect()
    assert [reference() is not None for reference in references] == [True, True, False]
    assert_close(twice(0.5), net.predict(net.predict([[0.5] * 3]))[0, 0], 1e-5)
    assert_close(numba.njit(lambda fs, x: fs[0](x))(held, X[0]), net.predict(X)[0], 1e-5)


def test_threads_share_it(net):
    f, rows = net.to_function(), np.random.default_rng(0).random((4, 20_000, 3), np.float32)

    @numba.njit(nogil=True)
    def each(X):
        A = np.empty_like(X)
        for i in range(len(X)):
            f(X[i], A[i])
        return A

    with ThreadPoolExecutor(4) as pool:
        assert_close(np.vstack(list(pool.map(each, rows))), net.predict(np.vstack(rows)), 1e-5)


def test_a_wide_layer_fits_a_small_stack():
    net = Case((3, 300_000, 3)).reference()
    (f := net.to_function())(X[0])
    before = threading.stack_size(1 << 18)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert_close(pool.submit(f, X[0]).result(), net.predict(X)[0], 1e-12)
    finally:
        threading.stack_size(before)


CACHED = """
import os, numba, numpy as np, fastbp
f = fastbp.Network.from_arrays([[[float(os.environ["WEIGHT"])]]], [[0]]).to_function()

@numba.njit(cache=True)
def by_argument(f, x):
    return f(x)[0]

@numba.njit
def by_global(x):
    return f(x)[0]

@numba.njit(cache=True)
def through_a_callee(x):
    return by_global(x)

@numba.njit(cache=True, parallel=True)
def in_prange(x):
    total = 0.0
    for i in numba.prange(1):
        total += f(x)[0]
    return total

def closure(g):
    return numba.njit(cache=True)(lambda x: g(x)[0])

x = np.ones(1)
print(by_argument(f, x), through_a_callee(x), in_prange(x), closure(f)(x))
print(sum(by_argument.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_numbas_cache_never_has_stale_weights(tmp_path):
    for hits, weight in enumerate(["2.0", "3.0"]):
        result = run(CACHED, tmp_path, WEIGHT=weight, NUMBA_CACHE_DIR=str(tmp_path / "cache"))
        assert result.stdout.split() == [*[weight] * 4, str(hits)]
        assert result.stderr.count("Cannot cache compiled function") == 3


PARALLEL = """
import multiprocessing, sys, numpy as np, fastbp
assert fastbp.c and "numba" not in sys.modules
import numba
from numba.core.runtime import rtsys

@numba.njit(parallel=True)
def each(f, X, A):
    for i in numba.prange(len(X)):
        f(X[i], A[i])

@numba.njit
def repeat(f, x, count):
    for _ in range(count):
        f(x, x)

if __name__ == "__main__":
    net = fastbp.Network([3, 40, 3], "tanh", seed=0, backend="numpy")
    f, X = net.to_function(), np.random.default_rng(0).random((5000, 3), np.float32)
    for method in {"fork", "spawn"}.intersection(multiprocessing.get_all_start_methods()):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert abs(pool.map(f, X[:2]) - net.predict(X[:2])).max() < 1e-5
    each(f, X, A := np.empty_like(X))
    assert abs(A - net.predict(X)).max() < 1e-5
    repeat(f, X[0], 1)
    before = rtsys.get_allocation_stats().alloc
    repeat(f, X[0], 1000)
    assert 0 < rtsys.get_allocation_stats().alloc - before < 10
"""


@pytest.mark.slow
def test_prange_other_processes_and_no_allocation(tmp_path):
    run(PARALLEL, tmp_path, NUMBA_NRT_STATS="1")


def test_a_refused_call_keeps_nothing_alive(net):
    f, x = net.to_function(), np.zeros(3, np.float32)
    for arguments in ((x[:2],), (x, np.zeros(6, np.float32)[::2])):
        with pytest.raises(ValueError, match="must"):
            f(*arguments)
    references = weakref.ref(f), weakref.ref(x)
    del f, x, arguments
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_row_of_a_mapped_file(net, tmp_path):
    np.save(tmp_path / "X.npy", X)
    f = net.to_function()
    assert (f(np.load(tmp_path / "X.npy", mmap_mode="r")[1]) == f(X[1])).all()
