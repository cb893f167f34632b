"""Arrays as scientists store them: packed, masked, lazy, or in bfloat16."""

import tracemalloc

import numpy as np
import pytest

import fastbp
from fastbp._data import inputs
from fastbp.sklearn import MLPClassifier, MLPRegressor, TabularClassifier, TabularRegressor

from ..helpers import assert_close, parameters

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(0, 0.2, (60, 3)).round(3)
Y = (X[:, 0] > 0).astype(float)


def network(width=3):
    return fastbp.Network([width, 4, 1], seed=0, backend="numba")


@pytest.fixture
def packed(tmp_path):
    """Writes an array as a netCDF variable of int16 with a scale factor."""
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "packed.nc", "w") as file:

        def variable(array):
            name = f"v{len(file.variables)}"
            axes = [file.createDimension(f"{name}_{i}", n) for i, n in enumerate(array.shape)]
            stored = file.createVariable(name, "i2", axes)
            stored.scale_factor = 1e-3
            stored[:] = array
            return stored

        yield variable


@pytest.fixture(params=["NumPy", "list of rows", "netCDF", "Dask"])
def contained(request):
    if request.param == "netCDF":
        return request.getfixturevalue("packed")
    if request.param == "Dask":
        return lambda array: pytest.importorskip("dask.array").from_array(array, 25, asarray=False)
    return list if request.param == "list of rows" else np.ma.array


def masked(array):
    """What lies under the mask is an ordinary value."""
    array = np.ma.array(array, copy=True)
    array[(41, 1)[: array.ndim]] = np.ma.masked
    return array


