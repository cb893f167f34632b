"""How the tabular estimators read cells: rightly, or with an error that says where."""

import datetime
import io
import re
import unicodedata
import warnings
from decimal import Decimal

import numpy as np
import pytest
from babel.dates import format_date
from babel.numbers import format_currency, format_decimal
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score

from fastbp import Network
from fastbp.sklearn import TabularClassifier, TabularRegressor
from fastbp.sklearn._tabular.frames import Frame
from fastbp.sklearn._tabular.reader import Reader

RANDOM = np.random.default_rng(0)
AMOUNTS = (RANDOM.choice([-1, 1], 60) * 10 ** RANDOM.uniform(1, 6.5, 60)).round(2).tolist()
EPOCH = datetime.datetime(1970, 1, 1)
MOMENTS = [
    datetime.datetime(2019, 1, 1) + datetime.timedelta(minutes=int(minutes))
    for minutes in RANDOM.integers(1500 * 1440, size=60)
]
EUROPEAN = str.maketrans(",.", ".,")


class Fitted:
    """The reader of one column named "c", without any networks."""

    def __init__(self, cells, kind=None):
        frame, y = Frame([{"c": cell} for cell in cells]), np.arange(len(cells))
        self.reader, table, self.notes = Reader.fit(frame, y, np.ones(len(y)), kind and {"c": kind})
        self.kind, self.values = self.reader.formats[0].kind, self.first_column(table)

    def read(self, *cells):
        return self.first_column(self.reader.read(Frame([{"c": cell} for cell in cells]), ""))

    @staticmethod
    def first_column(table):
        return np.hstack(table)[:, :1].ravel().tolist()


def days(moments):
    return pytest.approx([(each - EPOCH).total_seconds() / 86400 for each in moments], abs=1e-9)


def midnight(moment):
    return datetime.datetime(moment.year, moment.month, moment.day)


@pytest.mark.parametrize(
    "written",
    [
        lambda a: f"{a:.2f}".replace(".", ","),
        lambda a: f"{a:,.2f} €".translate(EUROPEAN),
        lambda a: f"{a:,.2f}".replace(",", " "),
        lambda a: f"CHF{a:,.2f}".replace(",", "’"),
        lambda a: f"{a:.10E}".replace(".", ","),
        lambda a: f"-${-a:,.2f}" if a < 0 else f"${a:,.2f}",
        lambda a: f"${a:,.2f}",
        lambda a: f"({-a:,.2f})" if a < 0 else f" {a:,.2f} ",
        lambda a: f"$ ({-a:,.2f})" if a < 0 else f"+${a}",
        lambda a: f"{a:,.2f}" if a < 0 else a,
        lambda a: f"${a:.2f}/hr USD",
        lambda a: f"{a} sq ft",
        lambda a: f"{a}℃",
        lambda a: f"{a} kg/m3",
        lambda a: f"{a}".replace("-", "−").replace("1", "１").replace(".", "．"),
        lambda a: f"USD {a}",
        lambda a: f"Rs.{a}",
        lambda a: f"{a}%",
        lambda a: f"{a} m²",
        lambda a: Decimal(str(a)),
        lambda a: str(a).encode(),
    ],
)
def test_amounts_as_people_write_them(written):
    fitted = Fitted(cells := list(map(written, AMOUNTS)))
    assert not fitted.notes
    assert fitted.values == AMOUNTS == [value for cell in cells for value in fitted.read(cell)]


@pytest.mark.parametrize(
    "locale", ["en_US", "en_IN", "de_DE", "fr_FR", "nl_NL", "pt_BR", "sv_SE", "pl_PL"]
)
@given(st.lists(st.integers(-(10**11), 10**11), max_size=5))
def test_amounts_in_each_locale(locale, cents):
    values = [*AMOUNTS[:25], *(each / 100 for each in cents)]
    assert Fitted([format_decimal(each, locale=locale) for each in values]).values == values
    for currency in ("EUR", "BRL"):
        cells = [format_currency(each, currency, locale=locale) for each in values]
        assert Fitted(cells).values == values


