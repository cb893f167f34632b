"""The CPU's own elementary functions, against higher precision."""

import mpmath
import numpy as np
import pytest

from fastbp_kernels.cpu.backend import CpuBackend
from fastbp_kernels.formulas.activations import ActivationFormula, sigmoid
from fastbp_kernels.graph import single_operations

from ..helpers import DTYPES
from ..targets import TARGETS


def compute(name, x, target):
    def function(xp, z, a):
        return sigmoid(xp, z) if name == "sigmoid" else getattr(xp, name)(z)

    f = ActivationFormula(name, lambda xp, z: z, function)
    operands = {"X": np.ones_like(x[:, None]), "y": x[:, None]}
    return CpuBackend(1, target).compute(single_operations.delta(1, f), operands, {})["D"][:, 0]


def points(dtype, low, high):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    sizes = np.exp(random.uniform(np.log(info.tiny), np.log(info.max), 1500))
    x = np.concatenate([sizes, -sizes, random.normal(0, 3, 1500), 1 + random.normal(0, 0.1, 500)])
    return x[(low < x) & (x < high)].astype(dtype)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "low", "high", "ulps"),
    [
        ("exp", -86, 88.7, 4),
        ("expm1", -np.inf, 88.7, 4),
        ("log", 0, np.inf, 4),
        ("log1p", -1, np.inf, 4),
        ("tanh", -np.inf, np.inf, 4),
        ("sigmoid", -87, 1e9, 4),
        ("sin", -1e4, 1e4, 4),
        ("cos", -1e4, 1e4, 4),
        ("erf", -1e9, 1e9, 16),
    ],
)
def test_accuracy(target, dtype, name, low, high, ulps):
    x = points(dtype, low, high)
    with mpmath.workprec(80):
        exact = np.array([float(getattr(mpmath, name)(value)) for value in x.tolist()])
    errors = abs(compute(name, x, target) - exact) / np.spacing(abs(exact).astype(dtype))
    assert errors.max() <= ulps


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh"])
def test_the_ends_of_the_range(dtype, name):
    info = np.finfo(dtype)
    ends = [0, 1, np.inf, np.nan, info.max, info.smallest_subnormal, 1e4, 0.999 * np.log(info.max)]
    x = np.array([*ends, *(-end for end in ends)], dtype)
    with np.errstate(all="ignore"):
        wanted = getattr(np, name)(x)
    np.testing.assert_allclose(
        compute(name, x, None), wanted, rtol=4 * info.eps, atol=2 * info.tiny
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sine_is_bounded_whatever_its_argument(dtype):
    x = points(dtype, -np.inf, np.inf)
    assert abs(compute("sin", x, None)).max() <= 1 + 1e-6
    assert np.isnan(compute("sin", np.array([np.inf, np.nan], dtype), None)).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "lowest"), [("tanh", -1), ("erf", -1), ("sigmoid", 0)])
def test_saturating_functions_reach_their_limits_and_never_pass_them(dtype, name, lowest):
    values = compute(name, np.linspace(-50, 50, 200_001, dtype=dtype), None)
    assert ((lowest <= values) & (values <= 1)).all()
    far = np.array([1e3, np.finfo(dtype).max, np.inf], dtype)
    assert compute(name, np.r_[-far, far], None).tolist() == [lowest] * 3 + [1] * 3
    assert np.isnan(compute(name, np.array([np.nan], dtype), None)).all()
