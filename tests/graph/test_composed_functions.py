"""The functions of formulas that are written in terms of others, against mpmath."""

import pickle

import mpmath
import numpy as np
import pytest

import fastbp

FUNCTIONS = {
    "sigmoid": (lambda xp, z: xp.sigmoid(z), mpmath.sigmoid),
    "softplus": (lambda xp, z: xp.softplus(z), lambda z: mpmath.log1p(mpmath.exp(z))),
    "clip": (lambda xp, z: xp.clip(z, -1, 2), lambda z: min(max(z, -1), 2)),
    "clip above": (lambda xp, z: np.clip(z, None, 2), lambda z: min(z, 2)),
    "logsumexp": (
        lambda xp, z: xp.logsumexp([z, -2 * z, 0]),
        lambda z: mpmath.log(mpmath.exp(z) + mpmath.exp(-2 * z) + 1),
    ),
}


def derivatives(function, points, backend, dtype="float64"):
    """The value and the first two derivatives at each point."""
    layer = fastbp.Formula(lambda xp, row: [function(xp, row.a[0])])
    net = fastbp.Network([1, 1, layer], dtype=dtype, backend=backend)
    net.weights, X = [[[1]]], np.array(points, dtype)[:, None]
    return np.c_[net.predict(X), net.jacobian(X)[:, 0], net.hessian(X)[:, 0, 0]]


def check(function, exact, points, backend):
    with mpmath.workdps(40):
        wanted = [[float(mpmath.diff(exact, z, n)) for n in range(3)] for z in points]
    got = derivatives(function, points, backend)
    np.testing.assert_allclose(got, wanted, rtol=1e-12, atol=1e-14, equal_nan=False)


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_derivatives(name, backend):
    check(*FUNCTIONS[name], [-900, -30, -0.7, 0, 1e-9, 1.3, 40, 900], backend)
    assert np.isfinite(derivatives(FUNCTIONS[name][0], [-1e30, 1e30], backend, "float32")).all()


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("power", [1.5, 0.5, -0.3, np.float32(2.5), 0, -2, 3.0, 17, 100])
def test_powers(power, backend):
    points = [0.2, 1, 7.5, *[-1.1] * float(power).is_integer()]
    check(lambda xp, z: z**power + z, lambda z: z ** float(power) + z, points, backend)


def test_a_fractional_power_at_zero_and_below():
    at_zero, below = derivatives(lambda xp, z: z**2.5, [0, -1], "numba")
    assert at_zero.tolist() == [0, 0, 0]
    assert np.isnan(below[0])


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda xp, z: z**z, "exponent"), (lambda xp, z: xp.logsumexp(z), "list of values")],
)
def test_refusals(function, message):
    with pytest.raises(TypeError, match=message):
        fastbp.Activation(function)


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize(("power", "z"), [(1.5, 1e-20), (1.5, 1e20), (3.5, 1e10), (0.7, 1e-25)])
def test_a_powers_derivatives_are_right_wherever_float32_holds_them(power, z, backend):
    got = derivatives(lambda xp, z: z**power, [z], backend, "float32")[0]
    wanted = [z**power, power * z ** (power - 1), power * (power - 1) * z ** (power - 2)]
    np.testing.assert_allclose(got, wanted, rtol=2e-5, equal_nan=False)


def test_a_file_keeps_a_fractional_power(tmp_path):
    power = fastbp.Activation(lambda xp, z: xp.softplus(z) ** 1.5, name="power")
    (net := fastbp.Network([1, 3, 1], power, seed=0)).save(tmp_path / "net")
    for copy in (fastbp.load(tmp_path / "net", formulas=[power]), pickle.loads(pickle.dumps(net))):
        assert copy.hessian([[0.3]]) == net.hessian([[0.3]])