@pytest.mark.parametrize(
    ("cells", "kind", "values"),
    [
        (["1,200", "950.5"], "number", [1200, 950.5]),
        (["CHF 186.-", "CHF 20.-"], "number", [186, 20]),
        (["€ 186,-", "€ -20,-"], "number", [186, -20]),
        (["3G", "4G"] * 9, "number", [3, 4] * 9),
        (["54:30", "6:15"], "number", [54.5, 6.25]),
        (["1.234", "1.234.567"], "decimal-comma number", [1234, 1234567]),
        (["1,234", "0,125"], "decimal-comma number", [1.234, 0.125]),
        (["6:30:00", "1:15 PM", datetime.time(0, 45)], "number", [6.5, 13.25, 0.75]),
        (["2 days 06:00:00", datetime.timedelta(hours=12)], "number", [2.25, 0.5]),
        (["TRUE", "false", True], "number", [1, 0, 1]),
    ],
)
def test_all_the_cells_settle_a_format(cells, kind, values):
    fitted = Fitted(cells)
    assert (fitted.kind, fitted.values) == (kind, values)


@pytest.mark.parametrize(
    "form",
    [
        "%m/%d/%Y %H:%M",
        "%m/%d/%y %I:%M:%S %p",
        "%d.%m.%Y %H:%M",
        "%d-%m-%y %H:%M",
        "%Y/%m/%d %H:%M",
        "%H:%M %d/%m/%Y",
        "%Y-%m-%dT%H:%M:%SZ",
        "%d-%b-%y %H:%M",
        "%B %d, %Y at %I:%M %p",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%a %b %d %H:%M:%S %Y",
        "%Y年%m月%d日 %H:%M",
    ],
)
@pytest.mark.parametrize("case", [str, str.lower])
def test_dates_as_people_write_them(form, case):
    kind = "day-first date" if form.startswith("%d-%m-%y") else None  # The year could be first.
    fitted = Fitted(cells := [case(each.strftime(form)) for each in MOMENTS], kind)
    assert fitted.values == days(MOMENTS)
    assert fitted.values == [value for cell in cells for value in fitted.read(cell)]
    if "%Y" in form:
        assert fitted.read(*MOMENTS) == fitted.values


@pytest.mark.parametrize("locale", ["en_GB", "de_DE", "fr_FR", "es_ES", "it_IT", "nl_NL", "pt_BR"])
@pytest.mark.parametrize("length", ["short", "medium", "long"])
def test_dates_in_each_locale(locale, length):
    cells = [format_date(each, length, locale) for each in MOMENTS]
    kind = "day-first date" if length == "short" else None  # The year could be first.
    assert Fitted(cells, kind).values == days(map(midnight, MOMENTS))


