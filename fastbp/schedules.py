"""Learning rates that change. Pass one, or any such function, as an optimizer's `learning_rate`.

A schedule takes the number of epochs that it has run for on this network, with the fraction of the
current one, and gives the rate for the next step. One that is new to the network starts at 0. Pass
the same schedule again, and it carries on where it stopped.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from . import _arguments

__all__ = ["Cosine", "Exponential", "Schedule", "Step", "WarmUp"]

Schedule: TypeAlias = Callable[[float], float]


@dataclass(frozen=True)
class Cosine:
    """From `rate` down to `final` along half a cosine, and then constant.

    Parameters
    ----------
    rate : float
        The first rate.
    epochs : float
        How long the fall takes.
    final : float, default 0
        The last rate.
    """

    rate: float
    epochs: float
    final: float = 0.0

    def __post_init__(self) -> None:
        _arguments.positive("epochs", self.epochs)

    def __call__(self, epoch: float) -> float:
        left = (1 + math.cos(math.pi * min(1, epoch / self.epochs))) / 2
        return self.final + (self.rate - self.final) * left


@dataclass(frozen=True)
class Exponential:
    """Smoothly smaller, by `factor` in each epoch.

    Parameters
    ----------
    rate : float
        The first rate.
    factor : float
        What one epoch multiplies it by.
    """

    rate: float
    factor: float

    def __post_init__(self) -> None:
        _arguments.positive("factor", self.factor)

    def __call__(self, epoch: float) -> float:
        return self.rate * math.pow(self.factor, epoch)


@dataclass(frozen=True)
class Step:
    """Multiplied by `factor` after every so many epochs.

    Parameters
    ----------
    rate : float
        The first rate.
    epochs : float
        How long each rate lasts.
    factor : float, default 0.1
        The ratio of each rate to the one before.
    """

    rate: float
    epochs: float
    factor: float = 0.1

    def __post_init__(self) -> None:
        _arguments.positive("epochs", self.epochs)

    def __call__(self, epoch: float) -> float:
        return self.rate * math.pow(self.factor, epoch // self.epochs)


@dataclass(frozen=True)
class WarmUp:
    """Another rate or schedule, scaled up from zero over the first epochs.

    Parameters
    ----------
    rate : float or callable
        The rate or schedule to warm up to.
    epochs : float
        How long that takes.
    """

    rate: float | Schedule
    epochs: float

    def __post_init__(self) -> None:
        _arguments.positive("epochs", self.epochs)

    def __call__(self, epoch: float) -> float:
        return min(1, epoch / self.epochs) * (
            self.rate(epoch) if callable(self.rate) else self.rate
        )


def built_in_value(rate: object) -> str | None:
    """As text, if it is a number, or is made only of numbers and of this module's classes."""
    if type(rate) not in (Cosine, Exponential, Step, WarmUp):
        return None if callable(rate) else repr(float(rate))  # type: ignore[arg-type]
    fields = list(map(built_in_value, vars(rate).values()))
    return None if None in fields else f"{type(rate).__name__}({', '.join(map(str, fields))})"
