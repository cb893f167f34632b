"""A share of the rows for validation, and a metric beside the loss."""

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, r2_score

import fastbp
from fastbp._training import metrics
from fastbp_kernels.engine import Engine

from ..helpers import Case, assert_close, parameters

STILL = {"optimizer": fastbp.SGD(1), "epochs": 1, "batch_size": None}


def trained_rows(y, share, seed=0, loss="cross_entropy", **options):
    """Each row has a column of its own, whose weights move only if it is trained on."""
    network = fastbp.Network([len(y), 1 if loss != "cross_entropy" else 4], loss=loss, seed=seed)
    before = network.weights[0].copy()
    network.fit(np.eye(len(y)), y, validation=share, **STILL, **options)
    return (network.weights[0] != before).any(axis=0)


def test_each_class_gives_its_share_and_none_is_left_out_of_training():
    y = np.random.default_rng(0).permutation(np.repeat([0, 1, 2, 3], [150, 40, 9, 1]))
    for targets in (y, np.eye(4)[y]):
        assert np.bincount(y[~trained_rows(targets, 0.2)], minlength=4).tolist() == [30, 8, 2, 0]
    assert (y[~trained_rows(y == 1, 0.1, loss="logistic")] == 1).sum() == 4


def test_the_seed_decides_the_rows_and_no_seed_gives_the_same_each_time():
    y = np.linspace(1, 2, 50)
    first, second, unseeded, again = (
        trained_rows(y, 0.3, seed, "squared_error") for seed in (1, 2, None, None)
    )
    assert first.sum() == second.sum() == 35
    assert (first != second).any()
    assert (unseeded == again).all()


@pytest.mark.parametrize("optimizer", [fastbp.Adam(0.05), fastbp.LBFGS()], ids=["Adam", "LBFGS"])
def test_a_share_trains_as_the_same_split_by_hand_does(backend, optimizer):
    case = Case((5, 9, 4), loss="cross_entropy", rows=60)
    (X, y), weights = case.data(), case.sample_weight()
    kept = trained_rows(y, 0.25)
    options = {"epochs": 3, "optimizer": optimizer, "class_weight": "balanced"}
    options["batch_size"] = 16 if isinstance(optimizer, fastbp.Adam) else None
    by_hand, network = (case.network(backend, "float64") for _ in range(2))
    ensemble, held_out = fastbp.Ensemble([network]), (X[~kept], y[~kept], weights[~kept])
    wanted = by_hand.fit(
        X[kept], y[kept], sample_weight=weights[kept], validation=held_out, **options
    )
    for model in (network, ensemble):
        history = np.ravel(model.fit(X, y, sample_weight=weights, validation=0.25, **options))[0]
        assert_close(history.validation_loss, wanted.validation_loss, 1e-9)
    assert_close(parameters(network), parameters(by_hand), 1e-9)


def test_shares_that_cannot_be_taken():
    network, (X, y) = Case().network("numpy"), Case().data()
    for options, message in [
        ({"validation": 1}, "a share for validation must be .* below 1"),
        ({"validation": 0.001}, "validation=0.001 must pick at least one row"),
        ({"X": [(X, y)], "y": None, "validation": 0.1}, "a share for validation needs arrays"),
    ]:
        with pytest.raises(ValueError, match=message):
            network.fit(**{"X": X, "y": y} | options)


def test_a_bad_row_that_is_held_out_is_named():
    X, y = Case(rows=50).data()
    row = np.flatnonzero(~trained_rows(y[:, 0], 0.2, loss="squared_error"))[3]
    X[row, 2], network = np.nan, Case().network("numba")
    with pytest.raises(ValueError, match=f"row {row}, column 2"):
        network.fit(X, y, validation=0.2)
    assert np.array_equal(parameters(network), parameters(Case().network("numba")))
    with pytest.raises(ValueError, match=f"row {row}, column 2"):
        fastbp.Ensemble([network]).fit(X, y, validation_rows=[[row]])


def mean_error(y, predictions):
    assert y.shape == predictions.shape
    return -abs(y - predictions).mean()