@pytest.mark.parametrize("form", ["%b-%y", "%B %Y", "%m/%Y"])
def test_months(form):
    months = [datetime.datetime(1995 + i // 12, i % 12 + 1, 1) for i in range(100)]
    assert Fitted([each.strftime(form) for each in months]).values == days(months)


@given(st.integers(1900, 2030), st.integers(1, 49))
def test_years_of_two_digits_keep_their_order_or_are_refused(first, count):
    years = range(first, first + count + 1)
    cells = [f"5/17/{year % 100:02}" for year in years]
    if {68, 69} <= {year % 100 for year in years}:
        with pytest.raises(ValueError, match=r"two ways, as 68 may come before or after 69"):
            Fitted(cells, "date")
    else:
        assert set(np.diff(Fitted(cells, "date").values)) <= {365, 366}


def test_zones_become_utc():
    cells = ["8 May 2020 08:00 EDT", "8 May 2020 14:00 GMT+0200", "2020-05-08T17:30+05:30"]
    assert Fitted([*cells, "2021-01-01"]).values[:3] == days(
        [datetime.datetime(2020, 5, 8, 12)] * 3
    )


@pytest.mark.parametrize(
    ("cells", "readings"),
    [
        (["1,234", "950"], {"number": [1234, 950], "decimal-comma number": [1.234, 950]}),
        (["1.234", "950"], {"number": [1.234, 950], "decimal-comma number": [1234, 950]}),
        (["6.500%", "7%"], {"number": [6.5, 7], "decimal-comma number": [6500, 7]}),
        (["$1,200", "$950"], {"number": [1200, 950], "decimal-comma number": [1.2, 950]}),
        (["1.234", "2.500"], {"number": [1.234, 2.5], "decimal-comma number": [1234, 2500]}),
        (
            ["1/2/1970", "1/3/1970", "1/4/1971"],
            {"date": [1, 2, 368], "day-first date": [31, 59, 455]},
        ),
        (["1/2/1970", "2/1/1970"], {"date": [1, 31], "day-first date": [31, 1]}),
        (["19-01-20", "19-01-21"], {"date": [17916, 17917], "day-first date": [18280, 18646]}),
        (["1/2/70", "2/1/70"], {"date": [1, 31], "day-first date": [31, 1]}),
    ],
)
def test_two_readings_are_refused_until_kinds_chooses(cells, readings):
    with pytest.raises(ValueError, match="column 'c' can be read in two ways") as raised:
        Fitted(cells)
    for kind, values in readings.items():
        assert f"kinds={{'c': {kind!r}}}" in str(raised.value)
        assert Fitted(cells, kind).values == values


@given(st.lists(st.integers(0, 10**7), min_size=1, max_size=6), st.sampled_from([0, 1, 2, 3]))
@pytest.mark.parametrize("marks", [{}, EUROPEAN])
@pytest.mark.parametrize("grouping", ["", ","])
def test_a_column_of_numbers_is_read_rightly_or_refused(marks, grouping, wholes, decimals):
    values = [whole / 10**decimals for whole in {*wholes, 0, 1}]
    cells = [f"{value:{grouping}.{decimals}f}".removesuffix(".000") for value in values]
    try:
        got = Fitted([cell.translate(marks) for cell in cells]).values
    except ValueError as error:
        got = "two ways" in str(error) and values
    assert got == values


@pytest.mark.parametrize(
    ("cells", "values", "codes"),
    [
        (["1 day", "2 days", "7days"], [1, 2, 7], [0, 1, 1]),
        (["900K", "1.2M", "-3K"], [900, 1.2, -3], [0, 1, 0]),
        (["5 mW", "5 MW", "5 mW"], [5, 5, 5], [1, 0, 1]),
        (["1", "2", "3+"], [1, 2, 3], [0, 0, 1]),
        (["0.3", "<0.1", "4.00-"], [0.3, 0.1, 4], [0, 2, 1]),
    ],
)
@pytest.mark.parametrize("copies", [1, 30])
def test_text_that_differs_is_a_category_beside_the_number(cells, values, codes, copies):
    fitted = Fitted(cells * copies)
    table = fitted.reader.read(Frame([{"c": cell} for cell in cells]), "")
    assert (table.numbers.ravel().tolist(), table.categories.ravel().tolist()) == (values, codes)
    assert "as a category beside the number" in fitted.notes[0]
    with pytest.raises(ValueError, match=r"written as in fit.*got '2B' in row 0"):
        fitted.read("2B")


def test_the_networks_learn_from_the_text_beside_a_number():
    sizes = np.random.default_rng(1).uniform(1, 9, 400).round(1)
    X = [[f"{size}{'KM'[i % 2]}"] for i, size in enumerate(sizes)]
    y = np.log10(sizes) + 3 * (np.arange(400) % 2)
    with pytest.warns(UserWarning, match="'#K', '#M' as a category"):
        assert TabularRegressor(effort=0.05, random_state=0).fit(X, y).score(X, y) > 0.98


def test_times_of_two_fields_beside_three_are_refused():
    with pytest.raises(ValueError, match="'54:10' is hours and minutes or minutes and seconds"):
        Fitted(["1:04:51", "54:10"])


DECIMALS = [f"{a:.2f}" for a in AMOUNTS]
GROUPED = ["1.234", "950", "12,5"]
MONTH_FIRST = [each.strftime("%m/%d/%Y") for each in MOMENTS]


@pytest.mark.parametrize(
    ("cells", "unreadable"),
    [
        (DECIMALS, ["1400,5", "1,400", "about 3", "<5", "12%", "3 kg", "red", "1_2", MOMENTS[0]]),
        ([f"${text}" for text in DECIMALS], ["€3.50", 3.5]),
        (["5.5 mW", "7 mW"], ["5 MW"]),
        (["54:10", "43:20"], ["0:54:10"]),
        (["6/15/47", "7/20/48"], ["6/15/1947", MOMENTS[0]]),
        (["6/15/1947", "7/20/1948"], ["6/15/47"]),
        ([f"{text}%" for text in DECIMALS], [0.12]),
        ([text.replace(".", ",") for text in DECIMALS], ["12.5", "1.234"]),
        (GROUPED, [1.234, 1.2]),
        (MONTH_FIRST, ["25/03/2023", "02/30/2020", "May 8", "soon", 43844, "1 May 2020 8:00 XYZ"]),
        ([str(each) for each in MOMENTS], ["03/04/2023", "2020-13-01"]),
        (["01/01/2020", "02/02/2020"], ["03/04/2023"]),
        (["3.1", "3.10", "beta"] * 3, [3.1]),
        ([str(10**17), "none of them"] * 3, [1e17]),
    ],
)
def test_an_unreadable_cell_is_named_in_one_row_as_in_many(cells, unreadable):
    fitted = Fitted(cells)
    for cell in unreadable:
        for before in ([], cells):
            with pytest.raises(ValueError, match=rf"column 'c' .* in row {len(before)}$"):
                fitted.read(*before, cell)


@pytest.mark.parametrize(
    ("cells", "stray"),
    [
        (DECIMALS, "3 or 4"),
        (DECIMALS, "3,5"),
        (MONTH_FIRST, "25/03/2020"),
        (MONTH_FIRST, "3/25/20"),
    ],
)
def test_no_number_or_date_becomes_a_gap_in_fit(cells, stray):
    with pytest.raises(ValueError, match=re.escape(f"got {stray!r} in row 60")):
        Fitted([*cells, stray])


@pytest.mark.parametrize("cells", [DECIMALS, MONTH_FIRST])
def test_words_that_fit_saw_are_gaps(cells):
    fitted = Fitted([*cells, *["Unknown"] * 30, "#DIV/0!"])
    assert fitted.notes == ["fit takes 'unknown' as missing in the column 'c'"]
    assert np.isnan(fitted.values).tolist() == [False] * 60 + [True] * 31
    assert np.isnan(fitted.read("UNKNOWN", " ", "n/a", None, np.nan)).all()


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([f"shop {i % 30}" for i in range(60)], "category"),
        ([f"USD {i}" for i in range(60)], "number"),
        ([f"A-{i}" for i in range(60)], "identifier"),
        (["May", "June"] * 20, "category"),
        (["10-20", "20-30", "1.2.3"] * 20, "category"),
        ([f"{1000 + i}-{chr(65 + i % 26)}Q" for i in range(60)], "identifier"),
        ([f"{i} May Street, floor {i % 3}" for i in range(60)], "words"),
    ],
)
def test_the_kind_of_text_with_digits(cells, kind):
    assert Fitted(cells).kind == kind


