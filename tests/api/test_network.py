import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import fastbp

from ..helpers import Case, assert_close, assert_same_gradients, flat, host, parameters

CASE = Case()
X, Y = CASE.data()


def test_a_seed_gives_the_same_weights_on_every_backend(backend):
    def initial(backend, seed):
        return parameters(fastbp.Network([7, 5, 2], seed=seed, backend=backend))

    assert np.array_equal(initial(backend, 3), initial("numpy", 3))
    assert not np.array_equal(initial(backend, 3), initial(backend, 4))


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_initial_weights_keep_the_signal_alive(activation):
    network = fastbp.Network([200] * 9, activation, seed=0, backend="numpy")
    inputs = np.random.default_rng(0).standard_normal((100, 200))
    assert 0.2 < network.predict(inputs).std() < 2


def test_writing_into_the_parameters_changes_the_network(backend):
    network = CASE.network(backend)
    network.predict(X)
    network.weights[1][...] = 0
    network.biases[1] = [1, 2, 3]
    assert np.array_equal(network.predict(X), np.tile([1, 2, 3], (len(X), 1)))


def test_from_arrays_copies(backend):
    W, b = np.ones((1, 2), np.float32), np.zeros(1, np.float32)
    network = fastbp.Network.from_arrays([W], [b], backend=backend)
    W[:] = 5
    assert network.predict([[1, 2]]) == [[3]]


def test_results_are_the_callers_own(backend):
    network = CASE.network(backend)
    g, A, trace = network.gradients(X, Y), network.predict(X), network.trace(X, Y)

    def everything():
        return flat(g.weights, g.biases, [A], trace.Z, trace.A, trace.D)

    before = everything()
    network.fit(2 * X, Y, epochs=1)
    for call in (network.gradients, network.trace):
        call(2 * X, Y)
    network.predict(2 * X)
    assert np.array_equal(everything(), before)


def test_sample_weights_repeat_rows(backend):
    network, counts = CASE.network(backend, "float64"), np.arange(len(X)) % 3
    repeated = network.gradients(X.repeat(counts, 0), Y.repeat(counts, 0), l2=0.1)
    assert_same_gradients(network.gradients(X, Y, l2=0.1, sample_weight=counts), repeated, 1e-12)


def test_a_vector_y_is_a_column(backend):
    case = Case((5, 4, 1))
    network, (X, y) = case.network(backend), case.data()
    assert_same_gradients(network.gradients(X, y[:, 0]), network.gradients(X, y), 0)


@pytest.mark.parametrize(
    "duplicate",
    [lambda n: n.to(n.backend), copy.copy, copy.deepcopy, lambda n: pickle.loads(pickle.dumps(n))],
)
def test_a_copy_trains_on_as_the_original_does_but_apart(backend, duplicate):
    network = CASE.network(backend)
    network.fit(X, Y, epochs=2, batch_size=8)
    other, before = duplicate(network), parameters(network)
    other.fit(X, Y, epochs=2, batch_size=8)
    assert np.array_equal(parameters(network), before)
    network.fit(X, Y, epochs=2, batch_size=8)
    assert np.array_equal(parameters(network), parameters(other))


def test_to_another_backend(backend):
    network = CASE.network(backend).to("numpy").to(backend)
    assert network.backend == backend
    assert_close(network.predict(X), CASE.reference().predict(X), 1e-6)
    assert host(network.weights[0]).shape == (9, 5)


def test_the_environment_overrides_auto_only(monkeypatch):
    monkeypatch.setenv("FASTBP_BACKEND", "numpy")
    assert fastbp.Network([1, 1]).backend == fastbp.get_backend().name == "numpy"
    assert fastbp.Network([1, 1], backend="numba").backend == "numba"
    monkeypatch.setenv("FASTBP_BACKEND", "tpu")
    with pytest.raises(ValueError, match=r"FASTBP_BACKEND must be one of .* got 'tpu'"):
        fastbp.Network([1, 1])


def test_without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delenv("FASTBP_BACKEND", raising=False)
    assert fastbp.Network([1, 1]).backend == "numba"
    found = fastbp.backends()
    assert [info.usable for info in found.values()] == [False, True, True]
    assert "not installed" in found["cupy"].reason
    with pytest.raises(fastbp.BackendUnavailableError, match="cuda12"):
        fastbp.Network([1, 1], backend="cupy")


def test_importing_loads_no_compiler():
    program = "import sys, fastbp; print({'numba', 'llvmlite', 'cupy', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_the_command_compares_the_backends():
    lines = subprocess.check_output([sys.executable, "-m", "fastbp"], text=True).splitlines()
    errors = {line.split()[0]: float(line.split()[-1]) for line in lines if " ms " in line}
    assert lines[0].startswith("cupy")
    assert errors["numba"] < 1e-5
    assert errors["numpy"] < 1e-5


def test_hidden_biases_are_drawn_and_the_others_are_zero():
    net = fastbp.Network([25, 4000, fastbp.Residual(3000), 3], seed=0)
    for W, b in zip(net.weights[:2], net.biases, strict=False):
        assert 0.99 < abs(b).max() * W.shape[1] ** 0.5 <= 1.0001
        assert abs(b.mean()) < 0.05 * b.std()
    assert not any(b.any() for b in net.biases[2:])


@pytest.mark.parametrize("optimizer", [fastbp.Adam(), fastbp.SOAP(), fastbp.LBFGS(), fastbp.BFGS()])
@pytest.mark.parametrize("is_ensemble", [False, True])
def test_another_dtype_keeps_the_state_of_training(optimizer, is_ensemble, tmp_path):
    X = np.random.default_rng(0).standard_normal((50, 3))
    net = fastbp.Network([fastbp.Scaled(X), 8, 3], "tanh", seed=0, dtype="float64", threads=1)
    model = fastbp.Ensemble(net, 2) if is_ensemble else net
    options = {"average": 0.5} if isinstance(optimizer, fastbp.Optimizer) else {}
    model.fit(X, np.sin(X), epochs=30, optimizer=optimizer, **options)

    model.to(dtype=np.float32).save(tmp_path / "single")
    single = fastbp.load(tmp_path / "single")
    assert (single.predict(X).dtype, model.to().predict(X).dtype) == ("float32", "float64")
    double, before = single.to(dtype="float64"), model.predict(X)
    for each in (model, single, double):
        each.fit(X, np.sin(X), epochs=1, optimizer=optimizer, **options)
    for each in (single, double):
        change, wanted = each.predict(X) - before, model.predict(X) - before
        assert np.linalg.norm(change - wanted) < 0.02 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("data", "message"),
    [([1e9, 1e9 + 1], "cannot tell apart"), ([0, 1e60], "float32"), ([0, 1e-60], "float32")],
)
def test_what_float32_cannot_hold_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        fastbp.Network([fastbp.Scaled(data), 1], dtype="float64").to(dtype="float32")
