"""The functions of a formula, on vectors. exp, log, log1p, tanh and sigmoid are good to 4 ulp.

Numba's own would be one scalar library call per element.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial
from numpy.polynomial.chebyshev import chebpts1

from .simd import Raw, Vector

LN2 = math.log(2)
# ln 2 in two parts. The first is so short that its product with an exponent is exact.
LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469058e-4
PI_PARTS = 3.140625, 0.0009675025939941406, 1.5099067240953445e-07, 5.126688303189038e-12
"""π in four parts, for the same reason."""


class Format(NamedTuple):
    """A floating-point format, and how many terms each polynomial needs for its precision."""

    fraction_bits: int
    bias: int
    exp_terms: int
    coth_terms: int
    log_terms: int
    sin_terms: int
    erf_terms: int
    erf_limit: float
    """Where erf rounds to 1."""


FORMATS = {
    32: Format(
        23, 127, exp_terms=5, coth_terms=2, log_terms=3, sin_terms=5, erf_terms=6, erf_limit=3.95
    ),
    64: Format(
        52, 1023, exp_terms=11, coth_terms=5, log_terms=8, sin_terms=9, erf_terms=32, erf_limit=5.95
    ),
}


def _economised(series: Sequence[float], low: float, high: float, terms: int) -> list[float]:
    """A power series cut to `terms` with nearly the least worst error on [low, high]."""
    cut = Polynomial(series).convert(domain=[low, high], kind=Chebyshev).truncate(terms)
    return [float(c) for c in cut.convert(kind=Polynomial).coef]


@functools.cache
def _exp_coefficients(terms: int) -> list[float]:
    """The polynomial for (eʳ − 1 − r) / r², for |r| ≤ ln 2 / 2."""
    return _economised([1 / math.factorial(k + 2) for k in range(16)], -LN2 / 2, LN2 / 2, terms)


@functools.cache
def _coth_coefficients(terms: int) -> list[float]:
    """The polynomial in r² for r coth r, for |r| ≤ ln 2 / 4: a 1, and then `terms` more."""
    # The series follows from the equation that f = r coth r obeys: r f′ = f − f² + r².
    series = [1, 1 / 3]
    for k in range(2, 12):
        series.append(-sum(series[i] * series[k - i] for i in range(1, k)) / (2 * k + 1))
    return [1, *_economised(series[1:], 0, (LN2 / 4) ** 2, terms)]


@functools.cache
def _log_coefficients(terms: int) -> list[float]:
    """The polynomial in s² for (2 atanh(s) − 2s) / s³, for |s| ≤ 3 − 2√2."""
    return _economised([2 / (2 * k + 3) for k in range(14)], 0, (3 - 8**0.5) ** 2, terms)


@functools.cache
def _sin_coefficients(terms: int) -> list[float]:
    """The polynomial in r² for (sin r − r) / r³, for |r| ≤ π/2 and a little more."""
    series = [(-1) ** (k + 1) / math.factorial(2 * k + 3) for k in range(14)]
    return _economised(series, 0, 1.6**2, terms)


@functools.cache
def _erf_ratio(terms: int, limit: float) -> tuple[list[float], list[float]]:
    """Two polynomials in x² whose ratio is erf(x) / x, up to `limit`."""
    t = (1 + chebpts1(200)) / 2
    wanted = np.array([math.erf(x) / x for x in limit * np.sqrt(t)])
    powers, below = np.vander(t, terms, increasing=True), np.ones_like(t)
    # P = wanted × Q is linear in both. Dividing it by the last fit's Q makes its error relative.
    equations = np.hstack([powers / wanted[:, None], -powers[:, 1:]])
    for _ in range(6):
        fit, *_ = np.linalg.lstsq(equations / below[:, None], 1 / below)
        P, Q = fit[:terms], np.append(1, fit[terms:])
        below = powers @ Q
    scales = limit ** (2 * np.arange(terms))
    return (P / scales).tolist(), (Q / scales).tolist()


@functools.cache
def _log_erfc_coefficients(terms: int, limit: float) -> list[float]:
    """The polynomial in 2x / limit − 1 for log(erfc x) / x."""

    def quotient(t: float) -> float:
        x = (t + 1) * limit / 2
        return (math.log1p(-math.erf(x)) if x < 1 else math.log(math.erfc(x))) / x

    def fit(function: Callable[[float], float]) -> Polynomial:
        return Chebyshev.interpolate(np.vectorize(function), terms - 1).convert(kind=Polynomial)

    # Fitting the first fit's error takes out its rounding.
    first = fit(quotient)
    return [float(c) for c in (first + fit(lambda t: quotient(t) - first(t))).coef]


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    result = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.multiply_add(x, coefficient)
    return result


def _integers(x: Vector, value: int) -> Raw:
    return ir.VectorType(ir.IntType(x.bits), x.lanes)([value] * x.lanes)


def _nearest_power_of_two(x: Vector, factor: float, offset: int = 0) -> tuple[Vector, Vector]:
    """n = round(factor x), and 2ⁿ⁺ᵒᶠᶠˢᵉᵗ."""
    form = FORMATS[x.bits]
    # Adding this rounds to a whole number, and leaves the biased exponent in the lowest bits.
    shifter = 1.5 * 2.0**form.fraction_bits + form.bias + offset
    shifted = x.multiply_add(factor, shifter)
    return shifted - shifter, shifted.bits_shifted_left(form.fraction_bits)


def exp(x: Vector) -> Vector:
    """2ⁿ eʳ. Results below about twice the least normal number are zero."""
    form = FORMATS[x.bits]
    x = x.at_least((1 - form.bias) * LN2).at_most((form.bias + 1.25) * LN2)
    # It is computed as 2ⁿ⁻¹ × 2eʳ, since 2ⁿ itself would overflow before the result does.
    n, half_power = _nearest_power_of_two(x, 1 / LN2, offset=-1)
    r = n.multiply_add(-LN2_LOW, n.multiply_add(-LN2_HIGH, x))
    doubled = [2 * c for c in (1, 1, *_exp_coefficients(form.exp_terms))]
    return _polynomial(r, doubled) * half_power


def expm1(x: Vector) -> Vector:
    """2ⁿ (eʳ − 1) + (2ⁿ − 1), which does not cancel near zero."""
    form = FORMATS[x.bits]
    x = x.at_least(-form.fraction_bits).at_most((form.bias + 1.25) * LN2)
    n, half_power = _nearest_power_of_two(x, 1 / LN2, offset=-1)
    r = n.multiply_add(-LN2_LOW, n.multiply_add(-LN2_HIGH, x))
    small = (r * r).multiply_add(_polynomial(r, _exp_coefficients(form.exp_terms)), r)
    return half_power.multiply_add(small, half_power - 0.5) * 2


def erf(x: Vector) -> Vector:
    """A ratio of polynomials. For float64 that would be unstable, so it is 1 − erfc |x|."""
    form, size = FORMATS[x.bits], x.intrinsic("fabs")
    if x.bits == 32:
        P, Q = (_polynomial(x * x, each) for each in _erf_ratio(form.erf_terms, form.erf_limit))
        result = (size * P / Q).at_most(1).replace(size > form.erf_limit, 1)
    else:
        size = size.at_most(form.erf_limit)
        t = size.multiply_add(2 / form.erf_limit, -1)
        coefficients = _log_erfc_coefficients(form.erf_terms, form.erf_limit)
        result = expm1(size * _polynomial(t, coefficients))
    return result.intrinsic("copysign", x)


def sin(x: Vector, half_turns: float = 0) -> Vector:
    """sin(x + half_turns π), as ± sin r for a small r. Past 10⁴, r is good to x's last bit."""
    form, builder = FORMATS[x.bits], x.builder
    shifter = 1.5 * 2.0**form.fraction_bits
    shifted = x.multiply_add(1 / math.pi, half_turns) + shifter
    r, n = x, shifted - shifter - half_turns
    for part in PI_PARTS:
        r = n.multiply_add(-part, r)
    # For a huge x, r can be anything, so it is clamped. For an infinite x it is NaN.
    r = r.at_least(-1.6).at_most(1.6)
    size = (r * r * r).multiply_add(_polynomial(r * r, _sin_coefficients(form.sin_terms)), r)
    sign = builder.shl(shifted.as_integers(), _integers(x, x.bits - 1))
    return x.from_integers(builder.xor(size.as_integers(), sign))


