"""Losses with a setting, and users' own activations and losses."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.forks import cached_property
from fastbp_kernels.formulas import Quantity, activations, losses, on_numpy, plain_data
from fastbp_kernels.formulas.derivatives import push_forward
from fastbp_kernels.formulas.tracing import ROW_REDUCTIONS, Expression, Tracer

from . import _arguments

POINTS = np.sqrt([0.013, 0.11, 0.3, 0.7, 1.7, 5.3, 11.0, 41.0]) * [[1], [-1]]
"""Where derivatives are checked. They are not round numbers, which is where kinks lie."""

TARGETS = np.array([-1.2, 0, 0.4, 1, 3])[:, None, None]


@dataclass(frozen=True)
class Huber:
    """A loss that is the squared error near the target, and linear further off.

    Parameters
    ----------
    delta : float, default=1
        The error at which the loss becomes linear.
    standardised : bool, default True
        Behind a last `Scaled(y)`, whether `delta` and the loss are in spreads or in y's own units.

    Examples
    --------
    >>> net = fastbp.Network([4, 16, 1], loss=fastbp.Huber(delta=0.5))
    """

    delta: float = 1.0
    standardised: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "delta", _arguments.positive("delta", self.delta))

    @property
    def formula(self) -> losses.TermwiseLoss:
        return losses.huber(self.delta, bool(self.standardised))


@dataclass(frozen=True)
class Quantile:
    """The pinball loss, which is least at a quantile of y.

    Parameters
    ----------
    level : float, default=0.5
        Which quantile, between 0 and 1.

    Examples
    --------
    >>> net = fastbp.Network([4, 16, 1], loss=fastbp.Quantile(0.9))
    """

    level: float = 0.5

    def __post_init__(self) -> None:
        object.__setattr__(self, "level", _arguments.positive("level", self.level, below=1))

    @property
    def formula(self) -> losses.TermwiseLoss:
        return losses.quantile(self.level)


@dataclass(frozen=True)
class CrossEntropy:
    """The "cross_entropy" loss with label smoothing, as in PyTorch.

    The smoothing is PyTorch's `label_smoothing`. With it, `class_weight` still weighs a whole row
    by its label, whereas PyTorch's `weight` weighs each class's term.

    Parameters
    ----------
    smoothing : float, default=0
        The share of each row's target that is spread evenly over all the classes, from 0 to 1.

    Examples
    --------
    >>> net = fastbp.Network([4, 16, 3], loss=fastbp.CrossEntropy(smoothing=0.1))
    """

    smoothing: float = 0.0

    def __post_init__(self) -> None:
        smoothing = _arguments.non_negative("smoothing", self.smoothing)
        if smoothing > 1:
            raise ValueError(f"smoothing must be at most 1, got {smoothing}")
        object.__setattr__(self, "smoothing", smoothing)

    @property
    def formula(self) -> losses.TermwiseLoss:
        return losses.smoothed_cross_entropy(self.smoothing)


class Custom:
    """A user's function and its derivative. They are traced at once, so later changes to the
    variables that they read have no effect."""

    _takes_result: bool
    """Whether the derivative's last operand is the function's value."""

    def __init__(
        self, name: str | None, function: object, value: Expression, derivative: Expression | None
    ) -> None:
        self.name = name_of(function, name)
        self._value, self._given_derivative = value, derivative
        if not np.isfinite(self._values(POINTS)).any():
            raise ValueError(f"the value of {self!r} must be finite somewhere between -6 and 6")
        if derivative is not None:
            self._check_derivative()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """It is pickled as plain data, so that even a lambda pickles."""
        written = filter(None, (self._value, self._given_derivative))
        return self._restored, (self.name, list(map(plain_data.dump, written)))

    @classmethod
    def _restored(cls, name: str, expressions: Sequence[Any]) -> Self:
        custom = object.__new__(cls)
        custom.name = name
        custom._value, *derivative = map(plain_data.load, expressions)
        custom._given_derivative = derivative[0] if derivative else None
        return custom

    @property
    def _derivative(self) -> Expression:
        """The one that was given, or else the value's derivative by its first operand."""
        if self._given_derivative is not None:
            return self._given_derivative
        xp = Tracer()
        inputs = xp.inputs(self._value.arity)
        results = self._value(xp, *inputs)
        (derivative,) = push_forward(xp, [(inputs[0], 1)], results)
        operands = [*inputs, *results] if self._takes_result else inputs
        return xp.expression(operands, [0 if derivative is None else derivative])

    def _values(self, x: Array) -> Array:
        raise NotImplementedError

    def _derivatives(self, x: Array) -> Array:
        raise NotImplementedError

    @np.errstate(all="ignore")
    def _check_derivative(self) -> None:
        step, values = 1e-6, self._values(POINTS)
        measured = (self._values(POINTS + step) - self._values(POINTS - step)) / (2 * step)
        claimed, defined = self._derivatives(POINTS), np.isfinite(measured)
        slack = 1e-5 * abs(measured) + 1e-8 * (1 + abs(values))
        if (wrong := defined & ~(abs(claimed - measured) <= slack)).any():
            at = np.broadcast_to(POINTS, wrong.shape)[wrong][0]
            raise ValueError(
                f"the derivative of {self!r} must match its value: at {at:.4g} it gives "
                f"{claimed[wrong][0]:.6g}, but the slope is {measured[wrong][0]:.6g}"
            )