def test_a_category_has_one_code_however_it_is_written():
    spellings = [
        ["São Paulo", "SÃO  PAULO ", unicodedata.normalize("NFD", "são\u00a0paulo")],
        ["Straße", "STRASSE", "Ｓtraße."],
        ["01000", 1000, 1000.0, "1000"],
        ["250.10", 250.1],
        ["true", True, "TRUE", 1],
        [None, np.nan, "", "N/A"],
        ["2020-01-31", datetime.datetime(2020, 1, 31)],
        [str(10**17 + 1), 10**17 + 1],
        [str(10**17)],
    ]
    fitted = Fitted([each[0] for each in spellings] * 3)
    assert [set(fitted.read(*each)) for each in spellings] == [{c} for c in fitted.values[:9]]
    assert len({*fitted.values, *fitted.read("new")}) == 10
    assert len(set(Fitted(["Paris", "PARIS", "007", 7, "None", None] * 3).values)) == 5


def test_spellings_that_differ_in_case_are_apart_if_each_is_common():
    fitted = Fitted(["AA"] * 300 + ["Aa"] * 40 + ["aa"] * 5 + ["Bb"] * 50 + ["bb", "aA"])
    assert len(set(fitted.read("AA", "Aa", "aa", "aA", "Bb"))) == 5
    assert len(set(fitted.read("Bb", "bb", "BB"))) == len(set(fitted.read("aa", " aa"))) == 1
    assert Fitted(["AA", "aa"] * 2).read("AA", "aa", "Aa") == [0, 1, -1]