def tanh(x: Vector) -> Vector:
    """(e²ˣ − 1) / (e²ˣ + 1), where e²ˣ = 2ⁿ (q + r) / (q − r) and q = r coth r.

    q needs half the terms of an exponential, and the form adds no division to the one in tanh.
    """
    form = FORMATS[x.bits]
    size = x.intrinsic("fabs").at_most(form.fraction_bits / 2)
    n, half_power = _nearest_power_of_two(size, 2 / LN2, offset=-1)
    r = n.multiply_add(-LN2 / 2, size)
    q = _polynomial(r * r, _coth_coefficients(form.coth_terms))
    # Written around (2ⁿ − 1) / 2, which is zero for a small x, so that nothing cancels there.
    growth, above = half_power - 0.5, q + r
    return (growth.multiply_add(above, r) / growth.multiply_add(above, q)).intrinsic("copysign", x)


def sigmoid(x: Vector) -> Vector:
    """1 / (1 + e⁻ˣ), where e⁻ˣ = 2ⁿ (q − r) / (q + r) and q = r coth(r / 2), much as in `tanh`."""
    form = FORMATS[x.bits]
    # At the lower end 2ⁿ is infinite, and the result zero.
    x = x.at_least(-(form.bias + 1) * LN2).at_most(form.fraction_bits)
    n, power = _nearest_power_of_two(x, -1 / LN2)
    r = n.multiply_add(LN2_LOW, n.multiply_add(LN2_HIGH, x))
    q = _polynomial(
        r * r, [2 * c / 4**k for k, c in enumerate(_coth_coefficients(form.coth_terms))]
    )
    return (q + r) / power.multiply_add(q - r, q + r)


