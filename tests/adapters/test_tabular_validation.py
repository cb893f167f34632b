"""Copies, repeated measurements and extreme targets must not mislead the tabular estimators."""

import numpy as np
import pytest
from sklearn.preprocessing import TargetEncoder

from fastbp.sklearn import TabularClassifier, TabularRegressor
from fastbp.sklearn._tabular.features import _shrunk_means

pytestmark = pytest.mark.filterwarnings("ignore:fit ignores")

QUICK = {"effort": 0.05, "random_state": 0}
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((1200, 6))
Y = X[:, 0] + RANDOM.standard_normal(1200)
TOWNS = RANDOM.integers(30, size=1200)
ROWS = np.array([[*x, f"town {TOWNS[i]}", f"x{i}"] for i, x in enumerate(X.tolist())], object)
NEW = slice(200, None)


def coverage(model, X, y):
    mean, std = model.predict(X, return_std=True)
    return np.mean(abs(mean - y) < 1.96 * std)


@pytest.mark.parametrize("count", [40, 200])
@pytest.mark.parametrize(
    ("kind", "y", "method"),
    [(TabularRegressor, Y, "predict"), (TabularClassifier, Y > 0, "predict_proba")],
)
def test_oversampling_gives_what_weights_give(count, kind, y, method):
    random = np.random.default_rng(1)
    copies = random.integers(4, size=count)
    rows = random.permutation(np.repeat(np.arange(count), copies))
    weighted = kind(**QUICK).fit(ROWS[:count], y[:count], copies)
    oversampled = kind(**QUICK).fit(ROWS[rows], y[rows])
    assert oversampled.column_kinds_[-1] == "identifier"
    assert np.array_equal(*(getattr(each, method)(ROWS) for each in (weighted, oversampled)))


def test_the_order_of_rows_and_columns_does_not_matter():
    wanted = TabularRegressor(**QUICK).fit(ROWS[:200], Y[:200]).predict(ROWS)
    model = TabularRegressor(**QUICK).fit(ROWS[199::-1, ::-1], Y[199::-1])
    assert np.array_equal(model.predict(ROWS[:, ::-1]), wanted)


@pytest.mark.parametrize("count", [40, 200])
def test_intervals_cover_new_rows_although_each_row_came_three_times(count):
    copies = ROWS[:count].repeat(3, axis=0)
    copies[:, -1] = [f"x{i}" for i in range(len(copies))]
    model = TabularRegressor(effort=0.3, random_state=0).fit(copies, Y[:count].repeat(3))
    assert 0.88 < coverage(model, ROWS[NEW], Y[NEW]) < 0.995


def test_groups_keep_repeated_measurements_together():
    random, patients = np.random.default_rng(2), np.repeat(np.arange(100), 5)
    names = np.array([f"patient {i}" for i in patients], object)
    visits = np.column_stack([X[patients] + random.normal(0, 0.01, (500, 6)), names])
    y = Y[patients] + random.normal(0, 0.01, 500)
    new = np.column_stack([X[NEW], np.full(1000, "new", object)])
    model = TabularRegressor(effort=0.2, random_state=0)
    assert coverage(model.fit(visits, y), new, Y[NEW]) < 0.7
    assert coverage(model.fit(visits, y, groups=names), new, Y[NEW]) > 0.88


def test_copies_stay_together_across_groups():
    rows = np.repeat(np.arange(200), 3)
    model = TabularRegressor(effort=0.3, random_state=0).fit(X[rows], Y[rows], groups=range(600))
    assert coverage(model, X[NEW], Y[NEW]) > 0.88


@pytest.mark.parametrize("count", [2, 3])
def test_a_few_groups_are_enough(count):
    model = TabularRegressor(**QUICK).fit(ROWS[:200], X[:200, 0], groups=np.arange(200) % count)
    assert model.score(ROWS[NEW], X[NEW, 0]) > 0.8


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([1] * 60, "at least two values"),
        ([1, 2], "inconsistent numbers"),
        ([*range(59), None], "no gaps, got one in row 59"),
        (X[:60], "one value for each row"),
    ],
)
def test_bad_groups_are_named(groups, message):
    with pytest.raises(ValueError, match=message):
        TabularClassifier().fit(X[:60], Y[:60] > 0, groups=groups)


SHOPS = np.array([[f"shop {i}"] for i in range(80)])


@pytest.mark.parametrize("weight", [1, 0.3])
@pytest.mark.parametrize("chances", [np.linspace(0.1, 0.9, 80), np.arange(80) % 2])
def test_rows_that_recur_by_chance_are_separate_observations(chances, weight):
    random = np.random.default_rng(3)
    shops = random.integers(80, size=2400)
    y = random.random(2400) < chances[shops]
    model = TabularClassifier(**QUICK).fit(SHOPS[shops], y, np.full(2400, weight))
    assert abs(model.predict_proba(SHOPS)[:, 1] - chances).mean() < 0.1


def test_a_common_target_among_continuous_ones_recurs_by_chance():
    random, chances = np.random.default_rng(4), np.linspace(0.05, 0.6, 80)
    shops = random.integers(80, size=3200)
    claims = (random.random(3200) < chances[shops]) * random.uniform(0.9, 1.1, 3200)
    model = TabularRegressor(**QUICK).fit(SHOPS[shops], claims)
    assert abs(model.predict(SHOPS) - chances).mean() < 0.07


@pytest.mark.parametrize(("count", "step"), [(4, 1), (4, 0.1)])
def test_error_bars_of_a_few_targets_that_no_other_row_has(count, step):
    random = np.random.default_rng(5)
    shops = random.integers(count, size=3000)
    y = step * (3 * shops + random.integers(2, size=3000))
    model = TabularRegressor(effort=0.3, random_state=0).fit(SHOPS[shops], y)
    mean, std = model.predict(SHOPS[shops], return_std=True)
    assert 0.8 < std.mean() / np.sqrt(np.mean((mean - y) ** 2)) < 1.4


@pytest.mark.parametrize(
    ("offset", "scale"), [(1.7e12, 1e-3), (0, 1e-310), (0, 1e-170), (0, 4e307), (-1e300, 1e290)]
)
def test_targets_and_columns_of_any_scale(offset, scale):
    values = offset + scale * X[:, :1]
    model = TabularRegressor(**QUICK).fit(values[:200], values[:200, 0])
    mean, std = model.predict(values[NEW], return_std=True)
    assert np.median(abs(mean - values[NEW, 0]) / scale) < 0.1
    assert 0.005 < np.median(std / scale) < 0.5


def test_target_means_agree_with_scikit_learn():
    encoder = TargetEncoder(target_type="continuous").fit(TOWNS[:, None], Y)
    wanted = encoder.transform(np.arange(31)[:, None]).ravel()
    assert np.allclose(_shrunk_means(30, TOWNS, Y, np.full(1200, 7.0)), wanted, rtol=0, atol=1e-12)
