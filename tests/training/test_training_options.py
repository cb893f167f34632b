import pickle
import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastbp
from fastbp import schedules
from fastbp_kernels.arrays.engine import ArrayEngine
from fastbp_kernels.formulas import dropout

from ..helpers import Case, assert_close, assert_same_gradients, parameters

CASE = Case((5, 9, 6, 3), loss="cross_entropy", rows=90)
X, Y = CASE.data()

OF_FIT = {
    "dropout": 0.2,
    "l2": 0.1,
    "class_weight": "balanced",
    "sample_weight": CASE.sample_weight(),
    "shuffle": False,
    "batch_size": 7,
}
OF_OPTIMIZER = {
    fastbp.SGD: {"momentum": 0.5, "nesterov": True},
    fastbp.AdamW: {"beta1": 0.5, "beta2": 0.5, "epsilon": 0.1, "weight_decay": 0.5},
}
COMMON = {"clip_norm": 0.05, "learning_rate": schedules.Cosine(0.1, epochs=4)}
NAMES = sorted({*OF_FIT, *COMMON, *OF_OPTIMIZER[fastbp.SGD], *OF_OPTIMIZER[fastbp.AdamW]})


def fit(network, kind, names, epochs=3):
    settings = {
        name: value for name, value in (OF_OPTIMIZER[kind] | COMMON).items() if name in names
    }
    optimizer = kind(**({"momentum": 0.9} if kind is fastbp.SGD else {}) | settings)
    options = {"batch_size": 16} | {name: value for name, value in OF_FIT.items() if name in names}
    network.fit(X, Y, epochs=epochs, optimizer=optimizer, **options)
    return parameters(network)


def check_that_it_matters(backend, kind, name, others):
    without, with_it = (
        fit(CASE.network(backend), kind, s) for s in (others - {name}, others | {name})
    )
    assert abs(without - with_it).max() > 1e-5


@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, name) for kind, own in OF_OPTIMIZER.items() for name in own | OF_FIT | COMMON],
)
def test_each_option_changes_the_result(backend, kind, name):
    check_that_it_matters(backend, kind, name, set())


@given(
    kind=st.sampled_from(list(OF_OPTIMIZER)), others=st.sets(st.sampled_from(NAMES)), data=st.data()
)
def test_each_option_changes_the_result_among_others(kind, others, data):
    name = data.draw(st.sampled_from(list(OF_OPTIMIZER[kind] | OF_FIT | COMMON)))
    check_that_it_matters("numba", kind, name, others)


@given(kind=st.sampled_from(list(OF_OPTIMIZER)), names=st.sets(st.sampled_from(NAMES)))
def test_several_calls_equal_one_through_pickling(kind, names):
    network = CASE.network("numba")
    fit(network, kind, names, epochs=1)
    resumed = fit(pickle.loads(pickle.dumps(network)), kind, names, epochs=2)
    assert np.array_equal(resumed, fit(CASE.network("numba"), kind, names))


@pytest.mark.parametrize("kind", OF_OPTIMIZER)
def test_with_every_option_backends_agree(every_route, kind):
    names = set(NAMES) - {"batch_size"}
    wanted = fit(CASE.reference(), kind, names, epochs=1)
    assert_close(fit(CASE.network(every_route), kind, names, epochs=1), wanted, 1e-5)


def test_dropout_does_not_depend_on_chunks(monkeypatch):
    case = CASE._replace(rows=3000)

    def trained():
        network = case.reference()
        network.fit(*case.data(), epochs=1, batch_size=None, dropout=0.5, optimizer=fastbp.SGD(1))
        return parameters(network)

    whole = trained()
    monkeypatch.setattr(ArrayEngine, "chunk_elements", 1)
    assert_close(trained(), whole, 1e-14)


def test_dropout_masks_are_unbiased_and_independent():
    places, units, keys = (
        np.arange(400.0)[:, None],
        np.arange(100.0),
        np.arange(20.0)[:, None, None],
    )
    (masks,) = dropout.drop(np, np.ones(1), places, np.zeros(1), units, keys, 0.3)
    assert set(masks.flat) == {0, 1 / 0.7}
    assert abs(masks.mean() - 1) < 0.003
    for axis in range(3):
        for lag in (1, 2, 16):
            assert abs(np.corrcoef(masks.ravel(), np.roll(masks, lag, axis).ravel())[0, 1]) < 0.005


def test_dropout_is_off_outside_training(backend):
    network, before = CASE.network(backend), CASE.network(backend)
    history = network.fit(X, Y, epochs=1, optimizer=fastbp.SGD(0), dropout=0.5, validation=(X, Y))
    assert np.array_equal(network.predict(X), before.predict(X))
    assert history.validation_loss == [before.gradients(X, Y).loss] != history.loss


