"""Learning rates that change. Pass one, or any such function, as an optimizer's `learning_rate`.

A schedule takes the number of epochs that it has run for on this network, with the fraction of the
current one, and gives the rate for the next step. One that is new to the network starts at 0. Pass
one of the last 16 again, and it carries on where it stopped.

Two built-in schedules are the same if their numbers are. Two other functions are the same if they
are one object, or if they give the same rates at about 800 fixed epochs. A function is refused if
it gives nearly the same rates as an earlier one, or if its rate changes from call to call. A file
or a pickle holds only the rates, so a function whose rates you change after opening one is a new
schedule.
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

    Examples
    --------
    >>> fastbp.schedules.Cosine(0.01, epochs=100)(50)
    0.005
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

    Examples
    --------
    >>> fastbp.schedules.Exponential(0.01, factor=0.5)(2)
    0.0025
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

    Examples
    --------
    >>> fastbp.schedules.Step(0.01, epochs=30, factor=0.5)(45)
    0.005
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

    Examples
    --------
    >>> fastbp.schedules.WarmUp(0.01, epochs=2)(1)
    0.005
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
