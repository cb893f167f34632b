import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from sklearn import neural_network as theirs
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastbp
from fastbp import sklearn as ours
from fastbp.sklearn import MLPClassifier, MLPRegressor

from ..estimators import LABELS, TARGETS, WEIGHTS, X
from ..helpers import assert_close, flat

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def check_the_same(target, backend="numba", rows=X, sample_weight=None, fits=1, **settings):
    name, y, own = TARGETS[target]
    settings = (
        {"hidden_layer_sizes": (7, 5), "random_state": 0, "max_iter": 5, "alpha": 0.1}
        | own
        | settings
    )
    got, wanted = (
        getattr(ours, name)(backend=backend, **settings),
        getattr(theirs, name)(**settings),
    )
    for model in (got, wanted) * fits:
        model.fit(rows, y, sample_weight)
    assert (
        abs(flat(got.coefs_, got.intercepts_) - flat(wanted.coefs_, wanted.intercepts_)).max()
        < 1e-8
    )
    for attribute, value in vars(wanted).items():
        if attribute.endswith("_") and attribute not in ("coefs_", "intercepts_"):
            expected = (
                value
                if value is None or isinstance(value, str) or attribute == "classes_"
                else pytest.approx(value)
            )
            assert np.all(getattr(got, attribute) == expected), attribute
    for method in ("predict", "predict_proba", "predict_log_proba"):
        if hasattr(wanted, method):
            ours_says, theirs_says = (getattr(model, method)(rows) for model in (got, wanted))
            assert (ours_says.shape, ours_says.dtype) == (theirs_says.shape, theirs_says.dtype)
            assert ours_says == pytest.approx(theirs_says, abs=1e-7)
    return got


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("solver", ["sgd", "adam"])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_the_same_seed_gives_the_same_model(backend, target, solver, weights):
    check_the_same(target, backend, sample_weight=weights, solver=solver, batch_size=50)


@pytest.mark.parametrize("target", ["multiclass", "multilabel", "regression", "counts"])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_lbfgs_takes_the_same_path_where_scikit_learns_loss_is_exact(backend, target, weights):
    check_the_same(target, backend, sample_weight=weights, solver="lbfgs")


@pytest.mark.parametrize(
    "settings",
    [
        {"activation": "logistic", "shuffle": False},
        {
            "activation": "tanh",
            "hidden_layer_sizes": 4,
            "beta_1": 0.5,
            "beta_2": 0.9,
            "epsilon": 0.01,
        },
        {"activation": "identity", "hidden_layer_sizes": ()},
        {
            "solver": "sgd",
            "nesterovs_momentum": False,
            "learning_rate": "invscaling",
            "power_t": 0.2,
        },
        {
            "solver": "sgd",
            "learning_rate": "adaptive",
            "tol": 0.01,
            "n_iter_no_change": 2,
            "max_iter": 99,
        },
        {"tol": 0.01, "max_iter": 99},
        {
            "early_stopping": True,
            "max_iter": 99,
            "learning_rate_init": 0.02,
            "sample_weight": WEIGHTS,
        },
        {"warm_start": True, "fits": 2},
        {"rows": scipy.sparse.csc_array(X * (X > 0))},
        {"sample_weight": WEIGHTS * 1e9},
    ],
    ids=lambda settings: "-".join(settings),
)
@pytest.mark.parametrize("target", ["binary", "multioutput"])
def test_each_setting_means_the_same(target, settings):
    check_the_same(target, **settings)


@pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor"])
def test_the_same_parameters_and_defaults(name):
    assert (
        getattr(theirs, name)().get_params().items() <= getattr(ours, name)().get_params().items()
    )