METRICS = {
    "labels": (
        Case(loss="cross_entropy"),
        "accuracy",
        lambda y, A, weights: accuracy_score(y, A.argmax(1), sample_weight=weights),
    ),
    "probabilities": (
        Case(loss="cross_entropy", labels=False),
        "accuracy",
        lambda y, A, weights: accuracy_score(y.argmax(1), A.argmax(1), sample_weight=weights),
    ),
    "logistic": (
        Case((5, 9, 1), loss="logistic"),
        "accuracy",
        lambda y, A, weights: accuracy_score(y > 0.5, A > 0.5, sample_weight=weights),
    ),
    "r2": (Case(), "r2", lambda y, A, weights: r2_score(y, A, sample_weight=weights)),
    "function": (Case((5, 9, 1)), mean_error, lambda y, A, weights: mean_error(y, A[:, 0])),
}


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("name", METRICS)
def test_a_metric_after_each_epoch(backend, name, validates):
    case, metric, oracle = METRICS[name]
    (X, y), weights = case.data(), case.sample_weight()
    y = y[:, 0] if name == "function" else y
    scored = (X[:20], y[:20], weights[:20]) if validates else (X, y, weights)
    options = {"epochs": 3, "sample_weight": weights, "optimizer": fastbp.Adam(0.1), "average": 0.5}
    network, twin, wanted = case.network(backend), case.network(backend), []

    def score(history):
        wanted.append(oracle(scored[1], twin.predict(scored[0]), scored[2]))

    twin.fit(X, y, callback=score, **options)
    history = network.fit(X, y, metric=metric, validation=scored if validates else None, **options)
    assert_close(history.metric, wanted, 1e-5)


def test_r2_leaves_out_unknown_targets():
    network, (X, y) = Case().network("numpy"), Case().data()
    known = np.random.default_rng(0).random(y.shape) < 0.6
    history = network.fit(X, np.where(known, y, np.nan), mask=known, metric="r2", epochs=1)
    A = network.predict(X)
    wanted = np.mean([r2_score(y[rows, i], A[rows, i]) for i, rows in enumerate(known.T)])
    assert_close(history.metric, [wanted], 1e-6)


def test_patience_watches_the_metric_through_a_checkpoint(tmp_path):
    X, y = Case().data()
    scores = iter([0.1, 0.5, 0.45, 0.2, 0.4, 0.9])
    options = {"metric": lambda y, A: next(scores), "patience": 3, "checkpoint": tmp_path / "run"}
    Case().network("numba").fit(X, y, epochs=3, **options)
    network, twin = Case().network("numba"), Case().network("numba")
    history = network.fit(X, y, epochs=9, resume=True, **options)
    assert (history.metric, history.best_epoch) == ([0.1, 0.5, 0.45, 0.2, 0.4], 1)
    twin.fit(X, y, epochs=2)
    assert np.array_equal(parameters(network), parameters(twin))
    with pytest.raises(ValueError, match="its metric is <lambda>, not r2"):
        Case().network("numba").fit(X, y, **options | {"metric": "r2"})


def test_the_loss_breaks_a_tie_in_the_metric():
    X, y = Case().data()
    options = {"validation": (X, y), "patience": 2, "epochs": 9}
    history = Case().network("numba").fit(X, y, metric=lambda y, A: 0.5, **options)
    assert (history.best_epoch, history.reason) == (8, "epochs")


@pytest.mark.parametrize("name", ["labels", "r2"])
def test_a_built_in_metric_holds_a_piece_of_the_predictions_at_a_time(monkeypatch, name):
    (case, metric, oracle), held = METRICS[name], []
    (X, y), weights, network = case.data(), case.sample_weight(), case.network("numpy")
    predict = Engine.predict
    monkeypatch.setattr(metrics, "SCORED_ELEMENTS", 15)
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "predict", lambda *given: held.append(given[-1]) or predict(*given))
        history = network.fit(X, y, epochs=1, sample_weight=weights, metric=metric)
    assert max(map(len, held)) == 5
    assert_close(history.metric, [oracle(y, network.predict(X), weights)], 1e-6)


def test_a_share_is_the_same_rows_under_any_loss():
    y = np.arange(40) % 4
    own = fastbp.RowLoss(lambda xp, row: (row.a[0] - row.y[0]) ** 2)
    network = fastbp.Network([40, 4], loss="cross_entropy", seed=0)
    before = network.weights[0].copy()
    network.fit(np.eye(40), y, validation=0.25, loss=own, **STILL)
    assert np.array_equal((network.weights[0] != before).any(axis=0), trained_rows(y, 0.25))
    with pytest.raises(ValueError, match="taken from each class, so y must suit its own loss"):
        network.fit(np.eye(40), y / 7, validation=0.25, loss=own)


def test_metrics_that_make_no_sense():
    X, y = Case(loss="cross_entropy").data()
    for loss, options, message in [
        ("squared_error", {"y": X[:, :3], "metric": "accuracy"}, "needs a classifier"),
        ("cross_entropy", {"metric": "r2"}, "needs a target for each of the 3 outputs"),
        ("cross_entropy", {"metric": "auc"}, "metric must be one of"),
        ("cross_entropy", {"X": [(X, y)], "y": None, "metric": "accuracy"}, "needs validation"),
    ]:
        with pytest.raises(ValueError, match=message):
            Case(loss=loss).network("numpy").fit(**{"X": X, "y": y} | options)
