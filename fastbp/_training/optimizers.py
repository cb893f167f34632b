"""Optimizers. Each holds only its settings: the state belongs to the network that it trains."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fastbp_kernels.aliases import Array, DType
from fastbp_kernels.engine import Stages
from fastbp_kernels.formulas.updates import (
    ADAM,
    CLIP,
    DECAY,
    DESCENT,
    DIRECTION,
    MOMENTUM,
    PENALTY,
    RESCALE,
)

from .. import _arguments
from ..schedules import Schedule, built_in_value

_KINDS = {DESCENT: "descent", MOMENTUM: "momentum", ADAM: "adam", DIRECTION: "soap"}


class Batches(NamedTuple):
    """Steps to come. Each array broadcasts to a row for each epoch and a column for each step."""

    numbers: Array
    """Of the steps, counted from 1 since the optimizer's state was new."""
    places: Array
    """Of the steps within their epoch, counted from 0."""
    rates: Array | float
    counts: Array
    """The rows in each batch."""
    mean_weight: float
    """Of a row, over all the data."""


@dataclass(frozen=True)
class Optimizer:
    """The base of `SGD`, `Adam`, `AdamW` and `SOAP`. It holds settings, and no state.

    Parameters
    ----------
    learning_rate : float or callable
        The rate η, or a schedule that gives it: see `fastbp.schedules`.
    clip_norm : float, optional
        Scale each gradient, its L2 term included, down to at most this length.

    Examples
    --------
    >>> isinstance(fastbp.Adam(), fastbp.Optimizer)
    True
    """

    learning_rate: float | Schedule
    clip_norm: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.learning_rate):
            _arguments.non_negative("learning_rate", self.learning_rate)
        if self.clip_norm is not None:
            _arguments.positive("clip_norm", self.clip_norm)

    def stages(self, *, l2: float = 0.0, magnitude: float = 1.0) -> Stages:
        """The formulas of one update, in order. Adam divides the gradient by its `magnitude`."""
        stages = self._rule()
        if magnitude != 1 and self.kind in ("adam", "soap"):
            stages = RESCALE, *stages
        if self.clip_norm is not None:
            stages = CLIP, *stages
        return (PENALTY, *stages) if l2 else stages

    @property
    def kind(self) -> str:
        """Optimizers of one kind carry on from each other's state."""
        return next(_KINDS[stage] for stage in self._rule() if stage in _KINDS)

    @property
    def is_predictable(self) -> bool:
        """Whether a step's coefficients can be computed long before it, as no user's code runs."""
        return built_in_value(self.learning_rate) is not None

    def is_same_as(self, other: "Optimizer") -> bool:
        """A function of the user's may define equality in any way, so it is not asked."""
        return other is self or (other.is_predictable and other == self)

    def coefficients(
        self, steps: Batches, dtype: DType, magnitude: float
    ) -> dict[str, Array | float]:
        """The numbers that the stages read in these steps, by name."""
        named = self._coefficients(steps.rates, steps)
        named["per_magnitude"] = 1 / magnitude
        if self.clip_norm is not None:
            named |= {"limit": self.clip_norm, "prescale": _prescale(self.clip_norm, dtype)}
        return named

    def _rule(self) -> Stages:
        raise NotImplementedError

    def _coefficients(self, rate: Array | float, steps: Batches) -> dict[str, Array | float]:
        raise NotImplementedError