class Activation(Custom):
    """An activation function of your own, which runs in the same kernels as the built-in ones.

    Parameters
    ----------
    value : callable
        `value(xp, z)` is f(z). `xp` has `exp`, `where` and other elementwise functions.
    derivative : callable, optional
        `derivative(xp, z, a)` is f′(z), given a = f(z). It is checked numerically. By default it is
        derived from `value`. One that uses only `a` saves keeping Z.
    name : str, optional
        By which a file asks for it. By default, the name of `value`.

    Examples
    --------
    >>> softsign = fastbp.Activation(lambda xp, z: z / (1 + xp.abs(z)), name="softsign")
    >>> net = fastbp.Network([3, 16, 1], softsign)
    """

    _takes_result = True

    def __init__(
        self,
        value: Callable[..., Quantity],
        derivative: Callable[..., Quantity] | None = None,
        name: str | None = None,
    ) -> None:
        traced = _traced(value, 1, "value(xp, z)")
        given = None if derivative is None else _traced(derivative, 2, "derivative(xp, z, a)")
        super().__init__(name, value, traced, given)

    @cached_property
    def formula(self) -> activations.ActivationFormula:
        """The form that backends take."""
        value, derivative = self._value, self._derivative
        return activations.ActivationFormula(
            self.name, lambda xp, z: value(xp, z)[0], lambda xp, z, a: derivative(xp, z, a)[0]
        )

    def _values(self, x: Array) -> Array:
        return _evaluate(self._value, x)

    def _derivatives(self, x: Array) -> Array:
        return _evaluate(self._derivative, x, self._values(x))


class Loss(Custom):
    """A loss of your own that has a term for each output. `RowLoss` can read the whole row.

    Parameters
    ----------
    value : callable
        `value(xp, a, y)` is one output's term of L. `xp` is as for `Activation`.
    derivative : callable, optional
        `derivative(xp, a, y)` is its ∂L/∂a. It is checked numerically. By default it is derived
        from `value`.
    name : str, optional
        By which a file asks for it. By default, the name of `value`.

    Examples
    --------
    >>> cauchy = fastbp.Loss(lambda xp, a, y: xp.log1p((a - y) ** 2), name="cauchy")
    >>> net = fastbp.Network([3, 16, 1], loss=cauchy)
    """

    _takes_result = False

    def __init__(
        self,
        value: Callable[..., Quantity],
        derivative: Callable[..., Quantity] | None = None,
        name: str | None = None,
    ) -> None:
        traced = _traced(value, 2, "value(xp, a, y)")
        given = None if derivative is None else _traced(derivative, 2, "derivative(xp, a, y)")
        super().__init__(name, value, traced, given)

    @cached_property
    def formula(self) -> losses.TermwiseLoss:
        """The form that backends take."""
        value, derivative = self._value, self._derivative
        return losses.TermwiseLoss(
            self.name,
            lambda xp, a, y: (*value(xp, a, y), *derivative(xp, a, y)),
            standardises=False,
        )

    def _values(self, x: Array) -> Array:
        return _evaluate(self._value, x, TARGETS)

    def _derivatives(self, x: Array) -> Array:
        return _evaluate(self._derivative, x, TARGETS)


def name_of(function: object, given: str | None) -> str:
    return str(given or getattr(function, "__name__", "custom"))


def check_signature(function: Callable[..., Quantity], arity: int, form: str) -> None:
    try:
        inspect.signature(function).bind(*range(1 + arity))
    except (TypeError, ValueError):
        raise TypeError(f"expected a function of the form {form}, got {function!r}") from None


def _traced(function: Callable[..., Quantity], arity: int, form: str) -> Expression:
    check_signature(function, arity, form)
    xp = Tracer(guarded=True)
    inputs = xp.inputs(arity)
    expression = xp.expression(inputs, [function(xp, *inputs)])
    if expression.uses(ROW_REDUCTIONS):
        raise TypeError(f"{form} must be elementwise: write xp.maximum for a larger of two values")
    return expression


@np.errstate(all="ignore")
def _evaluate(expression: Expression, *operands: Array) -> Array:
    return on_numpy.evaluate(expression, *operands)[0]
