"""The entries of a network's `layers`. Each is its settings, and one function that builds nodes.

None has a backward pass, and no backend knows of them.
"""

import copy
import dataclasses
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from fastbp_kernels.aliases import Array
from fastbp_kernels.formulas import Namespace, Quantity
from fastbp_kernels.graph.layers import Layer
from fastbp_kernels.graph.nodes import Value
from fastbp_kernels.graph.slots import Role

from .. import _arguments
from .._data.columns import Names, names_of
from .._data.moments import column_moments

MAX_WIDTH = 1 << 24
"""Class labels pass through float32, which is exact up to here."""

MOST_ROUNDING = 0.01
"""The share of a column's spread that a network's dtype may blur."""

MEAN_OF_ZEROS = 1e-30
"""It stands in for the mean of counts that are all zero, which has no logarithm."""

LEAST_LOG_VARIANCE = -87.0
"""That of a constant column. Its exponential is about the least normal number in float32."""


def checked_width(argument: str, given: object) -> int:
    if (width := _arguments.whole(argument, given, least=1)) > MAX_WIDTH:
        raise ValueError(f"{argument} must be at most {MAX_WIDTH:,}, got {width:,}")
    return width


@dataclass(frozen=True)
class Block:
    """A file holds a block as its class's name and its fields."""

    places: ClassVar[tuple[str, ...]] = ("hidden",)
    """Where in `layers` it may stand: "first", "hidden" or "last"."""
    has_activation: ClassVar[bool] = False
    """Whether, as a hidden layer, it takes one of `activation`'s and one of `dropout`'s entries."""

    @property
    def _n_in(self) -> int:
        """How many columns of X it takes, if it is first."""
        raise NotImplementedError

    def build(self, layer: Layer, A: Value) -> Value:
        """Add the nodes that take A to this block's output."""
        raise NotImplementedError

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(**fields)

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


@dataclass(frozen=True)
class Dense(Block):
    """What a width in `layers` stands for. The first is just X."""

    width: int
    places = "first", "hidden", "last"
    has_activation = True

    @property
    def _n_in(self) -> int:
        return self.width

    def build(self, layer: Layer, A: Value) -> Value:
        return A if layer.is_first else layer.dense(A, self.width)


@dataclass(frozen=True)
class LayerNorm(Block):
    """A hidden layer that gives each row mean 0 and variance 1, and then a learned gain and bias.

    It is PyTorch's, with ε = 1e-5.

    Examples
    --------
    >>> net = fastbp.Network([8, 32, fastbp.LayerNorm(), 1])
    """

    def build(self, layer: Layer, A: Value) -> Value:
        def normalise(xp: Namespace, a: Quantity, gain: Quantity, bias: Quantity) -> Quantity:
            centred = a - xp.sum(a) * (1 / A.width)
            variance = xp.sum(centred * centred) * (1 / A.width)
            return centred * (1 / xp.sqrt(variance + 1e-5)) * gain + bias

        gain, bias = layer.parameter("gain", A.width, 1), layer.parameter("bias", A.width, 0)
        return layer.apply(normalise, A, gain, bias)


@dataclass(frozen=True)
class Residual(Block):
    """A hidden layer A + W₂ f(W₁ LayerNorm(A) + b₁) + b₂, which is as wide as the one before it.

    Parameters
    ----------
    hidden : int
        The width of f's layer, on which any dropout acts.

    Examples
    --------
    >>> net = fastbp.Network([8, 32, fastbp.Residual(64), 1], "gelu")
    """

    hidden: int
    has_activation = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "hidden", checked_width("Residual's hidden", self.hidden))

    def build(self, layer: Layer, A: Value) -> Value:
        inner = layer.dense(LayerNorm().build(layer, A), self.hidden)
        # A small W₂ starts a deep stack near the identity.
        return layer.apply(lambda xp, a, z: a + z, A, layer.linear(inner, A.width, gain=0.1))


