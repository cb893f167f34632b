"""The estimators for raw tables, on tables whose truth is known."""

import datetime
import pickle

import numpy as np
import pytest
import sklearn
from sklearn.metrics import r2_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastbp.sklearn import TabularClassifier, TabularRegressor

from ..helpers import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:fit ignores")

QUICK = {"effort": 0.05, "random_state": 0}
COUNT, TRAIN, TEST = 1000, slice(800), slice(800, None)
RANDOM = np.random.default_rng(0)
A, B, NOISE = RANDOM.standard_normal((3, COUNT))
COLOURS = RANDOM.choice(["red", "green", "blue"], COUNT)
DAYS = RANDOM.integers(18_000, 19_000, COUNT)
IS_MISSING = RANDOM.random(COUNT) < 0.1
Y = A + np.where(IS_MISSING, 3, B) + 2 * (COLOURS == "red") + (DAYS - 18_500) / 300 + 2 * (B > 1)


def gaps(values, gap=None):
    return [gap if missing else value for value, missing in zip(values, IS_MISSING, strict=True)]


COLUMNS = {
    "a": (1e-30 * A).tolist(),
    "b": gaps(map(str, (1e12 * B).tolist()), " "),
    "colour": COLOURS.tolist(),
    "day": [datetime.date(1970, 1, 1) + datetime.timedelta(int(day)) for day in DAYS],
    "flag": (B > 1).tolist(),
    "constant": [7] * COUNT,
    "empty": [None] * COUNT,
    "code": [f"x{i}" for i in range(COUNT)],
    "row_id": list(range(COUNT)),
}
KINDS = ["number", "number", "category", "date", *["number"] * 3, "identifier", "identifier"]
ROWS = [list(row) for row in zip(*COLUMNS.values(), strict=True)]


@pytest.fixture(scope="module")
def pandas():
    return pytest.importorskip("pandas")


@pytest.fixture(scope="module")
def frame(pandas):
    return pandas.DataFrame(COLUMNS)


@pytest.fixture(scope="module")
def fitted(frame):
    return TabularRegressor(**QUICK).fit(frame[TRAIN], 1e9 * Y[TRAIN])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@parametrize_with_checks([TabularClassifier(effort=0.02), TabularRegressor(effort=0.02)])