def test_a_weight_makes_a_spelling_common_as_copies_do():
    frame = Frame([["AA"], ["aa"], ["B"]])
    for weights, count in ([50, 1, 9], 2), ([50, 5, 9], 3):
        reader, *_ = Reader.fit(frame, np.arange(3), np.array(weights), None)
        assert reader.category_counts == [count]


@pytest.fixture(scope="module")
def sales():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(
        {
            "Zip Code": RANDOM.choice(["01000", "01001", "2A004", ""], 60),
            "price": [f"{a:,.2f}".translate(EUROPEAN) for a in AMOUNTS],
            "size": RANDOM.choice(["1", "2", "3.5", "true"], 60),
            "sold": MONTH_FIRST,
            "note": [f"{'Big' if a > 0 else 'small'} flat {i}/60" for i, a in enumerate(AMOUNTS)],
            "code": [f"x{i}" for i in range(60)],
            "empty": "",
        }
    )

    def as_read(rows):
        return pandas.read_csv(io.StringIO(frame.iloc[rows].to_csv(index=False)))

    with pytest.warns(UserWarning, match=r"ignores .* 'code' \(an identifier\), 'empty' \(empty\)"):
        model = TabularRegressor(effort=0.02, random_state=0).fit(as_read(slice(None)), AMOUNTS)
    return model, as_read


def test_a_row_predicts_the_same_in_any_batch(sales):
    model, as_read = sales
    wanted = model.predict(as_read(slice(None)))
    for rows in [*([i] for i in range(20)), *([i, i + 1] for i in range(20))]:
        frame = as_read(rows)
        for X in (frame, frame.to_dict("records"), frame.map(str).map(str.upper)):
            assert np.allclose(model.predict(X), wanted[rows], rtol=1e-9, atol=0)


def test_columns_are_found_by_name_and_ignored_ones_are_not_read(sales):
    model, as_read = sales
    frame = as_read(slice(5))
    assert model.ignored_columns_ == ["code", "empty"]
    for X in (
        frame.assign(empty="call back"),
        frame.drop(columns=["code", "empty"]),
    ):
        for form in (X, X.to_dict("records")):
            assert np.array_equal(model.predict(form), model.predict(frame))
    for X in (renamed := frame.rename(columns={"price": "PRICE"}), renamed.to_dict("records")):
        with pytest.raises(ValueError, match="must have one column 'price', got 0"):
            model.predict(X)
    records = frame.to_dict("records")
    del records[3]["price"]
    with pytest.raises(ValueError, match="row 3 of X must have one column 'price'"):
        model.predict(records)
    with pytest.raises(TypeError, match=r"pass \[row\]"):
        model.predict(records[0])


def test_long_whole_numbers_keep_their_digits_beside_a_gap():
    pandas, polars = pytest.importorskip("pandas"), pytest.importorskip("polars")
    ids = [10**17, 10**17 + 1, None]
    reader = Fitted(ids, "category").reader
    for X in (
        pandas.DataFrame({"c": pandas.array(ids, "Int64")}),
        pandas.DataFrame({"c": pandas.Categorical(pandas.array(ids, "Int64"))}),
        polars.DataFrame({"c": ids}),
    ):
        assert reader.read(Frame(X), "").categories.ravel().tolist() == [1, 2, 0]