@dataclass(frozen=True, init=False, repr=False)
class Scaled(Block):
    """A first or last layer that lets a network work on data in any units.

    As the first layer, it gives (X − mean) / spread. As the last, it is a dense layer times the
    spread, plus the mean, so predictions are in y's own units. A built-in loss is then taken on the
    standardised targets. With the output "exp", as for "poisson", it multiplies by the mean
    instead, and the loss is taken on y over its mean.

    Parameters
    ----------
    data : array_like of shape (m, n) or (m,)
        X or y, or a sample of its rows. NaN is left out. The data itself is not kept.

    Attributes
    ----------
    mean, spread : tuple of float
        Each column's mean and standard deviation. A constant column has spread 1.
    names : tuple or None
        Of a data frame's columns. The network matches later frames by them.
    constant : tuple of int
        The columns that do not vary. As a last layer, it always gives their one value, and refuses
        a y that varies there.

    Notes
    -----
    The mean and the spread do not learn. A float32 network refuses a column that it would blur by
    over 1% of its spread, such as Unix times within an hour. If it was made from a frame and is in
    a list of first layers, give the first `fit` a frame whose columns are in the list's order.

    Behind a last `Scaled`, a `Loss` or `RowLoss` of your own reads y's units. If that makes its
    gradient very small or very large, Adam's `epsilon` and the `tolerance` of `LBFGS` are scaled to
    match.

    Examples
    --------
    >>> X, y = [[1.0, 200.0], [3.0, 400.0]], [5e6, 7e6]
    >>> net = fastbp.Network([fastbp.Scaled(X), 16, fastbp.Scaled(y)])
    """

    mean: tuple[float, ...]
    spread: tuple[float, ...]
    names: Names
    constant: tuple[int, ...] = ()
    _blurred: ClassVar[tuple[int, ...]] = ()
    """The columns whose values float32 cannot tell apart."""
    places = "first", "last"

    def __init__(self, data: ArrayLike) -> None:
        mean, spread, rounding, varies = column_moments("Scaled's data", data)
        self.__dict__.update(
            mean=tuple(mean.tolist()),
            spread=tuple(spread.tolist()),
            names=names_of(data),
            constant=tuple(np.flatnonzero(~varies).tolist()),
            _blurred=tuple(np.flatnonzero(rounding > MOST_ROUNDING * spread).tolist()),
        )

    def __repr__(self) -> str:
        return f"Scaled(<{len(self.mean)} column{'s' * (len(self.mean) > 1)}>)"

    @property
    def _n_in(self) -> int:
        return len(self.mean)

    def build(self, layer: Layer, A: Value) -> Value:
        width = len(self.mean)
        mean = layer.graph.parameter(layer.slot("mean", (width,), Role.FIXED, self._fill), width)
        spread = layer.parameter("spread", width, self.spread, Role.FIXED)
        if layer.is_first:
            return layer.apply(lambda xp, x, mean, spread: (x - mean) / spread, A, mean, spread)
        varies = None
        if self.constant:
            ones = np.isin(np.arange(width), self.constant, invert=True)
            varies = layer.parameter("varies", width, ones, Role.FIXED)
        return layer.scale_output(layer.linear(A, width), mean, spread, varies)

    def _fill(self, random: np.random.Generator, mean: Array) -> None:
        """Give a new network the means, if its dtype can hold the data."""
        if self._blurred and mean.dtype == np.float32:
            i = self._blurred[0]
            name = self.names[i] if self.names else i
            raise ValueError(
                f"float32 cannot tell apart the values in column {name!r} of Scaled's data, which "
                f"lie around {self.mean[i]:.6g}: subtract an offset, change its units, or pass "
                'dtype="float64"'
            )
        mean[:] = self.mean

    def _with_log_variances(self) -> Self:
        """For the gaussian loss: a second output for each column, about the log of its variance."""
        width, logs = self._n_in, [2 * math.log(spread) for spread in self.spread]
        for column in self.constant:
            logs[column] = LEAST_LOG_VARIANCE
        return self._with(
            mean=(*self.mean, *logs),
            spread=self.spread + (1.0,) * width,
            constant=(*self.constant, *(width + column for column in self.constant)),
        )

    def _as_factors(self) -> Self:
        """Before an exponential, each column's scale is its mean."""
        if min(self.mean) < 0:
            raise ValueError(
                f"{self!r} with the output 'exp' multiplies by each column's mean, which must not "
                f"be negative, got {min(self.mean):.3g}"
            )
        return self._with(spread=tuple(mean or MEAN_OF_ZEROS for mean in self.mean))

    def _as_first(self) -> Self:
        """A constant column of X needs no care, so a first layer does not record them."""
        return self._with(constant=()) if self.constant else self

    def _with(self, **fields: object) -> Self:
        vars(changed := copy.copy(self)).update(fields)
        return changed

    def _fields(self) -> dict[str, Any]:
        return {name: value for name, value in super()._fields().items() if value != ()}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        block, pairs = object.__new__(cls), zip(fields["mean"], fields["spread"], strict=True)
        mean, spread = zip(
            *((float(m), _arguments.positive("spread", s)) for m, s in pairs), strict=True
        )
        names = fields["names"] and tuple(fields["names"])
        constant = tuple(range(len(mean))[column] for column in fields.get("constant", ()))
        return block._with(mean=mean, spread=spread, names=names, constant=constant)