def log(x: Vector) -> Vector:
    """e ln 2 + 2 atanh((m − 1) / (m + 1)), where x = m 2ᵉ and m is within √2 of 1."""
    form, builder = FORMATS[x.bits], x.builder
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = x.replace(subnormal, x * 2.0**form.fraction_bits).as_integers()
    shift = _integers(x, form.fraction_bits)
    exponent = builder.ashr(builder.sub(bits, x.constant(0.5**0.5).as_integers()), shift)
    f = x.from_integers(builder.sub(bits, builder.shl(exponent, shift))) - 1
    narrowed = builder.trunc(exponent, ir.VectorType(ir.IntType(32), x.lanes))
    e = x.like(builder.sitofp(narrowed, x.raw.type))
    e = e.replace(subnormal, e - form.fraction_bits)
    s = f / (f + 2)
    # 2s = f − s f, so the leading term is exact.
    correction = (s * s).multiply_add(_polynomial(s * s, _log_coefficients(form.log_terms)), -f)
    result = e.multiply_add(LN2_HIGH, e.multiply_add(LN2_LOW, s.multiply_add(correction, f)))
    unusual = x.replace(x < 2.0**-form.bias, -math.inf).replace(x < 0, math.nan)
    return unusual.replace(x.like(builder.and_((x > 0).raw, (x < math.inf).raw)), result)


def log1p(x: Vector) -> Vector:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + x.constant(0).replace(lost.intrinsic("fabs") < 1, lost)


FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "less": operator.lt,
    "greater": operator.gt,
    "less_equal": lambda x, y: x.compare("<=", y),
    "greater_equal": lambda x, y: x.compare(">=", y),
    "equal": lambda x, y: x.compare("==", y),
    "not_equal": lambda x, y: x.like(x.builder.not_(x.compare("==", y).raw)),
    "where": lambda condition, x, y: y.replace(condition, x),
    "maximum": Vector.at_least,
    "minimum": Vector.at_most,
    "abs": lambda x: x.intrinsic("fabs"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "exp": exp,
    "log": log,
    "log1p": log1p,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "expm1": expm1,
    "erf": erf,
    "sin": sin,
    "cos": functools.partial(sin, half_turns=0.5),
}