@parametrize_with_checks([MLPClassifier(max_iter=100), MLPRegressor(max_iter=100)])
def test_scikit_learns_own_checks(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    check(estimator)


def test_pipelines_searches_clones_and_pickles():
    pipeline = make_pipeline(
        StandardScaler(), MLPClassifier(random_state=0, learning_rate_init=0.02, max_iter=40)
    )
    grid = {"mlpclassifier__dropout": [0, 0.1], "mlpclassifier__activation": ["gelu"]}
    search = GridSearchCV(pipeline, grid, n_jobs=2, cv=2).fit(X, LABELS)
    assert search.best_score_ > 0.8
    for other in (pickle.loads(pickle.dumps(search)), clone(search.best_estimator_).fit(X, LABELS)):
        assert np.array_equal(other.predict_proba(X), search.predict_proba(X))


def test_data_frames():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcdef"))
    model = MLPClassifier(max_iter=2).fit(frame, LABELS)
    assert list(model.feature_names_in_) == list("abcdef")
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(frame[list("fedcba")])


@pytest.mark.parametrize("solver", ["sgd", "adam"])
def test_partial_fit_carries_on_with_new_shuffles(solver):
    # With a generator, and not a seed, scikit-learn does not repeat its shuffle either.
    got = MLPClassifier(solver=solver, batch_size=20, random_state=0, backend="numba")
    wanted = theirs.MLPClassifier(
        solver=solver, batch_size=20, random_state=np.random.RandomState(0)
    )
    for _ in range(3):
        got = pickle.loads(pickle.dumps(got.partial_fit(X, LABELS, classes=[0, 10, 20, 30])))
        wanted.partial_fit(X, LABELS, classes=[0, 10, 20, 30])
    assert_close(flat(got.coefs_), flat(wanted.coefs_), 1e-10)
    assert_close(got.loss_curve_, wanted.loss_curve_, 1e-10)


def test_changed_coefficients_take_effect():
    model = MLPRegressor(hidden_layer_sizes=(), max_iter=1).fit(X, X[:, 0])
    for each in (model, pickle.loads(pickle.dumps(model))):
        each.coefs_[0][:], each.intercepts_[0][:] = 1, 0
        assert_close(each.predict(X), X.sum(1), 1e-14)
        each.coefs_ = [np.eye(6)[:, :1]]
        assert_close(each.predict(X), X[:, 0], 1e-14)


def test_a_sparse_x_is_never_dense_as_a_whole():
    rows = scipy.sparse.random_array((12_000, 10_000), density=1e-3, rng=0, format="csr")
    model = MLPClassifier(8, max_iter=1).fit(rows[:300], np.arange(300) % 2)
    tracemalloc.start()
    for solver in ("adam", "lbfgs"):
        model.set_params(solver=solver).fit(rows, np.arange(12_000) % 2).predict(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12_000 * 10_000 * 8 / 4


def test_class_weights_and_further_losses():
    settings = {"random_state": 0, "max_iter": 2, "batch_size": len(X)}
    weighted = MLPClassifier(class_weight={10: 5}, **settings).fit(X, LABELS)
    plain = MLPClassifier(**settings).fit(X, LABELS, np.where(LABELS == 10, 5, 1))
    assert_close(flat(weighted.coefs_), flat(plain.coefs_), 1e-12)
    upper = MLPRegressor(fastbp.Quantile(0.9), (), solver="lbfgs", random_state=0).fit(
        X[:, :1], X[:, 1]
    )
    assert (
        clone(upper).fit(X[:, :1], X[:, 1]).predict(X[:, :1]) > X[:, 1]
    ).mean() == pytest.approx(0.9, abs=0.02)


def test_a_class_too_rare_for_every_batch_keeps_its_weight():
    model = MLPClassifier((), class_weight="balanced", learning_rate_init=0.005, random_state=0)
    model.set_params(max_iter=30, n_iter_no_change=99)
    model.fit(np.zeros((20_000, 1)), np.arange(20_000) < 20)
    assert model.predict_proba([[0]])[0, 1] == pytest.approx(0.5, abs=0.07)


def test_a_validation_set_of_ones_own():
    model = MLPClassifier(early_stopping=True, random_state=0, learning_rate_init=0.05)
    model.fit(X[:150], LABELS[:150], X_val=X[150:], y_val=LABELS[150:])
    assert model.t_ == 150 * model.n_iter_
    assert model.score(X[150:], LABELS[150:]) == model.best_validation_score_


def test_a_multiclass_split_is_stratified(monkeypatch):
    held, y = [], np.repeat([0, 1, 2], [170, 40, 20])
    monkeypatch.setattr(MLPClassifier, "_score", lambda self, A, y, weights: held.append(y) or 0)
    for seed in range(5):
        MLPClassifier(early_stopping=True, max_iter=1, random_state=seed).fit(X, y)
    assert [list(np.bincount(labels)) for labels in held] == [[17, 4, 2]] * 5


def test_a_batch_that_weighs_nothing():
    model = MLPClassifier(max_iter=2, batch_size=50, shuffle=False).fit(
        X, LABELS, np.arange(230) >= 50
    )
    assert np.isfinite(flat(model.coefs_, [model.loss_curve_])).all()


def test_a_failed_fit_leaves_the_last_model():
    model = MLPRegressor(max_iter=2, warm_start=True).fit(X, X[:, 0])
    before = model.predict(X)
    with pytest.raises(ValueError, match=r"non-finite parameter weights.*learning_rate_init"):
        model.set_params(solver="sgd", learning_rate_init=1e6, max_iter=10**6).fit(X, X[:, 0])
    with pytest.raises(ValueError, match="sample_weight"):
        model.set_params(warm_start=False).fit(X[:, :2], X[:, 0], -WEIGHTS)
    assert np.array_equal(model.predict(X), before)


def test_ctrl_c_propagates(monkeypatch):
    def interrupt(self, line):
        raise KeyboardInterrupt

    monkeypatch.setattr(MLPClassifier, "_say", interrupt)
    model = MLPClassifier()
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, LABELS)
    assert model.predict(X).shape == (230,)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_it_warns_if_it_has_not_converged(solver):
    with pytest.warns(ConvergenceWarning) as caught:
        MLPClassifier(solver=solver, max_iter=2).fit(X, LABELS)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("seed", range(4))
def test_a_warm_start_with_early_stopping_gives_scikit_learns_model(seed):
    rows = np.random.default_rng(0).normal(size=(150, 4))
    options = {"early_stopping": True, "warm_start": True, "n_iter_no_change": 2}
    wanted, got = (
        library.MLPClassifier((8,), learning_rate_init=0.01, random_state=seed, **options)
        for library in (theirs, ours)
    )
    for _ in range(3):
        for model in (wanted, got):
            model.fit(rows, rows[:, 0] > 0)
        assert_close(got.coefs_[0], wanted.coefs_[0], 1e-8)