def test_kinds_by_name_and_by_position():
    rows = [{"zip": 1000 + i % 3, "id": i, "x": i / 7} for i in range(30)]
    model = TabularRegressor(effort=0.02, kinds={"zip": "category", 1: "number", "x": "identifier"})
    assert model.fit(rows, range(30)).column_kinds_ == ["category", "number", "identifier"]
    for kinds, message in [
        ({"zap": "number"}, "for kinds, X must have one column 'zap'"),
        ({"zip": "text"}, r"kinds\['zip'\] must be"),
        ({"x": "date"}, "'x' must hold dates"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.set_params(kinds=kinds).fit(rows, range(30))


def test_errors_count_the_rows_that_weigh_nothing():
    X, weights = [[text] for text in ["1 or 2", *DECIMALS, "2 or 3"]], [0] + [1] * 61
    with pytest.raises(ValueError, match="'2 or 3' in row 61"):
        TabularRegressor().fit(X, range(62), weights)


def test_targets_are_read_like_any_amounts():
    X, model = np.array(AMOUNTS)[:, None], TabularRegressor(effort=0.02, random_state=0)
    wanted = model.fit(X, AMOUNTS).predict(X)
    written = [f"{a:,.2f} €".translate(EUROPEAN) for a in AMOUNTS]
    assert np.array_equal(model.fit(X, written).predict(X), wanted)
    assert model.score(X, written) == model.score(X, AMOUNTS)
    for unclear in (["1,234", "2,500"], ["6.500%", "7%"], ["1.5", "about 2"], ["900K", "1.2M"]):
        for call in (model.fit, model.score):
            with pytest.raises(ValueError, match="y must hold numbers"):
                call(X[:2], unclear)


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_durations_in_y_are_days_and_may_have_no_gap(unit):
    X, model = np.arange(20)[:, None], TabularRegressor(effort=0.02, random_state=0)
    y = (12 * X[:, 0]).astype("timedelta64[h]").astype(f"timedelta64[{unit}]")
    assert np.array_equal(model.fit(X, y).predict(X), model.fit(X, X[:, 0] / 2).predict(X))
    y[3] = np.timedelta64("NaT")
    for call in (model.fit, model.score, TabularClassifier().fit):
        with pytest.raises(ValueError, match="NaN or a blank in row 3"):
            call(X, y)


def test_labels_are_read_as_carefully_as_categories():
    X, y = np.arange(40)[:, None], ["No"] * 20 + ["Yes"] * 20
    model = TabularClassifier(effort=0.05, random_state=0).fit(X, y)
    accuracy = accuracy_score(y, model.predict(X), sample_weight=X[:, 0])
    assert model.score(X, [f" {label.upper()}." for label in y], X[:, 0]) == accuracy > 0.8
    assert model.score(X, ["Maybe"] * 40) == 0
    with pytest.raises(ValueError, match=r"y must have shape \(40,\), got \(40, 2\)"):
        model.score(X, np.column_stack([y, y]))
    for gap in ("", " ", None, np.nan):
        for call in (model.fit, model.score):
            with pytest.raises(ValueError, match="NaN or a blank in row 39"):
                call(X, [*y[:-1], gap])
    for near in ("Yes ", "yes"):
        with pytest.raises(ValueError, match=f"'Yes' and '{near}', which may be one class or two"):
            model.fit(X, [*y[:-1], near])
    assert list(model.fit(X, ["A", "a"] * 20).classes_) == ["A", "a"]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_row_of_totals_is_named(sign):
    y, model = sign * np.random.default_rng(1).uniform(10, 90, 40), TabularRegressor(effort=0.02)
    with warnings.catch_warnings(action="error", category=UserWarning):
        model.fit(np.arange(40)[:, None], y)
    with pytest.warns(UserWarning, match="the target in row 40 lies far from all the others"):
        model.fit(np.arange(41)[:, None], [*y, y.sum()], sample_weight=[0] + [1] * 40)


def test_a_list_in_a_cell_reads_the_same_in_one_row_as_in_many():
    frame = Frame(X := pytest.importorskip("polars").DataFrame({"c": [[1, 2], [3]] * 3}))
    reader, table, _ = Reader.fit(frame, np.arange(6), np.ones(6), None)
    assert reader.read(Frame(X[1:2]), "").categories == table.categories[1]


@pytest.mark.parametrize("dtype", ["datetime64[ns]", "timedelta64[ns]", int, "U20"])
def test_masked_cells_of_any_dtype_are_gaps(dtype):
    values = (86_400 * 10**9 * np.arange(30)).astype(dtype)[:, None]
    reader, table, _ = Reader.fit(Frame(values), np.arange(30), np.ones(30), None)
    got = reader.read(Frame(np.ma.array(values, mask=np.arange(30) == 4)), "").numbers
    table.numbers[4] = np.nan
    assert np.array_equal(got, table.numbers, equal_nan=True)


@pytest.mark.parametrize("kind", ["Timedelta", "timedelta64"])
def test_a_duration_is_one_category_whichever_library_wrote_it(kind):
    pd = pytest.importorskip("pandas")
    plain = [datetime.timedelta(hours=12 * (i % 5)) for i in range(30)]
    others = [pd.Timedelta(each) if kind == "Timedelta" else np.timedelta64(each) for each in plain]
    fitted = Fitted(plain, "category")
    assert len(set(fitted.values)) == 5
    assert fitted.read(*others) == fitted.values


def test_numpy_durations_in_a_list_are_days():
    assert Fitted([np.timedelta64(6 * i, "h") for i in range(8)]).values == [
        i / 4 for i in range(8)
    ]


def test_a_float32_category_matches_its_printed_value():
    fitted = Fitted(np.float32([0.1, 0.2, 0.3] * 5).tolist(), "category")
    assert fitted.read(0.1, "0.2", np.float32(0.3), 0.1000001) == [0, 1, 2, -1]


def test_a_time_needs_a_zone_if_all_had_one_in_fit():
    fitted = Fitted([f"2020-01-01 {hour:02}:00+09:00" for hour in range(24)])
    assert fitted.read("2020-01-01 11:00Z") == [fitted.values[20]]
    with pytest.raises(ValueError, match="may be local or in UTC"):
        fitted.read("2020-01-01 20:00")


def test_months_that_look_like_numbers_have_two_readings():
    months = [f"{i % 12 + 1:02}.{2018 + i // 12}" for i in range(24)]
    with pytest.raises(ValueError, match="can be read in two ways"):
        Fitted(months)
    assert Fitted(months, "date").values[:1] == days([datetime.datetime(2018, 1, 1)])


@pytest.mark.parametrize("form", ["{},50-", "A-{}", "May-{:02}"])
def test_a_target_whose_dash_may_be_a_sign_is_refused(form):
    with pytest.raises(ValueError, match="may or may not be a sign"):
        TabularRegressor().fit(np.eye(12), [form.format(i + 1) for i in range(12)])


def test_a_spreadsheets_error_is_no_class():
    with pytest.raises(ValueError, match="in row 2"):
        TabularClassifier().fit(np.eye(4), ["a", "b", "#DIV/0!", "a"])


def test_score_and_predict_go_by_what_fit_saw():
    pd = pytest.importorskip("pandas")
    X = pd.DataFrame(RANDOM.standard_normal((40, 2)), columns=["a", "b"])
    y = pd.DataFrame({"mass": [f"{i} kg" for i in range(40)], "count": range(0, -400, -10)})
    model = TabularRegressor(effort=0.05, backend="numpy").fit(X, y)
    bare = np.column_stack([np.arange(40), y["count"]])
    assert model.score(X, y[["count", "mass"]]) == model.score(X, y) == model.score(X, bare)
    with pytest.raises(ValueError, match="like '#kg', got '#g'"):
        model.score(X, y.assign(mass=[f"{i}000 g" for i in range(40)]))
    assert model.predict([X.iloc[3]]) == pytest.approx(model.predict(X[3:4]))
    for rows in [X[["b", "a"]].iloc[3]], list(X[["b", "a"]].itertuples(index=False)):
        with pytest.raises(ValueError, match="'b' as column 0, but it was column 1"):
            model.predict(rows)
    network = Network([2, 1], backend="numpy")
    network.fit(X, np.arange(40), epochs=1)
    with pytest.raises(ValueError, match="'b' as column 0, but it was column 1"):
        network.predict(rows)
