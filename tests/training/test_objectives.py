"""Gradients that add and scale, `step`, `minimize` and `assign`."""

import copy
import dataclasses
import pickle
import threading

import numpy as np
import pytest
import scipy.optimize
import threadpoolctl

import fastbp

from ..helpers import Case, assert_close, assert_same_gradients, host, parameters

CASE = Case(rows=40)
X, Y = CASE.data()


def by_hand(g):
    return fastbp.Gradients(g.loss, list(map(host, g.weights)), list(map(host, g.biases)))


@pytest.mark.parametrize("form", [lambda g: g, by_hand, copy.deepcopy])
def test_gradients_add_and_scale(backend, form):
    network = CASE.network(backend, "float64")
    g, h = network.gradients(X[:10], Y[:10]), form(network.gradients(X[10:], Y[10:]))
    whole, before = network.gradients(X, Y), parameters(g)
    for mean in (0.25 * g + h * 0.75, sum([g, h, h, h]) / 4, g - np.float32(0.75) * (-h + g)):
        assert_same_gradients(mean, whole, 1e-12)
    assert np.array_equal(parameters(g), before)


def test_the_inputs_of_a_sum():
    network = CASE.network("numpy")
    g = network.gradients(X, Y, inputs=True)
    assert np.array_equal((g + 2 * g).inputs, g.inputs + 2 * g.inputs)
    assert (g + network.gradients(X, Y)).inputs is None


def test_what_does_not_add():
    g = CASE.network("numpy").gradients(X, Y)
    with pytest.raises(ValueError, match="must have the same shapes"):
        g + Case((5, 1, 3)).network("numpy").gradients(X, Y)
    for call in (lambda: g + 1, lambda: 1 + g, lambda: g * g, lambda: np.ones(84) * g):
        with pytest.raises(TypeError):
            call()


@pytest.mark.parametrize("edit", ["in place", "item", "replace", "deepcopy", "pickle", "sum"])
def test_a_step_follows_edited_gradients(backend, edit):
    network = CASE.network(backend)
    g, before = network.gradients(X, Y), parameters(network)
    wanted = np.where(np.arange(84) < 45, 0, parameters(g))
    if edit == "replace":
        g = dataclasses.replace(g, weights=[0 * g.weights[0], g.weights[1]])
    elif edit in ("item", "sum"):
        g.weights[0] = np.zeros((9, 5))
        g = (g + g) / 2 if edit == "sum" else g
    else:
        g = {"deepcopy": copy.deepcopy(g), "pickle": pickle.loads(pickle.dumps(g))}.get(edit, g)
        g.weights[0][...] = 0
    network.step(g, fastbp.SGD(1, clip_norm=0.5))
    assert_close(before - parameters(network), 0.5 * wanted / np.linalg.norm(wanted), 1e-5)
    assert np.array_equal(parameters(g), wanted)


def test_a_step_names_a_gradient_that_is_not_finite(backend):
    network = CASE.network(backend)
    g = network.gradients(X, Y)
    g.biases[1][2] = np.nan
    with pytest.raises(ValueError, match=r"gradients.biases\[1\] must be finite"):
        network.step(g, fastbp.Adam())


@pytest.mark.parametrize("optimizer", [fastbp.AdamW(0.01), fastbp.LBFGS(), fastbp.BFGS()])
def test_minimize_equals_fit(backend, optimizer):
    network, other = CASE.network(backend, "float64"), CASE.network(backend, "float64")

    def objective():
        return (network.gradients(X[:10], Y[:10]) + 3 * network.gradients(X[10:], Y[10:])) / 4

    history = network.minimize(objective, optimizer, steps=5)
    assert_close(history.loss, other.fit(X, Y, epochs=5, optimizer=optimizer).loss, 1e-10)
    assert_close(parameters(network), parameters(other), 1e-10)


@pytest.mark.parametrize("optimizer", [fastbp.LBFGS(4), fastbp.BFGS()], ids=["LBFGS", "BFGS"])
def test_curvature_carries_on_through_calls_files_and_pickles(backend, tmp_path, optimizer):
    network, unbroken = CASE.network(backend), CASE.network(backend)
    network.fit(X, Y, epochs=3, optimizer=optimizer)
    network.save(tmp_path / "network")
    network = fastbp.load(tmp_path / "network", backend)
    network.minimize(lambda: network.gradients(X, Y), optimizer, steps=4)
    network = pickle.loads(pickle.dumps(network))
    network.fit(X, Y, epochs=2, optimizer=optimizer)
    unbroken.fit(X, Y, epochs=9, optimizer=optimizer)
    assert np.array_equal(parameters(network), parameters(unbroken))