def test_scikit_learns_own_checks(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    check(estimator)


def test_a_raw_frame(frame, fitted):
    assert fitted.column_kinds_ == KINDS
    assert list(fitted.feature_names_in_) == list(COLUMNS)
    assert fitted.score(frame[TEST], 1e9 * Y[TEST]) > 0.97


def test_the_same_table_in_other_forms(pandas, frame, fitted):
    polars = pytest.importorskip("polars")
    moments = pandas.to_datetime(frame["day"])
    forms = [
        frame[frame.columns[::-1]].assign(more=1),
        frame.astype({"colour": "category", "flag": "boolean", "constant": "Int64"}),
        frame.assign(b=gaps(1e12 * B, np.nan), day=moments, flag=frame["flag"].astype(str)),
        frame.assign(day=moments.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
        frame.assign(day=frame["day"].astype(str)),
        polars.DataFrame(COLUMNS).cast({"colour": polars.Categorical}),
        frame.to_numpy(),
        ROWS,
    ]
    wanted = fitted.predict(frame)
    for form in forms:
        assert_close(fitted.predict(form), wanted, 1e-9)
    from_polars = TabularRegressor(**QUICK).fit(forms[5][TRAIN], polars.Series(1e9 * Y[TRAIN]))
    assert_close(from_polars.predict(frame), wanted, 1e-9)


@pytest.mark.parametrize(
    ("form", "kind"),
    [("%m/%d/%Y", "date"), ("%d.%m.%Y 12:30", "day-first date"), ("%Y-%m", "date")],
)
def test_dates_as_people_write_them(form, kind):
    X = [[day.strftime(form)] for day in COLUMNS["day"]]
    model = TabularRegressor(**QUICK).fit(X[TRAIN], DAYS[TRAIN])
    assert (model.column_kinds_, model.score(X[TEST], DAYS[TEST]) > 0.99) == ([kind], True)


def test_what_is_first_seen_in_predict(frame, fitted):
    changes = {"colour": "mauve", "a": None, "b": np.inf, "day": None, "constant": 8, "empty": 1}
    for name, value in changes.items():
        prediction = fitted.predict(frame[:20].assign(**{name: value})) / 1e9
        assert Y.min() - 3 < prediction.min() < prediction.max() < Y.max() + 3
    others = frame[:20].assign(constant=8, empty=1, code="new", row_id=10**9)
    assert_close(fitted.predict(others), fitted.predict(frame[:20]), 1e-12)


def test_mistakes_are_named_and_lose_nothing(frame, fitted):
    wanted = fitted.predict(frame)
    for call, message in [
        (lambda: fitted.predict(frame.drop(columns="day")), "one column 'day'"),
        (lambda: fitted.predict(frame.assign(a=COLOURS)), "'a' must hold numbers"),
        (lambda: fitted.predict(frame[:0]), "must not be empty"),
        (lambda: fitted.fit(frame[["a"]], gaps(Y, np.nan)), "y contains NaN"),
        (lambda: fitted.fit(frame[["a"]], Y, sample_weight=A), "none below 0"),
        (lambda: TabularRegressor(effort=0).fit(frame, Y), "effort must be above 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert np.array_equal(fitted.predict(frame), wanted)


def test_pickles_name_only_public_modules(frame, fitted):
    stored = pickle.dumps(fitted)
    assert np.array_equal(pickle.loads(stored).predict(frame), fitted.predict(frame))
    assert not any(part in stored for part in (b"fastbp._", b"._tabular", b"x123"))


def test_outliers_and_the_global_choice_of_frames(pandas):
    X = np.column_stack([A, np.where(B > 1, 1e-20, 0)])
    X[:4, 0] = 1e300, -1e300, np.inf, -999_999
    y = A + 2 * (B > 1)
    with sklearn.config_context(transform_output="pandas"):
        assert TabularRegressor(**QUICK).fit(X[TRAIN], y[TRAIN]).score(X[TEST], y[TEST]) > 0.97


def test_many_categories_free_text_and_amounts():
    random = np.random.default_rng(1)
    towns, effects = random.integers(100, size=COUNT), random.standard_normal(100)
    moods = np.where(A > 0, "good", "bad")
    X = [
        [f"town {town}", f"visit {i} of 1000 was {mood}", f"${5000 + 1000 * b:,.2f}"]
        for i, (town, mood, b) in enumerate(zip(towns, moods, B, strict=True))
    ]
    y = effects[towns] + 2 * (A > 0) + B
    model = TabularRegressor(**QUICK).fit(X[TRAIN], y[TRAIN])
    assert model.column_kinds_ == ["category", "words", "number"]
    assert model.score(X[TEST], y[TEST]) > 0.9


def test_error_bars_follow_the_noise_of_each_target():
    random = np.random.default_rng(2)
    X = random.uniform(-1, 1, (4000, 2))
    spread = np.column_stack([np.where(X[:, 1] > 0, 1.0, 0.25), np.full(4000, 500)])
    y = X[:, :1] * [1, 1000] + spread * random.standard_normal((4000, 2))
    mean, std = TabularRegressor(effort=0.2, random_state=0).fit(X, y).predict(X, return_std=True)
    assert r2_score(X[:, :1] * [1, 1000], mean) > 0.97
    for rows in (X[:, 1] > 0.2, X[:, 1] < -0.2):
        assert np.allclose(np.median(std[rows] / spread[rows], axis=0), 1, atol=0.2)


def test_many_classes_and_several_targets():
    X = np.column_stack([A, B])
    twelfths = np.digitize(A, np.quantile(A, np.arange(1, 12) / 12))
    y = np.column_stack([twelfths.astype(str), np.where(B > 0, "up", "down"), ["same"] * COUNT])
    model = TabularClassifier(**QUICK).fit(X[TRAIN], y[TRAIN])
    assert [each.shape for each in model.predict_proba(X[:3])] == [(3, 12), (3, 2), (3, 1)]
    assert (model.predict(X[TEST]) == y[TEST]).mean(axis=0).min() > 0.8


def test_labels_keep_their_types(pandas):
    y = pandas.DataFrame({"sign": np.where(A > 0, "+", "-"), "is_large": pandas.array(A > 1)})
    labels = TabularClassifier(**QUICK).fit(A[:, None], y).predict([[2.0]])
    assert repr(labels.tolist()) == "[['+', True]]"
    assert TabularClassifier(**QUICK).fit(A[:, None], y["is_large"]).classes_.dtype == bool
    for gapped in (gaps(y["sign"]), y["is_large"].mask(IS_MISSING)):
        with pytest.raises(
            ValueError, match=f"y contains NaN or a blank in row {IS_MISSING.argmax()}"
        ):
            TabularClassifier(**QUICK).fit(A[:, None], gapped)


@pytest.mark.parametrize("X", [COLOURS[:, None], NOISE[:, None]], ids=["few distinct", "many"])
def test_weights_move_the_probabilities(X):
    y = np.where(A > 0.85, "rare", "usual")
    for weighted, options, wanted in [
        (None, {}, 0.2),
        (None, {"class_weight": "balanced"}, 0.5),
        (np.where(y == "rare", 4, 1), {"class_weight": {"rare": 4}}, 0.8),
    ]:
        model = TabularClassifier(effort=0.2, random_state=0, **options).fit(X, y, weighted)
        assert abs(model.predict_proba(X)[:, 0].mean() - wanted) < 0.06


def test_weights_of_any_size():
    weights, y = np.where(B > 0, 1e30, 1e-30), np.where(B > 0, A, -A)
    assert TabularRegressor(**QUICK).fit(A[:, None], y, weights).score(A[:, None], A) > 0.97


def test_nothing_to_learn_from(backend):
    X = [[f"x{i}", 1] for i in range(200)]
    model = TabularRegressor(backend=backend, **QUICK).fit(X, 5 + NOISE[:200])
    assert np.allclose(model.predict(X), 5 + NOISE[:200].mean(), atol=0.15)
    assert np.allclose(TabularRegressor(**QUICK).fit(A[:200, None], [3] * 200).predict([[0]]), 3)