@dataclass(frozen=True)
class SGD(Optimizer):
    """Gradient descent, θ ← θ − η ∂J/∂θ, with momentum as PyTorch has it.

    Parameters
    ----------
    learning_rate : float or callable, default 0.01
        The rate η, or a schedule that gives it.
    momentum : float, default 0
        The share of the velocity that each step keeps, below 1.
    nesterov : bool, default False
        Whether the momentum is Nesterov's.
    clip_norm : float, optional
        Scale each gradient down to at most this length.

    Examples
    --------
    >>> optimizer = fastbp.SGD(0.1, momentum=0.9, nesterov=True)
    """

    learning_rate: float | Schedule = 0.01
    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if _arguments.non_negative("momentum", self.momentum, below=1) == 0 and self.nesterov:
            raise ValueError("momentum must be above 0 for nesterov, got 0")

    def _rule(self) -> Stages:
        return (MOMENTUM if self.momentum else DESCENT,)

    def _coefficients(self, rate: Array | float, steps: Batches) -> dict[str, Array | float]:
        return {
            "rate": rate,
            "inertia": self.momentum,
            "gradient_weight": 1,
            "velocity_rate": rate * self.momentum if self.nesterov else rate,
            "gradient_rate": rate if self.nesterov else 0,
        }


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam as Kingma and Ba give it, with ε added after the bias correction.

    Parameters
    ----------
    learning_rate : float or callable, default 1e-3
        The rate η, or a schedule that gives it.
    beta1, beta2 : float, default 0.9 and 0.999
        The share that each step keeps of the gradient's mean, and of its mean square.
    epsilon : float, default 1e-8
        What is added to the root of the mean square.
    clip_norm : float, optional
        Scale each gradient down to at most this length.

    Examples
    --------
    >>> optimizer = fastbp.Adam(3e-3, clip_norm=1)
    """

    learning_rate: float | Schedule = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        _arguments.non_negative("beta1", self.beta1, below=1)
        _arguments.non_negative("beta2", self.beta2, below=1)
        _arguments.positive("epsilon", self.epsilon)

    def _rule(self) -> Stages:
        return (ADAM,)

    def _coefficients(self, rate: Array | float, steps: Batches) -> dict[str, Array | float]:
        correction = np.sqrt(bias_correction(self.beta2, steps.numbers))
        return {
            "rate": rate * correction / bias_correction(self.beta1, steps.numbers),
            "one_minus_beta1": 1 - self.beta1,
            "one_minus_beta2": 1 - self.beta2,
            "epsilon": self.epsilon * correction,
        }


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam, with each step also shrinking the weights, but not the biases, by η `weight_decay`.

    Parameters
    ----------
    learning_rate : float or callable, default 1e-3
        The rate η, or a schedule that gives it.
    beta1, beta2 : float, default 0.9 and 0.999
        The share that each step keeps of the gradient's mean, and of its mean square.
    epsilon : float, default 1e-8
        What is added to the root of the mean square.
    weight_decay : float, default 0.01
        The share of each weight that a step at rate 1 would take away.
    clip_norm : float, optional
        Scale each gradient down to at most this length.

    Examples
    --------
    >>> optimizer = fastbp.AdamW(fastbp.schedules.Cosine(3e-3, epochs=50), weight_decay=0.1)
    """

    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        _arguments.non_negative("weight_decay", self.weight_decay)

    def _rule(self) -> Stages:
        return DECAY, ADAM

    def _coefficients(self, rate: Array | float, steps: Batches) -> dict[str, Array | float]:
        return super()._coefficients(rate, steps) | {"shrinkage": rate * self.weight_decay}


@dataclass(frozen=True)
class SOAP(AdamW):
    """AdamW in the eigenbases of each dense layer's gradients (Vyas et al. 2024).

    A step costs more than Adam's, but a smooth function takes far fewer of them. A side of a layer
    with over 1,024 units is left unrotated, and Adam's step is taken by embeddings, grids, norms,
    constants, and a first layer of over 4,096 columns. Changing `Network.frozen` starts its state
    afresh.

    Parameters
    ----------
    learning_rate : float or callable, default 3e-3
        The rate η, or a schedule that gives it.
    beta1, beta2 : float, default 0.95
        The share that each step keeps of the gradient's mean, and of its squares.
    epsilon : float, default 1e-8
        What is added to the root of the mean square.
    weight_decay : float, default 0
        The share of each weight that a step at rate 1 would take away.
    refresh : int, default 10
        The steps from one update of the bases to the next. The first few come sooner.
    clip_norm : float, optional
        Scale each gradient down to at most this length.

    Notes
    -----
    The bias counts as one more column of a layer's gradient. Each side of that has two square
    matrices, so a layer keeps 2 n_out² + 2 (n_in + 1)² numbers, beside Adam's two for each
    parameter.

    The bases start as the identity. One power iteration moves them after 1, 2, 4 and so on steps,
    and then every `refresh` steps. A millionth of its trace is first added to the diagonal of the
    matrix that is iterated on, and the basis is sorted by its estimated eigenvalues.

    Examples
    --------
    >>> optimizer = fastbp.SOAP(fastbp.schedules.Cosine(0.02, epochs=50))
    """

    learning_rate: float | Schedule = 3e-3
    beta1: float = 0.95
    beta2: float = 0.95
    weight_decay: float = 0.0
    refresh: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        _arguments.whole("refresh", self.refresh, 1)

    def _rule(self) -> Stages:
        return (DIRECTION, DECAY, DESCENT) if self.weight_decay else (DIRECTION, DESCENT)

    def _coefficients(self, rate: Array | float, steps: Batches) -> dict[str, Array | float]:
        # The bases start as the identity. Until the first whole interval they are refreshed after
        # 1, 2, 4 and so on steps.
        taken = steps.numbers - 1
        is_early = (taken < self.refresh) & (taken & (taken - 1) == 0)
        refreshes = is_early | (taken % self.refresh == 0)
        return super()._coefficients(rate, steps) | {
            "gram_decay": self.beta2,
            "refreshes": refreshes,
        }


def bias_correction(decay: float, steps: Array) -> Array:
    """1 − decay ** steps. NumPy's own power gives a step the same bits alone as among others."""
    # Beyond so many the power is lost in rounding, and it is slow to compute once it underflows.
    return 1 - np.power(decay, np.minimum(steps, 40 / (1 - decay)))


def _prescale(limit: float, dtype: DType) -> float:
    """What clipping multiplies the gradient by before it squares it.

    It puts the limit as low as squares near it can go without vanishing, which leaves room for a
    norm of 10³¹ times the limit in float32. A power of two rounds nothing.
    """
    lowest = np.finfo(dtype).minexp // 3
    return math.ldexp(1, min(0, max(2 * lowest, lowest - math.frexp(limit)[1])))