def test_lbfgs_does_as_well_as_scipys_on_rosenbrocks_function():
    network, calls = fastbp.Network([19, 1], backend="numpy", dtype="float64", seed=0), []
    rosen, slope = scipy.optimize.rosen, scipy.optimize.rosen_der
    theirs = scipy.optimize.minimize(rosen, parameters(network), jac=slope, method="L-BFGS-B")

    def objective():
        calls.append(x := parameters(network))
        return fastbp.Gradients(rosen(x), [slope(x)[None, :19]], [slope(x)[19:]])

    network.minimize(objective, fastbp.LBFGS(), steps=1000)
    assert_close(parameters(network), np.ones(20), 1e-5)
    assert len(calls) < 1.5 * theirs.nfev


def test_lbfgs_keeps_gaining_in_float32():
    """Over three seeds, since one CPU's rounding sends a long run another way than the next's."""
    x, gains = np.linspace(-1, 1, 200)[:, None], []
    y, optimizer = np.tanh(20 * x) * np.sin(9 * x), fastbp.LBFGS(50, tolerance=0)
    for seed in range(3):
        network = fastbp.Network([1, 16, 16, 1], "tanh", seed=seed, backend="numba")
        loss = network.fit(x, y, epochs=3000, optimizer=optimizer).loss
        assert len(loss) == 3000
        gains.append(loss[1000] / loss[-1])
    assert np.median(gains) > 3


def test_lbfgs_does_not_move_what_has_no_gradient_even_with_an_older_memory():
    network = CASE.network("numba")
    network.fit(X, Y, epochs=5, optimizer=fastbp.LBFGS())
    network.weights[0][0, 0] = -0.0
    before = network.weights[0].tobytes()

    def objective():
        g = network.gradients(X, Y)
        g.weights[0][:] = 0
        return g

    history = network.minimize(objective, steps=10)
    assert history.loss[-1] < 0.95 * history.loss[0]
    assert network.weights[0].tobytes() == before


def test_a_failure_within_a_line_search_leaves_the_last_step():
    network, other, allowance = CASE.network("numpy"), CASE.network("numpy"), iter(range(5))
    with pytest.raises(StopIteration):
        network.minimize(lambda: next(allowance) * 0 + network.gradients(X, Y))
    other.fit(X, Y, epochs=network._model.progress.epochs, optimizer=fastbp.LBFGS())
    assert np.array_equal(parameters(network), parameters(other))


def test_lbfgs_steps_back_from_a_cost_that_is_not_finite():
    network = fastbp.Network.from_arrays([[[0.0]]], [[0.0]], loss="poisson", backend="numpy")
    network.minimize(lambda: network.gradients([[1e3]], [5]))
    assert_close(network.predict([[1e3]]), [[5]], 1e-4)


def test_blas_has_one_thread_while_minimize_runs():
    network, seen = CASE.network("numba"), []

    def objective():
        pools = threadpoolctl.threadpool_info()
        seen.extend(pool["num_threads"] for pool in pools if pool["user_api"] == "blas")
        return network.gradients(X, Y)

    with threadpoolctl.threadpool_limits(2, "blas"):
        network.minimize(objective, fastbp.Adam(), steps=1)
    assert set(seen) == {1}


def test_bad_objectives():
    network = CASE.network("numpy")
    with pytest.raises(TypeError, match="objective must be a function"):
        network.minimize(network.gradients(X, Y))
    with pytest.raises(TypeError, match="objective must return Gradients, got a float"):
        network.minimize(lambda: 1.0)
    for optimizer in (fastbp.LBFGS(), fastbp.Adam()):
        with pytest.raises(FloatingPointError):
            network.minimize(lambda: network.gradients(X, Y) * np.nan, optimizer)


def test_assign(backend):
    source, target = CASE._replace(seed=1).network("numpy", "float64"), CASE.network(backend)
    view, before = target.weights[0], parameters(target)
    target.assign(source, rate=0.25)
    assert_close(parameters(target), 0.75 * before + 0.25 * parameters(source), 1e-7)
    target.assign(source)
    assert np.array_equal(host(view), source.weights[0])
    with pytest.raises(ValueError, match=r"source must have the layers \[5, 9, 3\]"):
        target.assign(fastbp.Network([5, 3], backend="numpy"))
    with pytest.raises(ValueError, match="rate must be at most 1"):
        target.assign(source, rate=2)


