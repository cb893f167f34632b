"""Activation functions f and their derivatives f′."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from . import Namespace, Quantity
from .derivatives import override, pull_back


@dataclass(frozen=True, eq=False)
class ActivationFormula:
    """An activation f, in the form that backends take. Its methods are formulas."""

    name: str
    value: Callable[[Namespace, Quantity], Quantity]
    """f(z), from `xp` and z."""
    derivative: Callable[[Namespace, Quantity, Quantity], Quantity] | None = None
    """f′(z), from `xp`, z and a = f(z). Without it, f′ is derived from `value`. If it reads only a,
    the fused paths need not keep Z."""
    gain: float = 1.0
    """Initial weights have variance 2 gain / (n_in + n_out)."""

    def activate(self, xp: Namespace, z: Quantity) -> tuple[Quantity]:
        a = self.value(xp, z)
        return (a if self.derivative is None else override(xp, a, z, self.derivative),)

    def delta_from_z(self, xp: Namespace, upstream: Quantity, z: Quantity) -> tuple[Quantity]:
        (a,) = self.activate(xp, z)
        (delta,) = pull_back(xp, [(a, upstream)], [z])
        return (0 if delta is None else delta,)


def sigmoid(xp: Namespace, z: Quantity) -> Quantity:
    return 1 / (1 + xp.exp(-z))


def softplus(xp: Namespace, z: Quantity) -> Quantity:
    return xp.maximum(z, 0) + xp.log1p(xp.exp(-xp.abs(z)))


def silu_derivative(xp: Namespace, z: Quantity, a: Quantity) -> Quantity:
    gate = sigmoid(xp, z)
    return gate + a * (1 - gate)


def normal_cdf(xp: Namespace, z: Quantity) -> Quantity:
    return 0.5 + 0.5 * xp.erf(z * math.sqrt(0.5))


def gelu_derivative(xp: Namespace, z: Quantity, a: Quantity) -> Quantity:
    return normal_cdf(xp, z) + z * xp.exp(-0.5 * z * z) * (1 / math.sqrt(math.tau))


def softmax_parts(xp: Namespace, z: Quantity) -> tuple[Quantity, Quantity, Quantity]:
    """z minus its row's maximum, the exponential of that, and its sum along each row."""
    shifted = z - xp.max(z, axis=1, keepdims=True)
    odds = xp.exp(shifted)
    return shifted, odds, xp.sum(odds, axis=1, keepdims=True)


def softmax(xp: Namespace, z: Quantity) -> Quantity:
    _, odds, total = softmax_parts(xp, z)
    return odds / total


IDENTITY = ActivationFormula("identity", lambda xp, z: z)
SIGMOID = ActivationFormula("sigmoid", sigmoid, lambda xp, z, a: a * (1 - a), gain=4)
TANH = ActivationFormula("tanh", lambda xp, z: xp.tanh(z))
RELU = ActivationFormula("relu", lambda xp, z: xp.maximum(z, 0), lambda xp, z, a: a > 0, gain=2)
LEAKY_RELU = ActivationFormula(
    "leaky_relu",
    lambda xp, z: xp.maximum(z, 0.01 * z),
    lambda xp, z, a: xp.where(a > 0, 1, 0.01),
    gain=2,
)
ELU = ActivationFormula(
    "elu",
    lambda xp, z: xp.where(z > 0, z, xp.expm1(z)),
    lambda xp, z, a: xp.where(a > 0, 1, a + 1),
    gain=1.5,
)
SOFTPLUS = ActivationFormula("softplus", softplus, lambda xp, z, a: -xp.expm1(-a), gain=2)
SILU = ActivationFormula("silu", lambda xp, z: z * sigmoid(xp, z), silu_derivative, gain=2)
GELU = ActivationFormula("gelu", lambda xp, z: z * normal_cdf(xp, z), gelu_derivative, gain=2)
SIN = ActivationFormula("sin", lambda xp, z: xp.sin(z))
EXP = ActivationFormula("exp", lambda xp, z: xp.exp(z))
SOFTMAX = ActivationFormula("softmax", softmax)

ELEMENTWISE = {
    f.name: f
    for f in (IDENTITY, SIGMOID, TANH, RELU, LEAKY_RELU, ELU, SOFTPLUS, SILU, GELU, SIN, EXP)
}
ACTIVATIONS = ELEMENTWISE | {SOFTMAX.name: SOFTMAX}
