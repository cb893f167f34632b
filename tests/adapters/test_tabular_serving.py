"""Fitted tabular estimators as pickles and as ONNX files."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import fastbp
from fastbp.sklearn import TabularClassifier, TabularRegressor

from ..helpers import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:fit ignores")

STORED = Path(__file__).parents[1] / "stored"
QUICK = {"effort": 0.02, "random_state": 0}
RANDOM = np.random.default_rng(0)
A, B = RANDOM.standard_normal((2, 300))
COLUMNS = {
    "A": A,
    "with gaps": np.where(A > 1, np.nan, 1e9 * B),
    "colour": RANDOM.choice(np.array(["Red", "grün", None]), 300),
    "_shop": np.array([f"shop {int(90 * x**2)}" for x in RANDOM.random(300)], object),
    "code": np.array([f"x{i}" for i in range(300)], object),
    "constant": np.ones(300),
}
Y = A + B + (COLUMNS["colour"] == "Red")


def records(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def test_a_pickle_holds_nothing_of_other_libraries_but_arrays():
    rows = [row | {"note": f"seen {i} times in 300"} for i, row in enumerate(records(COLUMNS))]
    model, modules = TabularRegressor(**QUICK).fit(rows, Y), set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module.partition(".")[0])
            return super().find_class(module, name)

    opened = Recording(io.BytesIO(pickle.dumps(model))).load()
    assert modules - {"builtins"} == {"fastbp", "numpy"}
    assert np.array_equal(opened.predict(rows), model.predict(rows))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickles_that_hold_transformers_predict_as_they_did():
    """Commit d28b002 wrote the file, beside scikit-learn 1.7.0, with hidden layers of 6 units."""
    stored = pickle.loads((STORED / "tables.pickle").read_bytes())
    for each in (stored, pickle.loads(again := pickle.dumps(stored))):
        got = each["regressor"].predict(each["rows"], return_std=True)
        got = *got, *each["classifier"].predict_proba(each["rows"])
        for values, wanted in zip(
            got, [*each["mean and std"], *each["probabilities"]], strict=True
        ):
            assert_close(values, wanted, 1e-12)
    assert b"sklearn.preprocessing" not in again
    assert clone(stored["unfitted"]).get_params() == TabularRegressor(effort=2).get_params()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_those_pickles_still_take_a_stray_cell_as_a_gap():
    stored = pickle.loads((STORED / "tables.pickle").read_bytes())
    model, rows = stored["regressor"], np.array(stored["rows"][:6], object)
    for kind, stray in [("number", "<0.1"), ("number", "12,5"), ("date", "8 May 2020")]:
        place, with_stray, with_gap = model.column_kinds_.index(kind), rows.copy(), rows.copy()
        with_stray[0, place], with_gap[0, place] = stray, None
        assert_close(model.predict(with_stray), model.predict(with_gap), 1e-12)
        with_stray[:, place] = stray
        with pytest.raises(ValueError, match="must hold what it did in fit"):
            model.predict(with_stray)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickles_that_knew_units_and_guessed_formats_keep_their_readings():
    """Commit 7277e80 wrote the file, with hidden layers of 4 units."""
    stored = pickle.loads((STORED / "table_formats.pickle").read_bytes())
    for model in (stored["model"], pickle.loads(pickle.dumps(stored["model"]))):
        got = model.predict(stored["rows"], return_std=True)
        assert_close(np.array(got), np.array(stored["mean and std"]), 1e-12)
        for change in ({"price": "€3.50"}, {"power": 5}, {"count": "950"}):
            with pytest.raises(ValueError, match=f"the column {next(iter(change))!r}"):
                model.predict([stored["rows"][0] | change])


@pytest.fixture
def exported(tmp_path):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

    def session(model):
        fastbp.onnx.export(model, path := tmp_path / "table.onnx")
        onnx.checker.check_model(path, full_check=True)
        return onnxruntime.InferenceSession(path)

    return session


def feed(columns):
    return {
        name: (values.astype(str) if values.dtype == object else values)[:, None]
        for name, values in columns.items()
    }


def test_onnx_has_an_input_for_each_column(exported):
    model = TabularRegressor(**QUICK).fit(records(COLUMNS), np.column_stack([Y, 1e6 * A + 1e9]))
    session = exported(model)
    new = {name: values.copy() for name, values in COLUMNS.items()}
    new["A"][:3] = np.nan, -np.inf, 1e300
    new["colour"][:4], new["_shop"][:2] = ["RED", "GRÜN", "", "mauve"], ["Shop 0", "new"]
    for rows in (slice(1), slice(None)):
        part = {name: values[rows] for name, values in new.items()}
        (got,) = session.run(["A_"], feed(part))
        assert np.allclose(got, model.predict(records(part)), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("names", [["A", "with gaps", "constant"], ["constant"]])
def test_onnx_takes_one_matrix_of_numbers(exported, names):
    X = np.column_stack([COLUMNS[name] for name in names])
    model = TabularRegressor(**QUICK).fit(X, Y)
    assert_close(exported(model).run(["A"], {"X": X})[0], model.predict(X)[:, None], 1e-9)


def test_onnx_gives_each_targets_probabilities(exported):
    columns = {"colour": COLUMNS["colour"], "floor": (A > 0).astype(int).astype(object)}
    y = np.column_stack([Y > 0, np.digitize(Y, [-1, 1]), np.zeros(300)])
    model = TabularClassifier(kinds={"floor": "category"}, **QUICK).fit(records(columns), y)
    two, three, one = model.predict_proba(records(columns))
    got = exported(model).run(["A.0", "A.1", "A.2"], feed(columns))
    for values, wanted in zip(got, [two[:, 1:], three, one], strict=True):
        assert_close(values, wanted, 1e-9)


def test_onnx_knows_categories_with_the_spaces_and_case_that_fit_saw(exported):
    columns = {"work": np.array([" Private", "State  gov ", "AA", "Aa", "aa"] * 60, object)}
    model = TabularRegressor(**QUICK).fit(records(columns), A + 5 * (np.arange(300) % 5))
    columns["work"][:2] = "Private", " PRIVATE"
    (got,) = exported(model).run(["A"], feed(columns))
    assert_close(got[:, 0], model.predict(records(columns)), 1e-9)


@pytest.mark.filterwarnings("ignore:fit takes")
def test_onnx_refuses_dates_words_and_mixed_forms_by_name(exported):
    for kind, cells in {
        "date": [f"{1900 + i}-01-31" for i in range(60)],
        "words": [f"flat {i} is {i % 2}x" for i in range(60)],
        "number": [f"{i}{'KM'[i % 2]}" for i in range(60)],
    }.items():
        with pytest.raises(ValueError, match=rf"got 'c' \({kind}\)"):
            exported(TabularRegressor(**QUICK).fit(records({"c": cells}), Y[:60]))
    with pytest.raises(NotFittedError):
        exported(TabularRegressor())