def test_a_callback_may_change_the_objective_as_separate_calls_do():
    def trained(in_callback):
        network, random, rows = CASE.network("numpy", "float64"), np.random.default_rng(0), []

        def draw(history=None):
            rows[:] = random.permutation(len(X))[:10]

        def objective():
            return network.gradients(X[rows], Y[rows])

        draw()
        for _ in range(1 if in_callback else 6):
            network.minimize(objective, steps=6 if in_callback else 1, callback=draw)
        return parameters(network)

    assert np.array_equal(trained(in_callback=True), trained(in_callback=False))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"epochs": 0}, "epochs"),
        ({"epochs": 2}, "epochs"),
        ({"optimizer": fastbp.SGD(0), "patience": 2}, "patience"),
        ({"callback": lambda history: True}, "callback"),
        ({"optimizer": fastbp.LBFGS(tolerance=0.5)}, "converged"),
        ({"optimizer": fastbp.LBFGS(max_evaluations=3)}, "evaluations"),
    ],
)
def test_the_history_says_why_the_run_ended(options, reason):
    assert CASE.network("numpy").fit(X, Y, **options).reason == reason
    histories = fastbp.Ensemble(CASE.network("numpy"), 2).fit(X, Y, **options)
    assert [history.reason for history in histories] == [reason] * 2


def test_lbfgs_ends_where_nothing_descends_and_has_no_limit_of_its_own():
    network = fastbp.Network([1, 1], backend="numpy", dtype="float64", seed=0)
    flat = fastbp.Gradients(1.0, [np.ones((1, 1))], [np.ones(1)])
    assert network.minimize(lambda: flat).reason == "no descent"

    def endless():
        return fastbp.Gradients(network.biases[0][0], [np.zeros((1, 1))], [np.ones(1)])

    # Along a straight line, each search takes 25 evaluations.
    history = network.minimize(endless, steps=650)
    assert (len(history.loss), history.reason) == (650, "epochs")


def test_overlapping_calls_give_blas_its_threads_back():
    def counts():
        return [
            p["num_threads"] for p in threadpoolctl.threadpool_info() if p["user_api"] == "blas"
        ]

    def fit(tells, awaits):
        def meet(history):
            tells.set()
            awaits.wait(60)

        CASE.network("numba").fit(X, Y, optimizer=fastbp.LBFGS(), epochs=1, callback=meet)

    first_in, second_in, first_out = (threading.Event() for _ in range(3))
    with threadpoolctl.threadpool_limits(2, "blas"):
        first = threading.Thread(target=lambda: (fit(first_in, second_in), first_out.set()))
        first.start()
        first_in.wait(60)
        fit(second_in, first_out)
        first.join()
        assert set(counts()) == {2}


@pytest.mark.parametrize("optimizer", [fastbp.Adam(), fastbp.LBFGS()])
def test_a_loss_that_is_nan_before_any_step_is_named_with_its_row(backend, optimizer):
    rows, network = np.ones((300, 2)), fastbp.Network([2, 4, 1], backend=backend, seed=0)
    rows[[170, 250], 0] = -1
    root = fastbp.RowLoss(lambda xp, row: xp.sqrt(row.x[0]) * row.a[0], name="root")
    for call in (
        lambda: network.fit(rows, loss=root, optimizer=optimizer),
        lambda: network.minimize(lambda: 2 * network.gradients(rows, loss=root), optimizer),
    ):
        with pytest.raises(FloatingPointError, match="'root' is nan at row 170, before any step"):
            call()


@pytest.mark.parametrize("optimizer", [fastbp.LBFGS(), fastbp.BFGS(), fastbp.SGD(1, clip_norm=0.1)])
def test_a_gradient_for_frozen_layers_plays_no_part(optimizer):
    def trained(pull):
        network = CASE.network("numpy", "float64")
        network.frozen = 1

        def objective():
            gradients = network.gradients(X, Y)
            gradients.weights[0] += pull
            return gradients

        network.minimize(objective, optimizer, steps=3)
        return parameters(network)

    assert np.array_equal(trained(5), trained(0))


@pytest.mark.parametrize("optimizer", [fastbp.BFGS(), fastbp.LBFGS(tolerance=0)])
def test_a_line_search_over_backward_needs_the_true_loss(optimizer):
    X = np.random.default_rng(0).standard_normal((50, 2))
    net, twin = (fastbp.Network([2, 8, 2], "tanh", seed=0, dtype="float64") for _ in range(2))

    def objective(says_loss=True):
        errors = net.predict(X) - np.sin(X)
        return net.backward(X, errors, loss=(errors**2).sum() / 2 if says_loss else None) / len(X)

    for bad in (
        lambda: objective(False),
        lambda: objective() + 0 * objective(False),
        lambda: pickle.loads(pickle.dumps(objective(False))),
    ):
        with pytest.raises(ValueError, match=r"backward\(X, dA, loss=value\)"):
            net.minimize(bad, optimizer)
    wanted = twin.fit(X, np.sin(X), optimizer=optimizer, epochs=10).loss
    assert net.minimize(objective, optimizer, steps=10).loss == pytest.approx(wanted, rel=1e-6)
    with pytest.raises(TypeError, match="one number"):
        net.backward(X, X, loss="squared_error")