@pytest.mark.parametrize(("layers", "loss"), [((5, 3), "cross_entropy"), ((5, 1), "logistic")])
def test_class_weights_are_sample_weights(layers, loss):
    network, y = Case(layers, loss=loss).reference(), Y if layers[1] == 3 else Y % 2
    for class_weight, by_class in [({1: 4}, np.array([1, 4, 1])), ("balanced", 1 / np.bincount(y))]:
        wanted = network.gradients(X, y, sample_weight=by_class[y])
        for targets in (y, np.eye(3)[y] if layers[1] == 3 else y[:, None]):
            assert_same_gradients(
                network.gradients(X, targets, class_weight=class_weight), wanted, 1e-12
            )


def test_schedules():
    assert [schedules.Cosine(1, 10, final=0.2)(t) for t in (0, 5, 10, 99)] == pytest.approx(
        [1, 0.6, 0.2, 0.2]
    )
    assert schedules.Exponential(2, 0.25)(1.5) == 0.25
    assert [schedules.Step(1, 3, 0.5)(t) for t in (2.9, 3, 6)] == [1, 0.5, 0.25]
    assert [schedules.WarmUp(schedules.Step(1, 3, 0.5), 2)(t) for t in (1, 2, 3)] == [0.5, 1, 0.5]


@pytest.mark.parametrize("optimizer", [fastbp.Adam(0.05), fastbp.LBFGS()])
def test_early_stopping_restores_the_best_weights(backend, optimizer):
    network, validation = CASE.network(backend), (X[60:], Y[60:])
    history = network.fit(
        X[:60], Y[:60], epochs=500, optimizer=optimizer, validation=validation, patience=4
    )
    assert history.stopped_early
    assert history.best_epoch == np.argmin(history.validation_loss) == len(history.loss) - 5
    assert network.gradients(*validation).loss == min(history.validation_loss)


def test_a_callback_sees_each_epoch_and_can_stop():
    seen = []

    def callback(history):
        seen.append(history.loss[-1])
        return len(seen) == 3

    history = CASE.network("numba").fit(X, Y, epochs=10, callback=callback)
    assert (history.loss, history.stopped_early) == (seen, True)
    assert len(seen) == 3


@pytest.mark.parametrize(("answer", "epochs"), [(np.True_, 1), (1, 3), ("text", 3), (X, 3)])
def test_only_true_stops_a_run(answer, epochs):
    history = CASE.network("numpy").fit(X, Y, epochs=3, callback=lambda history: answer)
    assert len(history.loss) == epochs


def test_lbfgs_finds_the_ridge_solution(backend):
    case, l2 = Case((5, 1), rows=90), 0.3
    (X, y), network = case.data(), case.network(backend, "float64")
    history = network.fit(X, y, epochs=100, optimizer=fastbp.LBFGS(tolerance=1e-9), l2=l2)
    design = np.hstack([X, np.ones((90, 1))])
    exact = np.linalg.solve(
        design.T @ design / 90 + np.diag([l2] * 5 + [0]), design.T @ y[:, 0] / 90
    )
    assert_close(parameters(network), exact, 1e-4)
    assert history.loss == sorted(history.loss, reverse=True)


def test_steps_of_ones_own_equal_fit(backend):
    network, other, optimizer = CASE.network(backend), CASE.network(backend), fastbp.AdamW(**COMMON)
    for _ in range(3):
        network.step(network.gradients(X, Y, l2=0.1), optimizer)
    other.fit(X, Y, epochs=3, batch_size=None, optimizer=optimizer, l2=0.1)
    assert_close(parameters(network), parameters(other), 1e-6)


def test_a_bad_step_changes_nothing(backend):
    network = CASE.network(backend)
    g, before = network.gradients(X, Y), pickle.dumps(network)
    with pytest.raises(ValueError, match=r"gradients.weights\[0\] must have shape"):
        network.step(fastbp.Gradients(0, g.weights[::-1], g.biases), fastbp.SGD())
    with pytest.raises(FloatingPointError):
        network.step(fastbp.Gradients(0, [1e30 * W for W in g.weights], g.biases), fastbp.SGD(1e30))
    assert pickle.dumps(network) == before


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no interval timers here")
@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_ctrl_c_leaves_the_last_whole_epoch(backend):
    network, other, rows = (
        CASE.network(backend),
        CASE.network(backend),
        (np.tile(X, (100, 1)), np.tile(Y, 100)),
    )
    CASE.network(backend).fit(*rows, epochs=1)
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    with pytest.raises(KeyboardInterrupt):
        network.fit(*rows, epochs=10**9)
    signal.signal(signal.SIGALRM, handler)
    other.fit(*rows, epochs=network._model.progress.epochs)
    assert np.array_equal(parameters(network), parameters(other))


def test_the_progress_bar(capsys):
    CASE.network("numpy").fit(X, Y, epochs=3)
    assert capsys.readouterr() == ("", "")
    CASE.network("numpy").fit(X, Y, epochs=3, progress_bar=True)
    assert "3/3" in capsys.readouterr().err


def test_the_plot():
    pytest.importorskip("matplotlib").use("agg")
    history = CASE.network("numpy").fit(X, Y, epochs=3, validation=(X, Y))
    assert [list(line.get_ydata()) for line in history.plot().lines] == [
        history.loss,
        history.validation_loss,
    ]