@pytest.mark.parametrize("rows", [60, 600_000])
def test_a_packed_variable_trains_as_its_values_do(packed, rows):
    stored = packed(np.random.default_rng(1).normal(0, 0.2, (rows, 16)))
    values, net = np.asarray(stored[:]), network(16)
    net.fit(stored, y := values[:, 0], epochs=1, batch_size=rows // 600 + 1)
    assert_close(net.predict(stored), net.predict(values), 1e-6)
    (in_memory := network(16)).fit(values, y, epochs=1, batch_size=rows // 600 + 1)
    assert net.gradients(values, y).loss < 1.5 * in_memory.gradients(values, y).loss


def test_a_dask_array_of_a_packed_variable(packed):
    rows, nets = pytest.importorskip("dask.array").from_array(packed(X), 25), [network(), network()]
    assert inputs.real_array("X", rows, None).dtype == np.float64
    for net, given in zip(nets, (rows, X), strict=True):
        net.fit(given, Y, epochs=2)
    assert_close(*map(parameters, nets), 1e-6)


@pytest.mark.parametrize("chunks", [None, {"row": 20_000}])
def test_an_xarray_variable_on_disk_is_read_in_pieces(tmp_path, chunks):
    xarray, dask, _ = map(pytest.importorskip, ("xarray", "dask", "netCDF4"))
    values, net = np.random.default_rng(1).random((500_000, 64), np.float32), network(64)
    xarray.DataArray(values, dims=["row", "column"]).to_netcdf(tmp_path / "X.nc")
    wanted = net.predict(values)
    with (
        xarray.open_dataarray(tmp_path / "X.nc", chunks=chunks) as variable,
        dask.config.set(scheduler="synchronous"),
    ):
        tracemalloc.start()
        got, peak = net.predict(variable), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert_close(got, wanted, 1e-6)
    assert peak < values.nbytes / 2


def test_an_xarray_variable_in_memory_is_not_copied():
    variable = pytest.importorskip("xarray").DataArray(X)
    array = inputs.real_array("X", variable, None)
    assert (type(array), np.shares_memory(array, X)) == (np.ndarray, True)


def test_a_dask_array_of_unknown_length_is_named():
    rows = pytest.importorskip("dask.array").from_array(X, (20, 3))
    rows, net = rows[rows[:, 0] > 0], network()
    for call in (net.predict, fastbp.Scaled, lambda X: net.fit(X, Y)):
        with pytest.raises(ValueError, match=r"known length.*compute_chunk_sizes"):
            call(rows)
    assert_close(net.predict(rows.compute_chunk_sizes()), net.predict(X[X[:, 0] > 0]), 1e-6)


def test_networks_refuse_masked_values(contained):
    net, bad_X, bad_y = network(), contained(masked(X)), contained(masked(Y))
    for call in (
        lambda: net.predict(bad_X),
        lambda: net.fit(bad_X, Y),
        lambda: net.fit(X, bad_y),
        lambda: net.gradients(X, Y, sample_weight=bad_y),
        lambda: fastbp.Ensemble(net, 2).fit(X, bad_y),
        lambda: fastbp.Scaled(bad_X),
    ):
        with pytest.raises(ValueError, match="has masked values"):
            call()
    assert_close(net.predict(contained(np.ma.array(X))), net.predict(X), 1e-6)


@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_the_mlp_estimators_refuse_masked_values(contained, kind):
    model, bad_X, bad_y = kind(max_iter=1).fit(X, Y), contained(masked(X)), contained(masked(Y))
    for call in (
        lambda: model.predict(bad_X),
        lambda: model.score(X, bad_y),
        lambda: model.fit(bad_X, Y),
        lambda: model.partial_fit(X, bad_y),
        lambda: model.fit(X, Y, sample_weight=bad_y),
        lambda: kind(early_stopping=True).fit(X, Y, X_val=X, y_val=bad_y),
    ):
        with pytest.raises(ValueError, match="has masked values"):
            call()
    assert_close(model.predict(contained(np.ma.array(X))), model.predict(X), 1e-9)


@pytest.mark.parametrize("kind", [TabularClassifier, TabularRegressor])
def test_the_tabular_estimators_take_masked_cells_as_gaps(contained, kind):
    def fitted(X=X, y=Y, **others):
        return kind(effort=0.02, random_state=0).fit(X, y, **others)

    def outputs(model, X):
        return getattr(model, "predict_proba", model.predict)(X)

    model, with_gap, bad_y = fitted(), masked(X).filled(np.nan), contained(masked(Y))
    for form in (contained(masked(X)), [list(row) for row in masked(X)]):
        assert_close(outputs(model, form), outputs(model, with_gap), 1e-9)
    assert_close(outputs(fitted(contained(masked(X))), X), outputs(fitted(with_gap), X), 1e-4)
    for call in (
        lambda: fitted(y=bad_y),
        lambda: fitted(sample_weight=bad_y),
        lambda: fitted(groups=bad_y),
        lambda: model.score(X, bad_y),
    ):
        with pytest.raises(ValueError, match="has masked values"):
            call()


def in_bfloat16(library, array):
    if library == "torch":
        return pytest.importorskip("torch").tensor(array).bfloat16()
    # A JAX array is seen by NumPy as an array of this dtype.
    return array.astype(pytest.importorskip("ml_dtypes").bfloat16)


@pytest.mark.parametrize("library", ["torch", "ml_dtypes"])
@pytest.mark.parametrize("is_large", [False, True])
def test_bfloat16_is_a_real_dtype(library, is_large, monkeypatch):
    monkeypatch.setattr(inputs, "LARGE_FRAME", 0 if is_large else 1000)
    exact, nets = (64 * X).round() / 64, [network(), network()]
    given = in_bfloat16(library, exact)
    nets[0].fit(given, in_bfloat16(library, Y), epochs=2)
    nets[1].fit(exact, Y, epochs=2)
    assert np.array_equal(*map(parameters, nets))
    assert np.array_equal(nets[0].predict(list(given[:3])), nets[1].predict(exact[:3]))
    assert np.array_equal(fastbp.Scaled(given).mean, fastbp.Scaled(exact).mean)
    for model in (nets[0], MLPRegressor(max_iter=1), TabularRegressor(effort=0.02)):
        model.fit(exact, Y)
        assert_close(model.predict(given), model.predict(exact), 1e-6)
